//! A map from ids to slots, whose lookups can be prefetched.
//!
//! A table is far larger than the cache, so a lookup costs what its cache misses cost. `hashbrown`
//! takes two misses in a row, and doesn't say where they will be. Here most take one, of a line that
//! is known from the id alone, and is searched with no branch to mispredict.

use std::hint::select_unpredictable;

use gradhive_core::random::mix;

const EMPTY: u32 = u32::MAX;
const BUCKET_IDS: usize = 5;

/// One cache line.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(64))]
struct Bucket {
    ids: [u64; BUCKET_IDS],
    slots: [u32; BUCKET_IDS],
    len: u8,
    /// Whether an id has found it full, and gone on to the next.
    has_overflowed: bool,
}

impl Bucket {
    const NEW: Self =
        Self { ids: [0; BUCKET_IDS], slots: [EMPTY; BUCKET_IDS], len: 0, has_overflowed: false };

    /// [`EMPTY`] if it isn't here.
    #[inline(always)]
    fn slot(&self, id: u64) -> u32 {
        // Backwards, since the unused places come last and their id may be anyone's.
        let or_earlier =
            |slot, at: usize| select_unpredictable(self.ids[at] == id, self.slots[at], slot);
        (0..BUCKET_IDS).rfold(EMPTY, or_earlier)
    }

    fn entries(&self) -> impl Iterator<Item = (u64, u32)> + use<> {
        self.ids.into_iter().zip(self.slots).take(self.len.into())
    }
}

/// Gives each new id the next slot.
#[derive(Debug)]
pub(crate) struct Index {
    /// At most four fifths full.
    buckets: Vec<Bucket>,
    len: usize,
    /// Of `buckets`, once there is one.
    first_size: usize,
}

impl Index {
    /// Partitions fill at the same rate. With different `phase`s they grow at different times, so
    /// that no one push pays for all, and their memory doesn't jump together.
    pub(crate) fn new(phase: usize) -> Self {
        Self { buckets: Vec::new(), len: 0, first_size: 16 + phase % 8 }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Every id with its slot, in no order.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (u64, u32)> {
        self.buckets.iter().flat_map(Bucket::entries)
    }

    /// A copy of what a search needs, which a loop can keep in registers.
    #[inline(always)]
    pub(crate) fn finder(&self) -> Finder<'_> {
        Finder(&self.buckets)
    }

    #[inline]
    pub(crate) fn find(&self, id: u64) -> Option<u32> {
        self.finder().find_from(self.finder().address(mix(id)), id)
    }

    /// Adds an `id` that isn't there, and returns its slot.
    pub(crate) fn insert(&mut self, id: u64) -> u32 {
        assert!(self.len < EMPTY as usize, "a partition holds fewer than 2^32 rows");
        if self.len >= (BUCKET_IDS - 1) * self.buckets.len() {
            // By half, not double, so that the index is never under half full.
            let larger = vec![Bucket::NEW; (self.buckets.len() * 3 / 2).max(self.first_size)];
            let old = std::mem::replace(&mut self.buckets, larger);
            old.iter().flat_map(Bucket::entries).for_each(|(id, slot)| self.put(id, slot));
        }
        let slot = self.len as u32;
        self.put(id, slot);
        self.len += 1;
        slot
    }

    fn put(&mut self, id: u64, slot: u32) {
        let mut place = self.finder().home(mix(id));
        while usize::from(self.buckets[place].len) == BUCKET_IDS {
            self.buckets[place].has_overflowed = true;
            place = self.finder().after(place);
        }
        let bucket = &mut self.buckets[place];
        let at = usize::from(bucket.len);
        (bucket.ids[at], bucket.slots[at]) = (id, slot);
        bucket.len += 1;
    }
}

/// Searches an [`Index`]. A `hash` is `mix(id)`, which the caller needs for the partition too.
#[derive(Clone, Copy)]
pub(crate) struct Finder<'a>(&'a [Bucket]);

impl Finder<'_> {
    /// Of the line that a search begins with.
    #[inline(always)]
    pub(crate) fn address(self, hash: u64) -> usize {
        self.0.as_ptr().wrapping_add(self.home(hash)).addr()
    }

    /// Searches from the [`Self::address`] of `id`.
    #[inline(always)]
    pub(crate) fn find_from(self, address: usize, id: u64) -> Option<u32> {
        let mut place = (address - self.0.as_ptr().addr()) / size_of::<Bucket>();
        loop {
            let bucket = self.0.get(place)?;
            let slot = bucket.slot(id);
            // One comparison, since either of its halves alone is hard to predict.
            if u64::from(slot) + u64::from(bucket.has_overflowed) <= u64::from(EMPTY) {
                return (slot != EMPTY).then_some(slot);
            }
            place = self.after(place);
        }
    }

    #[inline(always)]
    fn home(self, hash: u64) -> usize {
        ((u128::from(hash) * self.0.len() as u128) >> 64) as usize
    }

    #[inline(always)]
    fn after(self, place: usize) -> usize {
        if place + 1 == self.0.len() { 0 } else { place + 1 }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use gradhive_core::random::{Purpose, Rng};

    use super::*;

    #[test]
    fn it_agrees_with_a_hash_map_even_on_ids_that_crowd_its_last_bucket() {
        for seed in 0..40 {
            let mut rng = Rng::new(seed, Purpose::Row, &[]);
            let (mut index, mut expected) = (Index::new(seed as usize), HashMap::new());
            let is_wanted = |&id: &u64| seed % 2 == 0 || mix(id) >> 58 == 63;
            // 0 is also what an empty place holds.
            let ids = Vec::from_iter((0..).filter(is_wanted).take(700).chain([0, u64::MAX]));
            for _ in 0..2000 {
                let id = ids[rng.below(ids.len())];
                assert_eq!(index.find(id), expected.get(&id).copied(), "seed {seed}");
                let next = expected.len() as u32;
                if *expected.entry(id).or_insert(next) == next {
                    assert_eq!(index.insert(id), next);
                }
            }
            assert_eq!(index.iter().count(), index.len());
            assert_eq!(HashMap::from_iter(index.iter()), expected);
        }
    }
}
