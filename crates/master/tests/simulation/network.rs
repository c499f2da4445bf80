//! Simulated time, and calls that are delayed, lost, repeated and retried.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::{Duration, Instant};

use gradhive_control::{
    Answer, Applicant, Call, Event, Heartbeat, Identity, Instance, Refusal, TaskResult,
};
use gradhive_core::random::{Purpose, Rng};
use gradhive_core::{Generation, Holder, Lease, LeaseId, Placement, ShardRef};
use gradhive_rpc::proto::Chunk;
use gradhive_rpc::proto::exchange_request::Header;
use tonic::Status;

use crate::scenario::pick;
use crate::topic::Topic;

/// Names a process. It is also its incarnation and, as text, its address.
pub type Pid = u64;
/// As an addressee, whichever master was started last.
pub const MASTER: Pid = 0;

pub fn pid_of(holder: &Holder) -> Pid {
    holder.addr.parse().unwrap()
}

#[derive(Debug)]
pub enum Body {
    Register { id: u32, instance: Instance, leaving: bool },
    Join(Box<Applicant>),
    Watch { worker: Identity, beat: Heartbeat, revision: u64 },
    Done { worker: Identity, generation: Generation, lease: LeaseId, result: TaskResult },
    Leave(Identity),

    Control(ShardRef, Call),
    Exchange(Header, Vec<Chunk>),
    WriteDense(ShardRef, Vec<f32>),
}

#[derive(Debug)]
pub struct Rpc {
    pub id: u64,
    pub from: Pid,
    pub to: Pid,
    pub body: Body,
}

#[derive(Clone, Debug)]
pub struct Assignment {
    pub revision: u64,
    pub placement: Option<Placement>,
    pub leases: Vec<Lease>,
}

#[derive(Debug)]
pub enum Reply {
    FromMaster(Result<Option<Assignment>, Refusal>),
    Control(Result<Answer, Status>),
    Exchange(Result<gradhive_rpc::Reply, Status>),
}

/// Something that is due to happen to a process.
pub enum Input {
    Start,
    Request(Rc<Rpc>),
    Reply(Rc<Rpc>, Reply),
    /// The last attempt at its own call has failed.
    Retry(Rc<Rpc>),
    /// This call has been held for as long as it may be.
    HoldEnds(u64),
    Timer,
    /// A master's store finishes an operation, a worker a minibatch, or a server its background work.
    WorkDone,
    Background(Box<dyn FnOnce() + Send>),
    Event(Box<Event>),
    Exit,
}

pub struct Network {
    pub rng: Rng,
    pub topic: Topic,
    pub start: Instant,
    pub now: Instant,
    /// Of every thousand messages, how many are lost, and as many repeated.
    pub lossiness: usize,
    /// Until when the store is slow.
    pub slow_store_until: Instant,
    /// Pairs of processes that can't reach each other, from when until when.
    pub broken_links: BTreeMap<(Pid, Pid), (Instant, Instant)>,
    due: BTreeMap<(Instant, u64), (Pid, Input)>,
    /// The calls whose callers still want an answer.
    open: BTreeSet<u64>,
    counter: u64,
}

impl Network {
    pub fn new(seed: u64, lossiness: usize) -> Self {
        let (now, (broken_links, due, open)) = (Instant::now(), Default::default());
        let rng = Rng::new(seed, Purpose::Minibatch, &[]);
        Self {
            topic: Topic::default(),
            rng,
            start: now,
            now,
            lossiness,
            slow_store_until: now,
            broken_links,
            due,
            open,
            counter: 0,
        }
    }

    pub fn next_number(&mut self) -> u64 {
        self.counter += 1;
        self.counter
    }

    /// A time from a tenth of `most_ms` up to that.
    pub fn up_to(&mut self, most_ms: u64) -> Duration {
        Duration::from_micros(100 * most_ms + self.rng.below(900 * most_ms as usize) as u64)
    }

    pub fn store_latency(&mut self) -> Duration {
        self.up_to(if self.now < self.slow_store_until { 4000 } else { 20 })
    }

    pub fn after(&mut self, delay: Duration, to: Pid, input: Input) {
        let key = (self.now + delay, self.next_number());
        self.due.insert(key, (to, input));
    }

    /// Moves time on to the next thing that happens, unless that is after `limit`.
    pub fn next(&mut self, limit: Instant) -> Option<(Pid, Input)> {
        let first = self.due.first_entry().filter(|first| first.key().0 <= limit)?;
        self.now = first.key().0;
        Some(first.remove())
    }

    /// Makes a call that is retried until it is answered or cancelled, and returns its id.
    pub fn call(&mut self, from: Pid, to: Pid, body: Body) -> u64 {
        let id = self.next_number();
        self.open.insert(id);
        self.attempt(Rc::new(Rpc { id, from, to, body }));
        id
    }

    /// Delivers a late copy of a call that was answered long ago.
    pub fn replay(&mut self, from: Pid, to: Pid, body: Body) {
        let (id, delay) = (self.next_number(), self.up_to(200));
        self.after(delay, to, Input::Request(Rc::new(Rpc { id, from, to, body })));
    }

    /// False if it was answered or cancelled before.
    pub fn close(&mut self, id: u64) -> bool {
        self.open.remove(&id)
    }

    pub fn attempt(&mut self, rpc: Rc<Rpc>) {
        if !self.open.contains(&rpc.id) {
            return;
        }
        if self.happens() {
            // A copy that arrives long after the caller has moved on.
            let delay = pick(&mut self.rng, &[10, 300, 3000]);
            let delay = self.up_to(delay);
            self.after(delay, rpc.to, Input::Request(rpc.clone()));
        }
        match self.latency(&rpc) {
            Some(delay) => self.after(delay, rpc.to, Input::Request(rpc)),
            None => self.retry(rpc),
        }
    }

    pub fn reply(&mut self, rpc: Rc<Rpc>, reply: Reply) {
        match self.latency(&rpc) {
            Some(delay) => self.after(delay, rpc.from, Input::Reply(rpc, reply)),
            None => self.retry(rpc),
        }
    }

    pub fn retry(&mut self, rpc: Rc<Rpc>) {
        let delay = self.up_to(200);
        self.after(delay, rpc.from, Input::Retry(rpc));
    }

    /// For how long the link between two processes has been broken, if it is.
    pub fn broken_for(&self, from: Pid, to: Pid) -> Option<Duration> {
        let (since, until) = self.broken_links.get(&(from, to))?;
        (self.now < *until).then(|| self.now - *since)
    }

    /// `None` if the message is lost.
    fn latency(&mut self, rpc: &Rpc) -> Option<Duration> {
        if self.happens() || self.broken_for(rpc.from, rpc.to).is_some() {
            return None;
        }
        let most_ms = if self.happens() { 100 } else { 5 };
        Some(self.up_to(most_ms))
    }

    pub fn happens(&mut self) -> bool {
        self.lossiness > 0 && self.rng.below(1000) < self.lossiness
    }
}
