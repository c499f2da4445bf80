//! The index: where each block of records starts. Its size is bounded, however large the data.

use std::collections::BTreeMap;

use gradhive_core::paths::is_remote;
use gradhive_core::settings::Settings;
use serde::{Deserialize, Serialize};

use crate::format::{DataFile, Format, Position};
use crate::stamp::Stamp;

/// Blocks are the unit of reading and of the first shuffle: small ones mix sorted data well.
const MIN_BLOCK_RECORDS: u64 = 32;
/// Past this many blocks, they double in size.
const MAX_BLOCKS: u64 = 1 << 17;
/// A smaller part of Parquet, or of an object in S3, costs too much to fetch. So up to this many
/// records, workers copy such files, and beyond it, they read blocks of the following size.
const MAX_COPIED_RECORDS: u64 = MIN_BLOCK_RECORDS * MAX_BLOCKS;
const STREAMED_BLOCK_RECORDS: u64 = 1 << 13;

/// A malformed record that the job leaves out.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Skipped {
    /// Of its [`Position`].
    pub lines: u64,
    /// Sound records before it in the file.
    pub after: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct IndexedFile {
    pub file: DataFile,
    /// Of the file, and of any that it is read with.
    pub stamps: Vec<Stamp>,
    pub records: u64,
    /// Where each block starts, and then where the last ends.
    pub bounds: Vec<Position>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub skipped: Vec<Skipped>,
}

impl IndexedFile {
    pub(crate) fn skips(&self, at: Position) -> bool {
        self.skipped.binary_search_by_key(&at.lines, |skipped| skipped.lines).is_ok()
    }
}

/// The blocks of a file that is being read.
pub(crate) struct FileIndex {
    block_records: u64,
    pub records: u64,
    starts: Vec<Position>,
}

impl FileIndex {
    pub(crate) fn new(block_records: u64) -> Self {
        Self { block_records, records: 0, starts: Vec::new() }
    }

    pub(crate) fn add_record(&mut self, start: Position) {
        if self.records == self.block_records * MAX_BLOCKS {
            self.starts = self.starts.iter().step_by(2).copied().collect();
            self.block_records *= 2;
        }
        if self.records.is_multiple_of(self.block_records) {
            self.starts.push(start);
        }
        self.records += 1;
    }
}

/// Joins each `factor` blocks into one.
fn coarsen(bounds: &mut Vec<Position>, factor: u64) {
    let end = bounds.pop();
    *bounds = bounds.iter().step_by(factor as usize).copied().chain(end).collect();
}

/// A pinned list of files, indexed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Dataset {
    pub(crate) files: Vec<IndexedFile>,
    /// Records in every block of a file but its last.
    pub(crate) block_records: u64,
    records: u64,
    /// Whether workers fetch each block as they need it, from any file that allows that.
    #[serde(default)]
    pub(crate) is_streamed: bool,
    /// Data to predict.
    #[serde(default)]
    pub(crate) is_unlabelled: bool,
    #[serde(default)]
    pub(crate) out_of_range: BTreeMap<String, f64>,
}

impl Dataset {
    pub(crate) fn new(settings: &Settings, is_unlabelled: bool) -> Self {
        let given = settings.shuffle_block_records;
        let block_records = given.map_or(MIN_BLOCK_RECORDS, u64::from);
        Self {
            files: Vec::new(),
            block_records,
            records: 0,
            is_streamed: given.is_some(),
            is_unlabelled,
            out_of_range: BTreeMap::new(),
        }
    }

    /// The number of records.
    pub fn records(&self) -> u64 {
        self.records
    }

    /// The number of malformed records that are left out.
    pub fn skipped(&self) -> u64 {
        self.files.iter().map(|indexed| indexed.skipped.len() as u64).sum()
    }

    /// For each dense feature with a fitted range, the share of its values that lie outside it.
    /// Empty for the data that the ranges were fitted to.
    pub fn out_of_range(&self) -> &BTreeMap<String, f64> {
        &self.out_of_range
    }

    /// The number of files.
    pub fn files(&self) -> usize {
        self.files.len()
    }

    /// Whether it is data to predict.
    pub fn is_unlabelled(&self) -> bool {
        self.is_unlabelled
    }

    pub(crate) fn add_file(
        &mut self,
        file: &DataFile,
        stamps: Vec<Stamp>,
        (index, end): (FileIndex, Position),
        skipped: Vec<Skipped>,
    ) {
        self.records += index.records;
        while self.records > self.block_records * MAX_BLOCKS {
            self.grow_blocks(2);
        }
        let mut bounds = index.starts;
        bounds.push(end);
        coarsen(&mut bounds, self.block_records / index.block_records);
        self.files.push(IndexedFile {
            file: file.clone(),
            stamps,
            records: index.records,
            bounds,
            skipped,
        });
    }

    /// Chooses how it is read, once it has all its files. Blocks don't grow past `most_block_records` for streaming.
    pub(crate) fn finished(mut self, most_block_records: u64) -> Self {
        let is_costly = |IndexedFile { file, .. }: &IndexedFile| {
            file.format == Format::Parquet || (is_remote(&file.path) && file.is_plain())
        };
        if !self.is_streamed
            && self.records > MAX_COPIED_RECORDS
            && self.files.iter().any(is_costly)
        {
            self.is_streamed = true;
            self.grow_blocks(
                STREAMED_BLOCK_RECORDS.min(most_block_records).div_ceil(self.block_records),
            );
        }
        self
    }

    fn grow_blocks(&mut self, factor: u64) {
        self.files.iter_mut().for_each(|file| coarsen(&mut file.bounds, factor));
        self.block_records *= factor;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_index_stays_bounded_and_right_as_blocks_grow_and_large_parquet_is_streamed() {
        for (format, most, block_records, is_streamed) in [
            (Format::Jsonl, 1 << 20, 128, false),
            (Format::Parquet, 1 << 20, 8192, true),
            (Format::Parquet, 27, 128, true),
        ] {
            let (columns, start, partitions, wrappings) = Default::default();
            let conventions = Default::default();
            let file = DataFile {
                path: "a".into(),
                format,
                columns,
                start,
                partitions,
                wrappings,
                conventions,
                table: None,
            };
            let (at, mut dataset) = (
                |record| Position { offset: record, lines: record },
                Dataset::new(&Settings::default(), false),
            );
            for records in [97, 0, 9_000_001, 130] {
                let mut index = FileIndex::new(MIN_BLOCK_RECORDS);
                (0..records).for_each(|record| index.add_record(at(record)));
                dataset.add_file(&file, vec![], (index, at(records)), vec![]);
            }
            let dataset = dataset.finished(most);
            assert_eq!((dataset.block_records, dataset.is_streamed), (block_records, is_streamed));
            for file in &dataset.files {
                let starts = (0..file.records).step_by(block_records as usize);
                assert_eq!(file.bounds, starts.chain([file.records]).map(at).collect::<Vec<_>>());
            }
        }
    }
}
