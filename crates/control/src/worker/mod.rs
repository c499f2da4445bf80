//! A worker's side of the protocol: what to pull, compute, push, confirm and report, and in which order.
//!
//! A synchronous minibatch takes two round trips. The push goes alone, and only when every server has
//! acknowledged it does the next pull *confirm* it. A server applies a step only once all its lanes are
//! confirmed, so no server applies a step that another might never get in full.
//!
//! An asynchronous minibatch takes one: its push rides with the next pull. Each server keeps a ledger
//! of the pushes that it has applied, and drops a repeat.

mod agenda;

use agenda::Agenda;
pub use agenda::Work;
use gradhive_core::settings::Settings;
use gradhive_core::{Lease, LeaseId, Plan, Task};

/// One call to every server. When all have answered, call [`WorkerProtocol::exchanged`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exchange {
    /// Send the gradient that was computed last.
    pub pushes: bool,
    /// Each lane, with the step below which all of its pushes are on every server.
    pub confirmations: Vec<(u32, u64)>,
    /// Pull the weights that this work needs.
    pub pull: Option<Work>,
    /// Also ask for those rows of the work after it which its own step won't change. They arrive during
    /// compute, and nothing depends on whether they do.
    pub early_pull: Option<Work>,
}

impl Exchange {
    /// Whether it may be given up when the leases change, as it should be: its pull may be waiting for
    /// a lane that this worker has just been given. A push ends only with its generation, since the
    /// gradient can't be computed again from the same weights.
    pub fn may_be_dropped(&self) -> bool {
        !self.pushes
    }
}

/// What a worker does next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Next {
    /// Wait for other leases.
    Wait,
    /// Call the servers.
    Exchange(Exchange),
    /// Do `work`, whose weights have been pulled if it needs any. Then call [`WorkerProtocol::computed`].
    Compute {
        /// What to do.
        work: Work,
        /// With `--prefetch`, an exchange to run meanwhile. Call `exchanged` for it before `computed`.
        overlap: Option<Exchange>,
    },
}

/// One server's reply to a pull.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PullReply {
    /// It sent the weights.
    Values,
    /// It sent them, but has applied the pull's own step already, from another worker.
    AlreadyApplied,
    /// It is past the pull's step, at this version.
    Past(u64),
    /// It has yet to reach the pull's step.
    NotYet,
}

/// What became of an exchange's pull.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pulled {
    /// The replies hold the weights. Give them to the model.
    Weights,
    /// The work is still to do, and will be pulled for again.
    Later,
    /// There was no pull, or its work is no longer needed.
    Nothing,
}

/// A worker's place in the protocol, during one generation. The next generation starts afresh.
#[derive(Clone, Debug)]
pub struct WorkerProtocol {
    agenda: Agenda,
    is_async: bool,
    prefetches: bool,
    pulls_early: bool,
    /// The work that the model has the weights for.
    pulled: Option<Work>,
    /// The lease of a gradient that has been computed and is not yet on every server.
    unsent: Option<LeaseId>,
    /// Leases that are finished and have yet to be reported.
    finished: Vec<LeaseId>,
}

impl WorkerProtocol {
    /// No leases yet.
    pub fn new(plan: Plan, settings: &Settings) -> Self {
        Self {
            agenda: Agenda::new(plan),
            is_async: settings.use_async,
            prefetches: settings.prefetch,
            pulls_early: !settings.use_async && settings.sync_version_tolerance == 0,
            pulled: None,
            unsent: None,
            finished: Vec::new(),
        }
    }

    /// Takes the master's list of what this worker holds. Call it between one [`Next`] and another.
    pub fn assign(&mut self, leases: &[Lease]) {
        self.agenda.assign(leases);
    }

    /// What `lease` is for.
    pub fn task(&self, lease: LeaseId) -> Option<&Task> {
        self.agenda.task(lease)
    }

    /// The work that is left, in order, so that its data can be read ahead.
    pub fn upcoming(&self) -> impl Iterator<Item = Work> {
        self.agenda.upcoming()
    }

    /// How many runs of minibatches are being worked through in turn.
    pub fn interleaved_runs(&self) -> usize {
        if self.is_async { 1 } else { self.agenda.open_leases() }
    }

    /// The model has lost the weights that were pulled for it.
    pub fn discard_weights(&mut self) {
        self.pulled = None;
    }

    /// What to do now. Asking changes nothing, so an exchange that pushes nothing may be dropped.
    pub fn next(&self) -> Next {
        let pushes = self.unsent.is_some();
        if pushes && !self.is_async {
            return Next::Exchange(Exchange {
                pushes,
                confirmations: Vec::new(),
                pull: None,
                early_pull: None,
            });
        }
        let mut upcoming = self.agenda.upcoming();
        match upcoming.next() {
            Some(work @ Work::Train { .. }) if self.pulled == Some(work) && self.prefetches => {
                let pull = upcoming.next().filter(|next| matches!(next, Work::Train { .. }));
                let overlap =
                    Exchange { pushes, confirmations: Vec::new(), pull, early_pull: None };
                Next::Compute { work, overlap: Some(overlap) }
            }
            Some(work) if self.pulled == Some(work) || !work.needs_weights() => {
                Next::Compute { work, overlap: None }
            }
            pull => {
                let confirmations =
                    Vec::from_iter(self.agenda.confirmations().filter(|_| !self.is_async));
                if !pushes && confirmations.is_empty() && pull.is_none() {
                    return Next::Wait;
                }
                let trains = |work: &Work| matches!(work, Work::Train { .. });
                let first = pull.filter(|work| self.pulls_early && trains(work));
                let early_pull = first.and(upcoming.next()).filter(trains);
                Next::Exchange(Exchange { pushes, confirmations, pull, early_pull })
            }
        }
    }

    /// Every server has answered `exchange`, with these `replies` if it had a pull.
    pub fn exchanged(&mut self, exchange: &Exchange, replies: &[PullReply]) -> Pulled {
        self.pulled = None;
        match self.unsent.take_if(|_| exchange.pushes) {
            // Every server has the push now, so the next exchange may confirm it.
            Some(lease) if !self.is_async => self.agenda.advance(lease),
            // The servers have all that they were owed.
            _ => self.finished.extend(self.agenda.take_finished()),
        }
        let Some(work) = exchange.pull else { return Pulled::Nothing };
        let past =
            |reply: &PullReply| if let PullReply::Past(at) = reply { Some(*at) } else { None };
        match (replies.iter().filter_map(past).max(), work) {
            (Some(_), Work::Evaluate { lease, .. }) => self.agenda.abandon(lease),
            (Some(version), _) => self.agenda.skip_to(version),
            (None, _) if replies.contains(&PullReply::NotYet) => return Pulled::Later,
            (None, _) if replies.contains(&PullReply::Values) => {
                self.pulled = Some(work);
                return Pulled::Weights;
            }
            // With `--prefetch` the work before this one is still being computed, and must not be skipped.
            (None, _) if self.agenda.upcoming().next() != Some(work) => return Pulled::Later,
            (None, _) => self.agenda.advance(work.lease()),
        }
        if self.is_async {
            // No push is outstanding, and there may be no further exchange to end the lease with.
            self.finished.extend(self.agenda.take_finished());
        }
        Pulled::Nothing
    }

    /// Gives up an evaluation that the servers have gone past while it was being computed.
    pub fn abandon(&mut self, lease: LeaseId) {
        self.agenda.abandon(lease);
    }

    /// `work` is done. If it was training, its gradient is ready to be pushed.
    pub fn computed(&mut self, work: Work) {
        self.pulled.take_if(|pulled| *pulled == work);
        let lease = work.lease();
        if !matches!(work, Work::Train { .. }) {
            self.agenda.advance(lease);
            self.finished.extend(self.agenda.finish(lease));
            return;
        }
        self.unsent = Some(lease);
        if self.is_async {
            self.agenda.advance(lease);
        }
    }

    /// The leases to report to the master. Each is given once.
    pub fn take_finished(&mut self) -> Vec<LeaseId> {
        std::mem::take(&mut self.finished)
    }
}
