//! Has the workers score the servers' model, and joins their results.

use gradhive_core::{EVALUATION_TASK_RECORDS, Task};
use gradhive_model::metrics::{MetricState, Skew};
use gradhive_storage::Evaluation;

use super::job::Job;
use super::run::Run;
use super::runs::runs;
use super::status::Activity;
use crate::cluster::Policy;
use crate::config::Purpose;
use crate::outbox::Attempt;
use crate::requests::SplitInfo;

/// Bounds the predictions in one report.
const TASK_OUTPUTS: u64 = 1 << 22;

/// An evaluation on the validation data.
#[derive(Debug)]
pub(super) struct Evaluating {
    version: u64,
    epochs: u64,
    /// The sums over all the data, while a worker makes the model's own metrics of them.
    totals: Option<Box<MetricState>>,
}

impl Evaluating {
    /// Begins to score the servers' `version`, which has been trained for `epochs`.
    pub(super) fn validation(job: &mut Job, run: &Run, version: u64, epochs: u64) -> Self {
        let split = validation_data(run);
        assign_scoring(job, run, (version, epochs), (split, split.minibatches));
        Self { version, epochs, totals: None }
    }

    pub(super) fn advance(&mut self, job: &mut Job, run: &mut Run) -> Attempt<Evaluation> {
        let mut scores = await_scores(job, run)?;
        if let Some(mut totals) = self.totals.take() {
            totals.merge(&scores);
            scores = *totals;
        } else if !scores.own_sums.is_empty() {
            assign_conclusion(job, &scores);
            self.totals = Some(scores.into());
            return self.advance(job, run);
        }
        let (schema, split, records) = (&*run.data.schema, validation_data(run), scores.records);
        let ranges = (&split.out_of_range, split.records);
        let skew = Skew::new((schema, &run.spec.tables, self.epochs), &scores.ids, ranges);
        let baselines = scores.baselines(schema, None);
        let mut metrics = scores.values(schema, &run.spec.metrics);
        metrics.retain(|name, _| !run.findings.is_left_out(name));
        Ok(Evaluation { model_version: self.version, records, metrics, skew, baselines })
    }
}

/// Has a worker make the model's own metrics of `totals`, since only a worker has their code.
pub(super) fn assign_conclusion(job: &mut Job, totals: &MetricState) {
    let bits = |sums: &Vec<f64>| sums.iter().map(|sum| sum.to_bits()).collect();
    job.assign(
        [Task::Conclude { sums: totals.own_sums.iter().map(bits).collect() }],
        Policy::Queue,
    );
}

fn validation_data(run: &Run) -> &SplitInfo {
    run.data.validation.as_ref().expect("only a job with validation data evaluates")
}

/// Has the workers score the first `minibatches` of a split.
pub(super) fn assign_scoring(
    job: &mut Job,
    run: &Run,
    (version, epochs): (u64, u64),
    (split, minibatches): (&SplitInfo, u64),
) {
    let mut records = EVALUATION_TASK_RECORDS.max(split.block_records);
    if matches!(job.config.purpose, Purpose::Predict(_)) {
        records = records.min(TASK_OUTPUTS.div_ceil(run.data.schema.outputs() as u64));
    }
    let runs = runs(0..minibatches, records.div_ceil(run.data.plan.minibatch_size));
    job.assign(
        runs.map(|minibatches| Task::Evaluate { version, epochs, minibatches }),
        Policy::Queue,
    );
    job.set_activity(Activity::Evaluating);
}

/// The joined results of the present tasks, once all are done.
pub(super) fn await_scores(job: &mut Job, run: &mut Run) -> Attempt<MetricState> {
    run.await_tasks(job)?;
    Ok(std::mem::take(&mut job.results.scores).into_merged())
}
