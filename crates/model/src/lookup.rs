//! A minibatch's distinct ids in one table.

use std::ops::Range;

use crate::partition::{PARTITIONS, partition_of};
use crate::{Batch, Result, Table};

/// The rows that a minibatch needs from one table.
///
/// They are in partition order, so that each server's are one run, and so that sums over them
/// (the clipping norm) don't depend on the number of servers.
#[derive(Clone, Debug, Default)]
pub struct Lookup {
    /// Distinct ids.
    pub ids: Vec<u64>,
    /// For each of the table's features, the position in `ids` of each of its values.
    pub positions: Vec<Vec<u32>>,
    partition_starts: Vec<u32>,
}

impl Lookup {
    /// That of a minibatch with no records.
    pub fn empty(table: &Table) -> Self {
        let positions = vec![Vec::new(); table.features.len()];
        Self { ids: Vec::new(), positions, partition_starts: vec![0; PARTITIONS + 1] }
    }

    /// The positions in `ids` that belong to `partitions`.
    pub fn span(&self, partitions: Range<usize>) -> Range<usize> {
        let start_of = |partition: usize| self.partition_starts[partition] as usize;
        start_of(partitions.start)..start_of(partitions.end)
    }
}

/// Where the rows of each table's lookup lie, when all are laid end to end.
pub fn row_ranges(lookups: &[Lookup], tables: &[Table]) -> Vec<Range<usize>> {
    let mut end = 0;
    let place = |(lookup, table): (&Lookup, &Table)| {
        let start = end;
        end += lookup.ids.len() * table.width;
        start..end
    };
    lookups.iter().zip(tables).map(place).collect()
}

/// Makes [`Lookup`]s, reusing its memory.
#[derive(Debug, Default)]
pub struct Deduplicator {
    /// Open addressing, at most a quarter full: a position in `distinct`, or all ones.
    seen: Vec<u32>,
    /// In the order of their first use.
    distinct: Vec<u64>,
    /// Of each of those.
    partitions: Vec<u8>,
}

/// 2^64 over the golden ratio. The top bits of an id's product with it depend on all of the id.
const SCATTER: u64 = 0x9e37_79b9_7f4a_7c15;
const _: () = assert!(PARTITIONS <= 1 << u8::BITS);

impl Deduplicator {
    /// Finds the distinct ids of `table`'s features in `batch`.
    pub fn lookup(&mut self, batch: &Batch, table: &Table) -> Result<Lookup> {
        let features = table.features.iter().map(|feature| Ok(batch.ids(feature)?.values()));
        let (mut positions, count) = self.number(&features.collect::<Result<Vec<_>>>()?);

        // A counting sort by partition.
        let (distinct, partitions) = (&self.distinct[..count], &mut self.partitions);
        let mut next = [0u32; PARTITIONS + 1];
        partitions.resize(count, 0);
        for (partition, &id) in partitions.iter_mut().zip(distinct) {
            *partition = partition_of(id) as u8;
            next[usize::from(*partition) + 1] += 1;
        }
        (0..PARTITIONS).for_each(|partition| next[partition + 1] += next[partition]);
        let (partition_starts, mut ids) = (next.to_vec(), vec![0; count]);
        let place = |(&id, &partition): (&u64, &u8)| {
            let next = &mut next[usize::from(partition)];
            ids[*next as usize] = id;
            *next += 1;
            *next - 1
        };
        let moved_to: Vec<u32> = distinct.iter().zip(&*partitions).map(place).collect();
        for positions in &mut positions {
            positions.iter_mut().for_each(|position| *position = moved_to[*position as usize]);
        }
        Ok(Lookup { ids, positions, partition_starts })
    }

    /// Gives each value's position in `distinct`, and how many of those are filled.
    fn number(&mut self, features: &[&[u64]]) -> (Vec<Vec<u32>>, usize) {
        let values: usize = features.iter().map(|values| values.len()).sum();
        let places = (4 * values).next_power_of_two();
        self.seen.clear();
        self.distinct.resize(values, 0);
        // Positions of half the size keep more of the table in the cache.
        if values <= usize::from(u16::MAX) {
            self.seen.resize(places.div_ceil(2), u32::MAX);
            let seen = bytemuck::cast_slice_mut(&mut self.seen);
            number_in(features, (seen, &mut self.distinct), |position| position as u16)
        } else {
            self.seen.resize(places, u32::MAX);
            number_in(features, (&mut self.seen, &mut self.distinct), |position| position)
        }
    }
}

/// `seen` starts as all ones, which must be no value's position.
#[inline(never)]
fn number_in<P: Copy + Into<u32>>(
    features: &[&[u64]],
    (seen, distinct): (&mut [P], &mut [u64]),
    narrow: impl Fn(u32) -> P,
) -> (Vec<Vec<u32>>, usize) {
    let (mask, mut count) = (seen.len() - 1, 0);
    let mut all = Vec::with_capacity(features.len());
    for ids in features {
        let mut positions = vec![0; ids.len()];
        for (&id, position) in ids.iter().zip(&mut positions) {
            // About half of all ids are new, so no branch asks which. Each is written down as if it were.
            distinct[count as usize] = id;
            let mut place = (id.wrapping_mul(SCATTER) >> mask.leading_zeros()) as usize;
            while distinct[seen[place].into().min(count) as usize] != id {
                place = (place + 1) & mask;
            }
            *position = seen[place].into().min(count);
            seen[place] = narrow(*position);
            count += u32::from(*position == count);
        }
        all.push(positions);
    }
    (all, count as usize)
}

#[cfg(test)]
mod tests {
    use gradhive_core::random::{Purpose, Rng};

    use super::*;

    #[test]
    fn ids_are_numbered_by_first_use_whatever_the_last_minibatch_left() {
        let mut deduplicator = Deduplicator::default();
        for seed in 0..500 {
            let mut rng = Rng::new(seed, Purpose::Minibatch, &[]);
            let variety = 1 + rng.below(300);
            let features = [rng.below(200), rng.below(3)].map(|len| {
                Vec::from_iter((0..len).map(|_| (rng.below(variety) as u64).wrapping_sub(1)))
            });
            let (positions, count) = deduplicator.number(&features.each_ref().map(Vec::as_slice));
            let mut seen = Vec::new();
            for (id, &position) in features.iter().flatten().zip(positions.iter().flatten()) {
                if !seen.contains(id) {
                    seen.push(*id);
                }
                assert_eq!(seen[position as usize], *id, "seed {seed}");
            }
            assert_eq!(deduplicator.distinct[..count], seen);
        }
    }

    #[test]
    fn positions_are_whole_on_both_sides_of_sixteen_bits() {
        let mut deduplicator = Deduplicator::default();
        for values in 65_533..65_540 {
            let ids = Vec::from_iter((0..values - 1).chain([values - 2]));
            let (positions, count) = deduplicator.number(&[&ids]);
            assert_eq!(count as u64, values - 1);
            assert!(positions[0].iter().map(|&position| u64::from(position)).eq(ids), "{values}");
        }
    }
}
