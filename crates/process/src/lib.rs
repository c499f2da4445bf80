//! What every gradhive process does as it starts, runs and ends: it reads its flags, finds its job,
//! logs, serves `/metrics` and obeys signals.
//!
//! Internal to gradhive: nothing here is a stable API.

mod allocator;
mod args;
mod entry;
mod help;
mod http;
mod lifecycle;
mod log_queue;
mod logging;
mod marked;
pub mod pod;
mod probe;
mod signals;
mod tuning;

pub use allocator::ThreadBuffers;
pub use args::{
    ListenArgs, TOKEN_VARIABLE, TimeoutArgs, parse_silence, token_from_env, token_with_tls,
    working_dir,
};
pub use entry::RoleArgs;
pub use help::{parse_args, parse_args_as};
pub use http::HttpPort;
pub use lifecycle::{exit_with, incarnation, look_after_logs, runtime, timeout_awake};
pub use log_queue::flush_log;
pub use logging::{
    EVENT_TARGET, JsonLine, logs_json, say, say_without_waiting, set_log_format, start_logging,
};
pub use marked::{Marked, find_marked, is_live_leader, kill_orphans, mark};
pub use probe::{MetricsSnapshot, Probe, bytes_until_killed};
pub use signals::Signals;
pub use tuning::{
    advise_huge_pages, release_free_memory, skip_library_destructors, spawn_yielding,
    tune_allocator, tune_process,
};
