//! Puts a real [`Coordinator`] and [`JobStore`] on the simulated network.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use gradhive_control::{
    Action, Answer, Bulk, Coordinator, DataInfo, Event, JobConfig, Journal, Progress, Purpose,
    Refusal, Request, RequestId, SplitInfo, StoreOp, StreamInfo,
};
use gradhive_core::settings::Span;
use gradhive_core::stream::Offsets;
use gradhive_core::{Error, Generation, Result, WorkerId};
use gradhive_master::{Curves, JobStore};
use gradhive_storage::{
    Checkpoint, CheckpointId, CheckpointStore, EventKind, JobFolder, LeaderLease, MetricsLine,
};

use crate::model::{self, RECORDS};
use crate::network::{Assignment, Body, Input, Network, Pid, Reply, Rpc, pid_of};
use crate::notable::{CHAIN_WENT, READ_CHAIN, WROTE_INCREMENT};
use crate::scenario::{SILENCE, Sabotage, Scenario};

const HOLD: Duration = Duration::from_millis(500);

struct NoCurves;

impl Curves for NoCurves {
    fn add(&self, _: MetricsLine) {}

    fn redraw(&self, _: Generation, _: Vec<MetricsLine>) {}
}

pub struct Master {
    pid: Pid,
    pub coordinator: Coordinator,
    pub lease: Arc<LeaderLease>,
    scenario: Scenario,
    store: JobStore,
    checkpoints: CheckpointStore,
    /// How far it has read its stream.
    offsets: Offsets,
    /// The first is under way.
    store_queue: VecDeque<(RequestId, StoreOp)>,
    /// The generation in which the journal was last written.
    journal_in: Generation,
    /// Its calls to servers, by their ids.
    calls: BTreeMap<u64, RequestId>,
    /// The heartbeats that wait for their workers' assignments to change.
    held: BTreeMap<WorkerId, Rc<Rpc>>,
    /// The actions that need more than this process and the network.
    pub for_the_world: Vec<Action>,
}

impl Master {
    pub fn start(
        (pid, scenario): (Pid, Scenario),
        folder: &JobFolder,
        predecessor: Option<String>,
        net: &Network,
    ) -> Result<Self> {
        let generations = folder.generations();
        let lease =
            Arc::new(generations.claim_after(generations.latest()?)?.expect("no other claims now"));
        let config = JobConfig {
            settings: scenario.settings(),
            purpose: Purpose::Train,
            inherits_metrics: false,
            is_reviewed: false,
            server_addrs: Vec::new(),
            connect_timeout: Span(Duration::from_secs(60)),
            silence_timeout: Span(SILENCE),
            predecessor,
            began_s: 0.0,
            elapsed_at_start: net.now - net.start,
        };
        let journal: Option<Journal> = generations.journal()?;
        let (store_queue, calls, held, for_the_world) = Default::default();
        Ok(Self {
            pid,
            coordinator: Coordinator::new(config, journal, Progress::default(), net.now),
            store: JobStore::new(folder, lease.clone(), Arc::new(NoCurves)),
            checkpoints: folder.checkpoints(),
            journal_in: Generation(0),
            offsets: Offsets::new(),
            lease,
            scenario,
            store_queue,
            calls,
            held,
            for_the_world,
        })
    }

    pub fn handle(&mut self, event: Event, net: &mut Network) -> Result<(), Refusal> {
        let outcome = self.coordinator.handle(net.now, event);
        self.coordinator.take_actions().into_iter().for_each(|action| self.begin(action, net));
        outcome
    }

    pub fn notify(&mut self, event: Event, net: &mut Network) {
        self.handle(event, net).unwrap();
    }

    fn begin(&mut self, action: Action, net: &mut Network) {
        match action {
            Action::Send(id, Request::Call(at, to, call)) => {
                self.calls.insert(net.call(self.pid, pid_of(&to), Body::Control(at, call)), id);
            }
            Action::Send(id, Request::Store(operation)) => {
                self.store_queue.push_back((id, operation));
                if self.store_queue.len() == 1 {
                    self.start_store(net);
                }
            }
            Action::Send(id, Request::Bulk(work)) if !matches!(work, Bulk::Export { .. }) => {
                let answer = match work {
                    Bulk::ReadData => Answer::Data(self.data(net).into()),
                    Bulk::CheckMetrics(_) => Answer::FixedMetrics(Vec::new()),
                    other => Answer::Text(format!("{other:?}")),
                };
                let delay = net.up_to(100);
                net.after(delay, self.pid, Input::Event(Event::Answered(id, Ok(answer)).into()));
            }
            Action::Send(id, Request::Stream(operation)) => {
                let reader = (self.lease.generation(), &mut self.offsets, self.scenario.plan());
                let arrival = net.topic.run(operation, reader, net.now - net.start);
                let delay = net.up_to(if arrival.segment.is_some() { 100 } else { 250 });
                net.after(
                    delay,
                    self.pid,
                    Input::Event(Event::Answered(id, Ok(Answer::Arrival(arrival))).into()),
                );
            }
            Action::Commit(offsets) => net.topic.committed = offsets,
            Action::Cancel(number) => {
                self.calls.retain(|&call, id| id.number != number || !net.close(call));
            }
            Action::Wake(worker) => self.answer_heartbeat(worker, net),
            Action::Forget(_) => {}
            other => self.for_the_world.push(other),
        }
    }

    fn data(&self, net: &Network) -> DataInfo {
        let last_step =
            net.topic.history.as_ref().and_then(|all| all.last()).map(|last| last.steps.end);
        let split = |records: u64| {
            Some(SplitInfo {
                records,
                minibatches: records,
                block_records: 1,
                window_minibatches: 3,
                ..Default::default()
            })
        };
        DataInfo {
            schema: model::SCHEMA.clone(),
            plan: self.scenario.plan(),
            training: split(RECORDS as u64),
            validation: split(2).filter(|_| !self.scenario.is_stream),
            stream: self
                .scenario
                .is_stream
                .then(|| StreamInfo { last_step, ..StreamInfo::default() }),
            records_skipped: 0,
            digest: 0,
            code: Default::default(),
            resumed_spec: None,
        }
    }

    fn start_store(&self, net: &mut Network) {
        let latency = net.store_latency();
        net.after(latency, self.pid, Input::WorkDone);
    }

    /// Runs the operation that is at the head of the store's queue.
    pub fn finish_store_operation(&mut self, net: &mut Network) {
        let (id, operation) = self.store_queue.pop_front().unwrap();
        if !self.store_queue.is_empty() {
            self.start_store(net);
        }
        let generation = self.lease.generation();
        let is_dropped = self.scenario.sabotage == Some(Sabotage::NoJournal)
            && matches!(operation, StoreOp::WriteJournal(_))
            && std::mem::replace(&mut self.journal_in, generation) == generation;
        let news = match operation {
            StoreOp::CommitCheckpoint { id, parent: Some(_), .. } => {
                Some(format!("{WROTE_INCREMENT} {id}"))
            }
            StoreOp::OpenCheckpoint(id) if self.is_increment(id) => {
                Some(format!("{READ_CHAIN} {id}"))
            }
            _ => None,
        };
        self.for_the_world.extend(news.map(|news| Action::Tell(EventKind::Other, news)));
        let is_commit = matches!(operation, StoreOp::CommitCheckpoint { .. });
        let answer = match operation {
            _ if is_dropped => Ok(Answer::Done),
            // The world has read the model from the servers, and no files were written.
            StoreOp::PublishExport(_) => self.lease.confirm().map(|()| Answer::Done),
            operation => self.store.run(operation),
        };
        if is_commit && matches!(answer, Ok(Answer::Found(false))) {
            self.for_the_world.push(Action::Tell(EventKind::Other, CHAIN_WENT.into()));
        }
        self.notify(Event::Answered(id, answer), net);
    }

    fn is_increment(&self, id: CheckpointId) -> bool {
        let opened = Checkpoint::open(self.checkpoints.location(id));
        opened.is_ok_and(|checkpoint| checkpoint.size().increments > 0)
    }

    /// Runs what is left in the store's queue, as the master does before it writes its summary.
    pub fn flush_store(&mut self) {
        for (_, operation) in self.store_queue.drain(..) {
            if !matches!(operation, StoreOp::PublishExport(_)) {
                drop(self.store.run(operation));
            }
        }
    }

    pub fn take_request(&mut self, rpc: Rc<Rpc>, net: &mut Network) {
        let event = match &rpc.body {
            Body::Register { id, instance, leaving } => {
                Event::ServerRegistered { id: *id, instance: instance.clone(), leaving: *leaving }
            }
            Body::Join(applicant) => Event::WorkerJoined(applicant.clone()),
            Body::Watch { worker, beat, .. } => Event::Heartbeat(*worker, beat.clone()),
            &Body::Done { worker, generation, lease, ref result } => {
                Event::TaskDone { worker, generation, lease, result: result.clone() }
            }
            &Body::Leave(worker) => {
                Event::WorkerLeft { worker, cause: "asked to end".into(), preempted: true }
            }
            other => unreachable!("{other:?}"),
        };
        match (self.handle(event, net), &rpc.body) {
            (Err(Refusal::NotReady), _) => net.retry(rpc),
            (Ok(()), &Body::Watch { worker, revision, .. }) => {
                self.answer_heartbeat(worker.id, net);
                net.after(HOLD, self.pid, Input::HoldEnds(rpc.id));
                self.held.insert(worker.id, rpc);
                if self.coordinator.assignment(worker).is_ok_and(|own| own.revision != revision) {
                    self.answer_heartbeat(worker.id, net);
                }
            }
            (outcome, _) => net.reply(rpc, Reply::FromMaster(outcome.map(|()| None))),
        }
    }

    pub fn end_hold(&mut self, id: u64, net: &mut Network) {
        if let Some((&worker, _)) = self.held.iter().find(|(_, rpc)| rpc.id == id) {
            self.answer_heartbeat(worker, net);
        }
    }

    fn answer_heartbeat(&mut self, worker: WorkerId, net: &mut Network) {
        let Some(rpc) = self.held.remove(&worker) else { return };
        let Body::Watch { worker, .. } = rpc.body else { unreachable!() };
        let assignment = self.coordinator.assignment(worker).map(|own| {
            Some(Assignment {
                revision: own.revision,
                placement: own.placement.cloned(),
                leases: own.leases.to_vec(),
            })
        });
        net.reply(rpc, Reply::FromMaster(assignment));
    }

    /// The heartbeats that it holds, which their workers must send again once it is gone.
    pub fn take_held(&mut self) -> impl Iterator<Item = Rc<Rpc>> + use<> {
        std::mem::take(&mut self.held).into_values()
    }

    pub fn take_reply(&mut self, rpc: &Rpc, reply: Reply, net: &mut Network) {
        let (Some(id), Reply::Control(answer)) = (self.calls.remove(&rpc.id), reply) else {
            unreachable!()
        };
        let answer = answer
            .map_err(|status| Error::failed(format!("{:?}: {}", status.code(), status.message())));
        self.notify(Event::Answered(id, answer), net);
    }
}
