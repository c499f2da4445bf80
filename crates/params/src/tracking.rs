//! Which of a partition's rows have changed or left since some moment.
//!
//! Checkpoints and new copies of a shard both read their changes through this.

/// Names one reader of a table's changes. Each has its own moment from which they count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tracker {
    /// The next checkpoint.
    Checkpoint,
    /// Another server, which is making a copy.
    Copy {
        /// Counts the master's tries at moving shards.
        attempt: u64,
        /// That server's id.
        server: u32,
    },
}

/// What must be done to some rows as they were, to get them as they are.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ChangeSet {
    /// The ids whose rows have left. This comes first, since an id may have come back.
    pub removed: Vec<u64>,
    /// The ids whose rows are new or have changed.
    pub ids: Vec<u64>,
    /// Those rows, with all their state.
    pub rows: Vec<f32>,
}

/// The changes to one partition of a table.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PartitionChanges {
    /// To its rows.
    pub rows: ChangeSet,
    /// To the counts of the ids that wait for a row.
    pub candidates: ChangeSet,
}

/// What has happened to a slab since a tracker's moment. By default, that moment is before its first row.
///
/// A new row gets the next slot, and rows keep their order when others leave. So the rows that were there
/// at that moment are the first ones, and every later one counts as changed.
#[derive(Clone, Debug, Default)]
pub(crate) struct Delta {
    old_rows: usize,
    /// A bit for each old row.
    changed: Vec<u64>,
    /// Only old rows are listed, so this never outgrows the table.
    pub removed: Vec<u64>,
}

impl Delta {
    /// No changes yet, to so many `rows`.
    pub(crate) fn none(rows: usize) -> Self {
        Self { old_rows: rows, changed: vec![0; rows.div_ceil(64)], removed: Vec::new() }
    }

    #[inline(always)]
    pub(crate) fn mark(&mut self, slot: u32) {
        if (slot as usize) < self.old_rows {
            self.changed[slot as usize / 64] |= 1 << (slot % 64);
        }
    }

    #[inline(always)]
    pub(crate) fn includes(&self, slot: u32) -> bool {
        slot as usize >= self.old_rows || self.changed[slot as usize / 64] & 1 << (slot % 64) != 0
    }

    /// How many it includes of a slab that has so many `rows`.
    pub(crate) fn count(&self, rows: usize) -> usize {
        let changed: usize = self.changed.iter().map(|word| word.count_ones() as usize).sum();
        changed + rows - self.old_rows
    }

    /// Follows the rows to their new slots. `ids` and `stays` are by old slot.
    pub(crate) fn retain(&mut self, ids: &[u64], stays: &[bool]) {
        let mut moved = Self::none(stays[..self.old_rows].iter().filter(|&&own| own).count());
        moved.removed = std::mem::take(&mut self.removed);
        let mut new_slot = 0;
        for slot in 0..self.old_rows {
            if !stays[slot] {
                moved.removed.push(ids[slot]);
                continue;
            }
            if self.includes(slot as u32) {
                moved.mark(new_slot);
            }
            new_slot += 1;
        }
        *self = moved;
    }
}
