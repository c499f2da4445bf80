//! What a new model takes from a saved one: its weights, and how its features are read.

mod reshaping;
mod schema;
mod weights;

pub use reshaping::{Axis, AxisPlaces, Places, Reshaping, Unshared};
pub use schema::inherit_schema;
pub use weights::{Heir, Inheritance, list_mismatches};
