//! Takes checkpoints, beside whichever phase the job is in.
//!
//! The primaries are [paused](super::pause) at one exact version. They then go on training while they write
//! it. Last, the master writes the manifest, which makes it complete.

use std::time::{Duration, Instant};

use gradhive_core::settings::Settings;
use gradhive_core::{Applied, Placement, Role, WorkerId};
use gradhive_storage::{CheckpointId, Contents, Decisions, Manifest, Retention, ShardFile};

use super::increments::Weighing;
use super::job::Job;
use super::pause::{Pause, RETRY};
use super::run::best_version;
use crate::journal::UnfinishedCheckpoint;
use crate::messages::Action;
use crate::outbox::{Attempt, Halt, Pending};
use crate::requests::{Call, StoreOp};

/// By default the next checkpoint begins this many times as long after the last as that one took. So they
/// would cost 2% of the job's speed even if it stood still for all of each.
const SPACING: u32 = 50;
const SHORTEST_INTERVAL: Duration = Duration::from_secs(10);
const LONGEST_INTERVAL: Duration = Duration::from_secs(300);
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
    Weighing(Weighing),
    /// With the checkpoint that the new one builds on, if any.
    Pausing(Pause, Option<CheckpointId>),
    /// Ends the pause with nothing written: they could not be aligned, or this version is saved already.
    Skipping(Pending<()>),
    MakingFolder(UnfinishedCheckpoint, Pending<()>, Pause),
    Snapshotting(UnfinishedCheckpoint, Pending<()>),
    /// Asks again and again whether they have written their files.
    Writing(Pending<Option<ShardFile>>),
    Committing(Pending<bool>),
    Pruning(Pending<Vec<CheckpointId>>),
}

#[derive(Debug)]
pub(super) struct Checkpoints {
    state: State,
    /// Only a table has rows that stay as they are.
    has_tables: bool,
    after_save: AfterSave,
    began_at: Instant,
    /// From the beginning of the last one until it was complete.
    took: Duration,
    /// When the next checkpoint by time is due.
    due_at: Instant,
    /// Tries in a row that could not align the servers.
    failed_tries: u32,
    /// The last checkpoint that was begun or loaded.
    latest: Option<(Applied, Decisions)>,
    /// The latest last.
    complete: Vec<CheckpointId>,
}

impl Checkpoints {
    pub(super) fn new(has_tables: bool, now: Instant) -> Self {
        Self {
            state: State::Idle,
            has_tables,
            after_save: AfterSave::Resume,
            began_at: now,
            took: Duration::ZERO,
            due_at: now,
            failed_tries: 0,
            latest: None,
            complete: Vec::new(),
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

    /// The latest that are complete, or none while some of them may be being removed.
    pub(super) fn complete(&self) -> &[CheckpointId] {
        if matches!(self.state, State::Pruning(_)) { &[] } else { &self.complete }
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
        (self.after_save, self.began_at) = (after_save, job.clock.real);
        let may_build_on = self.has_tables && job.config.settings.checkpoint_increments > 0;
        self.state = match self.complete.last().copied().filter(|_| may_build_on) {
            Some(parent) => State::Weighing(Weighing::begin(job, &placement.primaries(), parent)),
            None => self.pause(job, placement, None),
        };
    }

    fn pause(&self, job: &mut Job, placement: &Placement, parent: Option<CheckpointId>) -> State {
        State::Pausing(Pause::begin(job, placement.primaries(), self.failed_tries), parent)
    }

    /// An increment is of no use if a link of its chain went while it was written.
    fn begin_again_whole(&mut self, job: &mut Job, placement: &Placement) {
        (job.journal.unfinished, self.latest) = (None, None);
        job.write_journal();
        self.state = self.pause(job, placement, None);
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

    /// Another is due at once, even if nothing has changed since the last one that was begun.
    pub(super) fn make_due(&mut self, job: &Job) {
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
        self.show_progress(job, complete);
        if !keeps_timer {
            self.due_at = job.clock.real + interval(&job.config.settings, self.took);
        }
        self.state = match job.journal.unfinished.as_ref().map(|unfinished| unfinished.id) {
            None => State::Idle,
            // An earlier master got as far as the manifest.
            Some(id) if complete.contains(&id) => prune(job),
            Some(id) => {
                self.began_at = job.clock.real;
                ask_for_files(job, placement, id)
            }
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
            self.state = match &mut self.state {
                State::Idle => return Err(Halt::Waiting),
                State::Weighing(weighing) => {
                    let parent = weighing.advance(job)?;
                    self.pause(job, placement, parent)
                }
                State::Pausing(pause, _) => {
                    let applied = pause.advance(job)?;
                    self.after_pause(job, placement, applied)
                }
                State::Skipping(resuming) => {
                    job.outbox.answers(resuming)?;
                    State::Idle
                }
                State::MakingFolder(checkpoint, making, pause) => {
                    job.outbox.answer(making)?;
                    let path = |id| job.config.checkpoint_path(id);
                    let folders = (Some(path(checkpoint.id)), checkpoint.parent.map(path));
                    let saving = pause.save(job, folders, self.after_save == AfterSave::StayPaused);
                    State::Snapshotting(checkpoint.clone(), saving)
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
                    let UnfinishedCheckpoint { id, parent, applied, decisions } =
                        unfinished(job).clone();
                    let Some(files) = files else {
                        self.state = ask_for_files(job, placement, id);
                        continue;
                    };
                    let (model, prior_steps) = (describe(job, id.version), job.journal.prior_steps);
                    let contents = Box::new(Contents { model, applied, prior_steps, decisions });
                    State::Committing(job.outbox.store(StoreOp::CommitCheckpoint {
                        id,
                        parent,
                        contents,
                        files,
                    }))
                }
                State::Committing(committing) => {
                    if !job.outbox.answer(committing)? {
                        self.begin_again_whole(job, placement);
                        continue;
                    }
                    self.took = job.clock.real - self.began_at;
                    self.due_at = self.began_at + interval(&job.config.settings, self.took);
                    let UnfinishedCheckpoint { id, parent, .. } = unfinished(job);
                    let parent = parent.map(tracing::field::display);
                    tracing::info!(parent, took = ?self.took, "completed checkpoint {id}");
                    prune(job)
                }
                State::Pruning(pruning) => {
                    let (kept, before) =
                        (job.outbox.answer(pruning)?, job.progress.checkpoint_version);
                    job.journal.unfinished = None;
                    self.show_progress(job, &kept);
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

    /// What follows once the paused servers all have the `applied` steps, or can't be brought to any.
    fn after_pause(
        &mut self,
        job: &mut Job,
        placement: &Placement,
        applied: Option<Applied>,
    ) -> State {
        let State::Pausing(pause, parent) = std::mem::replace(&mut self.state, State::Idle) else {
            unreachable!("it is called in that state")
        };
        let Some(applied) = applied else {
            tracing::warn!("a push had reached only some servers, so the checkpoint is put off");
            (self.failed_tries, self.due_at) = (self.failed_tries + 1, job.clock.real + RETRY);
            return State::Skipping(pause.resume(job));
        };
        self.failed_tries = 0;
        self.due_at = self.began_at + interval(&job.config.settings, self.took);
        let state = (applied, job.journal.decisions.clone());
        if self.latest.as_ref() == Some(&state) {
            let stay_paused = self.after_save == AfterSave::StayPaused;
            return State::Skipping(pause.save(job, (None, None), stay_paused));
        }
        let ((applied, decisions), generation) = (state, placement.generation);
        let id = CheckpointId { version: applied.version(), generation, serial: pause.serial };
        let making = job.outbox.store(StoreOp::BeginCheckpoint(id));
        State::MakingFolder(UnfinishedCheckpoint { id, parent, applied, decisions }, making, pause)
    }

    fn show_progress(&mut self, job: &mut Job, complete: &[CheckpointId]) {
        let listed = &complete[complete.len().saturating_sub(LISTED)..];
        self.complete = listed.to_vec();
        job.progress.checkpoints = listed.iter().map(|id| id.version).collect();
        job.progress.checkpoint_version = complete.last().map(|id| id.version);
    }
}

/// From the beginning of one checkpoint, which `took` so long, to that of the next.
fn interval(settings: &Settings, took: Duration) -> Duration {
    match settings.checkpoint_interval {
        Some(given) => given.0,
        // Frequent ones would fill the disk of a job that keeps them all.
        None if settings.keep_checkpoint_max == 0 => LONGEST_INTERVAL,
        None => (took * SPACING).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL),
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
    let UnfinishedCheckpoint { id, applied, decisions, .. } = unfinished(job);
    if let Some(offsets) =
        decisions.stream.as_ref().map(|own| own.offsets_at(applied.steps.floor()))
    {
        keep_milestone(job, *id);
        job.outbox.push(Action::Commit(offsets));
    }
    let pinned = job.journal.milestones.iter().map(|&(id, _)| id).collect();
    let retention = Retention { latest: job.config.settings.keep_checkpoint_max, best, pinned };
    let keeps_served = job.config.settings.is_stream();
    State::Pruning(job.outbox.store(StoreOp::Prune { retention, keeps_served }))
}

/// A stream's latest checkpoints are only seconds apart, and a user may need hours to notice bad data.
fn keep_milestone(job: &mut Job, id: CheckpointId) {
    const APART_S: f64 = 3600.0;
    const KEPT: usize = 3;
    let (now, all) = (job.time_s(), &mut job.journal.milestones);
    if id.version > 0 && all.last().is_none_or(|&(_, time)| now - time >= APART_S) {
        all.push((id, now));
        all.drain(..all.len().saturating_sub(KEPT));
        job.write_journal();
    }
}
