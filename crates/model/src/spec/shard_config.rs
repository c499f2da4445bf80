//! What the master loads a server with.

use gradhive_core::{Applied, Generation, Placement, Plan, ServerId, ShardRange};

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

/// One round of a *move*, in which servers make the copies that they are to hold next while the job trains.
#[derive(Clone, Debug, PartialEq)]
pub struct FillRound {
    /// Where the model is.
    pub from: Placement,
    /// Where it is to be. `None` drops the copies that were being made.
    pub to: Option<Placement>,
    /// A later attempt drops what an earlier one had made.
    pub attempt: u64,
    /// Round 0 copies every row, and each later one those that changed meanwhile.
    pub round: u64,
    /// Every copy is paused at the start of `config`, so this round makes the new ones exact.
    pub is_last: bool,
    /// That of the whole model.
    pub config: ShardConfig,
    /// The generation in which the model was loaded.
    pub loaded_in: Generation,
}
