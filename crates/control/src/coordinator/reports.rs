//! The `train` lines of `metrics.jsonl`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gradhive_core::stream::Lag;
use gradhive_core::{Applied, Plan};
use gradhive_model::spec::ModelSpec;
use gradhive_storage::{MetricsLine, TrainLine};

use super::job::Job;
use super::meter::Mark;
use super::position::Position;
use crate::requests::StoreOp;

const SHORTEST_PERIOD: Duration = Duration::from_secs(5);
/// A period is at least this part of the time so far, so that a year takes some 10,000 lines.
const PERIODS: u32 = 1000;
/// A job gets about this many lines or more, however short it is, so that its loss makes a curve.
const FEWEST_LINES: u64 = 50;

/// The time since the last line, or the last cut, and where the servers stood then.
#[derive(Debug)]
struct Period {
    start: Mark,
    version: u64,
    records: u64,
    pushes: u64,
    stale_steps: u64,
}

impl Period {
    fn new(applied: &Applied, position: &Position, now: Instant) -> Self {
        let Position { pushes, stale_steps, .. } = *position;
        let (version, records) = (applied.version(), applied.records);
        Self { start: Mark::new(applied, now), version, records, pushes, stale_steps }
    }
}

/// Makes the lines for the training up to one cut, or for a stream up to the next recovery.
#[derive(Debug)]
pub(super) struct Reports {
    period: Period,
    spec: Arc<ModelSpec>,
    plan: Plan,
}

impl Reports {
    pub(super) fn new(
        (spec, plan): (&Arc<ModelSpec>, Plan),
        position: &Position,
        now: Instant,
    ) -> Self {
        Self { period: Period::new(&position.least, position, now), spec: spec.clone(), plan }
    }

    /// The step at which the next line is due, unless time calls for it sooner.
    pub(super) fn due_at(&self) -> u64 {
        self.period.version.saturating_add(self.plan.steps().div_ceil(FEWEST_LINES))
    }

    /// Adds a line if one is due at the servers' `position`, as it is when they have reached the cut.
    pub(super) fn note(&mut self, job: &mut Job, position: &Position, is_at_cut: bool) {
        // A stream's old lines are thinned out instead, since its latest matter most.
        let share = if self.plan.is_endless() { Duration::ZERO } else { job.elapsed() / PERIODS };
        let (now, longest) = (job.clock.real, SHORTEST_PERIOD.max(share));
        let is_due = position.least.version() >= self.due_at();
        if is_at_cut || is_due || now - self.period.start.at >= longest {
            self.add_line(job, position);
        }
    }

    /// Ends the period with a line and begins the next, unless nothing was trained in it.
    fn add_line(&mut self, job: &mut Job, position: &Position) {
        let (applied, now) = (&position.least, job.clock.real);
        let Some(loss) = self.period.start.loss_until(applied) else { return };
        let ended = std::mem::replace(&mut self.period, Period::new(applied, position, now));
        let records = applied.records.saturating_sub(ended.records);
        let pushes = position.pushes.saturating_sub(ended.pushes);
        let stale_steps = position.stale_steps.saturating_sub(ended.stale_steps);
        let scheduled = self.spec.schedule.factor(applied.version() - 1, &self.plan);
        let factor = job.journal.decisions.rate_scale * scheduled;
        let tables = self.spec.tables.iter().map(|table| table.name.clone());
        let lag = job.progress.stream.as_ref().and_then(|stream| stream.lag);
        let line = TrainLine {
            elapsed_s: job.elapsed().as_secs_f64(),
            time: Some(job.time_s()),
            model_version: applied.version(),
            records_trained: applied.records,
            loss,
            samples_per_s: job.progress.samples_per_s,
            recent_samples_per_s: Some(records as f64 / (now - ended.start.at).as_secs_f64()),
            learning_rate_factor: factor,
            learning_rate: base_rate(&self.spec).map(|rate| rate * factor),
            staleness: (pushes > 0).then(|| stale_steps as f64 / pushes as f64),
            table_rows: tables.zip(position.rows.iter().copied()).collect(),
            lag_records: lag.and_then(Lag::records),
            lag_files: lag.and_then(Lag::files),
        };
        job.outbox.store_in_background(StoreOp::AddMetrics(vec![MetricsLine::Train(line)]));
    }
}

/// The learning rate of the largest dense tensor, or if there is none, of the first table.
fn base_rate(spec: &ModelSpec) -> Option<f64> {
    let trained = spec
        .tensors
        .iter()
        .filter_map(|tensor| Some((tensor.values(), tensor.optimizer.as_ref()?)));
    let largest = trained.max_by_key(|&(values, _)| values).map(|(_, optimizer)| optimizer);
    Some(largest.or_else(|| spec.tables.first()?.optimizer.as_ref())?.learning_rate)
}
