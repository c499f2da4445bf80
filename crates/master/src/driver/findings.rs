//! What a job says about its scores: metrics that can't vary, skew, and a model that is no better
//! than a constant.

use gradhive_core::{Error, MinibatchId, Result, quoted};
use gradhive_data::JobData;
use gradhive_model::internal::{Baseline, FixedMetric, Metric, Skew, Variety};
use gradhive_storage::Evaluation;

use super::Driver;
use crate::job::State;

/// Of skew, after one evaluation.
const MOST_WARNINGS: usize = 10;

/// Reads the validation data until each of `metrics` is seen to vary, which is usually at once.
fn fixed_metrics(data: &JobData, metrics: &[Metric]) -> Result<Vec<FixedMetric>> {
    let mut variety = Variety::new(metrics, &data.schema);
    let Some(split) = &data.validation else { return Ok(variety.fixed_anywhere()) };
    let mut reader = split.reader(&data.schema);
    for minibatch in (0..split.plan.epoch_minibatches()).map(MinibatchId) {
        if !variety.needs_records() {
            break;
        }
        variety.add(reader.read(minibatch, 1)?.columns());
    }
    Ok(variety.fixed())
}

impl Driver<'_> {
    /// Refuses a metric that can't vary if it was asked for or picks the best model, and otherwise
    /// leaves it out. A job that has already trained goes on as it began.
    pub(super) async fn check_metrics(&mut self) -> Result<()> {
        let (job, settings) = (self.job, self.job.settings());
        if job.order.predicts || job.read(|state| state.summary.model_version) > 0 {
            return Ok(());
        }
        let (data, spec) = (self.data.clone(), self.spec.clone());
        let (sender, found) = tokio::sync::oneshot::channel();
        // Not one of the runtime's threads, which it would wait for after a signal.
        std::thread::spawn(move || sender.send(fixed_metrics(&data, &spec.metrics)).is_ok());
        let fixed = found.await.map_err(|_| Error::failed("reading the data panicked"))??;
        let picks_best = self.data.training.is_some() && self.data.validation.is_some();
        for FixedMetric { name, metric, why } in fixed {
            let fault = format!("{} can't vary on the validation data, since {why}", quoted(&name));
            if !job.order.inherits_metrics && settings.metrics.0.contains(&metric.to_string()) {
                return Err(Error::input(format!(
                    "{fault}; give other --validation-data or other --metrics"
                )));
            }
            if picks_best && self.judge.monitors(&name) {
                return Err(Error::input(format!(
                    "{fault}, so it can't pick the best model; give other --validation-data, or --monitor loss"
                )));
            }
            job.tell(format!("warning: {fault}, so it is left out"));
            self.left_out.push(name);
        }
        Ok(())
    }

    /// Warns once of each feature whose share is high.
    pub(super) fn warn_of_skew(&mut self, skew: &Skew) {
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
            self.job.tell(format!("warning: {found}, and {effect}"));
        }
        if let more @ 1.. = high.len().saturating_sub(MOST_WARNINGS) {
            self.job.tell(format!(
                "warning: {more} more features are as skewed; --json lists them all"
            ));
        }
    }

    /// Puts the job's final scores in its summary, and says if the model is no better than a constant.
    pub(super) fn report_scores(&self, evaluation: Evaluation) {
        let Evaluation { records, metrics, skew, baselines, .. } = evaluation;
        let data = match self.data.validation {
            Some(_) => "the validation data",
            None => "the last training records",
        };
        let remedy = match self.data.training {
            Some(_) => {
                "check the features and the label, or try more --num-epochs or another --learning-rate"
            }
            None => "check that the data is like the training data",
        };
        for (label, Baseline { metric, model, constant, is_beaten }) in &baselines {
            if !is_beaten {
                self.job.tell(format!(
                    "warning: the model predicts {} no better than a constant: on {data} its {metric} \
                     is {model:.4}, and the constant's is {constant:.4}; {remedy}",
                    quoted(label)
                ));
            }
        }
        self.job.update(|State { summary, .. }| {
            (summary.records_evaluated, summary.metrics) = (records, metrics);
            (summary.skew, summary.baselines) = (skew, baselines);
        });
    }
}
