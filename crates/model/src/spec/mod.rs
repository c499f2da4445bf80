//! A model as data: what its constructor declares, and what the master and the servers know of it.

mod declaration;
mod model;
mod shard_config;

pub use declaration::{Declaration, Variable};
pub use model::{ModelSpec, TensorSpec, stream_table_rows};
pub use shard_config::{FillRound, ShardConfig};

pub use crate::table::Bounds;
