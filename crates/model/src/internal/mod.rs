//! What gradhive's own crates share about models. Not a stable API.

mod auc;
mod engine;
mod floats;
mod gather;
mod grouped;
mod inherit;
mod layout;
mod lookup;
mod machine;
mod metric;
mod metrics;
mod pairs;
mod prefetch;
mod spec;

pub use engine::{
    Engine, Inputs, LossValue, ModelRequest, Pending, RowGradients, Transform, Update,
    panic_message,
};
pub use floats::{Floats, all_finite};
pub use gather::{Gather, RowSums, Term, add_scaled};
pub use inherit::{Heir, Inheritance, inherit_schema, list_mismatches};
pub use layout::{PARTITIONS, dense_share, partition_of, partitions_of, server_of};
pub use lookup::{Deduplicator, Lookup, row_ranges};
pub use machine::Machine;
pub use metric::Metric;
pub use metrics::MetricState;
pub use pairs::Pairs;
pub use prefetch::prefetch;
pub use spec::{ModelSpec, TensorSpec};

pub use crate::batch::Columns;
pub use crate::hash::{ID_HASH, Namespace};
pub use crate::schema::Recipe;
pub use crate::table::Bounds;
