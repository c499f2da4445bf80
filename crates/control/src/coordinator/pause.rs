//! Brings some copies to a halt at one exact version, for a checkpoint or a move.
//!
//! They are paused, and each then catches up with the steps that any other has applied.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use gradhive_core::{Applied, Placement, StepSet};

use super::job::Job;
use super::position::Position;
use crate::outbox::{Attempt, Pending};
use crate::requests::Call;

/// Between tries, when an asynchronous job's servers could not be brought to one version.
pub(super) const RETRY: Duration = Duration::from_secs(1);
/// How long paused asynchronous servers wait for pushes in flight. It doubles while that fails.
const ALIGN_TIMEOUT: Duration = Duration::from_millis(150);
const MAX_DOUBLINGS: u32 = 5;

#[derive(Debug)]
pub(super) struct Pause {
    /// Numbers the pauses, so that a server can tell a late copy of a call from a new one.
    pub serial: u64,
    copies: Placement,
    timeout: Duration,
    /// Once all are paused: the steps that each must have, and when they are given up on.
    goal: Option<(StepSet, Instant)>,
    asking: Pending<Applied>,
}

impl Pause {
    /// Pauses all of `copies`, after so many `failed_tries` in a row.
    pub(super) fn begin(job: &mut Job, copies: Placement, failed_tries: u32) -> Self {
        job.pauses += 1;
        let (serial, timeout) =
            (job.pauses, ALIGN_TIMEOUT * (1 << failed_tries.min(MAX_DOUBLINGS)));
        let asking = job.outbox.call_all(&copies, Call::Pause { serial });
        Self { serial, copies, timeout, goal: None, asking }
    }

    /// Gives the steps that they all have, or `None` if a push has reached only some of them.
    pub(super) fn advance(&mut self, job: &mut Job) -> Attempt<Option<Applied>> {
        loop {
            let (position, now) = (Position::of(job.outbox.answers(&self.asking)?), job.clock.real);
            if position.is_aligned() {
                return Ok(Some(position.least));
            }
            // A synchronous server catches up at once. An asynchronous one waits for the pushes that it
            // lacks, which never come if their worker has died.
            let (steps, until) = self.goal.get_or_insert((position.anywhere, now + self.timeout));
            if now > *until {
                return Ok(None);
            }
            let align = Call::Align { serial: self.serial, steps: steps.clone() };
            self.asking = job.outbox.call_all(&self.copies, align);
        }
    }

    /// Ends it, with nothing written.
    pub(super) fn resume(&self, job: &mut Job) -> Pending<()> {
        self.save(job, (None, None), false)
    }

    /// Has them begin to write to `folder`, if there is one. An increment has a `parent`.
    pub(super) fn save(
        &self,
        job: &mut Job,
        (folder, parent): (Option<PathBuf>, Option<PathBuf>),
        stay_paused: bool,
    ) -> Pending<()> {
        let save = Call::Save { serial: self.serial, folder, parent, stay_paused };
        job.outbox.call_all(&self.copies, save)
    }
}
