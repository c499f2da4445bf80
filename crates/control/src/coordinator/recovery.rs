//! Gets the job's model into the memory of the processes that were gathered.
//!
//! This one path serves the start, a resume, a lost server, a lost master and the end of a move. It
//! begins a new *generation*, which makes the holders refuse every call of the old one. If every shard
//! still has a copy in memory, the holders are *adopted* as they stand, and only minibatches in flight
//! are redone. Otherwise the model is [reloaded](super::reload) from a checkpoint.

use std::cmp::Reverse;
use std::sync::Arc;

use gradhive_core::{Applied, Error, Generation, Role, count};
use gradhive_model::warm_start::Inheritance;

use super::blame::MAX_ATTEMPTS;
use super::checkpoints::AfterSave;
use super::gathering::surviving_copies;
use super::job::Job;
use super::loading::{Importing, load_empty};
use super::position::Position;
use super::reload::Reloading;
use super::run::Run;
use super::status::Activity;
use crate::cluster::Departure;
use crate::journal::{LoadedModel, digest};
use crate::layout::Layout;
use crate::outbox::{Attempt, Pending, wait_until};
use crate::requests::{Call, Holding, Observation, Rewound, Source, StoreOp};

#[derive(Debug)]
pub(super) struct Recovering {
    state: State,
    found: Found,
}

#[derive(Debug)]
enum State {
    ClaimingGeneration(Pending<Generation>),
    /// Moves the holders to that generation, and asks what they have.
    Adopting(Pending<Holding>),
    /// Goes on with what they have, or else reloads. If a checkpoint that was being written has been
    /// lost with its writer, the journal must say so first.
    Choosing,
    Reloading(Reloading),
    /// Only in an all-reduce job. A reload gave workers a placement with just the primaries, so
    /// the full one needs another generation.
    ClaimingAgain(Pending<Generation>),
    AdoptingAgain(Pending<Holding>),
    /// Brings the copies of an all-reduce job level with the primary, and has them train together.
    Regrouping(Pending<()>),
    /// Stores who holds the model now, for a successor.
    Journaling,
    Observing(Pending<Observation>),
    /// Drops from the job's folder what is later than the model.
    Rewinding(Position, Pending<Rewound>),
    /// A new job saves its first weights, so that a rollback never needs a worker to make them again.
    SavingFirstWeights,

    // A job that only scores a saved model takes these steps after the first.
    OpeningModel(Pending<Arc<Source>>),
    Emptying(Arc<Source>, Pending<()>),
    Importing(Importing),
}

/// How a recovery ended.
pub(super) enum Recovered {
    Adopted,
    /// Each shard has only its primary so far.
    Loaded,
    /// The servers were gathered for copies that they turn out not to have, and a load needs others.
    NotWithThese,
}

/// What the holders had in memory when they were adopted.
#[derive(Debug, Default)]
struct Found {
    /// For each holder, its version of the job's model, if it has that model.
    versions: Vec<Option<u64>>,
    /// Every shard had a copy, so no checkpoint was loaded.
    is_adopted: bool,
    /// The journal said that some processes held the model.
    was_running: bool,
    /// The furthest step that the job is known to have reached.
    reached: u64,
    /// The lanes that had pushed the next step to the furthest worker's copy.
    held_lanes: Vec<u32>,
    /// The generation in which the model that they have now was loaded.
    loaded_in: u64,
}

impl Recovering {
    pub(super) fn begin(job: &mut Job) -> Self {
        job.set_activity(match job.config.settings.is_allreduce() {
            true => Activity::SharingModel,
            false => Activity::LoadingServers,
        });
        let state = State::ClaimingGeneration(job.outbox.store(StoreOp::ClaimGeneration));
        Self { state, found: Found::default() }
    }

    pub(super) fn advance(&mut self, job: &mut Job, run: &mut Run) -> Attempt<Recovered> {
        while let Some(next) = self.next_step(job, run)? {
            self.state = next;
        }
        // It stops there if the copies that were left can't be adopted, since a load needs all the servers.
        if let State::Choosing = self.state {
            return Ok(Recovered::NotWithThese);
        }
        job.members.serve(run.placement().clone());
        job.progress.started = true;
        Ok(if self.found.is_adopted { Recovered::Adopted } else { Recovered::Loaded })
    }

    /// `None` once recovery is complete.
    fn next_step(&mut self, job: &mut Job, run: &mut Run) -> Attempt<Option<State>> {
        let found = &mut self.found;
        Ok(Some(match &mut self.state {
            State::ClaimingGeneration(claiming) => {
                run.place(job.outbox.answer(claiming)?);
                match job.config.model_to_score() {
                    None => {
                        let earlier = job.journal.loaded.as_ref().map(|loaded| &loaded.layout);
                        if earlier.is_some_and(|own| !own.primaries().eq(run.layout.primaries())) {
                            lose_checkpoint(job, run);
                        }
                        State::Adopting(run.adopt(job))
                    }
                    Some(path) => {
                        let open = StoreOp::OpenSource { path: path.to_owned(), to_train: false };
                        State::OpeningModel(job.outbox.store(open))
                    }
                }
            }
            State::Adopting(adopting) => {
                let holdings = job.outbox.answers(adopting)?;
                *found = find_model(job, run, holdings);
                State::Choosing
            }
            State::Choosing => {
                if found.is_adopted {
                    job.sync_journal()?;
                    return Ok(Some(regroup(job, run, found)));
                }
                job.journal.loaded = None;
                if !run.placement().is_on_workers()
                    && run.layout != Layout::plain(run.holders.len())
                {
                    return Ok(None);
                }
                State::Reloading(Reloading::begin(job))
            }
            State::Reloading(reloading) => {
                found.loaded_in = reloading.advance(job, run)?.0;
                if run.placement().primaries() == *run.placement() {
                    return Ok(Some(regroup(job, run, found)));
                }
                job.members.suspend(job.clock.awake);
                State::ClaimingAgain(job.outbox.store(StoreOp::ClaimGeneration))
            }
            State::ClaimingAgain(claiming) => {
                run.place(job.outbox.answer(claiming)?);
                State::AdoptingAgain(run.adopt(job))
            }
            State::AdoptingAgain(adopting) => {
                job.outbox.answers(adopting)?;
                regroup(job, run, found)
            }
            State::Regrouping(regrouping) => {
                job.outbox.answers(regrouping)?;
                record_holders(job, run, found)
            }
            State::Journaling => {
                job.sync_journal()?;
                let observe = Call::Observe { await_version: 0 };
                State::Observing(job.outbox.call_all(run.placement(), observe))
            }
            State::Observing(observing) => {
                let position = Position::observed(job.outbox.answers(observing)?, run.placement());
                if run.placement().is_on_workers() {
                    account_for_lost_copies(job, run, found, &position)?;
                }
                let rewinding = job.outbox.store(StoreOp::Rewind {
                    version: position.least.version(),
                    judged_version: job.journal.decisions.judged_version(),
                    in_progress: job.journal.unfinished.as_ref().map(|unfinished| unfinished.id),
                });
                State::Rewinding(position, rewinding)
            }
            State::Rewinding(position, rewinding) => {
                let Rewound { reported_version, checkpoints } = job.outbox.answer(rewinding)?;
                found.reached = found.reached.max(reported_version);
                // Workers that keep coming and going must not put the checkpoints off for ever.
                let keeps_timer = found.is_adopted && run.rollbacks.has_recovered;
                let placement = run.placement().clone();
                run.checkpoints.resume(job, &placement, &checkpoints, keeps_timer);
                run.meter.restart(position.least.clone(), job.clock.real);
                run.show_progress(job);
                (run.is_live, run.was_live) = (true, true);
                report(job, run, found)?;
                run.stream.as_mut().map_or(Ok(()), |stream| stream.resume(job, position))?;
                if checkpoints.is_empty() && job.journal.unfinished.is_none() {
                    run.checkpoints.begin(job, &placement, AfterSave::Resume);
                }
                State::SavingFirstWeights
            }
            State::SavingFirstWeights => {
                wait_until(!run.checkpoints.is_pausing())?;
                return Ok(None);
            }

            State::OpeningModel(opening) => {
                let source = job.outbox.answer(opening)?;
                Inheritance::whole(&source.manifest.spec, &run.spec, &source.folder)?;
                State::Emptying(source, load_empty(job, run, &Applied::default(), 0))
            }
            State::Emptying(source, emptying) => {
                job.outbox.answers(emptying)?;
                job.progress.epoch = source.manifest.epochs;
                job.summary.model_version = source.manifest.model_version;
                State::Importing(Importing::begin(job, run, source, Vec::new()))
            }
            State::Importing(importing) => return importing.advance(job, run).map(|()| None),
        }))
    }
}

/// What the holders must have been loaded for, if they are to be adopted.
fn model_digest(job: &Job, run: &Run) -> u64 {
    digest(&(&*run.spec, run.data.plan, job.config.settings.checkpoint_steps))
}

/// Works out from their `holdings` which holders have the job's model, and makes the furthest copy of a
/// shard its primary.
fn find_model(job: &mut Job, run: &mut Run, holdings: Vec<Holding>) -> Found {
    let (earlier, digest) = (job.journal.loaded.as_ref(), model_digest(job, run));
    let was_loaded = |own: &Holding| {
        earlier.is_some_and(|all| (all.loaded_in, all.moved_in) == (own.loaded_in, own.moved_in))
    };
    let reached = holdings.iter().filter(|own| was_loaded(own)).map(|own| own.version).max();
    let furthest = holdings.iter().max_by_key(|own| own.version);
    let held_lanes = furthest.map(|own| own.held_lanes.clone()).unwrap_or_default();

    // A worker that was left out of the last group has missed its steps, however far it had got.
    let members = earlier.filter(|all| all.digest == digest).map_or(&[][..], |all| &all.instances);
    let mut ranked = Vec::from_iter(run.holders.drain(..).zip(&holdings).map(|(holder, own)| {
        ((was_loaded(own) && members.contains(&holder.1)).then_some(own.version), holder)
    }));
    let is_adopted = if run.placement().is_on_workers() {
        // Among equals the last primary stays first, since it may be writing a checkpoint.
        ranked.sort_by_key(|(version, (_, own))| (Reverse(*version), Some(own) != members.first()));
        ranked[0].0.is_some()
    } else {
        // One that was lost may have come back since they were gathered.
        let gathered = run.layout.servers();
        let survivors =
            surviving_copies(job).and_then(|all| all.among(|id| gathered.contains(&id)));
        survivors.as_ref() == Some(&run.layout)
            && ranked.iter().all(|(version, _)| version.is_some())
    };
    let has_other_primary =
        run.placement().is_on_workers() && Some(&ranked[0].1.1) != members.first();
    let versions;
    (versions, run.holders) = ranked.into_iter().unzip();
    run.place(run.placement().generation);

    let found = Found {
        versions,
        is_adopted,
        was_running: earlier.is_some(),
        reached: reached.unwrap_or(0).max(run.meter.latest().version()),
        held_lanes,
        loaded_in: earlier.map_or(0, |all| all.loaded_in.0),
    };
    if !is_adopted || has_other_primary {
        lose_checkpoint(job, run);
    }
    found
}

/// Gives up any checkpoint that is being written, since one of its writers is no longer a primary.
fn lose_checkpoint(job: &mut Job, run: &mut Run) {
    if job.journal.unfinished.take().is_some() {
        run.checkpoints.make_due(job);
    }
}

/// Has workers that hold copies form a group, in which any that is behind first copies the primary.
fn regroup(job: &mut Job, run: &Run, found: &Found) -> State {
    let (placement, versions) = (run.placement(), &found.versions);
    if !placement.is_on_workers() {
        return record_holders(job, run, found);
    }
    State::Regrouping(job.outbox.call_each(placement, |rank, _| Call::Regroup {
        placement: placement.clone(),
        rank: rank as u32,
        copy: rank > 0 && (versions[rank].is_none() || versions[rank] < versions[0]),
    }))
}

fn record_holders(job: &mut Job, run: &Run, found: &Found) -> State {
    let (instances, moved_in) = match job.journal.loaded.take().filter(|own| !own.are_replicas) {
        // A lost server keeps its place in the list, but none in the layout.
        Some(earlier) => (earlier.instances, earlier.moved_in),
        None => (run.holders.iter().map(|(_, instance)| instance.clone()).collect(), Generation(0)),
    };
    job.journal.loaded = Some(LoadedModel {
        instances,
        layout: run.layout.clone(),
        moved_in,
        loaded_in: Generation(found.loaded_in),
        digest: model_digest(job, run),
        are_replicas: run.placement().is_on_workers(),
    });
    State::Journaling
}

/// Counts the deaths that led to an all-reduce job's new group against the work that they were on. After
/// a rollback nothing shows what that was, so rollbacks are counted instead.
fn account_for_lost_copies(
    job: &mut Job,
    run: &mut Run,
    found: &Found,
    position: &Position,
) -> Attempt<()> {
    let mut deaths = std::mem::take(&mut job.open_losses.workers);
    if found.is_adopted {
        let position = Position { held_lanes: found.held_lanes.clone(), ..position.clone() };
        return run.assign_blame(job, deaths, Some(&position));
    }
    let (Some(last), version) = (deaths.pop(), position.floor()) else { return Ok(()) };
    let times = run.rollbacks.count(version, false);
    if times <= job.config.settings.max_relaunches.max(MAX_ATTEMPTS) {
        return Ok(());
    }
    Err(Error::failed(format!(
        "the job lost all its workers and went back to step {version} {times} times; the last time, {}",
        last.cause
    ))
    .into())
}

/// Says what was lost and what it cost, and gives up on a job that goes nowhere.
fn report(job: &mut Job, run: &mut Run, found: &Found) -> Result<(), Error> {
    let (version, on_workers) = (job.progress.model_version, run.placement().is_on_workers());
    let redone = if found.is_adopted { 0 } else { found.reached.saturating_sub(version) };
    let is_first = !std::mem::replace(&mut run.rollbacks.has_recovered, true);
    let holders = count(run.holders.len() as u64, if on_workers { "worker" } else { "server" });
    // If the master was lost together with the holders, nothing shows how far they had got.
    let is_least = is_first && found.was_running;
    let cost = match redone {
        0 if is_least => "any later steps will be redone".to_owned(),
        0 => "no step is redone".to_owned(),
        _ if is_least => format!("at least {} will be redone", count(redone, "step")),
        _ => format!("{} will be redone", count(redone, "step")),
    };
    let (has_moved, copies) = (std::mem::take(&mut run.has_moved), job.config.settings.ps_replicas);
    let is_short = run.layout.0.iter().any(|own| own.len() < copies as usize);
    let news = match (found.is_adopted, is_first) {
        (true, false) if is_short => {
            Some(format!("going on from step {version} with the other copies: no step is redone"))
        }
        (true, _) if has_moved => Some(match copies {
            1 => format!("the model is now on {holders}: no step is redone"),
            _ => format!("each shard now has {copies} copies, on {holders}"),
        }),
        (true, _) if on_workers => Some(format!(
            "going on from step {version} with {holders}: at most that step is redone"
        )),
        (true, _) => Some(format!(
            "going on from step {version} with the same servers: only minibatches in flight are redone"
        )),
        (false, false) => {
            Some(format!("loaded the checkpoint of step {version} on {holders}: {cost}"))
        }
        (false, true) if version > 0 => {
            Some(format!("resuming from the checkpoint of step {version}: {cost}"))
        }
        (false, true) if redone > 0 => {
            Some(format!("there is no later checkpoint, so the job starts from step 0: {cost}"))
        }
        (false, true) => None,
    };
    news.into_iter().for_each(|news| job.outbox.tell(news));

    // The loss of an all-reduce job's last worker was recorded before its cost was known.
    if let Some(last) =
        job.journal.recoveries.last_mut().filter(|_| on_workers && !found.is_adopted && !is_first)
    {
        (last.model_version, last.steps_redone) = (version, last.steps_redone + redone);
    }
    // Processes that were lost together share one rollback, so only the first lists the steps redone.
    let (lost, mut unreported) = (std::mem::take(&mut job.open_losses.servers), redone);
    let interrupted =
        found.was_running.then(|| "the master ended without finishing the job".into());
    if let Some(cause) = job.config.predecessor.clone().or(interrupted).filter(|_| is_first) {
        job.record_recovery(Role::Master, cause, if lost.is_empty() { unreported } else { 0 });
    }
    for loss in &lost {
        job.record_recovery(loss.role, loss.cause.clone(), std::mem::take(&mut unreported));
    }

    let crash = lost.iter().rfind(|loss| loss.departure != Departure::Preempted);
    match crash.filter(|_| !found.is_adopted) {
        Some(crash) if run.rollbacks.count(version, redone > 0) >= MAX_ATTEMPTS => {
            Err(Error::failed(format!(
                "the job went back to step {version} {MAX_ATTEMPTS} times with no progress between them; the last time, {}",
                crash.cause
            )))
        }
        _ => Ok(()),
    }
}
