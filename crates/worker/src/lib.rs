//! The worker loop, over flat buffers. A framework crate supplies the model.
//!
//! Internal to gradhive: nothing here is a stable API.
//!
//! A worker has three threads. The caller's computes and talks to the servers, one reads data
//! ahead of it, and one keeps in touch with the master. With `--prefetch`, a fourth talks to the servers.

mod access;
mod agenda;
mod check;
mod chores;
mod compare;
mod control;
mod culprit;
mod exchange;
mod feed;
mod gradient;
mod host;
mod metrics;
mod pack;
mod probe;
mod reuse;
mod role;
mod scorer;
mod session;
mod stopwatch;
mod trainer;
mod units;

pub use agenda::{Agenda, Work};
pub use gradhive_launch::LoadedCode;
pub use role::{Framework, main, main_with};
