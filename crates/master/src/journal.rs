//! What a master leaves for the next, so that the next can go on with the servers as they stand.
//!
//! It is written before the servers may pass a cut. Without it, a job resumes from a checkpoint.

use gradhive_core::{Applied, Generation};
use gradhive_storage::{CheckpointId, Decisions, Recovery};
use serde::{Deserialize, Serialize};

use crate::roster::Seat;

/// The summary lists this many recoveries, the latest. `events.jsonl` has them all.
const MAX_RECOVERIES: usize = 200;

/// The servers that hold the job's present state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Holders {
    pub seats: Vec<Seat>,
    pub loaded_in: Generation,
    /// Of the model, the plan and the cuts that they were loaded for.
    pub digest: u64,
    /// Each is a worker with the whole model, so any one will do. The first writes the checkpoints.
    #[serde(default)]
    pub are_replicas: bool,
}

/// A checkpoint that the servers are writing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pending {
    pub id: CheckpointId,
    pub applied: Applied,
    pub decisions: Decisions,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Journal {
    pub holders: Option<Holders>,
    pub pending: Option<Pending>,
    pub decisions: Decisions,
    pub prior_steps: u64,
    pub recoveries: Vec<Recovery>,
    pub startup_s: Option<f64>,
}

impl Journal {
    pub(crate) fn add_recovery(&mut self, recovery: Recovery) {
        if self.recoveries.len() >= MAX_RECOVERIES {
            self.recoveries.remove(0);
        }
        self.recoveries.push(recovery);
    }
}

pub(crate) fn digest(value: &impl Serialize) -> u64 {
    xxhash_rust::xxh3::xxh3_64(&gradhive_rpc::to_json(value))
}
