//! One slot's part in a job: it starts and ends its copies as the meeting says.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::time::Duration;

use gradhive_core::paths::is_remote;
use gradhive_core::{Error, Result, quoted};
use gradhive_launch::describe_exit;
use gradhive_process::say;
use gradhive_rendezvous::internal::{Briefing, Cue, Entry, Request, Slot, name_of, variables};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::Interruptions;
use super::args::CommonArgs;
use super::child::{Child, Group, Nursery};
use super::output::Relay;
use super::slurm::SlurmTask;

/// How long an interrupted command waits for a slow reader of its output.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// How long a copy's SIGTERM is held back, in case whoever ends the job sends it one too. Slurm may reach
/// another node first, and that slot then ends the meeting.
const SIGNAL_SPREAD: Duration = Duration::from_millis(50);
const SLURM_SIGNAL_SPREAD: Duration = Duration::from_secs(1);

pub struct Task<'a> {
    pub args: &'a CommonArgs,
    pub nursery: &'a Nursery,
    /// Of the slots in one process, only one tells the news.
    pub is_narrator: bool,
}

/// A slot's copies.
#[derive(Default)]
struct Crew {
    groups: BTreeMap<u32, Group>,
    exits: JoinSet<(u32, ExitStatus, Child)>,
    /// What ended copies have left. It holds up no report, so that the first to fail is the one named.
    stragglers: JoinSet<()>,
    relays: Vec<Relay>,
    /// When those that run get SIGTERM, and then SIGKILL.
    terminate_at: Option<Instant>,
    kill_at: Option<Instant>,
    was_ended: bool,
}

impl Crew {
    /// Has those that run get SIGTERM after `delay`, unless they are to get it sooner.
    fn end_after(&mut self, delay: Duration) {
        let time = Instant::now() + delay;
        self.terminate_at = Some(self.terminate_at.map_or(time, |earlier| earlier.min(time)));
    }
}

async fn until(time: Option<Instant>) {
    match time {
        Some(time) => sleep_until(time).await,
        None => std::future::pending().await,
    }
}

impl Task<'_> {
    /// Returns the job's outcome, once none of the slot's copies is left.
    pub async fn attend(
        &self,
        request: Request,
        known: Option<Entry>,
        mut signals: Interruptions,
    ) -> Result<()> {
        // A little late, so that a meeting that never began says who was missing.
        let mut deadline =
            self.args.timeout.map(|limit| Instant::now() + limit.0 + Duration::from_millis(500));
        let mut slot = tokio::select! {
            slot = Slot::enter(request.clone(), known) => slot?,
            Ok(signal) = signals.wait_for(Option::is_some) => return Err(signal.clone().expect("it was waited for").0),
        };
        let (mut crew, mut outcome) = (Crew::default(), None);
        let spread =
            if SlurmTask::from_env()?.is_some() { SLURM_SIGNAL_SPREAD } else { SIGNAL_SPREAD };
        while outcome.is_none() || !crew.groups.is_empty() {
            let now = Instant::now;
            tokio::select! {
                Some(Ok((copy, status, child))) = crew.exits.join_next() => {
                    crew.was_ended |= self.nursery.were_all_signalled();
                    crew.stragglers.spawn(child.retire(self.args.stop_timeout.0));
                    crew.groups.remove(&copy);
                    let was_ended = crew.was_ended && !status.success();
                    slot.report(copy, status.code(), &if was_ended { "was ended with the job".to_owned() } else { describe_exit(status) });
                }
                Ok(()) = signals.changed() => match signals.borrow().clone() {
                    Some((signal, false)) => {
                        slot.object(&signal);
                        crew.end_after(spread);
                    }
                    _ => (crew.kill_at, crew.was_ended) = (Some(now()), true),
                },
                () = until(deadline) => {
                    let limit = deadline.take().and(self.args.timeout).expect("it set the deadline");
                    slot.object(&Error::failed(format!("the job ran past --timeout {limit}")));
                    crew.end_after(Duration::ZERO);
                }
                () = until(crew.terminate_at) => {
                    let end = if self.nursery.were_all_signalled() { Group::note_terminated } else { Group::terminate };
                    crew.groups.values().for_each(end);
                    (crew.terminate_at, crew.was_ended) = (None, true);
                    crew.kill_at.get_or_insert(now() + self.args.stop_timeout.0);
                }
                () = until(crew.kill_at) => {
                    crew.groups.values().for_each(|group| group.kill());
                    crew.kill_at = None;
                }
                cue = slot.next(), if outcome.is_none() => match cue {
                    Cue::Start(briefing) => self.start(&request, &briefing, &mut slot, &mut crew),
                    Cue::End(has_succeeded) => {
                        let linger = self.args.helper_linger.filter(|_| has_succeeded);
                        crew.end_after(linger.map_or(spread, |linger| linger.0));
                    }
                    Cue::Restart(cause) if self.is_narrator => say(&format!("warning: {cause}. All copies start again")),
                    Cue::Restart(_) => {}
                    Cue::Over(end) => {
                        outcome = Some(end);
                        crew.end_after(spread);
                    }
                },
            }
        }
        slot.leave().await;
        let remains = async {
            crew.stragglers.join_all().await;
            for relay in crew.relays {
                relay.drain().await;
            }
        };
        let impatience = async {
            drop(signals.wait_for(Option::is_some).await);
            sleep(LAST_WORDS).await;
        };
        tokio::select! {
            () = remains => {}
            () = impatience => {}
        }
        outcome.expect("the loop waits for it")
    }

    fn start(&self, request: &Request, briefing: &Briefing, slot: &mut Slot, crew: &mut Crew) {
        (crew.terminate_at, crew.kill_at, crew.was_ended) = (None, None, false);
        crew.stragglers = JoinSet::new();
        for &copy in &briefing.own {
            match self.spawn(request, briefing, copy) {
                Ok((mut child, relays)) => {
                    crew.groups.insert(copy, child.group.clone());
                    crew.exits.spawn(async move { (copy, child.wait().await, child) });
                    crew.relays.extend(relays);
                }
                Err(error) => {
                    slot.object(&error);
                    slot.report(copy, None, "could not be started");
                }
            }
        }
    }

    fn spawn(
        &self,
        request: &Request,
        briefing: &Briefing,
        place: u32,
    ) -> Result<(Child, [Relay; 2])> {
        let (copy, words) = (&briefing.cluster.copies[place as usize], &self.args.command);
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        for (name, value) in variables(request, briefing, place, |name| std::env::var(name).ok()) {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        let log = request.job_dir.as_deref().filter(|folder| !is_remote(folder)).map(|folder| {
            let path = folder.join(format!("logs/{}-{}.log", copy.role, copy.index));
            let file = fs::create_dir_all(folder.join("logs"))
                .and_then(|()| File::options().create(true).append(true).open(&path));
            file.map(Arc::new).map_err(|e| {
                Error::input(format!("can't write {}: {e}; check --job-dir", path.display()))
            })
        });
        let log = log.transpose()?;
        let attempt = || {
            let ((out, to_out), (err, to_err)) = (io::pipe()?, io::pipe()?);
            let relay = |from, is_stderr| {
                Relay::start(from, format!("[{}] ", name_of(copy)), is_stderr, log.clone())
            };
            let relays = [relay(out, false)?, relay(err, true)?];
            command.stdout(to_out).stderr(to_err);
            io::Result::Ok((self.nursery.spawn(command)?, relays))
        };
        attempt().map_err(|e| {
            let program = quoted(&words[0].to_string_lossy());
            Error::input(format!(
                "can't start {program}: {e}; check what follows `--`, which no shell reads"
            ))
        })
    }
}
