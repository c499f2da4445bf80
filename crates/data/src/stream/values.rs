//! Decodes messages whose values are JSON objects.

use std::sync::Arc;

use gradhive_core::Result;
use gradhive_core::settings::Settings;
use gradhive_model::Schema;

use super::records::{RowDecoder, StreamRecords};
use crate::conventions::Conventions;
use crate::format::jsonl::Jsonl;
use crate::format::{DataFile, Format, Row};
use crate::needs::trained_from;

/// Reads each value as it would read a line of a JSON Lines file.
pub struct ValueReader {
    parser: Jsonl,
    row: Row,
    decoder: RowDecoder,
}

impl ValueReader {
    /// `settings` say how strings write numbers and dates.
    pub fn new(schema: &Arc<Schema>, settings: &Settings) -> Result<Self> {
        let conventions = Conventions::of_lone_records(schema, settings);
        let typed = DataFile::in_memory("the topic", trained_from(schema), conventions);
        let file = DataFile { format: Format::Jsonl, ..typed };
        let decoder = RowDecoder::new(schema, &file)?;
        Ok(Self { parser: Jsonl::new(&file.columns), row: Row::default(), decoder })
    }

    /// Adds the record that `value` is to `out`. If it is malformed, `place` says where it is.
    pub fn add(&mut self, value: &[u8], place: impl FnOnce() -> String, out: &mut StreamRecords) {
        let parsed = match value {
            [] => Err("it has no value; write one JSON object in each record".to_owned()),
            _ => self.parser.read_value(value, &mut self.row),
        };
        if let Err(why) = parsed.and_then(|()| self.decoder.add(&self.row, out)) {
            out.skip(|| format!("{}: {why}", place()));
        }
    }
}
