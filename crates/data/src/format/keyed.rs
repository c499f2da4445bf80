//! What JSON Lines and `tf.Example` share: each record names its fields, and may leave any out.

use std::collections::{HashMap, HashSet};

use gradhive_core::quoted;

use super::{Position, Row};

/// Of distinct keys. Records that use ids as keys would otherwise have no end of them.
const MAX_KEYS: usize = 100_000;

#[derive(Default)]
struct Known {
    key: String,
    column: Option<usize>,
    /// The place of the key that came after it last time. That most often comes again, and a comparison
    /// is far quicker than a hash.
    next: usize,
}

pub(super) struct Keys {
    columns: Vec<String>,
    /// Each key met, with its place in `known`.
    places: HashMap<String, usize>,
    /// The first stands for the start of a record, and for any key beyond the limit.
    known: Vec<Known>,
    /// The place in `known` of the record's last key.
    last: usize,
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
            known: vec![Known::default()],
            last: 0,
            given: Vec::new(),
            met: Vec::new(),
            previous: None,
        }
    }

    /// Begins a record with every value missing.
    pub(super) fn begin(&mut self, row: &mut Row, start: Position) {
        row.clear_cells(start, self.columns.len());
        (self.previous, self.last) = (None, 0);
        self.given.clear();
        self.given.resize(self.columns.len(), false);
    }

    /// The column of the record's next `key`, which is not the one that was expected.
    #[inline(never)]
    fn look_up(&mut self, key: &str) -> Option<usize> {
        let place = match self.places.get(key) {
            Some(&place) => place,
            None => {
                let column = super::position_of(self.columns.iter(), key.trim());
                if self.places.len() == MAX_KEYS {
                    self.last = 0;
                    return column;
                }
                let first = if self.columns.is_empty() { 0 } else { self.met.len() };
                let previous = self.previous.as_ref();
                let before = previous.and_then(|key| self.met.iter().rposition(|met| met == key));
                self.met.insert(before.map_or(first, |at| at + 1), key.trim().to_owned());
                self.places.insert(key.to_owned(), self.known.len());
                self.known.push(Known { key: key.to_owned(), column, next: 0 });
                self.known.len() - 1
            }
        };
        self.known[std::mem::replace(&mut self.last, place)].next = place;
        self.known[place].column
    }

    /// Sets the column of `key`, if it has one, to what `fill` packs.
    #[inline]
    pub(super) fn set(
        &mut self,
        row: &mut Row,
        key: &str,
        fill: impl FnOnce(&mut Vec<u8>) -> Result<(), String>,
    ) -> Result<(), String> {
        let expected = self.known[self.last].next;
        let place = if expected != 0 && self.known[expected].key == key {
            self.last = expected;
            self.known[expected].column
        } else {
            self.look_up(key)
        };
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
        row.set_with(column, fill)
    }

    pub(super) fn has_columns(&self) -> bool {
        !self.columns.is_empty()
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
