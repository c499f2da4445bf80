//! The first phase: reads the data, and learns the model from the first workers.

use std::sync::Arc;

use gradhive_core::Error;
use gradhive_model::metrics::FixedMetric;

use super::job::Job;
use super::run::Run;
use super::status::Activity;
use super::watchdog::ConnectTimer;
use crate::config::Purpose;
use crate::outbox::{Attempt, Halt, Pending};
use crate::requests::{Bulk, DataInfo, StoreOp};
use crate::wording;

#[derive(Debug)]
pub(super) enum Starting {
    ReadingData(Pending<Arc<DataInfo>>),
    AwaitingWorkers(Arc<DataInfo>, ConnectTimer),
    /// Looks for metrics that can't vary on the validation data.
    CheckingMetrics(Option<Box<Run>>, Pending<Vec<FixedMetric>>),
}

impl Starting {
    pub(super) fn begin(job: &mut Job) -> Self {
        job.set_activity(Activity::ReadingData);
        Self::ReadingData(job.outbox.bulk(Bulk::ReadData))
    }

    pub(super) fn advance(&mut self, job: &mut Job) -> Attempt<Run> {
        loop {
            *self = match self {
                Self::ReadingData(reading) => {
                    let data = job.outbox.answer(reading)?;
                    job.admission.open(data.digest, data.code.clone());
                    job.summary.records_skipped = data.records_skipped;
                    if data.stream.is_none() {
                        job.progress.records_total = data.plan.total_records();
                        job.progress.epochs = data.plan.steps().div_ceil(data.plan.epoch_steps());
                    }
                    job.set_activity(Activity::WaitingForWorkers);
                    Self::AwaitingWorkers(data, ConnectTimer::start(job))
                }
                Self::AwaitingWorkers(data, timer) => {
                    let run = await_workers(job, data, timer)?;
                    // It is in the queue before anything that lets the job take a step.
                    if let Some(record) = job.admission.record(&job.config) {
                        job.outbox.store_in_background(StoreOp::WriteCode(record.into()));
                    }
                    // A job that has already trained goes on with the metrics that it began with.
                    let predicts = matches!(job.config.purpose, Purpose::Predict(_));
                    if predicts || job.progress.model_version > 0 {
                        return Ok(introduce(job, run));
                    }
                    let checking = job.outbox.bulk(Bulk::CheckMetrics(run.spec.metrics.clone()));
                    Self::CheckingMetrics(Some(run.into()), checking)
                }
                Self::CheckingMetrics(run, checking) => {
                    let fixed = job.outbox.answer(checking)?;
                    let mut run = *run.take().expect("the phase ends with this call");
                    run.findings.leave_out(job, (&run.data, &run.judge), fixed)?;
                    return Ok(introduce(job, run));
                }
            };
        }
    }
}

fn await_workers(job: &Job, data: &Arc<DataInfo>, timer: &mut ConnectTimer) -> Attempt<Run> {
    let (joined, wanted) = (job.members.scheduler.workers(), job.config.settings.min_workers);
    if let Some(mut spec) = job.admission.spec().filter(|_| joined >= wanted as usize).cloned() {
        if let Some(resumed) = &data.resumed_spec {
            Arc::make_mut(&mut spec).keep_defaults_of(resumed);
        }
        return Ok(Run::new(job, data.clone(), spec)?);
    }
    if !timer.has_run_out(job) {
        return Err(Halt::Waiting);
    }
    let usual = "check that they were started, their logs, and each --master-addr";
    let why = job.reconciler.cause_of_absence().unwrap_or(usual.to_owned());
    Err(Halt::Failed(Error::failed(format!(
        "gave up on workers ({joined} of {wanted} joined) after {}; {why}",
        job.config.connect_timeout
    ))))
}

/// Says how the job will train, unless an earlier master of the same command has.
fn introduce(job: &mut Job, run: Run) -> Run {
    if run.data.training.is_some() && job.config.predecessor.is_none() {
        let lines = wording::training(&job.config.settings, &run.data.plan);
        lines.into_iter().for_each(|line| job.outbox.tell(line));
    }
    run
}
