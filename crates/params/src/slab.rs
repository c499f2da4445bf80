//! One partition of a table: an index over rows stored end to end.

use gradhive_model::prefetch::prefetch;

use crate::frozen::Frozen;
use crate::index::Index;
use crate::tracking::{ChangeSet, Delta, Tracker};

/// Rows are allocated up to this many values at a time, so growth copies little but the index.
const CHUNK_VALUES: usize = 1 << 14;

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
    /// What was frozen, once rows have moved.
    set_aside: Option<Box<ChangeSet>>,
    deltas: Vec<(Tracker, Delta)>,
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
            deltas: Vec::new(),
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
            let (snapshot, earlier) = self.read_snapshot();
            copied = snapshot.ids.len() - earlier;
            self.set_aside = Some(snapshot.into());
        }
        let (ids, stride) = (self.ids_by_slot(self.index.len()), self.shape.stride);
        let old = std::mem::replace(self, Self::new(stride, self.partition));
        let mut stayed = Vec::with_capacity(ids.len());
        // A chunk at a time, so that each is freed for the next.
        for chunk in old.chunks {
            for row in chunk.chunks_exact(stride) {
                let id = ids[stayed.len()];
                stayed.push(stays(id, row));
                if stayed.last() == Some(&true) {
                    let slot = self.insert(id);
                    self.row_mut(slot).copy_from_slice(row);
                }
            }
        }
        (self.set_aside, self.deltas) = (old.set_aside, old.deltas);
        self.deltas.iter_mut().for_each(|(_, delta)| delta.retain(&ids, &stayed));
        copied
    }

    /// Call before changing `rows`, each of which is a slot and its id. It notes them for each tracker,
    /// copies those that a snapshot still needs, and returns how many those are.
    #[inline]
    pub(crate) fn prepare_change(
        &mut self,
        rows: impl Iterator<Item = (u32, u64)> + Clone,
    ) -> usize {
        for (_, delta) in &mut self.deltas {
            delta.mark_all(rows.clone());
        }
        let Some(frozen) = &mut self.frozen else { return 0 };
        let stored = View(&self.chunks[..], self.shape);
        rows.filter(|&(slot, _)| frozen.keep(slot, stored.row(slot))).count()
    }

    /// Counts the changes for `tracker` from now on, and gives those that it had. To a new tracker,
    /// every row has changed.
    pub(crate) fn restart(&mut self, tracker: Tracker) -> Delta {
        let fresh = Delta::none_for(tracker, self.index.len());
        match self.deltas.iter_mut().find(|(own, _)| *own == tracker) {
            Some((_, delta)) => std::mem::replace(delta, fresh),
            None => {
                self.deltas.push((tracker, fresh));
                Delta::default()
            }
        }
    }

    pub(crate) fn untrack(&mut self, is_done: impl Fn(Tracker) -> bool) {
        self.deltas.retain(|&(tracker, _)| !is_done(tracker));
    }

    /// The size of all its ids and rows, and of those that have changed for `tracker`.
    pub(crate) fn bytes(&self, tracker: Tracker) -> (u64, u64) {
        let (rows, id) = (self.index.len(), size_of::<u64>());
        let delta = self.deltas.iter().find(|(own, _)| *own == tracker);
        let (changed, removed) =
            delta.map_or((rows, 0), |(_, delta)| (delta.count(rows), delta.removed.len()));
        let row = id + self.shape.stride * size_of::<f32>();
        ((rows * row) as u64, (changed * row + removed * id) as u64)
    }

    /// The changes since the last call for `tracker`.
    pub(crate) fn take_changes(&mut self, tracker: Tracker) -> ChangeSet {
        let delta = self.restart(tracker);
        self.read(&delta, self.index.len()).0
    }

    /// From now on, [`Self::prepare_change`] preserves the `wanted` rows for [`Self::read_snapshot`].
    pub(crate) fn freeze(&mut self, wanted: Delta) {
        let rows = self.index.len();
        let is_needed = wanted.count(rows) > 0 || !wanted.removed.is_empty();
        self.frozen = is_needed.then(|| Frozen::new(rows, wanted).into());
    }

    /// The rows as they were frozen, and how many of them had been copied.
    pub(crate) fn read_snapshot(&mut self) -> (ChangeSet, usize) {
        if let Some(snapshot) = self.set_aside.take() {
            let copied = snapshot.ids.len();
            return (*snapshot, copied);
        }
        let Some(frozen) = self.frozen.take() else { return Default::default() };
        let (mut snapshot, slots) = self.read(&frozen.wanted, frozen.rows);
        frozen.undo(&mut snapshot, &slots, self.shape.stride);
        (snapshot, frozen.kept_rows())
    }

    /// Stops preserving rows. Returns how many had been copied.
    pub(crate) fn forget(&mut self) -> usize {
        let moved = self.set_aside.take().map_or(0, |snapshot| snapshot.ids.len());
        moved + self.frozen.take().map_or(0, |frozen| frozen.kept_rows())
    }

    /// Those of the first `rows` that `delta` includes, and their slots, which ascend.
    fn read(&self, delta: &Delta, rows: usize) -> (ChangeSet, Vec<u32>) {
        let (slots, ids): (Vec<u32>, Vec<u64>) = match delta.count(rows) {
            0 => Default::default(),
            count if count == rows => ((0..rows as u32).collect(), self.ids_by_slot(rows)),
            _ => {
                let is_wanted =
                    |&(slot, _): &(u32, u64)| delta.includes(slot) && slot < rows as u32;
                let all = self.index.iter().map(|(id, slot)| (slot, id));
                let mut found = Vec::from_iter(all.filter(is_wanted));
                found.sort_unstable_by_key(|&(slot, _)| slot);
                found.into_iter().unzip()
            }
        };
        let mut values = Vec::with_capacity(slots.len() * self.shape.stride);
        slots.iter().for_each(|&slot| values.extend_from_slice(self.row(slot)));
        (ChangeSet { removed: delta.removed.clone(), ids, rows: values }, slots)
    }

    /// The ids of the first `rows`.
    fn ids_by_slot(&self, rows: usize) -> Vec<u64> {
        let mut ids = vec![0; rows];
        for (id, slot) in self.index.iter().filter(|&(_, slot)| (slot as usize) < rows) {
            ids[slot as usize] = id;
        }
        ids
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
