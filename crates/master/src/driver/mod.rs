//! The job from start to end, through any number of sets of servers.
//!
//! The driver takes up a set of servers (`loading`), and goes from cut to cut (`training`,
//! `evaluation`, `checkpoints`) until the job is done or the set changes. Any of that may be dropped at any await:
//! what must outlast it is in the journal, on the servers, or on disk.

mod checkpoints;
mod evaluation;
mod findings;
mod loading;
mod replicas;
mod reports;
mod runs;
mod training;
mod warm_start;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gradhive_core::{Applied, Error, Plan, Result};
use gradhive_data::JobData;
use gradhive_launch::timeout_awake;
use gradhive_model::internal::ModelSpec;
use gradhive_rpc::Servers;
use gradhive_storage::{Decisions, Manifest, Plugin};
use tokio::time::{sleep, timeout};

use crate::attempts::Blame;
use crate::job::{Departure, Job, State};
use crate::judge::Judge;
use crate::meter::Meter;
use crate::roster::Seat;
use crate::scheduler::Dealing;
use crate::{code, describe, indexing, watch};

/// A failed call is put down to a lost server if one is missed within this long.
const DOUBT: Duration = Duration::from_millis(1500);
/// Between tries for a checkpoint that an asynchronous job's servers were not ready for.
const RETRY: Duration = Duration::from_secs(1);
/// The longest that a new master puts off a stop, to find the servers and a worker.
const ADOPTION_WAIT: Duration = Duration::from_secs(5);
const STOP_TRIES: u32 = 5;

struct Driver<'a> {
    job: &'a Job,
    data: JobData,
    plan: Plan,
    spec: Arc<ModelSpec>,
    judge: Judge,
    meter: Meter,
    blame: Blame,
    /// Whether the servers hold the job's present state, and so are worth a checkpoint.
    is_live: bool,
    /// Whether this master has taken up any servers yet.
    has_loaded: bool,
    /// Rollbacks since a step was last seen, and the version that they went to.
    rollbacks: (u32, u64),
    /// Numbers the pauses.
    serial: u64,
    /// The last checkpoint that was begun or loaded.
    saved: Option<(Applied, Decisions)>,
    /// When the next checkpoint by time is due.
    save_at: Instant,
    /// Tries in a row that found the servers out of step.
    failed_cuts: u32,
    /// The metrics that can't vary on the validation data, and so are not reported.
    left_out: Vec<String>,
    /// The features that have had a warning of skew, each with whether it was about ids.
    skewed: BTreeSet<(String, bool)>,
}

/// Runs the job, and says why it ended well.
pub(crate) async fn drive(job: &Job) -> Result<String> {
    code::expect(job)?;
    let prepared = async { Ok((indexing::index(job).await?, await_workers(job).await?)) };
    let (data, mut spec) = unless_stopped(job, prepared).await?;
    if let Some(own) = job.folder.checkpoints().latest_sound()? {
        Arc::make_mut(&mut spec).keep_defaults_of(&own.contents().model.spec);
    }
    code::record(job)?;
    let mut driver = Driver {
        job,
        plan: data.plan(),
        judge: Judge::new(job.settings(), &spec, &data.schema)?,
        data,
        spec,
        meter: Meter::new(Instant::now()),
        blame: Blame::default(),
        is_live: false,
        has_loaded: false,
        rollbacks: (0, 0),
        serial: 0,
        saved: None,
        save_at: Instant::now(),
        failed_cuts: 0,
        left_out: Vec::new(),
        skewed: BTreeSet::new(),
    };
    unless_stopped(job, driver.check_metrics()).await?;
    driver.introduce();
    loop {
        let is_allreduce = job.settings().is_allreduce();
        let seats = match is_allreduce {
            true => unless_stopped(job, replicas::await_replicas(job, !driver.has_loaded)).await?,
            false => unless_stopped(job, await_servers(job)).await?,
        };
        let is_lost = |state: &State| !state.still_has(&seats);
        let outcome = tokio::select! {
            biased;
            () = job.until(|state| is_lost(state).then_some(())) => Ok(None),
            outcome = driver.serve(&seats) => outcome,
        };
        // Its workers may hold steps that no checkpoint has, and one of them can save those alone.
        let can_still_save = is_allreduce && !driver.is_live && seats.len() > 1;
        driver.suspend();
        match outcome {
            Ok(Some(cause)) => return Ok(cause),
            Ok(None) => {}
            Err(error) if job.read(|state| state.stop.as_ref() == Some(&error)) => {
                if !can_still_save {
                    return Err(error);
                }
            }
            Err(error) => {
                let is_missed = |state: &State| {
                    is_lost(state)
                        || (!is_allreduce && state.roster.full(seats.len() as u32).is_none())
                };
                let missed = timeout(DOUBT, job.until(|state| is_missed(state).then_some(())));
                if error.kind != gradhive_core::ErrorKind::Failed || missed.await.is_err() {
                    if !can_still_save {
                        return Err(error);
                    }
                    job.stop(error.clone());
                }
                tracing::warn!("{error}");
            }
        }
    }
}

/// Runs `work`, which comes before any checkpoint can be taken. A stop ends it, but waits a little
/// if living servers hold steps that would be lost.
async fn unless_stopped<T>(job: &Job, work: impl Future<Output = Result<T>>) -> Result<T> {
    let stopped = async {
        let why = job.until(|state| state.stop.clone()).await;
        if let Some(holders) = job.journal(|journal| journal.holders.clone()) {
            let are_gone = job.until(|state| {
                let may_live = match holders.are_replicas {
                    true => {
                        !state.progress.started
                            || holders.seats.iter().any(|seat| state.has_replica(seat))
                    }
                    false => state.still_has(&holders.seats),
                };
                (!may_live).then_some(())
            });
            timeout_awake(job.order.patience.silence_timeout.0.min(ADOPTION_WAIT), are_gone).await;
        }
        why
    };
    tokio::select! {
        biased;
        why = stopped => Err(why),
        outcome = work => outcome,
    }
}

/// Waits for enough workers, and returns their model.
async fn await_workers(job: &Job) -> Result<Arc<ModelSpec>> {
    job.set_activity("waiting for workers");
    let (wanted, patience) =
        (job.settings().min_workers as usize, job.order.patience.connect_timeout);
    let ready = |state: &State| state.spec.clone().filter(|_| state.scheduler.workers() >= wanted);
    await_processes(job, ready).await.ok_or_else(|| {
        let (joined, why) = job.read(|state| (state.scheduler.workers(), state.absence()));
        let why = why
            .as_deref()
            .unwrap_or("check that they were started, their logs, and each --master-addr");
        Error::failed(format!(
            "gave up on workers ({joined} of {wanted} joined) after {patience}; {why}"
        ))
    })
}

/// Waits for `--connect-timeout`, which starts again once an image has been pulled.
async fn await_processes<T>(job: &Job, look: impl Fn(&State) -> Option<T>) -> Option<T> {
    let pulling_or_found = |is_pulling| {
        let look = &look;
        job.until(move |state| {
            look(state).map(Some).or((state.is_pulling() == is_pulling).then_some(None))
        })
    };
    loop {
        if let Some(found) =
            timeout_awake(job.order.patience.connect_timeout.0, pulling_or_found(true)).await?
        {
            return Some(found);
        }
        if let Some(found) = pulling_or_found(false).await {
            return Some(found);
        }
    }
}

/// Waits for the servers that hold the job, if they all live, and else for as many as are wanted.
async fn await_servers(job: &Job) -> Result<Vec<Seat>> {
    job.set_activity("waiting for servers");
    let holders = job.journal(|journal| journal.holders.clone()).map(|holders| holders.seats);
    let count = |state: &State| match holders.as_ref().filter(|seats| state.roster.still_has(seats))
    {
        Some(seats) => seats.len() as u32,
        None => state.wanted.num_ps_pods,
    };
    let patience = job.order.patience.connect_timeout;
    let seats = await_processes(job, |state| state.roster.full(count(state))).await;
    let seats = seats.ok_or_else(|| {
        let id =
            job.read(|state| (0..count(state)).find(|&id| !state.roster.answers(id))).unwrap_or(0);
        let why = job.read(State::absence).unwrap_or_else(|| {
            format!(
                "check that gradhive-ps --ps-id {id} was started, its log, and its --master-addr"
            )
        });
        Error::failed(format!("gave up on ps {id} after {patience}; {why}"))
    })?;
    job.update(|state| state.servers_in_use = seats.len() as u32);
    Ok(seats)
}

/// Whether the job must leave `seats`: to stop, to let one go, or to scale.
fn must_move(state: &State, seats: &[Seat]) -> bool {
    if state.wanted.is_allreduce() {
        return state.stop.is_some() || state.live_replicas().count() > seats.len();
    }
    let (count, wanted) = (seats.len() as u32, state.wanted.num_ps_pods);
    state.stop.is_some()
        || state.roster.leaving().any(|id| id < count)
        || (wanted != count && state.roster.full(wanted).is_some())
}

impl Driver<'_> {
    fn introduce(&self) {
        let job = self.job;
        if self.data.training.is_some() && job.order.predecessor.is_none() {
            describe::training(job.settings(), &self.plan)
                .into_iter()
                .for_each(|line| job.tell(line));
        }
    }

    /// Runs the job on `seats`. `None` if it goes on with other servers.
    async fn serve(&mut self, seats: &[Seat]) -> Result<Option<String>> {
        let job = self.job;
        let mut servers = unless_stopped(job, self.take_up(seats)).await?;
        let mut pause = Duration::ZERO;
        loop {
            let moving = async {
                sleep(pause).await;
                job.until(|state| must_move(state, seats).then_some(())).await;
            };
            tokio::select! {
                cause = self.run(&mut servers) => return cause.map(Some),
                () = moving => {}
            }
            // A newcomer gets its model from the others.
            if job.read(|state| state.wanted.is_allreduce() && state.stop.is_none()) {
                return Ok(None);
            }
            let is_saved = !self.is_live || self.checkpoint_and_hold(&servers).await?;
            if let Some(why) = job
                .read(|state| state.stop.clone())
                .filter(|_| is_saved || self.failed_cuts >= STOP_TRIES)
            {
                match self.saved.as_ref().filter(|_| is_saved && self.is_live) {
                    Some((applied, _)) => job.tell(format!("saved a checkpoint of step {}", applied.version())),
                    None if self.is_live => job.tell("the servers were out of step, so the job will resume from its last checkpoint"),
                    None => {}
                }
                return Err(why);
            }
            if is_saved {
                self.release(seats).await?;
                return Ok(None);
            }
            pause = RETRY;
        }
    }

    /// Lets go of servers whose state is in a checkpoint.
    async fn release(&mut self, seats: &[Seat]) -> Result<()> {
        let job = self.job;
        self.suspend();
        job.journal(|journal| journal.holders = None);
        job.persist()?;
        for id in job.read(|state| state.roster.leaving().collect::<Vec<_>>()) {
            let Some(seat) = seats.get(id as usize) else { continue };
            job.lose_server(
                id,
                Departure {
                    cause: format!("ps {id} was asked to end, and has handed over its share"),
                    preempted: true,
                    is_external: true,
                },
            );
            tokio::spawn(watch::dismissal(job, id, seat, false));
        }
        Ok(())
    }

    /// Has the workers drop what they hold.
    fn suspend(&mut self) {
        self.is_live = false;
        self.job.update(|state| {
            state.serving = None;
            state.scheduler.begin([], Dealing::Queue, Instant::now());
        });
    }

    async fn run(&mut self, servers: &mut Servers) -> Result<String> {
        match self.data.training {
            Some(_) => self.train(servers).await,
            None => self.score(servers).await,
        }
    }

    /// What an export or a checkpoint says of the model at `model_version`.
    fn manifest(&self, model_version: u64) -> Manifest {
        let settings = self.job.settings();
        Manifest {
            plugin: Plugin {
                model_def: settings.model_def.clone(),
                model_params: settings.model_params.clone(),
                loss: settings.loss.clone(),
                data_reader: settings.data_reader().map(str::to_owned),
                code: code::of(self.job),
            },
            model_version,
            epochs: self.plan.epoch_of(model_version),
            seed: settings.seed,
            minibatch_size: settings.minibatch_size(),
            column_names: settings.column_names.0.clone(),
            inputs: (*self.data.schema).clone(),
            spec: (*self.spec).clone(),
        }
    }

    fn decisions(&self) -> Decisions {
        self.job.journal(|journal| journal.decisions.clone())
    }

    /// The version that will be exported in place of the last, if the job ended now.
    fn best_version(&self, decisions: &Decisions) -> Option<u64> {
        let keeps_best = self.job.settings().export != Some(gradhive_core::settings::Export::Last);
        decisions.best.as_ref().filter(|_| keeps_best).map(|best| best.model_version)
    }
}
