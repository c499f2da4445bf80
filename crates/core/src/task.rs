//! The units of work that the master leases to workers.

use std::ops::Range;

use crate::LeaseId;

/// The size of an evaluation's tasks. It is fixed, since the order of a metric's sums must not depend
/// on the number of workers.
pub const EVALUATION_TASK_RECORDS: u64 = 4096;

/// Something for one worker to do. Every task is safe to run twice.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Task {
    /// Write the first dense weights to the servers.
    Initialize,
    /// Train one lane's minibatches in a run of steps, all within one epoch.
    Train {
        /// Always 0 in an asynchronous job.
        lane: u32,
        /// The run.
        steps: Range<u64>,
    },
    /// Score a run of validation minibatches.
    Evaluate {
        /// The model version to score.
        version: u64,
        /// Epochs finished at that version.
        epochs: u64,
        /// The run.
        minibatches: Range<u64>,
    },
    /// Make the model's own metrics of an evaluation's totals.
    Conclude {
        /// For each of those metrics, a list of numbers. They are kept as their bits, so that tasks
        /// can be compared.
        sums: Vec<Vec<u64>>,
    },
    /// For a warm start with other features, find where the saved weights go in the job's model.
    Compare {
        /// The saved model's manifest, as `model.json` has it.
        saved_json: Vec<u8>,
    },
}

/// A task in a worker's hands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lease {
    /// Never reused.
    pub id: LeaseId,
    /// The work.
    pub task: Task,
}
