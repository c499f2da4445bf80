//! The `train` lines of `metrics.jsonl`.

use std::time::{Duration, Instant};

use gradhive_core::{Applied, Result};
use gradhive_model::internal::ModelSpec;
use gradhive_rpc::proto::Staleness;
use gradhive_storage::{MetricsLine, TrainLine, time_now};

use super::Driver;
use crate::cluster::Reading;
use crate::meter::Mark;

const SHORTEST_PERIOD: Duration = Duration::from_secs(5);
/// A period is at least this part of the time so far, so that a year takes some 10,000 lines.
const PERIODS: u32 = 1000;

/// Where the servers stood at the last line, or at the last cut.
pub(super) struct Period {
    start: Mark,
    records: u64,
    staleness: Staleness,
}

impl Period {
    pub(super) fn new(applied: &Applied, reading: &Reading) -> Self {
        Self {
            start: Mark::new(applied, Instant::now()),
            records: applied.records,
            staleness: reading.staleness,
        }
    }

    pub(super) fn is_over(&self, job_elapsed: Duration) -> bool {
        self.start.at.elapsed() >= SHORTEST_PERIOD.max(job_elapsed / PERIODS)
    }
}

/// That of the largest dense tensor, or with none of the first table.
fn base_rate(spec: &ModelSpec) -> Option<f64> {
    let trained = spec
        .tensors
        .iter()
        .filter_map(|tensor| Some((tensor.values(), tensor.optimizer.as_ref()?)));
    let largest = trained.max_by_key(|&(values, _)| values).map(|(_, optimizer)| optimizer);
    Some(largest.or_else(|| spec.tables.first()?.optimizer.as_ref())?.learning_rate)
}

impl Driver<'_> {
    /// Ends `period` with a line, unless nothing was trained in it.
    pub(super) fn report_training(
        &self,
        period: &mut Period,
        reading: &Reading,
        rate_scale: f64,
    ) -> Result<()> {
        let applied = &reading.least;
        let Some(loss) = period.start.loss_until(applied) else { return Ok(()) };
        let ended = std::mem::replace(period, Period::new(applied, reading));
        let (records, time) =
            (applied.records.saturating_sub(ended.records), period.start.at - ended.start.at);
        let pushes = reading.staleness.pushes.saturating_sub(ended.staleness.pushes);
        let stale_steps = reading.staleness.steps.saturating_sub(ended.staleness.steps);
        let factor = rate_scale * self.spec.schedule.factor(applied.version() - 1, &self.plan);
        let tables = self.spec.tables.iter().map(|table| table.name.clone());
        self.job.record(MetricsLine::Train(TrainLine {
            elapsed_s: self.job.elapsed().as_secs_f64(),
            time: Some(time_now()),
            model_version: applied.version(),
            records_trained: applied.records,
            loss,
            samples_per_s: self.meter.samples_per_s(),
            recent_samples_per_s: Some(records as f64 / time.as_secs_f64()),
            learning_rate_factor: factor,
            learning_rate: base_rate(&self.spec).map(|rate| rate * factor),
            staleness: (pushes > 0).then(|| stale_steps as f64 / pushes as f64),
            table_rows: tables.zip(reading.rows.iter().copied()).collect(),
        }))
    }
}
