//! What a master writes down for its successor, so that the successor can go on with the servers as
//! they stand. Without a journal, a job resumes from its latest checkpoint.
//!
//! It is stored in the job folder, so the names of its fields in JSON must stay as they are.

use std::collections::BTreeSet;

use gradhive_core::{Applied, Generation};
use gradhive_storage::{CheckpointId, Decisions, Recovery};
use serde::{Deserialize, Serialize};

use crate::layout::Layout;

/// The summary lists this many recoveries, the latest. `events.jsonl` has them all.
const MAX_RECOVERIES: usize = 200;

/// One process that can hold a shard. A server that is restarted is another instance.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Instance {
    /// Where it listens.
    pub addr: String,
    /// A number that the process chose when it started.
    pub incarnation: u64,
    /// Its process id on its own machine.
    pub pid: u32,
}

/// The processes whose memory has the job's present model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LoadedModel {
    /// Servers by their ids, or workers by their ranks.
    #[serde(rename = "seats")]
    pub instances: Vec<Instance>,
    /// Which of the servers have which shard.
    #[serde(default)]
    pub layout: Layout,
    /// The generation in which they made the copies of their last move, or 0.
    #[serde(default)]
    pub moved_in: Generation,
    /// The generation in which they were loaded. One that reports another has been loaded since.
    pub loaded_in: Generation,
    /// Of the model, the plan and the cuts that they were loaded for.
    pub digest: u64,
    /// They are workers with a copy each, and not servers with a shard each.
    #[serde(default)]
    pub are_replicas: bool,
}

/// A checkpoint that the servers are writing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct UnfinishedCheckpoint {
    pub id: CheckpointId,
    /// The one that it builds on.
    #[serde(default)]
    pub parent: Option<CheckpointId>,
    pub applied: Applied,
    pub decisions: Decisions,
}

/// The journal. Leases are not in it, since the servers' steps say what is left to do.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Journal {
    #[serde(rename = "holders")]
    pub(crate) loaded: Option<LoadedModel>,
    #[serde(rename = "pending")]
    pub(crate) unfinished: Option<UnfinishedCheckpoint>,
    /// What evaluations have decided.
    pub decisions: Decisions,
    /// Steps trained by the jobs that this one was warm-started from.
    pub(crate) prior_steps: u64,
    /// The losses that the job has outlived.
    pub recoveries: Vec<Recovery>,
    /// Seconds from the command's start to the first step.
    pub startup_s: Option<f64>,
    /// Each kind of processor that a worker has joined with.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub processors: BTreeSet<String>,
    /// A stream's checkpoints that are kept for longer, each with its time in seconds since 1970.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) milestones: Vec<(CheckpointId, f64)>,
}

impl Journal {
    /// The journal of a job that has ended, whose servers hold nothing for a successor.
    #[must_use]
    pub fn closed(self) -> Self {
        Self { loaded: None, unfinished: None, ..self }
    }

    pub(crate) fn add_recovery(&mut self, recovery: Recovery) {
        if self.recoveries.len() >= MAX_RECOVERIES {
            self.recoveries.remove(0);
        }
        self.recoveries.push(recovery);
    }
}

/// A number that changes whenever `value` does.
pub fn digest(value: &impl Serialize) -> u64 {
    let json = serde_json::to_vec(value).expect("keys are text and paths are UTF-8");
    xxhash_rust::xxh3::xxh3_64(&json)
}
