//! A scorer's process: waiting for it, noticing that it has died, and ending it.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use gradhive_core::settings::Span;
use gradhive_core::{Error, Result};
use gradhive_launch::describe_exit;
use rustix::process::{Pid, Signal, kill_process_group};

use crate::channel::{Channel, OnWait};

/// How often a wait for an answer looks at anything else.
const WAIT_SLICE: Duration = Duration::from_millis(100);
/// How long a scorer that has closed its socket gets to end by itself, and so to show why.
const EXIT_GRACE: Duration = Duration::from_secs(2);

/// Fails if the user wants a wait to end.
pub type CheckInterrupt = fn() -> Result<()>;

/// Why a call to a scorer failed.
#[derive(Clone, Debug)]
pub enum ScorerError {
    /// The model or its weights are to blame, and the scorer can take another call.
    Refused(Error),
    /// The process has ended.
    Died(Error),
    /// It took too long or was interrupted, and has been killed.
    Killed(Error),
}

impl From<ScorerError> for Error {
    fn from(error: ScorerError) -> Self {
        let (ScorerError::Refused(error) | ScorerError::Died(error) | ScorerError::Killed(error)) =
            error;
        error
    }
}

/// Dropping it ends the process, and any that the model has started.
#[derive(Debug)]
pub(crate) struct ScorerChild {
    child: Child,
    channel: Channel,
    /// The process that started it.
    parent: u32,
    /// Set once it has been ended.
    pub status: Option<ExitStatus>,
    /// Of each call.
    pub timeout: Option<Duration>,
    pub check_interrupt: CheckInterrupt,
}

impl ScorerChild {
    pub(crate) fn spawn(mut command: Command) -> io::Result<Self> {
        let (own, theirs) = UnixStream::pair()?;
        own.set_read_timeout(Some(WAIT_SLICE))?;
        own.set_write_timeout(Some(WAIT_SLICE))?;
        // Standard output is for a command's result, and Ctrl-C for the parent, which may have work to finish.
        let child =
            command.stdin(OwnedFd::from(theirs)).stdout(io::stderr()).process_group(0).spawn()?;
        let (channel, parent) = (Channel::new(own), std::process::id());
        Ok(Self { child, channel, parent, status: None, timeout: None, check_interrupt: || Ok(()) })
    }

    pub(crate) fn is_alive(&mut self) -> bool {
        self.child.try_wait().is_ok_and(|end| end.is_none())
    }

    /// Runs `talk` on the socket. If that fails, the process has ended by the time this returns.
    pub(crate) fn talk<T>(
        &mut self,
        talk: impl FnOnce(&mut Channel, OnWait) -> io::Result<T>,
    ) -> Result<T, ScorerError> {
        let (start, mut reason) = (Instant::now(), None);
        let mut on_wait = || {
            let late = self.timeout.filter(|&timeout| start.elapsed() > timeout);
            let late = late.map(|timeout| {
                Error::failed(format!("the model gave no answer in {}", Span(timeout)))
            });
            reason = (self.check_interrupt)().err().or(late);
            // A process that the model has forked may keep the socket open.
            let has_ended = self.child.try_wait()?.is_some();
            if reason.is_some() || has_ended { Err(io::ErrorKind::TimedOut.into()) } else { Ok(()) }
        };
        if let Ok(said) = talk(&mut self.channel, &mut on_wait) {
            return Ok(said);
        }
        let closed = Instant::now();
        while reason.is_none() && closed.elapsed() < EXIT_GRACE && self.is_alive() {
            std::thread::sleep(Duration::from_millis(1));
        }
        self.end();
        let end = self.status.map_or("is lost".to_owned(), describe_exit);
        Err(reason.map_or(
            ScorerError::Died(Error::failed(format!("the model's process {end}"))),
            ScorerError::Killed,
        ))
    }

    fn end(&mut self) {
        // A fork of the parent must leave it alone.
        if self.status.is_none() && self.parent == std::process::id() {
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            self.status = self.child.wait().ok();
        }
    }
}

impl Drop for ScorerChild {
    fn drop(&mut self) {
        self.end();
    }
}
