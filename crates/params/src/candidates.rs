//! The ids that a table has seen too seldom to give them a row.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use gradhive_model::partition::{PARTITIONS, partition_of};
use parking_lot::{Mutex, MutexGuard};

use crate::USAGE_VALUES;
use crate::bounds::{Cull, touch, usage};
use crate::slab::Slab;

/// Each id with its count and last step. They expire and are evicted as rows are.
#[derive(Debug)]
pub(crate) struct Candidates {
    min_count: u32,
    partitions: Vec<Mutex<Slab>>,
    /// Leaves out the entries of ids that have got their rows, which stay with a count of 0.
    waiting: AtomicU64,
}

impl Candidates {
    pub(crate) fn new(min_count: u32) -> Self {
        let partitions = (0..PARTITIONS).map(|number| Mutex::new(Slab::new(USAGE_VALUES, number)));
        Self { min_count, partitions: partitions.collect(), waiting: AtomicU64::new(0) }
    }

    /// Counts a step that has `id`. True if that earns it a row.
    pub(crate) fn admit(&self, id: u64, step: u64) -> bool {
        self.edit(id, |row| {
            touch(row, step);
            let is_admitted = usage(row).0 >= self.min_count;
            if is_admitted {
                // It must earn the next one afresh, and this entry is among the first to go.
                row.copy_from_slice(&[0, (step as u32).wrapping_sub(1 << 30)].map(f32::from_bits));
            }
            is_admitted
        })
    }

    pub(crate) fn evict(&self, partition: usize, cull: Cull) {
        if cull.has_work(&self.slab(partition)) {
            self.rearrange(partition, |slab| _ = cull.apply(slab));
        }
    }

    /// Lets `edit` add and remove a partition's entries, and counts them again.
    pub(crate) fn rearrange(&self, partition: usize, edit: impl FnOnce(&mut Slab)) {
        let count =
            |slab: &Slab| slab.index().iter().map(|(_, slot)| waits(slab.row(slot))).sum::<u64>();
        let slab = &mut self.slab(partition);
        let before = count(slab);
        edit(slab);
        self.waiting.fetch_add(count(slab).wrapping_sub(before), Relaxed);
    }

    pub(crate) fn count(&self) -> u64 {
        self.waiting.load(Relaxed)
    }

    /// For whatever leaves its entries as they are.
    pub(crate) fn slab(&self, partition: usize) -> MutexGuard<'_, Slab> {
        self.partitions[partition].lock()
    }

    /// Sets the entries of `ids`.
    pub(crate) fn restore(&self, ids: &[u64], rows: &[f32]) {
        for (&id, saved) in ids.iter().zip(rows.chunks_exact(USAGE_VALUES)) {
            self.edit(id, |row| row.copy_from_slice(saved));
        }
    }

    fn edit<T>(&self, id: u64, edit: impl FnOnce(&mut [f32]) -> T) -> T {
        let mut slab = self.partitions[partition_of(id)].lock();
        let slot = slab.index().find(id).unwrap_or_else(|| slab.insert(id));
        slab.prepare_change([(slot, id)].into_iter());
        let row = slab.row_mut(slot);
        let (before, outcome) = (waits(row), edit(row));
        if waits(row) != before {
            self.waiting.fetch_add(waits(row).wrapping_sub(before), Relaxed);
        }
        outcome
    }
}

/// 1 if an entry's id has been seen since it last had a row, and else 0.
fn waits(entry: &[f32]) -> u64 {
    u64::from(usage(entry).0 > 0)
}
