//! The decisions of a job, as state machines: the master's [`Coordinator`], and a worker's
//! [`WorkerProtocol`].
//!
//! Nothing here reads a clock, takes a lock, or touches a socket or a file. Events come in with the
//! time, and actions go out. `gradhive-master` and the worker carry out those actions for real, and
//! `tests/simulation` carries them out in one thread, under faults of its own choosing.
//!
//! Internal to gradhive: nothing here is a stable API.

mod cluster;
mod config;
mod coordinator;
mod journal;
mod layout;
mod messages;
mod outbox;
mod requests;
pub mod wording;
mod worker;

pub use config::{JobConfig, Purpose};
pub use coordinator::{Activity, Assignment, Coordinator, Progress, StreamProgress};
pub use journal::{Instance, Journal, digest};
pub use messages::{
    Action, Applicant, Event, Heartbeat, Identity, Ping, PingAnswer, ProcessCommand, Processor,
    Refusal, Review, TaskResult,
};
pub use requests::{
    Answer, Bulk, Call, DataInfo, Holding, Observation, Opened, Request, RequestId, RestoreStatus,
    Rewound, SnapshotSize, Source, SplitInfo, StoreOp, StreamInfo,
};
pub use worker::{Exchange, Next, PullReply, Pulled, Work, WorkerProtocol};
