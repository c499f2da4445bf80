//! Servers and workers as child processes.

use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use gradhive_core::{Error, Result, ServerId, WorkerId};
use gradhive_storage::JobFolder;
use tokio::process::Command;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::{Order, TOKEN_VARIABLE};

/// The program `name` in the folder of this one.
pub fn sibling_program(name: &str) -> Result<PathBuf> {
    let own =
        std::env::current_exe().map_err(|e| Error::failed(format!("can't find {name}: {e}")))?;
    let path = own.with_file_name(name);
    if !path.is_file() {
        return Err(Error::failed(format!(
            "{} is missing; run `make build` or `make install`",
            path.display()
        )));
    }
    Ok(path)
}

/// How a process ended, as the end of a sentence.
pub fn describe_exit(status: ExitStatus) -> String {
    match (status.code(), status.signal()) {
        (Some(code), _) => format!("exited with status {code}"),
        (_, Some(libc::SIGKILL)) => "was killed by SIGKILL, perhaps for lack of memory".to_owned(),
        _ => format!("was ended by {status}"),
    }
}

/// A child that ended.
#[derive(Debug)]
pub struct Exit {
    /// Its id, if it was a worker.
    pub worker: Option<WorkerId>,
    /// Who ended, how, and where its log is.
    pub description: String,
}

/// The children of a master.
#[derive(Debug)]
pub struct LocalProcesses {
    children: JoinSet<Exit>,
    kill: watch::Sender<bool>,
}

impl Default for LocalProcesses {
    fn default() -> Self {
        Self { children: JoinSet::new(), kill: watch::Sender::new(false) }
    }
}

impl LocalProcesses {
    /// Starts the servers and workers of a job.
    pub fn launch(
        &mut self,
        order: &Order,
        folder: &JobFolder,
        (master_addr, token): (&str, &str),
    ) -> Result<()> {
        let Order { settings, patience, listen, .. } = order;
        let command = |program: &Path| {
            let mut command = Command::new(program);
            command
                .args(["--master-addr", master_addr])
                .arg(format!("--log-level={:?}", settings.log_level).to_lowercase())
                // The master listens already, so not reaching it at first means that it has died.
                .arg(format!("--connect-timeout={}", patience.silence_timeout))
                .arg(format!("--silence-timeout={}", patience.silence_timeout))
                .env(TOKEN_VARIABLE, token);
            // Huge pages: a table's rows are far too scattered for the TLB otherwise.
            if std::env::var_os("GLIBC_TUNABLES").is_none() {
                command.env("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1");
            }
            command
        };
        // Workers first: they have libtorch to load.
        let program =
            settings.model_zoo.clone().map_or_else(|| sibling_program("gradhive-worker"), Ok)?;
        if !program.is_file() {
            let why = "is not a program; build your plugin and name its executable";
            return Err(Error::input(format!("--model-zoo {} {why}", program.display())));
        }
        for id in (0..settings.num_workers).map(WorkerId) {
            let mut command = command(&program);
            command.arg(format!("--worker-id={id}"));
            self.spawn(command, folder, ("worker", id.0), Some(id))?;
        }
        let program = sibling_program("gradhive-ps")?;
        for id in (0..settings.num_ps_pods).map(ServerId) {
            let mut command = command(&program);
            command.arg(format!("--ps-id={id}")).arg(format!("--host={}", listen.host));
            command.args(listen.allow_plaintext.then_some("--allow-plaintext"));
            self.spawn(command, folder, ("ps", id.0), None)?;
        }
        Ok(())
    }

    fn spawn(
        &mut self,
        mut command: Command,
        folder: &JobFolder,
        (role, id): (&'static str, u32),
        worker: Option<WorkerId>,
    ) -> Result<()> {
        let log_name = format!("{role}-{id}");
        // Both streams, so that a panic or a message from libtorch is in the log too.
        command
            .stdin(Stdio::null())
            .stdout(folder.open_log(&log_name)?)
            .stderr(folder.open_log(&log_name)?);
        let mut child = command.kill_on_drop(true).spawn().map_err(|e| {
            Error::input(format!("can't start {}: {e}", command.as_std().get_program().display()))
        })?;
        tracing::info!(pid = child.id(), "started {role} {id}");
        let (mut kill, log) = (self.kill.subscribe(), folder.log(&log_name));
        self.children.spawn(async move {
            tokio::select! {
                _ = child.wait() => {}
                _ = kill.changed() => drop(child.start_kill()),
            }
            let how = child.wait().await.map_or_else(|e| format!("was lost ({e})"), describe_exit);
            let last_words =
                last_line(&log).map_or(String::new(), |line| format!(", which ends: {line}"));
            Exit {
                worker,
                description: format!("{role} {id} {how}; see {}{last_words}", log.display()),
            }
        });
        Ok(())
    }

    /// The next child to end. With none left, waits for ever.
    pub async fn next_exit(&mut self) -> Exit {
        match self.children.join_next().await {
            Some(exit) => exit.expect("watching a child doesn't panic"),
            None => std::future::pending().await,
        }
    }

    /// Gives the children `grace` to end by themselves, then kills and reaps the rest.
    pub async fn end(mut self, grace: Duration) {
        let all_ended = async { while self.children.join_next().await.is_some() {} };
        let _ = tokio::time::timeout(grace, all_ended).await;
        self.kill.send_replace(true);
        self.children.join_all().await;
    }
}

/// The end of a log, unless it is routine. It is where the loader says that a library is missing.
fn last_line(log: &Path) -> Option<String> {
    use std::io::{Read, Seek, SeekFrom};
    const TAIL_BYTES: u64 = 1024;
    let (mut file, mut tail) = (std::fs::File::open(log).ok()?, Vec::new());
    file.seek(SeekFrom::Start(file.metadata().ok()?.len().saturating_sub(TAIL_BYTES))).ok()?;
    file.read_to_end(&mut tail).ok()?;
    let line = String::from_utf8_lossy(&tail).lines().next_back()?.replace(char::is_control, " ");
    let from_tracing = line.starts_with(|c: char| c.is_ascii_digit());
    (!from_tracing).then_some(line)
}
