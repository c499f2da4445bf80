//! Standard units: a model's output for a regression label, as deviations from the label's mean.

use std::cell::Cell;

use crate::transfer::sent;
use crate::{Batch, Label, Outputs, Result};

// The model's own code calls `Loss::for_label`, so the engine has no argument to reach it by.
thread_local! {
    static ARE_STANDARD: Cell<bool> = const { Cell::new(false) };
    static HAS_LABEL_LOSS: Cell<bool> = const { Cell::new(false) };
}

/// Begins a minibatch's loss and metrics. It gives `outputs` with the prediction in the data's units.
pub(crate) fn convert(outputs: Outputs, batch: &Batch, are_standard: bool) -> Result<Outputs> {
    ARE_STANDARD.set(are_standard);
    HAS_LABEL_LOSS.set(false);
    if !are_standard {
        return Ok(outputs);
    }
    let labels = batch.schema().labels.iter();
    let scales = labels.flat_map(|label| vec![label.scale.unwrap_or((0.0, 1.0)); label.outputs()]);
    let (means, deviations): (Vec<f32>, Vec<f32>) = scales.unzip();
    let standard = outputs.checked_prediction(batch)?;
    let device = standard.device();
    outputs.with_prediction(standard * sent(&deviations, device) + sent(&means, device))
}

/// For the usual loss: what it divides an error in `label` by, if anything.
pub(crate) fn unit_of_error(label: &Label) -> Option<f64> {
    HAS_LABEL_LOSS.set(true);
    label.scale.filter(|_| ARE_STANDARD.get()).map(|(_, deviation)| deviation.into())
}

/// Whether the usual loss has been used since [`convert`].
pub(crate) fn has_label_loss() -> bool {
    HAS_LABEL_LOSS.get()
}
