//! What a job says about its scores: metrics that can't vary, skew, and a model that is no better
//! than a constant.

use gradhive_core::{Error, Result};
use gradhive_model::metrics::{FixedMetric, Skew, SkewWarnings, baseline_warnings};
use gradhive_storage::Evaluation;

use super::job::Job;
use super::judge::Judge;
use crate::requests::DataInfo;

#[derive(Debug, Default)]
pub(super) struct Findings {
    /// The metrics that can't vary on the validation data, and so are not reported.
    left_out: Vec<String>,
    skew: SkewWarnings,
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
        let config = &job.config;
        let named = if config.inherits_metrics { &[] } else { &config.settings.metrics.0[..] };
        let picks_best = data.training.is_some() && data.validation.is_some();
        for fixed in fixed {
            let warning = fixed.leave_out(named)?;
            if picks_best && judge.monitors(&fixed.name) {
                return Err(Error::input(format!(
                    "{}, so it can't pick the best model; give other --validation-data, or --monitor loss",
                    fixed.fault()
                )));
            }
            job.outbox.tell(warning);
            self.left_out.push(fixed.name);
        }
        Ok(())
    }

    /// Warns once of each feature whose share is high.
    pub(super) fn warn_of_skew(&mut self, job: &mut Job, skew: &Skew) {
        self.skew.new_in(skew).into_iter().for_each(|line| job.outbox.tell(line));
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
        _ if job.config.settings.is_stream() => {
            "check the features and the label, or let it see more records, or try another --learning-rate"
        }
        Some(_) => {
            "check the features and the label, or try more or fewer --num-epochs, or another --learning-rate"
        }
        None => "check that the data is like the training data",
    };
    for line in baseline_warnings(&baselines, scored, remedy) {
        job.outbox.tell(line);
    }
    let summary = &mut job.summary;
    (summary.records_evaluated, summary.metrics) = (records, metrics);
    (summary.skew, summary.baselines) = (skew, baselines);
}
