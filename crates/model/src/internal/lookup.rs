//! A minibatch's distinct ids in one table.

use std::ops::Range;

use gradhive_core::random::mix;

use super::{PARTITIONS, partition_of};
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
    /// Open addressing, at most half full: one more than a position in `distinct`, or 0.
    seen: Vec<u32>,
    distinct: Vec<u64>,
}

impl Deduplicator {
    /// Finds the distinct ids of `table`'s features in `batch`.
    pub fn lookup(&mut self, batch: &Batch, table: &Table) -> Result<Lookup> {
        let features = table.features.iter().map(|feature| Ok(batch.ids(feature)?.values()));
        let features: Vec<&[u64]> = features.collect::<Result<_>>()?;
        let count: usize = features.iter().map(|values| values.len()).sum();
        self.seen.clear();
        self.seen.resize((2 * count).next_power_of_two(), 0);
        self.distinct.clear();
        let mut positions = Vec::with_capacity(table.features.len());
        for values in features {
            positions.push(values.iter().map(|&id| self.intern(id)).collect::<Vec<u32>>());
        }

        // A counting sort by partition.
        let mut partition_starts = vec![0u32; PARTITIONS + 1];
        for &id in &self.distinct {
            partition_starts[partition_of(id) + 1] += 1;
        }
        for partition in 0..PARTITIONS {
            partition_starts[partition + 1] += partition_starts[partition];
        }
        let mut next = partition_starts.clone();
        let mut ids = vec![0; self.distinct.len()];
        let place = |&id: &u64| {
            let next = &mut next[partition_of(id)];
            ids[*next as usize] = id;
            *next += 1;
            *next - 1
        };
        let moved_to: Vec<u32> = self.distinct.iter().map(place).collect();
        for position in positions.iter_mut().flatten() {
            *position = moved_to[*position as usize];
        }
        Ok(Lookup { ids, positions, partition_starts })
    }

    #[inline]
    fn intern(&mut self, id: u64) -> u32 {
        let (mask, mut place) = (self.seen.len() - 1, (mix(id) >> 32) as usize);
        loop {
            match self.seen[place & mask].checked_sub(1) {
                Some(position) if self.distinct[position as usize] == id => return position,
                Some(_) => place += 1,
                None => {
                    self.distinct.push(id);
                    self.seen[place & mask] = self.distinct.len() as u32;
                    return self.distinct.len() as u32 - 1;
                }
            }
        }
    }
}
