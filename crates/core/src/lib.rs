//! Ids, job settings and the plan. No I/O, clock or runtime.
//!
//! Internal to gradhive: nothing here is a stable API unless `gradhive-model` re-exports it.

mod applied;
mod call;
mod error;
mod ids;
mod initializer;
mod launched;
mod optimizer;
mod params;
pub mod paths;
mod placement;
mod plan;
pub mod random;
mod schedule;
pub mod settings;
pub mod stream;
mod task;

pub use applied::{Applied, StepSet};
pub use error::{
    Error, ErrorKind, Result, count, near_miss, printable, quoted, sanitize, unknown_name,
    unknown_name_with_hint,
};
pub use ids::{Generation, LeaseId, MinibatchId, Role, ServerId, ShardId, WorkerId};
pub use initializer::Initializer;
pub use launched::{BROKEN_TIMEOUT, Exit, Member, Stage};
pub use optimizer::{Method, Optimizer};
pub use params::Params;
pub use placement::{
    DENSE_ALIGNMENT, Holder, PARTITIONS, PlacedShard, Placement, ShardRange, ShardRef,
};
pub use plan::{Cut, Plan};
pub use schedule::{Plateau, Schedule};
pub use task::{EVALUATION_TASK_RECORDS, Lease, Task};
