//! Runs the requests of remote stores, whose clients are asynchronous, for callers that block.

use std::io;
use std::sync::{LazyLock, mpsc};

use tokio::runtime::{Builder, Handle, Runtime};

/// Its own, so that a caller may block on it from any thread, in or out of another runtime.
static RUNTIME: LazyLock<io::Result<Runtime>> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(2).enable_all().build());

pub(super) fn handle() -> io::Result<&'static Handle> {
    RUNTIME.as_ref().map(Runtime::handle).map_err(|error| io::Error::other(error.to_string()))
}

/// A request that is on its way.
pub(super) struct Pending<T>(io::Result<mpsc::Receiver<T>>);

impl<T: Send + 'static> Pending<T> {
    pub(super) fn start(call: impl Future<Output = T> + Send + 'static) -> Self {
        let (sender, outcome) = mpsc::sync_channel(1);
        let task = handle().map(|own| own.spawn(async move { drop(sender.send(call.await)) }));
        Self(task.map(|_| outcome))
    }

    pub(super) fn wait(self) -> io::Result<T> {
        self.0?.recv().map_err(io::Error::other)
    }
}
