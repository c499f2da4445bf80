//! Work on a checkpoint's folder that outlasts a call, on a thread of its own.

use std::path::PathBuf;
use std::time::Duration;

use tokio::sync::watch;
use tonic::Status;

/// A handle that any number of calls can ask for the outcome.
#[derive(Clone, Debug)]
pub(crate) struct Chore<T> {
    pub folder: PathBuf,
    outcome: watch::Receiver<Option<Result<T, Status>>>,
}

impl<T: Clone + Send + Sync + 'static> Chore<T> {
    pub(crate) fn start(
        folder: PathBuf,
        work: impl FnOnce() -> Result<T, Status> + Send + 'static,
    ) -> Self {
        let (sender, outcome) = watch::channel(None);
        std::thread::spawn(move || sender.send_replace(Some(work())));
        Self { folder, outcome }
    }

    pub(crate) fn is_running(&self) -> bool {
        self.outcome.borrow().is_none() && self.outcome.has_changed().is_ok()
    }

    /// `None` if it is still running after `longest`.
    pub(crate) async fn outcome(mut self, longest: Duration) -> Result<Option<T>, Status> {
        if self.is_running() && longest.is_zero() {
            return Ok(None);
        }
        match tokio::time::timeout(longest, self.outcome.wait_for(Option::is_some)).await {
            Ok(Ok(outcome)) => outcome.clone().transpose(),
            Ok(Err(_)) => Err(Status::internal("it panicked; see its log")),
            Err(_) => Ok(None),
        }
    }
}
