//! What the phases share once the data and the model are known.

use std::sync::Arc;
use std::time::Instant;

use gradhive_core::settings::Export;
use gradhive_core::{Generation, Holder, Placement, Result, Role, Task};
use gradhive_model::spec::ModelSpec;
use gradhive_storage::{Manifest, Plugin};

use super::blame::{Blame, Death};
use super::checkpoints::{AfterSave, Checkpoints};
use super::findings::Findings;
use super::job::Job;
use super::judge::Judge;
use super::meter::Meter;
use super::mover::Mover;
use super::position::Position;
use super::stream::Stream;
use crate::journal::Instance;
use crate::layout::Layout;
use crate::outbox::{Attempt, Halt, Pending, beside, wait_until};
use crate::requests::{Call, DataInfo, Holding};

/// The job's model, and what follows from it and the data.
#[derive(Debug)]
pub(super) struct Run {
    pub data: Arc<DataInfo>,
    pub spec: Arc<ModelSpec>,
    pub judge: Judge,
    pub meter: Meter,
    pub findings: Findings,
    pub checkpoints: Checkpoints,
    pub mover: Mover,
    /// Only for a stream.
    pub stream: Option<Stream>,
    /// A move has ended, and the user has yet to be told.
    pub has_moved: bool,
    blame: Blame,
    /// The processes that hold the model, or are being given it. Workers are in the order of their ranks.
    pub holders: Vec<(Role, Instance)>,
    /// Which of them has which shard. Empty in an all-reduce job.
    pub layout: Layout,
    /// Absent before the first recovery has claimed a generation.
    placement: Option<Placement>,
    /// Whether the holders have the job's present model, and so are worth a checkpoint.
    pub is_live: bool,
    /// Whether a recovery has completed since the last `Gathering`.
    pub was_live: bool,
    pub rollbacks: Rollbacks,
    /// After a last checkpoint couldn't be taken, training goes on until this time before another try.
    pub drain_after: Option<Instant>,
}

/// Tells a job that recovers from one that goes nowhere.
#[derive(Debug, Default)]
pub(super) struct Rollbacks {
    /// Whether this master has completed a recovery yet.
    pub has_recovered: bool,
    version: u64,
    in_a_row: u32,
}

impl Rollbacks {
    /// Counts a rollback to `version`, and returns how many in a row have gone there with no progress.
    pub(super) fn count(&mut self, version: u64, had_progressed: bool) -> u32 {
        let is_repeat = self.version == version && !had_progressed;
        (self.version, self.in_a_row) = (version, if is_repeat { self.in_a_row + 1 } else { 1 });
        self.in_a_row
    }
}

impl Run {
    pub(super) fn new(job: &Job, data: Arc<DataInfo>, spec: Arc<ModelSpec>) -> Result<Self> {
        Ok(Self {
            stream: data.stream.as_ref().map(|_| Stream::new(job, &data, &spec)).transpose()?,
            judge: Judge::new(&job.config.settings, &spec, &data.schema)?,
            meter: Meter::new(job.clock.real),
            findings: Findings::default(),
            checkpoints: Checkpoints::new(!spec.tables.is_empty(), job.clock.real),
            mover: Mover::default(),
            has_moved: false,
            layout: Layout::default(),
            blame: Blame::default(),
            holders: Vec::new(),
            placement: None,
            is_live: false,
            was_live: false,
            rollbacks: Rollbacks::default(),
            drain_after: None,
            data,
            spec,
        })
    }

    pub(super) fn placement(&self) -> &Placement {
        self.placement.as_ref().expect("recovery places the model before anything uses it")
    }

    /// Divides the model among the holders, under a new `generation`. Servers get the shards that the layout
    /// gives them, and the workers of an all-reduce job each get a copy.
    pub(super) fn place(&mut self, generation: Generation) {
        let holder =
            |(role, own): &(Role, Instance)| Holder { role: *role, addr: own.addr.clone() };
        let server = |id| {
            let found = self.holders.iter().find(|(role, _)| *role == Role::Server(id));
            &found.expect("the layout is of the holders").1
        };
        self.placement = Some(match self.holders[0].0 {
            Role::Worker(_) => {
                let copies = self.holders.iter().map(holder).collect();
                Placement::new(generation, self.spec.dense_len(), vec![copies])
            }
            _ => place_on_servers(generation, &self.spec, &self.layout, server),
        });
    }

    /// Moves every holder to the placement's generation. They answer in the order of [`Self::holders`].
    pub(super) fn adopt(&self, job: &mut Job) -> Pending<Holding> {
        let adopt = Call::Adopt {
            moved_in: job.journal.loaded.as_ref().map_or(Generation(0), |loaded| loaded.moved_in),
            keeps_checkpoint: job.journal.unfinished.is_some(),
        };
        let holder =
            |(role, own): &(Role, Instance)| Holder { role: *role, addr: own.addr.clone() };
        let holders = Vec::from_iter(self.holders.iter().map(holder));
        job.outbox.call_holders(self.placement().generation, &holders, adopt)
    }

    /// Has the workers drop their work, and leaves the holders alone until the next recovery.
    pub(super) fn suspend(&mut self, job: &mut Job) {
        self.is_live = false;
        self.checkpoints.interrupt();
        self.mover.interrupt();
        self.stream.iter_mut().for_each(Stream::interrupt);
        job.members.suspend(job.clock.awake);
    }

    /// Lets what runs beside the phases go on: any checkpoint, and a stream's reading and publishing.
    pub(super) fn advance_beside(&mut self, job: &mut Job) -> Attempt<()> {
        let (data, spec) = (&self.data, &self.spec);
        let Some(placement) = self.placement.as_ref().filter(|_| self.is_live) else {
            return Ok(());
        };
        let describe = |job: &Job, version| manifest(job, data, spec, version);
        beside(self.checkpoints.advance(job, placement, describe))?;
        let checkpoints = &mut self.checkpoints;
        self.stream.as_mut().map_or(Ok(()), |stream| stream.advance(job, placement, checkpoints))
    }

    /// Begins a checkpoint if one is due, unless a move is about to end.
    pub(super) fn checkpoint_if_due(&mut self, job: &mut Job) {
        if self.checkpoints.is_due(job) && !self.mover.has_converged(job) {
            let placement = self.placement().clone();
            self.checkpoints.begin(job, &placement, AfterSave::Resume);
        }
    }

    /// What an export or a checkpoint says of the model at `version`.
    pub(super) fn manifest(&self, job: &Job, version: u64) -> Manifest {
        manifest(job, &self.data, &self.spec, version)
    }

    /// Goes on once the workers have done all their tasks, which are not training.
    pub(super) fn await_tasks(&mut self, job: &mut Job) -> Attempt<()> {
        let trained = |death: &Death| matches!(death.tasks[0], Task::Train { .. });
        let deaths = job.open_losses.workers.extract_if(.., |death| !trained(death)).collect();
        self.assign_blame(job, deaths, None)?;
        wait_until(job.members.scheduler.is_done())
    }

    /// Counts `deaths` against the tasks that the workers were on, going by the servers' `position`
    /// after them. Halts if a task has used up its attempts.
    pub(super) fn assign_blame(
        &mut self,
        job: &Job,
        deaths: Vec<Death>,
        position: Option<&Position>,
    ) -> Attempt<()> {
        let unknown = Position::default();
        for death in deaths {
            let seen = (position.unwrap_or(&unknown), job.clock.real);
            if let Some(task) = self.blame.charge(&death, seen, &self.data.plan) {
                return Err(Halt::Poisoned { task, cause: death.cause });
            }
        }
        Ok(())
    }

    /// Takes the servers' latest position during training.
    pub(super) fn observe(&mut self, job: &mut Job, position: &Position) {
        self.meter.observe(position.least.clone(), job.clock.real);
        self.blame.clear_applied(position);
        self.stream.iter_mut().for_each(|stream| stream.observe(position));
        self.show_progress(job);
    }

    /// Shows the meter's figures as the job's progress.
    pub(super) fn show_progress(&self, job: &mut Job) {
        let (applied, elapsed_s) = (self.meter.latest(), job.elapsed().as_secs_f64());
        let progress = &mut job.progress;
        (progress.model_version, progress.records_trained) = (applied.version(), applied.records);
        if self.stream.is_none() {
            progress.epoch = self.data.plan.epoch_of(applied.version().saturating_sub(1)) + 1;
        }
        (progress.loss, progress.samples_per_s) = (self.meter.loss(), self.meter.samples_per_s());
        progress.pause_s_per_record = self.meter.pause_s_per_record();
        if self.meter.is_warm() {
            job.journal.startup_s.get_or_insert(elapsed_s);
        }
    }
}

/// The placement of a `layout`, in which each id stands for that `server`.
pub(super) fn place_on_servers<'a>(
    generation: Generation,
    spec: &ModelSpec,
    layout: &Layout,
    server: impl Fn(u32) -> &'a Instance,
) -> Placement {
    let holder = |&id: &u32| Holder { role: Role::Server(id), addr: server(id).addr.clone() };
    let copies = layout.0.iter().map(|ids| ids.iter().map(holder).collect()).collect();
    Placement::new(generation, spec.dense_len(), copies)
}

/// The version that would be exported in place of the last, going by `decisions`.
pub(super) fn best_version(job: &Job, decisions: &gradhive_storage::Decisions) -> Option<u64> {
    let keeps_best = job.config.settings.export != Some(Export::Last);
    decisions.best.as_ref().filter(|_| keeps_best).map(|best| best.model_version)
}

fn manifest(job: &Job, data: &DataInfo, spec: &ModelSpec, model_version: u64) -> Manifest {
    let settings = &job.config.settings;
    Manifest {
        plugin: Plugin {
            model_def: settings.model_def.clone(),
            model_params: settings.model_params.clone(),
            loss: settings.loss.clone(),
            data_reader: settings.data_reader().map(str::to_owned),
            code: job.admission.code().clone(),
        },
        model_version,
        epochs: data.plan.epoch_of(model_version),
        seed: settings.seed,
        minibatch_size: data.plan.minibatch_size as u32,
        column_names: settings.column_names.0.clone(),
        inputs: (*data.schema).clone(),
        spec: spec.clone(),
    }
}
