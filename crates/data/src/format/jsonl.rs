//! JSON Lines: an object on each line. The fields of an inner object are the columns `outer.inner`.

use std::borrow::Cow;
use std::io::BufRead;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::keyed::Keys;
use super::row::read_line;
use super::{Fault, Parser, Position, Row, flat_json};
use crate::lists::{SparseVector, VECTOR_FIELDS};
use crate::value::{self, MAX_DEPTH, Value, framed};

/// Also under a comment or a title, which is then refused as what it is.
pub(super) fn recognizes(text: &[u8]) -> bool {
    let mut lines = text.split(|&byte| byte == b'\n').take(5);
    starts_object(text) || lines.any(|line| starts_object(line) && fields(line).is_ok())
}

fn starts_object(text: &[u8]) -> bool {
    text.trim_ascii_start()
        .strip_prefix(b"{")
        .is_some_and(|rest| matches!(rest.trim_ascii_start(), [b'"' | b'}' | b'\'', ..]))
}

pub(super) fn is_array(text: &[u8]) -> bool {
    text.trim_ascii_start().strip_prefix(b"[").is_some_and(starts_object)
}

/// A JSON string, which is borrowed unless it has escapes.
#[derive(serde::Deserialize)]
pub struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// What takes the values of an object's fields.
pub(crate) trait Cells {
    /// Sets the column of `key`, if it has one, to what `fill` packs.
    fn set(
        &mut self,
        key: &str,
        fill: impl FnOnce(&mut Vec<u8>) -> Result<(), String>,
    ) -> Result<(), String>;

    /// Takes a field whose value is null.
    fn set_null(&mut self, key: &str) -> Result<(), String> {
        self.set(key, |_| Ok(()))
    }

    fn is_column(&self, key: &str) -> bool;

    /// Whether the fields of an object under `key` may be columns.
    fn may_hold_columns(&self, _key: &str) -> bool {
        true
    }
}

impl Cells for (&mut Keys, &mut Row) {
    fn set(
        &mut self,
        key: &str,
        fill: impl FnOnce(&mut Vec<u8>) -> Result<(), String>,
    ) -> Result<(), String> {
        self.0.set(self.1, key, fill)
    }

    fn is_column(&self, key: &str) -> bool {
        self.0.is_column(key)
    }
}

/// An object's fields in order, unparsed, so that numbers keep their digits. It has room for so many.
struct Fields(usize);

impl<'a> Visitor<'a> for Fields {
    type Value = Vec<(Text<'a>, &'a RawValue)>;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<Self::Value, M::Error> {
        let mut fields = Vec::with_capacity(self.0);
        while let Some(field) = map.next_entry()? {
            fields.push(field);
        }
        Ok(fields)
    }
}

pub(crate) fn fields(json: &[u8]) -> serde_json::Result<Vec<(Text<'_>, &RawValue)>> {
    /// A short key, a short value, and the marks around them.
    const FIELD_BYTES: usize = 12;
    fn read<'a>(
        source: impl serde_json::de::Read<'a>,
        len: usize,
    ) -> serde_json::Result<Vec<(Text<'a>, &'a RawValue)>> {
        let mut reader = serde_json::Deserializer::new(source);
        let fields = reader.deserialize_map(Fields((len / FIELD_BYTES).min(256)))?;
        reader.end().map(|()| fields)
    }
    // One check of the whole is far quicker than one of each key and value.
    match str::from_utf8(json) {
        Ok(text) => read(serde_json::de::StrRead::new(text), json.len()),
        Err(_) => read(serde_json::de::SliceRead::new(json), json.len()),
    }
}

fn explained(error: serde_json::Error) -> String {
    let why = error.to_string().replace("at line 1 column", "at byte");
    format!(
        "this is not JSON ({}); write one whole object on each line",
        gradhive_core::printable(&why)
    )
}

/// Python writes `NaN`, which JSON lacks.
pub fn with_nan_as_null(json: &[u8]) -> Vec<u8> {
    let (mut out, mut in_text, mut is_escaped) = (Vec::new(), false, false);
    for &byte in json {
        out.push(byte);
        in_text ^= byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        if !in_text && out.ends_with(b"NaN") {
            out.splice(out.len() - 3.., *b"null");
        }
    }
    out
}

pub(super) fn pack(json: &str, depth: usize, out: &mut Vec<u8>) -> Result<(), String> {
    match json.as_bytes() {
        b"null" => {}
        [b'"', text @ .., b'"'] if !text.contains(&b'\\') => Value::Text(text).pack(out),
        [b'"', ..] => {
            Value::Text(serde_json::from_str::<Text>(json).map_err(explained)?.0.as_bytes())
                .pack(out)
        }
        [b'[', ..] if depth < MAX_DEPTH => {
            value::begin_list(out);
            for item in serde_json::from_str::<Vec<&RawValue>>(json).map_err(explained)? {
                framed(out, |out| pack(item.get(), depth + 1, out))?;
            }
        }
        [b'[' | b'{', ..] => Value::Unusable(b"nested object").pack(out),
        truth @ (b"true" | b"false") => Value::Text(truth).pack(out),
        digits => Value::Numeral(digits).pack(out),
    }
    Ok(())
}

pub(crate) struct Jsonl {
    keys: Keys,
    line: Vec<u8>,
}

impl Jsonl {
    pub(crate) fn new(columns: &[String]) -> Self {
        Self { keys: Keys::new(columns), line: Vec::new() }
    }

    /// Makes `row` the record that a message's `value` is. That may have several lines.
    pub(crate) fn read_value(&mut self, value: &[u8], row: &mut Row) -> Result<(), String> {
        let value = value.strip_prefix(super::BYTE_ORDER_MARK).unwrap_or(value);
        read_object(&mut self.keys, value, row)
            .map_err(|why| why.replace("on each line", "in each record's value, in UTF-8"))
    }
}

/// The [`VECTOR_FIELDS`] of an object that is one of Spark ML's vectors.
fn spark_vector<'a>(object: &[(Text, &'a RawValue)]) -> Option<[&'a str; 4]> {
    let mut found = ["null"; 4];
    for (Text(key), json) in object {
        found[VECTOR_FIELDS.iter().position(|field| field == key)?] = json.get();
    }
    (matches!(found[0], "0" | "1") && found[3].starts_with('[')).then_some(found)
}

/// JSON has no bytes, so TensorFlow Serving's clients write a file such as an image as `{"b64": "…"}`.
fn pack_object(object: &[(Text, &RawValue)], out: &mut Vec<u8>) -> Result<(), String> {
    match object {
        [(Text(key), json)] if key == "b64" => {
            let text = serde_json::from_str::<Text>(json.get()).ok();
            let bytes = text.and_then(|text| BASE64_STANDARD.decode(&*text.0).ok());
            Value::Text(&bytes.ok_or("a `b64` value is not base64 text; mend it")?).pack(out);
        }
        _ => Value::Unusable(b"nested object").pack(out),
    }
    Ok(())
}

/// Gives each field of `object` to `cells`. Its name follows the `prefix` of those that it is inside.
pub(crate) fn fill(
    cells: &mut impl Cells,
    object: Vec<(Text, &RawValue)>,
    (prefix, depth): (&str, usize),
) -> Result<(), String> {
    for (Text(key), json) in object {
        let key = if prefix.is_empty() { key } else { format!("{prefix}.{key}").into() };
        match json.get() {
            inner if inner.starts_with('{') && depth < MAX_DEPTH => {
                let object = fields(inner.as_bytes()).map_err(explained)?;
                match spark_vector(&object) {
                    Some(["1", _, _, values]) => cells.set(&key, |out| pack(values, 0, out))?,
                    Some([_, parts @ ..]) => cells.set(&key, |out| {
                        SparseVector::pack(parts, out);
                        Ok(())
                    })?,
                    // An object where a value is wanted must not pass for a missing one.
                    None if cells.is_column(&key) => {
                        cells.set(&key, |out| pack_object(&object, out))?
                    }
                    None => {}
                }
                if cells.may_hold_columns(&key) {
                    fill(cells, object, (&key, depth + 1))?;
                }
            }
            "null" => cells.set_null(&key)?,
            json => cells.set(&key, |out| pack(json, 0, out))?,
        }
    }
    Ok(())
}

/// Makes `row` the record that `json` is.
#[inline]
fn read_object(keys: &mut Keys, bytes: &[u8], row: &mut Row) -> Result<(), String> {
    let (json, mended);
    json = bytes.trim_ascii();
    keys.begin(row, row.start);
    // While keys are being found, a line that turns out to be malformed must add none.
    let text = str::from_utf8(json).ok().filter(|_| keys.has_columns());
    let set = |key, value: Value| {
        let pack = |out: &mut Vec<u8>| {
            value.pack(out);
            Ok(())
        };
        keys.set(row, key, pack).ok()
    };
    if text.and_then(|line| flat_json::each_field(line, set)).is_some() {
        return Ok(());
    }
    let object = match fields(json) {
        Ok(object) => object,
        Err(error) => {
            mended = with_nan_as_null(json);
            fields(&mended).map_err(|_| explained(error))?
        }
    };
    keys.begin(row, row.start);
    fill(&mut (keys, row), object, ("", 0))
}

impl Parser for Jsonl {
    fn next(
        &mut self,
        input: &mut dyn BufRead,
        at: &mut Position,
        row: &mut Row,
    ) -> Result<bool, Fault> {
        while self.skip(input, at, row)? {
            let line = self.line.strip_prefix(super::BYTE_ORDER_MARK).unwrap_or(&self.line);
            if !line.trim_ascii().is_empty() {
                return read_object(&mut self.keys, line, row)
                    .map(|()| true)
                    .map_err(Fault::Malformed);
            }
        }
        Ok(false)
    }

    fn skip(
        &mut self,
        input: &mut dyn BufRead,
        at: &mut Position,
        row: &mut Row,
    ) -> Result<bool, Fault> {
        row.start = *at;
        read_line(input, at, &mut self.line)
    }

    fn keys(&mut self) -> Option<&mut Vec<String>> {
        Some(&mut self.keys.met)
    }
}
