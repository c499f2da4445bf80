//! Between protobuf's messages and the types that the roles work with.

mod job;
mod metrics;
mod model;
mod records;
mod status;
#[cfg(test)]
mod tests;
mod traits;

pub use job::{from_json, steps_from_wire, steps_to_wire, to_json};
pub use traits::{Wire, required};
