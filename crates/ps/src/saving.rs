//! Moves a shard to and from a checkpoint.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use gradhive_core::{Error, Result};
use gradhive_model::internal::{Inheritance, dense_share, partitions_of};
use gradhive_params::{DensePiece, TableShard};
use gradhive_storage::{Checkpoint, Part, ShardFile, ShardWriter, Unusable};

use crate::Shard;

/// A shard as it stood. Its tables keep the old contents of rows that change, until it is written.
pub(crate) struct Snapshot {
    dense: Vec<DensePiece>,
}

fn go_on(called_off: &AtomicBool) -> Result<()> {
    if called_off.load(Relaxed) { Err(Error::failed("another model was loaded")) } else { Ok(()) }
}

impl Snapshot {
    /// No step may be applied during this call.
    pub(crate) fn take(shard: &Shard) -> Self {
        shard.tables().iter().for_each(TableShard::freeze);
        Self { dense: shard.dense().snapshot() }
    }

    pub(crate) fn write(
        self,
        shard: &Shard,
        folder: &Path,
        called_off: &AtomicBool,
    ) -> Result<ShardFile> {
        let written = self.write_blocks(shard, folder, called_off);
        shard.tables().iter().for_each(TableShard::forget);
        written?.finish()
    }

    fn write_blocks(
        self,
        shard: &Shard,
        folder: &Path,
        called_off: &AtomicBool,
    ) -> Result<ShardWriter> {
        let config = shard.config();
        let mut writer = ShardWriter::new(folder, config.server)?;
        // These first, since every step copies those that are still held.
        for DensePiece { tensor, range, updates, cell } in self.dense {
            go_on(called_off)?;
            writer.add(Part::Dense { tensor, range, updates }, &[], &cell)?;
        }
        let (mut ids, mut values) = (Vec::new(), Vec::new());
        for partition in partitions_of(config.server, config.servers) {
            for (table, rows) in shard.tables().iter().enumerate() {
                go_on(called_off)?;
                rows.thaw(partition, &mut ids, &mut values);
                if !ids.is_empty() {
                    writer.add(
                        Part::Rows { table, partition, rows: ids.len(), stride: rows.stride() },
                        &ids,
                        &values,
                    )?;
                }
                if let Some(waiting) = rows.candidates() {
                    waiting.thaw(partition, &mut ids, &mut values);
                    if !ids.is_empty() {
                        writer.add(
                            Part::Candidates { table, partition, rows: ids.len() },
                            &ids,
                            &values,
                        )?;
                    }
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
    folder: &Path,
    called_off: &AtomicBool,
) -> Result<(), Unusable> {
    let (checkpoint, config) = (Checkpoint::open(folder)?, shard.config());
    let heirs = Inheritance::new(&checkpoint.contents().model.spec, &config.spec);
    let (starts, share) = (
        config.spec.tensor_ranges(),
        dense_share(config.spec.dense_len(), config.server, config.servers),
    );
    let partitions = partitions_of(config.server, config.servers);
    for file in checkpoint.shards() {
        let file = file?;
        for block in file.blocks() {
            go_on(called_off).map_err(Unusable::Refused)?;
            gradhive_launch::advise_huge_pages();
            match block.part.clone() {
                Part::Dense { tensor, range, updates } => {
                    let Some(heir) = heirs.tensors[tensor] else { continue };
                    let start = starts[heir.index].start;
                    if start + range.start < share.end && share.start < start + range.end {
                        let (_, mut cell) = file.read(block)?;
                        cell.truncate(if heir.keeps_state { cell.len() } else { range.len() });
                        let updates = if heir.keeps_state { updates } else { 0 };
                        shard.dense().restore(&DensePiece {
                            tensor: heir.index,
                            range,
                            updates,
                            cell: cell.into(),
                        });
                    }
                }
                Part::Candidates { table, partition, .. } => {
                    let heir = heirs.tables[table].filter(|_| partitions.contains(&partition));
                    if let Some(waiting) =
                        heir.and_then(|heir| shard.tables()[heir.index].candidates())
                    {
                        let (ids, rows) = file.read(block)?;
                        waiting.restore(&ids, &rows);
                    }
                }
                Part::Rows { table, partition, stride, .. } => {
                    if let Some(heir) =
                        heirs.tables[table].filter(|_| partitions.contains(&partition))
                    {
                        let (ids, rows) = file.read(block)?;
                        shard.tables()[heir.index].restore(&ids, &rows, stride, heir.keeps_state);
                    }
                }
            }
        }
    }
    Ok(())
}
