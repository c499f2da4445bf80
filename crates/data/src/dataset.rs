//! The index: where each block of records starts. Its size is bounded, however large the data.

use serde::{Deserialize, Serialize};

use crate::format::{DataFile, Position};
use crate::stamp::Stamp;

/// Blocks are the unit of reading and of the first shuffle: small ones mix sorted data well.
const MIN_BLOCK_RECORDS: u64 = 32;
/// Past this many blocks, they double in size.
const MAX_BLOCKS: u64 = 1 << 17;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct IndexedFile {
    pub file: DataFile,
    /// Of the file, and of any that it is read with.
    pub stamps: Vec<Stamp>,
    pub records: u64,
    /// Where each block starts, and then where the last ends.
    pub bounds: Vec<Position>,
}

/// A pinned list of files, indexed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Dataset {
    pub(crate) files: Vec<IndexedFile>,
    /// Records in every block of a file but its last.
    pub(crate) block_records: u64,
    records: u64,
}

impl Dataset {
    pub(crate) fn new() -> Self {
        Self { files: Vec::new(), block_records: MIN_BLOCK_RECORDS, records: 0 }
    }

    /// The number of records.
    pub fn records(&self) -> u64 {
        self.records
    }

    /// The number of files.
    pub fn files(&self) -> usize {
        self.files.len()
    }

    pub(crate) fn begin_file(&mut self, file: &DataFile, stamps: Vec<Stamp>) {
        self.files.push(IndexedFile { file: file.clone(), stamps, records: 0, bounds: Vec::new() });
    }

    /// Counts a record of the file last begun.
    pub(crate) fn add_record(&mut self, start: Position) {
        if self.records == self.block_records * MAX_BLOCKS {
            self.double_blocks();
        }
        let file = self.files.last_mut().expect("a file was begun");
        if file.records.is_multiple_of(self.block_records) {
            file.bounds.push(start);
        }
        file.records += 1;
        self.records += 1;
    }

    pub(crate) fn end_file(&mut self, end: Position) {
        self.files.last_mut().expect("a file was begun").bounds.push(end);
    }

    fn double_blocks(&mut self) {
        for file in &mut self.files {
            let starts = file.records.div_ceil(self.block_records) as usize;
            let end = file.bounds.get(starts).copied();
            file.bounds = file.bounds[..starts].iter().step_by(2).copied().chain(end).collect();
        }
        self.block_records *= 2;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::Format;

    #[test]
    fn the_index_stays_bounded_and_right_as_blocks_double() {
        let format = Format::Delimited { separator: b',' };
        let file =
            DataFile { path: "a".into(), format, columns: vec![], start: Position::default() };
        let at = |record| Position { offset: record, lines: record };
        let mut dataset = Dataset::new();
        for records in [97, 0, 9_000_001] {
            dataset.begin_file(&file, vec![]);
            (0..records).for_each(|record| dataset.add_record(at(record)));
            dataset.end_file(at(records));
        }
        assert_eq!(dataset.block_records, 128);
        for file in &dataset.files {
            let starts = (0..file.records).step_by(128);
            assert_eq!(file.bounds, starts.chain([file.records]).map(at).collect::<Vec<_>>());
        }
    }
}
