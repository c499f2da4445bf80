//! One server's rows of an embedding table.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use gradhive_core::random::{Purpose, Rng};
use gradhive_core::{Initializer, Optimizer};
use gradhive_model::Table;
use gradhive_model::internal::{Namespace, PARTITIONS, partition_of};
use hashbrown::HashTable;
use parking_lot::RwLock;

use crate::Rule;
use crate::index::hash;
use crate::slab::Slab;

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
/// Ids may come in any order, but are fastest grouped by partition: a group is found and
/// prefetched before any of it is touched, so that its cache misses overlap.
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
    /// Rows copied for a checkpoint that is being written.
    kept_rows: AtomicUsize,
}

impl TableShard {
    /// An empty table. `table` comes from a spec that passed its check.
    pub fn new(table: &Table, seed: u64) -> Self {
        let optimizer = table.optimizer.clone().expect("a checked table has an optimizer");
        let cell = table.width * (1 + optimizer.state_slots());
        let partition = |_| RwLock::new(Slab::new(cell + USAGE_VALUES));
        Self {
            width: table.width,
            cell,
            optimizer,
            initializer: table.initializer,
            seed,
            salt: Namespace::new(&table.name).0,
            partitions: (0..PARTITIONS).map(partition).collect(),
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

    /// Appends the rows of `ids` to `out`. Stores nothing.
    pub fn read(&self, ids: &[u64], missing: Missing, out: &mut Vec<f32>) {
        let mut slots = Vec::new();
        for (partition, group) in self.by_partition(ids) {
            let slab = self.partitions[partition].read();
            slab.resolve(group, self.width, &mut slots);
            for (&id, slot) in group.iter().zip(&slots) {
                if let Some(slot) = *slot {
                    out.extend_from_slice(&slab.row(slot)[..self.width]);
                    continue;
                }
                let start = out.len();
                out.resize(start + self.width, 0.0);
                if missing == Missing::Initial {
                    self.initialize(id, &mut out[start..]);
                }
            }
        }
    }

    /// Applies `gradients`, one row for each of `ids`, as part of `step`.
    ///
    /// Rows that aren't named keep their state. Adam's bias correction goes by the step.
    pub fn apply(&self, ids: &[u64], gradients: &[f32], rate_factor: f64, step: u64) {
        let rule = Rule::new(&self.optimizer, rate_factor, step + 1);
        self.change(ids, gradients, self.width, |row, gradient| {
            let (cell, usage) = row.split_at_mut(self.cell);
            rule.apply(cell, gradient);
            usage[0] = f32::from_bits(usage[0].to_bits().saturating_add(1));
            usage[1] = f32::from_bits(step as u32);
        });
    }

    /// Applies the weighted sum of `parts`, added in order. Each has its ids in partition order.
    pub fn apply_sum(&self, parts: &[RowContribution], rate_factor: f64, step: u64) {
        if let [RowContribution { ids, gradients, weight: 1.0 }] = parts {
            return self.apply(ids, gradients, rate_factor, step);
        }
        let mut parts = parts.to_vec();
        let (mut seen, mut ids, mut sums) = (HashTable::<u32>::new(), Vec::new(), Vec::new());
        let next_partition = |part: &RowContribution| part.ids.first().map(|&id| partition_of(id));
        while let Some(partition) = parts.iter().filter_map(next_partition).min() {
            for part in &mut parts {
                while next_partition(part) == Some(partition) {
                    let id = part.ids[0];
                    let is_it = |&row: &u32| ids[row as usize] == id;
                    let entry = seen.entry(hash(id), is_it, |&row| hash(ids[row as usize]));
                    let row = *entry.or_insert(ids.len() as u32).get() as usize;
                    if row == ids.len() {
                        ids.push(id);
                        sums.resize(ids.len() * self.width, 0.0);
                    }
                    let (gradient, rest) = part.gradients.split_at(self.width);
                    for (sum, value) in sums[row * self.width..].iter_mut().zip(gradient) {
                        *sum += part.weight * value;
                    }
                    (part.ids, part.gradients) = (&part.ids[1..], rest);
                }
            }
            self.apply(&ids, &sums, rate_factor, step);
            seen.clear();
            ids.clear();
            sums.clear();
        }
    }

    /// Sets the weights of `ids`.
    pub fn write(&self, ids: &[u64], rows: &[f32]) {
        self.change(ids, rows, self.width, |row, weights| {
            row[..self.width].copy_from_slice(weights)
        });
    }

    /// Takes whole `rows` of `stride` values from a checkpoint, with or without their optimizer state.
    pub fn restore(&self, ids: &[u64], rows: &[f32], stride: usize, with_state: bool) {
        let taken = if with_state { self.cell } else { self.width };
        self.change(ids, rows, stride, |row, saved| {
            row[..taken].copy_from_slice(&saved[..taken]);
            row[self.cell..].copy_from_slice(&saved[stride - USAGE_VALUES..]);
        });
    }

    /// Lets each partition be read later as it is now, while updates go on.
    pub fn freeze(&self) {
        self.partitions.iter().for_each(|slab| slab.write().freeze());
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
        let usage = &slab.row(slab.index().find(id)?)[self.cell..];
        Some((usage[0].to_bits(), usage[1].to_bits()))
    }

    /// Calls `edit` on each id's row, created if need be, with its `each` of `values`.
    fn change(&self, ids: &[u64], values: &[f32], each: usize, edit: impl Fn(&mut [f32], &[f32])) {
        assert_eq!(values.len(), ids.len() * each);
        let mut values = values.chunks_exact(each);
        let mut slots = Vec::new();
        for (partition, group) in self.by_partition(ids) {
            let mut slab = self.partitions[partition].write();
            slab.resolve(group, self.stride(), &mut slots);
            let mut kept = 0;
            for ((&id, slot), values) in group.iter().zip(&slots).zip(&mut values) {
                // Looked for again, in case the id came earlier in this group.
                let slot = slot.or_else(|| slab.index().find(id)).unwrap_or_else(|| {
                    let slot = slab.insert(id);
                    self.initialize(id, &mut slab.row_mut(slot)[..self.width]);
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

    /// Runs of ids in one partition. Each run's index entries are prefetched a turn early.
    fn by_partition<'a>(&self, mut ids: &'a [u64]) -> impl Iterator<Item = (usize, &'a [u64])> {
        let mut advance = move || {
            let partition = partition_of(*ids.first()?);
            let len = ids.iter().take_while(|&&id| partition_of(id) == partition).count();
            let run = ids.split_off(..len)?;
            if let Some(slab) = self.partitions[partition].try_read() {
                run.iter().for_each(|&id| slab.index().prefetch(id));
            }
            Some((partition, run))
        };
        let mut next = advance();
        std::iter::from_fn(move || std::mem::replace(&mut next, advance()))
    }

    fn initialize(&self, id: u64, weights: &mut [f32]) {
        self.initializer.fill(&mut Rng::new(self.seed, Purpose::Row, &[self.salt, id]), weights);
    }
}
