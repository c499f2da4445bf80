//! The phases of a job, and what leads from one to the next.
//!
//! ```text
//! Starting ─▶ Gathering ─▶ Recovering ─▶ Locating ─▶ Training ⇄ AtCut ─▶ Finishing ─▶ Ended
//!                 ▲                          └─────▶ Scoring (evaluate, predict) ────▶ Ended
//!                 ├── a holder of the model is lost, in any later phase
//!                 ├── Switching: new copies of shards are ready, for a lost server or another size
//!                 ├── Draining: the notice of a server with a shard's only copy. A stop goes from there to Ended
//!                 └── Failing: an error that a loss turns out to explain. Otherwise it goes to Ended
//! ```
//!
//! A stream goes round by `Training ─▶ Settling ─▶ AtCut ─▶ AwaitingRecords ─▶ Training`.

use std::time::{Duration, Instant};

use gradhive_core::{Error, ErrorKind, Result, Role};

use super::Coordinator;
use super::at_cut::{AfterCut, AtCut};
use super::between_segments::{Awaited, AwaitingRecords, Settling};
use super::blame::MAX_ATTEMPTS;
use super::draining::{Drained, Draining, dismiss_spare_servers, must_leave_servers};
use super::evaluation::Evaluating;
use super::finishing::Finishing;
use super::gathering::{Gathering, surviving_copies};
use super::job::Job;
use super::position::Position;
use super::recovery::{Recovered, Recovering};
use super::run::Run;
use super::starting::Starting;
use super::switching::{Switched, Switching};
use super::training::Training;
use crate::outbox::{Attempt, Halt, Pending, wait_until};
use crate::requests::{Bulk, Call, Observation};

/// A failed call is put down to a lost server if one is missed within this long.
const LOSS_WAIT: Duration = Duration::from_millis(1500);
/// The longest that a new master puts off a stop, to find the servers and save what they hold.
const ADOPTION_WAIT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(super) enum Phase {
    /// Reads the data, and waits for the first workers, which declare the model.
    Starting(Starting),
    /// Waits for the processes that will hold the model.
    Gathering(Gathering),
    /// Gets the model into their memory: as they have it, or else from a checkpoint.
    Recovering(Recovering),
    /// Asks them which steps they have applied.
    Locating(Pending<Observation>),
    /// Has the workers train, up to the next cut.
    Training(Training),
    /// Evaluates and takes a checkpoint, while no step can be applied.
    AtCut(AtCut),
    /// Takes a stream's scores for the segment that has just been trained.
    Settling(Settling),
    /// Waits until a stream's next segment is in the master's memory and in its journal.
    AwaitingRecords(AwaitingRecords),
    /// Exports the best model.
    Finishing(Finishing),
    /// All the work of a job that only scores a saved model.
    Scoring(Evaluating),
    /// Pauses the job, to go on with the new copies that servers have made.
    Switching(Switching),
    /// Takes a last checkpoint, in order to stop or to move to other servers.
    Draining(Draining),
    /// A task has killed too many workers. This finds out which rows it reads, and keeps the cause of
    /// the last death.
    NamingRows(Pending<String>, String),
    /// Waits until this time, to see whether the error was only the first sign of a lost process.
    Failing(Error, Instant),
    /// Why the job succeeded, or else its error.
    Ended(Result<String>),
}

impl Phase {
    fn locating(job: &mut Job, run: &Run) -> Self {
        Self::Locating(job.outbox.call_all(run.placement(), Call::Observe { await_version: 0 }))
    }

    /// What comes after a recovery.
    fn working(job: &mut Job, run: &Run) -> Self {
        match run.data.training {
            Some(_) => Self::locating(job, run),
            None => Self::Scoring(Evaluating::validation(job, run, 0, job.progress.epoch)),
        }
    }

    /// What servers at `position` need next.
    fn from_position(job: &mut Job, run: &mut Run, position: Position) -> Self {
        match (&run.stream, position.common_step()) {
            (Some(stream), _) if stream.is_still(&position) => {
                Self::Settling(Settling::new(position))
            }
            (None, Some(_)) => Self::AtCut(AtCut::begin(job, run, position)),
            _ => Self::going_on(job, run, position),
        }
    }

    /// What takes servers at `position` to the next cut.
    fn going_on(job: &mut Job, run: &mut Run, position: Position) -> Self {
        match run.stream {
            Some(_) => Self::AwaitingRecords(AwaitingRecords::new(job, position)),
            None => Self::Training(Training::begin(job, run, position)),
        }
    }

    /// Drops all work on the present holders of the model, and looks for the next.
    fn gathering(job: &mut Job, run: &mut Run) -> Self {
        run.suspend(job);
        Self::Gathering(Gathering::begin(job, run))
    }

    /// The next phase, once this one is done.
    fn advance(&mut self, job: &mut Job, run: &mut Run) -> Attempt<Self> {
        Ok(match self {
            Self::Gathering(gathering) => {
                (run.holders, run.layout) = gathering.advance(job)?;
                Self::Recovering(Recovering::begin(job))
            }
            Self::Recovering(recovering) => match recovering.advance(job, run)? {
                Recovered::Loaded if run.is_live && job.config.settings.ps_replicas > 1 => {
                    Self::Switching(Switching::AwaitingCopies)
                }
                Recovered::Loaded | Recovered::Adopted => Self::working(job, run),
                Recovered::NotWithThese => Self::gathering(job, run),
            },
            Self::Switching(switching) => match switching.advance(job, run)? {
                Switched::Moved => Self::gathering(job, run),
                Switched::NotYet => Self::working(job, run),
            },
            Self::Locating(observing) => {
                let position = Position::observed(job.outbox.answers(observing)?, run.placement());
                Self::from_position(job, run, position)
            }
            Self::Training(training) => {
                let position = training.advance(job, run)?;
                Self::from_position(job, run, position)
            }
            Self::AtCut(at_cut) => match at_cut.advance(job, run)? {
                (position, AfterCut::GoOn) => Self::going_on(job, run, position),
                (position, AfterCut::Finish(why)) => {
                    Self::Finishing(Finishing::begin(job, run, &position, why))
                }
            },
            Self::Settling(settling) => {
                let position = settling.advance(job, run)?;
                Self::AtCut(AtCut::begin(job, run, position))
            }
            Self::AwaitingRecords(awaiting) => match awaiting.advance(job, run)? {
                (position, Awaited::Records) => Self::Training(Training::begin(job, run, position)),
                (position, Awaited::Other) => Self::Settling(Settling::new(position)),
            },
            Self::Finishing(finishing) => {
                let why = finishing.advance(job, run)?;
                // A stream that is stopped exports its model, but is not over.
                Self::Ended(job.stop.clone().filter(|_| run.stream.is_some()).map_or(Ok(why), Err))
            }
            Self::Scoring(evaluating) => {
                let evaluation = evaluating.advance(job, run)?;
                run.findings.warn_of_skew(job, &evaluation.skew);
                super::findings::report_scores(job, &run.data, evaluation);
                Self::Ended(Ok("scored the model".into()))
            }
            Self::Draining(draining) => match draining.advance(job, run)? {
                Drained::Released => Self::gathering(job, run),
                Drained::Stopped(why) => Self::giving_up(job, run, why),
                Drained::NotYet => Self::working(job, run),
            },
            Self::NamingRows(naming, cause) => {
                let work = job.outbox.answer(naming)?;
                let why = format!("{MAX_ATTEMPTS} workers died on {work}; the last time, {cause}");
                Self::giving_up(job, run, Error::failed(why))
            }
            Self::Failing(error, until) => {
                // A loss that is noticed meanwhile ends this phase from outside, in `interruption`.
                let is_silent =
                    |role| matches!(role, Role::Server(id) if !job.members.servers.answers(id));
                if run.holders.iter().any(|(role, _)| is_silent(*role)) {
                    tracing::warn!("{error}");
                    return Ok(Self::gathering(job, run));
                }
                wait_until(job.now() >= *until)?;
                Self::giving_up(job, run, error.clone())
            }
            Self::Starting(_) | Self::Ended(_) => return Err(Halt::Waiting),
        })
    }

    /// Whether the model is in use, and the phase may be left for any reason.
    fn is_working(&self) -> bool {
        match self {
            Self::Switching(switching) => !switching.has_begun(),
            _ => matches!(
                self,
                Self::Locating(_)
                    | Self::Training(_)
                    | Self::AtCut(_)
                    | Self::Settling(_)
                    | Self::AwaitingRecords(_)
                    | Self::Finishing(_)
                    | Self::Scoring(_)
            ),
        }
    }

    /// A phase to go to at once, whatever this one is in the middle of.
    fn interruption(&self, job: &mut Job, run: &mut Run) -> Option<Self> {
        if matches!(self, Self::Starting(_) | Self::Gathering(_) | Self::Ended(_)) {
            return None;
        }
        // The export is stored whatever happens now, so the job must not end as if it weren't.
        if matches!(self, Self::Finishing(finishing) if finishing.is_publishing()) {
            return None;
        }
        if self.is_working() && job.stop.is_none() {
            dismiss_spare_servers(job, run);
        }
        if !run.holders.iter().all(|(role, instance)| job.members.instance(*role) == Some(instance))
        {
            match self {
                // The task is at fault, whoever else is lost.
                Self::NamingRows(..) => return None,
                Self::Failing(error, _) => tracing::warn!("{error}"),
                _ => {}
            }
            return Some(Self::gathering(job, run));
        }
        if !self.is_working() {
            return None;
        }
        if run.is_live && !matches!(self, Self::Finishing(_)) {
            super::mover::advance(job, run);
        }
        let stops_now =
            job.stop.is_some() && !run.stream.as_mut().is_some_and(|stream| stream.winds_down(job));
        if run.drain_after.is_some_and(|at| job.now() < at) {
            None
        } else if stops_now || must_leave_servers(job, run) {
            Some(Self::Draining(Draining::begin(job)))
        } else if job.stop.is_some() {
            None
        } else if matches!(self, Self::Training(_) | Self::AwaitingRecords(_))
            && run.mover.is_ready(job)
            && run.checkpoints.is_idle()
        {
            Some(Self::Switching(Switching::AwaitingCopies))
        } else {
            // A new worker of an all-reduce job copies the model from the others, with no checkpoint.
            (job.members.replicas().count() > run.holders.len()).then(|| Self::gathering(job, run))
        }
    }

    /// What comes after `error` in a phase that uses the holders of the model.
    fn failing(job: &mut Job, run: &mut Run, error: Error) -> Self {
        if error.kind != ErrorKind::Failed {
            return Self::giving_up(job, run, error);
        }
        run.suspend(job);
        Self::Failing(error, job.now() + LOSS_WAIT)
    }

    /// Ends the job with `error`, unless there are steps that can still be saved.
    fn giving_up(job: &mut Job, run: &mut Run, error: Error) -> Self {
        // Workers that failed to form a group may hold steps that no checkpoint has. Each has the whole
        // model, so one of them can save it alone.
        let has_copies =
            run.holders.iter().filter(|(role, _)| matches!(role, Role::Worker(_))).count() > 1;
        if has_copies && !run.was_live {
            tracing::warn!("{error}");
            job.request_stop(error);
            return Self::gathering(job, run);
        }
        run.suspend(job);
        Self::Ended(Err(error))
    }
}

impl Coordinator {
    /// Goes from phase to phase, until one has to wait.
    pub(super) fn advance(&mut self) {
        while let Some(next) = self.next_phase() {
            self.phase = next;
            self.stop_deadline = None;
        }
    }

    /// Ends the job at once, unless it has ended.
    pub(super) fn end(&mut self, outcome: Result<String>) {
        if self.outcome().is_none() {
            self.run.iter_mut().for_each(|run| run.suspend(&mut self.job));
            self.phase = Phase::Ended(outcome);
        }
    }

    fn next_phase(&mut self) -> Option<Phase> {
        let early_stop = self.early_stop();
        let (phase, job) = (&mut self.phase, &mut self.job);
        let Some(run) = &mut self.run else {
            let Phase::Starting(starting) = phase else { return None };
            return match early_stop.map_or_else(|| starting.advance(job), |why| Err(why.into())) {
                Ok(run) => Some(Phase::gathering(job, self.run.insert(run))),
                Err(Halt::Failed(error)) => Some(Phase::Ended(Err(error))),
                Err(_) => None,
            };
        };
        if let Some(next) = phase.interruption(job, run) {
            return Some(next);
        }
        let attempt = match early_stop {
            Some(why) => Err(why.into()),
            None => run.advance_beside(job).and_then(|()| phase.advance(job, run)),
        };
        match attempt {
            Ok(next) => Some(next),
            Err(Halt::Waiting) => None,
            Err(Halt::Failed(error)) if matches!(phase, Phase::Gathering(_)) => {
                Some(Phase::Ended(Err(error)))
            }
            Err(Halt::Failed(error)) if job.stop.as_ref() == Some(&error) => {
                Some(Phase::giving_up(job, run, error))
            }
            Err(Halt::Failed(error)) => Some(Phase::failing(job, run, error)),
            Err(Halt::Poisoned { task, cause }) => {
                run.suspend(job);
                Some(Phase::NamingRows(job.outbox.bulk(Bulk::DescribeTask(task)), cause))
            }
        }
    }

    /// The reason to stop in a phase that comes before any checkpoint can be taken. If living
    /// processes may hold steps that would be lost, the phase is first given a moment to finish.
    fn early_stop(&mut self) -> Option<Error> {
        let (job, why) = (&self.job, self.job.stop.clone()?);
        if !matches!(self.phase, Phase::Starting(_) | Phase::Gathering(_) | Phase::Recovering(_)) {
            return None;
        }
        let may_hold_steps = job.journal.loaded.as_ref().is_some_and(|loaded| {
            match loaded.are_replicas {
                // An earlier master's workers may have yet to join this one.
                true => {
                    !job.progress.started || loaded.instances.iter().any(|own| job.members.has(own))
                }
                false => surviving_copies(job).is_some(),
            }
        });
        let wait = job.config.silence_timeout.0.min(ADOPTION_WAIT);
        let deadline = *self.stop_deadline.get_or_insert(job.now() + wait);
        (!may_hold_steps || job.now() >= deadline).then_some(why)
    }
}
