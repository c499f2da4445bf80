//! Seeded runs of random faults, at random moments, on every role.
//!
//! `GRADHIVE_CHAOS_SEEDS=0..200` chooses the seeds. A seed fixes the faults and when they are due;
//! the machine's timing still varies.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::thread::{Scope, sleep};
use std::time::Duration;

use gradhive_core::random::{Purpose, Rng};
use gradhive_harness::{Builder, Cluster, Launcher, Outcome, Role, Status};
use gradhive_tests::{CLICKS, Sandbox, assert_visits, in_repo, optional_data};

use crate::{ALLREDUCE, DENSE, NOISY, ZOO, harnessed, with_zoo};

const ROWS: u32 = 3001;
const EPOCHS: u32 = 8;
const SILENCE: Duration = Duration::from_secs(2);
const FAULTS: u64 = 7;
/// Most of a run is spent waiting for a timeout.
const AT_ONCE: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Moment {
    StartUp,
    Training,
    Evaluation,
    Checkpoint,
    Recovery,
    Export,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Kill,
    Terminate,
    Freeze,
    Scale,
    KillAll,
    Cut,
    Drop,
    Delay,
}

struct Run<'a> {
    cluster: &'a Cluster,
    rng: Rng,
    launcher: Launcher,
    counts: (u32, u32),
    done: Vec<(Moment, Fault, Role)>,
}

impl<'a> Run<'a> {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.below(choices.len())]
    }

    fn is_saving(&self) -> bool {
        let folders = std::fs::read_dir(self.cluster.job_dir().join("checkpoints"))
            .into_iter()
            .flatten()
            .flatten();
        folders.into_iter().any(|folder| !folder.path().join("checkpoint.json").exists())
    }

    /// Waits for `wanted`, but not past `share` of the job. Returns the moment that it is then.
    fn await_moment(&self, wanted: Moment, share: f64) -> Option<Moment> {
        loop {
            let status = self.cluster.status();
            let now = match status.as_ref().map(|status| status.activity.as_str()) {
                _ if self.cluster.has_ended() => return None,
                Some("exporting") => Moment::Export,
                _ if self.is_saving() => Moment::Checkpoint,
                Some("evaluating") => Moment::Evaluation,
                Some("training") => Moment::Training,
                _ if self.done.is_empty() => Moment::StartUp,
                _ => Moment::Recovery,
            };
            let is_late = |status: Status| {
                status.records_total > 0
                    && status.records_trained as f64 > share * status.records_total as f64
            };
            let is_at_once = matches!(wanted, Moment::StartUp | Moment::Recovery);
            if is_at_once
                || (now == wanted && now != Moment::Training)
                || status.is_some_and(is_late)
            {
                return Some(now);
            }
            sleep(Duration::from_millis(1));
        }
    }

    /// Three deaths with no step between them rightly fail a job.
    fn await_progress(&self) {
        let mut lowest = u64::MAX;
        while !self.cluster.has_ended() {
            match self.cluster.status().filter(|status| status.activity == "training") {
                Some(status) if status.model_version > lowest => return,
                Some(status) => lowest = status.model_version,
                None => {}
            }
            sleep(Duration::from_millis(5));
        }
    }

    fn strike<'scope>(&mut self, scope: &'scope Scope<'scope, 'a>, moment: Moment) {
        use Fault::*;
        let cluster = self.cluster;
        let faults = [
            Kill, Kill, Kill, Terminate, Terminate, Freeze, Freeze, Scale, Scale, KillAll, Cut,
            Drop, Delay,
        ];
        let fault = self.pick(&faults[..if self.launcher == Launcher::Train { 10 } else { 13 }]);
        let [worker, server] = [self.counts.0, self.counts.1]
            .map(|count| self.rng.below(count.max(1) as usize) as u32);
        let has_servers = self.counts.1 > 0;
        let holder = if has_servers { Role::Server(server) } else { Role::Worker(worker) };
        let role = self.pick(&[Role::Master, holder, Role::Worker(worker)]);
        // Some end before anyone gives up, and some after.
        let length = self.pick(&[SILENCE / 20, SILENCE / 4, SILENCE * 3 / 2]);
        let undo_later = |undo: fn(&Cluster, Role)| {
            scope.spawn(move || {
                sleep(length);
                undo(cluster, role);
            });
        };
        match fault {
            Kill => drop(cluster.kill(role)),
            Terminate => drop(cluster.terminate(role)),
            Freeze => drop(cluster.freeze(role)),
            Scale => {
                self.counts =
                    (self.pick(&[1, 2, 3]), self.pick(&[1, 2, 3]) * u32::from(has_servers));
                assert!(cluster.scale(self.counts.0, self.counts.1).is_ok() || cluster.has_ended());
            }
            KillAll => cluster.restart_all().unwrap(),
            Cut => cluster.cut(role).unwrap(),
            Drop => cluster.drop_packets(role).unwrap(),
            Delay => cluster.delay(role, Duration::from_millis(30)).unwrap(),
        }
        match fault {
            Freeze => undo_later(|cluster, role| _ = cluster.thaw(role)),
            Cut | Drop | Delay => undo_later(Cluster::heal),
            _ => {}
        }
        self.done.push((moment, fault, role));
    }
}

/// Runs `job` to its end under the faults of `seed`, and hands the result to `check`.
fn run(
    (job, servers): (&Builder, u32),
    seed: u64,
    check: impl Fn(&Cluster, &Outcome),
) -> Vec<(Moment, Fault, Role)> {
    use Moment::*;
    let launcher = [Launcher::Train, Launcher::Relaunching][(seed / 4 + seed) as usize % 2];
    let cluster = job.clone().servers(servers).launcher(launcher).start().unwrap();
    let mut run = Run {
        cluster: &cluster,
        rng: Rng::new(seed, Purpose::Minibatch, &[]),
        launcher,
        counts: (2, servers),
        done: Vec::new(),
    };
    std::thread::scope(|scope| {
        for number in 0..FAULTS {
            let wanted = match number {
                0 => StartUp,
                _ if number == FAULTS - 1 => Export,
                _ if number % 2 == 1 => run.pick(&[Training, Evaluation, Checkpoint]),
                _ => run.pick(&[Recovery, Recovery, Evaluation, Checkpoint]),
            };
            if number % 2 == 1 {
                run.await_progress();
            }
            if matches!(wanted, StartUp | Recovery) {
                sleep(Duration::from_millis(run.pick(&[0, 5, 20, 60, 200, 600])));
            }
            let share = if wanted == Export { 2.0 } else { number as f64 / FAULTS as f64 };
            let Some(moment) = run.await_moment(wanted, share) else { break };
            run.strike(scope, moment);
        }
    });
    eprintln!("seed {seed}, {launcher:?}: {:?}", run.done);
    let outcome = cluster.wait().unwrap();
    assert_eq!(outcome.exit_code, Some(0), "seed {seed}: {}", outcome.cause);
    check(&cluster, &outcome);
    if launcher == Launcher::Train {
        let roles =
            (0..3).flat_map(|id| [Role::Server(id), Role::Worker(id)]).chain([Role::Master]);
        assert_eq!(
            roles.filter(|&role| cluster.pid(role).is_some()).collect::<Vec<_>>(),
            [],
            "seed {seed}"
        );
    }
    run.done
}

fn seeds() -> Range<u64> {
    let text = std::env::var("GRADHIVE_CHAOS_SEEDS").unwrap_or("0..8".to_owned());
    let bounds =
        text.split_once("..").and_then(|(start, end)| Some(start.parse().ok()?..end.parse().ok()?));
    bounds.expect("GRADHIVE_CHAOS_SEEDS is a range, as in 0..200")
}

fn with_data() -> Sandbox {
    let sandbox = with_zoo(ROWS);
    sandbox.write("test.csv", gradhive_tests::clicks(1500, 2));
    sandbox
}

fn job(sandbox: &Sandbox, flags: &str) -> Builder {
    let always = format!("--num-epochs {EPOCHS} --checkpoint-interval 0.15 --max-relaunches 100");
    harnessed(sandbox, &format!("{flags} {always}")).workers(2).servers(2).silence_timeout(SILENCE)
}

/// It overfits, so that the rate falls and the best model is not the last.
const OVERFITTING: &str = "--learning-rate 0.05 --learning-rate-scheduler plateau(factor=0.7)";

#[test]
fn no_faults_change_the_bits_of_a_python_model() {
    let Some(_) = optional_data(
        std::env::var_os("GRADHIVE_PYTHON").unwrap_or("$GRADHIVE_PYTHON".into()).into(),
    ) else {
        return;
    };
    let (sandbox, model) = (with_data(), NOISY.replace("deepfm", "deepfm.DeepFm"));
    let noisy = job(&sandbox, &format!("{CLICKS} {model} {OVERFITTING}"))
        .args(["--model-zoo".into(), in_repo("benches/zoo")]);
    let calm = noisy.clone().workers(1).servers(1).start().unwrap().wait().unwrap();
    assert!(calm.exit_code == Some(0) && calm.export.len() == 3);
    // Fewer, since each of its workers takes seconds to start.
    run_all(seeds().step_by(4), |seed| {
        run((&noisy, 2), seed, |_, rough| {
            assert!(rough.export == calm.export && rough.metrics == calm.metrics, "seed {seed}")
        })
    });
}

#[test]
fn no_faults_change_the_bits_or_the_count_of_visits() {
    let sandbox = with_data();
    let job = |flags: &str| job(&sandbox, flags);
    let noisy = job(&format!("{CLICKS} {NOISY} {OVERFITTING}"));
    let counting = format!("{ZOO} --model-def visits --validation-data test.csv --export last");
    let counters = ["--grads-to-wait 3", "--use-async", "--use-async --prefetch"]
        .map(|mode| job(&format!("{counting} {mode}")));
    let calm = noisy.start().unwrap().wait().unwrap();
    assert!(calm.exit_code == Some(0) && calm.export.len() == 3);

    run_all(seeds(), |seed| match seed % 4 {
        0 | 1 => run((&noisy, 2), seed, |_, rough| {
            assert!(rough.export == calm.export && rough.metrics == calm.metrics, "seed {seed}")
        }),
        mode => run(
            (&counters[mode as usize - 2 + usize::from(seed % 12 == 7)], 2),
            seed,
            |cluster, _| assert_visits(cluster.job_dir(), (ROWS, EPOCHS)),
        ),
    });
}

#[test]
fn no_faults_change_the_bits_of_an_allreduce_job() {
    let sandbox = with_data();
    let images =
        optional_data("/usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz".into());
    let cnn = images.map(|images| {
        format!("--model-def cnn --training-data {} --minibatch-size 4 --grads-to-wait 3 --max-steps 100 --checkpoint-steps 20", images.display())
    });
    let models =
        Vec::from_iter([format!("{DENSE} {OVERFITTING}")].into_iter().chain(cnn).map(|flags| {
            let calm = job(&sandbox, &flags).start().unwrap().wait().unwrap();
            assert!(calm.exit_code == Some(0) && calm.export.len() >= 2);
            (job(&sandbox, &format!("{flags} {ALLREDUCE}")), calm)
        }));
    // Three of each eight seeds, the last of them on the CNN.
    run_all(seeds().filter(|seed| [0, 3, 6].contains(&(seed % 8))), |seed| {
        let (job, calm) = &models[usize::from(seed % 8 == 6) % models.len()];
        run((job, 0), seed, |_, rough| {
            assert!(rough.export == calm.export && rough.metrics == calm.metrics, "seed {seed}")
        })
    });
}

fn run_all(
    seeds: impl Iterator<Item = u64> + Send,
    one: impl Fn(u64) -> Vec<(Moment, Fault, Role)> + Sync,
) {
    let (seeds, tally, failed) =
        (Mutex::new(seeds), Mutex::new(BTreeMap::new()), Mutex::new(Vec::new()));
    let work = || {
        while let Some(seed) = { seeds.lock().unwrap().next() } {
            let Ok(done) = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| one(seed)))
            else {
                failed.lock().unwrap().push(seed);
                continue;
            };
            for name in done
                .iter()
                .flat_map(|(moment, fault, _)| [format!("during {moment:?}"), format!("{fault:?}")])
            {
                *tally.lock().unwrap().entry(name).or_insert(0) += 1;
            }
        }
    };
    std::thread::scope(|scope| (0..AT_ONCE).for_each(|_| _ = scope.spawn(work)));
    eprintln!("faults: {:?}", tally.lock().unwrap());
    assert_eq!(*failed.lock().unwrap(), [0u64; 0], "these seeds failed");
}
