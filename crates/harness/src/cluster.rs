//! A running job, and what can be done to it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use gradhive_core::Role;
use gradhive_process::{Marked, find_marked};
use gradhive_rpc::proto::{ProgressRequest, ScaleRequest};
use gradhive_rpc::{MasterClient, Peer, Token};
use gradhive_storage::JobFolder;
use parking_lot::Mutex;
use rustix::process::Signal;
use tokio::runtime::Runtime;

use crate::crew::Crew;
use crate::network::{Fault, Network, Victim};
use crate::report::log_tails;
use crate::{Builder, Launcher, Outcome, Result, Status};

const POLL: Duration = Duration::from_millis(10);
const DEADLINE: Duration = Duration::from_millis(500);

/// A job's processes on this machine. Dropping it kills them.
pub struct Cluster {
    folder: JobFolder,
    command_log: PathBuf,
    token: Token,
    launcher: Launcher,
    patience: Duration,
    crew: Arc<Mutex<Crew>>,
    network: Arc<Network>,
    master: Mutex<Option<Peer<MasterClient>>>,
    has_failed: AtomicBool,
    tending: tokio::task::JoinHandle<()>,
    runtime: Runtime,
    _scratch: tempfile::TempDir,
}

impl Builder {
    /// Starts the processes, and doesn't wait for training to begin.
    pub fn start(&self) -> Result<Cluster> {
        Cluster::start(self)
    }
}

impl Cluster {
    /// A job of one worker and one server, with no arguments yet.
    pub fn builder() -> Builder {
        Builder::new()
    }

    fn start(job: &Builder) -> Result<Self> {
        let scratch = tempfile::Builder::new().prefix("gradhive-harness-").tempdir()?;
        let folder = JobFolder::new(&std::path::absolute(
            job.job_dir.clone().unwrap_or(scratch.path().join("job")),
        )?);
        let (secret, command_log) =
            (gradhive_storage::random_token()?, scratch.path().join("gradhive.log"));
        let (runtime, network) =
            (gradhive_process::runtime(1)?, Arc::new(Network::new(folder.clone())));
        let crew = Arc::new(Mutex::new(Crew::new(
            (job, job.plugin()?),
            (folder.clone(), command_log.clone()),
            secret.clone(),
            network.clone(),
        )));
        let tended = crew.clone();
        let tending = runtime.spawn(async move {
            loop {
                tokio::time::sleep(POLL).await;
                // It would have failed at the first start too, where it is reported.
                let _ = tended.lock().tend();
            }
        });
        let cluster = Self {
            token: Token::new(&secret)?,
            launcher: job.launcher,
            patience: job.patience,
            master: Mutex::default(),
            has_failed: AtomicBool::new(false),
            _scratch: scratch,
            folder,
            command_log,
            crew,
            network,
            tending,
            runtime,
        };
        cluster.with_crew(Crew::start_missing)?;
        Ok(cluster)
    }

    /// The job's folder.
    pub fn job_dir(&self) -> &Path {
        self.folder.path()
    }

    /// The end of each process's log.
    pub fn logs(&self) -> String {
        log_tails(&self.folder, &self.command_log)
    }

    /// The process id of `role`, if it runs.
    pub fn pid(&self, role: Role) -> Option<u32> {
        self.find(role).map(|process| process.pid)
    }

    /// How the job stands, if a master answers now. Harmed connections don't affect it.
    pub fn status(&self) -> Option<Status> {
        let attempt =
            |mut client: MasterClient| async move { client.progress(ProgressRequest {}).await };
        self.ask(async |master| master.call(DEADLINE, attempt).await)
            .and_then(Result::ok)
            .map(|answer| Status::new(answer.into_inner()))
    }

    /// Whether the process that runs the job has ended, and won't be started again unasked.
    pub fn has_ended(&self) -> bool {
        self.crew.lock().ended.is_some()
    }

    /// Waits until `holds` of the job's status. Fails if the job ends first; `what` is for that error.
    pub fn wait_until(&self, what: &str, mut holds: impl FnMut(&Status) -> bool) -> Result<Status> {
        self.poll(what, || match self.status().filter(&mut holds) {
            None if self.has_ended() => Err(format!("the job ended before {what}").into()),
            found => Ok(found),
        })
    }

    /// Waits until the servers have applied `version` steps.
    pub fn wait_for_version(&self, version: u64) -> Result<Status> {
        self.wait_until(&format!("it reached step {version}"), |status| {
            status.model_version >= version
        })
    }

    /// Waits for the job's end, whatever that is. The logs are printed if it didn't succeed.
    pub fn wait(&self) -> Result<Outcome> {
        let status = self.poll("the job ends", || Ok(self.crew.lock().ended))?;
        self.has_failed.fetch_or(!status.success(), Relaxed);
        Outcome::read(&self.folder, status.code())
    }

    /// Sends SIGKILL, and waits until the process is gone. False if it wasn't running.
    pub fn kill(&self, role: Role) -> bool {
        let Some(process) = self.find(role) else { return false };
        process.kill();
        self.poll("a killed process is gone", || {
            Ok((self.find(role) != Some(process)).then_some(()))
        })
        .is_ok()
    }

    /// Sends SIGTERM, as a scheduler gives notice. False if it wasn't running.
    pub fn terminate(&self, role: Role) -> bool {
        self.signal(role, Signal::TERM)
    }

    /// Sends SIGSTOP. False if it wasn't running.
    pub fn freeze(&self, role: Role) -> bool {
        self.signal(role, Signal::STOP)
    }

    /// Sends SIGCONT. False if it wasn't running.
    pub fn thaw(&self, role: Role) -> bool {
        self.signal(role, Signal::CONT)
    }

    /// Kills `role` if it runs, and starts it again. A server comes back at another address.
    /// Under [`Launcher::Train`] the relaunch is gradhive's, and isn't waited for.
    pub fn restart(&self, role: Role) -> Result<()> {
        self.kill(role);
        if self.launcher != Launcher::Manual {
            return Ok(());
        }
        self.poll("it is reaped", || {
            Ok((!self.crew.lock().has(role) || self.find(role).is_some()).then_some(()))
        })?;
        self.with_crew(move |crew| crew.start(role))
    }

    /// Kills every process at once, as a power cut would, and runs the same command again.
    pub fn restart_all(&self) -> Result<()> {
        let folder = self.folder.clone();
        self.with_crew(move |crew| {
            kill_everything(crew, &folder);
            crew.start_missing()
        })
    }

    /// Changes the numbers of workers and servers, and doesn't wait for the job to move.
    pub fn scale(&self, workers: u32, servers: u32) -> Result<()> {
        let is_train = self.launcher == Launcher::Train;
        self.crew.lock().announced_servers = servers;
        let request = ScaleRequest { workers: is_train.then_some(workers), servers: Some(servers) };
        let attempt = |mut client: MasterClient| async move { client.scale(request).await };
        self.poll("the master takes the new counts", || {
            match self.ask(async |master| master.call(DEADLINE, attempt).await) {
                None if self.has_ended() => Err("the job ended before it was scaled".into()),
                answer => Ok(answer.transpose()?),
            }
        })?;
        let (before, added) = self.with_crew(move |crew| {
            let before = (
                std::mem::replace(&mut crew.job.workers, workers),
                std::mem::replace(&mut crew.job.servers, servers),
            );
            let added =
                (before.0..workers).map(Role::Worker).chain((before.1..servers).map(Role::Server));
            Ok((before.0, added.filter(|_| !is_train).try_for_each(|role| crew.start(role))))
        })?;
        (workers..before).filter(|_| !is_train).for_each(|id| _ = self.terminate(Role::Worker(id)));
        added
    }

    /// Holds back each piece of data that `role` sends or is sent, until [`Self::heal`].
    pub fn delay(&self, role: Role, delay: Duration) -> Result<()> {
        self.harm(Victim::Process(role), Fault::Delay(delay))
    }

    /// Loses all that `role` sends or is sent, and closes nothing. After [`Self::heal`], only new
    /// connections work.
    pub fn drop_packets(&self, role: Role) -> Result<()> {
        self.harm(Victim::Process(role), Fault::Drop)
    }

    /// Closes `role`'s connections, and any new one until [`Self::heal`].
    pub fn cut(&self, role: Role) -> Result<()> {
        self.harm(Victim::Process(role), Fault::Cut)
    }

    /// Stops harming `role`'s connections.
    pub fn heal(&self, role: Role) {
        self.network.set(Victim::Process(role), None);
    }

    /// As [`Self::cut`], but only between two processes, until [`Self::heal_link`].
    pub fn cut_link(&self, one: Role, other: Role) -> Result<()> {
        self.harm(Victim::link(one, other), Fault::Cut)
    }

    /// Lets the two reach each other again.
    pub fn heal_link(&self, one: Role, other: Role) {
        self.network.set(Victim::link(one, other), None);
    }

    /// Whether the harm that is being done to `role`, or else to its link `with` another, has met a connection.
    #[doc(hidden)]
    pub fn is_harmed(&self, role: Role, with: Option<Role>) -> bool {
        self.network.has_met(with.map_or(Victim::Process(role), |other| Victim::link(role, other)))
    }

    fn harm(&self, victim: Victim, fault: Fault) -> Result<()> {
        if self.launcher == Launcher::Train {
            return Err("Launcher::Train has no proxies; choose another to harm connections".into());
        }
        self.network.set(victim, Some(fault));
        Ok(())
    }

    fn find(&self, role: Role) -> Option<Marked> {
        let processes = find_marked(&self.folder).expect("the job's processes can be listed");
        processes.into_iter().find(|process| process.role == role)
    }

    fn signal(&self, role: Role, signal: Signal) -> bool {
        self.find(role).inspect(|process| process.signal(signal)).is_some()
    }

    /// `None` if no master of this job could be found, or none answered. Callers ask again.
    fn ask<T>(
        &self,
        call: impl AsyncFnOnce(&Peer<MasterClient>) -> Result<T, gradhive_rpc::CallError>,
    ) -> Option<Result<T, gradhive_rpc::CallError>> {
        let (addr, known) = (self.folder.contact().ok()??.addr, self.master.lock().take());
        self.runtime.block_on(async {
            let master = known
                .filter(|master| master.addr() == addr)
                .or_else(|| Peer::master(&addr, &self.token, Duration::ZERO).ok())?;
            let answer = Some(call(&master).await)
                .filter(|answer| !matches!(answer, Err(error) if error.code().is_none()));
            *self.master.lock() = answer.is_some().then_some(master);
            answer
        })
    }

    fn with_crew<T: Send + 'static>(
        &self,
        act: impl FnOnce(&mut Crew) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let crew = self.crew.clone();
        self.runtime.block_on(self.runtime.spawn(async move { act(&mut crew.lock()) }))?
    }

    fn poll<T>(&self, what: &str, mut look: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        let start = Instant::now();
        let outcome = loop {
            match look().transpose() {
                Some(outcome) => break outcome,
                None if start.elapsed() > self.patience => {
                    break Err(format!("gave up waiting until {what}").into());
                }
                None => std::thread::sleep(POLL),
            }
        };
        outcome.inspect_err(|_| self.has_failed.store(true, Relaxed))
    }
}

fn kill_everything(crew: &mut Crew, folder: &JobFolder) {
    // Frozen first, so that none sees another go.
    find_marked(folder).into_iter().flatten().for_each(|process| process.signal(Signal::STOP));
    crew.kill_all();
    // Twice empty, since a process has no mark between its fork and its exec.
    let mut empty_looks = 0;
    for _ in 0..1000 {
        let left = find_marked(folder);
        empty_looks = if left == Ok(Vec::new()) && folder.is_running() == Ok(false) {
            empty_looks + 1
        } else {
            0
        };
        if empty_looks == 2 {
            return;
        }
        left.into_iter().flatten().for_each(Marked::kill);
        std::thread::sleep(POLL);
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.tending.abort();
        let mut crew = self.crew.lock();
        crew.job.launcher = Launcher::Manual;
        kill_everything(&mut crew, &self.folder);
        if std::thread::panicking() || self.has_failed.load(Relaxed) {
            // The test runner shows it only if the test fails.
            eprintln!("{}", self.logs());
        }
    }
}
