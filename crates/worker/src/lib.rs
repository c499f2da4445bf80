//! The worker loop, over flat buffers. A framework crate supplies the model.
//!
//! Internal to gradhive: nothing here is a stable API.
//!
//! A worker has three threads. The caller's computes and talks to the servers, one reads data
//! ahead of it, and one keeps in touch with the master. With `--prefetch`, a fourth talks to the servers.
//!
//! The same program also works with no job: see `plugin_commands` and `scorer`.

mod access;
mod check;
mod compare;
mod control;
mod culprit;
mod early;
mod evaluator;
mod feed;
mod framework;
mod gradient;
mod host;
mod link;
mod metrics;
mod pack;
mod plugin_commands;
mod probe;
mod processor;
mod request;
mod reuse;
mod role;
mod router;
mod scorer;
mod session;
mod stopwatch;
mod stream;
mod trainer;
mod units;

pub use early::EarlyPull;
pub use framework::Framework;
pub use gradhive_launch::LoadedCode;
pub use gradient::no_update;
pub use pack::{Basis, Packer, Push};
pub use processor::Processor;
pub use request::{Destination, ServerRequest};
pub use role::{main, main_with};
pub use router::{Pull, Router, pull_replies};
