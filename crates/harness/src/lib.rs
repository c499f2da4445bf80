//! Runs a gradhive job as real processes inside a test, and does to them what machines and
//! networks do.
//!
//! ```no_run
//! use gradhive_harness::{Cluster, Role};
//!
//! # fn main() -> gradhive_harness::Result<()> {
//! let job = Cluster::builder()
//!     .worker_program("target/release/my-zoo")
//!     .args(["--model-def", "pooled", "--training-data", "clicks.csv", "--num-epochs", "20"])
//!     .workers(2)
//!     .servers(2);
//! let calm = job.start()?.wait()?;
//!
//! let rough = job.start()?;
//! rough.wait_for_version(100)?;
//! rough.restart(Role::Server(1))?;
//! assert!(rough.wait()?.export == calm.export);
//! # Ok(())
//! # }
//! ```
//!
//! A [`Cluster`] kills its processes and removes its folder when it is dropped. If the test has
//! panicked, or a wait has failed, it prints the end of every log first. Its methods block, so call
//! them from plain tests, not asynchronous ones.

mod builder;
mod cluster;
mod crew;
mod network;
mod report;
mod sockets;

pub use builder::{Builder, Launcher};
pub use cluster::Cluster;
pub use gradhive_core::Role;
pub use report::{Outcome, Status};

/// Why the harness couldn't do what it was asked, in words.
pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// A result with that error.
pub type Result<T, E = Error> = std::result::Result<T, E>;
