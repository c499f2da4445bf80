//! What goes into a [`Coordinator`](crate::Coordinator), and what comes out.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use gradhive_core::stream::Offsets;
use gradhive_core::{Error, Exit, Generation, Holder, LeaseId, Member, Result, Role, WorkerId};
use gradhive_model::metrics::MetricState;
use gradhive_model::spec::ModelSpec;
use gradhive_model::warm_start::Reshaping;
use gradhive_storage::{Code, EventKind};

use crate::journal::Instance;
use crate::requests::{Answer, Request, RequestId};

/// Something that has happened.
#[derive(Debug)]
#[allow(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Event {
    /// Time has passed. It must come several times a second, since a long gap is taken to mean that
    /// the master itself was frozen.
    Tick,
    /// How an [`Action::Send`] went.
    Answered(RequestId, Result<Answer>),
    /// How an [`Action::Ping`] went.
    Pinged(Ping, Result<PingAnswer>),
    /// A server says where it listens, and whether it has been told to end. It repeats this while it lives.
    ServerRegistered { id: u32, instance: Instance, leaving: bool },
    /// A worker has built its model, and asks for work.
    WorkerJoined(Box<Applicant>),
    /// A worker is alive.
    Heartbeat(Identity, Heartbeat),
    /// A worker has finished a task that it began in `generation`.
    TaskDone { worker: Identity, generation: Generation, lease: LeaseId, result: TaskResult },
    /// A worker met an error that any other would meet too. `generation` is 0 if it never had work.
    WorkerFailed { worker: Identity, generation: Generation, error: Error },
    /// A worker is ending, and the job need not. It was `preempted` if it was asked to end.
    WorkerLeft { worker: Identity, cause: String, preempted: bool },
    /// The processes that the launcher has started and has not seen end. The coordinator replies with
    /// any [`Action::Process`] that is needed.
    Launched(BTreeMap<Role, Member>),
    /// One of those has ended.
    Exited(Exit),
    /// The user asks for other counts of processes.
    Scale { workers: Option<u32>, servers: Option<u32> },
    /// The program that runs the job says which evaluations it has seen. It repeats this while it lives.
    Reviewed(Review),
    /// End the job for this reason, after a checkpoint.
    Stop(Error),
    /// End the job for this reason at once.
    Fail(Error),
}

/// What a user's callback has made of the evaluations so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Review {
    /// The job may go on from the evaluations up to this step.
    pub seen_until: u64,
    /// It is to finish after the evaluation at this step.
    pub stop_at: Option<u64>,
}

/// Something for the master's program to do.
#[derive(Clone, Debug)]
pub enum Action {
    /// Carry out a request, and come back with [`Event::Answered`].
    Send(RequestId, Request),
    /// The answers to all requests with this number are no longer wanted. A call is dropped, but a
    /// storage operation still runs.
    Cancel(u64),
    /// Ask a process once whether it lives, and come back with [`Event::Pinged`].
    Ping(Ping),
    /// Tell the server of this incarnation that it may exit.
    Dismiss(Holder, u64),
    /// Have the launcher start or end a process.
    Process(Role, ProcessCommand),
    /// This worker's [`Assignment`](crate::Assignment) has changed, so answer its waiting heartbeat.
    Wake(WorkerId),
    /// Tell the person running the job.
    Tell(EventKind, String),
    /// This process is gone, so drop its measurements.
    Forget(Role),
    /// A checkpoint has all of a stream before these offsets, so let the stream's other readers know.
    Commit(Offsets),
}

/// What a launcher can do to a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessCommand {
    /// Start it.
    Start,
    /// Ask it to end.
    Terminate,
    /// End it at once.
    Kill,
}

/// Why an event from another process was turned down.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The worker never joined, or was given up on. It must join again.
    UnknownWorker,
    /// A later process has joined with the worker's id.
    ReplacedWorker,
    /// The master is still reading the data. The worker should try again.
    NotReady,
    /// Another server with that id still answers.
    Taken,
    /// The process is on its way out, and the job has no more use for it.
    Dismissed,
    /// It can never be accepted, for a reason that the user must mend.
    Invalid(Error),
}

/// One process with a worker's id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    /// Its `--worker-id`.
    pub id: WorkerId,
    /// A number that the process chose when it started.
    pub incarnation: u64,
}

/// A worker that asks to join.
#[derive(Clone, Debug)]
pub struct Applicant {
    /// Who it is.
    pub identity: Identity,
    /// Where it calls from.
    pub addr: String,
    /// Its process id on its own machine.
    pub pid: u32,
    /// In an all-reduce job, where its copy of the model listens.
    pub replica_addr: Option<String>,
    /// The model that it built.
    pub spec: ModelSpec,
    /// Of the data and the settings that it built the model from.
    pub digest: u64,
    /// Digests of the code that it loaded.
    pub code: Code,
    /// Where each file of that code is that is outside the zoo.
    pub code_places: BTreeMap<String, PathBuf>,
    /// What it computes on.
    pub processor: Processor,
}

/// What a worker computes on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Processor {
    /// Its number, unless it is the CPU.
    pub gpu: Option<u32>,
    /// All that a result's last bits depend on, in words.
    pub kind: String,
    /// Why it is the CPU, on a machine that has a driver for GPUs.
    pub why_no_gpu: Option<String>,
}

/// What a worker says with each heartbeat.
#[derive(Clone, Debug, Default)]
pub struct Heartbeat {
    /// Rises with each minibatch.
    pub progress: u64,
    /// Whether it is idle, or waiting on servers.
    pub waiting: bool,
    /// Its own time on a recent minibatch; zero before the first.
    pub pace: Duration,
    /// The servers that it has been trying in vain to reach.
    pub unreachable: Vec<u32>,
}

/// What a finished task gave.
#[derive(Clone, Debug)]
pub enum TaskResult {
    /// Nothing to report: the servers have the result.
    None,
    /// The sums of an evaluation or of a stream's records, or the values of the model's own metrics.
    Scores(Box<MetricState>),
    /// Where a warm start's weights go.
    Reshapings(Vec<Reshaping>),
}

/// Whom a ping is for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ping {
    /// The process and its address.
    pub to: Holder,
    /// The incarnation that is expected to answer, or 0 if none is known.
    pub incarnation: u64,
}

/// Who answered a ping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PingAnswer {
    /// Its incarnation.
    pub incarnation: u64,
    /// Its process id.
    pub pid: u32,
    /// Whether it has been told to end, and waits for a checkpoint.
    pub leaving: bool,
}
