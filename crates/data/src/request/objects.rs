//! A request whose records are JSON objects, like the lines of a JSON Lines file.

use gradhive_core::quoted;
use serde_json::value::RawValue;

use super::{BadRequest, Request, RequestReader, note_other};
use crate::format::jsonl::{Cells, fields, fill};

impl RequestReader {
    /// Takes the `instances`. The fields of the `context` are in each of them too.
    pub fn objects(
        &self,
        context: Option<&RawValue>,
        instances: &[&RawValue],
    ) -> Result<Request, BadRequest> {
        self.check_count(instances.len())?;
        let mut objects = Objects {
            reader: self,
            request: self.empty_request(instances.len()),
            is_shared: vec![false; self.kinds.len()],
            record: 0,
            last_keys: Vec::new(),
            field: 0,
            others: Vec::new(),
        };
        if let Some(context) = context {
            objects.add(context).map_err(|why| BadRequest::Invalid(format!("`context`: {why}")))?;
            objects.is_shared = objects.request.cells.iter().map(|own| !own.is_empty()).collect();
        }
        for (record, instance) in instances.iter().enumerate() {
            objects.record = record;
            let added = objects.add(instance).and_then(|()| objects.check_whole());
            added.map_err(|why| BadRequest::in_record(record, why))?;
        }
        Ok(objects.request)
    }
}

struct Objects<'a> {
    reader: &'a RequestReader,
    request: Request,
    /// For each column, whether the context has it.
    is_shared: Vec<bool>,
    record: usize,
    /// The keys of the last object, each with its column. The next one nearly always has the same.
    last_keys: Vec<(String, Option<usize>)>,
    /// Which of this object's fields is next.
    field: usize,
    /// Keys that are no column of the model.
    others: Vec<String>,
}

impl Objects<'_> {
    fn add(&mut self, json: &RawValue) -> Result<(), String> {
        self.field = 0;
        let object = fields(json.get().as_bytes())
            .map_err(|_| "it is not an object; write it as {\"COLUMN\": VALUE, …}")?;
        fill(self, object, ("", 0))
    }

    fn has(&self, column: usize) -> bool {
        self.is_shared[column] || self.request.cells[column].len() > self.record
    }

    /// A key that is left out is more often a mistake than a missing value, and would quietly
    /// change the score.
    fn check_whole(&mut self) -> Result<(), String> {
        if let Some(column) = self.reader.optional.filter(|&column| !self.has(column)) {
            self.put(column, |_| Ok(()))?;
        }
        let words = ("column", "give every column a value, or null if it has none");
        self.reader.check_whole(|column| !self.has(column), words, &self.others)
    }

    fn column_of(&mut self, key: &str) -> Option<usize> {
        const MOST_KEYS_KEPT: usize = 10_000;
        self.field += 1;
        if let Some((_, column)) =
            self.last_keys.get(self.field - 1).filter(|(last, _)| last == key)
        {
            return *column;
        }
        let column = self.reader.place_of(key);
        if column.is_none() {
            note_other(&mut self.others, key);
        }
        if self.field <= MOST_KEYS_KEPT {
            self.last_keys.truncate(self.field - 1);
            self.last_keys.push((key.to_owned(), column));
        }
        column
    }

    fn put(
        &mut self,
        column: usize,
        fill: impl FnOnce(&mut Vec<u8>) -> Result<(), String>,
    ) -> Result<(), String> {
        let name = || quoted(&self.reader.file.columns[column]);
        if self.has(column) {
            let place = if self.is_shared[column] { "in `context` too" } else { "there twice" };
            return Err(format!("column {} is {place}; keep one", name()));
        }
        let (start, bytes) = (self.request.bytes.len(), &mut self.request.bytes);
        fill(bytes).map_err(|why| format!("column {}: {why}", name()))?;
        self.request.cells[column].push(start..bytes.len());
        Ok(())
    }
}

impl Cells for Objects<'_> {
    fn set(
        &mut self,
        key: &str,
        fill: impl FnOnce(&mut Vec<u8>) -> Result<(), String>,
    ) -> Result<(), String> {
        self.column_of(key).map_or(Ok(()), |column| self.put(column, fill))
    }

    /// An inner object that is null has all its columns missing.
    fn set_null(&mut self, key: &str) -> Result<(), String> {
        if let Some(column) = self.column_of(key) {
            return self.put(column, |_| Ok(()));
        }
        let (reader, outer) = (self.reader, key.trim().to_ascii_lowercase());
        let mut inner = reader.inner_columns.get(&outer).into_iter().flatten();
        inner.try_for_each(|&column| self.put(column, |_| Ok(())))
    }

    fn is_column(&self, key: &str) -> bool {
        self.reader.place_of(key).is_some()
    }

    fn may_hold_columns(&self, key: &str) -> bool {
        self.reader.inner_columns.contains_key(&key.trim().to_ascii_lowercase())
    }
}
