//! Runs a master as a child, and follows it to its end.

use std::io::Write;
use std::process::{ExitStatus, Stdio};
use std::time::{Duration, Instant};

use gradhive_core::settings::Span;
use gradhive_core::{Error, ErrorKind, Result};
use gradhive_launch::{ORDER_FLAG, Order, Signals, describe_exit, sibling_program};
use gradhive_rpc::proto::ProgressRequest;
use gradhive_rpc::{MasterClient, Peer, Token};
use gradhive_storage::{JobFolder, JobStatus, Summary};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

use crate::display::Display;

const POLL: Duration = Duration::from_millis(200);
const POLL_DEADLINE: Duration = Duration::from_secs(1);
/// After a signal, the master gets this long to stop the job.
const STOP_GRACE: Duration = Duration::from_secs(10);

pub enum Failure {
    /// Not yet printed.
    Own(Error),
    /// The master has said why, and exited with this status.
    Master(u8),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Own(error)
    }
}

/// Carries out `order`, and returns the summary of a job that succeeded.
pub fn run(order: &Order, folder: &JobFolder) -> Result<Summary, Failure> {
    gradhive_launch::runtime(0)?.block_on(async {
        let mut signals = Signals::new()?;
        let mut child = spawn(order).await?;
        let pid =
            child.id().and_then(|id| Pid::from_raw(id as i32)).expect("a new child has an id");
        let (stdout, mut stderr) =
            child.stdout.take().zip(child.stderr.take()).expect("both are piped");
        let complaints = tokio::spawn(async move {
            let mut bytes = Vec::new();
            stderr.read_to_end(&mut bytes).await.map(|_| bytes).unwrap_or_default()
        });

        let mut follower = Follower {
            folder,
            display: Display::new(),
            stdout: BufReader::new(stdout).lines(),
            addr: None,
            offset: 0,
        };
        let killed_for = tokio::select! {
            _ = child.wait() => None,
            silence = follower.follow(order.patience.silence_timeout) => Some(silence),
            signal = relay_signals(&mut signals, pid) => Some(signal),
        };
        // The master leads a process group, so this ends whatever a dead master left running.
        let _ = kill_process_group(pid, Signal::KILL);
        let status = child.wait().await.map_err(Error::failed)?;
        let claimed = follower.finish().await;
        let _ = std::io::stderr().write_all(&complaints.await.unwrap_or_default());
        conclude(status, killed_for, folder, claimed)
    })
}

async fn spawn(order: &Order) -> Result<Child> {
    let json = serde_json::to_vec(order).map_err(|e| Error::input(format!("bad settings: {e}")))?;
    let mut command = Command::new(sibling_program("gradhive-master")?);
    command.arg(format!("--{ORDER_FLAG}")).process_group(0);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe {
        command
            .pre_exec(|| Ok(rustix::process::set_parent_process_death_signal(Some(Signal::TERM))?));
    }
    let mut child =
        command.spawn().map_err(|e| Error::failed(format!("can't start gradhive-master: {e}")))?;
    if let Some(mut stdin) = child.stdin.take() {
        // A master that doesn't read it has died, and is reported as such.
        let _ = stdin.write_all(&json).await;
    }
    Ok(child)
}

/// Passes the first signal on. Returns it at a second, or if the master ignores it.
async fn relay_signals(signals: &mut Signals, master: Pid) -> Error {
    let first = signals.next().await;
    let is_interrupt = first.kind == ErrorKind::Signal(Signal::INT.as_raw() as u8);
    let _ = kill_process(master, if is_interrupt { Signal::INT } else { Signal::TERM });
    let _ = tokio::time::timeout(STOP_GRACE, signals.next()).await;
    first
}

fn conclude(
    status: ExitStatus,
    killed_for: Option<Error>,
    folder: &JobFolder,
    claimed: bool,
) -> Result<Summary, Failure> {
    match (status.code(), folder.summary()) {
        (Some(0), Some(summary)) => Ok(summary),
        (Some(code @ (1 | 2 | 130 | 143)), _) => Err(Failure::Master(code as u8)),
        (_, summary) => {
            let log = folder.log("master");
            let died = || {
                Error::failed(format!(
                    "the master {}; see {}",
                    describe_exit(status),
                    log.display()
                ))
            };
            let error = killed_for.unwrap_or_else(died);
            if claimed && summary.is_none() {
                folder.finish(Summary {
                    status: JobStatus::of(&error),
                    cause: error.message.clone(),
                    ..Summary::default()
                })?;
            }
            Err(error.into())
        }
    }
}

/// Shows a master's events and progress.
struct Follower<'a> {
    folder: &'a JobFolder,
    display: Display,
    stdout: Lines<BufReader<ChildStdout>>,
    /// The master prints it once the folder is its own. Until then, the events there are another's.
    addr: Option<String>,
    /// In `events.jsonl`.
    offset: u64,
}

impl Follower<'_> {
    /// Returns only if the master stops answering.
    async fn follow(&mut self, patience: Span) -> Error {
        // Counted in polls, so that time for which this process was suspended isn't held against it.
        let mut silence = Duration::ZERO;
        self.await_addr().await;
        let token = self.folder.token().and_then(|token| Token::new(&token).ok());
        let master = self
            .addr
            .as_ref()
            .zip(token)
            .and_then(|(addr, token)| Peer::master(addr, &token, Duration::ZERO).ok());
        while silence < patience.0 {
            let asked = Instant::now();
            self.show_events();
            if let Some(master) = &master {
                let attempt = |mut client: MasterClient| async move {
                    client.progress(ProgressRequest {}).await
                };
                if let Ok(progress) = master.call(POLL_DEADLINE, attempt).await {
                    self.display.progress(progress.get_ref());
                    silence = Duration::ZERO;
                } else {
                    silence += asked.elapsed().min(POLL_DEADLINE) + POLL;
                }
            }
            tokio::time::sleep(POLL).await;
        }
        Error::failed(format!(
            "the master was silent for {patience}; see {}",
            self.folder.log("master").display()
        ))
    }

    /// Shows the last events. False if the master never took the folder.
    async fn finish(mut self) -> bool {
        self.await_addr().await;
        self.show_events();
        self.addr.is_some()
    }

    async fn await_addr(&mut self) {
        if self.addr.is_none() {
            self.addr = self.stdout.next_line().await.ok().flatten();
        }
    }

    fn show_events(&mut self) {
        if self.addr.is_some() {
            self.folder
                .events_after(&mut self.offset)
                .iter()
                .for_each(|event| self.display.line(&event.message));
        }
    }
}
