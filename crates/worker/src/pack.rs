//! Cuts a minibatch's gradients into a push for each server, without copying them.

use std::ops::Range;

use gradhive_core::random::{Purpose, Rng, mix};
use gradhive_core::settings::{Settings, WirePrecision};
use gradhive_core::{DENSE_ALIGNMENT, Generation, Placement, ServerId, ShardId, ShardRange};
use gradhive_model::engine::{RowGradients, Update};
use gradhive_model::floats::Floats;
use gradhive_model::lookup::Lookup;
use gradhive_model::spec::ModelSpec;
use gradhive_rpc::proto::{Chunk, exchange_request};

use crate::request::{Destination, ServerRequest};

/// What each holder said of the weights at hand. The push of their gradient says it back.
#[derive(Clone, Debug)]
pub struct Basis {
    /// Of its dense weights, at the last pull of them.
    pub(crate) versions: Vec<u64>,
    /// For the ids of the last pull, or 0.
    pub(crate) tickets: Vec<u64>,
}

/// A minibatch's gradients, split by holder.
#[derive(Clone, Debug)]
pub struct Push(Vec<ServerRequest>);

impl Push {
    /// Its requests, each with the confirmations and the pull of the one in its place among `others`.
    pub fn carrying(mut self, others: Vec<ServerRequest>) -> Vec<ServerRequest> {
        for (own, other) in self.0.iter_mut().zip(others) {
            (own.header.confirmations, own.header.pull) =
                (other.header.confirmations, other.header.pull);
            (own.pulled_ids, own.reply_values) = (other.pulled_ids, other.reply_values);
        }
        self.0
    }
}

/// Makes the pushes of one generation. It borrows nothing, so any thread can use it.
#[derive(Debug)]
pub struct Packer {
    pub(crate) spec: ModelSpec,
    tensor_ranges: Vec<Range<usize>>,
    precision: WirePrecision,
    seed: u64,
    generation: Generation,
    /// The part of each gradient that goes to each holder.
    push_ranges: Vec<ShardRange>,
    /// The place of each backup, and its shard.
    backups: Vec<(usize, ShardId)>,
}

impl Packer {
    /// For a model of `spec`, in a job with these `settings`.
    pub fn new(placement: &Placement, spec: &ModelSpec, settings: &Settings) -> Self {
        Self {
            spec: spec.clone(),
            tensor_ranges: spec.tensor_ranges(),
            precision: settings.wire_precision,
            seed: settings.seed,
            generation: placement.generation,
            push_ranges: placement.push_ranges(),
            backups: placement.backups().collect(),
        }
    }

    /// Every holder gets a push, even one with no rows, so that all of them count the step. `update` was
    /// computed from the weights of `basis`, on a minibatch of `records` with these `lookups`.
    pub fn pack(
        &self,
        (step, lane): (u64, u32),
        basis: &Basis,
        (records, lookups): (usize, &[Lookup]),
        update: &Update,
    ) -> Push {
        let absent = (0..).zip(&update.dense).filter(|(_, values)| values.is_none());
        let seed = Rng::new(self.seed, Purpose::Rounding, &[step, lane.into()]).bits();
        let rounding = Rounding { precision: self.precision, seed };
        let part = |(holder, range): (usize, &ShardRange)| {
            let mut request =
                ServerRequest::new(Destination::Holder(ServerId(holder as u32)), self.generation);
            let (mut counts, ticket) = (Vec::new(), basis.tickets[holder]);
            let (share, mut omits_ids) = ((range.dense.clone(), rounding), ticket != 0);
            dense((&self.spec, &self.tensor_ranges), &update.dense, share, &mut request.gradients);
            for (table, (lookup, gradients)) in lookups.iter().zip(&update.rows).enumerate() {
                let (span, width) =
                    (lookup.span(range.partitions.clone()), self.spec.tables[table].width);
                let (ids, values) = rows(&lookup.ids, gradients, span.clone(), width);
                omits_ids &= ids.len() == span.len();
                counts.push(ids.len() as u32);
                request.gradients.push(rounding.rows(values, &ids, (table, width)));
                request.pushed_ids.push(Chunk::of_ids(ids));
            }
            request.header.push = Some(exchange_request::Push {
                step,
                lane,
                base_version: basis.versions[holder],
                loss: update.loss.mean,
                denominator: update.loss.denominator,
                records: records as u64,
                absent: absent.clone().map(|(tensor, _)| tensor).collect(),
                rows: counts,
                ticket,
                omits_ids,
                staleness: None,
            });
            request
        };
        let mut requests = Vec::from_iter(self.push_ranges.iter().enumerate().map(part));
        for &(place, shard) in &self.backups {
            requests.push(requests[shard.0 as usize].for_backup(ServerId(place as u32)));
        }
        Push(requests)
    }
}

/// How one minibatch's gradients are rounded. A block's random bits follow from the `seed` and from its
/// place in the whole model, so they are the same on any number of servers.
#[derive(Clone, Copy, Debug)]
struct Rounding {
    precision: WirePrecision,
    seed: u64,
}

impl Rounding {
    /// For the `values` from `start` in the flat vector.
    fn dense(self, values: Floats, start: usize) -> Chunk {
        let draw = |block| mix(self.seed.wrapping_add((start / DENSE_ALIGNMENT + block) as u64));
        Chunk::of_gradients(values, (self.precision, DENSE_ALIGNMENT), draw)
    }

    /// For the rows of `ids` in the `table`th table.
    fn rows(self, values: Floats, ids: &[u64], (table, width): (usize, usize)) -> Chunk {
        let seed = mix(!self.seed ^ table as u64);
        Chunk::of_gradients(values, (self.precision, width), |row| mix(seed ^ ids[row]))
    }
}

/// Adds the `share` of the flat vector in which the tensors have `values`, but for those that have none.
fn dense(
    (spec, ranges): (&ModelSpec, &[Range<usize>]),
    values: &[Option<Floats>],
    (share, rounding): (Range<usize>, Rounding),
    chunks: &mut Vec<Chunk>,
) {
    for ((tensor, range), values) in spec.tensors.iter().zip(ranges).zip(values) {
        let held = range.start.max(share.start)..range.end.min(share.end);
        if let Some(values) = values.as_ref().filter(|_| !held.is_empty()) {
            let part = values.part(held.start - range.start..held.end - range.start);
            chunks.push(match tensor.optimizer {
                Some(_) => rounding.dense(part, held.start),
                // A buffer's value replaces the server's, so rounding would lose its small changes.
                None => Chunk::of_values(part),
            });
            let gap = held.end.next_multiple_of(DENSE_ALIGNMENT).min(share.end) - held.end;
            chunks.extend((gap > 0).then(|| Chunk::of_values(Floats::new(vec![0.0; gap]))));
        }
    }
}

/// The ids and gradients of the rows in `span` that are present.
fn rows(
    ids: &[u64],
    gradients: &RowGradients,
    span: Range<usize>,
    width: usize,
) -> (Vec<u64>, Floats) {
    if !span.is_empty() && !gradients.present[span.clone()].contains(&false) {
        let values = gradients.values.part(span.start * width..span.end * width);
        return (ids[span].to_vec(), values);
    }
    let (mut kept, mut values, all) = (Vec::new(), Vec::new(), &*gradients.values);
    for row in span.filter(|&row| gradients.present[row]) {
        kept.push(ids[row]);
        values.extend_from_slice(&all[row * width..][..width]);
    }
    (kept, Floats::new(values))
}

#[cfg(test)]
mod tests {
    use gradhive_model::spec::TensorSpec;
    use gradhive_rpc::Payload;

    use super::*;

    #[test]
    fn shares_join_to_the_flat_vector_and_only_gradients_are_rounded() {
        const THIRD: f32 = 1.0 / 3.0;
        let tensor = |len, optimizer: &str| TensorSpec {
            name: String::new(),
            aliases: vec![],
            shape: vec![len],
            optimizer: optimizer.parse().ok(),
        };
        let tensors =
            vec![tensor(30_003, "sgd"), tensor(40_000, "sgd"), tensor(5, ""), tensor(2, "sgd")];
        let spec = ModelSpec { tensors, tables: vec![], ..ModelSpec::default() };
        let values =
            [Some(30_003), None, Some(5), None].map(|len| Some(Floats::new(vec![THIRD; len?])));
        let (ranges, mut expected) = (spec.tensor_ranges(), vec![0.0; spec.dense_len()]);
        expected[ranges[0].clone()].fill(171.0 / 512.0);
        expected[ranges[2].clone()].fill(THIRD);
        let runs = spec.runs_without(&[1, 3], &(0..spec.dense_len()));
        let expected = Vec::from_iter(runs.into_iter().flat_map(|run| expected[run].to_vec()));
        let sent = |servers, precision, seed| {
            let (mut chunks, mut sent) = (Vec::new(), Payload::default());
            for share in gradhive_core::ShardRange::whole(spec.dense_len()).split(servers) {
                let rounding = Rounding { precision, seed };
                dense((&spec, &ranges), &values, (share.dense, rounding), &mut chunks);
            }
            chunks.iter().for_each(|chunk| sent.add(chunk).unwrap());
            sent.values
        };
        let in_int8 = sent(1, WirePrecision::Int8, 0);
        assert!(
            in_int8[ranges[1].start..][..5] == [THIRD; 5]
                && in_int8 != sent(1, WirePrecision::Int8, 1)
        );
        for servers in [1, 2, 7] {
            assert!(sent(servers, WirePrecision::Bf16, 0) == expected);
            assert!(sent(servers, WirePrecision::Int8, 0) == in_int8);
        }
    }
}
