//! One server's rows of an embedding table.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use gradhive_core::random::{Purpose, Rng};
use gradhive_core::{Initializer, Optimizer};
use gradhive_model::Table;
use gradhive_model::internal::{Bounds, Namespace, PARTITIONS, partition_of};
use parking_lot::{Mutex, RwLock};

use crate::bounds::{Cull, touch, usage};
use crate::located::{Located, Recent};
use crate::slab::Slab;
use crate::spread::spread;
use crate::sums::Sums;
use crate::{Candidates, Rule};

/// After a row's weights and optimizer state: its count of updates and the low 32 bits of its
/// last step, each stored as the bits of a float.
pub const USAGE_VALUES: usize = 2;

/// What a row that was never trained reads as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Missing {
    /// Its first value, for training.
    Initial,
    /// Zeros, for evaluation.
    Zeros,
}

/// One minibatch's part in an update of a table.
#[derive(Clone, Copy, Debug)]
pub struct RowContribution<'a> {
    /// The rows.
    pub ids: &'a [u64],
    /// One for each id.
    pub gradients: &'a [f32],
    /// The gradients' weight in the update.
    pub weight: f32,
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
        let cell = table.width * (1 + optimizer.state_slots());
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

    /// Appends the rows of `ids` to `out`. Stores no row.
    pub fn read(&self, ids: &[u64], missing: Missing, out: &mut Vec<f32>) {
        let located = self.locate(ids);
        out.reserve(ids.len() * self.width);
        for (partition, run) in &located.runs {
            let slab = self.partitions[*partition].read();
            for at in run.clone() {
                let slot = located.slot(at, self.width);
                if let Some(slot) = if self.culls { slab.index().find(ids[at]) } else { slot } {
                    out.extend_from_slice(&slab.row(slot)[..self.width]);
                    continue;
                }
                let start = out.len();
                out.resize(start + self.width, 0.0);
                // An id may never be admitted, so the model must learn what evaluation will show it.
                if missing == Missing::Initial && self.candidates.is_none() {
                    self.initialize(ids[at], &mut out[start..]);
                }
            }
        }
        if missing == Missing::Initial && !ids.is_empty() {
            let ids = ids.to_vec();
            self.recent.lock().add(ids, located);
        }
    }

    /// Applies `gradients`, one row for each of `ids`, as part of `step`.
    ///
    /// Rows that aren't named keep their state. Adam's bias correction goes by the step.
    pub fn apply(&self, ids: &[u64], gradients: &[f32], rate_factor: f64, step: u64) {
        self.update(ids, &self.recall(ids), gradients, rate_factor, step);
    }

    /// Applies the weighted sum of `parts`, added in order. Each has its ids in partition order.
    pub fn apply_sum(&self, parts: &[RowContribution], rate_factor: f64, step: u64) {
        /// Few enough for their sums to stay in the cache.
        const TOGETHER: usize = 16;
        if let [RowContribution { ids, gradients, weight: 1.0 }] = parts {
            return self.apply(ids, gradients, rate_factor, step);
        }
        let parts: Vec<_> = parts.iter().map(|part| (part, self.recall(part.ids))).collect();
        let values = parts.iter().map(|(part, _)| part.gradients.len()).sum();
        spread(PARTITIONS, values, |share| {
            let mut sums = Sums::default();
            for start in share.clone().step_by(TOGETHER) {
                sums.add_up(&parts, start..share.end.min(start + TOGETHER), self.width);
                self.update(&sums.ids, &sums.located, &sums.values, rate_factor, step);
            }
        });
    }

    fn update(
        &self,
        ids: &[u64],
        located: &Located,
        gradients: &[f32],
        rate_factor: f64,
        step: u64,
    ) {
        let rule = Rule::new(&self.optimizer, rate_factor, step + 1);
        let admits = |id| self.candidates.as_ref().is_none_or(|waiting| waiting.admit(id, step));
        self.change((ids, located), (gradients, self.width), admits, |row, gradient| {
            let (cell, usage) = row.split_at_mut(self.cell);
            rule.apply(cell, gradient);
            touch(usage, step);
        });
    }

    /// Removes what has expired or is over the limit, once `step` has been applied.
    pub fn tidy(&self, step: u64) {
        if !self.culls {
            return;
        }
        for (number, slab) in self.partitions.iter().enumerate() {
            let cull = Cull::new(self.bounds, 1, number, step);
            if cull.has_work(&slab.read()) {
                // Counted under the lock, so before any thaw takes it off.
                let mut slab = slab.write();
                self.kept_rows.fetch_add(cull.apply(&mut slab), Relaxed);
            }
        }
        self.candidates.iter().for_each(|waiting| waiting.tidy(self.bounds, step));
    }

    /// The ids that wait for a row, if the table has a `min_count`.
    pub fn candidates(&self) -> Option<&Candidates> {
        self.candidates.as_ref()
    }

    /// Sets the weights of `ids`.
    pub fn write(&self, ids: &[u64], rows: &[f32]) {
        self.change(
            (ids, &self.locate(ids)),
            (rows, self.width),
            |_| true,
            |row, weights| row[..self.width].copy_from_slice(weights),
        );
    }

    /// Takes whole `rows` of `stride` values from a checkpoint, with or without their optimizer state.
    pub fn restore(&self, ids: &[u64], rows: &[f32], stride: usize, with_state: bool) {
        let taken = if with_state { self.cell } else { self.width };
        self.change(
            (ids, &self.locate(ids)),
            (rows, stride),
            |_| true,
            |row, saved| {
                row[..taken].copy_from_slice(&saved[..taken]);
                row[self.cell..].copy_from_slice(&saved[stride - USAGE_VALUES..]);
            },
        );
    }

    /// Lets each partition be read later as it is now, while updates go on.
    pub fn freeze(&self) {
        self.partitions.iter().for_each(|slab| slab.write().freeze());
        self.candidates.iter().for_each(|waiting| waiting.each(Slab::freeze));
    }

    /// Replaces `ids` and `rows` with a partition as it was frozen, in whole rows. It works once.
    pub fn thaw(&self, partition: usize, ids: &mut Vec<u64>, rows: &mut Vec<f32>) {
        self.kept_rows.fetch_sub(self.partitions[partition].write().thaw(ids, rows), Relaxed);
    }

    /// Undoes [`Self::freeze`] for the partitions that weren't read.
    pub fn forget(&self) {
        for slab in &self.partitions {
            self.kept_rows.fetch_sub(slab.write().forget(), Relaxed);
        }
        self.candidates.iter().for_each(|waiting| waiting.each(|slab| _ = slab.forget()));
    }

    /// Memory that holds the earlier contents of frozen rows.
    pub fn kept_bytes(&self) -> usize {
        self.kept_rows.load(Relaxed) * self.stride() * size_of::<f32>()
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

    /// How many updates a row has had, and the step of the last.
    pub fn usage(&self, id: u64) -> Option<(u32, u32)> {
        let slab = self.partitions[partition_of(id)].read();
        Some(usage(slab.row(slab.index().find(id)?)))
    }

    /// Calls `edit` on each id's row, with its `each` of `values`. A missing row is created if `admits` allows.
    fn change(
        &self,
        (ids, located): (&[u64], &Located),
        (values, each): (&[f32], usize),
        admits: impl Fn(u64) -> bool,
        edit: impl Fn(&mut [f32], &[f32]),
    ) {
        assert_eq!(values.len(), ids.len() * each);
        let mut values = values.chunks_exact(each);
        for (number, (partition, run)) in located.runs.iter().enumerate() {
            located.prefetch_missing(number + 1, ids, &self.partitions);
            let (mut slab, mut kept) = (self.partitions[*partition].write(), 0);
            for (at, values) in run.clone().zip(&mut values) {
                // Looked for again, since it may have been created meanwhile.
                let found = located
                    .slot(at, self.stride())
                    .filter(|_| !self.culls)
                    .or_else(|| slab.index().find(ids[at]));
                if found.is_none() && !admits(ids[at]) {
                    continue;
                }
                let slot = found.unwrap_or_else(|| {
                    let slot = slab.insert(ids[at]);
                    self.initialize(ids[at], &mut slab.row_mut(slot)[..self.width]);
                    slot
                });
                kept += usize::from(slab.keep(slot));
                edit(slab.row_mut(slot), values);
            }
            if kept > 0 {
                self.kept_rows.fetch_add(kept, Relaxed);
            }
        }
    }

    fn locate(&self, ids: &[u64]) -> Located {
        Located::new(ids, &self.partitions)
    }

    fn recall(&self, ids: &[u64]) -> Located {
        let pulled = self.recent.lock().take(ids);
        pulled.unwrap_or_else(|| self.locate(ids))
    }

    fn initialize(&self, id: u64, weights: &mut [f32]) {
        self.initializer.fill(&mut Rng::new(self.seed, Purpose::Row, &[self.salt, id]), weights);
    }
}
