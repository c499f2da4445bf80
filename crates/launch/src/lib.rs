//! Starts and watches processes, and holds what each of them does as it starts and ends.
//!
//! Internal to gradhive: nothing here is a stable API.

mod args;
mod cargo;
mod chore;
mod convert;
mod entry;
mod launcher;
pub mod libtorch;
mod local;
mod marked;
mod plugin;
pub mod pod;
mod process;
mod standing;
mod tuning;

pub use args::{
    JobArgs, ListenArgs, ORDER_FLAG, Order, PatienceArgs, TOKEN_VARIABLE, parse_args,
    resolve_settings, token_from_env, token_with_tls, working_dir,
};
pub use chore::{Chore, Findings};
pub use convert::convert;
pub use entry::RoleArgs;
pub use launcher::{BROKEN_PATIENCE, Exit, Launcher, Member, Pending, Stage};
pub use local::{LocalProcesses, describe_exit, sibling_program};
pub use marked::{Marked, find_marked, kill_orphans, mark};
pub use plugin::{PYTHON_VARIABLES, PYTHON_WORKER, Plugin};
pub use process::{
    EVENT_TARGET, Signals, exit_with, incarnation, keep_shipping, runtime, start_logging,
    timeout_awake,
};
pub use standing::{Standing, records_total};
pub use tuning::{advise_huge_pages, tune_process};
