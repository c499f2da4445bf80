//! Ends a [move](super::mover): pauses the job for the last round of copying, and makes the new layout the job's.
//!
//! Writing it in the journal is what decides. The recovery that follows, by this master or by a successor,
//! then tells each server to use its new copies. Until then all the old ones are whole.

use super::job::Job;
use super::mover::Move;
use super::pause::Pause;
use super::run::Run;
use crate::outbox::{Attempt, Halt, Pending, wait_until};

#[derive(Debug)]
pub(super) enum Switching {
    /// After a load, nothing is trained until the other copies have been made, or can't be.
    AwaitingCopies,
    Pausing(Box<Move>, Pause),
    Copying(Box<Move>, Pause),
    /// It didn't work, so the job goes on as it was.
    Resuming(Pending<()>),
    Journaling,
}

/// How it ended.
pub(super) enum Switched {
    /// The job needs a recovery.
    Moved,
    NotYet,
}

impl Switching {
    /// Whether it has the move in hand, and so must be left to end.
    pub(super) fn has_begun(&self) -> bool {
        !matches!(self, Self::AwaitingCopies)
    }

    pub(super) fn advance(&mut self, job: &mut Job, run: &mut Run) -> Attempt<Switched> {
        loop {
            *self = match self {
                Self::AwaitingCopies if !run.mover.is_copying() => return Ok(Switched::NotYet),
                Self::AwaitingCopies => {
                    wait_until(run.mover.is_ready(job) && run.checkpoints.is_idle())?;
                    let pause = Pause::begin(job, run.placement().clone(), run.mover.failed_pauses);
                    Self::Pausing(run.mover.take().expect("it is ready").into(), pause)
                }
                Self::Pausing(_, pause) => {
                    let applied = pause.advance(job)?;
                    let (mut paused, pause) = self.take_move();
                    match applied {
                        Some(applied) => {
                            paused.begin_last_round(job, applied);
                            Self::Copying(paused, pause)
                        }
                        None => {
                            run.mover.put_off(job, *paused);
                            Self::Resuming(pause.resume(job))
                        }
                    }
                }
                Self::Copying(copying, _) => match copying.await_round(job) {
                    Ok(()) => commit(job, run, *self.take_move().0),
                    Err(Halt::Failed(error)) => {
                        let (failed, pause) = self.take_move();
                        run.mover.fail(job, *failed, &error);
                        Self::Resuming(pause.resume(job))
                    }
                    Err(other) => return Err(other),
                },
                Self::Resuming(resuming) => {
                    return job.outbox.answers(resuming).map(|_| Switched::NotYet);
                }
                Self::Journaling => return job.sync_journal().map(|()| Switched::Moved),
            };
        }
    }

    fn take_move(&mut self) -> (Box<Move>, Pause) {
        match std::mem::replace(self, Self::AwaitingCopies) {
            Self::Pausing(own, pause) | Self::Copying(own, pause) => (own, pause),
            other => unreachable!("{other:?} has no move"),
        }
    }
}

fn commit(job: &mut Job, run: &mut Run, Move { layout, servers, .. }: Move) -> Switching {
    // The new servers are needed from now on, even if the job is scaled down again at once.
    job.members.servers_in_use = job.members.servers_in_use.max(servers.len() as u32);
    let loaded = job.journal.loaded.as_mut().expect("the servers hold the job");
    (loaded.instances, loaded.layout, loaded.moved_in) =
        (servers, layout, run.placement().generation);
    job.write_journal();
    run.has_moved = true;
    run.suspend(job);
    Switching::Journaling
}
