//! From a cell to the items of a list.

use gradhive_model::values::{IdHash, spell_category};

use super::number::in_column;
use crate::lists::{self, NoList};
use crate::value::Value;

/// A string may spell a whole list, unless its format writes a list of one that way.
pub(super) fn list_cell(value: Value, keeps_text_whole: bool) -> Value {
    match value {
        Value::Text(text) if !keeps_text_whole => Value::Untyped(text.trim_ascii()),
        other => other,
    }
}

/// The ids in a cell of [`Format::Histories`](crate::format::Format::Histories).
pub(super) fn stored_ids(value: Value) -> impl Iterator<Item = u64> {
    let bytes = if let Value::Pixels(bytes) = value { bytes } else { &[] };
    bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes)
}

/// Calls `visit` on each item of a list, in any of its spellings.
pub(super) fn each_item(
    (value, column): (Value, &str),
    (separator, id_hash): (Option<&[u8]>, IdHash),
    mut visit: impl FnMut(Value) -> Result<(), String>,
) -> Result<(), String> {
    if let (Value::Untyped(text), IdHash::V2) = (value, id_hash)
        && (separator.is_none() || !may_be_an_item(text))
    {
        match lists::bracketed(text, &mut Vec::new()) {
            Ok(Value::List(items)) => return items.iter().try_for_each(visit),
            Err(NoList::Shortened) => return Err(in_column(column, lists::SHORTENED)),
            // What is written for a missing value is no list of one.
            _ if spell_category(text).is_ok_and(|spelt| spelt.is_empty()) => return Ok(()),
            _ => {}
        }
    }
    let mut visit_text = |item: &[u8]| match item.trim_ascii() {
        [] => Ok(()),
        item => visit(Value::Untyped(item)),
    };
    match (value, separator) {
        (Value::Missing, _) => Ok(()),
        (Value::Untyped(text) | Value::Text(text), Some(separator)) => {
            let mut start = 0;
            let mut ends = memchr::memmem::find_iter(text, separator).chain([text.len()]);
            ends.try_for_each(|end| {
                visit_text(&text[std::mem::replace(&mut start, end + separator.len())..end])
            })
        }
        // The first id hash took its items from brackets in this simpler way.
        (Value::Untyped([b'[', inside @ .., b']']), None) if id_hash == IdHash::V1 => {
            let mut quote = None;
            // pandas writes `['a', 'b']`, and NumPy `['a' 'b']`.
            let has_commas =
                inside.contains(&b',') && !inside.contains(&b'\'') && !inside.contains(&b'"');
            let mut items = inside.split(|&byte| match quote {
                Some(open) => quote.take_if(|_| byte == open).is_some(),
                None => {
                    quote = Some(byte).filter(|byte| b"'\"".contains(byte));
                    quote.is_some() || byte == b',' || (!has_commas && byte.is_ascii_whitespace())
                }
            });
            items.try_for_each(visit_text)
        }
        (Value::Untyped(text), None) => text.split(|&byte| byte == b'|').try_for_each(visit_text),
        (Value::Text(text), None) => visit_text(text),
        (Value::List(items), _) => items.iter().try_for_each(|item| match item {
            Value::List(_) if item.scalar().is_err() => {
                Err(in_column(column, "holds a list inside its list; write it as one flat list"))
            }
            _ => visit(item),
        }),
        (Value::Pixels(bytes), _) => {
            bytes.iter().try_for_each(|&byte| visit(Value::Single(byte.into())))
        }
        (single, _) => visit(single),
    }
}

/// Whether brackets may belong to the items of a list that has a separator, as those of `[UNK]` do.
fn may_be_an_item(text: &[u8]) -> bool {
    match text {
        [b'[', initial, ..] => initial.is_ascii_alphabetic() && !text.contains(&b','),
        [initial, ..] => b"({".contains(initial),
        [] => false,
    }
}
