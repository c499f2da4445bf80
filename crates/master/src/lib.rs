//! The master: indexes the data, leases tasks, evaluates and checkpoints at cuts, recovers from
//! losses, exports, and ends the job.
//!
//! Internal to gradhive: nothing here is a stable API.

mod access;
mod attempts;
mod cluster;
mod code;
mod describe;
mod driver;
mod export;
mod indexing;
mod job;
mod journal;
mod judge;
mod losses;
mod meter;
mod monitor;
mod operations;
mod placement;
mod predictions;
mod reach;
mod role;
mod roster;
pub mod scheduler;
mod service;
mod staffing;
mod timesheet;
mod watch;

pub use role::{Args, run};
