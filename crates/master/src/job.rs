//! What the master's tasks share: the driver, the gRPC service and the supervisor.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use dashmap::DashMap;
use gradhive_core::settings::{Launcher, Settings};
use gradhive_core::{Error, Generation, Result, WorkerId};
use gradhive_launch::Order;
use gradhive_model::internal::ModelSpec;
use gradhive_rpc::Token;
use gradhive_rpc::proto::ProgressResponse;
use gradhive_storage::{Event, JobFolder, Summary};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::judge::Scores;
use crate::scheduler::Scheduler;

/// A worker that answers, but is this long on one minibatch, loses its leases.
pub(crate) const STALL: Duration = Duration::from_secs(600);

pub(crate) struct State {
    pub scheduler: Scheduler,
    /// By id, as servers become known.
    pub server_addrs: Vec<Option<String>>,
    /// Set once the servers are loaded, and then given to workers.
    pub loaded_addrs: Vec<String>,
    pub data_json: Option<Bytes>,
    /// From the first worker to join.
    pub spec: Option<Arc<ModelSpec>>,
    pub scores: Scores,
    pub progress: ProgressResponse,
    pub summary: Summary,
    /// The first reason to end the job that came from outside the driver.
    pub failure: Option<Error>,
    pub ended: bool,
    /// Workers that have been in touch and haven't heard that the job ended.
    pub untold: BTreeSet<WorkerId>,
}

pub(crate) struct Job {
    pub order: Order,
    pub folder: JobFolder,
    pub token: Token,
    pub generation: Generation,
    pub started: Instant,
    state: Mutex<State>,
    changed: Notify,
    /// One for each worker, so that a change to one doesn't wake them all.
    wakers: DashMap<WorkerId, Arc<Notify>>,
}

impl Job {
    pub(crate) fn new(
        order: Order,
        folder: JobFolder,
        (token, generation): (Token, Generation),
        started: Instant,
    ) -> Self {
        let given = |id| order.ps_addrs.get(id as usize).cloned();
        let state = State {
            scheduler: Scheduler::new(order.patience.silence_timeout.0, STALL),
            server_addrs: (0..order.settings.num_ps_pods).map(given).collect(),
            loaded_addrs: Vec::new(),
            data_json: None,
            spec: None,
            scores: Scores::default(),
            progress: ProgressResponse::default(),
            summary: Summary::default(),
            failure: None,
            ended: false,
            untold: BTreeSet::new(),
        };
        Self {
            order,
            folder,
            token,
            generation,
            started,
            state: state.into(),
            changed: Notify::new(),
            wakers: DashMap::new(),
        }
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.order.settings
    }

    pub(crate) fn launches_locally(&self) -> bool {
        self.settings().launcher == Some(Launcher::Local)
    }

    pub(crate) fn elapsed_s(&self) -> f64 {
        self.started.elapsed().as_secs_f64()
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

    pub(crate) fn set_activity(&self, activity: &str) {
        tracing::debug!(activity);
        self.update(|state| state.progress.activity = activity.to_owned());
    }

    /// Tells the person running the job.
    pub(crate) fn tell(&self, message: impl Display) -> Result<()> {
        tracing::info!("{message}");
        self.folder.add_event(&Event { elapsed_s: self.elapsed_s(), message: message.to_string() })
    }
}
