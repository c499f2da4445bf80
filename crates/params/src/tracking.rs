//! Which of a partition's rows have changed or left since some moment.
//!
//! Checkpoints, new copies of a shard and what a stream publishes all read their changes through this.

/// Names one reader of a table's changes. Each has its own moment from which they count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tracker {
    /// The next checkpoint.
    Checkpoint,
    /// The next change set that a stream publishes.
    Publication,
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
    /// The id of each row that has changed, for a tracker that reads too often to search the index for
    /// them. Such a tracker counts a new row as an old one once it has listed it.
    pub listed: Option<Vec<u64>>,
}

impl Delta {
    /// No changes yet, to so many `rows`.
    pub(crate) fn none(rows: usize) -> Self {
        Self { old_rows: rows, changed: vec![0; rows.div_ceil(64)], ..Self::default() }
    }

    /// The same, for `tracker`.
    pub(crate) fn none_for(tracker: Tracker, rows: usize) -> Self {
        Self { listed: (tracker == Tracker::Publication).then(Vec::new), ..Self::none(rows) }
    }

    /// Notes that some `rows` change. Each is a slot and its id.
    #[inline(always)]
    pub(crate) fn mark_all(&mut self, rows: impl Iterator<Item = (u32, u64)>) {
        let Some(listed) = &mut self.listed else {
            return rows.for_each(|(slot, _)| self.mark(slot));
        };
        for (slot, id) in rows {
            if slot as usize >= self.old_rows {
                self.old_rows = slot as usize + 1;
                self.changed.resize(self.old_rows.div_ceil(64), 0);
            }
            let (word, bit) = (&mut self.changed[slot as usize / 64], 1 << (slot % 64));
            if std::mem::replace(word, *word | bit) & bit == 0 {
                listed.push(id);
            }
        }
    }

    #[inline(always)]
    fn mark(&mut self, slot: u32) {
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
        (moved.removed, moved.listed) = (std::mem::take(&mut self.removed), self.listed.take());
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
