//! A model beside the best constant prediction: the labels' mean, or the shares of the classes.

use serde::{Deserialize, Serialize};

use super::Metric;
use crate::LabelKind;

/// A model must have an error that is smaller than the constant's by this part of it,
const LEAST_GAIN: f64 = 1e-3;
/// and by this many records' worth more, which it could gain by luck.
const LUCKY_RECORDS: f64 = 3.0;

/// How a model's error on one label compares with that of the best constant.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Baseline {
    /// `logloss` for classes, and `rmse` for regression.
    pub metric: String,
    /// The model's value of it.
    pub model: f64,
    /// The constant's.
    pub constant: f64,
    /// Whether the model does better.
    pub is_beaten: bool,
}

impl Baseline {
    /// From mean errors over `records`, which for regression are squared.
    pub(super) fn new(kind: LabelKind, (model, constant): (f64, f64), records: u64) -> Self {
        let is_beaten = model < constant * (1.0 - LEAST_GAIN - LUCKY_RECORDS / records as f64);
        let (metric, model, constant) = match kind {
            LabelKind::Regression => (Metric::Rmse, model.sqrt(), constant.sqrt()),
            _ => (Metric::LogLoss, model, constant),
        };
        Self { metric: metric.to_string(), model, constant, is_beaten }
    }
}

/// Weighted sums of one label's values.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LabelSums {
    /// By class.
    pub classes: Vec<f64>,
    /// Of a regression label to the powers 0, 1 and 2.
    pub powers: [f64; 3],
}

impl LabelSums {
    pub(super) fn add(&mut self, kind: LabelKind, value: f32, weight: f64) {
        if kind == LabelKind::Regression {
            let value = f64::from(value);
            add_all(&mut self.powers, &[weight, weight * value, weight * value * value]);
        } else {
            self.classes.resize(self.classes.len().max(value as usize + 1), 0.0);
            self.classes[value as usize] += weight;
        }
    }

    pub(super) fn merge(&mut self, other: &Self) {
        self.classes.resize(self.classes.len().max(other.classes.len()), 0.0);
        add_all(&mut self.classes, &other.classes);
        add_all(&mut self.powers, &other.powers);
    }

    /// The mean error of the best constant: the entropy or the variance. `None` if the label never varied.
    pub(super) fn constant_error(&self) -> Option<f64> {
        let [weight, sum, squares] = self.powers;
        if weight > 0.0 {
            let variance = squares / weight - (sum / weight).powi(2);
            // Less than this is the rounding of the sums.
            return (variance > 1e-12 * squares / weight).then_some(variance);
        }
        let total: f64 = self.classes.iter().sum();
        let shares = self.classes.iter().filter(|&&own| own > 0.0).map(|own| own / total);
        Some(shares.map(|share| -share * share.ln()).sum::<f64>()).filter(|&entropy| entropy > 0.0)
    }
}

fn add_all(totals: &mut [f64], parts: &[f64]) {
    totals.iter_mut().zip(parts).for_each(|(total, part)| *total += part);
}
