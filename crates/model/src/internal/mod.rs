//! What gradhive's own crates share about models. Not a stable API.

mod auc;
mod engine;
mod gather;
mod inherit;
mod layout;
mod lookup;
mod metrics;
mod pairs;
mod spec;

pub use engine::{Engine, Inputs, LossValue, ModelRequest, Transform, Update, panic_message};
pub use gather::{Gather, RowGradients};
pub use inherit::{Heir, Inheritance, inherit_schema, list_mismatches};
pub use layout::{PARTITIONS, dense_share, partition_of, partitions_of, server_of};
pub use lookup::{Deduplicator, Lookup};
pub use metrics::{Metric, MetricState};
pub use pairs::Pairs;
pub use spec::{ModelSpec, TensorSpec};

pub use crate::batch::Columns;
pub use crate::hash::{ID_HASH, Namespace};
