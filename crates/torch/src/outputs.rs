//! What a model computes for a minibatch.

use gradhive_core::unknown_name;
use gradhive_model::engine::NamedOutput;
use tch::{Kind, Tensor};

use crate::host::HostTensor;
use crate::{Batch, Result};

const PREDICTION: &str = "prediction";

/// A model's named outputs.
#[derive(Debug, Default)]
pub struct Outputs(Vec<(String, Tensor)>);

impl Outputs {
    /// No outputs yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// The output called `prediction`, which metrics read. It holds
    /// [`Schema::outputs`](crate::Schema::outputs) values for each record, each label's in turn:
    /// logits for classes, and a value for regression. If the model's loss uses
    /// [`Loss::for_label`](crate::Loss::for_label) and its output is a plain linear one, that value
    /// counts deviations from the label's mean.
    /// Losses and metrics get it in the label's own units either way.
    pub fn prediction(tensor: Tensor) -> Self {
        Self::new().with(PREDICTION, tensor)
    }

    /// Adds an output, or replaces one. If its first dimension is the records, `gradhive predict` and
    /// `gradhive serve` give it to whoever asks for it by name.
    #[must_use]
    pub fn with(mut self, name: &str, tensor: Tensor) -> Self {
        self.0.retain(|(known, _)| known != name);
        self.0.push((name.to_owned(), tensor));
        self
    }

    /// The output called `name`.
    pub fn get(&self, name: &str) -> Result<&Tensor> {
        match self.0.iter().find(|(known, _)| known == name) {
            Some((_, tensor)) => Ok(tensor),
            None => Err(unknown_name("output", name, self.0.iter().map(|(name, _)| name)).into()),
        }
    }

    pub(crate) fn has_prediction(&self) -> bool {
        self.0.iter().any(|(name, _)| name == PREDICTION)
    }

    /// The outputs beside the prediction that have values for each record.
    pub(crate) fn others(&self, batch: &Batch) -> Vec<NamedOutput> {
        let named = |(name, tensor): &(String, Tensor)| {
            let shape = Vec::from_iter(tensor.size().into_iter().map(|size| size as usize));
            (name != PREDICTION && shape.first() == Some(&batch.records())).then(|| NamedOutput {
                name: name.clone(),
                shape: shape[1..].to_vec(),
                values: HostTensor::of(tensor).values().to_vec(),
            })
        };
        self.0.iter().filter_map(named).collect()
    }

    /// Replaces the prediction's values, and keeps its shape.
    pub(crate) fn with_prediction(self, values: Tensor) -> Result<Self> {
        let values = values.f_reshape_as(self.get(PREDICTION)?)?;
        Ok(self.with(PREDICTION, values))
    }

    /// The prediction as `[records, outputs]`.
    pub(crate) fn checked_prediction(&self, batch: &Batch) -> Result<Tensor> {
        let prediction = self.get(PREDICTION)?;
        let expected = [batch.records(), batch.schema().outputs()].map(|size| size as i64);
        match prediction.size() {
            size if size == expected || (size == expected[..1] && expected[1] == 1) => {
                // Under autocast it may be bfloat16.
                Ok(prediction.reshape(expected).to_kind(Kind::Float))
            }
            size => {
                Err(format!("the prediction has shape {size:?}, but the label needs {expected:?}")
                    .into())
            }
        }
    }
}
