//! Writes the weights that are not mapped where they lie: a checkpoint's, a change set's, or those of
//! several layers that become one. Each goes in a nameless file in `TMPDIR`, a partition at a time.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytemuck::cast_slice;
use gradhive_core::{Error, Result};
use gradhive_model::partition::{PARTITIONS, partition_of};
use gradhive_model::spec::ModelSpec;

use super::files::{HUGE_PAGE_BYTES, no_room};
use super::search::DirectoryBuilder;
use super::{DensePart, Layout, MappedWeights, RowsPart, Stamp, WeightFiles};
use crate::checkpoint::{Checkpoint, Part};
use crate::published::ShardChanges;

struct LayerWriter {
    out: BufWriter<File>,
    end: usize,
    layout: Layout,
    /// What the weights are from, for errors.
    source: PathBuf,
}

impl LayerWriter {
    fn new(tables: usize, source: &Path) -> Result<Self> {
        let file = tempfile::tempfile().map_err(|error| no_room(source, &error))?;
        let out = BufWriter::with_capacity(HUGE_PAGE_BYTES, file);
        Ok(Self { out, end: 0, layout: Layout::empty(tables), source: source.to_owned() })
    }

    fn write<'a>(&mut self, pieces: impl IntoIterator<Item = &'a [u8]>) -> Result<Range<usize>> {
        let start = self.end;
        for piece in pieces {
            self.out.write_all(piece).map_err(|error| no_room(&self.source, &error))?;
            self.end += piece.len();
        }
        Ok(start..self.end)
    }

    fn add_dense(&mut self, tensor: usize, values: Range<usize>, bytes: &[u8]) -> Result<()> {
        let offset = self.write([bytes])?.start;
        self.layout.dense.push(DensePart { tensor, values, file: 0, offset });
        Ok(())
    }

    /// The `ids` ascend. With no `rows`, it says that they have none.
    fn add_rows<'a>(
        &mut self,
        (table, partition): (usize, usize),
        ids: &[i64],
        rows: impl IntoIterator<Item = &'a [u8]>,
    ) -> Result<()> {
        if ids.is_empty() {
            return Ok(());
        }
        let mut directory = DirectoryBuilder::new(ids.len());
        ids.iter().for_each(|&id| directory.add(id));
        let (ids, rows) = (self.write([cast_slice(ids)])?, self.write(rows)?);
        let (directory, partitions) = (directory.finish(), partition..partition + 1);
        self.layout.tables[table].push(RowsPart { file: 0, ids, rows, directory, partitions });
        Ok(())
    }

    fn finish(self) -> Result<WeightFiles> {
        let no_room = |error: io::Error| no_room(&self.source, &error);
        let file = self.out.into_inner().map_err(|error| no_room(error.into_error()))?;
        let (stamp, mut all) = (Stamp::of(&file).map_err(no_room)?, WeightFiles::new(self.layout));
        all.add_file(file, stamp, self.source);
        Ok(all)
    }
}

impl WeightFiles {
    /// A checkpoint's rows are in no order, and lie between their optimizer's state.
    pub(super) fn of_checkpoint(checkpoint: &Checkpoint) -> Result<Self> {
        let spec = &checkpoint.contents().model.spec;
        // All at once, since a running job may remove the checkpoint before it has been read.
        let blocks = checkpoint.blocks(0..PARTITIONS)?;
        let mut writer = LayerWriter::new(spec.tables.len(), checkpoint.folder())?;
        for (number, part) in blocks.parts().enumerate() {
            let (ids, values) = blocks.read(number)?;
            match part.clone() {
                Part::Dense { tensor, range, .. } => {
                    writer.add_dense(tensor, range.clone(), cast_slice(&values[..range.len()]))?;
                }
                Part::Rows { table, partition, stride, .. } => {
                    let mut order = Vec::from_iter(ids.into_iter().map(u64::cast_signed).zip(0..));
                    order.sort_unstable();
                    let sorted = Vec::from_iter(order.iter().map(|&(id, _)| id));
                    let row = |&(_, place): &(i64, usize)| {
                        cast_slice(&values[place * stride..][..spec.tables[table].width])
                    };
                    writer.add_rows((table, partition), &sorted, order.iter().map(row))?;
                }
                Part::Candidates { .. } | Part::Removed { .. } => {}
            }
        }
        writer.finish()
    }

    /// A layer with the `shards` of a change set that the job in `folder` has published.
    pub fn of_changes(shards: &[ShardChanges], spec: &ModelSpec, folder: &Path) -> Result<Self> {
        let (mut writer, mut end) = (LayerWriter::new(spec.tables.len(), folder)?, 0);
        let misfit = || Error::failed(format!("{} has changes to another model", folder.display()));
        for shard in shards {
            if shard.dense_start != end as u64 {
                return Err(misfit());
            }
            let share = end..end + shard.dense.len();
            end = share.end;
            for (tensor, whole) in spec.tensor_ranges().into_iter().enumerate() {
                let own = whole.start.max(share.start)..whole.end.min(share.end);
                if !own.is_empty() {
                    let values = &shard.dense[own.start - share.start..own.end - share.start];
                    let range = own.start - whole.start..own.end - whole.start;
                    writer.add_dense(tensor, range, cast_slice(values))?;
                }
            }
            for (table, (own, declared)) in shard.tables.iter().zip(&spec.tables).enumerate() {
                for (ids, mut rows, width) in
                    [(&own.ids, &own.rows[..], declared.width), (&own.removed, &[], 0)]
                {
                    for run in ids.chunk_by(|a, b| partition_of(*a) == partition_of(*b)) {
                        let values = rows.split_off(..run.len() * width).ok_or_else(misfit)?;
                        let place = (table, partition_of(run[0]));
                        writer.add_rows(place, cast_slice(run), [cast_slice(values)])?;
                    }
                }
            }
        }
        if end == spec.dense_len() { writer.finish() } else { Err(misfit()) }
    }

    /// One layer that reads as `layers` do, the oldest first. None may be an export's. If they are the
    /// `lowest` of a model, nothing lies under them that a removed id would have to hide.
    pub fn merged(layers: &[&Self], lowest: bool) -> Result<Self> {
        let map = |layer: &&Self| MappedWeights::new(layer.layout().clone());
        let maps = layers.iter().rev().map(map).collect::<Result<Vec<_>>>()?;
        maps.iter().for_each(MappedWeights::fault_in);
        let (newest, source) = (&maps[0], &layers[0].layout().files[0].shown_path);
        let mut writer = LayerWriter::new(newest.layout.tables.len(), source)?;
        // Every layer has all the dense weights.
        for part in &newest.layout.dense {
            writer.add_dense(part.tensor, part.values.clone(), newest.dense_bytes(part))?;
        }
        let mut entries = Vec::new();
        for table in 0..newest.layout.tables.len() {
            for partition in 0..PARTITIONS {
                entries.clear();
                maps.iter().for_each(|map| entries.extend(map.rows_in(table, partition)));
                // The sort is stable, so each id's newest row comes first, and is the one that stays.
                entries.sort_by_key(|&(id, _)| id);
                entries.dedup_by_key(|&mut (id, _)| id);
                for is_removed in [false, true].into_iter().filter(|&own| !(own && lowest)) {
                    let own = entries.iter().filter(|(_, row)| row.is_empty() == is_removed);
                    let ids = Vec::from_iter(own.clone().map(|&(id, _)| id));
                    writer.add_rows((table, partition), &ids, own.map(|&(_, row)| row))?;
                }
            }
        }
        writer.finish()
    }
}
