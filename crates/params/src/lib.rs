//! Dense slices, embedding tables and optimizer kernels. No I/O.
//!
//! Internal to gradhive: nothing here is a stable API.

mod bounds;
mod candidates;
mod dense;
mod frozen;
mod index;
mod kernel;
mod located;
mod locks;
mod rows;
mod slab;
mod sorted;
mod spread;
mod sums;
mod table;
mod tracking;

pub use bounds::USAGE_VALUES;
pub use dense::{Contribution, DensePiece, DenseShard};
pub use kernel::Rule;
pub use sorted::SortedRows;
pub use sums::RowContribution;
pub use table::{Missing, Scope, TableShard};
pub use tracking::{ChangeSet, PartitionChanges, Tracker};
