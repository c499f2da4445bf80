//! A model's loss, and the usual ones.

use gradhive_model::metrics::LossValue;
use tch::{Device, Kind, Reduction, Tensor};

use crate::host::HostTensor;
use crate::transfer::on_device;
use crate::{Batch, Label, LabelKind, Outputs, Result, units};

/// A mean loss, with what it is a mean over.
///
/// A synchronous step weights each minibatch's gradient by its denominator, so the step equals
/// one on all of their records together.
#[derive(Debug)]
pub struct Loss {
    /// Has the loss's gradient.
    pub(crate) mean: Tensor,
    /// What `mean` lacks of the loss's value.
    offset: f64,
    denominator: f64,
}

impl Loss {
    /// `mean` is a single value. `denominator` counts the records, weight or tokens behind it.
    pub fn new(mean: Tensor, denominator: f64) -> Self {
        Self { mean, offset: 0.0, denominator }
    }

    /// The mean of a loss for each record, weighted by the batch's sample weights if it has any.
    pub fn per_record(losses: &Tensor, batch: &Batch) -> Result<Self> {
        let losses = losses.f_reshape([batch.records() as i64])?.to_kind(Kind::Float);
        let Some(weights) = batch.weights() else {
            return Ok(Self::new(losses.mean(Kind::Float), batch.records() as f64));
        };
        let total: f64 = weights.iter().map(|&weight| f64::from(weight)).sum();
        let sum = losses.dot(&on_device(weights, losses.device()));
        Ok(Self::new(sum / if total > 0.0 { total } else { 1.0 }, total))
    }

    /// Cross-entropy for classes, or squared error for regression, of
    /// [`Outputs::prediction`] against the batch's label. With several labels it is their sum.
    /// For a model that predicts in standard units, the error is measured in those.
    pub fn for_label(outputs: &Outputs, batch: &Batch) -> Result<Self> {
        let (prediction, schema) = (outputs.checked_prediction(batch)?, batch.schema());
        if let [label] = &schema.labels[..] {
            return Self::for_head(&prediction, label, batch.labels(), batch);
        }
        let losses = schema.heads().map(|(label, place)| {
            let own = prediction.narrow(1, place.start as i64, place.len() as i64).contiguous();
            Self::for_head(&own, label, batch.label(&label.name)?, batch)
        });
        let add = |sum: Self, loss: Self| Self {
            offset: sum.offset + loss.offset,
            ..sum.plus(&loss.mean)
        };
        Ok(losses.collect::<Result<Vec<_>>>()?.into_iter().reduce(add).expect("there are labels"))
    }

    fn for_head(prediction: &Tensor, label: &Label, labels: &[f32], batch: &Batch) -> Result<Self> {
        let (kind, unit) = (label.kind, units::unit_of_error(label));
        if kind == LabelKind::Binary
            && prediction.requires_grad()
            && prediction.device() == Device::Cpu
        {
            return Self::logistic(&prediction.view(-1), labels, batch.weights());
        }
        let truth = on_device(labels, prediction.device());
        let (none, each) = (None::<Tensor>, Reduction::None);
        let losses = match kind {
            LabelKind::Binary => {
                prediction.view(-1).binary_cross_entropy_with_logits(&truth, none, None, each)
            }
            LabelKind::Multiclass => {
                prediction.cross_entropy_loss(&truth.to_kind(Kind::Int64), none, each, -100, 0.0)
            }
            _ => match unit {
                Some(unit) => ((prediction.view(-1) - truth) / unit).square(),
                None => prediction.view(-1).mse_loss(&truth, each),
            },
        };
        Self::per_record(&losses, batch)
    }

    /// Adds a single value to the mean, such as a penalty or a second loss.
    #[must_use]
    pub fn plus(self, term: &Tensor) -> Self {
        Self { mean: self.mean + term, ..self }
    }

    /// Gives the loss's value from that of [`Self::mean`], which a GPU may have yet to compute.
    pub(crate) fn valuer(&self) -> impl Fn(f64) -> LossValue + use<> {
        let Self { offset, denominator, .. } = *self;
        move |mean| LossValue { mean: mean + offset, denominator }
    }

    /// Binary cross-entropy with its gradient worked out here. libtorch takes twenty operations
    /// for the two, and on so few values each costs more to call than to run.
    fn logistic(logits: &Tensor, labels: &[f32], weights: Option<&[f32]>) -> Result<Self> {
        let weight = |record: usize| weights.map_or(1.0, |weights| f64::from(weights[record]));
        let total: f64 = (0..labels.len()).map(weight).sum();
        let (mut value, mut slopes) = (0.0, Vec::with_capacity(labels.len()));
        for (record, (&logit, &label)) in
            HostTensor::of(logits).values().iter().zip(labels).enumerate()
        {
            let (share, odds) =
                (weight(record) / if total > 0.0 { total } else { 1.0 }, libm::expf(-logit.abs()));
            value += share * f64::from(logit.max(0.0) - logit * label + libm::log1pf(odds));
            let probability = if logit < 0.0 { odds } else { 1.0 } / (1.0 + odds);
            slopes.push(share as f32 * (probability - label));
        }
        let mean = logits.f_dot(&Tensor::from_slice(&slopes))?;
        Ok(Self {
            offset: value - HostTensor::of(&mean).values()[0] as f64,
            mean,
            denominator: total,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_logistic_loss_has_libtorchs_value_and_gradient_and_takes_a_penalty() {
        let logits =
            Tensor::from_slice(&[-200.0f32, -3.0, 0.0, 0.5, 90.0, 7.0]).set_requires_grad(true);
        let (labels, weights) = ([1.0, 0.0, 1.0, 0.0, 0.0, 1.0], [1.0, 2.0, 0.5, 0.0, 1.0, 3.0]);
        let penalty = || logits.square().sum(Kind::Float) * 1e-4;
        let [truth, shares] = [labels, weights].map(|values| Tensor::from_slice(&values));
        let expected =
            logits.binary_cross_entropy_with_logits(&truth, Some(&shares), None, Reduction::Sum)
                / 7.5
                + penalty();
        let found = Loss::logistic(&logits, &labels, Some(&weights)).unwrap().plus(&penalty());

        let value = found.valuer()(found.mean.double_value(&[]));
        assert!((value.mean - expected.double_value(&[])).abs() < 1e-5 && value.denominator == 7.5);
        let gradient =
            |loss: &Tensor| Tensor::run_backward(&[loss], &[&logits], false, false).remove(0);
        assert!(gradient(&found.mean).allclose(&gradient(&expected), 1e-5, 1e-7, false));
    }
}
