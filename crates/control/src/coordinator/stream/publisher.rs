//! Publishes what a stream has learnt, for `gradhive serve --follow`.
//!
//! The first time that the job is at rest in a generation, the holders begin to count their changes, and a
//! checkpoint is taken. From then on they write a change set at rest whenever one is due. The guard has its
//! say only between segments, so a checkpoint that was taken during one waits for the next change set.

use std::time::{Duration, Instant};

use gradhive_core::{Placement, ShardId};
use gradhive_storage::{CheckpointId, Hold, Publication, PublishedChanges, Series, WrittenFile};

use super::progress;
use crate::coordinator::checkpoints::Checkpoints;
use crate::coordinator::job::Job;
use crate::outbox::{Attempt, Halt, Pending, wait_until};
use crate::requests::{Call, StoreOp};

/// A user may stop the publishing, or let it go on, at any time.
const HOLD_POLL: Duration = Duration::from_millis(500);
/// A reader that begins now has at most about this many change sets to read.
const MOST_CHANGES: usize = 256;
/// So many stay for a reader that lags, even if later checkpoints have all that they have.
const LEAST_KEPT: usize = 16;

/// What has been written of a series.
#[derive(Debug)]
struct Chain {
    series: Series,
    /// The holders count their changes from this version.
    version: u64,
    checkpoint: Option<CheckpointId>,
    changes: Vec<PublishedChanges>,
    /// Whether it has changed since it was stored.
    is_unstored: bool,
    /// Whether that has left some files needless.
    needs_pruning: bool,
}

impl Chain {
    /// Whether `id` is one that its change sets can follow. An earlier generation's may be of another copy
    /// of a shard, which in an asynchronous job has slightly other weights.
    fn can_follow(&self, id: &CheckpointId) -> bool {
        let first = self.changes.first().map_or(self.version, |own| own.from);
        id.generation == self.series.generation
            && id.version >= first
            && Some(*id) > self.checkpoint
    }

    /// Takes the latest of the `complete` checkpoints that the guard has seen, if that is a new one.
    fn move_checkpoint(&mut self, complete: &[CheckpointId]) {
        let Some(&id) =
            complete.iter().rfind(|id| self.can_follow(id) && id.version <= self.version)
        else {
            return;
        };
        let before = self.checkpoint.replace(id).map_or(0, |own| own.version);
        let old = self.changes.partition_point(|own| own.version <= before);
        self.changes.drain(..old.min(self.changes.len().saturating_sub(LEAST_KEPT)));
        (self.is_unstored, self.needs_pruning) = (true, true);
    }

    fn needs_checkpoint(&self) -> bool {
        let later =
            |id: CheckpointId| self.changes.iter().filter(|own| own.version > id.version).count();
        self.checkpoint.is_none_or(|id| later(id) >= MOST_CHANGES)
    }
}

#[derive(Debug)]
enum State {
    Idle,
    Preparing(Pending<Option<u64>>),
    /// The holders take a request, while no step may be under way. With the version of its files, if it has any.
    Copying(Option<u64>, Pending<Option<WrittenFile>>),
    /// Asks again and again whether they have written them.
    Writing(u64, Pending<Option<WrittenFile>>),
    Storing(u64, Pending<()>),
}

#[derive(Debug)]
pub(super) struct Publisher {
    state: State,
    /// Present while the holders count their changes.
    chain: Option<Chain>,
    /// Of the last request.
    serial: u64,
    due_at: Instant,
    /// Whether the job may not publish. `None` until the folder has been asked.
    is_held: Option<bool>,
    reading_hold: Option<Pending<Option<Hold>>>,
    hold_due_at: Instant,
}

impl Publisher {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            state: State::Idle,
            chain: None,
            serial: 0,
            due_at: now,
            is_held: None,
            reading_hold: None,
            hold_due_at: now,
        }
    }

    pub(super) fn interrupt(&mut self) {
        (self.state, self.chain, self.reading_hold) = (State::Idle, None, None);
    }

    pub(super) fn resume(&mut self, job: &mut Job) {
        self.state = State::Preparing(job.outbox.store(StoreOp::PreparePublished));
    }

    /// Whether a step must wait.
    pub(super) fn is_copying(&self) -> bool {
        matches!(self.state, State::Copying(..))
    }

    /// Whether it has nothing more to do for a job that rests at `version`.
    pub(super) fn has_published(&self, version: u64) -> bool {
        let is_whole =
            |own: &Chain| own.version == version && own.checkpoint.is_some() && !own.is_unstored;
        matches!(self.state, State::Idle)
            && (self.is_held == Some(true) || self.chain.as_ref().is_some_and(is_whole))
    }

    /// The one that its change sets follow.
    pub(super) fn checkpoint(&self) -> Option<CheckpointId> {
        self.chain.as_ref()?.checkpoint
    }

    pub(super) fn is_held(&self) -> bool {
        self.is_held == Some(true)
    }

    /// Stops publishing, for this reason, until a user lets it go on. Any `checkpoint` is served meanwhile.
    pub(super) fn hold(&mut self, job: &mut Job, why: String, checkpoint: Option<CheckpointId>) {
        let back = checkpoint.map(|id| format!(", and serving went back to step {}", id.version));
        let hold = Hold { why: why + &back.unwrap_or_default(), checkpoint };
        // An answer that is on its way is from before this.
        self.reading_hold = None;
        job.outbox.store_in_background(StoreOp::WriteHold(hold.clone()));
        if self.is_held != Some(true) {
            self.note_hold(job, Some(hold));
        }
    }

    fn note_hold(&mut self, job: &mut Job, hold: Option<Hold>) {
        let (was_held, folder) = (self.is_held.replace(hold.is_some()), job.config.folder());
        match (&hold, was_held) {
            (Some(Hold { why, .. }), None | Some(false)) => job.outbox.tell(format!(
                "warning: nothing more is published, since {why}. Training goes on; see `gradhive publish {}`",
                folder.path().display()
            )),
            (None, Some(true)) => job.outbox.tell("publishing again"),
            _ => {}
        }
        let shown = progress(job);
        shown.published_version = hold
            .as_ref()
            .and_then(|own| own.checkpoint)
            .map(|id| id.version)
            .or(shown.published_version);
        shown.hold = hold.map(|own| own.why);
    }

    fn poll_hold(&mut self, job: &mut Job) -> Attempt<()> {
        if self.reading_hold.is_none() && job.now() >= self.hold_due_at {
            self.reading_hold = Some(job.outbox.store(StoreOp::ReadHold));
        }
        let hold = job.outbox.answer(self.reading_hold.as_ref().ok_or(Halt::Waiting)?)?;
        (self.reading_hold, self.hold_due_at) = (None, job.now() + HOLD_POLL);
        self.note_hold(job, hold);
        Ok(())
    }

    /// Takes the steps that it can. The job may be at `rest` at some version, which may be its last.
    pub(super) fn advance(
        &mut self,
        job: &mut Job,
        (placement, checkpoints): (&Placement, &mut Checkpoints),
        (rest, is_last): (Option<u64>, bool),
    ) -> Attempt<()> {
        crate::outbox::beside(self.poll_hold(job))?;
        loop {
            self.state = match &self.state {
                State::Idle => self.begin(job, (placement, checkpoints), (rest, is_last))?,
                State::Preparing(preparing) => {
                    progress(job).published_version = job.outbox.answer(preparing)?;
                    State::Idle
                }
                &State::Copying(version, ref copying) => {
                    job.outbox.answers(copying)?;
                    version.map_or(State::Idle, |own| {
                        State::Writing(own, self.request(job, placement, version))
                    })
                }
                &State::Writing(version, ref asking) => {
                    match job.outbox.answers(asking)?.into_iter().collect() {
                        None => {
                            State::Writing(version, self.request(job, placement, Some(version)))
                        }
                        Some(files) => {
                            let chain = self.chain.as_mut().expect("it ends only while idle");
                            let from = std::mem::replace(&mut chain.version, version);
                            chain.changes.push(PublishedChanges { from, version, files });
                            chain.is_unstored = true;
                            State::Idle
                        }
                    }
                }
                &State::Storing(version, ref storing) => {
                    job.outbox.answer(storing)?;
                    progress(job).published_version = Some(version);
                    State::Idle
                }
            };
        }
    }

    /// What to do next, when nothing is under way.
    fn begin(
        &mut self,
        job: &mut Job,
        (placement, checkpoints): (&Placement, &mut Checkpoints),
        (rest, is_last): (Option<u64>, bool),
    ) -> Attempt<State> {
        let is_held = self.is_held.ok_or(Halt::Waiting)?;
        let Some(chain) = self.chain.as_mut().filter(|_| !is_held) else {
            let is_tracking = self.chain.is_some();
            // While it may not publish, the ids that have left the tables would pile up.
            wait_until(is_tracking == is_held)?;
            return Ok(self.toggle_tracking(job, placement, rest.ok_or(Halt::Waiting)?));
        };
        chain.move_checkpoint(checkpoints.complete());
        // A new model's first weights are random, and only a warm start's are worth serving.
        let is_worth_serving =
            chain.version > 0 || job.config.settings.checkpoint_dir_for_init.is_some();
        let has_news = std::mem::take(&mut chain.is_unstored) && is_worth_serving;
        if let Some(checkpoint) = chain.checkpoint.filter(|_| has_news) {
            let prunes = std::mem::take(&mut chain.needs_pruning);
            let publication =
                Publication { series: chain.series, checkpoint, changes: chain.changes.clone() };
            return Ok(State::Storing(
                chain.version,
                job.outbox.store(StoreOp::Publish { publication, prunes }),
            ));
        }
        let has_next = checkpoints.complete().iter().any(|id| chain.can_follow(id));
        if chain.needs_checkpoint()
            && !has_next
            && checkpoints.is_idle()
            && checkpoints.failed_tries() == 0
        {
            checkpoints.make_due(job);
        }
        let version = rest.filter(|&own| own > chain.version).ok_or(Halt::Waiting)?;
        wait_until(
            is_last || job.now() >= self.due_at || (has_next && chain.checkpoint.is_none()),
        )?;
        // It keeps to its beat, although the job comes to rest a little after each is due.
        let interval = job.config.settings.publish_interval();
        self.due_at =
            if job.now() < self.due_at + interval { self.due_at.min(job.now()) } else { job.now() }
                + interval;
        self.serial += 1;
        Ok(State::Copying(Some(version), self.request(job, placement, Some(version))))
    }

    /// Has the holders begin to count their changes from `version`, in a new series, or stop if they do.
    fn toggle_tracking(&mut self, job: &mut Job, placement: &Placement, version: u64) -> State {
        let began_ms = (job.time_s() * 1e3) as u64;
        self.chain = self.chain.is_none().then(|| Chain {
            series: Series { generation: placement.generation, began_ms },
            version,
            checkpoint: None,
            changes: Vec::new(),
            is_unstored: false,
            needs_pruning: false,
        });
        self.serial += 1;
        State::Copying(None, self.request(job, placement, None))
    }

    /// Sends the present request, which has files if it has a `version`.
    fn request(
        &self,
        job: &mut Job,
        placement: &Placement,
        version: Option<u64>,
    ) -> Pending<Option<WrittenFile>> {
        let published = job.config.folder().published();
        job.outbox.call_each(&placement.primaries(), |shard, _| Call::Publish {
            serial: self.serial,
            tracks: self.chain.is_some(),
            file: version
                .map(|own| published.file(placement.generation, own, ShardId(shard as u32))),
        })
    }
}
