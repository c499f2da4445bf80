//! The commands, for a job on Kubernetes.

mod control;
mod link;
mod logs;
mod train;

pub use control::{Stopped, report, scale, stop};
pub use link::Link;
pub use logs::{Logs, logs};
pub use train::train;

pub const POLL: std::time::Duration = std::time::Duration::from_millis(500);
