//! Which records make each minibatch: a pure function of the index, the seed and the settings.
//!
//! An epoch lays the blocks out in random order and cuts that sequence into windows, each a whole
//! number of minibatches. A window is read in one go, and its records are shuffled again. Each
//! lane goes through windows of its own, so that no two workers need to read the same bytes.

use std::ops::Range;

use gradhive_core::random::{Purpose, Rng};
use gradhive_core::{MinibatchId, Plan};
use gradhive_model::Schema;

use crate::Dataset;

const WINDOW_RECORDS: u64 = 1 << 14;
/// Wide records, such as images, get smaller windows.
const WINDOW_VALUES: u64 = 1 << 22;
/// A window draws on at least this many places in the data.
const WINDOW_BLOCKS: u64 = 16;
/// Streamed blocks are large, so mixing takes more of them, as far as they fit in so many values.
const STREAMED_WINDOW_BLOCKS: u64 = 64;
const STREAMED_WINDOW_VALUES: u64 = 1 << 26;
/// Taken for a list with no `max_length`.
const USUAL_LIST_IDS: u64 = 32;

/// What a record takes in a window, in floats. An id takes two, and one in a list has a weight too.
fn streamed_record_values(schema: &Schema) -> u64 {
    let lists = schema.sparse.iter().filter(|feature| feature.multi_valued);
    let listed: u64 =
        lists.map(|list| list.recipe.max_length.map_or(USUAL_LIST_IDS, u64::from)).sum();
    (schema.dense_width() + 2 * schema.sparse.len() + 1) as u64 + 3 * listed
}

/// With more in a block, even the smallest window would be too large.
pub(crate) fn most_streamed_block_records(schema: &Schema) -> u64 {
    (STREAMED_WINDOW_VALUES / WINDOW_BLOCKS / streamed_record_values(schema)).max(1)
}

/// The order of a dataset's records.
#[derive(Clone, Copy, Debug)]
pub struct RecordOrder {
    plan: Plan,
    /// Absent if records stay in file order.
    seed: Option<u64>,
    window_minibatches: u64,
}

/// The records that are read and shuffled together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WindowId {
    pub epoch: u64,
    number: u64,
}

impl RecordOrder {
    /// The order for `plan`, shuffled if there is a `seed`.
    pub fn new(dataset: &Dataset, schema: &Schema, plan: Plan, seed: Option<u64>) -> Self {
        let record_values = (schema.dense_width() + 2 * schema.sparse.len() + 1) as u64;
        let blocks = match dataset.is_streamed {
            true => {
                (STREAMED_WINDOW_VALUES / streamed_record_values(schema) / dataset.block_records)
                    .clamp(WINDOW_BLOCKS, STREAMED_WINDOW_BLOCKS)
            }
            false => WINDOW_BLOCKS,
        };
        let shuffled_records =
            (WINDOW_VALUES / record_values).min(WINDOW_RECORDS).max(blocks * dataset.block_records);
        let records = if seed.is_some() { shuffled_records } else { dataset.block_records };
        Self { plan, seed, window_minibatches: records.div_ceil(plan.minibatch_size) }
    }

    /// The run of minibatches that is best given to one worker: whole windows.
    pub fn task_minibatches(&self) -> u64 {
        match self.seed {
            Some(_) => self.window_minibatches,
            None => WINDOW_RECORDS
                .div_ceil(self.plan.minibatch_size)
                .next_multiple_of(self.window_minibatches),
        }
    }

    /// A minibatch's window, and its part of that window's shuffled records.
    pub(crate) fn locate(&self, id: MinibatchId) -> (WindowId, Range<usize>) {
        let per_epoch = self.plan.epoch_minibatches();
        let slot = self.slot(id.0 % per_epoch);
        let window = WindowId { epoch: id.0 / per_epoch, number: slot / self.window_minibatches };
        let start = slot % self.window_minibatches * self.plan.minibatch_size;
        let len = self.plan.minibatch_size.min(self.plan.records - slot * self.plan.minibatch_size);
        (window, start as usize..(start + len) as usize)
    }

    /// Moves an epoch's `n`th minibatch next to the others of its lane.
    fn slot(&self, n: u64) -> u64 {
        if self.seed.is_none() {
            return n;
        }
        let lanes = u64::from(self.plan.lanes);
        let round_start = n - n % (lanes * self.window_minibatches);
        let round_len =
            (self.plan.epoch_minibatches() - round_start).min(lanes * self.window_minibatches);
        let (step, lane) = ((n - round_start) / lanes, n % lanes);
        let earlier_lanes = lane * (round_len / lanes) + lane.min(round_len % lanes);
        round_start + earlier_lanes + step
    }

    /// A window's part of the epoch's sequence of blocks, in records.
    pub(crate) fn window_records(&self, window: WindowId) -> Range<u64> {
        let len = self.window_minibatches * self.plan.minibatch_size;
        window.number * len..((window.number + 1) * len).min(self.plan.records)
    }

    pub(crate) fn record_order(&self, window: WindowId, records: usize) -> Vec<u32> {
        self.permutation(Purpose::WindowOrder, &[window.epoch, window.number], records)
    }

    pub(crate) fn block_order(&self, epoch: u64, blocks: usize) -> Vec<u32> {
        self.permutation(Purpose::BlockOrder, &[epoch], blocks)
    }

    fn permutation(&self, purpose: Purpose, place: &[u64], len: usize) -> Vec<u32> {
        match self.seed {
            Some(seed) => Rng::new(seed, purpose, place).permutation(len),
            None => (0..len as u32).collect(),
        }
    }
}
