//! One partition of a table: a hash index over rows stored end to end.

use gradhive_core::random::mix;
use hashbrown::HashTable;

/// Rows are allocated this many at a time and never move, so growth copies only the index.
const CHUNK_ROWS: usize = 64;

/// Twelve bytes: padding would add four to every row.
#[derive(Clone, Copy, Debug)]
#[repr(C, packed(4))]
struct Entry {
    id: u64,
    slot: u32,
}

/// Rows of `stride` values each.
#[derive(Debug)]
pub(crate) struct Slab {
    stride: usize,
    index: HashTable<Entry>,
    chunks: Vec<Box<[f32]>>,
}

/// The low bits of `mix(id)` chose the partition, so they are the same for all of its rows.
#[inline]
pub(crate) fn hash(id: u64) -> u64 {
    mix(id).rotate_right(24)
}

impl Slab {
    pub(crate) fn new(stride: usize) -> Self {
        Self { stride, index: HashTable::new(), chunks: Vec::new() }
    }

    pub(crate) fn rows(&self) -> usize {
        self.index.len()
    }

    /// Every row's id and slot, in no order.
    pub(crate) fn entries(&self) -> impl Iterator<Item = (u64, u32)> {
        self.index.iter().map(|entry| (entry.id, entry.slot))
    }

    #[inline]
    pub(crate) fn find(&self, id: u64) -> Option<u32> {
        self.index.find(hash(id), |entry| { entry.id } == id).map(|entry| entry.slot)
    }

    /// Adds a row of zeros for an `id` that has none.
    pub(crate) fn insert(&mut self, id: u64) -> u32 {
        let slot = u32::try_from(self.rows()).expect("a partition holds fewer than 2^32 rows");
        if self.rows() == self.chunks.len() * CHUNK_ROWS {
            self.chunks.push(vec![0.0; CHUNK_ROWS * self.stride].into());
        }
        self.index.insert_unique(hash(id), Entry { id, slot }, |entry| hash(entry.id));
        slot
    }

    #[inline]
    pub(crate) fn row(&self, slot: u32) -> &[f32] {
        let slot = slot as usize;
        &self.chunks[slot / CHUNK_ROWS][slot % CHUNK_ROWS * self.stride..][..self.stride]
    }

    #[inline]
    pub(crate) fn row_mut(&mut self, slot: u32) -> &mut [f32] {
        let slot = slot as usize;
        &mut self.chunks[slot / CHUNK_ROWS][slot % CHUNK_ROWS * self.stride..][..self.stride]
    }

    /// Starts loading a row's first `values` into the cache.
    #[inline]
    pub(crate) fn prefetch(&self, slot: u32, values: usize) {
        const LINE_VALUES: usize = 16;
        const MOST_VALUES: usize = 8 * LINE_VALUES;
        let row = &self.row(slot)[..values.min(MOST_VALUES)];
        for _value in row.iter().step_by(LINE_VALUES).chain(row.last()) {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: SSE is part of x86-64, and a prefetch has no effect that a program can see.
            unsafe {
                use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
                _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(_value).cast());
            }
        }
    }
}
