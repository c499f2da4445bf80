//! The contract that a model meets.

use crate::{Batch, Context, Loss, Outputs, Result};

/// A model. Its constructor declares everything else through [`Setup`](crate::Setup).
///
/// For a job to give the same bits on any number of workers, `forward` and `loss` must depend only
/// on their arguments, the model's variables and libtorch's random numbers, which are seeded anew
/// for each minibatch.
pub trait Model {
    /// Computes the outputs for `batch`, whose tensors come from `cx`.
    fn forward(&self, batch: &Batch, cx: &mut Context) -> Result<Outputs>;

    /// Scores the outputs. [`Loss::for_label`] is the usual one.
    fn loss(&self, outputs: &Outputs, batch: &Batch) -> Result<Loss>;

    /// Called on every worker once for each finished epoch, counted from 0, before any later
    /// minibatch. A worker that joins late is told of the earlier epochs first. It must not
    /// change a variable, since those live on the servers.
    fn end_of_epoch(&mut self, _epoch: u64) {}
}
