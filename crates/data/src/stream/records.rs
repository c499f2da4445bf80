//! Collects decoded records, and counts those that are malformed.

use std::sync::Arc;

use gradhive_core::{Result, quoted};
use gradhive_model::Schema;
use gradhive_model::values::Columns;

use crate::decode::{Decoded, Decoder};
use crate::format::{DataFile, Row};
use crate::value::Value;

/// Of the malformed records among some, so many are named.
const MOST_NAMED: usize = 10;
/// A column that so many records leave out is more likely misspelt than rare.
const WATCHED_RECORDS: u64 = 1000;

/// Some records of a stream, after the job's feature transforms.
#[derive(Debug)]
pub struct StreamRecords {
    schema: Arc<Schema>,
    decoded: Decoded,
    /// About how much memory they take.
    pub bytes: usize,
    /// The malformed records that were left out.
    pub skipped: u64,
    /// The places and the faults of the first few.
    pub bad_records: Vec<String>,
    /// What else the user should be told of them.
    pub notes: Vec<String>,
}

impl StreamRecords {
    /// None yet.
    pub fn new(schema: &Arc<Schema>) -> Self {
        let (bytes, skipped, bad_records, notes) = Default::default();
        Self {
            schema: schema.clone(),
            decoded: Decoded::new(schema),
            bytes,
            skipped,
            bad_records,
            notes,
        }
    }

    /// The number of sound records.
    pub fn records(&self) -> usize {
        self.decoded.records()
    }

    /// Puts those of `other` after its own.
    pub fn append(&mut self, mut other: Self) {
        match self.records() {
            0 => self.decoded = other.decoded,
            _ => self.decoded.extend_from(&self.schema, &other.decoded, 0..other.decoded.records()),
        }
        (self.bytes, self.skipped) = (self.bytes + other.bytes, self.skipped + other.skipped);
        self.bad_records.append(&mut other.bad_records);
        self.bad_records.truncate(MOST_NAMED);
        self.notes.append(&mut other.notes);
    }

    /// The records in these places.
    pub fn select(&self, places: &[u32]) -> Columns {
        self.decoded.select(&self.schema, places).into_columns()
    }

    pub(super) fn skip(&mut self, describe: impl FnOnce() -> String) {
        self.skipped += 1;
        self.bad_records.extend((self.bad_records.len() < MOST_NAMED).then(describe));
    }
}

/// Decodes the rows of one file or topic.
pub(super) struct RowDecoder {
    decoder: Decoder,
    /// The columns that no record has had so far.
    absent: Vec<(usize, String)>,
    rows: u64,
}

impl RowDecoder {
    pub(super) fn new(schema: &Arc<Schema>, file: &DataFile) -> Result<Self> {
        // Only records that name their fields can leave one out unnoticed.
        let named = file.columns.iter().cloned().enumerate().filter(|_| file.format.is_keyed());
        Ok(Self { decoder: Decoder::new(schema, file, false)?, absent: named.collect(), rows: 0 })
    }

    /// Adds `row` to `out`, or else says what is wrong with it.
    pub(super) fn add(&mut self, row: &Row, out: &mut StreamRecords) -> Result<(), String> {
        self.absent.retain(|&(column, _)| matches!(row.value(column), Value::Missing));
        self.rows += 1;
        if self.rows == WATCHED_RECORDS {
            out.notes.extend(self.absent.drain(..).map(|(_, name)| {
                format!(
                    "warning: {WATCHED_RECORDS} records in a row have no {}, which the model takes; \
                     check that they spell it so",
                    quoted(&name)
                )
            }));
        }
        let before = out.records();
        let decoded = self.decoder.decode(row, &mut out.decoded);
        decoded.inspect_err(|_| out.decoded.truncate(&out.schema, before))?;
        out.bytes += row.bytes().max(out.schema.dense_width() * size_of::<f32>());
        Ok(())
    }
}
