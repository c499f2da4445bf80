//! `tf.Example` records, in a TFRecord file or in what a RecordIO file unpacks to.

use std::io::BufRead;

use bytes::Bytes;
use prost::Message;

use super::keyed::Keys;
use super::row::{read_counted, read_framed};
use super::{Fault, Parser, Position, Row};
use crate::tfrecord::{HEADER_BYTES, masked_crc, recognizes};
use crate::value::{self, Value, framed};

#[derive(Message)]
struct Example {
    #[prost(message, optional, tag = 1)]
    features: Option<Features>,
    /// Only in a `SequenceExample`.
    #[prost(bytes = "bytes", tag = 2)]
    feature_lists: Bytes,
}

/// A map, as it is on the wire. Its values stay packed, since many may not be wanted.
#[derive(Message)]
struct Features {
    #[prost(message, repeated, tag = 1)]
    entries: Vec<Entry>,
}

#[derive(Message)]
struct Entry {
    #[prost(bytes = "bytes", tag = 1)]
    key: Bytes,
    #[prost(bytes = "bytes", tag = 2)]
    feature: Bytes,
}

#[derive(Message)]
struct Feature {
    #[prost(message, optional, tag = 1)]
    texts: Option<Texts>,
    #[prost(message, optional, tag = 2)]
    floats: Option<Floats>,
    #[prost(message, optional, tag = 3)]
    integers: Option<Integers>,
}

#[derive(Message)]
struct Texts {
    #[prost(bytes = "bytes", repeated, tag = 1)]
    values: Vec<Bytes>,
}

#[derive(Message)]
struct Floats {
    #[prost(float, repeated, tag = 1)]
    values: Vec<f32>,
}

#[derive(Message)]
struct Integers {
    #[prost(int64, repeated, tag = 1)]
    values: Vec<i64>,
}

fn pack_all<T>(values: &[T], out: &mut Vec<u8>, pack: impl Fn(&T, &mut Vec<u8>)) {
    match values {
        [] => {}
        [value] => pack(value, out),
        _ => {
            value::begin_list(out);
            values.iter().for_each(|value| framed(out, |out| pack(value, out)));
        }
    }
}

fn not_an_example(error: impl std::fmt::Display) -> String {
    format!("this record is not a tf.Example ({error}); write the file again with those")
}

fn pack(feature: Bytes, out: &mut Vec<u8>) -> Result<(), String> {
    match Feature::decode(feature).map_err(not_an_example)? {
        Feature { texts: Some(all), .. } => {
            pack_all(&all.values, out, |text, out| Value::Text(text).pack(out))
        }
        Feature { floats: Some(all), .. } => {
            pack_all(&all.values, out, |&number, out| Value::Single(number).pack(out))
        }
        Feature { integers: Some(all), .. } => {
            pack_all(&all.values, out, |&number, out| value::pack_integer(number, out))
        }
        _ => {}
    }
    Ok(())
}

pub(super) struct Examples {
    /// RecordIO checks whole chunks, as they are unpacked.
    has_checksums: bool,
    keys: Keys,
    record: Vec<u8>,
    checksum: [u8; 4],
}

impl Examples {
    pub(super) fn new(columns: &[String], has_checksums: bool) -> Self {
        Self { has_checksums, keys: Keys::new(columns), record: Vec::new(), checksum: [0; 4] }
    }

    fn fill(&mut self, row: &mut Row) -> Result<(), String> {
        if self.has_checksums && masked_crc(&self.record) != self.checksum {
            return Err("this record doesn't match its checksum; copy the file again".into());
        }
        let example = Example::decode(&self.record[..]).map_err(not_an_example)?;
        if !example.feature_lists.is_empty() {
            return Err(not_an_example("it is a SequenceExample"));
        }
        self.keys.begin(row, row.start);
        for Entry { key, feature } in example.features.into_iter().flat_map(|all| all.entries) {
            self.keys.set(row, str::from_utf8(&key).map_err(not_an_example)?, |out| {
                pack(feature, out)
            })?;
        }
        Ok(())
    }
}

impl Parser for Examples {
    fn next(
        &mut self,
        input: &mut dyn BufRead,
        at: &mut Position,
        row: &mut Row,
    ) -> Result<bool, Fault> {
        Ok(self.skip(input, at, row)? && self.fill(row).map(|()| true).map_err(Fault::Malformed)?)
    }

    fn skip(
        &mut self,
        input: &mut dyn BufRead,
        at: &mut Position,
        row: &mut Row,
    ) -> Result<bool, Fault> {
        row.start = *at;
        if !self.has_checksums {
            return read_framed(input, at, &mut self.record);
        }
        if input.fill_buf()?.is_empty() {
            return Ok(false);
        }
        read_counted(input, HEADER_BYTES as u64, &mut self.record)?;
        let len =
            self.record.first_chunk().filter(|_| recognizes(&self.record)).ok_or_else(|| {
                Fault::Broken(
                    "this record's length doesn't match its checksum; copy the file again".into(),
                )
            })?;
        let len = u64::from_le_bytes(*len);
        read_counted(input, len, &mut self.record)?;
        input.read_exact(&mut self.checksum)?;
        at.pass_line(HEADER_BYTES + self.record.len() + self.checksum.len());
        Ok(true)
    }

    fn keys(&mut self) -> Option<&mut Vec<String>> {
        Some(&mut self.keys.met)
    }
}
