//! Takes checkpoints, beside whichever phase the job is in.
//!
//! The primaries are paused, and each catches up with the steps that any other has applied, so that the
//! checkpoint is of one exact version. They then go on training while they write it. Last, the master
//! writes the manifest, which makes it complete.

use std::time::{Duration, Instant};

use gradhive_core::{Applied, Placement, Role, StepSet, WorkerId};
use gradhive_storage::{CheckpointId, Contents, Decisions, Manifest, Retention, ShardFile};

use super::job::Job;
use super::position::Position;
use super::run::best_version;
use crate::journal::UnfinishedCheckpoint;
use crate::outbox::{Attempt, Halt, Pending};
use crate::requests::{Call, StoreOp};

/// Between tries, when an asynchronous job's servers could not be brought to one version.
pub(super) const RETRY: Duration = Duration::from_secs(1);
/// How long paused asynchronous servers wait for pushes in flight. It doubles while that fails.
const ALIGN_TIMEOUT: Duration = Duration::from_millis(150);
const MAX_DOUBLINGS: u32 = 5;
/// The live page lists this many, the latest.
const LISTED: usize = 50;

/// What the servers do once they have begun to write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum AfterSave {
    Resume,
    /// For a last checkpoint, so that no step after it is lost with them.
    StayPaused,
}

#[derive(Debug)]
enum State {
    Idle,
    Pausing(Pending<Applied>),
    /// Waits for each to have these steps.
    Aligning(StepSet, Pending<Applied>),
    /// Ends the pause with nothing written: they could not be aligned, or this version is saved already.
    Skipping(Pending<()>),
    MakingFolder(UnfinishedCheckpoint, Pending<()>),
    Snapshotting(UnfinishedCheckpoint, Pending<()>),
    /// Asks again and again whether they have written their files.
    Writing(Pending<Option<ShardFile>>),
    Committing(Pending<()>),
    Pruning(Pending<Vec<CheckpointId>>),
}

#[derive(Debug)]
pub(super) struct Checkpoints {
    state: State,
    /// Numbers the pauses, so that a server can tell a late copy of a call from a new one.
    serial: u64,
    after_save: AfterSave,
    began_at: Instant,
    paused_at: Instant,
    /// When the next checkpoint by time is due.
    due_at: Instant,
    /// Tries in a row that could not align the servers.
    failed_tries: u32,
    /// The last checkpoint that was begun or loaded.
    latest: Option<(Applied, Decisions)>,
}

impl Checkpoints {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            state: State::Idle,
            serial: 0,
            after_save: AfterSave::Resume,
            began_at: now,
            paused_at: now,
            due_at: now,
            failed_tries: 0,
            latest: None,
        }
    }

    /// Whether every checkpoint that was begun is complete.
    pub(super) fn is_idle(&self) -> bool {
        matches!(self.state, State::Idle)
    }

    /// Whether the servers have yet to take their snapshot of the one that was begun.
    pub(super) fn is_pausing(&self) -> bool {
        !matches!(
            self.state,
            State::Idle | State::Writing(_) | State::Committing(_) | State::Pruning(_)
        )
    }

    pub(super) fn is_due(&self, job: &Job) -> bool {
        self.is_idle() && job.clock.real >= self.due_at
    }

    /// 0 unless the last one that was begun had to be put off.
    pub(super) fn failed_tries(&self) -> u32 {
        self.failed_tries
    }

    /// The steps in the last one that was begun or loaded.
    pub(super) fn latest(&self) -> Option<&Applied> {
        self.latest.as_ref().map(|(applied, _)| applied)
    }

    /// Begins a checkpoint of the servers as they stand. None may be under way.
    pub(super) fn begin(&mut self, job: &mut Job, placement: &Placement, after_save: AfterSave) {
        (self.serial, self.after_save, self.began_at) =
            (self.serial + 1, after_save, job.clock.real);
        let pause = Call::Pause { serial: self.serial };
        self.state = State::Pausing(job.outbox.call_all(&placement.primaries(), pause));
    }

    /// Drops the calls under way, since their generation is ending. The journal has any checkpoint that
    /// the servers had begun to write, and [`Self::resume`] finds it there.
    pub(super) fn interrupt(&mut self) {
        self.state = State::Idle;
    }

    /// The servers have been loaded with this checkpoint, or else with first weights.
    pub(super) fn note_loaded(&mut self, checkpoint: Option<(Applied, Decisions)>) {
        self.latest = checkpoint;
    }

    /// The one that was being written is lost with its writer, so another is due.
    pub(super) fn note_lost(&mut self, job: &Job) {
        (self.latest, self.due_at) = (None, job.clock.real);
    }

    /// Goes on after a recovery, which found these `complete` checkpoints.
    pub(super) fn resume(
        &mut self,
        job: &mut Job,
        placement: &Placement,
        complete: &[CheckpointId],
        keeps_timer: bool,
    ) {
        publish(job, complete);
        if !keeps_timer {
            self.due_at = job.clock.real + job.config.settings.checkpoint_interval.0;
        }
        self.state = match job.journal.unfinished.as_ref().map(|unfinished| unfinished.id) {
            None => State::Idle,
            // An earlier master got as far as the manifest.
            Some(id) if complete.contains(&id) => prune(job),
            Some(id) => ask_for_files(job, placement, id),
        };
    }

    /// Takes the steps that it can. `describe` gives the manifest of the model at a version.
    pub(super) fn advance(
        &mut self,
        job: &mut Job,
        placement: &Placement,
        describe: impl Fn(&Job, u64) -> Manifest,
    ) -> Attempt<()> {
        loop {
            self.state = match &self.state {
                State::Idle => return Err(Halt::Waiting),
                State::Pausing(pausing) => {
                    let position = Position::of(job.outbox.answers(pausing)?);
                    // The wait for pushes starts now, however long the pause took.
                    self.paused_at = job.clock.real;
                    self.align(job, placement, position.anywhere.clone(), position)
                }
                State::Aligning(steps, aligning) => {
                    let position = Position::of(job.outbox.answers(aligning)?);
                    self.align(job, placement, steps.clone(), position)
                }
                State::Skipping(resuming) => {
                    job.outbox.answers(resuming)?;
                    State::Idle
                }
                State::MakingFolder(checkpoint, making) => {
                    job.outbox.answer(making)?;
                    let folder = Some(job.config.checkpoint_path(checkpoint.id));
                    State::Snapshotting(checkpoint.clone(), self.save(job, placement, folder))
                }
                State::Snapshotting(checkpoint, saving) => {
                    job.outbox.answers(saving)?;
                    let paused_ms = (job.clock.real - self.began_at).as_secs_f64() * 1e3;
                    tracing::info!(paused_ms, "began checkpoint {}", checkpoint.id);
                    self.latest = Some((checkpoint.applied.clone(), checkpoint.decisions.clone()));
                    job.journal.unfinished = Some(checkpoint.clone());
                    job.write_journal();
                    ask_for_files(job, placement, checkpoint.id)
                }
                State::Writing(asking) => {
                    let files = job.outbox.answers(asking)?.into_iter().collect::<Option<_>>();
                    let UnfinishedCheckpoint { id, applied, decisions } = unfinished(job).clone();
                    let Some(files) = files else {
                        self.state = ask_for_files(job, placement, id);
                        continue;
                    };
                    let (model, prior_steps) = (describe(job, id.version), job.journal.prior_steps);
                    let contents = Box::new(Contents { model, applied, prior_steps, decisions });
                    State::Committing(job.outbox.store(StoreOp::CommitCheckpoint {
                        id,
                        contents,
                        files,
                    }))
                }
                State::Committing(committing) => {
                    job.outbox.answer(committing)?;
                    tracing::info!("completed checkpoint {}", unfinished(job).id);
                    prune(job)
                }
                State::Pruning(pruning) => {
                    let (kept, before) =
                        (job.outbox.answer(pruning)?, job.progress.checkpoint_version);
                    job.journal.unfinished = None;
                    publish(job, &kept);
                    if job.progress.checkpoint_version > before {
                        // A new checkpoint resets the relaunch counts. A worker that is no member keeps
                        // its count, or one that can never join would be relaunched for ever.
                        let workers = &job.members.scheduler;
                        job.reconciler.reset_relaunches(
                            |role| !matches!(role, Role::Worker(id) if !workers.has(WorkerId(id))),
                        );
                    }
                    State::Idle
                }
            };
        }
    }

    /// What follows from the `position` of paused servers that should all have `steps`.
    fn align(
        &mut self,
        job: &mut Job,
        placement: &Placement,
        steps: StepSet,
        position: Position,
    ) -> State {
        let (now, serial) = (job.clock.real, self.serial);
        if !position.is_aligned() {
            // A synchronous server catches up at once. An asynchronous one waits for the pushes that it
            // lacks, which never come if their worker has died.
            if now - self.paused_at <= ALIGN_TIMEOUT * (1 << self.failed_tries.min(MAX_DOUBLINGS)) {
                let align = Call::Align { serial, steps: steps.clone() };
                return State::Aligning(steps, job.outbox.call_all(&placement.primaries(), align));
            }
            tracing::warn!("a push had reached only some servers, so the checkpoint is put off");
            (self.failed_tries, self.due_at) = (self.failed_tries + 1, now + RETRY);
            self.after_save = AfterSave::Resume;
            return State::Skipping(self.save(job, placement, None));
        }
        self.failed_tries = 0;
        self.due_at = self.began_at + job.config.settings.checkpoint_interval.0;
        let state = (position.least, job.journal.decisions.clone());
        if self.latest.as_ref() == Some(&state) {
            return State::Skipping(self.save(job, placement, None));
        }
        let (applied, decisions) = state;
        let id =
            CheckpointId { version: applied.version(), generation: placement.generation, serial };
        let making = job.outbox.store(StoreOp::BeginCheckpoint(id));
        State::MakingFolder(UnfinishedCheckpoint { id, applied, decisions }, making)
    }

    fn save(
        &self,
        job: &mut Job,
        placement: &Placement,
        folder: Option<std::path::PathBuf>,
    ) -> Pending<()> {
        let stay_paused = self.after_save == AfterSave::StayPaused;
        job.outbox.call_all(
            &placement.primaries(),
            Call::Save { serial: self.serial, folder, stay_paused },
        )
    }
}

fn unfinished(job: &Job) -> &UnfinishedCheckpoint {
    job.journal.unfinished.as_ref().expect("it is in the journal from its snapshot to its pruning")
}

fn ask_for_files(job: &mut Job, placement: &Placement, id: CheckpointId) -> State {
    let folder = job.config.checkpoint_path(id);
    State::Writing(job.outbox.call_all(&placement.primaries(), Call::Saved { folder }))
}

fn prune(job: &mut Job) -> State {
    // The best model is the one that the new checkpoint knows of, since a rollback would go by that.
    let best = best_version(job, &unfinished(job).decisions);
    let retention = Retention { latest: job.config.settings.keep_checkpoint_max, best };
    State::Pruning(job.outbox.store(StoreOp::Prune(retention)))
}

fn publish(job: &mut Job, complete: &[CheckpointId]) {
    let listed = &complete[complete.len().saturating_sub(LISTED)..];
    job.progress.checkpoints = listed.iter().map(|id| id.version).collect();
    job.progress.checkpoint_version = complete.last().map(|id| id.version);
}
