//! The parameter server, and the replica that stands in for it in an all-reduce job's workers.
//!
//! Internal to gradhive: nothing here is a stable API.

mod chore;
mod exchange;
mod gate;
mod lanes;
mod loaded;
mod metrics;
mod presence;
mod reading;
mod received;
mod replica;
mod request;
mod role;
mod saving;
mod service;
mod shard;
mod threads;

pub use reading::Reading;
pub use received::Received;
pub use replica::{Reach, Replica};
pub use request::{Confirmation, Exchange, Pull, Push, Refusal};
pub use role::{Args, run};
pub use shard::{Readiness, Shard};
