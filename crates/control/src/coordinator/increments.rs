//! Decides whether a checkpoint is whole, or has only the rows that changed since the last.

use gradhive_core::Placement;
use gradhive_storage::{ChainSize, CheckpointId};

use super::job::Job;
use crate::outbox::{Attempt, Pending};
use crate::requests::{Call, SnapshotSize, StoreOp};

/// A process that scores a checkpoint has all the files of its chain open at once.
const MOST_FILES: usize = 512;

/// Finds out whether the next checkpoint can build on `parent`.
#[derive(Debug)]
pub(super) struct Weighing {
    parent: CheckpointId,
    state: State,
}

#[derive(Debug)]
enum State {
    AskingServers(Pending<SnapshotSize>),
    /// It also shows that no file of the chain has gone since it was written.
    AskingStore(Next, Pending<Option<ChainSize>>),
}

/// The next checkpoint's files.
#[derive(Clone, Copy, Debug)]
struct Next {
    files: usize,
    whole_bytes: u64,
    increment_bytes: u64,
}

impl Next {
    fn saves_enough(self) -> bool {
        self.increment_bytes <= self.whole_bytes / 2
    }

    /// A chain ends before it would take half as long again to load as a whole checkpoint.
    fn fits(self, chain: ChainSize, most_increments: u32) -> bool {
        chain.increments < most_increments
            && chain.files + self.files <= MOST_FILES
            && chain.bytes + self.increment_bytes <= self.whole_bytes + self.whole_bytes / 2
    }
}

impl Weighing {
    pub(super) fn begin(job: &mut Job, primaries: &Placement, parent: CheckpointId) -> Self {
        let measure = Call::Measure { parent: job.config.checkpoint_path(parent) };
        Self { parent, state: State::AskingServers(job.outbox.call_all(primaries, measure)) }
    }

    /// Gives the checkpoint to build on, if any.
    pub(super) fn advance(&mut self, job: &mut Job) -> Attempt<Option<CheckpointId>> {
        loop {
            self.state = match &self.state {
                State::AskingServers(asking) => {
                    let sizes = job.outbox.answers(asking)?;
                    let increments: Option<u64> = sizes.iter().map(|own| own.increment_bytes).sum();
                    let next = increments.map(|increment_bytes| Next {
                        files: sizes.len(),
                        whole_bytes: sizes.iter().map(|own| own.whole_bytes).sum(),
                        increment_bytes,
                    });
                    let Some(next) = next.filter(|next| next.saves_enough()) else {
                        return Ok(None);
                    };
                    State::AskingStore(next, job.outbox.store(StoreOp::MeasureChain(self.parent)))
                }
                State::AskingStore(next, asking) => {
                    let (chain, most) =
                        (job.outbox.answer(asking)?, job.config.settings.checkpoint_increments);
                    return Ok(chain.filter(|&chain| next.fits(chain, most)).map(|_| self.parent));
                }
            };
        }
    }
}
