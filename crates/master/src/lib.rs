//! The master's program. Its [`Coordinator`](gradhive_control::Coordinator) makes every decision, and
//! this crate does the I/O that it asks for: calls to servers, the job's folder, the data, and processes.
//!
//! Internal to gradhive: nothing here is a stable API.

mod actions;
mod calls;
mod conclusion;
mod describe;
mod events;
mod export;
mod indexing;
mod launching;
mod listeners;
mod master;
mod monitor;
mod predictions;
mod pretrained;
mod replay;
mod role;
mod service;
mod status;
mod step_times;
mod store;
mod store_thread;
mod streaming;

pub use calls::{holding, observation, snapshot_size};
pub use role::{Args, run};
pub use store::{Curves, JobStore};
