//! What JSON Lines and `tf.Example` share: each record names its fields, and may leave any out.

use std::collections::{HashMap, HashSet};

use gradhive_core::quoted;

use super::{Position, Row};

/// Of distinct keys. Records that use ids as keys would otherwise have no end of them.
const MAX_KEYS: usize = 100_000;

pub(super) struct Keys {
    columns: Vec<String>,
    /// Each key met, with its column.
    places: HashMap<String, Option<usize>>,
    /// The columns that this record has given.
    given: Vec<bool>,
    /// Each after the key that it first followed, so that a record which leaves some out doesn't change their order.
    pub met: Vec<String>,
    /// The record's key before this one, while there are no columns and the keys are being found.
    previous: Option<String>,
}

impl Keys {
    pub(super) fn new(columns: &[String]) -> Self {
        Self {
            columns: columns.to_vec(),
            places: HashMap::new(),
            given: Vec::new(),
            met: Vec::new(),
            previous: None,
        }
    }

    /// Begins a record with every value missing.
    pub(super) fn begin(&mut self, row: &mut Row, start: Position) {
        row.clear(start, true);
        row.cells.resize(self.columns.len(), 0..0);
        self.previous = None;
        self.given.clear();
        self.given.resize(self.columns.len(), false);
    }

    /// Sets the column of `key`, if it has one, to what `fill` packs.
    pub(super) fn set(
        &mut self,
        row: &mut Row,
        key: &str,
        fill: impl FnOnce(&mut Vec<u8>) -> Result<(), String>,
    ) -> Result<(), String> {
        let place = self.places.get(key).copied().unwrap_or_else(|| {
            let place = super::position_of(self.columns.iter(), key.trim());
            if self.places.len() < MAX_KEYS {
                self.places.insert(key.to_owned(), place);
                let first = if self.columns.is_empty() { 0 } else { self.met.len() };
                let previous = self.previous.as_ref();
                let before = previous.and_then(|key| self.met.iter().rposition(|met| met == key));
                self.met.insert(before.map_or(first, |at| at + 1), key.trim().to_owned());
            }
            place
        });
        if self.columns.is_empty() {
            key.trim().clone_into(self.previous.get_or_insert_default());
        }
        let Some(column) = place else { return Ok(()) };
        if std::mem::replace(&mut self.given[column], true) {
            return Err(format!(
                "{} comes twice, in this letter case or another; keep one",
                quoted(key)
            ));
        }
        row.push_with(fill)?;
        row.cells.swap_remove(column);
        Ok(())
    }

    pub(super) fn is_column(&self, key: &str) -> bool {
        super::position_of(self.columns.iter(), key.trim()).is_some()
    }
}

/// Adds the `names` that `columns` lacks in any letter case.
pub(super) fn unite(columns: &mut Vec<String>, names: &[String]) {
    let known: HashSet<String> = columns.iter().map(|name| name.to_ascii_lowercase()).collect();
    columns
        .extend(names.iter().filter(|name| !known.contains(&name.to_ascii_lowercase())).cloned());
}
