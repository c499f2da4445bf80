//! The answer to a pull, read a chunk at a time as the connection takes it, so that a large model
//! needs no copy of itself for each worker.
//!
//! A step may be applied between two chunks. A synchronous pull can't suffer from that: its step
//! would then be complete on every server, and a push computed from the mixture is dropped.

use std::ops::Range;

use gradhive_core::settings::Precision;
use gradhive_model::floats::Floats;
use gradhive_params::Missing;
use gradhive_rpc::CHUNK_BYTES;
use gradhive_rpc::proto::Chunk;

use crate::request::Pull;
use crate::shard::Shard;

const CHUNK_VALUES: usize = CHUNK_BYTES / size_of::<f32>();

#[derive(Debug)]
enum Part {
    /// Within the share.
    Dense(Range<usize>, Precision),
    /// A table, and a run of the pull's ids.
    Rows(usize, Range<usize>),
}

/// What is left to read of a pull.
#[derive(Debug)]
pub struct ReplyChunks {
    pull: Pull,
    parts: std::vec::IntoIter<Part>,
}

fn runs(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(len).map(move |start| start..range.end.min(start + len))
}

impl ReplyChunks {
    /// Reads nothing yet.
    pub fn new(pull: Pull, shard: &Shard) -> Self {
        let mut parts = Vec::new();
        if pull.dense {
            for (range, precision) in dense_runs(shard, pull.precision) {
                parts.extend(runs(range, CHUNK_VALUES).map(|run| Part::Dense(run, precision)));
            }
        }
        let mut end = 0;
        for (index, (table, &rows)) in shard.tables().iter().zip(&pull.rows).enumerate() {
            let ids = end..end + rows as usize;
            end = ids.end;
            parts.extend(runs(ids, CHUNK_VALUES / table.width()).map(|run| Part::Rows(index, run)));
        }
        Self { pull, parts: parts.into_iter() }
    }

    /// The next chunk of `shard`'s values. Changes nothing there.
    pub fn next(&mut self, shard: &Shard) -> Option<Chunk> {
        let mut values = Vec::new();
        let precision = match self.parts.next()? {
            Part::Dense(range, precision) => {
                shard.dense().read(range, &mut values);
                precision
            }
            Part::Rows(table, ids) => {
                let missing = if self.pull.evaluation { Missing::Zeros } else { Missing::Initial };
                shard.tables()[table].read(&self.pull.ids[ids], missing, &mut values);
                self.pull.precision
            }
        };
        Some(Chunk::of_values(Floats::new(values), precision))
    }
}

/// The dense share in runs of one precision. A buffer comes back as a value, not as a gradient, so
/// rounding it would lose its small changes for good.
fn dense_runs(shard: &Shard, precision: Precision) -> Vec<(Range<usize>, Precision)> {
    let config = shard.config();
    if precision == Precision::Float32 {
        return vec![(0..shard.dense_values(), precision)];
    }
    let share = &config.range.dense;
    let within = |place: usize| place.clamp(share.start, share.end) - share.start;
    let (mut found, mut done) = (Vec::new(), 0);
    for (tensor, range) in config.spec.tensors.iter().zip(config.spec.tensor_ranges()) {
        if tensor.optimizer.is_none() {
            let buffer = within(range.start)..within(range.end);
            found.extend([(done..buffer.start, precision), (buffer.clone(), Precision::Float32)]);
            done = buffer.end;
        }
    }
    found.push((done..share.len(), precision));
    found
}
