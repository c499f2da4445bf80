//! One server's file in a checkpoint: blocks of raw numbers, then a JSON index of them.
//!
//! A block is small and stands alone, so any number of servers can each load just their own.

use std::io::{self, Write};
use std::ops::Range;
use std::path::PathBuf;

use gradhive_core::{Error, Result, ShardId};
use gradhive_model::partition::PARTITIONS;
use gradhive_model::spec::ModelSpec;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::{Unusable, damaged, failed_read, unreadable};
use crate::checksum::checksum;
use crate::store::{Location, NewFile, Reader, unwritable};

/// A row's count of updates and its last step.
const USAGE_VALUES: usize = 2;

/// What the manifest says of one server's file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct ShardFile {
    pub name: String,
    pub bytes: u64,
    pub index_offset: u64,
    pub index_xxh3: String,
}

/// What a block holds. Tensors and tables are numbered as in the checkpoint's own model.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Part {
    /// The weights in `range` of a tensor, then as many values for each slot of optimizer state.
    Dense { tensor: usize, range: Range<usize>, updates: u64 },
    /// The ids of a partition's rows, then `stride` values for each.
    Rows { table: usize, partition: usize, rows: usize, stride: usize },
    /// The ids of a partition that have no row yet, then the count and last step of each.
    Candidates { table: usize, partition: usize, rows: usize },
    /// Only in an increment: the ids that have left a partition's rows, or else its candidates.
    Removed { table: usize, partition: usize, rows: usize, candidates: bool },
}

impl Part {
    /// Its numbers of ids and of values, unless it can't be part of `spec`.
    fn size(&self, spec: &ModelSpec) -> Option<(usize, usize)> {
        let slots = |optimizer: &Option<gradhive_core::Optimizer>| {
            1 + optimizer.as_ref().map_or(0, |o| o.state_slots())
        };
        match *self {
            Self::Dense { tensor, ref range, .. } => {
                let tensor = spec.tensors.get(tensor)?;
                (!range.is_empty() && range.end <= tensor.values())
                    .then(|| (0, range.len() * slots(&tensor.optimizer)))
            }
            Self::Candidates { table, partition, rows } => {
                let fits = table < spec.tables.len() && partition < PARTITIONS;
                fits.then_some((rows, rows.checked_mul(USAGE_VALUES)?))
            }
            Self::Removed { table, partition, rows, .. } => {
                (table < spec.tables.len() && partition < PARTITIONS).then_some((rows, 0))
            }
            Self::Rows { table, partition, rows, stride } => {
                let table = spec.tables.get(table)?;
                let cell =
                    table.optimizer.as_ref().map_or(table.width, |own| own.row_values(table.width));
                let fits = partition < PARTITIONS && stride == cell + USAGE_VALUES;
                fits.then_some((rows, rows.checked_mul(stride)?))
            }
        }
    }
}

/// An entry of the index.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Block {
    /// What it holds.
    #[serde(flatten)]
    pub part: Part,
    offset: u64,
    ids: usize,
    values: usize,
    xxh3: String,
}

fn block_checksum(ids: &[u64], values: &[f32]) -> String {
    let mut hasher = Xxh3::new();
    hasher.update(bytemuck::cast_slice(ids));
    hasher.update(bytemuck::cast_slice(values));
    format!("{:016x}", hasher.digest())
}

/// A server's file, being written.
#[derive(Debug)]
pub struct ShardWriter {
    path: PathBuf,
    file: Box<dyn NewFile>,
    blocks: Vec<Block>,
    offset: u64,
}

impl ShardWriter {
    /// Begins the file of `shard`. The master has made `folder`, so a server whose checkpoint was
    /// given up leaves nothing behind.
    pub fn new(folder: &Location, shard: ShardId) -> Result<Self> {
        let path = folder.path().join(format!("shard-{:05}.bin", shard.0));
        let file = folder.store().create_bulk(&path).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => Error::failed(format!(
                "the server of shard {shard} can't see {}; servers need the job folder at the master's path",
                folder.path().display()
            )),
            _ => unwritable(&path, error),
        })?;
        Ok(Self { path, file, blocks: Vec::new(), offset: 0 })
    }

    /// Appends a block.
    pub fn add(&mut self, part: Part, ids: &[u64], values: &[f32]) -> Result<()> {
        let (offset, xxh3) = (self.offset, block_checksum(ids, values));
        self.blocks.push(Block { part, offset, ids: ids.len(), values: values.len(), xxh3 });
        self.write(bytemuck::cast_slice(ids))?;
        self.write(bytemuck::cast_slice(values))
    }

    /// Appends the index, and waits until everything is on disk.
    pub fn finish(mut self) -> Result<ShardFile> {
        let index = serde_json::to_vec(&self.blocks).map_err(|e| unwritable(&self.path, e))?;
        let index_offset = self.offset;
        self.write(&index)?;
        self.file.finish().map_err(|e| unwritable(&self.path, e))?;
        let name = self.path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Ok(ShardFile { name, bytes: self.offset, index_offset, index_xxh3: checksum(&index) })
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.offset += bytes.len() as u64;
        self.file.write_all(bytes).map_err(|e| unwritable(&self.path, e))
    }
}

/// A server's file, whose index has been checked.
#[derive(Debug)]
pub(super) struct ShardReader {
    path: PathBuf,
    file: Reader,
    blocks: Vec<Block>,
}

impl ShardReader {
    pub(super) fn open(
        folder: &Location,
        entry: &ShardFile,
        spec: &ModelSpec,
    ) -> Result<Self, Unusable> {
        let path = folder.path().join(&entry.name);
        let file = Reader::open(folder.join(&entry.name)).map_err(|e| unreadable(&path, &e))?;
        let mut index = vec![0; entry.bytes.saturating_sub(entry.index_offset) as usize];
        file.read_exact_at(&mut index, entry.index_offset).map_err(|e| failed_read(&path, &e))?;
        if checksum(&index) != entry.index_xxh3 {
            return Err(damaged(&path, "its index doesn't match its checksum"));
        }
        let blocks: Vec<Block> = serde_json::from_slice(&index).map_err(|e| damaged(&path, e))?;
        let is_sound = |block: &Block| {
            let end = u128::from(block.offset) + 8 * block.ids as u128 + 4 * block.values as u128;
            block.part.size(spec) == Some((block.ids, block.values))
                && end <= entry.index_offset.into()
        };
        if !blocks.iter().all(is_sound) {
            return Err(damaged(&path, "its index doesn't fit the model"));
        }
        Ok(Self { path, file, blocks })
    }

    /// The index.
    pub(super) fn blocks(&self) -> &[Block] {
        &self.blocks
    }

    /// A block's ids and values.
    pub(super) fn read(&self, block: &Block) -> Result<(Vec<u64>, Vec<f32>), Unusable> {
        let (mut ids, mut values) = (vec![0u64; block.ids], vec![0f32; block.values]);
        let values_offset = block.offset + size_of_val(ids.as_slice()) as u64;
        self.file
            .read_exact_at(bytemuck::cast_slice_mut(&mut ids), block.offset)
            .and_then(|()| {
                self.file.read_exact_at(bytemuck::cast_slice_mut(&mut values), values_offset)
            })
            .map_err(|e| failed_read(&self.path, &e))?;
        if block_checksum(&ids, &values) != block.xxh3 {
            let why = format!("the block at byte {} doesn't match its checksum", block.offset);
            return Err(damaged(&self.path, why));
        }
        Ok((ids, values))
    }
}
