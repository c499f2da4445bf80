//! Standard units: a model's output for a regression label, as deviations from the label's mean.

use std::cell::Cell;

use tch::{Kind, Tensor};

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
    let (standard, labels) = (outputs.checked_prediction(batch)?, batch.schema().labels.iter());
    // Filled on the device, since a copy to a GPU costs more than a few kernels.
    let filled = |label: &Label| -> (Tensor, Tensor) {
        let ((mean, deviation), kind) =
            (label.scale.unwrap_or((0.0, 1.0)), (Kind::Float, standard.device()));
        [mean, deviation]
            .map(|value| Tensor::full([label.outputs() as i64], f64::from(value), kind))
            .into()
    };
    let (means, deviations): (Vec<Tensor>, Vec<Tensor>) = labels.map(filled).unzip();
    outputs.with_prediction(&standard * Tensor::cat(&deviations, 0) + Tensor::cat(&means, 0))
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
