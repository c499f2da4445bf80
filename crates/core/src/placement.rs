//! Which process holds which part of the model. The master decides it, and the others are told.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Generation, Role};

/// Every table has this many partitions, however many servers there are.
pub const PARTITIONS: usize = 256;

/// In the flat vector of dense values, each tensor and each shard starts at a multiple of this. So a
/// block of so many values lies in one tensor and on one server, however many servers there are.
/// It is also a cache line, on which libtorch's kernels are faster.
pub const DENSE_ALIGNMENT: usize = 16;

/// A part of the model.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShardRange {
    /// Its values in the flat vector of all dense tensors.
    pub dense: Range<usize>,
    /// Its partitions of every table.
    pub partitions: Range<usize>,
}

impl ShardRange {
    /// All of a model with `dense_len` dense values.
    pub fn whole(dense_len: usize) -> Self {
        Self { dense: 0..dense_len, partitions: 0..PARTITIONS }
    }

    /// Cuts it into `count` parts of about equal size, in order.
    pub fn split(&self, count: usize) -> Vec<Self> {
        let part = |whole: &Range<usize>, number: usize, unit: usize| {
            let units = |number: usize| whole.len().div_ceil(unit) * number / count;
            let boundary = |number: usize| whole.end.min(whole.start + units(number) * unit);
            boundary(number)..boundary(number + 1)
        };
        let both = |number| Self {
            dense: part(&self.dense, number, DENSE_ALIGNMENT),
            partitions: part(&self.partitions, number, 1),
        };
        (0..count).map(both).collect()
    }
}

/// A process that holds a copy of a shard: a server, or in an all-reduce job a worker.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Holder {
    /// Which process it is.
    pub role: Role,
    /// `host:port`.
    pub addr: String,
}

/// A part of the model, and where its copies are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PlacedShard {
    /// The part.
    pub range: ShardRange,
    /// At least one. The first is the *primary*, which loads and writes checkpoints.
    pub copies: Vec<Holder>,
}

/// Where the whole model is during one generation.
///
/// A job with N servers has N shards with one copy each. An all-reduce job on N workers has one shard
/// with N copies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    /// Every call to a holder carries it.
    pub generation: Generation,
    /// In the model's order. Together they cover it.
    pub shards: Vec<PlacedShard>,
}

impl Placement {
    /// Gives each of `holders` an equal shard.
    pub fn sharded(generation: Generation, dense_len: usize, holders: Vec<Holder>) -> Self {
        let ranges = ShardRange::whole(dense_len).split(holders.len());
        let shard = |(range, holder)| PlacedShard { range, copies: vec![holder] };
        Self { generation, shards: ranges.into_iter().zip(holders).map(shard).collect() }
    }

    /// Gives each of `holders` a copy of the whole model.
    pub fn replicated(generation: Generation, dense_len: usize, holders: Vec<Holder>) -> Self {
        let shard = PlacedShard { range: ShardRange::whole(dense_len), copies: holders };
        Self { generation, shards: vec![shard] }
    }

    /// Every copy of every shard, in order.
    pub fn holders(&self) -> impl Iterator<Item = &Holder> {
        self.shards.iter().flat_map(|shard| &shard.copies)
    }

    /// Whether workers hold the model, and so train it by all-reduce.
    pub fn is_on_workers(&self) -> bool {
        self.holders().any(|holder| matches!(holder.role, Role::Worker(_)))
    }

    /// The same with only each shard's primary, which between them have the whole model once.
    #[must_use]
    pub fn primaries(&self) -> Self {
        let primary = |shard: &PlacedShard| PlacedShard {
            range: shard.range.clone(),
            copies: shard.copies[..1].to_vec(),
        };
        Self { generation: self.generation, shards: self.shards.iter().map(primary).collect() }
    }

    /// The part of each gradient that is pushed to each of [`Self::holders`]. A shard's copies divide
    /// it between them: each adds up its own slice, and gathers the others' sums.
    pub fn push_ranges(&self) -> Vec<ShardRange> {
        self.shards.iter().flat_map(|shard| shard.range.split(shard.copies.len())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn under_either_placement_each_value_and_partition_is_pushed_to_one_holder() {
        for count in [1, 2, 3, 7, 256] {
            let holder = |id| Holder { role: Role::Server(id), addr: String::new() };
            for place in [Placement::sharded, Placement::replicated] {
                let placement = place(Generation(1), 1000, (0..count).map(holder).collect());
                let ranges = placement.push_ranges();
                assert_eq!(ranges.len(), placement.holders().count());
                assert!(ranges.iter().flat_map(|range| range.dense.clone()).eq(0..1000));
                assert!(ranges.iter().flat_map(|range| range.partitions.clone()).eq(0..PARTITIONS));
            }
        }
    }
}
