//! Moves a shard to and from a checkpoint.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use gradhive_core::{Error, Result, ShardId};
use gradhive_model::warm_start::{Inheritance, Reshaping};
use gradhive_params::{DensePiece, Scope, Tracker};
use gradhive_storage::store::Location;
use gradhive_storage::{Checkpoint, Part, ShardFile, ShardWriter, Unusable};

use crate::shard::Shard;

/// A shard as it stood. Its tables keep the old contents of rows that change, until it is written.
pub(crate) struct Snapshot {
    dense: Vec<DensePiece>,
}

impl Snapshot {
    /// No step may be applied during this call.
    pub(crate) fn take(shard: &Shard, scope: Scope) -> Self {
        let partitions = &shard.config().range.partitions;
        shard.tables().iter().for_each(|table| table.freeze(partitions.clone(), scope));
        Self { dense: shard.dense().snapshot() }
    }

    /// The bytes of one in each [`Scope`]. An increment has all the dense weights too.
    pub(crate) fn bytes(shard: &Shard) -> (u64, u64) {
        let (dense, partitions) = (shard.dense().bytes(), &shard.config().range.partitions);
        let tables = shard.tables().iter().map(|table| table.snapshot_bytes(partitions.clone()));
        tables.fold((dense, dense), |sum, own| (sum.0 + own.0, sum.1 + own.1))
    }

    pub(crate) fn write(
        self,
        (shard, id): (&Shard, ShardId),
        folder: &Location,
        called_off: &AtomicBool,
    ) -> Result<ShardFile> {
        let written = self.write_blocks((shard, id), folder, called_off);
        let partitions = &shard.config().range.partitions;
        shard.tables().iter().for_each(|table| table.forget(partitions.clone()));
        written?.finish()
    }

    fn write_blocks(
        self,
        (shard, id): (&Shard, ShardId),
        folder: &Location,
        called_off: &AtomicBool,
    ) -> Result<ShardWriter> {
        let go_on = || match called_off.load(Relaxed) {
            true => Err(Error::failed("the checkpoint was given up")),
            false => Ok(()),
        };
        let mut writer = ShardWriter::new(folder, id)?;
        // The dense pieces go first, since a step has to copy any that is still to be written.
        for DensePiece { tensor, range, updates, cell } in self.dense {
            go_on()?;
            writer.add(Part::Dense { tensor, range, updates }, &[], &cell)?;
        }
        for partition in shard.config().range.partitions.clone() {
            for (table, own) in shard.tables().iter().enumerate() {
                go_on()?;
                let (changes, stride) = (own.read_snapshot(partition), own.stride());
                for (candidates, set) in [(false, changes.rows), (true, changes.candidates)] {
                    if let rows @ 1.. = set.removed.len() {
                        let part = Part::Removed { table, partition, rows, candidates };
                        writer.add(part, &set.removed, &[])?;
                    }
                    let part = match (set.ids.len(), candidates) {
                        (0, _) => continue,
                        (rows, false) => Part::Rows { table, partition, rows, stride },
                        (rows, true) => Part::Candidates { table, partition, rows },
                    };
                    writer.add(part, &set.ids, &set.rows)?;
                }
            }
        }
        Ok(writer)
    }
}

/// Reads this server's share of the checkpoint in `folder`, however many servers wrote it. What the
/// model doesn't have is passed over: the master has decided whether that is allowed.
pub(crate) fn restore(
    shard: &Shard,
    (folder, reshapings): (&Location, &[Reshaping]),
    mut may_go_on: impl FnMut() -> bool,
) -> Result<(), Unusable> {
    let (checkpoint, config) = (Checkpoint::open(folder.clone())?, shard.config());
    let saved = &checkpoint.contents().model.spec;
    let heirs = Inheritance::reshaped(saved, &config.spec, reshapings);
    let mut gathered = BTreeMap::<usize, Gathered>::new();
    let (starts, share) = (config.spec.tensor_ranges(), &config.range.dense);
    let partitions = config.range.partitions.clone();
    let blocks = checkpoint.blocks(partitions.clone())?;
    for (block, part) in blocks.parts().enumerate() {
        if !may_go_on() {
            return Err(Unusable::Refused(Error::failed("the reading was called off")));
        }
        gradhive_process::advise_huge_pages();
        match part.clone() {
            Part::Dense { tensor, range, updates } => {
                let Some(heir) = heirs.tensors[tensor] else { continue };
                let (whole, is_reshaped) = (
                    &starts[heir.index],
                    Reshaping::find(reshapings, &saved.tensors[tensor]).is_some(),
                );
                let reach = if is_reshaped { 0..whole.len() } else { range.clone() };
                if whole.start + reach.start >= share.end || share.start >= whole.start + reach.end
                {
                    continue;
                }
                let (_, mut cell) = blocks.read(block)?;
                cell.truncate(if heir.keeps_state { cell.len() } else { range.len() });
                let updates = if heir.keeps_state { updates } else { 0 };
                if is_reshaped {
                    let values = saved.tensors[tensor].values();
                    gathered.entry(tensor).or_default().add((range, values), &cell, updates);
                } else {
                    let cell = cell.into();
                    shard.dense().restore(&DensePiece { tensor: heir.index, range, updates, cell });
                }
            }
            Part::Candidates { table, .. } => {
                let Some(heir) = heirs.tables[table] else { continue };
                let (ids, counts) = blocks.read(block)?;
                shard.tables()[heir.index].restore_candidates(&ids, &counts);
            }
            Part::Rows { table, stride, .. } => {
                let Some(heir) = heirs.tables[table] else { continue };
                let (ids, rows) = blocks.read(block)?;
                shard.tables()[heir.index].restore(&ids, &rows, stride, heir.keeps_state);
                if saved.tables[table].optimizer != config.spec.tables[heir.index].optimizer {
                    shard.tables()[heir.index].fit_state(&ids);
                }
            }
            Part::Removed { .. } => {}
        }
    }
    shard.tables().iter().for_each(|table| table.track(Tracker::Checkpoint, partitions.clone()));
    for (index, (tensor, heir)) in saved.tensors.iter().zip(&heirs.tensors).enumerate() {
        let Some(heir) = heir else { continue };
        let reshaping = Reshaping::find(reshapings, tensor);
        if let Some(reshaping) = reshaping {
            let whole = gathered.remove(&index);
            // A tensor with no values has no block.
            if let Some(whole) = whole.or_else(|| (tensor.values() == 0).then(Gathered::empty)) {
                shard.dense().restore(&whole.reshaped(reshaping, heir.index));
            }
        }
        if reshaping.is_some() || tensor.optimizer != config.spec.tensors[heir.index].optimizer {
            shard.dense().fit_state(heir.index);
        }
    }
    Ok(())
}

/// A saved tensor that is put together from its blocks, since any of them may have a part in this
/// server's share once the tensor has its new shape.
#[derive(Default)]
struct Gathered {
    /// The weights, and then each slot of state.
    slots: Vec<Vec<f32>>,
    updates: u64,
}

impl Gathered {
    fn empty() -> Self {
        Self { slots: vec![Vec::new()], updates: 0 }
    }

    /// `range` is the block's place among the tensor's `values`.
    fn add(&mut self, (range, values): (Range<usize>, usize), cell: &[f32], updates: u64) {
        let parts = cell.chunks_exact(range.len().max(1));
        self.slots.resize_with(self.slots.len().max(parts.len()), || vec![0.0; values]);
        for (slot, part) in self.slots.iter_mut().zip(parts) {
            slot[range.clone()].copy_from_slice(part);
        }
        self.updates = self.updates.max(updates);
    }

    fn reshaped(self, reshaping: &Reshaping, tensor: usize) -> DensePiece {
        let fresh = [reshaping.new_weight].into_iter().chain(std::iter::repeat(0.0));
        let slots = self.slots.iter().zip(fresh);
        let cell = Vec::from_iter(slots.flat_map(|(slot, fresh)| reshaping.apply(slot, fresh)));
        let range = 0..reshaping.shape().iter().product();
        DensePiece { tensor, range, updates: self.updates, cell: cell.into() }
    }
}
