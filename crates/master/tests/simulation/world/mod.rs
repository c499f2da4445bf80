//! The processes of a job, and what starts them: a launcher, and a user who runs the command again.

mod checks;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use gradhive_control::{
    Action, Answer, Bulk, Event, Instance, Ping, PingAnswer, ProcessCommand, Refusal, Request,
};
use gradhive_core::stream::{Segment, StreamState};
use gradhive_core::{
    Error, ErrorKind, Exit, Member, Placement, Result, Role, ShardRef, Stage, WorkerId,
};
use gradhive_ps::Server;
use gradhive_storage::store::Fence;
use gradhive_storage::{Checkpoint, JobFolder, MetricsLine};

use crate::follower::Follower;
use crate::holder::Holder;
use crate::master::Master;
use crate::model::{Export, spec};
use crate::network::{Body, Input, MASTER, Network, Pid, Reply, pid_of};
use crate::notable::{FOLLOWED, NOTABLE, STOPPED_STREAM};
use crate::scenario::{JOB_DIR, SILENCE, Sabotage, Scenario};
use crate::store::MemoryStore;
use crate::topic::PARTITION_RECORDS;
use crate::worker::Worker;

const TICK: Duration = Duration::from_millis(100);
const REGISTER_INTERVAL: Duration = Duration::from_millis(500);
/// After the last fault.
const TIME_TO_END: Duration = Duration::from_secs(300);
static TRACES: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("GRADHIVE_SIMULATION_TRACE").is_some());

/// What a job that succeeded left.
#[derive(Clone, Debug, PartialEq)]
pub struct Ending {
    pub export: Export,
    /// The version and the loss of each evaluation in `metrics.jsonl`.
    pub evaluations: Vec<(u64, f64)>,
    /// All that a stream has trained on.
    pub segments: Vec<Segment>,
    /// Those of [`NOTABLE`] that came up.
    pub seen: BTreeSet<&'static str>,
    pub took: Duration,
}

pub struct Process {
    pub role: Role,
    pub frozen_until: Instant,
    /// A server that has been told to end, and waits for a checkpoint.
    pub is_leaving: bool,
    pub master: Option<Box<Master>>,
    pub worker: Option<Box<Worker>>,
    holder: Option<Box<Holder>>,
}

pub struct World {
    pub scenario: Scenario,
    pub net: Network,
    pub store: MemoryStore,
    pub processes: BTreeMap<Pid, Process>,
    /// The servers of all processes, for others to read from directly.
    servers: BTreeMap<Pid, Arc<Server>>,
    /// The master that was started last, which may have died since.
    pub master: Pid,
    /// What the next master is told of the last.
    pub predecessor: Option<String>,
    launched: BTreeMap<Role, Pid>,
    /// The faults so far that may have ended a process. Three deaths in a row may rightly fail a job.
    pub deaths: u32,
    /// Whether a checkpoint has been damaged.
    pub has_damage: bool,
    /// The store's failures that had happened when the command was last run.
    failures_before: u32,
    export: Option<Export>,
    follower: Follower,
    /// How a stream stood when the job last ended, and whether it was free to publish.
    last_state: Option<StreamState>,
    was_publishing: bool,
    seen: BTreeSet<&'static str>,
    has_succeeded: bool,
}

impl World {
    pub fn new(scenario: Scenario, seed: u64) -> Self {
        let (processes, servers, launched, seen) = Default::default();
        Self {
            scenario,
            net: Network::new(seed, scenario.lossiness),
            store: MemoryStore::new(scenario.sabotage == Some(Sabotage::NoStoreFence)),
            processes,
            servers,
            master: MASTER,
            predecessor: None,
            launched,
            deaths: 0,
            has_damage: false,
            failures_before: 0,
            export: None,
            follower: Follower::default(),
            last_state: None,
            was_publishing: false,
            seen,
            has_succeeded: false,
        }
    }

    pub fn run(mut self) -> Result<Ending, String> {
        self.spawn(Role::Master);
        for _ in 0..self.scenario.faults {
            let pause = self.pause_between_faults();
            self.run_for(pause)?;
            if !self.has_succeeded {
                self.inject_fault();
            }
        }
        self.run_for(2 * SILENCE)?;
        self.net.lossiness = 0;
        self.run_for(TIME_TO_END)?;
        if !self.has_succeeded {
            return Err("it never ended".into());
        }
        self.store.0.lock().calls_until_failure = None;
        let checkpoints = self.folder().checkpoints();
        for id in checkpoints.list().unwrap().into_iter().filter(|_| !self.has_damage) {
            Checkpoint::open(checkpoints.location(id)).map_err(|flaw| flaw.to_string())?;
        }
        let evaluation = |line| match line {
            MetricsLine::Evaluation { model_version, metrics, .. } => {
                Some((model_version, metrics["loss"]))
            }
            MetricsLine::Train(_) => None,
        };
        let evaluations =
            self.folder().metrics().unwrap().into_iter().filter_map(evaluation).collect();
        let export = self.export.take().ok_or("it succeeded with no export")?;
        let segments =
            if self.scenario.is_stream { self.check_stream(&export)? } else { Vec::new() };
        Ok(Ending {
            export,
            evaluations,
            segments,
            seen: self.seen,
            took: self.net.now - self.net.start,
        })
    }

    /// Uses the job's folder, with none of the failures that are meant for the job.
    pub fn as_a_user<T>(&self, act: impl FnOnce(&JobFolder) -> T) -> T {
        let due = self.store.0.lock().calls_until_failure.take();
        let outcome = act(&self.folder());
        self.store.0.lock().calls_until_failure = due;
        outcome
    }

    pub fn folder(&self) -> JobFolder {
        JobFolder::new(self.store.at(Path::new(JOB_DIR)))
    }

    pub fn trace(&self, what: impl FnOnce() -> String) {
        if *TRACES {
            eprintln!("{:9.3} {}", (self.net.now - self.net.start).as_secs_f64(), what());
        }
    }

    pub fn note(&mut self, message: &str) {
        self.trace(|| message.to_owned());
        self.seen.extend(NOTABLE.into_iter().filter(|part| message.contains(part)));
    }

    fn run_for(&mut self, time: Duration) -> Result<(), String> {
        let limit = self.net.now + time;
        while !self.has_succeeded {
            let Some((to, input)) = self.net.next(limit) else {
                self.net.now = limit;
                break;
            };
            self.deliver(if to == MASTER { self.master } else { to }, input)?;
        }
        Ok(())
    }

    pub fn spawn(&mut self, role: Role) {
        let (pid, delay) = (self.net.next_number(), self.net.up_to(200));
        self.trace(|| format!("starting {role} as {pid}"));
        let (master, worker, holder) = Default::default();
        let process =
            Process { role, frozen_until: self.net.now, is_leaving: false, master, worker, holder };
        self.processes.insert(pid, process);
        match role {
            Role::Master => self.master = pid,
            _ => drop(self.launched.insert(role, pid)),
        }
        self.net.after(delay, pid, Input::Start);
    }

    /// Ends a process at once. The launcher tells whichever master runs.
    pub fn remove(&mut self, pid: Pid, preempted: bool) {
        let Some(mut process) = self.processes.remove(&pid) else { return };
        let role = process.role;
        self.trace(|| format!("{role} ({pid}) ends"));
        self.servers.remove(&pid);
        process
            .master
            .iter_mut()
            .flat_map(|master| master.take_held())
            .for_each(|rpc| self.net.retry(rpc));
        if self.launched.get(&role) == Some(&pid) {
            self.launched.remove(&role);
            let exit =
                Exit { role, code: None, preempted, description: format!("{role} was killed") };
            self.tell_master(Event::Exited(exit));
        }
    }

    /// Gives an event to the latest master, unless that has yet to start. It waits while that is frozen.
    pub fn tell_master(&mut self, event: Event) {
        self.net.after(Duration::ZERO, self.master, Input::Event(event.into()));
    }

    /// Ends every process, and runs the command again.
    pub fn restart_all(&mut self) {
        Vec::from_iter(self.processes.keys().copied())
            .into_iter()
            .for_each(|pid| self.remove(pid, false));
        (self.predecessor, self.failures_before) = (None, self.store.0.lock().failures);
        self.spawn(Role::Master);
    }

    fn deliver(&mut self, pid: Pid, input: Input) -> Result<(), String> {
        let Some(mut process) = self.processes.remove(&pid) else {
            if let Input::Request(rpc) = input {
                self.net.retry(rpc);
            }
            return Ok(());
        };
        let mut outcome = Ok(());
        match input {
            // A caller that gets no answer from a frozen master looks for its successor.
            Input::Request(rpc) if process.frozen_until > self.net.now && rpc.to == MASTER => {
                self.net.retry(rpc)
            }
            input if process.frozen_until > self.net.now => {
                self.net.after(process.frozen_until - self.net.now, pid, input);
            }
            Input::Retry(rpc) => self.net.attempt(rpc),
            Input::Reply(rpc, _) if !self.net.close(rpc.id) => {}
            Input::Exit => {
                self.processes.insert(pid, process);
                self.remove(pid, true);
                return Ok(());
            }
            input if process.role == Role::Master => {
                self.processes.insert(pid, process);
                return self.run_master(pid, input);
            }
            input => outcome = self.run_other(pid, &mut process, input),
        }
        self.processes.insert(pid, process);
        outcome
    }

    fn run_other(&mut self, pid: Pid, process: &mut Process, input: Input) -> Result<(), String> {
        if let Input::Start = input {
            self.start_other(pid, process);
        }
        let (net, Process { role, is_leaving, worker, holder, .. }) = (&mut self.net, process);
        let (servers, processes, now) = (&self.servers, &self.processes, net.now);
        let peers = |pid| {
            processes
                .get(&pid)
                .filter(|own| own.frozen_until <= now)
                .and(servers.get(&pid).cloned())
        };
        match (input, *role) {
            (Input::Start | Input::Timer, Role::Server(id)) => {
                let instance = Instance { addr: pid.to_string(), incarnation: pid, pid: 0 };
                net.call(pid, MASTER, Body::Register { id, instance, leaving: *is_leaving });
            }
            (Input::Reply(_, reply), Role::Server(_)) => match reply {
                Reply::FromMaster(Ok(_) | Err(Refusal::Taken)) => {
                    net.after(REGISTER_INTERVAL, pid, Input::Timer)
                }
                _ => net.after(Duration::ZERO, pid, Input::Exit),
            },
            (Input::Reply(rpc, reply), _) => {
                let reply = match holder {
                    Some(holder) => holder.take_reply(&rpc, reply),
                    None => Some(reply),
                };
                reply
                    .map(|reply| worker.as_mut().unwrap().take_reply(&rpc, reply, net))
                    .transpose()?;
            }
            (Input::Request(rpc), _) => holder.as_mut().unwrap().take_request(rpc, net, &peers),
            (Input::Background(work), _) => {
                let awake = servers.keys().filter_map(|&other| Some((other, peers(other)?)));
                holder.as_ref().unwrap().run(work, awake.collect(), net)
            }
            _ => {}
        }
        worker.iter_mut().for_each(|worker| worker.settle(net));
        holder.iter_mut().for_each(|holder| holder.settle(net, &peers));
        Ok(())
    }

    fn start_other(&mut self, pid: Pid, process: &mut Process) {
        let id = process.role.parts().1;
        let is_worker = matches!(process.role, Role::Worker(_));
        if !is_worker || self.scenario.servers == 0 {
            let holder = Holder::new(pid, process.role, &self.store, self.scenario.sabotage);
            self.servers.insert(pid, holder.server.clone());
            process.holder = Some(holder.into());
        }
        if is_worker {
            process
                .worker
                .insert(Worker::new(pid, WorkerId(id), self.scenario).into())
                .join(&mut self.net);
        }
    }

    fn run_master(&mut self, pid: Pid, input: Input) -> Result<(), String> {
        let slot = self.processes.get_mut(&pid).unwrap().master.take();
        let mut master = match (slot, &input) {
            (Some(master), _) => master,
            // One that was frozen as it started finds that another has been started since.
            (None, Input::Start) if pid != self.master => {
                self.remove(pid, false);
                return Ok(());
            }
            (None, Input::Start) => {
                match Master::start(
                    (pid, self.scenario),
                    &self.folder(),
                    self.predecessor.clone(),
                    &self.net,
                ) {
                    Ok(master) => master.into(),
                    Err(error) => return self.conclude(None, Err(error)),
                }
            }
            (None, _) => {
                if let Input::Request(rpc) = input {
                    self.net.retry(rpc);
                }
                return Ok(());
            }
        };
        if self.scenario.is_stream && matches!(input, Input::Timer) && self.net.rng.below(3) == 0 {
            self.follow()?;
        }
        let was_superseded = pid != self.master && self.is_superseded(&master);
        let changes_before = self.store.0.lock().changes;
        match input {
            Input::Start | Input::Timer => self.tick(pid, &mut master),
            Input::Request(rpc) => master.take_request(rpc, &mut self.net),
            Input::Reply(rpc, reply) => master.take_reply(&rpc, reply, &mut self.net),
            Input::HoldEnds(id) => master.end_hold(id, &mut self.net),
            Input::WorkDone => master.finish_store_operation(&mut self.net),
            Input::Event(event) => drop(master.handle(*event, &mut self.net)),
            Input::Retry(_) | Input::Background(_) | Input::Exit => unreachable!(),
        }
        if was_superseded && self.store.0.lock().changes != changes_before {
            return Err("a master that was superseded changed the job's folder".into());
        }
        for action in std::mem::take(&mut master.for_the_world) {
            self.act(pid, &master, action);
        }
        let Some(outcome) = master.coordinator.outcome().cloned() else {
            self.processes.get_mut(&pid).unwrap().master = Some(master);
            return Ok(());
        };
        master.take_held().for_each(|rpc| self.net.retry(rpc));
        if pid == self.master {
            return self.conclude(Some(&mut master), outcome);
        }
        outcome.err().into_iter().for_each(|error| self.note(&error.message));
        self.remove(pid, false);
        Ok(())
    }

    /// Looks past the store's interface, so that no failure gets in the way.
    fn is_superseded(&self, master: &Master) -> bool {
        let next = format!("{JOB_DIR}/generations/{}", master.lease.generation().0 + 1);
        self.store.0.lock().files.contains_key(&next)
    }

    fn tick(&mut self, pid: Pid, master: &mut Master) {
        self.net.after(TICK, pid, Input::Timer);
        master.notify(Event::Tick, &mut self.net);
        let running = Member { stage: Stage::Running, ..Member::default() };
        let launched = self.launched.keys().map(|&role| (role, running.clone())).collect();
        master.notify(Event::Launched(launched), &mut self.net);
        // It checks seldom, so that one that has been superseded has time to do harm.
        if self.net.rng.below(20) == 0 {
            master
                .lease
                .check()
                .unwrap_or_else(|error| master.notify(Event::Fail(error), &mut self.net));
        }
    }

    fn act(&mut self, pid: Pid, master: &Master, action: Action) {
        let reply = |world: &mut Self, delay, event: Event| {
            world.net.after(delay, pid, Input::Event(event.into()))
        };
        match action {
            Action::Tell(_, message) => self.note(&message),
            Action::Ping(ping) => {
                let (delay, answer) = self.ping(&ping);
                reply(self, delay, Event::Pinged(ping, answer));
            }
            Action::Dismiss(server, _) => self.net.after(TICK / 10, pid_of(&server), Input::Exit),
            Action::Process(..) if self.is_superseded(master) => {}
            Action::Process(role, command) => match (command, self.launched.get(&role).copied()) {
                (ProcessCommand::Start, None) => self.spawn(role),
                (ProcessCommand::Terminate, Some(other)) => self.terminate(other),
                (ProcessCommand::Kill, Some(other)) => self.remove(other, false),
                _ => {}
            },
            Action::Send(id, Request::Bulk(Bulk::Export { from, version, .. })) => {
                // If a server has died, the export waits until the coordinator gives it up.
                let Some(export) = self.read_model(&from, version) else { return };
                let stored = export
                    .and_then(|export| master.lease.check().map(|()| self.export = Some(export)));
                let delay = self.net.store_latency();
                reply(self, delay, Event::Answered(id, stored.map(|()| Answer::Done)));
            }
            other => unreachable!("{other:?}"),
        }
    }

    /// Asks a process to end, as SIGTERM does.
    pub fn terminate(&mut self, pid: Pid) {
        let Some(process) = self.processes.get_mut(&pid) else { return };
        match (&mut process.worker, &process.holder) {
            (Some(worker), _) => worker.leave(&mut self.net),
            (None, Some(_)) => {
                process.is_leaving = true;
                self.net.after(SILENCE, pid, Input::Exit);
            }
            (None, None) => self.remove(pid, true),
        }
    }

    fn ping(&mut self, ping: &Ping) -> (Duration, Result<PingAnswer>) {
        let pid = pid_of(&ping.to);
        match self.processes.get(&pid) {
            None => (self.net.up_to(2), Err(Error::failed("its port is closed"))),
            Some(process) if process.frozen_until > self.net.now => {
                (Duration::from_secs(1), Err(Error::failed("it doesn't answer")))
            }
            Some(process) => {
                let answer = PingAnswer { incarnation: pid, pid: 0, leaving: process.is_leaving };
                (self.net.up_to(2), Ok(answer))
            }
        }
    }
}
