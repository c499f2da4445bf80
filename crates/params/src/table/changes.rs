//! Reads a table's changes while it is trained, and applies them to another copy of it.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashSet;

use super::TableShard;
use crate::located::Located;
use crate::slab::Slab;
use crate::tracking::{ChangeSet, Delta, PartitionChanges, Tracker};

/// Which rows a snapshot has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// All of them.
    Whole,
    /// Those that changed since the last snapshot.
    Changed,
}

impl TableShard {
    /// Calls `act` on the rows of each of `partitions`, and on the ids that wait for one.
    fn each_slab(&self, partitions: Range<usize>, mut act: impl FnMut(&mut Slab)) {
        for partition in partitions {
            act(&mut self.partitions[partition].write());
            self.candidates.iter().for_each(|waiting| act(&mut waiting.slab(partition)));
        }
    }

    /// Counts the changes to `partitions` for `tracker` from now on.
    pub fn track(&self, tracker: Tracker, partitions: Range<usize>) {
        self.each_slab(partitions, |slab| _ = slab.restart(tracker));
    }

    /// Stops counting them for the trackers that are done.
    pub fn untrack(&self, partitions: Range<usize>, is_done: impl Fn(Tracker) -> bool) {
        self.each_slab(partitions, |slab| slab.untrack(&is_done));
    }

    /// The bytes that a snapshot of `partitions` would have, in each [`Scope`].
    pub fn snapshot_bytes(&self, partitions: Range<usize>) -> (u64, u64) {
        let mut total = (0, 0);
        self.each_slab(partitions, |slab| {
            let (whole, changed) = slab.bytes(Tracker::Checkpoint);
            total = (total.0 + whole, total.1 + changed);
        });
        total
    }

    /// Lets each of `partitions` be read later as it is now, while updates go on.
    pub fn freeze(&self, partitions: Range<usize>, scope: Scope) {
        self.each_slab(partitions, |slab| {
            let changed = slab.restart(Tracker::Checkpoint);
            slab.freeze(if scope == Scope::Changed { changed } else { Delta::default() });
        });
    }

    /// A partition as it was frozen. It works once.
    pub fn read_snapshot(&self, partition: usize) -> PartitionChanges {
        let (rows, copied) = self.partitions[partition].write().read_snapshot();
        self.kept_rows.fetch_sub(copied, Relaxed);
        let waiting = self.candidates.as_ref().map(|own| own.slab(partition).read_snapshot().0);
        PartitionChanges { rows, candidates: waiting.unwrap_or_default() }
    }

    /// Undoes [`Self::freeze`] for those of `partitions` that weren't read.
    pub fn forget(&self, partitions: Range<usize>) {
        for partition in partitions {
            self.kept_rows.fetch_sub(self.partitions[partition].write().forget(), Relaxed);
            self.candidates.iter().for_each(|waiting| _ = waiting.slab(partition).forget());
        }
    }

    /// Memory that holds the earlier contents of frozen rows.
    pub fn kept_bytes(&self) -> usize {
        self.kept_rows.load(Relaxed) * self.stride() * size_of::<f32>()
    }

    /// What has changed in a partition since the last call for `tracker`. The first call gives all of it.
    pub fn take_changes(&self, tracker: Tracker, partition: usize) -> PartitionChanges {
        let rows = self.partitions[partition].write().take_changes(tracker);
        let waiting = self.candidates.as_ref().map(|own| own.slab(partition).take_changes(tracker));
        PartitionChanges { rows, candidates: waiting.unwrap_or_default() }
    }

    /// The weights of the rows of `partitions` that have changed since the last call, and the ids that have
    /// lost theirs. Both go by partition, and then ascend as signed numbers. The first call gives nothing.
    ///
    /// Its time goes by the changes, and not by the table's size. No step may be applied meanwhile.
    pub fn take_weights_to_publish(&self, partitions: Range<usize>) -> ChangeSet {
        let (mut touched, mut changes) = (Vec::new(), ChangeSet::default());
        for partition in partitions {
            let delta = self.partitions[partition].write().restart(Tracker::Publication);
            let mut ids = [delta.listed.unwrap_or_default(), delta.removed].concat();
            ids.sort_unstable_by_key(|id| id.cast_signed());
            ids.dedup();
            touched.append(&mut ids);
        }
        changes.rows.reserve(touched.len() * self.width);
        Located::new(&touched, &self.partitions, self.width, |at, row| match row {
            Some(row) => {
                changes.ids.push(touched[at]);
                changes.rows.extend_from_slice(row);
            }
            None => changes.removed.push(touched[at]),
        });
        changes
    }

    /// Makes the `changes` that another copy of the table gave for `partition`.
    pub fn apply_changes(&self, partition: usize, changes: &PartitionChanges) {
        let PartitionChanges { rows, candidates } = changes;
        if !rows.removed.is_empty() {
            let mut slab = self.partitions[partition].write();
            self.kept_rows.fetch_add(remove(&mut slab, rows), Relaxed);
        }
        if let Some(waiting) = self.candidates.as_ref().filter(|_| !candidates.removed.is_empty()) {
            waiting.rearrange(partition, |slab| _ = remove(slab, candidates));
        }
        self.restore(&rows.ids, &rows.rows, self.stride(), true);
        self.restore_candidates(&candidates.ids, &candidates.rows);
    }

    /// Takes `partitions`, which it lacks, from an `other` copy of the table. No row is copied.
    pub fn take_partitions(&self, other: &Self, partitions: Range<usize>) {
        other.forget(partitions.clone());
        other.untrack(partitions.clone(), |_| true);
        for at in partitions {
            std::mem::swap(&mut *self.partitions[at].write(), &mut *other.partitions[at].write());
            if let Some((own, theirs)) = self.candidates.as_ref().zip(other.candidates.as_ref()) {
                own.rearrange(at, |own| theirs.rearrange(at, |theirs| std::mem::swap(own, theirs)));
            }
        }
    }
}

/// Returns how many rows were copied for a snapshot.
fn remove(slab: &mut Slab, changes: &ChangeSet) -> usize {
    let removed = FxHashSet::from_iter(&changes.removed);
    slab.retain(|id, _| !removed.contains(&id))
}
