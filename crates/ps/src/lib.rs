//! The parameter server.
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
mod request;
mod role;
mod saving;
mod service;
mod shard;

pub use reading::Reading;
pub use request::{Confirmation, Exchange, Pull, Push, Refusal};
pub use role::{Args, run};
pub use shard::{Readiness, Shard};
