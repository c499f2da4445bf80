//! Has the workers train up to the next cut.
//!
//! A *cut* is a step at which the job holds still: the servers refuse pushes beyond it. Cuts fall at the
//! end of each epoch, at each evaluation, every `--checkpoint-steps`, at the end of each of a stream's segments, and at the job's end. The servers
//! say when one has been reached. The workers' reports only free them for other tasks.

use gradhive_core::Task;

use super::blame::Death;
use super::job::Job;
use super::position::Position;
use super::reports::Reports;
use super::run::Run;
use super::runs::{runs, tapered};
use super::status::Activity;
use crate::cluster::Policy;
use crate::outbox::{Attempt, Pending};
use crate::requests::{Call, Observation};

#[derive(Debug)]
pub(super) struct Training {
    cut: u64,
    reports: Reports,
    state: State,
}

#[derive(Debug)]
enum State {
    /// Lets the servers, which are at this position, take pushes up to the cut.
    Advancing(Position, Pending<()>),
    /// Polls the servers. It holds the deaths of workers that were noticed before this poll, whose
    /// answer shows which minibatch each was on.
    Watching(Vec<Death>, Pending<Observation>),
}

impl Training {
    pub(super) fn begin(job: &mut Job, run: &mut Run, position: Position) -> Self {
        // Servers that an earlier master had advanced may be anywhere before that master's cut.
        let from = position.floor().max(position.anywhere.end().saturating_sub(1));
        let (mut cut, rate_scale) = (cut_after(job, run, from), job.journal.decisions.rate_scale);
        if let Some(stream) = &mut run.stream {
            cut = stream.begin_training(job, from..cut);
        }
        job.set_activity(Activity::Training);
        run.meter.resume(job.clock.real);
        let advancing =
            job.outbox.call_all(run.placement(), Call::Advance { limit: cut, rate_scale });
        let reports = Reports::new((&run.spec, run.data.plan), &position, job.clock.real);
        Self { cut, reports, state: State::Advancing(position, advancing) }
    }

    /// Gives the servers' position once they are all at the cut.
    pub(super) fn advance(&mut self, job: &mut Job, run: &mut Run) -> Attempt<Position> {
        loop {
            match &mut self.state {
                State::Advancing(position, advancing) => {
                    job.outbox.answers(advancing)?;
                    let (tasks, policy) = tasks(job, run, position, self.cut);
                    job.assign(tasks, policy);
                }
                // After a death the servers are polled again at once. When another worker has applied
                // that minibatch, they no longer show which one the dead worker was on.
                State::Watching(deaths, _)
                    if deaths.is_empty() && !job.open_losses.workers.is_empty() => {}
                State::Watching(deaths, watching) => {
                    let position =
                        Position::observed(job.outbox.answers(watching)?, run.placement());
                    run.observe(job, &position);
                    run.assign_blame(job, std::mem::take(deaths), Some(&position))?;
                    if run.stream.is_none() {
                        self.reports.note(job, &position, position.least.version() == self.cut);
                    }
                    if position.floor() >= self.cut {
                        return Ok(position);
                    }
                    run.checkpoint_if_due(job);
                }
            }
            self.state = self.watch(job, run);
        }
    }

    fn watch(&self, job: &mut Job, run: &Run) -> State {
        let deaths = std::mem::take(&mut job.open_losses.workers);
        let await_version = match () {
            () if !deaths.is_empty() => 0,
            // The meter starts from the first step, so that start-up isn't counted as slowness.
            () if !run.meter.is_warm() => self.cut.min(run.meter.latest().version() + 1),
            () => self.cut.min(self.reports.due_at().max(run.meter.latest().version() + 1)),
        };
        State::Watching(
            deaths,
            job.outbox.call_all(run.placement(), Call::Observe { await_version }),
        )
    }
}

fn cut_after(job: &Job, run: &Run, step: u64) -> u64 {
    let plan = &run.data.plan;
    let planned = plan.cut_after(step).map_or(plan.steps(), |cut| cut.step);
    let period = job.config.settings.checkpoint_steps.unwrap_or(u64::MAX);
    planned.min((step / period + 1).saturating_mul(period))
}

/// The tasks that take servers at `position` to `cut`.
fn tasks(job: &Job, run: &Run, position: &Position, cut: u64) -> (Vec<Task>, Policy) {
    let (settings, plan, start) = (&job.config.settings, &run.data.plan, position.floor());
    if !settings.use_async {
        let lanes = (0..plan.lanes).map(|lane| Task::Train { lane, steps: start..cut });
        return (lanes.collect(), Policy::Lanes);
    }
    let runs = if let Some(records) = settings.records_per_task {
        let len = records.div_ceil(plan.minibatch_size);
        position.lacking(cut).flat_map(|steps| runs(steps, len)).collect()
    } else {
        // A whole window is cheapest to read, but every worker should get a few tasks.
        let window = run.data.training.as_ref().map_or(1, |split| split.window_minibatches);
        let workers = job.members.scheduler.workers().max(job.members.wanted.workers as usize);
        let len = window.min((cut - start).div_ceil(4 * workers as u64));
        tapered(position.lacking(cut), len, workers)
    };
    (runs.into_iter().map(|steps| Task::Train { lane: 0, steps }).collect(), Policy::Queue)
}
