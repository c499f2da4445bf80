//! What a gradhive model sees of its data: [`Schema`], [`Batch`] and [`value_id`].
//!
//! Rust plugins get all of this through `gradhive-torch`. The items documented here are stable;
//! the hidden ones are internal to gradhive.

mod batch;
mod dates;
mod hash;
mod retrieval;
mod scaler;
mod schema;
mod spelling;
mod table;

#[doc(hidden)]
pub mod engine;
#[doc(hidden)]
pub mod floats;
#[doc(hidden)]
pub mod gather;
#[doc(hidden)]
pub mod item_counts;
#[doc(hidden)]
pub mod lookup;
#[doc(hidden)]
pub mod metrics;
#[doc(hidden)]
pub mod partition;
#[doc(hidden)]
pub mod prefetch;
#[doc(hidden)]
pub mod ranking;
#[doc(hidden)]
pub mod raw;
#[doc(hidden)]
pub mod softmax;
#[doc(hidden)]
pub mod spec;
#[doc(hidden)]
pub mod values;
#[doc(hidden)]
pub mod warm_start;

pub use batch::{Batch, Ids};
pub use gradhive_core::{Initializer, Optimizer, Schedule};
pub use hash::{cross_id, value_id};
pub use retrieval::Retrieval;
pub use schema::{DenseFeature, Label, LabelKind, Schema, SparseFeature};
pub use table::Table;

/// Any error. `?` converts `tch`'s errors, gradhive's and plain strings.
pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// The result of a model's code.
pub type Result<T, E = Error> = std::result::Result<T, E>;
