//! Starts a job: reads its arguments, finds or builds its plugin, and starts and watches its
//! processes. What each process does for itself is in `gradhive-process`.
//!
//! Internal to gradhive: nothing here is a stable API.

mod args;
mod cargo;
mod code;
mod convert;
mod last_build;
mod launcher;
pub mod libtorch;
mod local;
mod plugin;
mod plugin_command;
mod program;
mod resume;
mod trust;

pub use args::{Caller, JOB_SPEC_FLAG, JobArgs, JobSpec, default_job_dir, resolve_settings};
pub use code::{LoadedCode, change_on_disk};
pub use convert::convert;
pub use launcher::{Launcher, LocalBoxFuture};
pub use local::LocalProcesses;
pub use plugin::{PYTHON_VARIABLES, PYTHON_WORKER, Plugin, python};
pub use plugin_command::{Findings, PluginCommand};
pub use program::{describe_exit, sibling_program};
pub use resume::{ResumeState, outdated_tables, records_total};
pub use trust::{Consent, check_job_file, remember_trained, zoo_to_score};
