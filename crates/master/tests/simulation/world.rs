//! Servers, a master and a network around the real [`Shard`] and [`Scheduler`].

use std::time::{Duration, Instant};

use gradhive_core::random::{Purpose, Rng};
use gradhive_core::{Applied, LeaseId, ServerId, StepSet, Task, WorkerId};
use gradhive_master::scheduler::{Beat, Dealing, Identity, Scheduler};
use gradhive_params::{Contribution, DensePiece};
use gradhive_ps::{Exchange, Readiness, Received, Refusal, Shard};
use gradhive_rpc::proto::exchange_request::Header;
use gradhive_rpc::{Payload, ShardConfig};

use crate::model;
use crate::worker::{Orders, Reply, Worker};

const SILENCE: Duration = Duration::from_secs(10);
/// Faults stop after the first, and the job must end by the second.
const ROUGH_TURNS: u32 = 1500;
const MOST_TURNS: u32 = 30_000;
const WORKER_IDS: usize = 3;

#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub is_async: bool,
    pub confirms: bool,
    pub keeps_ledger: bool,
}

#[derive(Clone, Debug)]
enum Message {
    Request(Identity, u64, Header, Vec<f32>),
    Reply(Identity, u64, u32, Reply),
    Orders(Identity, Orders),
    Done(Identity, u64, LeaseId),
    /// A late copy of the master's call: the generation, the server and the serial.
    Pause(u64, usize, u64),
}

/// A checkpoint being taken, one call at a time.
enum Cut {
    /// The steps of those paused so far, and their number.
    Pausing(StepSet, usize),
    /// With the tries left.
    Aligning(StepSet, u32),
    Resuming(usize),
}

pub struct World {
    rules: Rules,
    rng: Rng,
    now: Instant,
    network: Vec<Message>,
    /// Every process that lives, whatever the master thinks of it.
    workers: Vec<Worker>,
    births: u64,
    servers: Vec<Shard>,
    generation: u64,
    scheduler: Scheduler,
    /// The end of the steps that have been dealt, unless none have in this generation.
    limit: Option<u64>,
    serial: u64,
    cut: Option<Cut>,
    checkpoint: (Applied, Vec<DensePiece>),
}

impl World {
    pub fn new(rules: Rules, seed: u64) -> Self {
        let (network, workers, servers, checkpoint) = Default::default();
        let (rng, scheduler) =
            (Rng::new(seed, Purpose::Minibatch, &[]), Scheduler::new(SILENCE, SILENCE));
        let now = Instant::now();
        let mut world = Self {
            rules,
            rng,
            now,
            network,
            workers,
            births: 0,
            servers,
            generation: 0,
            scheduler,
            limit: None,
            serial: 0,
            cut: None,
            checkpoint,
        };
        world.roll_back();
        world.hire();
        world
    }

    /// The weights at the end of the job.
    pub fn run(mut self) -> Result<Vec<f32>, String> {
        let steps = model::plan(self.rules.is_async).steps();
        for turn in 0..MOST_TURNS {
            let is_rough = turn < ROUGH_TURNS;
            match self.rng.below(100) {
                0..60 => self.deliver(is_rough)?,
                60..78 => self.work(),
                78..88 => self.beat(),
                88..98 => self.drive()?,
                _ if is_rough => self.fault(),
                _ => self.tick(Duration::from_secs(1)),
            }
            if self.servers.iter().all(|server| server.version() == steps) {
                return Ok(self
                    .servers
                    .iter()
                    .flat_map(|server| server.read_dense(0..server.dense_values()).unwrap().values)
                    .collect());
            }
        }
        Err("it never ended".into())
    }

    fn pick(&mut self, len: usize) -> Option<usize> {
        (len > 0).then(|| self.rng.below(len))
    }

    fn fault(&mut self) {
        match self.rng.below(12) {
            0..3 => self.hire(),
            3..6 => {
                let Some(at) = self.pick(self.workers.len()) else { return };
                let id = self.workers[at].identity.id;
                // It dies and is seen to, or dies unseen, or is thought dead and goes on.
                let fate = self.rng.below(3);
                (fate != 1).then(|| self.scheduler.leave(id, self.now));
                (fate != 2).then(|| self.workers.swap_remove(at));
            }
            6 => self.tick(SILENCE / 4),
            7 => self.roll_back(),
            8 => {
                self.scheduler = Scheduler::new(SILENCE, SILENCE);
                self.servers.iter().for_each(Shard::forget_pauses);
                self.begin_generation();
            }
            _ if self.cut.is_none() => {
                (self.serial, self.cut) =
                    (self.serial + 1, Some(Cut::Pausing(StepSet::default(), 0)))
            }
            _ => {}
        }
    }

    fn hire(&mut self) {
        self.births += 1;
        let identity =
            Identity { id: WorkerId(self.rng.below(WORKER_IDS) as u32), incarnation: self.births };
        self.workers.push(Worker::new(identity, self.rules));
        self.scheduler.join(identity, self.now);
    }

    fn tick(&mut self, time: Duration) {
        self.now += time;
        self.scheduler.expire(self.now);
        self.scheduler.relieve(self.now);
    }

    fn begin_generation(&mut self) {
        (self.generation, self.limit, self.serial, self.cut) = (self.generation + 1, None, 0, None);
        self.scheduler.begin([], Dealing::Queue, self.now);
    }

    fn roll_back(&mut self) {
        let (servers, (start, pieces)) = (1 + self.rng.below(3) as u32, &self.checkpoint);
        let load = |server| {
            let (spec, plan, sync_tolerance) = (
                model::spec(),
                model::plan(self.rules.is_async),
                (!self.rules.is_async).then_some(0),
            );
            let config = ShardConfig {
                server,
                servers,
                spec,
                plan,
                seed: 0,
                sync_tolerance,
                staleness_modulation: false,
                start: start.clone(),
                prior_steps: 0,
            };
            let shard = Shard::new(config).unwrap();
            pieces.iter().for_each(|piece| shard.dense().restore(piece));
            shard
        };
        self.servers = (0..servers).map(ServerId).map(load).collect();
        self.begin_generation();
    }

    fn work(&mut self) {
        let Some(at) = self.pick(self.workers.len()) else { return self.hire() };
        let worker = &mut self.workers[at];
        let (identity, requests) = (worker.identity, worker.requests());
        let call = worker.calls;
        // A call is retried once its messages are lost, and now and then before.
        let is_its = |message: &Message| matches!(*message, Message::Request(w, c, ..) | Message::Reply(w, c, ..) if (w, c) == (identity, call));
        let is_due = !self.network.iter().any(is_its) || self.rng.below(20) == 0;
        let requests = if is_due { requests } else { Vec::new() };
        self.network.extend(
            requests
                .into_iter()
                .map(|(header, values)| Message::Request(identity, call, header, values)),
        );
        self.network.extend(
            worker
                .finished
                .drain(..)
                .map(|(generation, lease)| Message::Done(identity, generation, lease)),
        );
    }

    fn beat(&mut self) {
        let Some(at) = self.pick(self.workers.len()) else { return };
        let identity = self.workers[at].identity;
        if !self.scheduler.has(identity.id) {
            self.scheduler.join(identity, self.now);
        }
        let beat = Beat {
            progress: self.workers[at].calls,
            waiting: true,
            pace: Duration::from_millis(1 << self.rng.below(10)),
        };
        let heard = self.scheduler.hear(identity, beat, self.now);
        let Ok((revision, leases)) = heard.and(self.scheduler.leases(identity)) else {
            return drop(self.workers.swap_remove(at));
        };
        let orders = Orders {
            revision,
            generation: self.generation,
            servers: self.servers.len() as u32,
            leases: leases.to_vec(),
        };
        self.network.push(Message::Orders(identity, orders));
    }

    fn deliver(&mut self, is_rough: bool) -> Result<(), String> {
        let Some(at) = self.pick(self.network.len()) else { return Ok(()) };
        let message = match self.rng.below(10) {
            0 if is_rough => self.network[at].clone(),
            // Reports are retried until they arrive.
            1 if is_rough && !matches!(self.network[at], Message::Done(..)) => {
                self.network.swap_remove(at);
                return Ok(());
            }
            _ => self.network.swap_remove(at),
        };
        let mut workers = self.workers.iter_mut();
        match message {
            Message::Reply(to, call, server, reply) => workers
                .find(|w| w.identity == to)
                .into_iter()
                .for_each(|w| w.receive(call, server, reply.clone())),
            Message::Orders(to, orders) => {
                workers.find(|w| w.identity == to).into_iter().for_each(|w| w.hear(orders.clone()))
            }
            Message::Done(from, generation, lease) if generation == self.generation => {
                self.scheduler.complete(from, lease, self.now);
            }
            Message::Pause(generation, server, serial) if generation == self.generation => {
                self.servers[server].pause(serial)
            }
            Message::Request(from, call, header, values)
                if header.generation == self.generation =>
            {
                let server = header.server;
                match self.serve(header, values) {
                    Ok(reply) => self.network.push(Message::Reply(from, call, server, reply)),
                    Err(Refusal::Paused) => {}
                    Err(refusal) => return Err(format!("a server refused: {refusal}")),
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn serve(&self, header: Header, values: Vec<f32>) -> Result<Reply, Refusal> {
        let shard = &self.servers[header.server as usize];
        if !self.rules.keeps_ledger
            && header.push.as_ref().is_some_and(|push| shard.has_applied(push.step))
        {
            shard.dense().apply(&[Contribution { values: &values, absent: &[], weight: 1.0 }], 1.0);
        }
        let applied =
            |shard: &Shard| header.pull.as_ref().is_some_and(|pull| shard.has_applied(pull.step));
        let chunks = Payload { ids: vec![], values }.into_chunks();
        let received = Received::of_chunks(&header, shard.config(), chunks).unwrap();
        let Exchange { push, confirmations, pull } =
            Exchange::new(header.clone(), received, shard.config())?;
        shard.accept(push, &confirmations)?;
        Ok(match pull.as_ref().map(|pull| shard.readiness(pull, shard.version())) {
            Some(Readiness::Past) => Reply::Past(shard.version()),
            Some(Readiness::Needs(_)) => Reply::NotYet,
            _ => Reply::Done {
                values: pull.map(|pull| read(shard, pull)).unwrap_or_default(),
                applied: applied(shard),
            },
        })
    }

    /// Makes the master's next call.
    fn drive(&mut self) -> Result<(), String> {
        let serial = self.serial;
        self.cut = match self.cut.take() {
            None => {
                self.deal();
                None
            }
            Some(Cut::Pausing(mut steps, at)) if at < self.servers.len() => {
                self.servers[at].pause(serial);
                self.network.push(Message::Pause(self.generation, at, serial));
                steps.merge(&self.servers[at].applied().steps);
                Some(Cut::Pausing(steps, at + 1))
            }
            Some(Cut::Pausing(steps, _)) => Some(Cut::Aligning(steps, 8)),
            Some(Cut::Aligning(steps, _))
                if self.servers.iter().all(|server| server.applied().steps == steps) =>
            {
                let pieces = self.servers.iter().flat_map(|server| {
                    server.while_paused(serial, || server.dense().snapshot()).unwrap()
                });
                self.checkpoint = (self.servers[0].applied(), pieces.collect());
                Some(Cut::Resuming(0))
            }
            Some(Cut::Aligning(_, 0)) if self.rules.is_async => Some(Cut::Resuming(0)),
            Some(Cut::Aligning(_, 0)) => return Err("a synchronous cut needed a worker".into()),
            Some(Cut::Aligning(steps, tries)) => {
                let aligned =
                    self.servers[tries as usize % self.servers.len()].align(serial, steps.clone());
                aligned.map_err(|refusal| format!("a server can't catch up: {refusal}"))?;
                Some(Cut::Aligning(steps, tries - 1))
            }
            Some(Cut::Resuming(at)) => self
                .servers
                .get(at)
                .map(|server| server.resume(serial))
                .map(|()| Cut::Resuming(at + 1)),
        };
        Ok(())
    }

    fn deal(&mut self) {
        let applied: Vec<StepSet> =
            self.servers.iter().map(|server| server.applied().steps).collect();
        let (plan, floor) =
            (model::plan(self.rules.is_async), applied.iter().map(StepSet::floor).min().unwrap());
        let Some(cut) =
            plan.cut_after(floor).filter(|_| self.limit.is_none_or(|limit| limit == floor))
        else {
            return;
        };
        self.limit = Some(cut.step);
        self.servers.iter().for_each(|server| server.advance(cut.step, 1.0).unwrap());
        if self.rules.is_async {
            let runs = (floor..cut.step).step_by(3).map(|start| start..cut.step.min(start + 3));
            let lacking =
                runs.filter(|run| applied.iter().any(|steps| !steps.gaps(run.clone()).is_empty()));
            self.scheduler.begin(
                lacking.map(|steps| Task::Train { lane: 0, steps }),
                Dealing::Queue,
                self.now,
            );
        } else {
            let lanes = (0..plan.lanes).map(|lane| Task::Train { lane, steps: floor..cut.step });
            self.scheduler.begin(lanes, Dealing::Lanes, self.now);
        }
    }
}

fn read(shard: &Shard, pull: gradhive_ps::Pull) -> Vec<f32> {
    let (mut reading, mut payload) = (gradhive_ps::Reading::new(pull, shard), Payload::default());
    while let Some(chunk) = reading.next(shard) {
        payload.add(&chunk).unwrap();
    }
    payload.values
}
