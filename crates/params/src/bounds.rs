//! Admission, expiry and eviction.
//!
//! Each goes by a partition's rows and the step alone, never by where rows lie or which server holds
//! them, so a bounded table has the same rows on any number of servers and after any recovery.

use gradhive_model::partition::PARTITIONS;
use gradhive_model::spec::Bounds;

use crate::slab::Slab;

/// After a row's weights and optimizer state: its count of updates and the low 32 bits of its
/// last step, each stored as the bits of a float.
pub const USAGE_VALUES: usize = 2;

/// A partition is searched for expired rows this many times in `max_age` steps.
const SWEEPS: u64 = 8;
/// A full partition gives up this part of its rows, so that the search is paid for by many inserts.
const EVICTED_PART: u64 = 16;
/// Ids that may wait for admission, for each row of `max_rows`, or else for each row that there is.
const CANDIDATES_PER_ROW: u64 = 2;
/// With no `max_rows`, so many may wait however few rows there are. They take about 200 MB.
const LEAST_CANDIDATES: u64 = 1 << 23;

/// Ages are differences of 32-bit steps, so a row must go before its own would wrap around.
const OLDEST_AGE: u32 = 1 << 30;

/// The count of updates and the last step, which end a row.
pub(crate) fn usage(row: &[f32]) -> (u32, u32) {
    let usage = &row[row.len() - USAGE_VALUES..];
    (usage[0].to_bits(), usage[1].to_bits())
}

/// Counts an update. An asynchronous step that comes late doesn't make the row older.
#[inline]
pub(crate) fn touch(usage: &mut [f32], step: u64) {
    let (count, last) = (usage[0].to_bits(), usage[1].to_bits());
    usage[0] = f32::from_bits(count.saturating_add(1));
    usage[1] = f32::from_bits(if count > 0 && age(last, step) < 0 { last } else { step as u32 });
}

#[inline]
fn age(last: u32, step: u64) -> i32 {
    (step as u32).wrapping_sub(last).cast_signed()
}

/// What a partition must give up after one step.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cull {
    step: u64,
    /// Set if it is the partition's turn to be searched.
    max_age: Option<u32>,
    max_rows: Option<u64>,
}

impl Cull {
    pub(crate) fn of_rows(bounds: Bounds, partition: usize, step: u64) -> Self {
        let (partition, partitions) = (partition as u64, PARTITIONS as u64);
        let is_due = |&max_age: &u32| {
            (step + partition).is_multiple_of((u64::from(max_age) / SWEEPS).max(1))
        };
        let share = |rows: u64| rows / partitions + u64::from(partition < rows % partitions);
        let max_age = Some(bounds.max_age.unwrap_or(OLDEST_AGE)).filter(is_due);
        Self { step, max_age, max_rows: bounds.max_rows.map(share) }
    }

    /// The same for the ids that wait for a row in a partition that has `rows`.
    pub(crate) fn of_candidates(self, rows: u64) -> Self {
        let unbounded = (CANDIDATES_PER_ROW * rows).max(LEAST_CANDIDATES / PARTITIONS as u64);
        let most = self.max_rows.map_or(unbounded, |most| CANDIDATES_PER_ROW * most);
        Self { max_rows: Some(most), ..self }
    }

    pub(crate) fn has_work(self, slab: &Slab) -> bool {
        let rows = slab.index().len() as u64;
        self.max_rows.is_some_and(|most| rows > most) || (rows > 0 && self.max_age.is_some())
    }

    /// Returns how many rows were copied for a checkpoint.
    pub(crate) fn apply(self, slab: &mut Slab) -> usize {
        // The lowest stay: the latest, then the most used, then by id.
        let rank = |id: u64, row: &[f32]| {
            let (count, last) = usage(row);
            (age(last, self.step), !count, id)
        };
        let oldest = self.max_age.map_or(i32::MAX, u32::cast_signed);
        let ranks = slab.index().iter().map(|(id, slot)| rank(id, slab.row(slot)));
        let mut ranks: Vec<_> = ranks.filter(|rank| rank.0 <= oldest).collect();
        let last_kept = if let Some(most) = self.max_rows.filter(|&most| ranks.len() as u64 > most)
        {
            let kept = most - most / EVICTED_PART;
            *ranks.select_nth_unstable(kept as usize - 1).1
        } else if ranks.len() < slab.index().len() {
            (oldest, u32::MAX, u64::MAX)
        } else {
            return 0;
        };
        slab.retain(|id, row| rank(id, row) <= last_kept)
    }
}
