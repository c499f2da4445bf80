//! Metrics with mergeable state, so that they are right across workers.

use std::collections::BTreeMap;

use gradhive_core::{Error, Result, unknown_name};
use serde::{Deserialize, Serialize};

use super::LossValue;
use super::auc::Auc;
use crate::{Label, LabelKind};

/// A built-in metric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Metric {
    Auc,
    Accuracy,
    LogLoss,
    Rmse,
    Mae,
}

impl Metric {
    /// The name of the model's own loss, which every evaluation reports.
    pub const LOSS: &str = "loss";
    const ALL: [Self; 5] = [Self::Auc, Self::Accuracy, Self::LogLoss, Self::Rmse, Self::Mae];

    /// The metric called `name`, if it suits `label`.
    pub fn named(name: &str, label: &Label) -> Result<Self> {
        let metric = Self::ALL.into_iter().find(|metric| metric.name() == name);
        let metric =
            metric.ok_or_else(|| unknown_name("metric", name, Self::ALL.map(Self::name)))?;
        let suited = Self::defaults(label);
        // A binary model's errors are those of its probability.
        if suited.contains(&metric) || label.kind == LabelKind::Binary {
            return Ok(metric);
        }
        let suited: Vec<&str> = suited.into_iter().map(Self::name).collect();
        let kind = format!("{:?}", label.kind).to_lowercase();
        Err(Error::input(format!("{name} doesn't suit a {kind} label; use {}", suited.join(", "))))
    }

    /// The usual metrics for `label`, the main one first.
    pub fn defaults(label: &Label) -> Vec<Self> {
        match label.kind {
            LabelKind::Binary => vec![Self::Auc, Self::LogLoss, Self::Accuracy],
            LabelKind::Multiclass => vec![Self::Accuracy, Self::LogLoss],
            LabelKind::Regression => vec![Self::Rmse, Self::Mae],
        }
    }

    /// Its name in flags and reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Auc => "auc",
            Self::Accuracy => "accuracy",
            Self::LogLoss => "logloss",
            Self::Rmse => "rmse",
            Self::Mae => "mae",
        }
    }

    /// Whether higher is better.
    pub fn rises(self) -> bool {
        matches!(self, Self::Auc | Self::Accuracy)
    }
}

/// Weighted sums over some records.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MetricState {
    /// Records seen.
    pub records: u64,
    loss: f64,
    loss_denominator: f64,
    weight: f64,
    correct: f64,
    log_loss: f64,
    squared_error: f64,
    absolute_error: f64,
    auc: Auc,
}

impl MetricState {
    /// Counts a minibatch and its loss.
    pub fn add_loss(&mut self, records: usize, loss: LossValue) {
        self.records += records as u64;
        self.loss += loss.mean * loss.denominator;
        self.loss_denominator += loss.denominator;
    }

    /// Scores `predictions`: logits for classes, values for regression, `[records, outputs]`.
    pub fn add(
        &mut self,
        label: &Label,
        predictions: &[f32],
        truth: &[f32],
        weights: Option<&[f32]>,
    ) {
        for (record, (prediction, &truth)) in
            predictions.chunks(label.outputs()).zip(truth).enumerate()
        {
            let weight = weights.map_or(1.0, |weights| f64::from(weights[record]));
            self.weight += weight;
            match label.kind {
                LabelKind::Binary => self.add_binary(prediction[0], truth, weight),
                LabelKind::Multiclass => self.add_multiclass(prediction, truth as usize, weight),
                LabelKind::Regression => {
                    self.add_error(f64::from(prediction[0]) - f64::from(truth), weight);
                }
            }
        }
    }

    fn add_binary(&mut self, logit: f32, truth: f32, weight: f64) {
        self.auc.add(logit, truth == 1.0, weight);
        let (logit, truth) = (f64::from(logit), f64::from(truth));
        self.correct += weight * f64::from((logit > 0.0) == (truth == 1.0));
        self.log_loss += weight * (logit.max(0.0) - logit * truth + (-logit.abs()).exp().ln_1p());
        self.add_error(1.0 / (1.0 + (-logit).exp()) - truth, weight);
    }

    fn add_multiclass(&mut self, logits: &[f32], class: usize, weight: f64) {
        let best =
            (1..logits.len()).fold(0, |best, c| if logits[c] > logits[best] { c } else { best });
        let below_best = |logit: f32| f64::from(logit) - f64::from(logits[best]);
        let total: f64 = logits.iter().map(|&logit| below_best(logit).exp()).sum();
        self.correct += weight * f64::from(best == class);
        self.log_loss += weight * (total.ln() - below_best(logits[class]));
    }

    fn add_error(&mut self, error: f64, weight: f64) {
        self.squared_error += weight * error * error;
        self.absolute_error += weight * error.abs();
    }

    /// Adds the records of `other`.
    pub fn merge(&mut self, other: &Self) {
        self.records += other.records;
        self.loss += other.loss;
        self.loss_denominator += other.loss_denominator;
        self.weight += other.weight;
        self.correct += other.correct;
        self.log_loss += other.log_loss;
        self.squared_error += other.squared_error;
        self.absolute_error += other.absolute_error;
        self.auc.merge(&other.auc);
    }

    /// The loss and `metrics` by name. One that is undefined (AUC on one class) is left out.
    pub fn values(&self, metrics: &[Metric]) -> BTreeMap<String, f64> {
        let value = |metric: &Metric| match metric {
            Metric::Auc => self.auc.value().unwrap_or(f64::NAN),
            Metric::Accuracy => self.correct / self.weight,
            Metric::LogLoss => self.log_loss / self.weight,
            Metric::Rmse => (self.squared_error / self.weight).sqrt(),
            Metric::Mae => self.absolute_error / self.weight,
        };
        let named = metrics.iter().map(|metric| (metric.name(), value(metric)));
        let all = named.chain([(Metric::LOSS, self.loss / self.loss_denominator)]);
        all.filter(|(_, value)| value.is_finite()).map(|(name, v)| (name.to_owned(), v)).collect()
    }
}
