//! Work on a checkpoint, an export or a new copy that outlasts a call.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use gradhive_storage::store::Location;
use tokio::sync::watch;
use tonic::Status;

/// Where a server's checkpoints are, and what runs the work on them.
pub trait Storage: Send + Sync {
    /// The folder at `path`.
    fn locate(&self, path: &Path) -> Location;

    /// Runs `work`, and doesn't wait for it.
    fn spawn(&self, work: Box<dyn FnOnce() + Send>);

    /// Drops shards, which for large ones takes too long to wait for.
    fn discard(&self, _shards: Box<dyn Send>) {}
}

/// A disk or a bucket, as the path says, and a thread for each piece of work.
pub(crate) struct RealStorage;

impl Storage for RealStorage {
    fn locate(&self, path: &Path) -> Location {
        path.into()
    }

    fn spawn(&self, work: Box<dyn FnOnce() + Send>) {
        std::thread::spawn(work);
    }

    fn discard(&self, shards: Box<dyn Send>) {
        std::thread::spawn(move || {
            drop(shards);
            gradhive_process::release_free_memory();
        });
    }
}

/// A handle that any number of calls can ask for the outcome.
#[derive(Clone, Debug)]
pub struct BackgroundTask<T> {
    /// The folder or the file that it works on, if any.
    pub(crate) path: PathBuf,
    outcome: watch::Receiver<Option<Result<T, Status>>>,
}

impl<T: Clone + Send + Sync + 'static> BackgroundTask<T> {
    pub(crate) fn start(
        (storage, path): (&Arc<dyn Storage>, PathBuf),
        work: impl FnOnce(&Location) -> Result<T, Status> + Send + 'static,
    ) -> Self {
        let location = storage.locate(&path);
        Self { path, ..Self::spawn(storage, move || work(&location)) }
    }

    /// For work that uses no file.
    pub(crate) fn spawn(
        storage: &Arc<dyn Storage>,
        work: impl FnOnce() -> Result<T, Status> + Send + 'static,
    ) -> Self {
        let (sender, outcome) = watch::channel(None);
        storage.spawn(Box::new(move || drop(sender.send_replace(Some(work())))));
        Self { path: PathBuf::new(), outcome }
    }

    pub(crate) fn is_running(&self) -> bool {
        matches!(self.outcome(), Ok(None))
    }

    /// `None` while it is running.
    pub fn outcome(&self) -> Result<Option<T>, Status> {
        // In this order, since the outcome is sent before the sender is dropped.
        let has_ended = self.outcome.has_changed().is_err();
        match self.outcome.borrow().clone() {
            None if has_ended => Err(Status::internal("it panicked; see its log")),
            outcome => outcome.transpose(),
        }
    }

    /// The same, after waiting up to `longest` for it to end.
    pub(crate) async fn await_outcome(mut self, longest: Duration) -> Result<Option<T>, Status> {
        let _ = tokio::time::timeout(longest, self.outcome.wait_for(Option::is_some)).await;
        self.outcome()
    }
}
