//! Metrics with mergeable state, so that they are right across workers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::auc::Auc;
use super::baseline::LabelSums;
use super::grouped::{self, Ranked};
use super::{Baseline, IdCounts, Metric};
use crate::batch::Columns;
use crate::{Label, LabelKind, Schema};

/// On fewer records, a comparison with a constant says more about them than about the model.
const LEAST_COMPARED_RECORDS: u64 = 30;
/// A model with this AUC tells the classes apart, even if its outputs are not probabilities.
const RANKING_AUC: f64 = 0.55;

/// A mean loss, and what it is a mean over.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LossValue {
    /// The mean.
    pub mean: f64,
    /// Its weight among other minibatches.
    pub denominator: f64,
}

/// Weighted sums over some records.
#[derive(Clone, Debug, Default, PartialEq)]
#[allow(missing_docs)]
pub struct MetricState {
    /// Records seen.
    pub records: u64,
    pub loss: f64,
    pub loss_denominator: f64,
    /// The ids seen, and those among them that had no row.
    pub ids: IdCounts,
    pub first: Head,
    pub others: Vec<Head>,
    /// For each of the model's own metrics.
    pub own_sums: Vec<Vec<f64>>,
    /// What the model made of those, once they were whole.
    pub own_values: Vec<Option<f64>>,
    /// The weight of the records whose item was ranked, and their gain for each metric of the catalogue.
    pub ranked_weight: f64,
    pub gains: Vec<f64>,
}

/// The sums for one label.
#[derive(Clone, Debug, Default, PartialEq)]
#[allow(missing_docs)]
pub struct Head {
    pub weight: f64,
    pub correct: f64,
    pub log_loss: f64,
    pub squared_error: f64,
    pub absolute_error: f64,
    /// Of the probabilities or the predicted numbers, and of the labels that they stand for.
    pub predicted: f64,
    pub observed: f64,
    pub labels: LabelSums,
    pub auc: Auc,
    pub ranked: Vec<Ranked>,
    /// For each k, the weight of the records whose class was in the top k.
    pub in_top: Vec<(u32, f64)>,
}

impl MetricState {
    /// No records, and the `values` of the model's own metrics.
    pub fn concluded(values: Vec<f64>) -> Self {
        let defined = values.into_iter().map(|value| value.is_finite().then_some(value));
        Self { own_values: defined.collect(), ..Self::default() }
    }

    /// Adds to the sums of the model's own metrics. A shorter list counts as ending in zeros.
    pub fn add_sums(&mut self, sums: &[Vec<f64>]) {
        self.own_sums.resize(self.own_sums.len().max(sums.len()), Vec::new());
        for (totals, sums) in self.own_sums.iter_mut().zip(sums) {
            totals.resize(totals.len().max(sums.len()), 0.0);
            totals.iter_mut().zip(sums).for_each(|(total, sum)| *total += sum);
        }
    }

    /// Counts a minibatch and its loss.
    pub fn add_loss(&mut self, records: usize, loss: LossValue) {
        self.records += records as u64;
        self.loss += loss.mean * loss.denominator;
        self.loss_denominator += loss.denominator;
    }

    /// Scores `predictions`: logits for classes, values for regression, `[records, outputs]`.
    pub fn add(
        &mut self,
        (schema, metrics): (&Schema, &[Metric]),
        predictions: &[f32],
        truth: &Columns,
    ) {
        let is_ranked =
            metrics.iter().any(|metric| matches!(metric, Metric::GroupAuc | Metric::Recall(_)));
        for (number, ((label, place), values)) in schema.heads().zip(&truth.labels).enumerate() {
            let head = self.head(number);
            for (record, (outputs, &value)) in
                predictions.chunks(schema.outputs()).zip(values).enumerate()
            {
                let (outputs, own_weight) =
                    (&outputs[place.clone()], truth.weights.get(record).copied().unwrap_or(1.0));
                let weight = f64::from(own_weight);
                head.weight += weight;
                head.labels.add(label.kind, value, weight);
                match label.kind {
                    LabelKind::Binary => head.add_binary(outputs[0], value, weight),
                    LabelKind::Multiclass => {
                        head.add_multiclass(outputs, value as usize, weight, metrics)
                    }
                    LabelKind::Regression => {
                        head.add_number(f64::from(outputs[0]), f64::from(value), weight)
                    }
                }
                if let (Some(group), &[score], true) =
                    (grouped::group_of(truth, record), outputs, is_ranked)
                    && weight > 0.0
                {
                    head.ranked.push(Ranked(group, score, value > 0.0, own_weight));
                }
            }
        }
    }

    /// Counts a record of this `weight`, whose item has this `rank` in the catalogue, or has none.
    pub fn add_rank(&mut self, metrics: &[Metric], rank: Option<u64>, weight: f64) {
        let ranking = metrics.iter().filter(|metric| metric.ranks_catalogue());
        let gains = ranking.map(|metric| rank.map_or(0.0, |rank| weight * metric.gain(rank)));
        self.add_gains(&Vec::from_iter(gains), weight);
    }

    fn add_gains(&mut self, gains: &[f64], weight: f64) {
        self.ranked_weight += weight;
        self.gains.resize(self.gains.len().max(gains.len()), 0.0);
        self.gains.iter_mut().zip(gains).for_each(|(total, gain)| *total += gain);
    }

    /// Adds the records of `other`.
    pub fn merge(&mut self, other: &Self) {
        self.records += other.records;
        self.ids.merge(&other.ids);
        self.loss += other.loss;
        self.add_sums(&other.own_sums);
        self.own_values.extend(&other.own_values);
        self.add_gains(&other.gains, other.ranked_weight);
        self.loss_denominator += other.loss_denominator;
        for (number, head) in [&other.first].into_iter().chain(&other.others).enumerate() {
            self.head(number).merge(head);
        }
    }

    /// The loss and `metrics` by name. One that is undefined (AUC on one class) is left out.
    pub fn values(mut self, schema: &Schema, metrics: &[Metric]) -> BTreeMap<String, f64> {
        let loss = (Metric::LOSS.to_owned(), self.loss / self.loss_denominator);
        let named = Metric::reported(metrics, schema).into_iter();
        let mut own = std::mem::take(&mut self.own_values).into_iter();
        let mut gains = std::mem::take(&mut self.gains).into_iter();
        let named = named.map(|(name, number, metric)| match metric {
            Metric::Own { .. } => (name, own.next().flatten().unwrap_or(f64::NAN)),
            Metric::Ndcg(_) | Metric::Hit(_) => {
                (name, gains.next().unwrap_or(f64::NAN) / self.ranked_weight)
            }
            _ => (name, self.head(number).value(metric)),
        });
        named.chain([loss]).filter(|(_, value)| value.is_finite()).collect()
    }

    /// For each label that varied, the model beside the best constant.
    ///
    /// A model flatters itself on records that it has trained on. For those, `first_sight` gives
    /// the sums of its loss and of the denominators from just before it did, and the worse counts.
    pub fn baselines(
        &self,
        schema: &Schema,
        first_sight: Option<(f64, f64)>,
    ) -> BTreeMap<String, Baseline> {
        let heads = || schema.labels.iter().zip([&self.first].into_iter().chain(&self.others));
        let is_near = |a: f64, b: f64| (a - b).abs() <= 1e-3 * b.abs();
        // A model may have any loss. The usual one is the sum of the labels' errors, scaled or not.
        let has_usual_loss = [false, true].into_iter().any(|is_scaled| {
            let errors = heads().map(|(label, head)| {
                let unit = label.scale.filter(|_| is_scaled).map_or(1.0, |(_, std)| f64::from(std));
                head.error(label) / (unit * unit)
            });
            is_near(self.loss / self.loss_denominator, errors.sum::<f64>())
        });
        let flattery = first_sight
            .filter(|&(_, denominator)| is_near(denominator, self.loss_denominator))
            .filter(|_| has_usual_loss && schema.labels.len() == 1 && self.loss > 0.0)
            .map_or(1.0, |(loss, _)| (loss / self.loss).max(1.0));
        let compare = |(label, head): (&Label, &Head)| {
            let errors = (flattery * head.error(label), head.labels.constant_error()?);
            let mut baseline = Baseline::new(label.kind, errors, self.records);
            baseline.is_beaten |=
                !has_usual_loss && head.auc.value().is_some_and(|auc| auc >= RANKING_AUC);
            baseline.model.is_finite().then(|| (label.name.clone(), baseline))
        };
        heads().filter(|_| self.records >= LEAST_COMPARED_RECORDS).filter_map(compare).collect()
    }

    fn head(&mut self, number: usize) -> &mut Head {
        self.others.resize_with(self.others.len().max(number), Head::default);
        if number == 0 { &mut self.first } else { &mut self.others[number - 1] }
    }
}

impl Head {
    fn add_binary(&mut self, logit: f32, truth: f32, weight: f64) {
        self.auc.add(logit, truth == 1.0, weight);
        let (logit, truth) = (f64::from(logit), f64::from(truth));
        self.correct += weight * f64::from((logit > 0.0) == (truth == 1.0));
        self.log_loss += weight * (logit.max(0.0) - logit * truth + (-logit.abs()).exp().ln_1p());
        self.add_number(1.0 / (1.0 + (-logit).exp()), truth, weight);
    }

    fn add_multiclass(&mut self, logits: &[f32], class: usize, weight: f64, metrics: &[Metric]) {
        let best =
            (1..logits.len()).fold(0, |best, c| if logits[c] > logits[best] { c } else { best });
        let below_best = |logit: f32| f64::from(logit) - f64::from(logits[best]);
        let total: f64 = logits.iter().map(|&logit| below_best(logit).exp()).sum();
        self.correct += weight * f64::from(best == class);
        self.log_loss += weight * (total.ln() - below_best(logits[class]));
        for (place, metric) in metrics.iter().enumerate() {
            if let (&Metric::Recall(k), false) = (metric, metrics[..place].contains(metric)) {
                let above = logits.iter().filter(|&&logit| logit > logits[class]).count();
                let tied = logits.iter().filter(|&&logit| logit == logits[class]).count();
                self.add_in_top(k, weight * grouped::chance_in_top(k, above, tied));
            }
        }
    }

    fn add_in_top(&mut self, k: u32, weight: f64) {
        match self.in_top.iter_mut().find(|(own, _)| *own == k) {
            Some((_, sum)) => *sum += weight,
            None => self.in_top.push((k, weight)),
        }
    }

    fn add_number(&mut self, prediction: f64, truth: f64, weight: f64) {
        let error = prediction - truth;
        self.predicted += weight * prediction;
        self.observed += weight * truth;
        self.squared_error += weight * error * error;
        self.absolute_error += weight * error.abs();
    }

    fn merge(&mut self, other: &Self) {
        self.weight += other.weight;
        self.correct += other.correct;
        self.log_loss += other.log_loss;
        self.squared_error += other.squared_error;
        self.absolute_error += other.absolute_error;
        self.predicted += other.predicted;
        self.observed += other.observed;
        self.labels.merge(&other.labels);
        self.auc.merge(&other.auc);
        self.ranked.extend(&other.ranked);
        other.in_top.iter().for_each(|&(k, weight)| self.add_in_top(k, weight));
    }

    /// The mean of the error that the label's usual loss is.
    fn error(&self, label: &Label) -> f64 {
        let is_number = label.kind == LabelKind::Regression;
        (if is_number { self.squared_error } else { self.log_loss }) / self.weight
    }

    fn value(&self, metric: Metric) -> f64 {
        match metric {
            Metric::Auc => self.auc.value().unwrap_or(f64::NAN),
            Metric::Accuracy => self.correct / self.weight,
            Metric::LogLoss => self.log_loss / self.weight,
            Metric::Rmse => (self.squared_error / self.weight).sqrt(),
            Metric::Mae => self.absolute_error / self.weight,
            Metric::Calibration => self.predicted / self.observed,
            Metric::GroupAuc => grouped::auc(&self.ranked),
            Metric::Recall(k) => match self.in_top.iter().find(|(own, _)| *own == k) {
                Some((_, weight)) => weight / self.weight,
                None => grouped::recall(&self.ranked, k),
            },
            Metric::Ndcg(_) | Metric::Hit(_) | Metric::Own { .. } => f64::NAN,
        }
    }
}
