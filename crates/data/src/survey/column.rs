//! Tells whether a column's texts are single values or lists.

use std::collections::HashSet;

use xxhash_rust::xxh3::xxh3_64;

use super::Tally;
use super::joined::Joined;
use crate::lists::{self, NoList, SparseVector};
use crate::value::{Value, is_missing_number};

/// One column, tallied in both ways until it is known which is right.
#[derive(Clone, Debug, Default)]
pub(super) struct ColumnSurvey {
    as_values: Tally,
    /// Only of the values that are lists or look like them.
    as_lists: Tally,
    texts: u64,
    /// The texts like `[1, 2]`, or like one of Spark's sparse vectors.
    bracketed: u64,
    piped: Piped,
    joined: Joined,
    scratch: Vec<u8>,
}

/// The texts like `a|b`.
#[derive(Clone, Debug, Default)]
struct Piped {
    count: u64,
    distinct: HashSet<u64>,
    items: u64,
    distinct_items: HashSet<u64>,
    has_spaces: bool,
}

impl ColumnSurvey {
    pub(super) fn add(&mut self, value: Value, has_text_lists: bool) {
        self.as_values.add(value);
        let text = match value {
            Value::Untyped(text) | Value::Text(text) if has_text_lists => text.trim_ascii(),
            Value::List(_) => return self.as_lists.add(value),
            _ => return,
        };
        if is_missing_number(text) {
            return;
        }
        self.texts += 1;
        if let Some(vector) = SparseVector::read(text) {
            self.bracketed += 1;
            return self.as_lists.add_vector(&vector);
        }
        match lists::bracketed(text, &mut self.scratch) {
            Ok(list) => {
                self.bracketed += 1;
                self.as_lists.add(list);
            }
            // It is refused later, with its line.
            Err(NoList::Shortened) => {
                self.bracketed += 1;
                self.as_lists.is_list = true;
            }
            Err(NoList::Other) if text.contains(&b'|') && str::from_utf8(text).is_ok() => {
                self.piped.add(text);
                self.as_lists.add(lists::piped(text, &mut self.scratch));
            }
            Err(NoList::Other) => self.joined.add(text),
        }
    }

    pub(super) fn declare_shape(&mut self, shape: &[usize]) {
        self.as_values.declare_shape(shape);
    }

    pub(super) fn values(&self) -> u64 {
        self.as_values.values()
    }

    pub(super) fn into_tally(mut self) -> Tally {
        let is_bracketed = self.bracketed > 0 && 10 * self.bracketed >= 9 * self.texts;
        if !is_bracketed && self.piped.count < self.texts {
            // The other texts would be lists of one.
            self.as_lists.is_ragged = true;
        }
        if is_bracketed || self.is_piped() {
            return self.as_lists;
        }
        self.as_values.separator = self.joined.separator(self.texts);
        self.as_values
    }

    /// Whether `a|b` is plainly a list, and not a title with a bar in it, or a key of two parts.
    fn is_piped(&self) -> bool {
        let Piped { count, distinct, items, distinct_items, has_spaces } = &self.piped;
        let items_recur = *items >= 2 * distinct_items.len() as u64;
        // The ids of a large catalogue may not come twice in the first rows.
        let are_many_ids = !has_spaces && *items > 2 * count;
        let is_key_of_two =
            !self.as_lists.is_ragged && *items == 2 * count && 2 * distinct.len() as u64 <= *count;
        *count > 0
            && 10 * count >= self.texts
            && (self.as_lists.is_vector() || are_many_ids || (items_recur && !is_key_of_two))
    }
}

impl Piped {
    fn add(&mut self, text: &[u8]) {
        self.count += 1;
        self.has_spaces |= text.contains(&b' ');
        self.distinct.insert(xxh3_64(text));
        for item in text.split(|&byte| byte == b'|') {
            self.items += 1;
            self.distinct_items.insert(xxh3_64(item.trim_ascii()));
        }
    }
}
