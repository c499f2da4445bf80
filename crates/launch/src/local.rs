//! Servers and workers as child processes.

use std::collections::BTreeMap;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use gradhive_core::{Error, Exit, Member, Result, Role, Stage};
use gradhive_process::{Marked, TOKEN_VARIABLE, find_marked, is_live_leader, mark};
use gradhive_storage::JobFolder;
use rustix::process::Signal;
use tokio::task::JoinSet;

use crate::{JobSpec, Launcher, LocalBoxFuture, describe_exit, sibling_program};

/// Between looks at a process that is not this one's child.
const ADOPTED_POLL: Duration = Duration::from_millis(50);
/// For processes that were told of the job's end to exit by themselves.
const EXIT_GRACE: Duration = Duration::from_millis(500);

impl JobSpec {
    /// What starts a server or a worker on this machine.
    pub fn role_command(&self, role: Role) -> Result<Command> {
        let mut command = match role {
            Role::Worker(_) => self.plugin()?.command()?,
            _ => Command::new(sibling_program("gradhive-ps")?),
        };
        command.args(self.role_flags(role));
        if let Some(folder) = &self.listen.tls_dir {
            command.arg("--tls-dir").arg(folder);
        }
        if self.listens(role) {
            command.arg(format!("--host={}", self.listen.host));
            command.args(self.listen.allow_plaintext.then_some("--allow-plaintext"));
        }
        // Huge pages for large tensors, which lie outside the heap that `advise_huge_pages` covers.
        if std::env::var_os("GLIBC_TUNABLES").is_none() {
            command.env("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1");
        }
        Ok(command)
    }
}

/// The servers and workers of a job on this machine.
#[derive(Debug)]
pub struct LocalProcesses {
    job_spec: JobSpec,
    folder: JobFolder,
    token: String,
    running: BTreeMap<Role, Marked>,
    exits: JoinSet<(Marked, Option<ExitStatus>)>,
}

impl LocalProcesses {
    /// Takes over those that an earlier master left.
    pub fn adopt(job_spec: &JobSpec, token: &str) -> Result<Self> {
        let (folder, mut running, mut exits) = (job_spec.folder(), BTreeMap::new(), JoinSet::new());
        for process in
            find_marked(&folder)?.into_iter().filter(|process| process.role != Role::Master)
        {
            if running.contains_key(&process.role) {
                process.kill();
                continue;
            }
            tracing::info!(pid = process.pid, "adopted {}", process.role);
            running.insert(process.role, process);
            exits.spawn(async move {
                // A failed look is no sign of its end.
                while is_live_leader(process.pid) != Ok(false) {
                    tokio::time::sleep(ADOPTED_POLL).await;
                }
                (process, None)
            });
        }
        Ok(Self { job_spec: job_spec.clone(), folder, token: token.to_owned(), running, exits })
    }

    fn command(&self, role: Role) -> Result<Command> {
        let mut command = self.job_spec.role_command(role)?;
        command.env(TOKEN_VARIABLE, &self.token);
        mark(&mut command, role, &self.folder)?;
        Ok(command)
    }

    async fn reap(&mut self) -> Exit {
        let Some(ended) = self.exits.join_next().await else { return std::future::pending().await };
        let (process, status) = ended.expect("watching a process doesn't panic");
        // For whatever a plugin had started.
        process.kill();
        let (role, log) = (process.role, self.folder.logs().path(process.role));
        self.running.remove(&role);
        let code = status.and_then(|status| status.code());
        let signal = status.and_then(|status| status.signal()).or(code.map(|code| code - 128));
        const FAULTS: [i32; 5] =
            [libc::SIGSEGV, libc::SIGABRT, libc::SIGILL, libc::SIGBUS, libc::SIGFPE];
        let how = status.map_or("ended".to_owned(), describe_exit);
        let last_words = last_line(&self.folder.logs().local_path(role))
            .filter(|_| signal != Some(libc::SIGKILL));
        let last_words = last_words.map_or(String::new(), |line| format!(", which ends: {line}"));
        Exit {
            role,
            code: code
                .or(signal.filter(|signal| FAULTS.contains(signal)).map(|signal| 128 + signal)),
            preempted: matches!(signal, Some(libc::SIGTERM | libc::SIGINT)),
            description: format!("{role} {how} (see {}{last_words})", log.display()),
        }
    }
}

impl Launcher for LocalProcesses {
    fn members(&self) -> BTreeMap<Role, Member> {
        let member = |process: &Marked| Member {
            stage: Stage::Running,
            pid: process.pid,
            ..Member::default()
        };
        self.running.iter().map(|(&role, process)| (role, member(process))).collect()
    }

    fn start(&mut self, role: Role) -> Result<()> {
        let mut command = self.command(role)?;
        // Both streams, so that a panic or a message from libtorch is in the log too.
        let log = self.folder.logs().open(role)?;
        let same =
            log.try_clone().map_err(|e| Error::failed(format!("can't start {role}: {e}")))?;
        command.stdin(Stdio::null()).stdout(log).stderr(same);
        let program = command.get_program().to_owned();
        let spawned = tokio::process::Command::from(command).spawn();
        let mut child =
            spawned.map_err(|e| Error::input(format!("can't start {}: {e}", program.display())))?;
        let process = Marked { role, pid: child.id().expect("a new child has an id") };
        tracing::info!(pid = process.pid, "started {role}");
        self.running.insert(role, process);
        self.exits.spawn(async move { (process, child.wait().await.ok()) });
        Ok(())
    }

    fn terminate(&mut self, role: Role) {
        // It may be frozen.
        for signal in [Signal::TERM, Signal::CONT] {
            self.running.get(&role).inspect(|process| process.signal(signal));
        }
    }

    fn kill(&mut self, role: Role) {
        self.running.get(&role).inspect(|process| process.kill());
    }

    fn next_exit(&mut self) -> LocalBoxFuture<'_, Exit> {
        Box::pin(self.reap())
    }

    fn end(&mut self) -> LocalBoxFuture<'_, ()> {
        const KILL_WAIT: Duration = Duration::from_secs(10);
        Box::pin(async {
            for wait in [EXIT_GRACE, KILL_WAIT] {
                let all_ended = async {
                    while !self.running.is_empty() {
                        self.reap().await;
                    }
                };
                let _ = tokio::time::timeout(wait, all_ended).await;
                self.running.values().for_each(|process| process.kill());
            }
        })
    }
}

/// The end of a log, unless it is routine. It is where the loader says that a library is missing.
fn last_line(log: &Path) -> Option<String> {
    use std::io::{Read, Seek, SeekFrom};
    const TAIL_BYTES: u64 = 1 << 16;
    let (mut file, mut tail) = (std::fs::File::open(log).ok()?, Vec::new());
    file.seek(SeekFrom::Start(file.metadata().ok()?.len().saturating_sub(TAIL_BYTES))).ok()?;
    file.read_to_end(&mut tail).ok()?;
    let tail = String::from_utf8_lossy(&tail);
    let last = tail.lines().next_back()?;
    let line = if last.starts_with("Extension modules:") { python_frame(&tail)? } else { last };
    if last.starts_with("For more information, try") {
        let refusal = tail.lines().rfind(|line| line.starts_with("error: "))?;
        return Some(format!("{}; build the plugin again", gradhive_core::printable(refusal)));
    }
    let line = match gradhive_process::JsonLine::parse(line) {
        Some(json) => Some(json.message).filter(|_| json.level == "ERROR")?,
        None => line.to_owned(),
    };
    let line: String = line.trim().replace(char::is_control, " ").chars().take(1024).collect();
    let from_tracing = line.starts_with(|c: char| c.is_ascii_digit());
    (!from_tracing).then_some(line)
}

/// Where Python crashed: the innermost frame of its report that is not a library's.
fn python_frame(log: &str) -> Option<&str> {
    let frames = log.rsplit_once("Current thread")?.1.lines().skip(1);
    let mut frames = frames.take_while(|line| line.starts_with("  File"));
    frames.clone().find(|frame| !frame.contains("/lib/python")).or_else(|| frames.next())
}
