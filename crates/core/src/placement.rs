//! Which process holds which part of the model. The master decides it, and the others are told.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Generation, Role, ServerId, ShardId};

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

    /// What it has in common with `other`, if anything.
    pub fn overlap(&self, other: &Self) -> Option<Self> {
        let common = |one: &Range<usize>, other: &Range<usize>| {
            let start = one.start.max(other.start);
            start..one.end.min(other.end).max(start)
        };
        let (dense, partitions) =
            (common(&self.dense, &other.dense), common(&self.partitions, &other.partitions));
        (!dense.is_empty() || !partitions.is_empty()).then_some(Self { dense, partitions })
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

/// Says which of a holder's shards a call is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShardRef {
    /// The holder refuses the call unless it is in this one.
    pub generation: Generation,
    /// In that generation's placement.
    pub shard: ShardId,
}

impl ShardRef {
    /// From the two fields of a message.
    pub fn new(generation: u64, shard: u32) -> Self {
        Self { generation: Generation(generation), shard: ShardId(shard) }
    }

    /// The first shard, which in an all-reduce job is the only one.
    pub fn first(generation: Generation) -> Self {
        Self { generation, shard: ShardId(0) }
    }
}

/// A part of the model, and where its copies are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PlacedShard {
    /// The part.
    pub range: ShardRange,
    /// At least one. The first is the *primary*, which answers pulls and writes checkpoints. Any others
    /// on servers are *backups*.
    pub copies: Vec<Holder>,
}

/// Where the whole model is during one generation.
///
/// A job with N servers has N shards, each with up to `--ps-replicas` copies. An all-reduce job on N
/// workers has one shard with N copies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    /// Every call to a holder carries it.
    pub generation: Generation,
    /// In the model's order. Together they cover it.
    pub shards: Vec<PlacedShard>,
}

impl Placement {
    /// Divides the model into equal shards, one for each list of `copies`.
    pub fn new(generation: Generation, dense_len: usize, copies: Vec<Vec<Holder>>) -> Self {
        let ranges = ShardRange::whole(dense_len).split(copies.len());
        let shard = |(range, copies)| PlacedShard { range, copies };
        Self { generation, shards: ranges.into_iter().zip(copies).map(shard).collect() }
    }

    /// Every copy with its shard: first each shard's primary, then each one's second copy, and so on.
    /// A copy is known by its *place* in this order.
    pub fn copies(&self) -> impl Iterator<Item = (ShardId, &Holder)> {
        let most = self.shards.iter().map(|shard| shard.copies.len()).max().unwrap_or(0);
        (0..most).flat_map(|rank| {
            let shards = (0..).map(ShardId).zip(&self.shards);
            shards.filter_map(move |(id, shard)| Some((id, shard.copies.get(rank)?)))
        })
    }

    /// The holder of each of [`Self::copies`]. A server comes once for each copy that it has.
    pub fn holders(&self) -> impl Iterator<Item = &Holder> {
        self.copies().map(|(_, holder)| holder)
    }

    /// What an exchange with each of [`Self::copies`] must name: the server's id or the worker's rank,
    /// and the shard.
    pub fn addressees(&self) -> impl Iterator<Item = (ServerId, ShardId)> {
        (0..).zip(self.copies()).map(|(place, (shard, holder))| match holder.role {
            Role::Server(id) => (ServerId(id), shard),
            _ => (ServerId(place), shard),
        })
    }

    /// The place of each copy that takes its primary's pushes and answers no pulls, with its shard.
    pub fn backups(&self) -> impl Iterator<Item = (usize, ShardId)> {
        let others = self.copies().enumerate().skip(self.shards.len());
        let on_servers = others.filter(|(_, (_, holder))| matches!(holder.role, Role::Server(_)));
        on_servers.map(|(place, (shard, _))| (place, shard))
    }

    /// Whether every shard has a copy on a process that isn't lost.
    pub fn outlives(&self, is_lost: impl Fn(Role) -> bool) -> bool {
        self.shards.iter().all(|shard| shard.copies.iter().any(|copy| !is_lost(copy.role)))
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

    /// The part of each gradient that is pushed to each of [`Self::copies`] but the backups. Workers
    /// divide their shard between them: each adds up its own slice, and gathers the others' sums.
    pub fn push_ranges(&self) -> Vec<ShardRange> {
        let on_workers = self.is_on_workers();
        let parts = |shard: &PlacedShard| if on_workers { shard.copies.len() } else { 1 };
        self.shards.iter().flat_map(|shard| shard.range.split(parts(shard))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn under_either_placement_each_value_and_partition_is_pushed_to_one_holder() {
        for count in [1, 2, 3, 7, 256] {
            let holder = |role| Holder { role, addr: String::new() };
            let on_servers = (0..count).map(|id| vec![holder(Role::Server(id))]).collect();
            let on_workers = vec![(0..count).map(Role::Worker).map(holder).collect()];
            for copies in [on_servers, on_workers] {
                let placement = Placement::new(Generation(1), 1000, copies);
                let ranges = placement.push_ranges();
                assert_eq!(ranges.len(), placement.holders().count());
                assert!(ranges.iter().flat_map(|range| range.dense.clone()).eq(0..1000));
                assert!(ranges.iter().flat_map(|range| range.partitions.clone()).eq(0..PARTITIONS));
            }
        }
    }
}
