//! Starts and watches processes, and holds what each of them does as it starts and ends.
//!
//! Internal to gradhive: nothing here is a stable API.

mod allocator;
mod args;
mod cargo;
mod chore;
mod code;
mod convert;
mod entry;
mod help;
mod http;
mod launcher;
pub mod libtorch;
mod local;
mod logging;
mod marked;
mod plugin;
pub mod pod;
mod probe;
mod process;
mod standing;
mod trust;
mod tuning;

pub use allocator::ThreadBuffers;
pub use args::{
    JobArgs, ListenArgs, ORDER_FLAG, Order, PatienceArgs, TOKEN_VARIABLE, default_job_dir,
    parse_silence, resolve_settings, token_from_env, token_with_tls, working_dir,
};
pub use chore::{Chore, Findings};
pub use code::{LoadedCode, change_on_disk};
pub use convert::convert;
pub use entry::RoleArgs;
pub use help::{parse_args, parse_args_as};
pub use http::HttpPort;
pub use launcher::{Launcher, Pending};
pub use local::{LocalProcesses, describe_exit, sibling_program};
pub use logging::{EVENT_TARGET, JsonLine, logs_json, say, set_log_format, start_logging};
pub use marked::{Marked, find_marked, kill_orphans, mark};
pub use plugin::{PYTHON_VARIABLES, PYTHON_WORKER, Plugin, python};
pub use probe::{Probe, Sheet};
pub use process::{Signals, exit_with, incarnation, keep_shipping, runtime, timeout_awake};
pub use standing::{Standing, outdated_tables, records_total};
pub use trust::{Consent, check_job_file, remember_trained, zoo_to_score};
pub use tuning::{advise_huge_pages, tune_process};
