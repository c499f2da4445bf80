//! What is needed to read a slab as it was: the earlier contents of the rows that have changed since.
//!
//! Rows, not pages: updates are so scattered that nearly every page would soon be copied.

use crate::tracking::{ChangeSet, Delta};

/// Every partition has one such chunk partly filled.
const KEPT_CHUNK_VALUES: usize = 4096;

#[derive(Debug)]
pub(crate) struct Frozen {
    /// How many the slab had.
    pub rows: usize,
    /// Which of them will be read.
    pub wanted: Delta,
    /// A bit for each row.
    is_kept: Vec<u64>,
    slots: Vec<u32>,
    /// In chunks, so that growth copies nothing and wastes little.
    kept: Vec<Vec<f32>>,
}

impl Frozen {
    pub(crate) fn new(rows: usize, wanted: Delta) -> Self {
        Self { rows, wanted, is_kept: vec![0; rows.div_ceil(64)], slots: vec![], kept: vec![] }
    }

    /// Copies the `row` in `slot`, unless it isn't wanted or has been copied. Says whether it did.
    pub(crate) fn keep(&mut self, slot: u32, row: &[f32]) -> bool {
        let (at, bit) = (slot as usize, 1 << (slot % 64));
        if at >= self.rows || self.is_kept[at / 64] & bit != 0 || !self.wanted.includes(slot) {
            return false;
        }
        self.is_kept[at / 64] |= bit;
        let chunk_rows = KEPT_CHUNK_VALUES.div_ceil(row.len());
        let chunk = self.slots.len() / chunk_rows;
        if chunk == self.kept.len() {
            self.kept.push(Vec::with_capacity(chunk_rows.min(self.rows) * row.len()));
        }
        self.kept[chunk].extend_from_slice(row);
        self.slots.push(slot);
        true
    }

    pub(crate) fn kept_rows(&self) -> usize {
        self.slots.len()
    }

    /// Puts the earlier contents in `changes`, which has the wanted rows as they are now, from the
    /// ascending `slots`.
    pub(crate) fn undo(&self, changes: &mut ChangeSet, slots: &[u32], stride: usize) {
        let kept = self.kept.iter().flat_map(|chunk| chunk.chunks_exact(stride));
        for (slot, row) in self.slots.iter().zip(kept) {
            let place = match slots.len() == self.rows {
                true => *slot as usize,
                false => slots.binary_search(slot).expect("only wanted rows are kept"),
            };
            changes.rows[place * stride..][..stride].copy_from_slice(row);
        }
    }
}
