//! A job's command line, and what a master is told to do.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use gradhive_core::settings::{
    Device, JobFile, JobFlags, Launcher, LogFormat, Settings, normalize_args,
};
use gradhive_core::{Error, Generation, Result, Role};
use gradhive_process::{ListenArgs, TimeoutArgs, working_dir};
use gradhive_rpc::Tls;
use gradhive_storage::JobFolder;
use serde::{Deserialize, Serialize};

use crate::Plugin;

/// The hidden flag that makes a master read its [`JobSpec`] from standard input.
pub const JOB_SPEC_FLAG: &str = "order-on-stdin";

/// The command line of `gradhive train` and `gradhive-master`.
#[derive(Clone, Debug, clap::Args)]
pub struct JobArgs {
    /// A job file. Each flag is also a key there, and a flag beats the file
    #[arg(value_name = "JOB.toml")]
    pub file: Option<PathBuf>,
    #[command(flatten)]
    flags: JobFlags,
    /// How the Python package gives its arguments: a JSON object of the job file's keys
    #[arg(long, hide = true)]
    keys_json: Option<String>,
    /// Servers started by hand, in order of --ps-id [default: those that register]
    #[arg(long, value_delimiter = ',', value_name = "HOST:PORT,…", help_heading = "Roles")]
    ps_addrs: Vec<String>,
    #[command(flatten)]
    listen: ListenArgs,
    /// Use mutual TLS, with the files that `gradhive certs` makes
    #[arg(long, value_name = "DIR", help_heading = "Roles")]
    tls_dir: Option<PathBuf>,
    #[command(flatten)]
    timeouts: TimeoutArgs,
}

/// What a program that runs `gradhive train` for its user wants to hear.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Caller {
    /// The job's progress.
    Watches,
    /// That, and each evaluation, at which the job waits for its answer.
    Reviews,
}

/// Everything that a master is told to do.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobSpec {
    /// Checked, with `job_dir` and `launcher` filled in.
    pub settings: Settings,
    /// Score this export or checkpoint instead of training.
    pub evaluate_model: Option<PathBuf>,
    /// Keep that model's outputs for the validation data, which needs no label.
    pub predicts: bool,
    /// The metrics in the settings are that model's own, and not ones that the user named.
    #[serde(default)]
    pub inherits_metrics: bool,
    /// `--ps-addrs`.
    pub ps_addrs: Vec<String>,
    /// Where the master listens.
    pub listen: ListenArgs,
    /// How long it waits.
    #[serde(rename = "patience")]
    pub timeouts: TimeoutArgs,
    /// No `gradhive` follows this master, so it shows its own events.
    pub is_by_hand: bool,
    /// When the command began, which `--timeout` counts from.
    pub began: SystemTime,
    /// What became of the master that this one replaces, in words.
    pub predecessor: Option<String>,
    /// The generation of a master that lives, but is known to be silent.
    pub supersedes: Option<Generation>,
    /// The workers' program, once it has been found or built.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plugin: Option<Plugin>,
    /// Whether the command has found the plugin's files to be the job's. They may be edited from
    /// then on, which matters only if a worker loads them.
    #[serde(default)]
    pub has_checked_code: bool,
    /// Present if a program runs the command.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub caller: Option<Caller>,
    /// Whether the command made up the folder's name, so that nothing in it can be the user's.
    #[serde(default)]
    pub has_default_folder: bool,
}

impl JobSpec {
    /// A job that trains, with the default address and timeouts.
    pub fn new(settings: Settings) -> Self {
        let (evaluate_model, ps_addrs, listen, timeouts, predecessor, supersedes) =
            Default::default();
        Self {
            settings,
            evaluate_model,
            predicts: false,
            inherits_metrics: false,
            ps_addrs,
            listen,
            timeouts,
            is_by_hand: false,
            began: SystemTime::now(),
            predecessor,
            supersedes,
            plugin: None,
            has_checked_code: false,
            caller: None,
            has_default_folder: false,
        }
    }

    /// The workers' program, which may have to be built first.
    pub fn plugin(&self) -> Result<Plugin> {
        let prepare =
            || Plugin::prepare(self.settings.model_zoo.as_deref(), &self.settings.model_def);
        self.plugin.clone().map_or_else(prepare, Ok)
    }

    /// Finds or builds that program, if the job starts its workers here. The time doesn't count
    /// against `--timeout`.
    pub fn prepare_plugin(&mut self) -> Result<()> {
        if self.settings.launcher == Some(Launcher::Local) {
            let start = std::time::Instant::now();
            let is_first = self.plugin.replace(self.plugin()?).is_none();
            self.began += start.elapsed();
            if is_first
                && self.plugin != Some(Plugin::Python)
                && self.settings.device != Device::Cpu
                && let Some(warning) = crate::libtorch::idle_gpu_warning()?
            {
                gradhive_process::say(&warning);
            }
        }
        Ok(())
    }

    /// The settings in arguments of `gradhive train`.
    pub fn settings_in(args: &[OsString]) -> Result<Settings> {
        #[derive(clap::Parser)]
        struct CommandLine {
            #[command(flatten)]
            job: JobArgs,
        }
        let line = normalize_args(["gradhive".into()].into_iter().chain(args.iter().cloned()));
        let CommandLine { job } = clap::Parser::try_parse_from(line).map_err(Error::input)?;
        resolve_settings(job.file.as_deref(), job.flags)
    }

    /// The flags that every launcher gives a server or a worker.
    pub fn role_flags(&self, role: Role) -> Vec<OsString> {
        let ((kind, id), silence) = (role.parts(), self.timeouts.silence_timeout);
        let mut flags = vec![
            format!("--{kind}-id={id}").into(),
            "--job-dir".into(),
            self.folder().path().into(),
            format!("--log-level={:?}", self.settings.log_level).to_lowercase().into(),
            // The master listens already, so not reaching it at first means that it has died.
            format!("--connect-timeout={silence}").into(),
            format!("--silence-timeout={silence}").into(),
        ];
        let Settings { log_format, metrics_port, metrics_host, launcher, .. } = self.settings;
        // Only a pod has every port to itself.
        let port =
            metrics_port.map(|port| if launcher == Some(Launcher::Kubernetes) { port } else { 0 });
        flags.extend((log_format == LogFormat::Json).then(|| "--log-format=json".into()));
        flags.extend(port.map(|port| format!("--metrics-port={port}").into()));
        flags.extend(metrics_host.map(|host| format!("--metrics-host={host}").into()));
        flags
    }

    /// Whether others call `role`.
    pub fn listens(&self, role: Role) -> bool {
        !matches!(role, Role::Worker(_)) || self.settings.is_allreduce()
    }

    /// The job's folder.
    pub fn folder(&self) -> JobFolder {
        JobFolder::new(self.settings.job_dir.as_deref().expect("a job spec has a job folder"))
    }
}

/// Lays `flags` over the job file at `path`, if there is one.
pub fn resolve_settings(path: Option<&Path>, flags: JobFlags) -> Result<Settings> {
    let read = |path: &Path| {
        // Windows editors may save UTF-16.
        let bytes = gradhive_storage::store::read(path);
        let text = bytes.and_then(|bytes| {
            std::io::read_to_string(encoding_rs_io::DecodeReaderBytes::new(&bytes[..]))
        });
        text.map_err(|e| Error::input(format!("can't read the job file {}: {e}", path.display())))
    };
    let text = path.map(read).transpose()?;
    let file = path.zip(text.as_deref()).map(|(path, text)| JobFile { path, text });
    Settings::resolve(file, flags, &working_dir()?)
}

impl JobArgs {
    /// Reads the job file, lays the flags over it, and checks the result.
    pub fn into_job_spec(self, default_launcher: Launcher) -> Result<JobSpec> {
        let here = working_dir()?;
        let keys = self.keys_json.as_deref().map(serde_json::from_str::<serde_json::Value>);
        let names_zoo = self.flags.model_zoo.is_some()
            || matches!(keys, Some(Ok(keys)) if keys.get("model_zoo").is_some());
        let mut settings = resolve_settings(self.file.as_deref(), self.flags)?;
        self.keys_json.iter().try_for_each(|keys| settings.overlay_json(keys, &here))?;
        self.file.iter().try_for_each(|file| crate::check_job_file(file, &settings, names_zoo))?;
        let launcher = *settings.launcher.get_or_insert(default_launcher);
        if launcher == Launcher::Kubernetes && settings.job_dir.is_none() {
            return Err(Error::input(
                "--launcher kubernetes needs a --job-dir that all pods share: a folder in a --volume, or an s3:// or hdfs:// URL",
            ));
        }
        let has_default_folder = settings.job_dir.is_none();
        settings.job_dir.get_or_insert_with(|| here.join(default_job_dir(&settings.job_name)));
        if !self.ps_addrs.is_empty() {
            let (given, count) = (self.ps_addrs.len() as u32, settings.num_ps_pods);
            if settings.is_allreduce() {
                return Err(Error::input(
                    "allreduce has no servers; drop --ps-addrs, or use --distribution-strategy parameter-server",
                ));
            }
            if launcher != Launcher::None {
                return Err(Error::input(
                    "--ps-addrs names servers started by hand; add --launcher none",
                ));
            }
            if count != given && count > Settings::default().num_ps_pods {
                return Err(Error::input(format!(
                    "--ps-addrs has {given} servers, but --num-ps-pods is {count}"
                )));
            }
            settings.num_ps_pods = given;
        }
        gradhive_process::set_log_format(settings.log_format);
        settings.check()?;
        let tls_dir = self.tls_dir.map(|folder| here.join(folder));
        tls_dir.as_deref().map(Tls::read).transpose()?;
        Ok(JobSpec {
            ps_addrs: self.ps_addrs,
            listen: ListenArgs { tls_dir, ..self.listen },
            timeouts: self.timeouts,
            has_default_folder,
            ..JobSpec::new(settings)
        })
    }
}

/// `jobs/NAME-20260131-235959-PID`, in UTC.
pub fn default_job_dir(job_name: &str) -> PathBuf {
    let plain = |c: char| if c.is_alphanumeric() || c == '_' { c } else { '-' };
    let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let name: String = job_name.chars().take(50).map(plain).collect();
    let time = now.replace(['-', ':', 'Z'], "").replace('T', "-");
    format!("jobs/{name}-{time}-{}", std::process::id()).into()
}
