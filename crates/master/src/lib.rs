//! The master: indexes the data, leases tasks, evaluates at cuts, exports, and ends the job.
//!
//! Internal to gradhive: nothing here is a stable API.

mod cluster;
mod describe;
mod driver;
mod export;
mod job;
mod judge;
mod meter;
mod role;
mod scheduler;
mod service;
mod supervise;

pub use role::{Args, run};
