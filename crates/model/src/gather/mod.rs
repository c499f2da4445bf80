//! The loops that turn a table's rows into a model's inputs, and its gradients back into rows'.

mod machine;
mod pairs;
mod rows;
mod take;
mod tape;

pub use machine::Machine;
pub use pairs::{Pairs, blockwise};
pub use rows::{Gather, RowSums, Term};
pub use take::Take;
pub use tape::{PulledRows, Tape, TapeGradient};
