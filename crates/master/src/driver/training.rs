//! Trains and evaluates from cut to cut, from wherever the servers stand, and exports.

use std::ops::Range;
use std::time::{Duration, Instant};

use gradhive_core::{Error, MinibatchId, Result, Task};
use gradhive_data::Split;
use gradhive_rpc::Servers;
use gradhive_storage::{Evaluation, EventKind, Export, MetricsLine, time_now};

use super::Driver;
use super::checkpoints::Urgency;
use super::reports::Period;
use super::runs::{runs, tapered};
use crate::attempts::STRIKES;
use crate::cluster::{self, Reading};
use crate::job::State;
use crate::scheduler::Dealing;
use crate::{describe, export};

/// Between looks at a checkpoint being written, while workers evaluate.
const POLL: Duration = Duration::from_millis(100);
/// Of a minibatch that kills workers. The log names them all.
const ROWS_NAMED: usize = 12;

impl Driver<'_> {
    pub(super) async fn train(&mut self, servers: &mut Servers) -> Result<String> {
        let mut reading = cluster::observe(servers, 0).await?;
        loop {
            let (version, furthest) = (reading.floor(), reading.anywhere.end());
            if version == furthest && version > 0 {
                self.at_cut(servers, version).await?;
                if let Some(cause) = self.ending(version) {
                    return self.finish(servers, version).await.map(|()| cause);
                }
            }
            reading = self
                .train_until(
                    servers,
                    reading,
                    self.cut_after(version.max(furthest.saturating_sub(1))),
                )
                .await?;
        }
    }

    /// The first scheduled cut after `step`.
    fn cut_after(&self, step: u64) -> u64 {
        let planned = self.plan.cut_after(step).map_or(self.plan.steps(), |cut| cut.step);
        let period = self.job.settings().checkpoint_steps.unwrap_or(u64::MAX);
        planned.min((step / period + 1).saturating_mul(period))
    }

    fn ending(&self, version: u64) -> Option<String> {
        if version >= self.plan.steps() {
            return Some(format!("finished {version} steps"));
        }
        self.judge
            .stops(&self.decisions())
            .map(|metric| format!("stopped early, as {metric} no longer improved"))
    }

    /// Does what is scheduled at `version` and has not been done.
    async fn at_cut(&mut self, servers: &Servers, version: u64) -> Result<()> {
        let job = self.job;
        let evaluates = self
            .plan
            .cut_after(version - 1)
            .is_some_and(|cut| cut.step == version && cut.evaluates);
        if evaluates
            && self.data.validation.is_some()
            && self.decisions().judged_version() < version
        {
            let evaluation = self.evaluate(servers, version, self.plan.epoch_of(version)).await?;
            self.warn_of_skew(&evaluation.skew);
            self.judge_and_record(evaluation)?;
        }
        let is_needed = self.ending(version).is_some()
            || self.best_version(&self.decisions()) == Some(version)
            || job.settings().checkpoint_steps.is_some_and(|period| version.is_multiple_of(period));
        if is_needed || version.is_multiple_of(self.plan.epoch_steps()) {
            self.checkpoint(servers, if is_needed { Urgency::Needed } else { Urgency::Routine })
                .await?;
        }
        // Its writer may be lost with no rollback, and then this version would never come again.
        if is_needed && job.settings().is_allreduce() {
            self.complete_checkpoint(servers, true).await?;
        }
        job.persist()
    }

    fn judge_and_record(&self, evaluation: Evaluation) -> Result<()> {
        let (job, Evaluation { model_version, records, metrics, .. }) =
            (self.job, evaluation.clone());
        let scores = describe::metrics(&metrics);
        let (elapsed_s, epochs) = (job.elapsed().as_secs_f64(), self.plan.epoch_of(model_version));
        job.record(MetricsLine::Evaluation {
            elapsed_s,
            time: Some(time_now()),
            model_version,
            epochs,
            records,
            metrics,
        })?;
        if let Some(name) = self.judge.undefined(&evaluation) {
            job.tell(format!("warning: `{name}` is undefined on this data, so the loss decides"));
        }
        let verdict = job.journal(|journal| self.judge.judge(&mut journal.decisions, evaluation));
        let (decisions, epoch) = (self.decisions(), self.plan.epoch_of(model_version - 1) + 1);
        let mark =
            if verdict.best && self.best_version(&decisions).is_some() { " (best)" } else { "" };
        job.tell_as(
            EventKind::Evaluation,
            format!("epoch {epoch}, step {model_version}: {scores}{mark}"),
        );
        if verdict.lowered_rate && self.ending(model_version).is_none() {
            job.tell(format!("the learning rate is now {:.1e} of its start", decisions.rate_scale));
        }
        Ok(())
    }

    /// Trains until every server is at `cut`. The servers decide that, not the workers' reports.
    async fn train_until(
        &mut self,
        servers: &Servers,
        mut reading: Reading,
        cut: u64,
    ) -> Result<Reading> {
        let (job, rate_scale) = (self.job, self.decisions().rate_scale);
        job.set_activity("training");
        self.meter.resume(Instant::now());
        cluster::advance(servers, cut, rate_scale).await?;
        let (tasks, dealing) = self.training_tasks(&reading, cut);
        job.update(|state| state.scheduler.begin(tasks, dealing, Instant::now()));

        let mut period = Period::new(self.meter.latest(), &reading);
        while reading.floor() < cut {
            let awaited =
                if self.meter.is_warm() { cut } else { self.meter.latest().version() + 1 };
            let deaths = job.update(|state| std::mem::take(&mut state.deaths));
            // The servers show what a worker died on only until another has gone past it, so a
            // death cuts the wait short.
            let awaited = if deaths.is_empty() { awaited.min(cut) } else { 0 };
            let death = job.until(|state| (!state.deaths.is_empty()).then_some(()));
            reading = tokio::select! {
                reading = cluster::observe(servers, awaited) => reading?,
                () = death, if deaths.is_empty() => continue,
            };
            self.meter.observe(reading.least.clone(), Instant::now());
            self.publish();
            self.blame.acquit(&reading);
            self.assign_blame(deaths, &reading)?;

            if reading.least.version() == cut || period.is_over(job.elapsed()) {
                self.report_training(&mut period, &reading, rate_scale)?;
            }
            if self.complete_checkpoint(servers, false).await?
                && Instant::now() >= self.save_at
                && reading.floor() < cut
            {
                self.checkpoint(servers, Urgency::Routine).await?;
            }
        }
        Ok(reading)
    }

    fn training_tasks(&self, reading: &Reading, cut: u64) -> (Vec<Task>, Dealing) {
        let (settings, start) = (self.job.settings(), reading.floor());
        if !settings.use_async {
            let lanes = (0..self.plan.lanes).map(|lane| Task::Train { lane, steps: start..cut });
            return (lanes.collect(), Dealing::Lanes);
        }
        let lacking = reading.lacking(cut).into_iter().map(|(start, end)| start..end);
        let tasks = if let Some(records) = settings.records_per_task {
            let len = records.div_ceil(self.plan.minibatch_size);
            lacking.flat_map(|steps| runs(steps, len)).collect()
        } else {
            // A whole window is cheapest to read, but every worker should get a few tasks.
            let window = self
                .data
                .training
                .as_ref()
                .map_or(1, |split| split.order(&self.data.schema).task_minibatches());
            let workers = self
                .job
                .read(|state| state.scheduler.workers().max(state.wanted.num_workers as usize));
            tapered(lacking, window.min((cut - start).div_ceil(4 * workers as u64)), workers)
        };
        (tasks.into_iter().map(|steps| Task::Train { lane: 0, steps }).collect(), Dealing::Queue)
    }

    pub(super) fn publish(&self) {
        let (job, meter) = (self.job, &self.meter);
        let (version, records) = (meter.latest().version(), meter.latest().records);
        let epoch = self.plan.epoch_of(version.saturating_sub(1)) + 1;
        if meter.is_warm() {
            job.journal(|journal| *journal.startup_s.get_or_insert(job.elapsed().as_secs_f64()));
        }
        job.update(|State { progress, summary, .. }| {
            (progress.model_version, progress.records_trained, progress.epoch) =
                (version, records, epoch);
            (progress.loss, progress.samples_per_s) = (meter.loss(), meter.samples_per_s());
            (summary.model_version, summary.records_trained) = (version, records);
            summary.samples_per_s = meter.samples_per_s();
        });
    }

    /// Fails the job if some work has killed its last allowed worker.
    pub(super) fn assign_blame(
        &mut self,
        deaths: Vec<crate::attempts::Death>,
        reading: &Reading,
    ) -> Result<()> {
        let now = Instant::now();
        for death in deaths {
            let Some(task) = self.blame.charge(&death, (reading, now), &self.plan) else {
                continue;
            };
            let rows = |split: &Option<Split>, id: u64| {
                let mut reader =
                    split.as_ref().expect("its task was dealt").reader(&self.data.schema);
                tracing::error!(
                    "minibatch {id} is {}",
                    reader.describe(MinibatchId(id), usize::MAX)
                );
                reader.describe(MinibatchId(id), ROWS_NAMED)
            };
            let work = match task {
                Task::Initialize => "the first weights".to_owned(),
                Task::Conclude { .. } => "the model's own metrics".to_owned(),
                Task::Compare { .. } => "the weights of the warm start".to_owned(),
                Task::Train { lane, steps } => {
                    let id = self
                        .plan
                        .minibatch(steps.start, lane)
                        .expect("only a minibatch is blamed")
                        .0;
                    format!("minibatch {id}, which is {}", rows(&self.data.training, id))
                }
                Task::Evaluate { .. } if self.data.validation.is_none() => {
                    "scoring the records of the last steps".to_owned()
                }
                Task::Evaluate { minibatches: Range { start, end }, .. } => format!(
                    "the validation data from {} through {}",
                    rows(&self.data.validation, start),
                    rows(&self.data.validation, end - 1)
                ),
            };
            return Err(Error::failed(format!(
                "{STRIKES} workers died on {work}; the last time, {}",
                death.cause
            )));
        }
        Ok(())
    }

    pub(super) async fn run_tasks(
        &mut self,
        servers: &Servers,
        tasks: impl IntoIterator<Item = Task>,
    ) -> Result<()> {
        let job = self.job;
        job.update(|state| {
            (state.scores, state.deaths) = Default::default();
            state.scheduler.begin(tasks, Dealing::Queue, Instant::now());
        });
        while tokio::time::timeout(POLL, job.until(|state| state.scheduler.is_done().then_some(())))
            .await
            .is_err()
        {
            self.assign_blame(
                job.update(|state| std::mem::take(&mut state.deaths)),
                &Reading::default(),
            )?;
            self.complete_checkpoint(servers, false).await?;
        }
        Ok(())
    }

    /// Exports the best model, or the last, once the last checkpoint is whole.
    async fn finish(&mut self, servers: &mut Servers, last: u64) -> Result<()> {
        let (job, decisions) = (self.job, self.decisions());
        let mut chosen = match self.data.validation {
            Some(_) => decisions.latest.clone(),
            None => Some(self.compare_on_late_steps(servers, last).await?),
        };
        job.set_activity("exporting");
        self.complete_checkpoint(servers, true).await?;
        if let Some(best) = self.best_version(&decisions).filter(|&best| best != last) {
            job.journal(|journal| journal.holders = None);
            job.persist()?;
            if self.load_version(servers, best).await? {
                chosen = decisions.best;
            } else {
                // It may have been exported before the job was given more epochs.
                let earlier = Export::find_whole(&job.folder.model())?;
                let Some(earlier) = earlier.filter(|old| old.manifest().model_version == best)
                else {
                    return Err(Error::failed(format!(
                        "the best model, of step {best}, can't be exported, since {} has no sound \
                         checkpoint of it; run the same command with --export last to export the \
                         model of step {last}, or train again in another --job-dir",
                        job.folder.path().display()
                    )));
                };
                earlier.verify()?;
                self.summarize(best, decisions.best);
                return Ok(());
            }
        }
        let version = chosen.as_ref().map_or(last, |evaluation| evaluation.model_version);
        export::save(job, &self.keepers(servers), self.manifest(version)).await?;
        self.summarize(version, chosen);
        Ok(())
    }

    fn summarize(&self, version: u64, evaluation: Option<Evaluation>) {
        self.job.update(|state| state.summary.exported_version = Some(version));
        self.report_scores(evaluation.unwrap_or_default());
    }

    async fn load_version(&mut self, servers: &mut Servers, version: u64) -> Result<bool> {
        let Some(id) = self.job.folder.checkpoints().at(version)? else { return Ok(false) };
        self.renew(servers)?;
        Ok(self.load_own(servers, id).await?.is_some())
    }
}
