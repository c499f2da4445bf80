//! The model that is being served: its queue, its workers, and the move to a newer one.

mod follower;
mod loader;
mod pool;
mod queue;
mod recommender;

use std::sync::Arc;

pub(crate) use loader::Loader;
use parking_lot::Mutex;
pub(crate) use pool::Pool;
pub(crate) use queue::Predictions;

use crate::metrics::Metrics;
use crate::options::Options;

/// Holds the pool that new requests go to. One that it has replaced lives on until its requests are answered.
pub(crate) struct Models {
    options: Options,
    metrics: Arc<Metrics>,
    current: Mutex<Option<Arc<Pool>>>,
}

impl Models {
    pub(crate) fn new(options: Options, metrics: Arc<Metrics>) -> Self {
        Self { options, metrics, current: Mutex::new(None) }
    }

    /// `None` until the first model has been loaded.
    pub(crate) fn current(&self) -> Option<Arc<Pool>> {
        self.current.lock().clone()
    }

    /// Ends the workers, so that none outlives the server.
    pub(crate) fn end(&self) {
        self.current().inspect(|pool| pool.end());
    }
}
