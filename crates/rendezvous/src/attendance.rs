//! The link from a program to the task that keeps its slot.

use tokio::sync::{mpsc, watch};

pub(crate) type Outcome = gradhive_core::Result<()>;

/// The way to the task that keeps a slot.
pub(crate) struct Attendance {
    pub farewell: mpsc::Sender<Option<String>>,
    pub ended: watch::Receiver<Option<Outcome>>,
}

impl Attendance {
    pub(crate) async fn outcome(&self) -> Outcome {
        let found = self
            .ended
            .clone()
            .wait_for(Option::is_some)
            .await
            .ok()
            .and_then(|outcome| outcome.clone());
        found.unwrap_or_else(|| Err(gradhive_core::Error::failed("the meeting's thread has ended")))
    }
}
