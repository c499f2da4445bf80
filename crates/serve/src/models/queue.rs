//! Requests that wait for a worker, and which of them are scored together.
//!
//! Nothing waits for a batch to fill. Requests join only when they have come while every worker was
//! busy, so batching costs a lone request no time.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use gradhive_data::request::Records;
use gradhive_model::engine::NamedOutput;
use gradhive_score::Weights;
use parking_lot::{Condvar, Mutex};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use crate::refusal::Refusal;

/// A larger batch takes no less time for each record, and only makes its first request wait.
const BATCH_RECORDS: usize = 512;
/// Of numbers and ids, so that one long list isn't the length that all the others are padded to.
const BATCH_VALUES: usize = 1 << 20;

/// What the model gave for one request.
#[derive(Debug)]
pub(crate) struct Predictions {
    /// Those that it used.
    pub weights: Arc<Weights>,
    /// `[records, outputs]`.
    pub raw: Vec<f32>,
    pub outputs: Vec<NamedOutput>,
}

pub(super) type Reply = oneshot::Sender<Result<Predictions, Refusal>>;

/// A request, from its place in the queue to its reply.
#[derive(Debug)]
pub(super) struct Queued {
    pub records: Records,
    /// The model's own outputs that it wants.
    pub outputs: Vec<String>,
    /// Whether it must have a batch to itself.
    pub runs_alone: bool,
    /// Whether a scorer has died on it while it did.
    pub has_killed: bool,
    pub reply: Reply,
    /// It is held here, since the records stay in the queue after their client has gone.
    pub place: OwnedSemaphorePermit,
}

impl Queued {
    pub(super) fn answer(self, outcome: Result<Predictions, Refusal>) {
        // First, since the client may send its next request at once.
        drop(self.place);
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
    requests: VecDeque<Queued>,
    is_closed: bool,
}

impl Queue {
    pub(super) fn push(&self, request: Queued) {
        self.waiting.lock().requests.push_back(request);
        self.arrival.notify_one();
    }

    /// Puts the requests of a batch that has failed back at the front, each to be tried alone.
    pub(super) fn retry(&self, batch: Vec<Queued>) {
        let mut waiting = self.waiting.lock();
        batch.into_iter().rev().for_each(|request| {
            waiting.requests.push_front(Queued { runs_alone: true, ..request })
        });
        self.arrival.notify_all();
    }

    /// The next batch, which is empty if no request came within `timeout`. `None` once the queue is closed.
    pub(super) fn take(&self, timeout: Duration) -> Option<Vec<Queued>> {
        let mut waiting = self.waiting.lock();
        self.arrival.wait_while_for(
            &mut waiting,
            |own| own.requests.is_empty() && !own.is_closed,
            timeout,
        );
        (!waiting.is_closed).then(|| next_batch(&mut waiting.requests))
    }

    pub(super) fn refuse_all(&self, refusal: &Refusal) {
        self.waiting
            .lock()
            .requests
            .drain(..)
            .for_each(|request| request.answer(Err(refusal.clone())));
    }

    pub(super) fn close(&self) {
        self.waiting.lock().is_closed = true;
        self.arrival.notify_all();
    }

    pub(super) fn is_closed(&self) -> bool {
        self.waiting.lock().is_closed
    }
}

/// The oldest request whose client is still there, and as many after it as fit.
fn next_batch(requests: &mut VecDeque<Queued>) -> Vec<Queued> {
    requests.retain(|request| !request.reply.is_closed());
    let Some(first) = requests.front() else { return Vec::new() };
    let mut size = first.records.size.clone();
    let joining = requests.iter().skip(1).take_while(|next| {
        size = size.with(&next.records.size);
        let fits = size.records <= BATCH_RECORDS && size.values() <= BATCH_VALUES;
        fits && !(first.runs_alone || next.runs_alone) && next.outputs == first.outputs
    });
    let count = 1 + joining.count();
    requests.drain(..count).collect()
}
