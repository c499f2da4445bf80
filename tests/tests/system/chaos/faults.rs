//! One job under the faults of one seed. A fault counts only once it is known to have hit something.

use std::sync::atomic::Ordering::SeqCst;
use std::thread::{Scope, sleep};
use std::time::{Duration, Instant};

use gradhive_core::random::{Purpose, Rng};
use gradhive_harness::{Builder, Cluster, Launcher, Outcome, Role, Status};
use gradhive_tests::intercept;

use super::storage::{Disk, Health};

pub const SILENCE: Duration = Duration::from_secs(2);
const FAULTS: usize = 7;
/// How long a fault may wait for something to hit, before another is drawn in its place.
const AIM: Duration = Duration::from_millis(300);
/// On a busy machine a job may reach its export before its faults. It is then run again.
const ATTEMPTS: usize = 4;
/// Only turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Moment {
    StartUp,
    Training,
    Evaluation,
    Checkpoint,
    Recovery,
    Export,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Kill,
    Terminate,
    Freeze,
    Scale,
    KillAll,
    SlowStorage,
    FailingStorage,
    Cut,
    Drop,
    Delay,
    CutLink,
}

/// The servers that a job starts with, and how many copies of each shard they keep.
#[derive(Clone, Copy)]
pub struct Servers {
    pub count: u32,
    pub copies: u32,
}

pub type Delivered = Vec<(Moment, Fault, Role)>;

struct Run<'a> {
    cluster: &'a Cluster,
    disk: &'a Disk,
    seed: u64,
    rng: Rng,
    began: Instant,
    /// The faults that have yet to be undone, each with its process and its end.
    lasting: Vec<(Role, Instant)>,
    launcher: Launcher,
    /// Of workers and of servers.
    counts: (u32, u32),
    copies: u32,
    /// The share of the job by which the next fault is due.
    due: f64,
    /// Whether these processes have met a failing disk, which may rightly fail the job.
    may_fail: bool,
    delivered: Delivered,
}

impl<'a> Run<'a> {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.below(choices.len())]
    }

    /// After a failure of the disk, runs the same command again, as a user or a scheduler would.
    fn has_ended(&mut self) -> bool {
        assert!(
            self.began.elapsed() < PATIENCE,
            "seed {} hangs after {:?}",
            self.seed,
            self.delivered
        );
        if !self.cluster.has_ended() {
            return false;
        }
        let outcome = self.cluster.wait().unwrap();
        // With its logs and summary on the failing disk, the job may have left no cause.
        let is_disks = outcome.cause.is_empty() || outcome.cause.contains("Input/output error");
        if !(self.may_fail && is_disks && outcome.exit_code == Some(1)) {
            return true;
        }
        while *self.disk.health.lock().unwrap() == Health::Failing {
            sleep(Duration::from_millis(5));
        }
        self.may_fail = false;
        self.cluster.restart_all().unwrap();
        false
    }

    fn is_over(&mut self) -> bool {
        self.has_ended() || self.disk.is_exporting.load(SeqCst)
    }

    fn moment(&self, status: Option<&Status>) -> Moment {
        let folders = std::fs::read_dir(self.cluster.job_dir().join("checkpoints"));
        let mut folders = folders.into_iter().flatten().flatten();
        match status.map(|status| status.activity.as_str()) {
            _ if self.disk.is_exporting.load(SeqCst) => Moment::Export,
            _ if folders.any(|own| !own.path().join("checkpoint.json").exists()) => {
                Moment::Checkpoint
            }
            Some("evaluating") => Moment::Evaluation,
            Some("training") => Moment::Training,
            _ if self.delivered.is_empty() => Moment::StartUp,
            _ => Moment::Recovery,
        }
    }

    /// Waits until `holds`, but not past the time when the fault is due. Returns the moment that it is then.
    fn wait(&mut self, mut holds: impl FnMut(Moment) -> bool) -> Moment {
        loop {
            let status = self.cluster.status();
            let now = self.moment(status.as_ref());
            let is_due = status.is_some_and(|own| {
                own.records_total > 0
                    && own.records_trained as f64 > self.due * own.records_total as f64
            });
            if holds(now) || is_due || self.is_over() {
                return now;
            }
            sleep(Duration::from_millis(1));
        }
    }

    /// Three deaths with no step between them rightly fail a job.
    fn await_progress(&mut self) {
        let mut lowest = u64::MAX;
        while !self.is_over() {
            match self.cluster.status().filter(|status| status.activity == "training") {
                Some(status) if status.model_version > lowest => return,
                Some(status) => lowest = status.model_version,
                None => {}
            }
            sleep(Duration::from_millis(2));
        }
    }

    /// Draws a fault, and says what it was if it hit something.
    fn strike<'scope>(&mut self, scope: &'scope Scope<'scope, 'a>) -> Option<(Fault, Role)> {
        use Fault::*;
        let (cluster, disk) = (self.cluster, self.disk);
        let mut faults =
            vec![Kill, Kill, Kill, Terminate, Terminate, Freeze, Freeze, Scale, Scale, KillAll];
        if *disk.health.lock().unwrap() == Health::Good {
            faults.extend([SlowStorage, SlowStorage, FailingStorage, FailingStorage]);
        }
        if self.launcher != Launcher::Train {
            faults.extend([Cut, Drop, Delay, CutLink, CutLink, CutLink]);
        }
        let fault = self.pick(&faults);
        let (workers, servers) = self.counts;
        let worker = Role::Worker(self.rng.below(workers as usize) as u32);
        let holder = match servers {
            0 => Role::Worker(self.rng.below(workers as usize) as u32),
            _ => Role::Server(self.rng.below(servers as usize) as u32),
        };
        let (role, other) =
            self.pick(&[(Role::Master, worker), (holder, Role::Master), (worker, holder)]);
        // A second fault on one process would be undone with the first.
        self.lasting.retain(|&(_, end)| Instant::now() < end + AIM);
        let lasts = matches!(fault, Freeze | Cut | Drop | Delay | CutLink);
        if lasts && self.lasting.iter().any(|&(own, _)| own == role) {
            return None;
        }
        // Some end before anyone gives up, and some after.
        let length = self.pick(&[SILENCE / 20, SILENCE / 4, SILENCE * 3 / 2]);
        let set_health = move |health| *disk.health.lock().unwrap() = health;
        let undo = move || match fault {
            Freeze => drop(cluster.thaw(role)),
            Cut | Drop | Delay => cluster.heal(role),
            CutLink => cluster.heal_link(role, other),
            SlowStorage | FailingStorage => set_health(Health::Good),
            Kill | Terminate | Scale | KillAll => {}
        };

        let (before, start) = (disk.harmed_calls.load(SeqCst), Instant::now());
        let has_hit = || match fault {
            SlowStorage | FailingStorage => disk.harmed_calls.load(SeqCst) > before,
            _ => cluster.is_harmed(role, (fault == CutLink).then_some(other)),
        };
        let is_known = match fault {
            Kill => Some(cluster.kill(role)),
            Terminate => Some(cluster.terminate(role)),
            Freeze => Some(cluster.freeze(role)),
            Scale if disk.is_exporting.load(SeqCst) => Some(false),
            Scale => {
                // The master answers once it has stored the new size, so no write may be held up.
                disk.may_export.store(true, SeqCst);
                let counts = (self.pick(&[1, 2, 3]), self.pick(&[0, 1, 2]) + self.copies);
                let counts = (counts.0, counts.1 * servers.min(1));
                let is_new = counts != self.counts && cluster.scale(counts.0, counts.1).is_ok();
                self.counts = if is_new { counts } else { self.counts };
                disk.may_export.store(false, SeqCst);
                Some(is_new)
            }
            KillAll => Some(cluster.restart_all().is_ok()),
            SlowStorage | FailingStorage => {
                self.may_fail |= fault == FailingStorage;
                set_health(if fault == SlowStorage { Health::Slow } else { Health::Failing });
                None
            }
            Cut => cluster.cut(role).map(|()| None).unwrap(),
            Drop => cluster.drop_packets(role).map(|()| None).unwrap(),
            Delay => cluster.delay(role, Duration::from_millis(30)).map(|()| None).unwrap(),
            CutLink => cluster.cut_link(role, other).map(|()| None).unwrap(),
        };
        // Wait until a connection or a file call meets the fault.
        while is_known.is_none() && !has_hit() && start.elapsed() < AIM {
            sleep(Duration::from_millis(1));
        }
        if !is_known.unwrap_or_else(has_hit) {
            undo();
            return None;
        }
        self.lasting.extend(lasts.then(|| (role, Instant::now() + length)));
        scope.spawn(move || {
            sleep(length);
            undo();
        });
        Some((fault, role))
    }

    /// Stops short if the job is about to end too soon.
    fn deliver_all<'scope>(&mut self, scope: &'scope Scope<'scope, 'a>) {
        use Moment::*;
        for number in 0..FAULTS {
            // Its own generator, so that draws which missed don't change the later faults.
            self.rng = Rng::new(self.seed, Purpose::Minibatch, &[number as u64]);
            let wanted = match number {
                0 => StartUp,
                _ if number == FAULTS - 1 => Export,
                _ if number % 2 == 1 => self.pick(&[Training, Evaluation, Checkpoint]),
                _ => self.pick(&[Recovery, Recovery, Evaluation, Checkpoint]),
            };
            self.due =
                if wanted == Export { f64::MAX } else { number as f64 / (FAULTS + 1) as f64 };
            if number % 2 == 1 {
                self.await_progress();
            }
            let pause = Duration::from_millis(self.pick(&[0, 5, 20, 60, 200, 600]));
            let start = Instant::now();
            let moment = self.wait(|now| match wanted {
                StartUp | Recovery => start.elapsed() >= pause,
                Training => false,
                _ => now == wanted,
            });
            let (fault, role) = loop {
                if self.has_ended() || (moment == Export && number < FAULTS - 2) {
                    return;
                }
                if let Some(hit) = self.strike(scope) {
                    break hit;
                }
            };
            self.delivered.push((moment, fault, role));
        }
    }
}

/// Runs `job` to its end under the faults of `seed`, and hands the result to `check`.
pub fn run(
    (job, servers): (&Builder, Servers),
    seed: u64,
    check: impl Fn(&Cluster, &Outcome),
) -> Delivered {
    let mut attempts = (0..ATTEMPTS).map(|_| attempt((job, servers), seed, &check));
    let whole = attempts.find(|delivered| delivered.len() == FAULTS);
    whole.unwrap_or_else(|| panic!("seed {seed}: the job always ended before its {FAULTS} faults"))
}

fn attempt(
    (job, servers): (&Builder, Servers),
    seed: u64,
    check: impl Fn(&Cluster, &Outcome),
) -> Delivered {
    let launcher = [Launcher::Train, Launcher::Relaunching][(seed / 4 + seed) as usize % 2];
    let (scratch, disk) = (tempfile::tempdir().unwrap(), Disk::default());
    let folder = [scratch.path().join("job")];
    let Servers { count: servers, copies } = servers;
    let job = job.clone().servers(servers).launcher(launcher).job_dir(&folder[0]);
    let job = job.args((copies > 1).then(|| format!("--ps-replicas={copies}")));
    let follow = |cluster: Cluster| {
        let mut run = Run {
            cluster: &cluster,
            disk: &disk,
            seed,
            began: Instant::now(),
            lasting: Vec::new(),
            rng: Rng::new(seed, Purpose::Minibatch, &[]),
            launcher,
            counts: (2, servers),
            copies,
            due: 0.0,
            may_fail: false,
            delivered: Vec::new(),
        };
        std::thread::scope(|scope| {
            run.deliver_all(scope);
            disk.may_export.store(true, SeqCst);
        });
        eprintln!("seed {seed}, {launcher:?}: {:?}", run.delivered);
        let outcome = loop {
            let outcome = cluster.wait().unwrap();
            if run.has_ended() {
                break outcome;
            }
        };
        assert_eq!(outcome.exit_code, Some(0), "seed {seed}: {}", outcome.cause);
        check(&cluster, &outcome);
        if launcher == Launcher::Train {
            let roles = (0..4).flat_map(|id| [Role::Server(id), Role::Worker(id)]);
            let left = roles.chain([Role::Master]).filter(|&role| cluster.pid(role).is_some());
            assert_eq!(Vec::from_iter(left), [], "seed {seed}");
        }
        run.delivered
    };
    // Every wake-up of a thread is a read and a write, so seeing those would slow a job severalfold.
    intercept(
        (&folder, &["read", "write"]),
        |call, _, waited| disk.judge(call, waited),
        || job.start().unwrap(),
        follow,
    )
}
