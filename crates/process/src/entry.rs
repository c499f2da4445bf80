//! How a server or a worker finds its job.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use gradhive_core::settings::{LogFormat, LogLevel, Span};
use gradhive_core::{Error, Result, Role};
use gradhive_rpc::{MasterClient, Peer, Tls, Token};
use gradhive_storage::{JobFolder, MasterContact};

use crate::pod::OwnPod;
use crate::{
    MetricsSnapshot, Probe, TOKEN_VARIABLE, TimeoutArgs, start_logging, token_from_env,
    token_with_tls,
};

/// How long the folder of a job that has ended is watched for a master that resumes it.
const RESUME_WAIT: Duration = Duration::from_secs(3);

/// The flags of a server or a worker.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Roles")]
pub struct RoleArgs {
    /// The job's master [default: the one in --job-dir, wherever it moves]
    #[arg(long, value_name = "HOST:PORT")]
    master_addr: Option<String>,
    /// The job's folder, for its token and logs [default: GRADHIVE_TOKEN and standard error]
    #[arg(long, value_name = "DIR")]
    job_dir: Option<PathBuf>,
    /// How much to log
    #[arg(long, default_value = "info", value_name = "LEVEL")]
    log_level: LogLevel,
    /// json makes each line of the log an object
    #[arg(long, default_value = "text", value_name = "FORMAT")]
    log_format: LogFormat,
    /// Serve Prometheus /metrics on this port; 0 takes any free one
    #[arg(long, value_name = "PORT")]
    metrics_port: Option<u16>,
    /// Its address. It needs no token [default: 127.0.0.1]
    #[arg(long, value_name = "IP", requires = "metrics_port")]
    metrics_host: Option<IpAddr>,
    /// Use mutual TLS, with the master's files
    #[arg(long, value_name = "DIR")]
    pub tls_dir: Option<PathBuf>,
    /// How long to wait.
    #[command(flatten)]
    pub timeouts: TimeoutArgs,
    /// Wait at least this long for a master that is missing, in case another takes over
    #[arg(long, value_name = "TIME")]
    master_timeout: Option<Span>,
}

/// Sees that a job has ended and stays so.
#[derive(Default)]
struct EndWatch(Option<Instant>);

impl EndWatch {
    fn has_ended(&mut self, folder: &JobFolder) -> Result<bool> {
        let is_over = folder.summary()?.is_some() && !folder.is_running()?;
        self.0 = is_over.then(|| self.0.unwrap_or_else(Instant::now));
        Ok(self.0.is_some_and(|since| since.elapsed() >= RESUME_WAIT))
    }
}

/// For a look that will be made again, and whose failure decides nothing.
fn warn(error: &Error) {
    tracing::warn!("{error}");
}

impl RoleArgs {
    /// Whether the flags lead to a master.
    pub fn can_find_master(&self) -> bool {
        self.master_addr.is_some() || self.job_dir.is_some()
    }

    /// How long to wait for the master.
    pub fn master_timeouts(&self) -> TimeoutArgs {
        let longer = |own: Span| self.master_timeout.filter(|given| given.0 > own.0).unwrap_or(own);
        TimeoutArgs {
            connect_timeout: longer(self.timeouts.connect_timeout),
            silence_timeout: longer(self.timeouts.silence_timeout),
        }
    }

    /// Gets the token and the master, waiting for the master to write them if need be, and starts
    /// the log. `None` if the job has ended. Must be called inside a runtime.
    pub fn enter(&self, role: Role) -> Result<Option<(Token, Option<Peer<MasterClient>>)>> {
        crate::set_log_format(self.log_format);
        let folder = self.job_dir.as_deref().map(JobFolder::new);
        let found = match (&folder, token_from_env()) {
            (Some(folder), _) => self.await_master(folder)?,
            (None, Some(secret)) => Some((secret, self.master_addr.clone())),
            (None, None) => {
                return Err(Error::input(format!(
                    "no token: set {TOKEN_VARIABLE} as for the master, or give its --job-dir"
                )));
            }
        };
        start_logging(
            self.log_level,
            folder.as_ref().map(|folder| folder.logs().open(role)).transpose()?,
        );
        self.own_folder().iter().for_each(|folder| crate::look_after_logs(folder, role));
        let Some((secret, addr)) = found else {
            tracing::info!("the job has ended");
            return Ok(None);
        };
        let token = token_with_tls(&secret, self.tls_dir.as_deref())?;
        let contact = folder.as_ref().map(JobFolder::contact).transpose()?.flatten();
        if let Some(masters) = contact.and_then(|contact| contact.tls_dir) {
            // On another machine the master's files may not be there to compare with. This only
            // explains a mistake early: the handshake is what refuses other certificates.
            let authority = |tls_dir: &PathBuf| std::fs::read(tls_dir.join(Tls::FILES[0])).ok();
            if self.tls_dir.as_ref().is_none_or(|own| {
                authority(&masters).zip(authority(own)).is_some_and(|(theirs, own)| theirs != own)
            }) {
                return Err(Error::input(format!(
                    "this job uses TLS; give --tls-dir with the master's files, those of {}",
                    masters.display()
                )));
            }
        }
        let timeout = self.master_timeouts().silence_timeout.0;
        let master = addr.map(|addr| Peer::master(&addr, &token, timeout));
        let master =
            master.transpose()?.map(|master| match folder.filter(|_| self.master_addr.is_none()) {
                Some(folder) => {
                    // After a failed look the address stays as it is, until the next call fails.
                    let contact = move || folder.contact().inspect_err(warn).ok().flatten();
                    master.following(token.clone(), move || Some(contact()?.addr))
                }
                None => master,
            });
        Ok(Some((token, master)))
    }

    /// Serves `/metrics` if the flags ask for it. Must be called inside a runtime.
    pub fn serve_metrics(
        &self,
        (role, probe): (Role, &Probe),
        fill: impl Fn(&mut MetricsSnapshot) + Clone + Send + Sync + 'static,
    ) {
        let place = (role, self.metrics_host, self.metrics_port);
        probe.serve(place, Default::default(), fill).inspect(|warning| tracing::warn!("{warning}"));
    }

    /// Call as the process ends.
    pub fn leave(&self) {
        crate::flush_log();
        self.own_folder().iter().for_each(|folder| folder.logs().ship());
    }

    /// The job's folder, unless a master on this machine started the process, and looks after its log.
    fn own_folder(&self) -> Option<JobFolder> {
        self.job_dir.as_deref().filter(|_| !crate::marked::is_marked()).map(JobFolder::new)
    }

    /// Returns if the job's folder shows that it ended without a word to this process.
    pub async fn job_ends_unseen(&self) {
        let Some(folder) = self.job_dir.as_deref().map(JobFolder::new) else {
            return std::future::pending().await;
        };
        let (alive, ended) = tokio::sync::oneshot::channel::<()>();
        // On a thread of its own, so that slow storage can't hold up this process's heartbeat.
        std::thread::spawn(move || {
            let mut watch = EndWatch::default();
            while !alive.is_closed() && watch.has_ended(&folder).inspect_err(warn) != Ok(true) {
                std::thread::sleep(Duration::from_secs(1));
            }
        });
        let _ = ended.await;
        tracing::info!("the job has ended");
    }

    fn await_master(&self, folder: &JobFolder) -> Result<Option<(String, Option<String>)>> {
        let (start, timeout, mut watch) =
            (Instant::now(), self.timeouts.connect_timeout, EndWatch::default());
        let own_job = OwnPod::find().map(|pod| pod.job_uid);
        // A node's own disk may hold the folder of an earlier run.
        let is_own = |contact: &MasterContact| {
            own_job.is_none() || own_job.as_ref() == contact.kubernetes.as_ref().map(|job| &job.uid)
        };
        loop {
            let secret =
                token_from_env().map_or_else(|| folder.token(), |given| Ok(Some(given)))?;
            let addr = match &self.master_addr {
                Some(given) => Some(given.clone()),
                None => folder.contact()?.filter(is_own).map(|contact| contact.addr),
            };
            if let Some((secret, addr)) = secret.zip(addr) {
                return Ok(Some((secret, Some(addr))));
            }
            if watch.has_ended(folder)? {
                return Ok(None);
            }
            // Half, so that the master hears why before it gives up on the pod.
            if own_job.is_some() && start.elapsed() >= timeout.0 / 2 {
                return Err(Error::input(format!(
                    "this pod's {} is not the master's; put --job-dir in a ReadWriteMany --volume, or in S3",
                    folder.path().display()
                )));
            }
            if start.elapsed() >= timeout.0 {
                let folder = folder.path().display();
                return Err(Error::failed(format!(
                    "no master appeared in {folder} in {timeout}; check --job-dir"
                )));
            }
            std::thread::sleep(folder.poll_interval(Duration::from_millis(20)));
        }
    }
}
