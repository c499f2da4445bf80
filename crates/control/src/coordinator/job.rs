//! What every phase has at hand.

use std::time::{Duration, Instant};

use gradhive_core::{Error, Role, Task};
use gradhive_model::metrics::MetricState;
use gradhive_model::warm_start::Reshaping;
use gradhive_storage::{Recovery, Summary};

use super::admission::Admission;
use super::blame::Death;
use super::judge::Scores;
use super::review::Reviewer;
use super::status::{Activity, Progress, StreamProgress};
use crate::cluster::{Counts, Loss, Membership, Policy, Reconciler};
use crate::config::JobConfig;
use crate::journal::Journal;
use crate::outbox::{Attempt, Outbox, wait_until};
use crate::requests::StoreOp;

/// A longer gap between two events means that the master itself was frozen.
const FROZEN: Duration = Duration::from_millis(700);

/// The time, as events have told it.
#[derive(Debug)]
pub(super) struct Clock {
    start: Instant,
    /// The time of the last event.
    pub real: Instant,
    /// The same, less the time for which the master was frozen. Every timeout goes by this, since a
    /// master that heard nobody while it was frozen must not conclude that they were silent.
    pub awake: Instant,
}

impl Clock {
    pub(super) fn advance(&mut self, now: Instant) {
        let gap = now.saturating_duration_since(self.real);
        self.real += gap;
        self.awake += if gap > FROZEN { Duration::ZERO } else { gap };
    }
}

/// What workers have reported of the present tasks.
#[derive(Debug, Default)]
pub(super) struct TaskResults {
    pub scores: Scores,
    /// Of a stream's records, from just before they were trained on.
    pub first_sight: MetricState,
    pub reshapings: Vec<Reshaping>,
}

/// Losses whose cost is not yet known.
#[derive(Debug, Default)]
pub(super) struct OpenLosses {
    /// Until the servers show which task each worker died on.
    pub workers: Vec<Death>,
    /// Until recovery shows how many steps must be redone.
    pub servers: Vec<Loss>,
}

#[derive(Debug)]
pub(super) struct Job {
    pub config: JobConfig,
    pub clock: Clock,
    pub outbox: Outbox,
    pub members: Membership,
    pub reconciler: Reconciler,
    pub admission: Admission,
    pub reviewer: Reviewer,
    pub results: TaskResults,
    pub open_losses: OpenLosses,
    pub progress: Progress,
    pub summary: Summary,
    /// The first reason to end the job after a checkpoint.
    pub stop: Option<Error>,
    /// How many times this master has paused servers.
    pub pauses: u64,
    pub journal: Journal,
    /// The journal as it was last sent to the store, and the number of that request.
    last_write: (Journal, u64),
}

impl Job {
    pub(super) fn new(
        config: JobConfig,
        mut journal: Journal,
        mut progress: Progress,
        now: Instant,
    ) -> Self {
        let settings = &config.settings;
        journal.startup_s = journal.startup_s.filter(|_| config.predecessor.is_some());
        // A job may be resumed under the other distribution strategy.
        journal.loaded.take_if(|loaded| loaded.are_replicas != settings.is_allreduce());
        let servers = journal.loaded.as_ref().filter(|loaded| !loaded.are_replicas);
        let inherited = servers.map_or(&[][..], |loaded| &loaded.instances);
        progress.stream = settings.is_stream().then(StreamProgress::default);
        let wanted = Counts { workers: settings.num_workers, servers: settings.num_ps_pods };
        Self {
            clock: Clock { start: now, real: now, awake: now },
            outbox: Outbox::default(),
            members: Membership::new(wanted, inherited, config.silence_timeout, now),
            reconciler: Reconciler::default(),
            admission: Admission::default(),
            reviewer: Reviewer::new(config.is_reviewed, config.silence_timeout.0, now),
            results: TaskResults::default(),
            open_losses: OpenLosses::default(),
            progress,
            summary: Summary::default(),
            stop: None,
            pauses: 0,
            last_write: (journal.clone(), 0),
            journal,
            config,
        }
    }

    /// The time that timeouts go by.
    pub(super) fn now(&self) -> Instant {
        self.clock.awake
    }

    /// Since the command began, over any number of masters.
    pub(super) fn elapsed(&self) -> Duration {
        self.config.elapsed_at_start + (self.clock.real - self.clock.start)
    }

    /// Seconds since 1970, to the millisecond.
    pub(super) fn time_s(&self) -> f64 {
        ((self.config.began_s + self.elapsed().as_secs_f64()) * 1e3).floor() / 1e3
    }

    pub(super) fn set_activity(&mut self, activity: Activity) {
        self.progress.activity = activity;
    }

    /// Ends the job for this reason after a checkpoint, unless it is ending for another.
    pub(super) fn request_stop(&mut self, why: Error) {
        self.stop.get_or_insert(why);
    }

    /// Sends the journal to the store, if it has changed.
    pub(super) fn write_journal(&mut self) {
        if self.journal != self.last_write.0 {
            let write = StoreOp::WriteJournal(self.journal.clone().into());
            self.last_write = (self.journal.clone(), self.outbox.store_in_background(write));
        }
    }

    /// The same, and goes on only once it is stored.
    pub(super) fn sync_journal(&mut self) -> Attempt<()> {
        self.write_journal();
        wait_until(self.outbox.is_stored(self.last_write.1))
    }

    /// Replaces whatever the workers are doing with `tasks`.
    pub(super) fn assign(&mut self, tasks: impl IntoIterator<Item = Task>, policy: Policy) {
        self.results = TaskResults::default();
        self.members.scheduler.begin(tasks, policy, self.clock.awake);
    }

    /// Adds a loss that the job has outlived to its summary.
    pub(super) fn record_recovery(&mut self, lost: Role, cause: String, steps_redone: u64) {
        let (role, id) = lost.parts();
        *self.progress.recoveries_by_role.entry(role).or_default() += 1;
        self.journal.add_recovery(Recovery {
            role: role.to_owned(),
            id,
            cause,
            model_version: self.progress.model_version,
            steps_redone,
            elapsed_s: self.elapsed().as_secs_f64(),
        });
        self.write_journal();
    }
}
