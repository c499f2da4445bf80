//! The index: where each block of records starts. Its size is bounded, however large the data.

use std::collections::BTreeMap;

use gradhive_core::paths::is_remote;
use gradhive_core::settings::Settings;
use serde::{Deserialize, Serialize};

use crate::format::{DataFile, Format, Position};
use crate::stamp::{Pinned, Stamp};
use crate::subset::Subset;

/// Blocks are the unit of reading and of the first shuffle: small ones mix sorted data well.
const MIN_BLOCK_RECORDS: u64 = 32;
/// Past this many blocks, they double in size.
const MAX_BLOCKS: u64 = 1 << 17;
/// A smaller part of Parquet, or of an object in S3, costs too much to fetch. So up to this many
/// records, workers take such files whole, and beyond it, they read blocks of the following size.
const MAX_COPIED_RECORDS: u64 = MIN_BLOCK_RECORDS * MAX_BLOCKS;
const STREAMED_BLOCK_RECORDS: u64 = 1 << 13;
/// To read any part of a Parquet row group, all its dictionaries must be decoded, which may take as long
/// as tens of thousands of rows. So blocks grow up to this size, as long as there are so many. They do
/// in every format, so that the format doesn't change the shuffle.
const MOST_STREAMED_BLOCK_RECORDS: u64 = 1 << 16;
const FEWEST_STREAMED_BLOCKS: u64 = 512;
/// Workers keep Parquet that isn't streamed in memory, up to so many of the largest streamed blocks,
/// which is 512 MiB. Long lists can make records larger than their schema says, so the size of the
/// packed rows has a limit too.
const HELD_BLOCKS: u64 = 32;
const HELD_PACKED_BYTES: u64 = 1 << 30;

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
    /// In one side of a split, the number of the row that each block starts with, among all the file's rows.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub first_rows: Vec<u64>,
}

impl IndexedFile {
    /// Joins each `factor` blocks into one.
    fn coarsen(&mut self, factor: u64) {
        let end = self.bounds.pop();
        self.bounds = one_in(factor, &self.bounds);
        self.bounds.extend(end);
        self.first_rows = one_in(factor, &self.first_rows);
    }

    pub(crate) fn skips(&self, at: Position) -> bool {
        self.skipped.binary_search_by_key(&at.lines, |skipped| skipped.lines).is_ok()
    }
}

/// The blocks of a file that is being read.
pub(crate) struct FileIndex {
    block_records: u64,
    pub records: u64,
    starts: Vec<Position>,
    first_rows: Vec<u64>,
}

impl FileIndex {
    pub(crate) fn new(block_records: u64) -> Self {
        Self { block_records, records: 0, starts: Vec::new(), first_rows: Vec::new() }
    }

    /// Only in one side of a split is the `row` given, since it is then not the record's own number.
    pub(crate) fn add_record(&mut self, start: Position, row: Option<u64>) {
        if self.records == self.block_records * MAX_BLOCKS {
            self.starts = one_in(2, &self.starts);
            self.first_rows = one_in(2, &self.first_rows);
            self.block_records *= 2;
        }
        if self.records.is_multiple_of(self.block_records) {
            self.starts.push(start);
            self.first_rows.extend(row);
        }
        self.records += 1;
    }
}

fn one_in<T: Copy>(period: u64, items: &[T]) -> Vec<T> {
    items.iter().step_by(period as usize).copied().collect()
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
    /// Present if it is one side of a `--validation-split`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) subset: Option<Subset>,
    /// In a job for retrieval, the events that its records are to predict.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) targets: Option<u64>,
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
            subset: None,
            targets: None,
        }
    }

    /// The same, for only the records of `subset`.
    pub(crate) fn of_subset(self, subset: Option<Subset>) -> Self {
        Self { subset, ..self }
    }

    /// Whether it was held out of the training files.
    pub fn is_held_out(&self) -> bool {
        self.subset.as_ref().is_some_and(|subset| subset.is_held_out)
    }

    /// Whether its records were made from a log, and are no file of the user's.
    pub(crate) fn has_histories(&self) -> bool {
        self.files.iter().any(|indexed| indexed.file.format == Format::Histories)
    }

    /// Its files, as they were when they were indexed.
    pub(crate) fn pinned(&self) -> Pinned {
        Pinned {
            files: self.files.iter().flat_map(|file| file.stamps.clone()).collect(),
            ..Pinned::default()
        }
    }

    /// `settings`, with what a job that trains on this takes from its size.
    pub(crate) fn sized(&self, settings: &Settings) -> Settings {
        let mut sized = settings.clone();
        self.targets
            .into_iter()
            .for_each(|targets| sized.size_for_retrieval(self.records, targets));
        sized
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
        let FileIndex { block_records, records, starts: mut bounds, first_rows } = index;
        bounds.push(end);
        let mut indexed =
            IndexedFile { file: file.clone(), stamps, records, bounds, skipped, first_rows };
        indexed.coarsen(self.block_records / block_records);
        self.files.push(indexed);
    }

    /// Chooses how it is read, once it has all its files. Blocks don't grow past `most_block_records` for streaming.
    pub(crate) fn finished(mut self, most_block_records: u64) -> Self {
        let has_parquet = self.parquet().next().is_some();
        let has_objects =
            self.files.iter().any(|own| is_remote(&own.file.path) && own.file.is_plain());
        let is_large = (has_parquet || has_objects) && self.records > MAX_COPIED_RECORDS;
        if !self.is_streamed && (is_large || !self.can_hold_parquet(most_block_records)) {
            self.is_streamed = true;
            let wanted = (self.records / FEWEST_STREAMED_BLOCKS)
                .clamp(STREAMED_BLOCK_RECORDS, MOST_STREAMED_BLOCK_RECORDS);
            self.grow_blocks(wanted.min(most_block_records).div_ceil(self.block_records));
        }
        self
    }

    fn parquet(&self) -> impl Iterator<Item = &IndexedFile> {
        self.files.iter().filter(|indexed| indexed.file.format == Format::Parquet)
    }

    /// Whether a worker has room for all of its Parquet records, decoded.
    pub(crate) fn can_hold_parquet(&self, most_block_records: u64) -> bool {
        let packed =
            self.parquet().filter_map(|indexed| indexed.bounds.last()).map(|end| end.offset);
        self.parquet().map(|indexed| indexed.records).sum::<u64>()
            <= HELD_BLOCKS * most_block_records
            && packed.sum::<u64>() <= HELD_PACKED_BYTES
    }

    fn grow_blocks(&mut self, factor: u64) {
        self.files.iter_mut().for_each(|file| file.coarsen(factor));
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
            (Format::Parquet, 1 << 20, 17_664, true),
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
                (0..records).for_each(|record| index.add_record(at(record), Some(record)));
                dataset.add_file(&file, vec![], (index, at(records)), vec![]);
            }
            let dataset = dataset.finished(most);
            assert_eq!((dataset.block_records, dataset.is_streamed), (block_records, is_streamed));
            for file in &dataset.files {
                let starts = (0..file.records).step_by(block_records as usize);
                assert_eq!(file.first_rows, Vec::from_iter(starts.clone()));
                assert_eq!(file.bounds, starts.chain([file.records]).map(at).collect::<Vec<_>>());
            }
        }
    }
}
