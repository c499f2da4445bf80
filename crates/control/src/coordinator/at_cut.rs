//! Does what is scheduled at a cut and has not been done: an evaluation, and a checkpoint.
//!
//! The journal is stored before the servers may go past the cut. So a successor that adopts them finds
//! every decision that their later steps depend on.

use gradhive_storage::{Evaluation, EventKind, MetricsLine};

use super::checkpoints::AfterSave;
use super::evaluation::Evaluating;
use super::job::Job;
use super::position::Position;
use super::run::{Run, best_version};
use crate::outbox::{Attempt, wait_until};
use crate::requests::StoreOp;
use crate::wording;

#[derive(Debug)]
pub(super) struct AtCut {
    position: Position,
    state: State,
}

#[derive(Debug)]
enum State {
    Evaluating(Evaluating),
    AwaitingReview,
    /// Begins a checkpoint if one is called for, once the last has got far enough.
    BeginningCheckpoint,
    AwaitingCheckpoint {
        was_needed: bool,
    },
}

/// Whether training goes on after a cut.
pub(super) enum AfterCut {
    GoOn,
    /// It is over, for this reason.
    Finish(String),
}

impl AtCut {
    pub(super) fn begin(job: &mut Job, run: &Run, position: Position) -> Self {
        let (version, plan) = (position.floor(), &run.data.plan);
        let is_scheduled = plan
            .cut_after(version.saturating_sub(1))
            .is_some_and(|cut| cut.step == version && cut.evaluates);
        let is_judged = job.journal.decisions.judged_version() >= version;
        let state = match is_scheduled && !is_judged && run.data.validation.is_some() {
            true => {
                State::Evaluating(Evaluating::validation(job, run, version, plan.epoch_of(version)))
            }
            false => State::AwaitingReview,
        };
        // A callback's answer isn't stored, so a job that goes on from here asks for it again.
        let latest = job.journal.decisions.latest.clone();
        if let Some(latest) = latest.filter(|_| is_judged) {
            job.reviewer.submit(latest);
        }
        Self { position, state }
    }

    pub(super) fn advance(
        &mut self,
        job: &mut Job,
        run: &mut Run,
    ) -> Attempt<(Position, AfterCut)> {
        let version = self.position.floor();
        if let State::Evaluating(evaluating) = &mut self.state {
            let evaluation = evaluating.advance(job, run)?;
            run.findings.warn_of_skew(job, &evaluation.skew);
            job.reviewer.submit(evaluation.clone());
            judge(job, run, evaluation);
            self.state = State::AwaitingReview;
        }
        if let State::AwaitingReview = self.state {
            let now = job.now();
            wait_until(job.reviewer.lets_pass(version, now))?;
            self.state = State::BeginningCheckpoint;
        }
        let is_needed = needs_checkpoint(job, run, version);
        // A stream may run dry or be stopped while it waits here, and must not end without its checkpoint.
        if is_needed && matches!(self.state, State::AwaitingCheckpoint { was_needed: false }) {
            self.state = State::BeginningCheckpoint;
        }
        if let State::BeginningCheckpoint = self.state {
            wait_until(if is_needed {
                run.checkpoints.is_idle()
            } else {
                !run.checkpoints.is_pausing()
            })?;
            // The one at an epoch's end is left out if the last is still being written.
            let ends_epoch = version.is_multiple_of(run.data.plan.epoch_steps());
            if is_needed || (ends_epoch && run.checkpoints.is_idle()) {
                let placement = run.placement().clone();
                run.checkpoints.begin(job, &placement, AfterSave::Resume);
            }
            self.state = State::AwaitingCheckpoint { was_needed: is_needed };
        }
        // If a shard's only copy is lost while it writes, the job goes back and comes to this version
        // again. One of several can be lost with no rollback, so its checkpoint must be complete now.
        let (placement, only_copies) =
            (run.placement(), run.placement().backups().next().is_none());
        let must_complete = is_needed && (placement.is_on_workers() || !only_copies);
        wait_until(if must_complete {
            run.checkpoints.is_idle()
        } else {
            !run.checkpoints.is_pausing()
        })?;
        job.sync_journal()?;
        let verdict = reason_to_finish(job, run, version).map_or(AfterCut::GoOn, AfterCut::Finish);
        Ok((std::mem::take(&mut self.position), verdict))
    }
}

fn reason_to_finish(job: &Job, run: &Run, version: u64) -> Option<String> {
    if version >= run.data.plan.steps() {
        return Some(format!("finished {version} steps"));
    }
    if let Some(stream) = &run.stream {
        return stream.reason_to_finish(job, version);
    }
    if job.reviewer.stops_at(version) {
        return Some("stopped early, as its callback asked".to_owned());
    }
    let metric = run.judge.stops(&job.journal.decisions)?;
    Some(format!("stopped early, as {metric} no longer improved"))
}

/// Whether the job can't do without a checkpoint of `version`.
fn needs_checkpoint(job: &Job, run: &Run, version: u64) -> bool {
    reason_to_finish(job, run, version).is_some()
        || best_version(job, &job.journal.decisions) == Some(version)
        || job.config.settings.checkpoint_steps.is_some_and(|period| version.is_multiple_of(period))
}

/// Records an evaluation, and what it decides.
fn judge(job: &mut Job, run: &Run, evaluation: Evaluation) {
    let (version, plan) = (evaluation.model_version, &run.data.plan);
    let scores = wording::metrics(&evaluation.metrics);
    let line = MetricsLine::Evaluation {
        elapsed_s: job.elapsed().as_secs_f64(),
        time: Some(job.time_s()),
        model_version: version,
        epochs: plan.epoch_of(version),
        records: evaluation.records,
        metrics: evaluation.metrics.clone(),
    };
    job.outbox.store_in_background(StoreOp::AddMetrics(vec![line]));
    if let Some(name) = run.judge.undefined(&evaluation) {
        job.outbox
            .tell(format!("warning: `{name}` is undefined on this data, so the loss decides"));
    }
    let verdict = run.judge.judge(&mut job.journal.decisions, evaluation);
    let is_kept = verdict.best && best_version(job, &job.journal.decisions).is_some();
    let (epoch, mark) = (plan.epoch_of(version - 1) + 1, if is_kept { " (best)" } else { "" });
    job.outbox
        .tell_as(EventKind::Evaluation, format!("epoch {epoch}, step {version}: {scores}{mark}"));
    if verdict.lowered_rate && reason_to_finish(job, run, version).is_none() {
        let scale = job.journal.decisions.rate_scale;
        job.outbox.tell(format!("the learning rate is now {scale:.1e} of its start"));
    }
}
