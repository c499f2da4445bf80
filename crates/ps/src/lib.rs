//! The parameter server, and the replica that stands in for it in an all-reduce job's workers.
//!
//! Internal to gradhive: nothing here is a stable API.

mod allreduce;
mod background;
mod changes;
mod copy;
mod copy_messages;
mod exchange;
mod exporting;
mod fetching;
mod filling;
mod gate;
mod headroom;
mod lanes;
mod loaded;
mod metrics;
mod presence;
mod publishing;
mod pulls;
mod received;
mod refusal;
mod replica;
mod reply;
mod request;
mod role;
mod saving;
mod server;
mod service;
mod shard;
mod threads;
mod tickets;
mod waiters;

pub use allreduce::{Round, Slice};
pub use background::{BackgroundTask, Storage};
pub use copy::{CopyReceiver, send_copy};
pub use exchange::Accepted;
pub use filling::Sources;
pub use loaded::Loaded;
pub use publishing::PublishRequest;
pub use received::Received;
pub use refusal::Refusal;
pub use replica::{Reach, Replica};
pub use reply::ReplyChunks;
pub use request::{Confirmation, Exchange, Pull, Push};
pub use role::{Args, run};
pub use server::{SaveOrder, Server};
pub use shard::{Readiness, Shard};
