//! The processes that the harness has started.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;

use gradhive_core::Role;
use gradhive_launch::Plugin;
use gradhive_process::TOKEN_VARIABLE;
use gradhive_storage::JobFolder;
use rustix::process::Signal;

use crate::network::{Network, Proxy};
use crate::{Builder, Launcher, Result};

/// Used only on the runtime's thread, whose end kills the children even if the test is killed.
pub(crate) struct Crew {
    /// With the counts of processes that are wanted now.
    pub job: Builder,
    /// The master is told of servers before they are started, or it would refuse them.
    pub announced_servers: u32,
    /// Of the last child to run the job, unless it runs.
    pub ended: Option<ExitStatus>,
    first_workers: u32,
    plugin: Plugin,
    folder: JobFolder,
    command_log: PathBuf,
    token: String,
    network: Arc<Network>,
    /// Under [`Launcher::Train`], only `gradhive`, in the master's place.
    children: BTreeMap<Role, Child>,
    proxies: BTreeMap<Role, Proxy>,
}

impl Crew {
    pub(crate) fn new(
        (job, plugin): (&Builder, Plugin),
        (folder, command_log): (JobFolder, PathBuf),
        token: String,
        network: Arc<Network>,
    ) -> Self {
        let (children, proxies) = Default::default();
        let (announced_servers, first_workers) = (job.servers, job.workers);
        Self {
            job: job.clone(),
            announced_servers,
            ended: None,
            first_workers,
            plugin,
            folder,
            command_log,
            token,
            network,
            children,
            proxies,
        }
    }

    pub(crate) fn has(&self, role: Role) -> bool {
        self.children.contains_key(&role)
    }

    /// Starts each wanted process that isn't running.
    pub(crate) fn start_missing(&mut self) -> Result<()> {
        let (workers, servers) = if self.job.launcher == Launcher::Train {
            (0, 0)
        } else {
            (self.job.workers, self.job.servers)
        };
        let mut wanted = [Role::Master]
            .into_iter()
            .chain((0..workers).map(Role::Worker))
            .chain((0..servers).map(Role::Server));
        wanted.try_for_each(|role| self.start(role))
    }

    /// Starts `role`, unless it runs.
    pub(crate) fn start(&mut self, role: Role) -> Result<()> {
        if self.has(role) {
            return Ok(());
        }
        let is_train = self.job.launcher == Launcher::Train;
        // A server comes back at another address. The master's proxy stays, and finds each new one.
        let needs_proxy = match role {
            Role::Master => !self.proxies.contains_key(&role),
            Role::Server(_) => true,
            // With no servers, the workers call each other.
            Role::Worker(_) => self.job.servers == 0,
        };
        if !is_train && needs_proxy {
            self.proxies.insert(role, self.network.proxy(role)?);
        }
        let mut command = self.command(role)?;
        let log = if is_train {
            File::options().create(true).append(true).open(&self.command_log)?
        } else {
            self.folder.logs().open(role)?
        };
        command
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            .env(TOKEN_VARIABLE, &self.token);
        command.arg(format!("--silence-timeout={}", self.job.silence_timeout.as_secs_f64()));
        if !is_train {
            gradhive_process::mark(&mut command, role, &self.folder)?;
        }
        let last_signal = if is_train { Signal::TERM } else { Signal::KILL };
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe {
            command.pre_exec(move || {
                Ok(rustix::process::set_parent_process_death_signal(Some(last_signal))?)
            })
        };
        let child = command
            .spawn()
            .map_err(|e| format!("can't start {}: {e}", command.get_program().display()))?;
        self.network.note_started(role, child.id());
        self.children.insert(role, child);
        self.ended = self.ended.filter(|_| role != Role::Master);
        Ok(())
    }

    fn command(&self, role: Role) -> Result<Command> {
        let (job, (kind, id)) = (&self.job, role.parts());
        let mut command = match (role, &self.plugin) {
            (Role::Worker(_), Plugin::BuiltIn) => {
                Plugin::Program(job.program("gradhive-worker")?).command()?
            }
            (Role::Worker(_), plugin) => plugin.command()?,
            _ if job.launcher == Launcher::Train => Command::new(job.program("gradhive")?),
            _ => Command::new(job.program(&format!("gradhive-{kind}"))?),
        };
        if role != Role::Master {
            command
                .arg(format!("--{kind}-id={id}"))
                .arg(format!("--master-addr={}", self.proxies[&Role::Master].addr));
            command.args(
                self.proxies.get(&role).map(|proxy| format!("--advertise-addr={}", proxy.addr)),
            );
            return Ok(command);
        }
        let is_train = job.launcher == Launcher::Train;
        command
            .args(is_train.then_some("train"))
            .args(&job.args)
            .arg("--job-dir")
            .arg(self.folder.path());
        // Until there is a job.toml, the number of workers decides the number of lanes.
        let workers = if matches!(self.folder.settings(), Ok(Some(_))) {
            job.workers
        } else {
            self.first_workers
        };
        command
            .arg(format!("--num-workers={}", if is_train { workers } else { self.first_workers }));
        command.arg(format!("--num-ps-pods={}", self.announced_servers));
        if let Some(plugin) = &job.worker_program {
            command.arg("--model-zoo").arg(plugin);
        }
        Ok(command)
    }

    /// Notes the children that have ended, and starts them again if the launcher does that.
    pub(crate) fn tend(&mut self) -> Result<()> {
        let ended: Vec<_> = self
            .children
            .iter_mut()
            .filter_map(|(&role, child)| Some((role, child.try_wait().ok()??)))
            .collect();
        for (role, status) in ended {
            self.children.remove(&role);
            self.network.note_ended(role);
            self.ended = if role == Role::Master { Some(status) } else { self.ended };
        }
        let has_decided =
            self.ended.is_some_and(|status| matches!(status.code(), Some(0..=3 | 101)));
        match self.job.launcher {
            Launcher::Relaunching if !has_decided && self.folder.summary()?.is_none() => {
                self.start_missing()
            }
            Launcher::Relaunching if !has_decided => self.start(Role::Master),
            _ => Ok(()),
        }
    }

    /// Kills and reaps every child.
    pub(crate) fn kill_all(&mut self) {
        self.children.values_mut().for_each(|child| drop(child.kill()));
        for (role, mut child) in std::mem::take(&mut self.children) {
            let _ = child.wait();
            self.network.note_ended(role);
        }
    }
}
