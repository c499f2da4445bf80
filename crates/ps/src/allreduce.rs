//! The steps of an all-reduce, as each worker's copy of the model takes them.
//!
//! The N copies are numbered by their *rank*. Each takes every lane's push for one Nth of the model, its *slice*, and adds them in lane
//! order. Each then gathers the other slices' sums, and applies the whole. So a worker sends under two
//! models a step.
//!
//! A copy changes only by whole steps, so a death needs no confirmations to be safe: the group goes on
//! from whichever copy is furthest. And it adds up a step only once it has applied the last, so none is
//! more than one step behind, and only the last two sums can be asked for.

use std::ops::Range;
use std::time::Duration;

use gradhive_core::{ServerId, ShardRange};
use gradhive_model::floats::Floats;
use gradhive_model::spec::ShardConfig;
use gradhive_rpc::Values;
use gradhive_rpc::proto::Chunk;
use gradhive_rpc::proto::exchange_request::Header;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use crate::lanes::Lanes;
use crate::received::Received;
use crate::refusal::Refusal;
use crate::request::{Confirmation, Exchange, Push};
use crate::shard::Shard;

/// One copy's part in the steps of one generation.
#[derive(Debug)]
pub struct Slice {
    /// As if each copy were a server, with its rank as its id and its slice as its shard.
    pub(crate) config: ShardConfig,
    /// The dense values of each rank's slice.
    ranges: Vec<Range<usize>>,
    lanes: Mutex<Lanes<Push>>,
    pub(crate) pushed: Notify,
    /// Of an even step and an odd one.
    sums: watch::Sender<[Option<(u64, Chunk)>; 2]>,
}

impl Slice {
    /// The slice of `rank`, where each rank has one of `ranges`.
    pub(crate) fn new(shard: &Shard, rank: ServerId, ranges: Vec<ShardRange>) -> Self {
        let range = ranges[rank.0 as usize].clone();
        let config = ShardConfig { server: rank, range, ..shard.config().clone() };
        let lanes = Lanes::new(config.plan, 0, shard.version()).into();
        let ranges = ranges.into_iter().map(|range| range.dense).collect();
        Self { config, ranges, lanes, pushed: Notify::new(), sums: Default::default() }
    }

    /// Holds a push until its step has all its lanes.
    pub(crate) fn accept(&self, header: Header, received: Received) -> Result<(), Refusal> {
        let push = Exchange::new(header, received, &self.config)?.push;
        let push = push.ok_or(Refusal::Malformed("a replica takes only pushes and gathers"))?;
        let confirmation = Confirmation { lane: push.lane, until: push.step + 1 };
        self.lanes.lock().accept(Some((push.step, push.lane, push)), &[confirmation])?;
        self.pushed.notify_one();
        Ok(())
    }

    /// Its sum of `step`, once it has one.
    pub(crate) fn sum(&self, step: u64) -> Option<Chunk> {
        let (own, sum) = self.sums.borrow()[step as usize % 2].clone()?;
        (own == step).then_some(sum)
    }

    pub(crate) async fn await_sum(&self, step: u64, longest: Duration) {
        let mut sums = self.sums.subscribe();
        let has_sum = sums.wait_for(|sums| sums.iter().flatten().any(|(own, _)| *own == step));
        let _ = tokio::time::timeout(longest, has_sum).await;
    }

    pub(crate) fn held_lanes(&self) -> Vec<u32> {
        self.lanes.lock().pushed()
    }
}

/// The step that a copy is putting together.
#[derive(Debug)]
pub struct Round {
    step: u64,
    /// This step's, once its own slice has been added up.
    pushes: Option<Vec<Push>>,
    gradient: Vec<f32>,
    /// The other ranks whose sums have yet to be gathered.
    missing: Vec<ServerId>,
}

impl Round {
    /// The first step that `shard` has yet to apply.
    pub fn new(slice: &Slice, shard: &Shard) -> Self {
        let gradient = vec![0.0; shard.dense_values()];
        Self { step: shard.version(), pushes: None, gradient, missing: others(slice) }
    }

    /// Its number.
    pub fn step(&self) -> u64 {
        self.step
    }

    /// Each rank whose sum is still to be gathered, with the number of values in it.
    pub fn missing(&self, slice: &Slice) -> Vec<(ServerId, usize)> {
        self.missing.iter().map(|&rank| (rank, slice.ranges[rank.0 as usize].len())).collect()
    }

    /// Adds up its own slice, and offers the sum to the others. False until every lane has pushed.
    pub fn reduce(&mut self, slice: &Slice, shard: &Shard) -> bool {
        if self.pushes.is_none() {
            let Some(pushes) = slice.lanes.lock().take_step() else { return false };
            let range = slice.config.range.dense.clone();
            let sum = Floats::new(shard.reduce(&pushes, range.clone()));
            let offer = (self.step, Chunk::of_values(sum.clone()));
            slice.sums.send_modify(|sums| sums[self.step as usize % 2] = Some(offer));
            self.gradient[range].copy_from_slice(&sum);
            self.pushes = Some(pushes);
        }
        true
    }

    /// Takes the `sum` of another rank's slice.
    pub fn add(&mut self, slice: &Slice, rank: ServerId, mut sum: Values) {
        sum.take(&mut self.gradient[slice.ranges[rank.0 as usize].clone()]);
        self.missing.retain(|&other| other != rank);
    }

    /// Applies the step, and becomes the next. False if a sum is missing, or the shard is paused.
    pub(crate) fn apply(&mut self, slice: &Slice, shard: &Shard) -> bool {
        let Some(pushes) = self.pushes.as_ref().filter(|_| self.missing.is_empty()) else {
            return false;
        };
        if shard.apply_reduced(pushes, &self.gradient).is_err() {
            return false;
        }
        (self.step, self.pushes, self.missing) = (self.step + 1, None, others(slice));
        true
    }
}

fn others(slice: &Slice) -> Vec<ServerId> {
    let ranks = (0..slice.ranges.len() as u32).map(ServerId);
    ranks.filter(|&rank| rank != slice.config.server).collect()
}
