//! Starts and watches processes, and holds what each of them does as it starts and ends.
//!
//! Internal to gradhive: nothing here is a stable API.

mod args;
mod local;
mod process;

pub use args::{
    JobArgs, ListenArgs, ORDER_FLAG, Order, PatienceArgs, RoleArgs, TOKEN_VARIABLE, parse_args,
    token_from_env, working_dir,
};
pub use local::{Exit, LocalProcesses, describe_exit, sibling_program};
pub use process::{Signals, exit_with, runtime, start_logging, tune_process};
