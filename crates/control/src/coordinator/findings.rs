//! What a job says about its scores: metrics that can't vary, skew, and a model that is no better
//! than a constant.

use std::collections::BTreeSet;

use gradhive_core::{Error, Result, quoted};
use gradhive_model::metrics::{Baseline, FixedMetric, Skew};
use gradhive_storage::Evaluation;

use super::job::Job;
use super::judge::Judge;
use crate::requests::DataInfo;

/// Of skew, after one evaluation.
const MOST_WARNINGS: usize = 10;

#[derive(Debug, Default)]
pub(super) struct Findings {
    /// The metrics that can't vary on the validation data, and so are not reported.
    left_out: Vec<String>,
    /// The features that have had a warning of skew, each with whether it was about ids.
    skewed: BTreeSet<(String, bool)>,
}

impl Findings {
    pub(super) fn is_left_out(&self, metric: &str) -> bool {
        self.left_out.iter().any(|name| name == metric)
    }

    /// Refuses a metric that can't vary if it was asked for or picks the best model, and otherwise
    /// leaves it out.
    pub(super) fn leave_out(
        &mut self,
        job: &mut Job,
        (data, judge): (&DataInfo, &Judge),
        fixed: Vec<FixedMetric>,
    ) -> Result<()> {
        let settings = &job.config.settings;
        let picks_best = data.training.is_some() && data.validation.is_some();
        for FixedMetric { name, metric, why } in fixed {
            let fault = format!("{} can't vary on the validation data, since {why}", quoted(&name));
            if !job.config.inherits_metrics && settings.metrics.0.contains(&metric.to_string()) {
                return Err(Error::input(format!(
                    "{fault}; give other --validation-data or other --metrics"
                )));
            }
            if picks_best && judge.monitors(&name) {
                return Err(Error::input(format!(
                    "{fault}, so it can't pick the best model; give other --validation-data, or --monitor loss"
                )));
            }
            job.outbox.tell(format!("warning: {fault}, so it is left out"));
            self.left_out.push(name);
        }
        Ok(())
    }

    /// Warns once of each feature whose share is high.
    pub(super) fn warn_of_skew(&mut self, job: &mut Job, skew: &Skew) {
        let mut high = skew.findings();
        high.retain(|found| {
            found.share.is_high && self.skewed.insert((found.feature.to_owned(), found.is_of_ids))
        });
        for found in high.iter().take(MOST_WARNINGS) {
            let effect = match found.is_of_ids {
                true => {
                    "the model has learnt nothing about them; check that the column holds the same ids as in training"
                }
                false => {
                    "they count as the nearest value in range; check that the column has the same units as in training"
                }
            };
            job.outbox.tell(format!("warning: {found}, and {effect}"));
        }
        if let more @ 1.. = high.len().saturating_sub(MOST_WARNINGS) {
            job.outbox.tell(format!(
                "warning: {more} more features are as skewed; --json lists them all"
            ));
        }
    }
}

/// Puts the job's final scores in its summary, and says if the model is no better than a constant.
pub(super) fn report_scores(job: &mut Job, data: &DataInfo, evaluation: Evaluation) {
    let Evaluation { records, metrics, skew, baselines, .. } = evaluation;
    let scored = match data.validation {
        Some(_) => "the validation data",
        None => "the last training records",
    };
    let remedy = match data.training {
        Some(_) => {
            "check the features and the label, or try more or fewer --num-epochs, or another --learning-rate"
        }
        None => "check that the data is like the training data",
    };
    for (label, Baseline { metric, model, constant, is_beaten }) in &baselines {
        if !is_beaten {
            job.outbox.tell(format!(
                    "warning: the model predicts {} no better than a constant: on {scored} its {metric} \
                 is {model:.4}, and the constant's is {constant:.4}; {remedy}",
                    quoted(label)
                ));
        }
    }
    let summary = &mut job.summary;
    (summary.records_evaluated, summary.metrics) = (records, metrics);
    (summary.skew, summary.baselines) = (skew, baselines);
}
