//! The master's decisions: a state machine that takes a job from its start to its export.
//!
//! Each event is first applied to what the coordinator knows ([`events`]). Then the current
//! [`Phase`] is given the chance to go on, and so is each phase after it, until one has to wait.
//! A phase is never blocked: it sends a request, returns, and is asked again after the next event.

mod admission;
mod at_cut;
mod between_segments;
mod blame;
mod checkpoints;
mod draining;
mod evaluation;
mod events;
mod findings;
mod finishing;
mod gathering;
mod increments;
mod job;
mod judge;
mod loading;
mod meter;
mod mover;
mod pause;
mod phase;
mod position;
mod processors;
mod recovery;
mod reload;
mod reports;
mod review;
mod run;
mod runs;
mod starting;
mod status;
mod stream;
mod switching;
mod training;
mod warm_start;
mod watchdog;

use std::time::Instant;

use gradhive_core::{Generation, Lease, Placement, Result};
use job::Job;
use phase::Phase;
use run::Run;
pub use status::{Activity, Progress, StreamProgress};
use watchdog::Watchdog;

use crate::cluster::Pinger;
use crate::config::JobConfig;
use crate::journal::Journal;
use crate::messages::{Action, Event, Identity, Refusal};

/// What a worker is to do now.
#[derive(Clone, Copy, Debug)]
pub struct Assignment<'a> {
    /// Changes whenever the rest does.
    pub revision: u64,
    /// Where the model is. `None` while it is being loaded.
    pub placement: Option<&'a Placement>,
    /// All that the worker holds. It drops any other work.
    pub leases: &'a [Lease],
}

impl Assignment<'_> {
    /// That of the placement, or 0 if there is none.
    pub fn generation(&self) -> Generation {
        self.placement.map_or(Generation(0), |placement| placement.generation)
    }
}

/// Decides everything that a master does.
#[derive(Debug)]
pub struct Coordinator {
    phase: Phase,
    job: Job,
    /// Present once the data and the model are known.
    run: Option<Run>,
    pinger: Pinger,
    watchdog: Watchdog,
    /// When a stop ends the present phase, if that is one in which no checkpoint can be taken.
    stop_deadline: Option<Instant>,
}

impl Coordinator {
    /// A coordinator that goes on from the `journal` of the last master, if there was one. Until it knows
    /// better, it reports the progress that the job had made `so_far`.
    pub fn new(
        config: JobConfig,
        journal: Option<Journal>,
        so_far: Progress,
        now: Instant,
    ) -> Self {
        let mut job = Job::new(config, journal.unwrap_or_default(), so_far, now);
        let phase = Phase::Starting(starting::Starting::begin(&mut job));
        Self {
            phase,
            run: None,
            pinger: Pinger::default(),
            watchdog: Watchdog::new(now),
            stop_deadline: None,
            job,
        }
    }

    /// Takes an event that happened at `now`. What must be done about it is in [`Self::take_actions`].
    /// An event that comes from another process may be refused, and that process must be told so.
    pub fn handle(&mut self, now: Instant, event: Event) -> Result<(), Refusal> {
        self.job.clock.advance(now);
        let outcome = self.apply(event);
        self.record_losses();
        self.advance();
        self.record_losses();
        outcome
    }

    /// What has been decided since the last call. The actions must be begun in this order.
    pub fn take_actions(&mut self) -> Vec<Action> {
        for worker in self.job.members.scheduler.take_changed() {
            self.job.outbox.push(Action::Wake(worker));
        }
        self.job.outbox.take_actions()
    }

    /// How the job ended, once it has: why it succeeded, or else its error.
    pub fn outcome(&self) -> Option<&Result<String>> {
        if let Phase::Ended(outcome) = &self.phase { Some(outcome) } else { None }
    }

    /// What `worker` is to do now.
    pub fn assignment(&self, worker: Identity) -> Result<Assignment<'_>, Refusal> {
        let (revision, leases) = self.job.members.scheduler.leases(worker)?;
        let own = Assignment { revision, placement: self.job.members.serving(), leases };
        // Revisions restart at 0 with each master. The generation goes in the high bits, so that a
        // revision which a worker still has from the last master never matches.
        Ok(Assignment { revision: revision + (own.generation().0 << 40), ..own })
    }

    /// The journal as it stands in memory.
    pub fn journal(&self) -> &Journal {
        &self.job.journal
    }
}
