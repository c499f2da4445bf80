//! The boundary between the worker loop and a framework: flat float buffers both ways.

use std::sync::Arc;

use gradhive_core::Result;
use gradhive_core::settings::Settings;

use super::{Floats, Lookup, ModelSpec};
use crate::{Batch, Schema};

/// Changes a batch before its rows are pulled, given a seed and whether it is for training.
pub type Transform = Arc<dyn Fn(&mut Batch, u64, bool) -> crate::Result<()> + Send + Sync>;

/// What a framework needs to build a model.
#[derive(Clone, Copy, Debug)]
pub struct ModelRequest<'a> {
    /// The job's settings.
    pub settings: &'a Settings,
    /// The job's features.
    pub schema: &'a Schema,
}

/// One minibatch.
#[derive(Clone, Copy, Debug)]
pub struct Inputs<'a> {
    /// The records.
    pub batch: &'a Batch,
    /// One for each table.
    pub lookups: &'a [Lookup],
    /// For dropout and other draws.
    pub seed: u64,
    /// Epochs finished before this minibatch.
    pub epoch: u64,
}

/// A mean loss, and what it is a mean over.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LossValue {
    /// The mean.
    pub mean: f64,
    /// Its weight among other minibatches.
    pub denominator: f64,
}

/// The gradient of each row of a [`Lookup`].
#[derive(Clone, Debug, Default)]
pub struct RowGradients {
    /// `[rows, width]`.
    pub values: Floats,
    /// False for a row that the loss didn't use: it is not pushed.
    pub present: Vec<bool>,
}

/// What a training minibatch pushes. It is sent from where the framework left it.
#[derive(Clone, Debug, Default)]
pub struct Update {
    /// The minibatch's loss.
    pub loss: LossValue,
    /// For each tensor, a parameter's gradient if it got one, or a buffer's new value.
    pub dense: Vec<Option<Floats>>,
    /// One for each table.
    pub rows: Vec<RowGradients>,
}

/// Waits for an update that a device may still be computing. Meanwhile the next minibatch's weights
/// may be written and uploaded.
pub type Pending = Box<dyn FnOnce() -> Result<Update>>;

/// A built model in some framework.
pub trait Engine {
    /// What the model declared, before the job's settings are laid over it.
    fn spec(&self) -> &ModelSpec;

    /// The model's transform hook.
    fn transform(&self) -> Option<Transform>;

    /// The flat vector of dense values that the next call computes with.
    fn dense_mut(&mut self) -> &mut [f32];

    /// Room for the rows that the next call computes with, laid out as
    /// [`row_ranges`](super::row_ranges) says.
    fn rows_mut(&mut self, values: usize) -> Result<&mut [f32]>;

    /// Says that those are written, so that they can start for the device.
    fn upload(&mut self) -> Result<()>;

    /// Forward and backward.
    fn train(&mut self, inputs: Inputs) -> Result<Pending>;

    /// Forward alone. Appends `[records, outputs]` values to `predictions`, if given.
    fn evaluate(&mut self, inputs: Inputs, predictions: Option<&mut Vec<f32>>)
    -> Result<LossValue>;
}

/// What a model's code panicked with, without the C++ stack that libtorch appends.
pub fn panic_message(panic: Box<dyn std::any::Any + Send>) -> String {
    let owned = panic.downcast_ref::<String>().map(String::as_str);
    let text = owned.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    let cause = text.split("Exception raised from").next().unwrap_or(text);
    let cause = cause.split("\\nframe #").next().unwrap_or(cause);
    let cause = cause.rsplit("`Err` value: Torch(\"").next().unwrap_or(cause);
    format!("it panicked: {}", cause.trim_end_matches("\\n").trim_end())
}
