//! Describes a job before it starts.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::Duration;

use gradhive_launch::{JobSpec, Plugin};

use crate::Result;

/// Who starts the processes, and starts them again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Launcher {
    /// The harness starts each one, behind a proxy that can harm its connections. One that dies
    /// stays dead until [`Cluster::restart`](crate::Cluster::restart).
    #[default]
    Manual,
    /// As `Manual`, but the harness starts again whatever dies, as a cluster's scheduler would.
    Relaunching,
    /// `gradhive train` does, as it does for users. Connections can't be harmed.
    Train,
}

/// A job that can be started any number of times. See
/// [`Cluster::builder`](crate::Cluster::builder).
#[derive(Clone, Debug)]
pub struct Builder {
    pub(crate) args: Vec<OsString>,
    pub(crate) workers: u32,
    pub(crate) servers: u32,
    pub(crate) launcher: Launcher,
    pub(crate) worker_program: Option<PathBuf>,
    pub(crate) job_dir: Option<PathBuf>,
    pub(crate) silence_timeout: Duration,
    pub(crate) patience: Duration,
    programs: Option<PathBuf>,
}

impl Builder {
    pub(crate) fn new() -> Self {
        Self {
            args: Vec::new(),
            workers: 1,
            servers: 1,
            launcher: Launcher::default(),
            worker_program: None,
            job_dir: None,
            silence_timeout: Duration::from_secs(5),
            patience: Duration::from_secs(600),
            programs: None,
        }
    }

    /// Adds arguments of `gradhive train`: a job file, and flags that no other method here sets.
    #[must_use]
    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.args.extend(args.into_iter().map(|arg| arg.as_ref().to_owned()));
        self
    }

    /// Sets `--num-workers`. The default is 1.
    #[must_use]
    pub fn workers(self, workers: u32) -> Self {
        Self { workers, ..self }
    }

    /// Sets `--num-ps-pods`. The default is 1, and `--distribution-strategy allreduce` needs 0.
    #[must_use]
    pub fn servers(self, servers: u32) -> Self {
        Self { servers, ..self }
    }

    /// Chooses who starts the processes.
    #[must_use]
    pub fn launcher(self, launcher: Launcher) -> Self {
        Self { launcher, ..self }
    }

    /// Sets `--model-zoo`: in a plugin's own test, `env!("CARGO_BIN_EXE_my-zoo")`. Without it, that of
    /// the arguments or the job file is used, and built if it is a crate.
    #[must_use]
    pub fn worker_program(self, program: impl AsRef<Path>) -> Self {
        Self { worker_program: Some(program.as_ref().to_owned()), ..self }
    }

    /// Sets `--job-dir`, which is then kept. The default is a temporary folder.
    #[must_use]
    pub fn job_dir(self, folder: impl AsRef<Path>) -> Self {
        Self { job_dir: Some(folder.as_ref().to_owned()), ..self }
    }

    /// Sets `--silence-timeout`. The default is 5 s, so that a frozen process is soon given up on.
    #[must_use]
    pub fn silence_timeout(self, silence_timeout: Duration) -> Self {
        Self { silence_timeout, ..self }
    }

    /// How long any one wait may take before it fails. The default is 10 minutes.
    #[must_use]
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// The folder of `gradhive-master` and the rest. By default they are looked for among Cargo's
    /// built programs, and then on `PATH`.
    #[must_use]
    pub fn programs(self, folder: impl AsRef<Path>) -> Self {
        Self { programs: Some(folder.as_ref().to_owned()), ..self }
    }

    /// The program of the workers that the harness starts.
    pub(crate) fn plugin(&self) -> Result<Plugin> {
        // The master says what is wrong with the arguments.
        let settings = JobSpec::settings_in(&self.args).unwrap_or_default();
        match self.worker_program.as_ref().or(settings.model_zoo.as_ref()) {
            _ if self.launcher == Launcher::Train => Ok(Plugin::BuiltIn),
            Some(program) if gradhive_storage::store::is_file(program)? => {
                Ok(Plugin::Program(program.clone()))
            }
            zoo => Ok(Plugin::prepare(zoo.map(PathBuf::as_path), &settings.model_def)?),
        }
    }

    pub(crate) fn program(&self, name: &str) -> Result<PathBuf> {
        // A test is in `deps/`, below the programs.
        let own = std::env::current_exe()?;
        let built = own.ancestors().skip(1).take(2).map(Path::to_owned);
        let on_path: Vec<_> =
            std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect();
        let folders: Vec<_> = self
            .programs
            .clone()
            .map_or_else(|| built.chain(on_path).collect(), |given| vec![given]);
        for path in folders.into_iter().map(|folder| folder.join(name)) {
            match gradhive_storage::store::is_file(&path) {
                Ok(true) => return Ok(path),
                Err(error) if error.kind == gradhive_core::ErrorKind::Failed => {
                    return Err(error.into());
                }
                // As a shell does, it passes over a folder on PATH that is closed to this user.
                Ok(false) | Err(_) => {}
            }
        }
        Err(format!("can't find {name}; run `make install`, and put its bin/ on PATH or give it to Builder::programs").into())
    }
}
