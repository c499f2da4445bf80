//! One partition of a table: an index over rows stored end to end.

use crate::index::{Index, prefetch};

/// Rows are allocated this many at a time, so growth copies little but the index.
const CHUNK_ROWS: usize = 256;

/// Rows of `stride` values each.
#[derive(Debug)]
pub(crate) struct Slab {
    stride: usize,
    index: Index,
    /// The first grows by doubling, so that a small table stays small.
    chunks: Vec<Vec<f32>>,
}

impl Slab {
    pub(crate) fn new(stride: usize) -> Self {
        Self { stride, index: Index::default(), chunks: Vec::new() }
    }

    pub(crate) fn index(&self) -> &Index {
        &self.index
    }

    /// Adds a row of zeros for an `id` that has none.
    pub(crate) fn insert(&mut self, id: u64) -> u32 {
        let slot = self.index.insert(id);
        let chunk = slot as usize / CHUNK_ROWS;
        if chunk == self.chunks.len() {
            self.chunks.push(Vec::with_capacity(if chunk == 0 {
                0
            } else {
                CHUNK_ROWS * self.stride
            }));
        }
        self.chunks[chunk].extend(std::iter::repeat_n(0.0, self.stride));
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

    /// Finds the slot of each of `ids`, and starts loading the first `values` of each row.
    pub(crate) fn resolve(&self, ids: &[u64], values: usize, slots: &mut Vec<Option<u32>>) {
        const LINE_VALUES: usize = 16;
        const MOST_VALUES: usize = 8 * LINE_VALUES;
        slots.clear();
        for &id in ids {
            let slot = self.index.find(id);
            if let Some(slot) = slot {
                let row = &self.row(slot)[..values.min(MOST_VALUES)];
                row.iter().step_by(LINE_VALUES).for_each(prefetch);
                row.last().into_iter().for_each(prefetch);
            }
            slots.push(slot);
        }
    }
}
