//! The coordinator behind its lock, with what the master's tasks share.
//!
//! The lock is held only while an event is handled, which does no I/O but for lines of the log. So no
//! call to the store or to another process can hold up a heartbeat.

use std::fmt::Display;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use dashmap::DashMap;
use gradhive_control::{Action, Coordinator, Event, JobConfig, Progress, Purpose, Refusal};
use gradhive_core::settings::{Launcher, Settings};
use gradhive_core::{Error, Result, WorkerId};
use gradhive_launch::{Caller, JobSpec};
use gradhive_process::EVENT_TARGET;
use gradhive_rpc::Token;
use gradhive_storage::{Contents, EventKind, JobFolder, LeaderLease, time_now};
use gradhive_stream::Committer;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot, watch};

use crate::events::EventLog;
use crate::monitor::Monitor;
use crate::predictions::Predictions;
use crate::step_times::StepTimeTotals;
use crate::store::JobStore;
use crate::store_thread::StoreThread;
use crate::streaming::Stream;

/// What [`crate::actions`] is given to do, in order.
pub(crate) enum Queued {
    Action(Action),
    /// Answered once everything before it has been begun.
    Barrier(oneshot::Sender<()>),
}

/// Ends the process if it is dropped by a panic. A task that panicked would otherwise end alone, and the
/// job would wait for it for ever, where a master that exits is replaced.
pub(crate) struct ExitOnPanic;

impl Drop for ExitOnPanic {
    fn drop(&mut self) {
        if std::thread::panicking() {
            // The status that a panic on the main thread gives.
            std::process::exit(101);
        }
    }
}

/// The indexed data as workers get it, and a digest of it with the settings.
pub(crate) type Description = (Bytes, u64);

pub(crate) struct Master {
    pub job_spec: JobSpec,
    /// Fenced, so that nothing is written once another master has taken over.
    pub folder: JobFolder,
    pub lease: Arc<LeaderLease>,
    pub token: Token,
    /// Where this master listens.
    pub addr: String,
    /// The job's latest sound checkpoint when this master started.
    pub resumed_from: Option<Contents>,
    pub store: StoreThread,
    pub events: EventLog,
    /// Its locks are taken after the coordinator's, never before.
    pub monitor: Arc<Monitor>,
    pub step_times: Mutex<StepTimeTotals>,
    pub description: watch::Sender<Option<Description>>,
    /// Where the outputs go, if the job predicts.
    pub predictions: OnceLock<Predictions>,
    /// The job's stream, once it is open.
    pub stream: OnceLock<Stream>,
    /// The job's summary, from the moment that the other processes may be told that it has ended.
    pub ending: watch::Sender<Option<gradhive_storage::Summary>>,
    coordinator: Mutex<Coordinator>,
    queue: mpsc::UnboundedSender<Queued>,
    has_outcome: Notify,
    /// One for each worker, so that a change to one's leases doesn't wake them all.
    wakers: DashMap<WorkerId, Arc<Notify>>,
}

impl Master {
    /// Reads what earlier masters left. The receiver is for [`crate::actions::carry_out`].
    pub(crate) fn new(
        job_spec: JobSpec,
        lease: Arc<LeaderLease>,
        (token, addr): (Token, String),
    ) -> Result<(Arc<Self>, mpsc::UnboundedReceiver<Queued>)> {
        let folder = job_spec.folder().fenced(lease.clone());
        let ((latest, journal), monitor) = folder.both(
            || {
                folder
                    .both(|| folder.checkpoints().latest_sound(), || folder.generations().journal())
            },
            || Monitor::new(&job_spec, &folder, lease.clone()).map(Arc::new),
        )?;
        let resumed_from = latest.map(|own| own.contents().clone());
        let saved = resumed_from.as_ref().map(|contents| &contents.applied);
        let so_far = Progress {
            model_version: saved.map_or(0, |applied| applied.version()),
            records_trained: saved.map_or(0, |applied| applied.records),
            checkpoint_version: saved.map(|applied| applied.version()),
            ..Progress::default()
        };
        let coordinator = Coordinator::new(config_of(&job_spec), journal, so_far, Instant::now());
        let (queue, queued) = mpsc::unbounded_channel();
        let master = Arc::new_cyclic(|own: &std::sync::Weak<Self>| {
            let own = own.clone();
            let fail = move |error| {
                own.upgrade().into_iter().for_each(|own| own.fail(Error::clone(&error)))
            };
            Self {
                store: StoreThread::start(JobStore::new(
                    &job_spec.folder(),
                    lease.clone(),
                    monitor.clone(),
                )),
                events: EventLog::start(folder.clone(), job_spec.settings.is_stream(), fail),
                step_times: Mutex::default(),
                description: watch::Sender::new(None),
                predictions: OnceLock::new(),
                stream: OnceLock::new(),
                ending: watch::Sender::new(None),
                coordinator: coordinator.into(),
                has_outcome: Notify::new(),
                wakers: DashMap::new(),
                job_spec,
                folder,
                lease,
                token,
                addr,
                resumed_from,
                monitor,
                queue,
            }
        });
        Ok((master, queued))
    }

    /// As the job was started.
    pub(crate) fn settings(&self) -> &Settings {
        &self.job_spec.settings
    }

    /// Since the command began, over any number of masters.
    pub(crate) fn elapsed(&self) -> Duration {
        self.job_spec.began.elapsed().unwrap_or_default()
    }

    /// Gives the coordinator an event, and sets going whatever it decides.
    pub(crate) fn handle(&self, event: Event) -> Result<(), Refusal> {
        self.handle_watching(event, |_| ())
    }

    /// The same, for an event that can't be refused.
    pub(crate) fn notify(&self, event: Event) {
        let _ = self.handle(event);
    }

    /// The same, showing each action to `watch` first.
    pub(crate) fn handle_watching(
        &self,
        event: Event,
        mut watch: impl FnMut(&Action),
    ) -> Result<(), Refusal> {
        let (_guard, mut coordinator) = (ExitOnPanic, self.coordinator.lock());
        let outcome = coordinator.handle(Instant::now(), event);
        for action in coordinator.take_actions() {
            watch(&action);
            match action {
                Action::Wake(worker) => self.waker(worker).notify_waiters(),
                Action::Forget(role) => self.monitor.tracker.lock().forget(role),
                Action::Tell(kind, message) => self.record_event(kind, message, &coordinator),
                Action::Commit(offsets) => {
                    self.committer().into_iter().for_each(|own| own.commit(offsets.clone()))
                }
                // It fails only once the runtime is being shut down.
                other => drop(self.queue.send(Queued::Action(other))),
            }
        }
        if coordinator.outcome().is_some() {
            self.has_outcome.notify_one();
        }
        outcome
    }

    /// What tells a topic's brokers how far the job is.
    pub(crate) fn committer(&self) -> Option<&dyn Committer> {
        self.stream.get()?.committer.as_deref()
    }

    pub(crate) fn read<T>(&self, look: impl FnOnce(&Coordinator) -> T) -> T {
        look(&self.coordinator.lock())
    }

    /// Ends the job with `error`, unless it has ended.
    pub(crate) fn fail(&self, error: Error) {
        self.notify(Event::Fail(error));
    }

    /// Waits until the coordinator has ended the job. One task may call this.
    pub(crate) async fn outcome(&self) -> Result<String> {
        loop {
            if let Some(outcome) = self.read(|coordinator| coordinator.outcome().cloned()) {
                return outcome;
            }
            self.has_outcome.notified().await;
        }
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.ending.borrow().is_some()
    }

    /// Waits until the other processes may be told that the job has ended.
    pub(crate) async fn ends(&self) {
        let _ = self.ending.subscribe().wait_for(Option::is_some).await;
    }

    /// Waits until every write that the coordinator has asked for so far is done. Fails if one did.
    pub(crate) async fn flush_store(&self) -> Result<()> {
        let (sender, begun) = oneshot::channel();
        let _ = self.queue.send(Queued::Barrier(sender));
        let _ = begun.await;
        self.store.run(|store| store.check()).await
    }

    /// Signalled when `worker`'s assignment changes.
    pub(crate) fn waker(&self, worker: WorkerId) -> Arc<Notify> {
        self.wakers.entry(worker).or_default().clone()
    }

    /// Tells the person running the job.
    pub(crate) fn tell(&self, message: impl Display) {
        self.tell_as(EventKind::Other, message);
    }

    /// The same, for an event that the page sets apart.
    pub(crate) fn tell_as(&self, kind: EventKind, message: impl Display) {
        self.read(|coordinator| self.record_event(kind, message.to_string(), coordinator));
    }

    fn record_event(&self, kind: EventKind, message: String, coordinator: &Coordinator) {
        tracing::info!(target: EVENT_TARGET, "{message}");
        if self.settings().launcher == Some(Launcher::Kubernetes) {
            gradhive_kube::print_event(&message);
        } else if self.job_spec.is_by_hand {
            gradhive_process::say_without_waiting(&message);
        }
        let event = gradhive_storage::Event {
            elapsed_s: self.elapsed().as_secs_f64(),
            message,
            time: Some(time_now()),
            model_version: Some(coordinator.progress().model_version),
            kind,
        };
        self.monitor.records.lock().history.add_event(event.clone());
        self.events.add(event);
    }
}

fn config_of(job_spec: &JobSpec) -> JobConfig {
    JobConfig {
        settings: job_spec.settings.clone(),
        purpose: match job_spec.evaluate_model.clone() {
            None => Purpose::Train,
            Some(path) if job_spec.predicts => Purpose::Predict(path),
            Some(path) => Purpose::Evaluate(path),
        },
        inherits_metrics: job_spec.inherits_metrics,
        is_reviewed: job_spec.caller == Some(Caller::Reviews),
        server_addrs: job_spec.ps_addrs.clone(),
        connect_timeout: job_spec.timeouts.connect_timeout,
        silence_timeout: job_spec.timeouts.silence_timeout,
        predecessor: job_spec.predecessor.clone(),
        began_s: job_spec
            .began
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default()
            .as_secs_f64(),
        elapsed_at_start: job_spec.began.elapsed().unwrap_or_default(),
    }
}
