//! `gradhive evaluate --follow`: scores each checkpoint of a job once, and ends with the job.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, Instant};

use gradhive_core::paths::anchored;
use gradhive_core::settings::Settings;
use gradhive_core::{Error, ErrorKind, Result};
use gradhive_process::{Signals, TimeoutArgs, working_dir};
use gradhive_storage::{Checkpoint, CheckpointId, JobFolder, Saved};

use crate::display::Display;
use crate::evaluate::{self, Args, FollowArgs};
use crate::supervise::Failure;

const POLL: Duration = Duration::from_millis(100);

/// Decides which checkpoint is next. A step that a job takes again after a loss is not scored again.
#[derive(Debug)]
struct Queue {
    taken: BTreeSet<u64>,
    not_before: Instant,
    throttle: Duration,
}

impl Queue {
    fn next(
        &mut self,
        whole: &[CheckpointId],
        has_ended: bool,
        now: Instant,
    ) -> Option<CheckpointId> {
        let version =
            whole.iter().find(|id| id.version > 0 && !self.taken.contains(&id.version))?.version;
        (has_ended || now >= self.not_before).then_some(())?;
        self.taken.insert(version);
        self.not_before = now + self.throttle;
        whole.iter().rfind(|id| id.version == version).copied()
    }
}

pub fn run(mut args: Args) -> Result<(), Failure> {
    let FollowArgs { follow, start_delay, throttle, connect_timeout } = args.following.clone();
    let folder =
        JobFolder::new(&anchored(&working_dir()?, follow.as_deref().unwrap_or(Path::new("."))));
    let timeout = connect_timeout.unwrap_or(TimeoutArgs::default().connect_timeout);
    let (mut heard, checkpoints, mut seen) =
        (Instant::now(), folder.checkpoints(), BTreeSet::new());
    let mut queue = Queue {
        taken: BTreeSet::new(),
        not_before: heard + start_delay.unwrap_or_default(),
        throttle: throttle.unwrap_or_default(),
    };
    let runtime = gradhive_process::runtime(1)?;
    let mut signals = runtime.block_on(async { Signals::new() })?;
    let pruned = |version| {
        Display::new().line(&format!(
        "warning: the checkpoint of step {version} was removed before it was scored; raise the job's --keep-checkpoint-max"
    ))
    };
    loop {
        // Before the listing, so that the last checkpoint is in it.
        let is_running = folder.is_job()? && folder.is_running()?;
        let (summary, whole) = (folder.summary()?.filter(|_| !is_running), checkpoints.list()?);
        let present: BTreeSet<u64> =
            whole.iter().map(|id| id.version).filter(|&version| version > 0).collect();
        seen.difference(&present)
            .filter(|version| !queue.taken.contains(version))
            .copied()
            .for_each(pruned);
        if let Some((last, next)) =
            seen.last().zip(present.first()).filter(|(last, next)| last < next)
        {
            Display::new().line(&format!("warning: any checkpoints between steps {last} and {next} were removed before they were scored"));
        }
        seen = present;
        if let Some(id) = queue.next(&whole, summary.is_some(), Instant::now()) {
            take_defaults(&mut args, folder.settings()?.unwrap_or_default());
            let checkpoint = Checkpoint::open(&checkpoints.path(id))
                .map_err(|unusable| Failure::Own(unusable.into()));
            match checkpoint
                .and_then(|checkpoint| evaluate::score(Saved::Checkpoint(checkpoint), &args))
            {
                Err(
                    Failure::Told(1 | 2)
                    | Failure::Own(Error { kind: ErrorKind::Input | ErrorKind::Failed, .. }),
                ) if !checkpoints.list()?.contains(&id) => {
                    // It may have been taken again, under another name.
                    queue.taken.remove(&id.version);
                }
                scored => scored?,
            }
            heard = Instant::now();
            continue;
        }
        match summary {
            Some(summary) => {
                return Ok(summary
                    .outcome()
                    .map(drop)
                    .map_err(|error| error.within("the job has ended"))?);
            }
            None if is_running => heard = Instant::now(),
            None if heard.elapsed() >= timeout.0 => {
                let folder = folder.path().display();
                return Err(Error::failed(format!(
                    "no master has run in {folder} for {timeout}; check --follow, or resume the job"
                ))
                .into());
            }
            None => {}
        }
        if let Ok(signal) = runtime.block_on(async {
            tokio::time::timeout(folder.poll_interval(POLL), signals.next()).await
        }) {
            return Err(signal.into());
        }
    }
}

fn take_defaults(args: &mut Args, job: Settings) {
    if args.validation_data.is_none() {
        args.validation_data = Some(job.validation_data);
        args.scoring.max_bad_records.get_or_insert(job.max_bad_records.count());
    }
}

#[cfg(test)]
mod tests {
    use gradhive_core::Generation;

    use super::*;

    #[test]
    fn each_step_is_taken_once_after_the_delay_and_the_throttle_which_end_with_the_job() {
        let (start, second) = (Instant::now(), Duration::from_secs(1));
        let mut queue =
            Queue { taken: BTreeSet::new(), not_before: start + 5 * second, throttle: 10 * second };
        let whole = [(0, 1), (4, 1), (8, 1), (8, 2), (9, 2)].map(|(version, generation)| {
            CheckpointId { version, generation: Generation(generation), serial: 0 }
        });
        let taken =
            [(4, false), (5, false), (14, false), (15, false), (16, false), (16, true), (99, true)]
                .map(|(seconds, has_ended)| {
                    queue.next(&whole, has_ended, start + seconds * second)
                });
        assert_eq!(taken, [None, Some(whole[1]), None, Some(whole[3]), None, Some(whole[4]), None]);
    }
}
