//! What the master's tasks share: the driver, the gRPC service and the supervisor.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use dashmap::DashMap;
use gradhive_core::settings::{Launcher, Settings};
use gradhive_core::{Error, Generation, Result, Role, WorkerId};
use gradhive_launch::{EVENT_TARGET, Member, Order, Stage};
use gradhive_model::internal::{ModelSpec, Reshaping};
use gradhive_rpc::Token;
use gradhive_rpc::proto::ProgressResponse;
use gradhive_storage::{Event, EventKind, JobFolder, Summary, Tenure, time_now};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::attempts::{Budget, Death};
use crate::journal::Journal;
use crate::judge::Scores;
use crate::monitor::Monitor;
use crate::predictions::Predictions;
use crate::roster::{Roster, Seat};
use crate::scheduler::Scheduler;
use crate::timesheet::Timesheet;

/// A worker that answers, but is this long on one minibatch, loses its leases.
pub(crate) const STALL: Duration = Duration::from_secs(600);

/// Why a process went, and whether it was asked to.
#[derive(Clone, Debug)]
pub(crate) struct Departure {
    pub cause: String,
    pub preempted: bool,
    /// It was killed from outside or fell silent, which says less about its work than a crash does.
    pub is_external: bool,
}

pub(crate) struct State {
    pub scheduler: Scheduler,
    pub roster: Roster,
    /// The job's settings, with the counts that `gradhive scale` has asked for.
    pub wanted: Settings,
    /// How many servers hold the model, or are being given it.
    pub servers_in_use: u32,
    /// The generation and servers that workers may call.
    pub serving: Option<(Generation, Vec<String>)>,
    /// The indexed data, and a digest of it with the settings.
    pub description: Option<(Bytes, u64)>,
    /// From the first worker to join.
    pub spec: Option<Arc<ModelSpec>>,
    pub code: crate::code::JobCode,
    pub scores: Scores,
    /// A worker's answer to the comparison that a warm start asks for.
    pub reshapings: Vec<Reshaping>,
    /// Where the outputs go, if the job predicts.
    pub predictions: Option<Predictions>,
    pub progress: ProgressResponse,
    pub summary: Summary,
    pub timesheet: Timesheet,
    /// Each worker's address and process id.
    pub callers: BTreeMap<WorkerId, (String, u32)>,
    /// In an all-reduce job, the replica of each worker that has joined.
    pub replicas: BTreeMap<WorkerId, Seat>,
    /// The launcher's processes.
    pub launched: BTreeMap<Role, Member>,
    /// How the last of them to end unasked did so.
    pub last_crash: Option<String>,
    /// Given up on, for the launcher to kill.
    pub doomed: BTreeSet<Role>,
    /// Losses that have been reported, of processes that the launcher has yet to see end.
    pub mourned: BTreeMap<Role, Departure>,
    pub budget: Budget,
    /// For the driver to find the work to blame.
    pub deaths: Vec<Death>,
    /// For the driver to report, once it knows their cost.
    pub lost_servers: Vec<(u32, Departure)>,
    /// The first reason to end the job at once that came from outside the driver.
    pub failure: Option<Error>,
    /// The first reason to end it after a checkpoint.
    pub stop: Option<Error>,
    pub ended: bool,
    /// Workers that have been in touch and haven't heard that the job ended.
    pub untold: BTreeSet<WorkerId>,
}

impl State {
    /// Servers with lower ids have a place in the job.
    pub(crate) fn server_places(&self) -> u32 {
        self.wanted.num_ps_pods.max(self.servers_in_use)
    }

    /// The replicas that can take part in a step.
    pub(crate) fn live_replicas(&self) -> impl Iterator<Item = &Seat> {
        self.replicas.iter().filter(|(id, _)| self.scheduler.has(**id)).map(|(_, seat)| seat)
    }

    pub(crate) fn has_replica(&self, seat: &Seat) -> bool {
        self.live_replicas().any(|live| live == seat)
    }

    /// Whether all of `seats`, be they servers or replicas, are still there.
    pub(crate) fn still_has(&self, seats: &[Seat]) -> bool {
        if !self.wanted.is_allreduce() {
            return self.roster.still_has(seats);
        }
        let live = BTreeSet::from_iter(self.live_replicas());
        seats.iter().all(|seat| live.contains(seat))
    }

    pub(crate) fn is_training(&self) -> bool {
        self.progress.activity == "training"
    }

    /// Whether a process is late for a good reason.
    pub(crate) fn is_pulling(&self) -> bool {
        self.launched.values().any(|member| member.stage == Stage::Pulling)
    }

    /// Why processes are missing, if the launcher knows. Servers come first, since workers wait for them.
    pub(crate) fn absence(&self) -> Option<String> {
        let hindrance = self.launched.values().find_map(|member| member.hindrance.clone());
        hindrance.or_else(|| self.last_crash.clone())
    }
}

struct Notes {
    tenure: Tenure,
    journal: Journal,
    written: Journal,
}

pub(crate) struct Job {
    pub order: Order,
    pub folder: JobFolder,
    pub token: Token,
    /// Where this master listens.
    pub addr: String,
    /// Its locks are taken after the state's, never before.
    pub monitor: Monitor,
    notes: Mutex<Notes>,
    state: Mutex<State>,
    changed: Notify,
    /// One for each worker, so that a change to one doesn't wake them all.
    wakers: DashMap<WorkerId, Arc<Notify>>,
}

impl Job {
    pub(crate) fn new(
        order: Order,
        tenure: Tenure,
        token: Token,
        addr: String,
    ) -> Result<Arc<Self>> {
        let folder = order.folder();
        let mut journal: Journal = folder.generations().notes()?.unwrap_or_default();
        journal.startup_s = journal.startup_s.filter(|_| order.predecessor.is_some());
        let is_allreduce = order.settings.is_allreduce();
        journal.holders.take_if(|holders| holders.are_replicas != is_allreduce);
        let servers = journal.holders.as_ref().filter(|_| !is_allreduce);
        let seats = servers.map_or(&[][..], |holders| &holders.seats);
        let saved = folder
            .checkpoints()
            .latest_sound()?
            .map(|checkpoint| checkpoint.contents().applied.clone())
            .unwrap_or_default();
        let (model_version, records_trained) = (saved.version(), saved.records);
        let state = State {
            scheduler: Scheduler::new(order.patience.silence_timeout.0, STALL),
            roster: Roster::new(seats, Instant::now()),
            wanted: order.settings.clone(),
            servers_in_use: seats.len() as u32,
            serving: None,
            description: None,
            spec: None,
            code: Default::default(),
            scores: Scores::default(),
            reshapings: Vec::new(),
            predictions: None,
            progress: ProgressResponse {
                activity: "starting".to_owned(),
                model_version,
                records_trained,
                checkpoint_version: folder.checkpoints().latest_version()?,
                ..Default::default()
            },
            summary: Summary { model_version, records_trained, ..Default::default() },
            timesheet: Timesheet::default(),
            callers: BTreeMap::new(),
            replicas: BTreeMap::new(),
            launched: BTreeMap::new(),
            last_crash: None,
            doomed: BTreeSet::new(),
            mourned: BTreeMap::new(),
            budget: Budget::default(),
            deaths: Vec::new(),
            lost_servers: Vec::new(),
            failure: None,
            stop: None,
            ended: false,
            untold: BTreeSet::new(),
        };
        let notes = Notes { tenure, written: journal.clone(), journal }.into();
        let history = gradhive_monitor::History::read(&folder)?;
        Ok(Arc::new_cyclic(|job| Self {
            monitor: Monitor::new(&order, history, job.clone()),
            order,
            folder,
            token,
            addr,
            notes,
            state: state.into(),
            changed: Notify::new(),
            wakers: DashMap::new(),
        }))
    }

    /// As the job was started. The counts of processes are in [`State::wanted`].
    pub(crate) fn settings(&self) -> &Settings {
        &self.order.settings
    }

    pub(crate) fn launches(&self) -> bool {
        self.settings().launcher != Some(Launcher::None)
    }

    /// Since the command began, over any number of masters.
    pub(crate) fn elapsed(&self) -> Duration {
        self.order.began.elapsed().unwrap_or_default()
    }

    /// Fails if another master has taken over. Whatever changes the folder or a process asks first.
    pub(crate) fn check_tenure(&self) -> Result<()> {
        self.notes.lock().tenure.check()
    }

    pub(crate) fn generation(&self) -> Generation {
        self.notes.lock().tenure.generation()
    }

    pub(crate) fn next_generation(&self) -> Result<Generation> {
        self.notes.lock().tenure.renew()
    }

    /// Reads or changes the journal, in memory.
    pub(crate) fn journal<T>(&self, act: impl FnOnce(&mut Journal) -> T) -> T {
        act(&mut self.notes.lock().journal)
    }

    /// Puts the journal on disk, if it has changed.
    pub(crate) fn persist(&self) -> Result<()> {
        let Notes { tenure, journal, written } = &mut *self.notes.lock();
        if journal != written {
            tenure.leave_notes(journal)?;
            written.clone_from(journal);
        }
        Ok(())
    }

    pub(crate) fn read<T>(&self, look: impl FnOnce(&State) -> T) -> T {
        look(&self.state.lock())
    }

    /// Changes the state, and wakes whoever may care.
    pub(crate) fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let was_ended = state.ended;
        let outcome = change(&mut state);
        for id in state.scheduler.take_changed() {
            self.waker(id).notify_waiters();
        }
        if state.ended && !was_ended {
            self.wakers.iter().for_each(|waker| waker.notify_waiters());
        }
        self.changed.notify_waiters();
        outcome
    }

    /// Waits until `look` finds something.
    pub(crate) async fn until<T>(&self, look: impl Fn(&State) -> Option<T>) -> T {
        self.until_on(&self.changed, look).await
    }

    /// As [`Self::until`], looking only when `worker`'s leases change or the job ends.
    pub(crate) async fn until_for<T>(
        &self,
        worker: WorkerId,
        look: impl Fn(&State) -> Option<T>,
    ) -> T {
        self.until_on(&self.waker(worker), look).await
    }

    async fn until_on<T>(&self, signal: &Notify, look: impl Fn(&State) -> Option<T>) -> T {
        loop {
            let signalled = signal.notified();
            if let Some(found) = self.read(&look) {
                return found;
            }
            signalled.await;
        }
    }

    fn waker(&self, worker: WorkerId) -> Arc<Notify> {
        self.wakers.entry(worker).or_default().clone()
    }

    /// Ends the job with `error`, unless something else came first.
    pub(crate) fn fail(&self, error: Error) {
        self.update(|state| state.failure = state.failure.take().or(Some(error)));
    }

    /// As [`Self::fail`], but with a checkpoint first.
    pub(crate) fn stop(&self, why: Error) {
        self.update(|state| state.stop = state.stop.take().or(Some(why)));
    }

    pub(crate) fn set_activity(&self, activity: &str) {
        tracing::debug!(activity);
        self.update(|state| state.progress.activity = activity.to_owned());
    }

    /// Tells the person running the job. A folder that can't be written fails it.
    pub(crate) fn tell(&self, message: impl Display) {
        self.tell_as(EventKind::Other, message);
    }

    /// The same, for an event that the page sets apart.
    pub(crate) fn tell_as(&self, kind: EventKind, message: impl Display) {
        tracing::info!(target: EVENT_TARGET, "{message}");
        if self.settings().launcher == Some(Launcher::Kubernetes) {
            gradhive_kube::print_event(&message.to_string());
        } else if self.order.is_by_hand {
            gradhive_launch::say(&message.to_string());
        }
        let event = Event {
            elapsed_s: self.elapsed().as_secs_f64(),
            message: message.to_string(),
            time: Some(time_now()),
            model_version: Some(self.read(|state| state.progress.model_version)),
            kind,
        };
        self.monitor.note_event(event.clone());
        if let Err(error) = self.check_tenure().and_then(|()| self.folder.add_event(&event)) {
            self.fail(error);
        }
    }
}
