//! The flags of `gradhive run` and `gradhive join`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use gradhive_core::paths::anchored;
use gradhive_core::settings::{Launcher, PullPolicy, Span};
use gradhive_core::{Error, Result};
use gradhive_process::{TimeoutArgs, token_from_env, working_dir};
use gradhive_rendezvous::internal::{Allotment, Network, Request, check_request, parse_roles};
use gradhive_rpc::proto::{RoleCount, Terms};

use super::slurm;

#[derive(Debug, clap::Args)]
pub struct CommonArgs {
    /// The folder for the summary and the logs
    #[arg(long, value_name = "DIR")]
    pub job_dir: Option<PathBuf>,
    /// More copies, as in chief=1,ps=2,evaluator=1
    #[arg(long, value_name = "NAME=N,…")]
    pub roles: Option<String>,
    /// The program and its arguments, given to no shell
    #[arg(last = true, required = true, value_name = "CMD")]
    pub command: Vec<OsString>,
    /// The workers that each `join`, or each pod, starts
    #[arg(long, value_name = "N", help_heading = "Placement")]
    pub procs_per_host: Option<u32>,
    /// Give each worker so many GPUs of its own [default: each sees all]
    #[arg(long, value_name = "N", help_heading = "Placement")]
    pub gpus_per_worker: Option<u32>,
    /// The network interface, or auto for the default route's [default: loopback]
    #[arg(long, value_name = "NAME", help_heading = "Network")]
    pub interface: Option<String>,
    /// The name or address at which the others reach this machine
    #[arg(long, value_name = "HOST", help_heading = "Network")]
    pub advertise_addr: Option<String>,
    /// Use mutual TLS, with the files that `gradhive certs` makes
    #[arg(long, value_name = "DIR", help_heading = "Network")]
    pub tls_dir: Option<PathBuf>,
    /// Meet beyond loopback with no TLS: traffic and the token are not encrypted
    #[arg(long, help_heading = "Network")]
    pub allow_plaintext: bool,
    /// Start all copies again after a failure, up to so many times
    #[arg(long, default_value_t = 0, value_name = "N", help_heading = "Timeouts and restarts")]
    pub max_restarts: u32,
    /// Fail the job if it runs for longer
    #[arg(long, value_name = "TIME", help_heading = "Timeouts and restarts")]
    pub timeout: Option<Span>,
    /// How long to wait for all to arrive
    #[arg(long, default_value_t = TimeoutArgs::default().connect_timeout, value_name = "TIME", help_heading = "Timeouts and restarts")]
    pub connect_timeout: Span,
    /// How long to wait for a `join` that has gone silent
    #[arg(long, default_value_t = TimeoutArgs::default().silence_timeout, value_parser = gradhive_process::parse_silence, value_name = "TIME", help_heading = "Timeouts and restarts")]
    pub silence_timeout: Span,
    /// How long a copy has from SIGTERM to SIGKILL
    #[arg(long, default_value_t = Span(Duration::from_secs(10)), value_name = "TIME", help_heading = "Timeouts and restarts")]
    pub stop_timeout: Span,
    /// How long helpers may go on once the workers have succeeded
    #[arg(long, value_name = "TIME", help_heading = "Timeouts and restarts")]
    pub helper_linger: Option<Span>,
}

impl CommonArgs {
    fn counted_roles(&self) -> Result<Vec<RoleCount>> {
        parse_roles(self.roles.as_deref().unwrap_or_default())
    }

    pub fn terms(&self, num_workers: u32) -> Result<Terms> {
        let terms = Terms {
            num_workers,
            roles: self.counted_roles()?,
            procs_per_host: self.procs_per_host.unwrap_or(1),
            gpus_per_worker: self.gpus_per_worker,
            max_restarts: self.max_restarts,
        };
        check_request(&terms, None, None).map(|()| terms)
    }

    /// For a slot with no wishes.
    pub fn request(&self, num_workers: u32) -> Result<Request> {
        let here = working_dir()?;
        Ok(Request {
            job_dir: self.job_dir.as_deref().map(|folder| anchored(&here, folder)),
            master_addr: None,
            secret: token_from_env(),
            terms: self.terms(num_workers)?,
            role: None,
            rank: None,
            allotment: Allotment::default(),
            network: Network::choose(
                self.interface.as_deref(),
                self.advertise_addr.as_deref(),
                self.tls_dir.clone(),
                self.allow_plaintext,
            )?,
            // So that those who are missing are named.
            connect_timeout: self
                .connect_timeout
                .0
                .min(self.timeout.unwrap_or(self.connect_timeout).0),
            silence_timeout: self.silence_timeout.0,
        })
    }
}

#[derive(Debug, clap::Args)]
pub struct JoinArgs {
    /// Copies besides --roles [default: from srun]
    #[arg(long, value_name = "N")]
    pub num_workers: Option<u32>,
    #[command(flatten)]
    pub common: CommonArgs,
    /// This copy's number [default: any that is free]
    #[arg(long, value_name = "R")]
    pub rank: Option<u32>,
    /// Such as chief, worker, ps or evaluator
    #[arg(long, value_name = "NAME")]
    pub role: Option<String>,
    /// Meet here, and not through --job-dir
    #[arg(long, value_name = "HOST:PORT")]
    pub master_addr: Option<String>,
    /// Run gradhive's roles: CMD is what `train` takes
    #[arg(long, requires = "job_dir", conflicts_with_all = ["master_addr", "gpus_per_worker", "max_restarts", "helper_linger"])]
    pub train: bool,
    /// Stop as on SIGTERM once standard input is closed
    #[arg(long, hide = true)]
    pub end_with_stdin: bool,
}

impl JoinArgs {
    pub fn request(&self) -> Result<Request> {
        // A command that has its own count may be one of several in a task, so Slurm has no say in it.
        let request = match self.num_workers {
            Some(given) => self.common.request(given)?,
            None => self.request_from_slurm()?,
        };
        Ok(Request {
            master_addr: self.master_addr.clone(),
            role: self.role.clone(),
            // With --role, a rank counts only the copies of that role, which Slurm's doesn't.
            rank: self.rank.or(request.rank.filter(|_| self.role.is_none())),
            ..request
        })
    }

    fn request_from_slurm(&self) -> Result<Request> {
        let task = slurm::SlurmTask::from_env()?.ok_or_else(|| {
            Error::input("--num-workers is missing; give it, or under Slurm start this with srun")
        })?;
        let per_task = self.common.procs_per_host.unwrap_or(1);
        let num_workers = task.num_workers(&self.common.counted_roles()?, per_task)?;
        let request = self.common.request(num_workers)?;
        task.check_network(&request.network)?;
        Ok(Request { rank: Some(task.rank), allotment: task.allotment(), ..request })
    }
}

#[derive(Debug, clap::Args)]
pub struct RunArgs {
    /// How many copies, besides those of --roles
    #[arg(long, value_name = "N")]
    pub num_workers: u32,
    #[command(flatten)]
    pub common: CommonArgs,
    /// local, or kubernetes for pods
    #[arg(long, default_value = "local", value_name = "NAME", hide_possible_values = true)]
    pub launcher: Launcher,
    /// Names the folder, or the Kubernetes objects
    #[arg(long, default_value = "run", value_name = "NAME")]
    pub job_name: String,
    #[command(flatten)]
    pub pods: PodArgs,
}

#[derive(Clone, Debug, Default, PartialEq, clap::Args)]
#[command(next_help_heading = "Kubernetes")]
pub struct PodArgs {
    /// The pods' image. It needs the command, and `gradhive` on its PATH
    #[arg(long, value_name = "IMAGE")]
    pub image_name: Option<String>,
    /// When nodes pull it [default: Kubernetes']
    #[arg(long, value_name = "WHEN")]
    pub image_pull_policy: Option<PullPolicy>,
    /// The namespace [default: the context's]
    #[arg(long, short, value_name = "NAME")]
    pub namespace: Option<String>,
    /// The kubeconfig's context [default: its current one]
    #[arg(long, value_name = "NAME")]
    pub kube_context: Option<String>,
    /// Mounted in every pod: claim_name=NAME or host_path=DIR, and mount_path=DIR; several with ; between
    #[arg(long, value_name = "KEY=VALUE,…")]
    pub volume: Option<String>,
    /// What each pod asks for, as in cpu=2,memory=4Gi,gpu=1
    #[arg(long, value_name = "KEY=VALUE,…")]
    pub worker_resource_request: Option<String>,
    /// The most that each may use
    #[arg(long, value_name = "KEY=VALUE,…")]
    pub worker_resource_limit: Option<String>,
    /// Their PriorityClass
    #[arg(long, value_name = "CLASS")]
    pub worker_pod_priority: Option<String>,
    /// A YAML file with the rest of the pod
    #[arg(long, value_name = "FILE")]
    pub worker_pod_template: Option<PathBuf>,
}

impl RunArgs {
    /// Refuses flags that this machine alone can't honour.
    pub fn check_local(&self) -> Result<()> {
        let (num_workers, procs_per_host) = (self.num_workers, self.common.procs_per_host);
        Err(Error::input(match procs_per_host.filter(|&count| count != num_workers) {
            _ if self.launcher != Launcher::Local => {
                "`run` starts the copies itself; to start them by hand, use `gradhive join`"
                    .to_owned()
            }
            _ if self.pods != PodArgs::default() => {
                "the Kubernetes flags need --launcher kubernetes".to_owned()
            }
            Some(count) => format!(
                "all {num_workers} workers run on this machine, not --procs-per-host {count}; drop it, or use --launcher kubernetes or `gradhive join`"
            ),
            None => return Ok(()),
        }))
    }
}
