//! The answer to a pull, read a chunk at a time as the connection takes it, so that a large model
//! needs no copy of itself for each worker.
//!
//! A step may be applied between two chunks. A synchronous pull can't suffer from that: its step
//! would then be complete on every server, and a push computed from the mixture is dropped.

use std::ops::Range;

use gradhive_core::DENSE_ALIGNMENT;
use gradhive_core::settings::WirePrecision;
use gradhive_model::floats::Floats;
use gradhive_model::spec::ShardConfig;
use gradhive_params::{Missing, TableShard};
use gradhive_rpc::proto::Chunk;
use gradhive_rpc::{CHUNK_BYTES, Selection};

use crate::request::{Pull, Timing};
use crate::shard::Shard;

const CHUNK_VALUES: usize = CHUNK_BYTES / size_of::<f32>();

#[derive(Debug)]
enum Part {
    /// Within the share.
    Dense(Range<usize>, WirePrecision),
    /// A table, and a run of the pull's ids.
    Rows(usize, Range<usize>),
}

/// What is left to read of a pull.
#[derive(Debug)]
pub struct ReplyChunks {
    pull: Pull,
    /// The rows to send, unless all are.
    sent: Option<Selection>,
    parts: std::vec::IntoIter<Part>,
}

fn runs(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(len).map(move |start| start..range.end.min(start + len))
}

impl ReplyChunks {
    /// Reads nothing yet.
    pub fn new(pull: Pull, sent: Option<Selection>, shard: &Shard) -> Self {
        let mut parts = Vec::new();
        if pull.dense {
            for (range, precision) in dense_runs(shard.config(), &pull) {
                parts.extend(runs(range, CHUNK_VALUES).map(|run| Part::Dense(run, precision)));
            }
        }
        let mut end = 0;
        for (index, (table, &rows)) in shard.tables().iter().zip(&pull.rows).enumerate() {
            let ids = end..end + rows as usize;
            end = ids.end;
            parts.extend(runs(ids, CHUNK_VALUES / table.width()).map(|run| Part::Rows(index, run)));
        }
        Self { pull, sent, parts: parts.into_iter() }
    }

    /// The next chunk of `shard`'s values. Changes nothing there.
    pub fn next(&mut self, shard: &Shard) -> Option<Chunk> {
        let (values, precision, width) = match self.parts.next()? {
            Part::Dense(range, precision) => {
                let mut values = Vec::new();
                shard.dense().read(range, &mut values);
                (values, precision, DENSE_ALIGNMENT)
            }
            Part::Rows(table, run) => {
                let table = &shard.tables()[table];
                (self.rows(table, run), self.pull.precision, table.width())
            }
        };
        Some(Chunk::of_weights(Floats::new(values), precision, width))
    }

    /// The rows that are sent for a `run` of the pull's ids.
    fn rows(&self, table: &TableShard, run: Range<usize>) -> Vec<f32> {
        let (ids, mut values) = (&self.pull.ids[run.clone()], Vec::new());
        let missing = if self.pull.evaluation { Missing::Zeros } else { Missing::Initial };
        let sent = self.sent.as_ref().map(|sent| sent.within(run));
        match (sent.filter(|places| places.len() < ids.len()), &self.pull.timing) {
            (None, _) => table.read(ids, missing, &mut values),
            (Some(places), _) if places.is_empty() => {}
            // All the ids are looked up, so that the push will know where their rows are.
            (Some(places), Timing::Early) => table.read_some(ids, &places, &mut values),
            (Some(places), _) => {
                table.read_again(&Vec::from_iter(places.into_iter().map(|at| ids[at])), &mut values)
            }
        }
        values
    }
}

/// What is sent of the dense share, in runs of one precision that are counted from its start. A buffer
/// comes back as a value, not as a gradient, so rounding it would lose its small changes for good.
fn dense_runs(config: &ShardConfig, pull: &Pull) -> Vec<(Range<usize>, WirePrecision)> {
    let (spec, share) = (&config.spec, &config.range.dense);
    let is_rounded = pull.precision != WirePrecision::Float32;
    let buffers = (0..).zip(&spec.tensors).filter(|(_, own)| is_rounded && own.optimizer.is_none());
    let buffers = Vec::from_iter(buffers.map(|(number, _)| number));
    let mut found = Vec::new();
    for sent in spec.runs_without(&pull.kept, share) {
        let mut done = sent.start;
        for rounded in spec.runs_without(&buffers, &sent) {
            found.extend([
                (done..rounded.start, WirePrecision::Float32),
                (rounded.clone(), pull.precision),
            ]);
            done = rounded.end;
        }
        found.push((done..sent.end, WirePrecision::Float32));
    }
    found
        .into_iter()
        .map(|(run, precision)| (run.start - share.start..run.end - share.start, precision))
        .collect()
}
