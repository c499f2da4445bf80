//! The boundary between the worker loop and a framework: flat float buffers both ways.

use std::sync::Arc;

use gradhive_core::Result;
use gradhive_core::settings::Settings;

use super::{Lookup, ModelSpec, RowGradients};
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

/// One minibatch with its rows.
#[derive(Clone, Copy, Debug)]
pub struct Inputs<'a> {
    /// The records.
    pub batch: &'a Batch,
    /// One for each table.
    pub lookups: &'a [Lookup],
    /// For each table, the rows of its lookup.
    pub rows: &'a [Vec<f32>],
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

/// What a training minibatch pushes. The worker reuses one.
#[derive(Clone, Debug, Default)]
pub struct Update {
    /// The flat vector's layout: a gradient for each parameter, the new value for each buffer.
    pub dense: Vec<f32>,
    /// The tensors that got no gradient, ascending.
    pub absent: Vec<u32>,
    /// One for each table.
    pub rows: Vec<RowGradients>,
}

/// A built model in some framework.
pub trait Engine {
    /// What the model declared, before the job's settings are laid over it.
    fn spec(&self) -> &ModelSpec;

    /// The model's transform hook.
    fn transform(&self) -> Option<Transform>;

    /// The flat vector of dense values that the next call computes with.
    fn dense_mut(&mut self) -> &mut [f32];

    /// Forward and backward.
    fn train(&mut self, inputs: Inputs, update: &mut Update) -> Result<LossValue>;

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
