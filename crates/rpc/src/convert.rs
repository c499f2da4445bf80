//! Between wire messages and the types that the roles work with.

use bytes::Bytes;
use gradhive_core::{Applied, Lease, LeaseId, Plan, ServerId, Task};
use gradhive_model::internal::ModelSpec;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tonic::Status;

use crate::proto::{self, lease};

/// What a server needs to know of a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ShardConfig {
    /// Which server this is.
    pub server: ServerId,
    /// Out of how many.
    pub servers: u32,
    /// The model.
    pub spec: ModelSpec,
    /// The steps.
    pub plan: Plan,
    /// Seeds new rows.
    pub seed: u64,
    /// `--sync-version-tolerance`; absent in an asynchronous job.
    pub sync_tolerance: Option<u32>,
    /// `--lr-staleness-modulation`.
    pub staleness_modulation: bool,
    /// Where the weights that will be loaded stand in the plan.
    pub start: Applied,
    /// Steps trained by the jobs that this one was warm-started from.
    pub prior_steps: u64,
}

/// The contents of a `*_json` field.
pub fn to_json(value: &impl Serialize) -> Bytes {
    serde_json::to_vec(value).expect("wire types have text keys and UTF-8 paths").into()
}

/// Parses a `*_json` field.
pub fn from_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Status> {
    serde_json::from_slice(bytes)
        .map_err(|e| Status::invalid_argument(format!("bad JSON field: {e}")))
}

impl From<Lease> for proto::Lease {
    fn from(Lease { id, task }: Lease) -> Self {
        let task = match task {
            Task::Initialize => lease::Task::Initialize(lease::Initialize {}),
            Task::Train { lane, steps } => {
                lease::Task::Train(lease::Train { lane, start: steps.start, end: steps.end })
            }
            Task::Evaluate { version, epochs, minibatches: std::ops::Range { start, end } } => {
                lease::Task::Evaluate(lease::Evaluate { version, epochs, start, end })
            }
            Task::Conclude { sums_json } => {
                lease::Task::Conclude(lease::Conclude { sums_json: sums_json.into() })
            }
            Task::Compare { saved_json } => {
                lease::Task::Compare(lease::Compare { saved_json: saved_json.into() })
            }
        };
        Self { id: id.0, task: Some(task) }
    }
}

impl TryFrom<proto::Lease> for Lease {
    type Error = Status;

    fn try_from(wire: proto::Lease) -> Result<Self, Status> {
        let task = match wire.task.ok_or_else(|| Status::invalid_argument("a lease has no task"))? {
            lease::Task::Initialize(_) => Task::Initialize,
            lease::Task::Train(lease::Train { lane, start, end }) => {
                Task::Train { lane, steps: start..end }
            }
            lease::Task::Evaluate(lease::Evaluate { version, epochs, start, end }) => {
                Task::Evaluate { version, epochs, minibatches: start..end }
            }
            lease::Task::Conclude(lease::Conclude { sums_json }) => {
                Task::Conclude { sums_json: sums_json.into() }
            }
            lease::Task::Compare(lease::Compare { saved_json }) => {
                Task::Compare { saved_json: saved_json.into() }
            }
        };
        Ok(Self { id: LeaseId(wire.id), task })
    }
}
