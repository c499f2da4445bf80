//! The boundary between the worker loop and a framework: flat float buffers both ways.

mod guard;
mod staging;

use std::ops::Range;
use std::sync::Arc;

use gradhive_core::Result;
use gradhive_core::random::{Purpose, Rng};
use gradhive_core::settings::Settings;
pub use guard::guarded;
use serde::{Deserialize, Serialize};
pub use staging::{InputLayout, StagedInputs, TableLayout, Written};

use crate::floats::Floats;
use crate::lookup::Lookup;
use crate::metrics::{LossValue, Metric};
use crate::spec::ModelSpec;
use crate::{Batch, Schema};

/// Changes a batch before its rows are pulled, given a seed and, in training, the epoch.
pub type Transform = Arc<dyn Fn(&mut Batch, u64, Option<u64>) -> crate::Result<()> + Send + Sync>;

/// What a framework needs to build a model.
#[derive(Clone, Copy, Debug)]
pub struct ModelRequest<'a> {
    /// The job's settings.
    pub settings: &'a Settings,
    /// The job's features.
    pub schema: &'a Schema,
}

impl ModelRequest<'_> {
    /// For the first weights. It fits a signed number.
    pub fn weights_seed(&self) -> u64 {
        Rng::new(self.settings.seed, Purpose::Weights, &[]).bits() >> 1
    }
}

/// One minibatch.
#[derive(Clone, Copy, Debug)]
pub struct Inputs<'a> {
    /// The records.
    pub batch: &'a Batch,
    /// One for each table.
    pub lookups: &'a [Lookup],
    /// Made ahead of time for an engine on a GPU, which otherwise makes them itself.
    pub staged: Option<&'a StagedInputs>,
    /// For dropout and other draws.
    pub seed: u64,
    /// Epochs finished before this minibatch.
    pub epoch: u64,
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
    /// For each tensor, a parameter's gradient if it got one, or a buffer's value if it has changed.
    pub dense: Vec<Option<Floats>>,
    /// One for each table.
    pub rows: Vec<RowGradients>,
}

/// What is asked of an evaluation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wanted {
    /// [`Scored::predictions`].
    pub predictions: bool,
    /// [`Scored::outputs`].
    pub outputs: bool,
    /// The rest, which needs labels.
    pub scores: bool,
}

impl Wanted {
    /// For data with no labels.
    pub const PREDICTIONS: Self = Self { predictions: true, outputs: false, scores: false };
    /// For a retrieval model's vectors.
    pub const OUTPUTS: Self = Self { predictions: false, outputs: true, scores: false };

    /// What `metrics` are made from.
    pub fn for_metrics(metrics: &[Metric]) -> Self {
        let predictions = metrics.iter().any(Metric::reads_prediction);
        Self { predictions, outputs: metrics.iter().any(Metric::ranks_catalogue), scores: true }
    }
}

/// An output of a model beside its prediction, such as a tower's vectors.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NamedOutput {
    /// What the model calls it.
    pub name: String,
    /// Of one record.
    pub shape: Vec<usize>,
    /// Record by record.
    #[serde(with = "crate::raw")]
    pub values: Vec<f32>,
}

impl NamedOutput {
    /// Numbers in one record.
    pub fn width(&self) -> usize {
        self.shape.iter().product()
    }

    /// The same output, for some of its `records`.
    pub fn part(&self, records: Range<usize>) -> Self {
        let values = self.values[records.start * self.width()..records.end * self.width()].to_vec();
        Self { name: self.name.clone(), shape: self.shape.clone(), values }
    }
}

/// What an evaluation found in one minibatch. What wasn't wanted is empty.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Scored {
    /// The minibatch's loss.
    pub loss: LossValue,
    /// `[records, outputs]`.
    #[serde(with = "crate::raw")]
    pub predictions: Vec<f32>,
    /// Each other output whose first dimension is the number of records.
    pub outputs: Vec<NamedOutput>,
    /// For each of the spec's metrics that is the model's own.
    pub sums: Vec<Vec<f64>>,
    /// Whether the model has an output that is its prediction, wanted or not.
    pub has_prediction: bool,
    /// Whether its loss used the labels' usual one.
    pub has_label_loss: bool,
}

/// Waits for an update that a device may still be computing. Meanwhile the next minibatch's weights
/// may be written and uploaded.
pub type PendingUpdate = Box<dyn FnOnce() -> Result<Update>>;

/// A built model in some framework.
pub trait Engine {
    /// What the model declared, before the job's settings are laid over it.
    fn spec(&self) -> &ModelSpec;

    /// The model's transform hook.
    fn transform(&self) -> Option<Transform>;

    /// From now on, takes the model's output for each label with a scale as deviations from its
    /// mean. Losses, metrics and predictions all get that in the label's own units.
    fn use_standard_units(&mut self) {}

    /// Makes [`Self::train`] run the model as evaluation does, with no dropout, or as usual again.
    fn set_evaluation_mode(&mut self, _is_on: bool) {}

    /// The flat vector of dense values that the next call computes with.
    fn dense_mut(&mut self) -> &mut [f32];

    /// A part of it. Only the parts that have been asked for are copied to a GPU again.
    fn dense_part_mut(&mut self, part: Range<usize>) -> &mut [f32] {
        &mut self.dense_mut()[part]
    }

    /// Room for the rows that the next call computes with, laid out as
    /// [`row_ranges`](crate::lookup::row_ranges) says.
    fn rows_mut(&mut self, values: usize) -> Result<&mut [f32]>;

    /// Says that those are written for `next`, so that they can start for the device while it is busy.
    /// The [`PendingUpdate`] in hand must be awaited afterwards, which finishes those copies.
    fn upload_ahead(&mut self, _next: Inputs) -> Result<()> {
        Ok(())
    }

    /// Returns when the device has read all that was written. Call it before writing while a minibatch
    /// that wasn't sent ahead is being computed.
    fn wait_for_device(&mut self) -> Result<()> {
        Ok(())
    }

    /// Whether it computes on a GPU, and so has a use for [`Inputs::staged`].
    fn is_on_gpu(&self) -> bool {
        false
    }

    /// After an error: whether its device still computes at all.
    fn has_sound_device(&self) -> bool {
        true
    }

    /// Forward and backward.
    fn train(&mut self, inputs: Inputs) -> Result<PendingUpdate>;

    /// Forward alone.
    fn evaluate(&mut self, inputs: Inputs, wanted: Wanted) -> Result<Scored>;

    /// The model's own metrics, from the totals of [`Scored::sums`].
    fn conclude(&mut self, _sums: &[Vec<f64>]) -> Result<Vec<f64>> {
        Ok(Vec::new())
    }
}
