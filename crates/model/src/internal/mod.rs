//! What gradhive's own crates share about models. Not a stable API.

mod auc;
mod baseline;
mod declaration;
mod engine;
mod floats;
mod gather;
mod grouped;
mod guard;
mod inherit;
mod inherit_schema;
mod layout;
mod lookup;
mod machine;
mod metric;
mod metrics;
mod pairs;
mod prefetch;
mod reshaping;
mod shard_config;
mod skew;
mod spec;
mod take;
mod tape;
mod variety;

pub use baseline::Baseline;
pub use declaration::{Declaration, Variable};
pub use engine::{
    Engine, Inputs, LossValue, ModelRequest, Pending, RowGradients, Scored, Transform, Update,
    Wanted,
};
pub use floats::{Floats, Unaligned, all_finite, all_finite_unaligned, unaligned};
pub use gather::{Gather, RowSums, Term};
pub use gradhive_core::PARTITIONS;
pub use guard::guarded;
pub use inherit::{Heir, Inheritance, list_mismatches};
pub use inherit_schema::inherit_schema;
pub use layout::{are_in_order, partition_of, partition_of_mixed};
pub use lookup::{Deduplicator, Lookup, row_ranges};
pub use machine::Machine;
pub use metric::Metric;
pub use metrics::MetricState;
pub use pairs::{Pairs, blockwise};
pub use prefetch::{prefetch, prefetch_to_write};
pub use reshaping::{AxisPlaces, Places, Reshaping, Unshared};
pub use shard_config::ShardConfig;
pub use skew::{Finding, IdCounts, Share, Skew};
pub use spec::{ModelSpec, TensorSpec};
pub use take::Take;
pub use tape::{PulledRows, Tape, TapeGradient};
pub use variety::{FixedMetric, Variety};

pub use crate::batch::Columns;
pub use crate::dates::{DateText, read as read_date};
pub use crate::hash::{IdHash, Namespace};
pub use crate::scaler::Scaler;
pub use crate::schema::{Holds, IndexRun, Recipe};
pub use crate::spelling::{InexactFloat, is_plain, spell_category, spell_float};
pub use crate::table::Bounds;
