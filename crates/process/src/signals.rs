//! The signals that ask a process to stop.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use gradhive_core::{Error, Result};
use tokio::signal::unix::{Signal, SignalKind, signal};

/// Slurm and systemd send SIGTERM to every process of a job, and a parent passes its own on as well.
/// So two that come this close together are one request, and not an order to skip the checkpoint.
const SAME_REQUEST: Duration = Duration::from_secs(2);

/// Whether [`Signals`] has taken over from [`obey_signals_as_init`].
static HAS_SIGNALS: AtomicBool = AtomicBool::new(false);

/// The kernel drops a signal that a container's first process doesn't handle. So until [`Signals`]
/// exists, SIGINT and SIGTERM are made to end it, as they would any other.
pub(crate) fn obey_signals_as_init() {
    extern "C" fn end(signal: libc::c_int) {
        // tokio's handler calls the one that it replaces.
        if !HAS_SIGNALS.load(Relaxed) {
            // SAFETY: `_exit` may be called from a signal handler.
            unsafe { libc::_exit(128 + signal) }
        }
    }
    for signal in [libc::SIGINT, libc::SIGTERM].into_iter().filter(|_| std::process::id() == 1) {
        // SAFETY: the handler only reads an atomic and exits.
        unsafe { libc::signal(signal, end as extern "C" fn(libc::c_int) as libc::sighandler_t) };
    }
}

/// SIGINT and SIGTERM, which no longer end the process once this exists.
#[derive(Debug)]
pub struct Signals {
    interrupt: Signal,
    terminate: Signal,
    last_sigterm: Option<Instant>,
}

impl Signals {
    /// Starts listening. Must be called inside a runtime.
    pub fn new() -> Result<Self> {
        let listen =
            |kind| signal(kind).map_err(|e| Error::failed(format!("can't handle signals: {e}")));
        let (interrupt, terminate) =
            (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
        HAS_SIGNALS.store(true, Relaxed);
        Ok(Self { interrupt, terminate, last_sigterm: None })
    }

    /// The next signal, as the error that it ends a command with.
    pub async fn next(&mut self) -> Error {
        let number = loop {
            tokio::select! {
                _ = self.interrupt.recv() => break libc::SIGINT,
                _ = self.terminate.recv() => {}
            }
            if self.last_sigterm.is_none_or(|last| last.elapsed() > SAME_REQUEST) {
                self.last_sigterm = Some(Instant::now());
                break libc::SIGTERM;
            }
        };
        Error::stopped(Some(number as u8))
    }
}
