//! Runs a [`JobStore`] on a thread of its own, which is free to block.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use gradhive_control::{Answer, StoreOp};
use gradhive_core::paths::is_remote;
use gradhive_core::{Error, Result};
use gradhive_storage::MetricsLine;
use tokio::sync::oneshot;

use crate::store::JobStore;

/// An object store takes the whole of `metrics.jsonl` again for each addition, and bills each request. So
/// lines that come within this time of the last write are stored together.
const REMOTE_METRICS_GAP: Duration = Duration::from_secs(1);

type Reply = oneshot::Sender<Result<Answer>>;

enum Work {
    Metrics(Vec<MetricsLine>, Reply),
    Other(Box<dyn FnOnce(&mut JobStore) + Send>),
}

pub(crate) struct StoreThread(mpsc::Sender<Work>);

impl StoreThread {
    pub(crate) fn start(store: JobStore) -> Self {
        let (sender, inbox) = mpsc::channel();
        std::thread::spawn(move || serve(store, &inbox));
        Self(sender)
    }

    /// Puts `operation` in the queue.
    pub(crate) fn carry_out(&self, operation: StoreOp) -> BoxFuture<'static, Result<Answer>> {
        match operation {
            StoreOp::AddMetrics(lines) => self.queue(|reply| Work::Metrics(lines, reply)),
            operation => self.run(|store| store.run(operation)),
        }
    }

    /// Puts `work` in the queue now. It runs whether or not the future is awaited.
    pub(crate) fn run<T, F>(&self, work: F) -> BoxFuture<'static, Result<T>>
    where
        T: Send + 'static,
        F: FnOnce(&mut JobStore) -> Result<T> + Send + 'static,
    {
        self.queue(|reply| Work::Other(Box::new(|store| drop(reply.send(work(store))))))
    }

    fn queue<T: Send + 'static>(
        &self,
        work: impl FnOnce(oneshot::Sender<Result<T>>) -> Work,
    ) -> BoxFuture<'static, Result<T>> {
        let (reply, outcome) = oneshot::channel();
        let _ = self.0.send(work(reply));
        async { outcome.await.map_err(|_| Error::failed("work on the job's folder panicked"))? }
            .boxed()
    }
}

/// Does the work in order, until the master has gone.
fn serve(mut store: JobStore, inbox: &mpsc::Receiver<Work>) {
    let gap = if is_remote(store.folder.path()) { REMOTE_METRICS_GAP } else { Duration::ZERO };
    let mut metrics_due = Instant::now();
    while let Ok(first) = inbox.recv() {
        let (mut lines, mut replies, mut next) = (Vec::new(), Vec::new(), Some(first));
        // Any other work ends the wait, so that a checkpoint or a stop never leaves lines unwritten.
        while let Some(Work::Metrics(more, reply)) = next {
            lines.extend(more);
            replies.push(reply);
            next = inbox.recv_timeout(metrics_due.saturating_duration_since(Instant::now())).ok();
        }
        if !replies.is_empty() {
            let stored = store.run(StoreOp::AddMetrics(lines));
            metrics_due = Instant::now() + gap;
            replies.into_iter().for_each(|reply| drop(reply.send(stored.clone())));
        }
        if let Some(Work::Other(work)) = next {
            work(&mut store);
        }
    }
}
