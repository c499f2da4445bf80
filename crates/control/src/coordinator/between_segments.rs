//! The two phases that only a stream has. Between them it goes through [`AtCut`](super::at_cut), as any job does.

use std::time::{Duration, Instant};

use gradhive_model::metrics::MetricState;
use gradhive_storage::{Evaluation, MetricsLine};

use super::evaluation::assign_conclusion;
use super::job::Job;
use super::position::Position;
use super::run::Run;
use super::status::Activity;
use super::stream::Stream;
use crate::outbox::{Attempt, Halt, wait_until};
use crate::requests::StoreOp;

/// A busy stream waits a little before most segments, which its status needn't show.
const NOTICEABLE: Duration = Duration::from_secs(1);

fn stream(run: &mut Run) -> &mut Stream {
    run.stream.as_mut().expect("only a stream has these phases")
}

/// Takes the workers' scores while no step is under way, and makes metrics of them if those are due.
#[derive(Debug)]
pub(super) struct Settling {
    position: Position,
    /// The sums over the window, while a worker makes the model's own metrics of them.
    totals: Option<Box<MetricState>>,
}

impl Settling {
    pub(super) fn new(position: Position) -> Self {
        Self { position, totals: None }
    }

    pub(super) fn advance(&mut self, job: &mut Job, run: &mut Run) -> Attempt<Position> {
        if let Some(stream) = &mut run.stream {
            stream.come_to_rest(job, &self.position, &run.checkpoints);
        }
        // A job that has no worker can still be stopped.
        if job.members.scheduler.workers() > 0 {
            run.await_tasks(job)?;
        }
        let results = std::mem::take(&mut job.results);
        stream(run).window.add(results.first_sight);
        let totals = match self.totals.take() {
            Some(mut totals) => {
                totals.merge(&results.scores.into_merged());
                Some(*totals)
            }
            None if stream(run).is_evaluation_due(job) => {
                let totals = stream(run).window.take_totals(job.now());
                if !totals.own_sums.is_empty() {
                    assign_conclusion(job, &totals);
                    self.totals = Some(totals.into());
                    return self.advance(job, run);
                }
                Some(totals)
            }
            None => None,
        };
        totals.into_iter().for_each(|totals| record(job, run, totals, self.position.floor()));
        Ok(std::mem::take(&mut self.position))
    }
}

fn record(job: &mut Job, run: &Run, totals: MetricState, model_version: u64) {
    let (schema, records) = (&*run.data.schema, totals.records);
    let baselines = totals.baselines(schema, None);
    let mut metrics = totals.values(schema, &run.spec.metrics);
    metrics.retain(|name, _| !run.findings.is_left_out(name));
    let line = MetricsLine::Evaluation {
        elapsed_s: job.elapsed().as_secs_f64(),
        time: Some(job.time_s()),
        model_version,
        epochs: 0,
        records,
        metrics: metrics.clone(),
    };
    job.outbox.store_in_background(StoreOp::AddMetrics(vec![line]));
    job.outbox.store_in_background(StoreOp::ThinMetrics);
    job.journal.decisions.latest =
        Some(Evaluation { model_version, records, metrics, baselines, ..Evaluation::default() });
}

/// Waits for the next step's records.
#[derive(Debug)]
pub(super) struct AwaitingRecords {
    position: Position,
    since: Instant,
}

/// What ended the wait.
pub(super) enum Awaited {
    Records,
    /// Metrics are due, or the job is to finish.
    Other,
}

impl AwaitingRecords {
    pub(super) fn new(job: &Job, position: Position) -> Self {
        Self { position, since: job.now() }
    }

    pub(super) fn advance(&mut self, job: &mut Job, run: &mut Run) -> Attempt<(Position, Awaited)> {
        run.checkpoint_if_due(job);
        let (stream, step) = (stream(run), self.position.floor());
        stream.report(job, &self.position);
        let awaited = if stream.may_train(step) {
            job.sync_journal()?;
            Awaited::Records
        } else if stream.is_still(&self.position) {
            if job.now() - self.since >= NOTICEABLE {
                job.set_activity(Activity::WaitingForRecords);
            }
            wait_until(
                stream.is_evaluation_due(job) || stream.reason_to_finish(job, step).is_some(),
            )?;
            Awaited::Other
        } else {
            return Err(Halt::Waiting);
        };
        Ok((std::mem::take(&mut self.position), awaited))
    }
}
