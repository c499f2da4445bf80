//! Exports the best model, or the last, once the last checkpoint is complete.

use gradhive_core::{Error, Generation};
use gradhive_model::engine::Wanted;
use gradhive_storage::{CheckpointId, Evaluation};

use super::evaluation::{assign_scoring, await_scores};
use super::findings::report_scores;
use super::job::Job;
use super::loading::LoadingCheckpoint;
use super::position::Position;
use super::run::{Run, best_version};
use super::status::Activity;
use crate::outbox::{Attempt, Halt, Pending, wait_until};
use crate::requests::{Bulk, Call, Observation, StoreOp};

#[derive(Debug)]
pub(super) struct Finishing {
    /// Why training is over.
    reason: String,
    last_version: u64,
    /// The model to export, with its scores.
    chosen: Evaluation,
    state: State,
}

#[derive(Debug)]
enum State {
    /// A job with no validation data scores the records of its last steps, to compare its model with a
    /// constant. It has the sums of the loss that those steps had before they were trained on.
    ScoringLateSteps((f64, f64)),
    AwaitingCheckpoint,

    // If the best model is not the last, the servers are loaded with its checkpoint.
    /// Stores that the servers no longer hold the job, so that no successor adopts them.
    Journaling,
    Listing(Pending<Generation>, Pending<Vec<CheckpointId>>),
    LoadingBest(LoadingCheckpoint),
    /// With no sound checkpoint of it, it may still have been exported before the job was given more epochs.
    FindingExport(Pending<bool>),

    CountingRows(Pending<Observation>),
    Exporting(Pending<()>),
    /// Puts the files that have been written in place of any earlier export.
    Publishing(Pending<()>),
}

impl Finishing {
    pub(super) fn begin(job: &mut Job, run: &Run, position: &Position, reason: String) -> Self {
        let (last_version, plan) = (position.floor(), &run.data.plan);
        let is_scored = run.data.validation.is_some() || run.stream.is_some();
        let latest = job.journal.decisions.latest.clone().filter(|_| is_scored);
        let mut chosen = latest.unwrap_or_default();
        // A stream's scores are of its latest records, and not of one version.
        if run.data.validation.is_none() {
            chosen.model_version = last_version;
        }
        let mut state = State::AwaitingCheckpoint;
        if let (Some(split), false) = (&run.data.training, is_scored)
            && Wanted::for_metrics(&run.spec.metrics).predictions
        {
            let minibatches = plan.late_minibatches().len() as u64;
            assign_scoring(
                job,
                run,
                (last_version, plan.epoch_of(last_version)),
                (split, minibatches),
            );
            state = State::ScoringLateSteps(position.least.late_sums);
        }
        Self { reason, last_version, chosen, state }
    }

    pub(super) fn is_publishing(&self) -> bool {
        matches!(self.state, State::Publishing(_))
    }

    /// Gives the reason why the job is over, once its export is stored.
    pub(super) fn advance(&mut self, job: &mut Job, run: &mut Run) -> Attempt<String> {
        while let Some(next) = self.next_step(job, run)? {
            self.state = next;
        }
        job.summary.exported_version = Some(self.chosen.model_version);
        report_scores(job, &run.data, self.chosen.clone());
        Ok(self.reason.clone())
    }

    fn next_step(&mut self, job: &mut Job, run: &mut Run) -> Attempt<Option<State>> {
        let version = self.chosen.model_version;
        let find_export =
            |job: &mut Job| State::FindingExport(job.outbox.store(StoreOp::VerifyExport(version)));
        Ok(Some(match &mut self.state {
            State::ScoringLateSteps(late_sums) => {
                // The first step's loss is that of a model which has learnt nothing yet.
                let loss_before_training =
                    (run.data.plan.late_steps().start > 0).then_some(*late_sums);
                self.chosen.baselines =
                    await_scores(job, run)?.baselines(&run.data.schema, loss_before_training);
                State::AwaitingCheckpoint
            }
            State::AwaitingCheckpoint => {
                job.set_activity(Activity::Exporting);
                if run.stream.as_ref().is_some_and(|stream| !stream.has_published_all()) {
                    // What it publishes may need a checkpoint to build on, which a move would put off.
                    run.mover.interrupt();
                    run.checkpoint_if_due(job);
                    return Err(Halt::Waiting);
                }
                wait_until(run.checkpoints.is_idle())?;
                if let Some(why) = job.progress.stream.as_ref().and_then(|own| own.hold.clone()) {
                    job.outbox.tell(format!(
                        "warning: model/ gets the last step, which was not published, since {why}; until you run \
                         `gradhive publish --resume`, the job's folder stands for the checkpoint that is served"
                    ));
                }
                let decisions = &job.journal.decisions;
                let is_earlier =
                    best_version(job, decisions).is_some_and(|best| best != self.last_version);
                let Some(best) = decisions.best.clone().filter(|_| is_earlier) else {
                    return Ok(Some(count_rows(job, run)));
                };
                (self.chosen, job.journal.loaded) = (best, None);
                run.suspend(job);
                State::Journaling
            }

            State::Journaling => {
                job.sync_journal()?;
                let claiming = job.outbox.store(StoreOp::ClaimGeneration);
                State::Listing(claiming, job.outbox.store(StoreOp::ListCheckpoints))
            }
            State::Listing(claiming, listing) => {
                let (generation, mut all) =
                    (job.outbox.answer(claiming)?, job.outbox.answer(listing)?);
                run.place(generation);
                all.retain(|id| id.version <= version);
                let has_best = all.last().is_some_and(|id| id.version == version);
                match has_best.then(|| LoadingCheckpoint::begin(job, &all)).flatten() {
                    Some(loading) => State::LoadingBest(loading),
                    None => find_export(job),
                }
            }
            State::LoadingBest(loading) => match loading.advance(job, run)? {
                Some(_) => count_rows(job, run),
                None => find_export(job),
            },
            State::FindingExport(finding) => {
                if job.outbox.answer(finding)? {
                    return Ok(None);
                }
                return Err(Error::failed(format!(
                    "the best model, of step {version}, can't be exported, since {} has no sound \
                     checkpoint of it; run the same command with --export last to export the \
                     model of step {}, or train again in another --job-dir",
                    job.config.folder().path().display(),
                    self.last_version
                ))
                .into());
            }

            State::CountingRows(counting) => {
                let Position { rows: table_rows, waiting_ids, .. } =
                    Position::observed(job.outbox.answers(counting)?, run.placement());
                let names = run.spec.tables.iter().map(|table| table.name.clone());
                job.summary.table_rows = names.clone().zip(table_rows.iter().copied()).collect();
                job.summary.table_waiting_ids =
                    names.zip(waiting_ids).filter(|(_, ids)| *ids > 0).collect();
                let (from, spec) = (run.placement().primaries(), run.spec.clone());
                State::Exporting(job.outbox.bulk(Bulk::Export { from, spec, version, table_rows }))
            }
            State::Exporting(exporting) => {
                job.outbox.answer(exporting)?;
                let manifest = run.manifest(job, version).into();
                State::Publishing(job.outbox.store(StoreOp::PublishExport(manifest)))
            }
            State::Publishing(publishing) => return job.outbox.answer(publishing).map(|()| None),
        }))
    }
}

fn count_rows(job: &mut Job, run: &Run) -> State {
    let observe = Call::Observe { await_version: 0 };
    State::CountingRows(job.outbox.call_all(&run.placement().primaries(), observe))
}
