//! Requests that wait for a worker, and which of them are scored together.
//!
//! Nothing waits for a batch to fill. Requests join only when they have come while every worker was
//! busy, so batching costs a lone request no time.

use std::collections::VecDeque;
use std::time::Duration;

use gradhive_data::request::Records;
use gradhive_model::engine::NamedOutput;
use parking_lot::{Condvar, Mutex};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use crate::refusal::Refusal;

/// A larger batch takes no less time for each record, and only makes its first request wait.
const BATCH_RECORDS: usize = 512;
/// Of numbers and ids, so that one long list isn't the length that all the others are padded to.
const BATCH_VALUES: usize = 1 << 20;

/// What the model gave for one request.
#[derive(Debug)]
pub(crate) struct Scores {
    pub model_version: u64,
    /// `[records, outputs]`.
    pub raw: Vec<f32>,
    pub outputs: Vec<NamedOutput>,
}

type Reply = oneshot::Sender<Result<Scores, Refusal>>;

/// A request, from its place in the queue to its reply.
#[derive(Debug)]
pub(crate) struct Job {
    pub records: Records,
    /// The model's own outputs that it wants.
    pub outputs: Vec<String>,
    /// Whether a batch that it was in has failed. It is then tried once more, alone.
    pub has_failed: bool,
    reply: Reply,
    /// It is held here, since the records stay in the queue after their client has gone.
    _place: OwnedSemaphorePermit,
}

impl Job {
    pub(crate) fn new(
        records: Records,
        outputs: Vec<String>,
        (reply, place): (Reply, OwnedSemaphorePermit),
    ) -> Self {
        Self { records, outputs, has_failed: false, reply, _place: place }
    }

    pub(crate) fn answer(self, outcome: Result<Scores, Refusal>) {
        // First, since the client may send its next request at once.
        drop(self._place);
        // It may have gone.
        let _ = self.reply.send(outcome);
    }
}

#[derive(Debug, Default)]
pub(super) struct Queue {
    waiting: Mutex<Waiting>,
    arrival: Condvar,
}

#[derive(Debug, Default)]
struct Waiting {
    jobs: VecDeque<Job>,
    is_closed: bool,
}

impl Queue {
    pub(super) fn push(&self, job: Job) {
        self.waiting.lock().jobs.push_back(job);
        self.arrival.notify_one();
    }

    /// Puts the jobs of a batch that has failed back at the front.
    pub(super) fn retry(&self, batch: Vec<Job>) {
        let mut waiting = self.waiting.lock();
        batch
            .into_iter()
            .rev()
            .for_each(|job| waiting.jobs.push_front(Job { has_failed: true, ..job }));
        self.arrival.notify_all();
    }

    /// The next batch, which is empty if no job came within `timeout`. `None` once the queue is closed.
    pub(super) fn take(&self, may_join: bool, timeout: Duration) -> Option<Vec<Job>> {
        let mut waiting = self.waiting.lock();
        self.arrival.wait_while_for(
            &mut waiting,
            |own| own.jobs.is_empty() && !own.is_closed,
            timeout,
        );
        (!waiting.is_closed).then(|| next_batch(&mut waiting.jobs, may_join))
    }

    pub(super) fn refuse_all(&self, refusal: &Refusal) {
        self.waiting.lock().jobs.drain(..).for_each(|job| job.answer(Err(refusal.clone())));
    }

    pub(super) fn close(&self) {
        self.waiting.lock().is_closed = true;
        self.arrival.notify_all();
    }

    pub(super) fn is_closed(&self) -> bool {
        self.waiting.lock().is_closed
    }
}

/// The oldest job whose client is still there, and as many after it as fit.
fn next_batch(jobs: &mut VecDeque<Job>, may_join: bool) -> Vec<Job> {
    jobs.retain(|job| !job.reply.is_closed());
    let Some(first) = jobs.front() else { return Vec::new() };
    let mut size = first.records.size.clone();
    let joining = jobs.iter().skip(1).take_while(|next| {
        size = size.with(&next.records.size);
        let fits = size.records <= BATCH_RECORDS && size.values() <= BATCH_VALUES;
        may_join && fits && !(first.has_failed || next.has_failed) && next.outputs == first.outputs
    });
    let count = 1 + joining.count();
    jobs.drain(..count).collect()
}
