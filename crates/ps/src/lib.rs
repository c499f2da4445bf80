//! The parameter server.
//!
//! Internal to gradhive: nothing here is a stable API.

mod lanes;
mod ledger;
mod request;
mod role;
mod service;
mod shard;

pub use request::{Confirmation, Exchange, Pull, Push, Refusal};
pub use role::{Args, run};
pub use shard::{Readiness, Shard, Totals};
