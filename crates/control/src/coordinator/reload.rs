//! Loads the primaries afresh: from the latest sound checkpoint, or else with the model's first weights.

use std::sync::Arc;

use gradhive_core::{Applied, Generation, Task};
use gradhive_model::warm_start::Reshaping;
use gradhive_storage::{CheckpointId, Decisions};

use super::job::Job;
use super::loading::{Importing, LoadingCheckpoint, load_empty};
use super::run::Run;
use super::warm_start;
use crate::cluster::Policy;
use crate::outbox::{Attempt, Halt, Pending};
use crate::requests::{Bulk, Holding, Source, StoreOp};

#[derive(Debug)]
pub(super) struct Reloading {
    state: State,
    /// The model that a warm start takes its weights from.
    source: Option<Arc<Source>>,
    /// What to tell of the warm start, once it has been made.
    remarks: Vec<String>,
    loaded_in: Generation,
}

#[derive(Debug)]
enum State {
    Listing(Pending<Vec<CheckpointId>>),
    /// Tries the last of these. If it is damaged, the one before it is next.
    Loading(Vec<CheckpointId>, LoadingCheckpoint),

    // With no checkpoint, the job starts from step 0.
    OpeningSource(Pending<Arc<Source>>),
    Emptying(Pending<()>),
    /// Only a worker has the model's code, so a worker writes the first weights.
    Initializing,

    // A warm start then writes saved weights over those.
    /// If the features have changed, a worker finds which weights belong to which.
    Comparing,
    /// In a new generation, a worker that was thought dead can't write first weights over the saved ones.
    ClaimingGeneration(Vec<Reshaping>, Pending<Generation>),
    Adopting(Vec<Reshaping>, Pending<Holding>),
    Importing(Importing),

    /// Last come the tables that start from a file. These are left, and the last is being written.
    Pretraining(Vec<usize>, Pending<String>),
}

impl Reloading {
    pub(super) fn begin(job: &mut Job) -> Self {
        let state = State::Listing(job.outbox.store(StoreOp::ListCheckpoints));
        Self { state, source: None, remarks: Vec::new(), loaded_in: Generation(0) }
    }

    /// Gives the generation in which the primaries were loaded.
    pub(super) fn advance(&mut self, job: &mut Job, run: &mut Run) -> Attempt<Generation> {
        while let Some(next) = self.next_step(job, run)? {
            self.state = next;
        }
        Ok(self.loaded_in)
    }

    fn next_step(&mut self, job: &mut Job, run: &mut Run) -> Attempt<Option<State>> {
        Ok(Some(match &mut self.state {
            State::Listing(listing) => {
                let checkpoints = job.outbox.answer(listing)?;
                self.try_latest(job, run, checkpoints)
            }
            State::Loading(checkpoints, loading) => {
                let Some(contents) = loading.advance(job, run)? else {
                    let earlier = checkpoints[..checkpoints.len() - 1].to_vec();
                    return Ok(Some(self.try_latest(job, run, earlier)));
                };
                run.checkpoints.note_loaded(Some((contents.applied, contents.decisions.clone())));
                let before = std::mem::replace(&mut job.journal.decisions, contents.decisions);
                if let Some((state, before)) =
                    job.journal.decisions.stream.as_mut().zip(before.stream)
                {
                    super::stream::requeue_files(state, &before);
                }
                job.journal.prior_steps = contents.prior_steps;
                self.loaded_in = run.placement().generation;
                return Ok(None);
            }

            State::OpeningSource(opening) => {
                self.source = Some(job.outbox.answer(opening).map_err(of_warm_start)?);
                self.start_from_nothing(job, run)
            }
            State::Emptying(emptying) => {
                job.outbox.answers(emptying)?;
                job.members.serve(run.placement().primaries());
                job.assign([Task::Initialize], Policy::Queue);
                State::Initializing
            }
            State::Initializing => {
                run.await_tasks(job)?;
                let Some(source) = &self.source else {
                    return Ok(pretrain(job, run, self.pretrained(job, run)));
                };
                job.assign(warm_start::comparison(run, source), Policy::Queue);
                State::Comparing
            }

            State::Comparing => {
                run.await_tasks(job)?;
                let reshapings = std::mem::take(&mut job.results.reshapings);
                self.remarks = warm_start::check(job, run, self.source(), &reshapings)?;
                job.members.suspend(job.clock.awake);
                State::ClaimingGeneration(reshapings, job.outbox.store(StoreOp::ClaimGeneration))
            }
            State::ClaimingGeneration(reshapings, claiming) => {
                run.place(job.outbox.answer(claiming)?);
                State::Adopting(std::mem::take(reshapings), run.adopt(job))
            }
            State::Adopting(reshapings, adopting) => {
                job.outbox.answers(adopting)?;
                let reshapings = std::mem::take(reshapings);
                State::Importing(Importing::begin(job, run, self.source(), reshapings))
            }
            State::Importing(importing) => {
                importing.advance(job, run).map_err(of_warm_start)?;
                self.remarks.iter().for_each(|remark| job.outbox.tell(remark));
                return Ok(pretrain(job, run, self.pretrained(job, run)));
            }

            State::Pretraining(tables, writing) => {
                let line = job.outbox.answer(writing)?;
                job.outbox.tell(line);
                tables.pop();
                return Ok(pretrain(job, run, std::mem::take(tables)));
            }
        }))
    }

    /// The tables that start from a file. What a warm start's source has learnt of one is not written over.
    fn pretrained(&self, job: &Job, run: &Run) -> Vec<usize> {
        let saved = self.source.iter().flat_map(|source| &source.manifest.spec.tables);
        let tables = run.spec.tables.iter().enumerate().filter(|(_, table)| {
            let is_saved =
                saved.clone().any(|own| (&own.name, own.width) == (&table.name, table.width));
            let own = job.config.settings.tables.get(&table.name);
            own.is_some_and(|own| own.init_from.is_some()) && (table.is_frozen || !is_saved)
        });
        tables.map(|(number, _)| number).rev().collect()
    }

    fn source(&self) -> &Source {
        self.source.as_ref().expect("only a warm start gets this far")
    }

    fn try_latest(
        &mut self,
        job: &mut Job,
        run: &mut Run,
        checkpoints: Vec<CheckpointId>,
    ) -> State {
        if let Some(loading) = LoadingCheckpoint::begin(job, &checkpoints) {
            return State::Loading(checkpoints, loading);
        }
        match job.config.settings.checkpoint_dir_for_init.clone() {
            Some(path) => {
                State::OpeningSource(job.outbox.store(StoreOp::OpenSource { path, to_train: true }))
            }
            None => self.start_from_nothing(job, run),
        }
    }

    fn start_from_nothing(&mut self, job: &mut Job, run: &mut Run) -> State {
        let prior_steps =
            self.source.as_ref().and_then(|source| source.checkpoint_steps).unwrap_or(0);
        (job.journal.decisions, job.journal.prior_steps) = (Decisions::default(), prior_steps);
        run.checkpoints.note_loaded(None);
        self.loaded_in = run.placement().generation;
        State::Emptying(load_empty(job, run, &Applied::default(), prior_steps))
    }
}

/// Begins on the last of `tables`, if there are any.
fn pretrain(job: &mut Job, run: &Run, tables: Vec<usize>) -> Option<State> {
    let (to, spec, table) = (run.placement().primaries(), run.spec.clone(), *tables.last()?);
    Some(State::Pretraining(tables, job.outbox.bulk(Bulk::Pretrained { to, spec, table })))
}

/// Names the flag in an error about a warm start's source.
fn of_warm_start(halt: Halt) -> Halt {
    match halt {
        Halt::Failed(error) => Halt::Failed(error.within("--checkpoint-dir-for-init")),
        other => other,
    }
}
