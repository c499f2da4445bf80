//! One server's rows of an embedding table.

mod changes;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub use changes::Scope;
use gradhive_core::random::{Purpose, Rng};
use gradhive_core::{Initializer, Optimizer};
use gradhive_model::Table;
use gradhive_model::floats::{Unaligned, unaligned};
use gradhive_model::partition::{PARTITIONS, partition_of};
use gradhive_model::spec::Bounds;
use gradhive_model::values::Namespace;
use parking_lot::{Mutex, RwLock};

use crate::bounds::{Cull, usage};
use crate::candidates::Candidates;
use crate::kernel::fit_state_to_weights;
use crate::located::{AHEAD, Located, Recent};
use crate::rows::{Rows, Updated};
use crate::slab::Slab;
use crate::spread::spread;
use crate::sums::Sums;
use crate::{RowContribution, Rule, SortedRows, USAGE_VALUES};

/// About what an id takes in a partition's index.
const INDEX_BYTES: u64 = 17;

/// What a row that was never trained reads as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Missing {
    /// Its first value, for training.
    Initial,
    /// Zeros, for evaluation.
    Zeros,
}

/// Rows with their optimizer state. Each partition has its own lock.
///
/// Ids may come in any order, but are fastest grouped by partition.
#[derive(Debug)]
pub struct TableShard {
    width: usize,
    /// Values in a row's weights and optimizer state.
    cell: usize,
    optimizer: Optimizer,
    initializer: Initializer,
    seed: u64,
    salt: u64,
    partitions: Vec<RwLock<Slab>>,
    bounds: Bounds,
    /// Whether rows are ever removed, and the others moved.
    culls: bool,
    candidates: Option<Candidates>,
    recent: Mutex<Recent>,
    /// Rows copied for a checkpoint that is being written.
    kept_rows: AtomicUsize,
}

impl TableShard {
    /// An empty table. `table` comes from a spec that passed its check.
    pub fn new(table: &Table, seed: u64) -> Self {
        let optimizer = table.optimizer.clone().expect("a checked table has an optimizer");
        let cell = optimizer.row_values(table.width);
        let partition = |number| RwLock::new(Slab::new(cell + USAGE_VALUES, number));
        Self {
            width: table.width,
            cell,
            optimizer,
            initializer: table.initializer,
            seed,
            salt: Namespace::new(&table.name).0,
            partitions: (0..PARTITIONS).map(partition).collect(),
            bounds: table.bounds,
            culls: table.bounds.max_age.is_some() || table.bounds.max_rows.is_some(),
            candidates: table.bounds.min_count.filter(|&count| count > 1).map(Candidates::new),
            recent: Mutex::default(),
            kept_rows: AtomicUsize::new(0),
        }
    }

    /// Values in a row.
    pub fn width(&self) -> usize {
        self.width
    }

    /// Values in a row with its optimizer state and usage.
    pub fn stride(&self) -> usize {
        self.cell + USAGE_VALUES
    }

    /// Rows stored.
    pub fn rows(&self) -> u64 {
        self.partitions.iter().map(|slab| slab.read().index().len() as u64).sum()
    }

    /// The ids that have been seen too seldom for a row.
    pub fn waiting_ids(&self) -> u64 {
        self.candidates.as_ref().map_or(0, Candidates::count)
    }

    /// About how much memory a row takes.
    pub fn row_bytes(&self) -> u64 {
        (self.stride() * size_of::<f32>()) as u64 + INDEX_BYTES
    }

    /// About how much memory all of it takes.
    pub fn bytes(&self) -> u64 {
        let waiting = self.waiting_ids() * (size_of::<[f32; USAGE_VALUES]>() as u64 + INDEX_BYTES);
        self.rows() * self.row_bytes() + waiting + self.kept_bytes() as u64
    }

    /// Whether a step may remove rows that it doesn't push.
    pub fn removes_rows(&self) -> bool {
        self.culls
    }

    /// Appends the rows of `ids` to `out`. Stores no row.
    pub fn read(&self, ids: &[u64], missing: Missing, out: &mut Vec<f32>) {
        let located = self.copy_rows(ids, missing, out);
        if missing == Missing::Initial && !ids.is_empty() {
            let ids = ids.to_vec();
            self.recent.lock().add(ids, located);
        }
    }

    /// The same for training, but only the rows at the ascending `places` in `ids` are kept.
    pub fn read_some(&self, ids: &[u64], places: &[usize], out: &mut Vec<f32>) {
        let (start, width) = (out.len(), self.width);
        self.read(ids, Missing::Initial, out);
        let rows = &mut out[start..];
        for (to, from) in places.iter().enumerate() {
            rows.copy_within(from * width..(from + 1) * width, to * width);
        }
        out.truncate(start + places.len() * width);
    }

    /// Appends the rows of a part of an earlier read's ids. No push will have just these.
    pub fn read_again(&self, ids: &[u64], out: &mut Vec<f32>) {
        self.copy_rows(ids, Missing::Initial, out);
    }

    fn copy_rows(&self, ids: &[u64], missing: Missing, out: &mut Vec<f32>) -> Located {
        // With the commonest widths as constants, a row is copied without a call.
        match self.width {
            16 => self.copy_out(16, ids, missing, out),
            17 => self.copy_out(17, ids, missing, out),
            width => self.copy_out(width, ids, missing, out),
        }
    }

    #[inline(always)]
    fn copy_out(&self, width: usize, ids: &[u64], missing: Missing, out: &mut Vec<f32>) -> Located {
        let (count, mut unstored) = (ids.len() * width, vec![0.0; width]);
        out.reserve(count);
        let mut spare = out.spare_capacity_mut()[..count].chunks_exact_mut(width);
        // An id may never be admitted, so the model must learn what evaluation will show it.
        let initializes = missing == Missing::Initial && self.candidates.is_none();
        let located = Located::new(
            ids,
            &self.partitions,
            width,
            #[inline(always)]
            |at, row| {
                if row.is_none() && initializes {
                    self.initialize(ids[at], &mut unstored);
                }
                let target = spare.next().expect("there is room for each id's row");
                let row = row.unwrap_or_else(|| &unstored[..width]);
                // SAFETY: both have `width` values, and nothing else refers to `target`.
                unsafe { row.as_ptr().copy_to_nonoverlapping(target.as_mut_ptr().cast(), width) };
            },
        );
        assert!(spare.next().is_none());
        // SAFETY: all of those values have been written.
        unsafe { out.set_len(out.len() + count) };
        located
    }

    /// Whether each of `ids` has a row.
    pub fn stored(&self, ids: &[u64]) -> impl Iterator<Item = bool> + use<> {
        self.locate(ids).places.into_iter().map(|place| place.slot.is_some())
    }

    /// Applies `gradients`, one row for each of `ids`, as part of `step`.
    ///
    /// Rows that aren't named keep their state. Adam's bias correction goes by the step.
    pub fn apply(&self, ids: &[u64], gradients: &[f32], rate_factor: f64, step: u64) {
        self.update(ids, &mut self.recall(ids), unaligned(gradients), rate_factor, step);
    }

    /// Applies the weighted sum of `parts`, added in order. Each has its ids in partition order.
    pub fn apply_sum(&self, parts: &[RowContribution], rate_factor: f64, step: u64) {
        /// Few enough for their sums to stay in the cache.
        const TOGETHER: usize = 16;
        if let [RowContribution { ids, gradients, weight: 1.0 }] = parts {
            return self.update(ids, &mut self.recall(ids), gradients, rate_factor, step);
        }
        let parts: Vec<_> = parts.iter().map(|part| (part, self.recall(part.ids))).collect();
        let values = parts.iter().map(|(part, _)| part.gradients.len()).sum();
        spread(PARTITIONS, values, |share| {
            let mut sums = Sums::default();
            for start in share.clone().step_by(TOGETHER) {
                sums.add_up(&parts, start..share.end.min(start + TOGETHER), self.width);
                let gradients = unaligned(&sums.values);
                self.update(&sums.ids, &mut sums.located, gradients, rate_factor, step);
            }
        });
    }

    fn update(
        &self,
        ids: &[u64],
        located: &mut Located,
        gradients: &[Unaligned],
        rate_factor: f64,
        step: u64,
    ) {
        let rule = Rule::new(&self.optimizer, rate_factor, step + 1);
        let admits = |id| self.candidates.as_ref().is_none_or(|waiting| waiting.admit(id, step));
        self.change((ids, located), (gradients, self.width), admits, |rows| {
            rule.apply_to(Updated { rows, width: self.width, step });
        });
    }

    /// Removes what has expired or is over the limit, once `step` has been applied.
    pub fn evict(&self, step: u64) {
        if !self.culls && self.candidates.is_none() {
            return;
        }
        for (number, slab) in self.partitions.iter().enumerate() {
            let cull = Cull::of_rows(self.bounds, number, step);
            if self.culls && cull.has_work(&slab.read()) {
                // Counted under the lock, so before `read_snapshot` can take it off.
                let mut slab = slab.write();
                self.kept_rows.fetch_add(cull.apply(&mut slab), Relaxed);
            }
            if let Some(waiting) = &self.candidates {
                let rows = slab.read().index().len() as u64;
                waiting.evict(number, cull.of_candidates(rows));
            }
        }
    }

    /// Sets the weights of `ids`.
    pub fn write(&self, ids: &[u64], rows: &[f32]) {
        self.change(
            (ids, &mut self.locate(ids)),
            (rows, self.width),
            |_| true,
            |rows| {
                rows.each((self.stride(), self.width), |row, weights| {
                    row[..self.width].copy_from_slice(weights);
                    fit_state_to_weights(&self.optimizer, &mut row[..self.cell]);
                })
            },
        );
    }

    /// Takes whole `rows` of `stride` values from a checkpoint, with or without their optimizer state.
    pub fn restore(&self, ids: &[u64], rows: &[f32], stride: usize, with_state: bool) {
        let taken = if with_state { self.cell } else { self.width };
        self.change(
            (ids, &mut self.locate(ids)),
            (rows, stride),
            |_| true,
            |rows| {
                rows.each((self.stride(), stride), |row, saved| {
                    row[..taken].copy_from_slice(&saved[..taken]);
                    row[self.cell..].copy_from_slice(&saved[stride - USAGE_VALUES..]);
                })
            },
        );
    }

    /// Takes the counts of ids that wait for a row, unless the table has no `min_count`.
    pub fn restore_candidates(&self, ids: &[u64], counts: &[f32]) {
        self.candidates.iter().for_each(|waiting| waiting.restore(ids, counts));
    }

    /// Makes the optimizer state of restored rows agree with their weights.
    pub fn fit_state(&self, ids: &[u64]) {
        self.change(
            (ids, &mut self.locate(ids)),
            (ids, 1),
            |_| false,
            |rows| {
                rows.each((self.stride(), 1), |row, _| {
                    fit_state_to_weights(&self.optimizer, &mut row[..self.cell]);
                })
            },
        );
    }

    /// The ids and weights of one partition, in no order.
    pub fn dump(&self, partition: usize) -> (Vec<u64>, Vec<f32>) {
        let slab = self.partitions[partition].read();
        let mut ids = Vec::with_capacity(slab.index().len());
        let mut rows = Vec::with_capacity(slab.index().len() * self.width);
        for (id, slot) in slab.index().iter() {
            ids.push(id);
            rows.extend_from_slice(&slab.row(slot)[..self.width]);
        }
        (ids, rows)
    }

    /// The rows of `partitions`, by id.
    pub fn sorted(&self, partitions: std::ops::Range<usize>) -> SortedRows<'_> {
        SortedRows::new(&self.partitions, partitions, self.width)
    }

    /// How many updates a row has had, and the step of the last.
    pub fn usage(&self, id: u64) -> Option<(u32, u32)> {
        let slab = self.partitions[partition_of(id)].read();
        Some(usage(slab.row(slab.index().find(id)?)))
    }

    /// Calls `edit` on the rows of each run of ids, with their `each` of `values`. A missing row is
    /// created if `admits` allows.
    fn change<V>(
        &self,
        (ids, located): (&[u64], &mut Located),
        (values, each): (&[V], usize),
        admits: impl Fn(u64) -> bool,
        edit: impl Fn(Rows<V>),
    ) {
        assert_eq!(values.len(), ids.len() * each);
        located.places.iter().take(AHEAD).for_each(|place| place.prefetch(self.stride()));
        for (number, (partition, run)) in located.runs.iter().enumerate() {
            located.prefetch_run(number + 1, &self.partitions);
            let mut slab = self.partitions[*partition].write();
            let own = &mut located.places[run.clone()];
            for (place, &id) in own.iter_mut().zip(&ids[run.clone()]) {
                if place.slot.is_none() || self.culls {
                    place.slot = self.find_or_create(&mut slab, id, &admits);
                }
            }
            let rows = own.iter().zip(&ids[run.clone()]);
            let kept = slab.prepare_change(rows.filter_map(|(place, &id)| Some((place.slot?, id))));
            if kept > 0 {
                self.kept_rows.fetch_add(kept, Relaxed);
            }
            let values = &values[run.start * each..run.end * each];
            edit(Rows { slab: &mut slab, places: &located.places[run.start..], values });
        }
    }

    /// It may have been created since it was last looked for.
    #[inline(never)]
    fn find_or_create(
        &self,
        slab: &mut Slab,
        id: u64,
        admits: impl Fn(u64) -> bool,
    ) -> Option<u32> {
        let found = slab.index().find(id);
        if found.is_some() || !admits(id) {
            return found;
        }
        let slot = slab.insert(id);
        self.initialize(id, &mut slab.row_mut(slot)[..self.width]);
        Some(slot)
    }

    fn locate(&self, ids: &[u64]) -> Located {
        Located::new(ids, &self.partitions, 0, |_, _| {})
    }

    fn recall(&self, ids: &[u64]) -> Located {
        let pulled = self.recent.lock().take(ids);
        pulled.unwrap_or_else(|| self.locate(ids))
    }

    #[inline(never)]
    fn initialize(&self, id: u64, weights: &mut [f32]) {
        self.initializer.fill(&mut Rng::new(self.seed, Purpose::Row, &[self.salt, id]), weights);
    }
}
