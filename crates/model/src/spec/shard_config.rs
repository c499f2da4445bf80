//! What the master loads a server with.

use gradhive_core::{Applied, Plan, ServerId, ShardRange};

use super::ModelSpec;

/// What a server needs to know of a job.
#[derive(Clone, Debug, PartialEq)]
pub struct ShardConfig {
    /// Whom the master takes this server for. A worker's copy of the model is server 0.
    pub server: ServerId,
    /// Its part of the model.
    pub range: ShardRange,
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
