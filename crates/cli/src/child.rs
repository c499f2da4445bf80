//! A master as this process's child.

use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use gradhive_core::{Error, Result, Role};
use gradhive_launch::{JOB_SPEC_FLAG, JobSpec, sibling_program};
use gradhive_process::timeout_awake;
use rustix::process::Signal;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout};

/// Starts `command` with `job_spec` on its standard input, and its other streams piped.
pub async fn spawn_with(command: Command, job_spec: &JobSpec) -> Result<Child> {
    let json =
        serde_json::to_vec(job_spec).map_err(|e| Error::input(format!("bad settings: {e}")))?;
    let (program, mut command) =
        (command.get_program().to_owned(), tokio::process::Command::from(command));
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command
        .spawn()
        .map_err(|e| Error::failed(format!("can't start {}: {e}", program.display())))?;
    if let Some(mut stdin) = child.stdin.take() {
        // One that doesn't read it has died, and is reported as such.
        let _ = stdin.write_all(&json).await;
    }
    Ok(child)
}

/// How a master's start went.
pub enum Start {
    /// With the offset of its first event in `events.jsonl`.
    Serving(u64),
    /// It has closed its output without taking the job.
    Ending,
    Silent,
}

pub struct MasterChild {
    child: Child,
    stdout: Lines<BufReader<ChildStdout>>,
    complaints: tokio::task::JoinHandle<Vec<u8>>,
}

impl MasterChild {
    pub async fn spawn(job_spec: &JobSpec) -> Result<Self> {
        let mut command = Command::new(sibling_program("gradhive-master")?);
        command.arg(format!("--{JOB_SPEC_FLAG}"));
        gradhive_process::mark(&mut command, Role::Master, &job_spec.folder())?;
        // Training goes on if this process is killed. Scores would have nowhere to go.
        if job_spec.evaluate_model.is_some() {
            let die_with_parent =
                || Ok(rustix::process::set_parent_process_death_signal(Some(Signal::TERM))?);
            // SAFETY: the closure makes one system call, and neither allocates nor locks.
            unsafe { std::os::unix::process::CommandExt::pre_exec(&mut command, die_with_parent) };
        }
        let mut child = spawn_with(command, job_spec).await?;
        let (stdout, mut stderr) =
            child.stdout.take().zip(child.stderr.take()).expect("both are piped");
        let complaints = tokio::spawn(async move {
            let mut bytes = Vec::new();
            stderr.read_to_end(&mut bytes).await.map(|_| bytes).unwrap_or_default()
        });
        Ok(Self { child, stdout: BufReader::new(stdout).lines(), complaints })
    }

    /// Waits until the folder is its own and it answers calls, and returns where its events begin. That
    /// may take long on slow storage, so meanwhile it writes empty lines to show that it lives.
    pub async fn started(&mut self, silence: Duration) -> Start {
        loop {
            match timeout_awake(silence, self.stdout.next_line()).await {
                None => return Start::Silent,
                Some(Ok(Some(line))) if line.is_empty() => {}
                Some(Ok(Some(line))) => return line.parse().map_or(Start::Ending, Start::Serving),
                Some(_) => return Start::Ending,
            }
        }
    }

    pub async fn ended(&mut self) -> Result<()> {
        self.child.wait().await.map(drop).map_err(Error::failed)
    }

    /// Kills it, unless it has ended. Returns how it ended, and what it wrote to standard error.
    pub async fn reap(mut self) -> Result<(ExitStatus, Vec<u8>)> {
        let _ = self.child.start_kill();
        let status = self.child.wait().await.map_err(Error::failed)?;
        Ok((status, self.complaints.await.unwrap_or_default()))
    }
}
