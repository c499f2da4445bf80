//! One partition of a table: an index over rows stored end to end.

use gradhive_model::prefetch::prefetch;

use crate::index::Index;

/// Rows are allocated up to this many values at a time, so growth copies little but the index.
const CHUNK_VALUES: usize = 1 << 14;

/// Every partition has one such chunk partly filled.
const KEPT_CHUNK_VALUES: usize = 4096;

/// What is needed to read a slab as it was: the earlier contents of the rows changed since.
///
/// Rows, not pages: updates are so scattered that nearly every page would soon be copied.
#[derive(Debug)]
struct Frozen {
    rows: usize,
    /// A bit for each row.
    is_kept: Vec<u64>,
    slots: Vec<u32>,
    /// In chunks, so that growth copies nothing and wastes little.
    kept: Vec<Vec<f32>>,
}

/// How rows lie in chunks.
#[derive(Clone, Copy, Debug)]
struct Shape {
    stride: usize,
    /// A chunk has two to this power of rows.
    shift: u32,
}

impl Shape {
    #[inline(always)]
    fn new(stride: usize) -> Self {
        let shift = CHUNK_VALUES.ilog2().saturating_sub(stride.next_power_of_two().ilog2());
        Self { stride, shift }
    }

    /// A row's chunk, and its start there.
    #[inline(always)]
    fn place(self, slot: u32) -> (usize, usize) {
        ((slot >> self.shift) as usize, (slot & ((1 << self.shift) - 1)) as usize * self.stride)
    }
}

/// A slab's rows for a loop, which can keep all of this in registers.
#[derive(Clone, Copy)]
pub(crate) struct View<Chunks>(Chunks, Shape);

impl<'a> View<&'a [Vec<f32>]> {
    #[inline(always)]
    pub(crate) fn row(self, slot: u32) -> &'a [f32] {
        let (chunk, start) = self.1.place(slot);
        &self.0[chunk][start..start + self.1.stride]
    }

    #[inline(always)]
    pub(crate) fn address(self, slot: u32) -> usize {
        let (chunk, start) = self.1.place(slot);
        self.0[chunk].as_ptr().wrapping_add(start).expose_provenance()
    }
}

impl View<&mut [Vec<f32>]> {
    #[inline(always)]
    pub(crate) fn row_mut(&mut self, slot: u32) -> &mut [f32] {
        let (chunk, start) = self.1.place(slot);
        &mut self.0[chunk][start..start + self.1.stride]
    }
}

/// Rows of `stride` values each.
#[derive(Debug)]
pub(crate) struct Slab {
    shape: Shape,
    index: Index,
    /// The first grows by doubling, so that a small table stays small.
    chunks: Vec<Vec<f32>>,
    frozen: Option<Box<Frozen>>,
    /// The ids and rows as they were frozen, once rows have moved.
    set_aside: Option<(Vec<u64>, Vec<f32>)>,
    partition: usize,
}

impl Slab {
    pub(crate) fn new(stride: usize, partition: usize) -> Self {
        Self {
            shape: Shape::new(stride),
            index: Index::new(partition),
            chunks: Vec::new(),
            frozen: None,
            set_aside: None,
            partition,
        }
    }

    pub(crate) fn stride(&self) -> usize {
        self.shape.stride
    }

    pub(crate) fn index(&self) -> &Index {
        &self.index
    }

    /// Adds a row of zeros for an `id` that has none.
    pub(crate) fn insert(&mut self, id: u64) -> u32 {
        let slot = self.index.insert(id);
        let (Shape { stride, shift }, (chunk, _)) = (self.shape, self.shape.place(slot));
        if chunk == self.chunks.len() {
            self.chunks.push(Vec::with_capacity(if chunk == 0 { 0 } else { stride << shift }));
        }
        self.chunks[chunk].extend(std::iter::repeat_n(0.0, stride));
        slot
    }

    #[inline(always)]
    pub(crate) fn view(&self) -> View<&[Vec<f32>]> {
        View(&self.chunks, self.shape)
    }

    /// `stride` is the slab's own. Where it is a constant, a row takes half as many instructions.
    #[inline(always)]
    pub(crate) fn view_mut(&mut self, stride: usize) -> View<&mut [Vec<f32>]> {
        assert_eq!(stride, self.stride());
        View(&mut self.chunks, Shape::new(stride))
    }

    #[inline]
    pub(crate) fn row(&self, slot: u32) -> &[f32] {
        self.view().row(slot)
    }

    #[inline]
    pub(crate) fn row_mut(&mut self, slot: u32) -> &mut [f32] {
        let (chunk, start) = self.shape.place(slot);
        &mut self.chunks[chunk][start..][..self.shape.stride]
    }

    /// Removes the rows that fail `stays`, and gives the rest new slots. Returns how many rows were
    /// copied for [`Self::read_snapshot`].
    pub(crate) fn retain(&mut self, stays: impl Fn(u64, &[f32]) -> bool) -> usize {
        let mut copied = 0;
        if self.frozen.is_some() {
            let (mut ids, mut rows) = (Vec::new(), Vec::new());
            let earlier = self.read_snapshot(&mut ids, &mut rows);
            copied = ids.len() - earlier;
            self.set_aside = Some((ids, rows));
        }
        let mut ids = vec![0; self.index.len()];
        self.index.iter().for_each(|(id, slot)| ids[slot as usize] = id);
        let old = std::mem::replace(self, Self::new(self.shape.stride, self.partition));
        self.set_aside = old.set_aside;
        // A chunk at a time, so that each is freed for the next.
        let mut ids = ids.into_iter();
        for chunk in old.chunks {
            for (row, id) in chunk
                .chunks_exact(self.shape.stride)
                .zip(&mut ids)
                .filter(|&(row, id)| stays(id, row))
            {
                let slot = self.insert(id);
                self.row_mut(slot).copy_from_slice(row);
            }
        }
        copied
    }

    /// From now on, [`Self::copy_on_write`] preserves rows for [`Self::read_snapshot`].
    pub(crate) fn freeze(&mut self) {
        let rows = self.index.len();
        let frozen =
            || Frozen { rows, is_kept: vec![0; rows.div_ceil(64)], slots: vec![], kept: vec![] };
        self.frozen = (rows > 0).then(|| Box::new(frozen()));
    }

    /// Call before changing rows: it copies those that a snapshot still needs, and returns how many.
    #[inline]
    pub(crate) fn copy_on_write(&mut self, slots: impl IntoIterator<Item = u32>) -> usize {
        if self.frozen.is_none() {
            return 0;
        }
        slots.into_iter().filter(|&slot| self.keep_frozen(slot)).count()
    }

    fn keep_frozen(&mut self, slot: u32) -> bool {
        let (source, start) = self.shape.place(slot);
        let Some(frozen) = &mut self.frozen else { return false };
        let (at, bit) = (slot as usize, 1 << (slot % 64));
        if at >= frozen.rows || frozen.is_kept[at / 64] & bit != 0 {
            return false;
        }
        frozen.is_kept[at / 64] |= bit;
        let chunk_rows = KEPT_CHUNK_VALUES.div_ceil(self.shape.stride);
        let chunk = frozen.slots.len() / chunk_rows;
        if chunk == frozen.kept.len() {
            frozen.kept.push(Vec::with_capacity(chunk_rows.min(frozen.rows) * self.shape.stride));
        }
        let row = &self.chunks[source][start..][..self.shape.stride];
        frozen.kept[chunk].extend_from_slice(row);
        frozen.slots.push(slot);
        true
    }

    /// Replaces `ids` and `rows` with the slab as it was frozen. Returns how many had been copied.
    pub(crate) fn read_snapshot(&mut self, ids: &mut Vec<u64>, rows: &mut Vec<f32>) -> usize {
        if let Some(set_aside) = self.set_aside.take() {
            (*ids, *rows) = set_aside;
            return ids.len();
        }
        ids.clear();
        rows.clear();
        let Some(frozen) = self.frozen.take() else { return 0 };
        ids.resize(frozen.rows, 0);
        for (id, slot) in self.index.iter().filter(|&(_, slot)| (slot as usize) < frozen.rows) {
            ids[slot as usize] = id;
        }
        self.chunks.iter().for_each(|chunk| rows.extend_from_slice(chunk));
        rows.truncate(frozen.rows * self.shape.stride);
        let kept = frozen.kept.iter().flat_map(|chunk| chunk.chunks_exact(self.shape.stride));
        for (&slot, row) in frozen.slots.iter().zip(kept) {
            rows[slot as usize * self.shape.stride..][..self.shape.stride].copy_from_slice(row);
        }
        frozen.slots.len()
    }

    /// Stops preserving rows. Returns how many had been copied.
    pub(crate) fn forget(&mut self) -> usize {
        let moved = self.set_aside.take().map_or(0, |(ids, _)| ids.len());
        moved + self.frozen.take().map_or(0, |frozen| frozen.slots.len())
    }

    /// Starts loading the place of the next few `rows`.
    pub(crate) fn prefetch_free(&self, rows: usize) {
        if let Some(last) = self.chunks.last() {
            prefetch(
                last.as_ptr_range().end.addr(),
                (rows * self.shape.stride * size_of::<f32>()).min(1024),
            );
        }
    }

    /// Starts loading the list of chunks, as far as that is worth it for so many `rows`.
    pub(crate) fn prefetch_chunks(&self, rows: usize) {
        prefetch(self.chunks.as_ptr().addr(), size_of_val(&self.chunks[..]).min(32 * rows));
    }
}
