//! A map from ids to slots, whose lookups can be prefetched.
//!
//! A table is far larger than the cache, so a lookup costs what its cache misses cost. `hashbrown`
//! takes two misses in a row, and doesn't say where they will be. Linear probing takes one, at a
//! place known from the id alone.

use gradhive_core::random::mix;
use gradhive_model::internal::prefetch;

const EMPTY: u32 = u32::MAX;

/// Twelve bytes: padding would add four to every row.
#[derive(Clone, Copy, Debug)]
#[repr(C, packed(4))]
struct Entry {
    id: u64,
    slot: u32,
}

/// Gives each new id the next slot.
#[derive(Debug)]
pub(crate) struct Index {
    /// At most three quarters full.
    entries: Vec<Entry>,
    len: usize,
    /// Of `entries`, once there is one.
    first_size: usize,
}

impl Index {
    /// Partitions fill at the same rate. With different `phase`s they grow at different times, so
    /// that no one push pays for all, and their memory doesn't jump together.
    pub(crate) fn new(phase: usize) -> Self {
        Self { entries: Vec::new(), len: 0, first_size: 32 + phase % 16 }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Every id with its slot, in no order.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (u64, u32)> {
        self.entries.iter().map(|entry| (entry.id, entry.slot)).filter(|&(_, slot)| slot != EMPTY)
    }

    #[inline]
    pub(crate) fn prefetch(&self, id: u64) {
        // Both ends of the first few entries, which often lie in two cache lines.
        let home = self.entries.as_ptr().wrapping_add(self.home(id)).addr();
        prefetch(home, 1);
        prefetch(home + 3 * size_of::<Entry>() - 1, 1);
    }

    #[inline]
    pub(crate) fn find(&self, id: u64) -> Option<u32> {
        (self.len > 0).then(|| self.entries[self.place(id)].slot).filter(|&slot| slot != EMPTY)
    }

    /// Adds an `id` that isn't there, and returns its slot.
    pub(crate) fn insert(&mut self, id: u64) -> u32 {
        assert!(self.len < EMPTY as usize, "a partition holds fewer than 2^32 rows");
        if 4 * (self.len + 1) > 3 * self.entries.len() {
            // By half, not double, so that the index is never under half full.
            let larger = vec![
                Entry { id: 0, slot: EMPTY };
                (self.entries.len() * 3 / 2).max(self.first_size)
            ];
            let old = std::mem::replace(&mut self.entries, larger);
            old.into_iter().filter(|entry| entry.slot != EMPTY).for_each(|entry| self.put(entry));
        }
        let slot = self.len as u32;
        self.put(Entry { id, slot });
        self.len += 1;
        slot
    }

    fn put(&mut self, entry: Entry) {
        let place = self.place(entry.id);
        self.entries[place] = entry;
    }

    #[inline]
    fn home(&self, id: u64) -> usize {
        ((u128::from(mix(id)) * self.entries.len() as u128) >> 64) as usize
    }

    /// Where `id` is, or would go.
    #[inline]
    fn place(&self, id: u64) -> usize {
        let mut place = self.home(id);
        loop {
            let entry = self.entries[place];
            if entry.slot == EMPTY || entry.id == id {
                return place;
            }
            place = if place + 1 == self.entries.len() { 0 } else { place + 1 };
        }
    }
}
