//! Has the workers score the servers' model, and joins their results.

use gradhive_core::{Result, Task};
use gradhive_data::Split;
use gradhive_model::internal::{MetricState, Skew, Wanted};
use gradhive_rpc::Servers;
use gradhive_storage::Evaluation;

use super::Driver;
use super::runs::runs;
use crate::cluster;

/// Fixed, since the order of a metric's sums must not depend on the number of workers.
const TASK_RECORDS: u64 = 4096;
/// Bounds the predictions in one report.
const TASK_OUTPUTS: u64 = 1 << 22;

impl Driver<'_> {
    /// The whole of a job that scores a saved model.
    pub(super) async fn score(&mut self, servers: &Servers) -> Result<String> {
        let epochs = self.job.read(|state| state.progress.epoch);
        let evaluation = self.evaluate(servers, 0, epochs).await?;
        self.warn_of_skew(&evaluation.skew);
        self.report_scores(evaluation);
        Ok("scored the model".into())
    }

    /// Scores the servers' `version` on the validation data.
    pub(super) async fn evaluate(
        &mut self,
        servers: &Servers,
        version: u64,
        epochs: u64,
    ) -> Result<Evaluation> {
        let split = self.data.validation.clone().expect("there is data to evaluate on");
        let minibatches = split.plan.epoch_minibatches();
        let mut merged = self.score_all(servers, (version, epochs), (&split, minibatches)).await?;
        if !merged.own_sums.is_empty() {
            let sums_json = gradhive_rpc::to_json(&merged.own_sums).into();
            self.run_tasks(servers, [Task::Conclude { sums_json }]).await?;
            merged.merge(&self.take_scores());
        }
        let (schema, dataset, records) = (&*self.data.schema, &split.dataset, merged.records);
        let ranges = (dataset.out_of_range(), dataset.records());
        let skew = Skew::new((schema, &self.spec.tables, epochs), &merged.ids, ranges);
        let baselines = merged.baselines(schema, None);
        let mut metrics = merged.values(schema, &self.spec.metrics);
        metrics.retain(|name, _| !self.left_out.contains(name));
        Ok(Evaluation { model_version: version, records, metrics, skew, baselines })
    }

    /// For a job with no validation data: compares its last `version` with a constant, on the
    /// records of its late steps. The result has only baselines.
    pub(super) async fn compare_on_late_steps(
        &mut self,
        servers: &Servers,
        version: u64,
    ) -> Result<Evaluation> {
        let mut evaluation = Evaluation { model_version: version, ..Evaluation::default() };
        if Wanted::for_metrics(&self.spec.metrics).predictions {
            let split = self.data.training.clone().expect("the job has trained");
            let (epochs, count) = (self.plan.epoch_of(version), self.plan.late_minibatches().len());
            let merged = self.score_all(servers, (version, epochs), (&split, count as u64)).await?;
            let late_sums = cluster::observe(servers, 0).await?.least.late_sums;
            // The first step's loss is that of a model which has learnt nothing yet.
            let first_sight = (self.plan.late_steps().start > 0).then_some(late_sums);
            evaluation.baselines = merged.baselines(&self.data.schema, first_sight);
        }
        Ok(evaluation)
    }

    async fn score_all(
        &mut self,
        servers: &Servers,
        (version, epochs): (u64, u64),
        (split, minibatches): (&Split, u64),
    ) -> Result<MetricState> {
        self.job.set_activity("evaluating");
        let mut records = TASK_RECORDS.max(split.block_records());
        if self.job.order.predicts {
            records = records.min(TASK_OUTPUTS.div_ceil(self.data.schema.outputs() as u64));
        }
        let runs = runs(0..minibatches, records.div_ceil(self.plan.minibatch_size));
        let tasks = runs.map(|minibatches| Task::Evaluate { version, epochs, minibatches });
        self.run_tasks(servers, tasks).await?;
        Ok(self.take_scores())
    }

    fn take_scores(&self) -> MetricState {
        self.job.update(|state| std::mem::take(&mut state.scores)).into_merged()
    }
}
