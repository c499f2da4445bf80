//! Lists and vectors that are written as text.

use crate::value::{self, MAX_DEPTH, Value, framed};

/// What NumPy and Python write in a list for no value.
const NO_VALUE: [&[u8]; 7] = [b"", b"None", b"null", b"NULL", b"nan", b"np.nan", b"<NA>"];

/// Why a text can't be read as a bracketed list.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum NoList {
    /// It is something else.
    Other,
    /// NumPy has written `...` in place of the middle of a long array.
    Shortened,
}

pub(crate) const SHORTENED: &str = "holds an array that NumPy shortened with `...`, so values are lost; \
                                    save it again as Parquet, or call .tolist() on each array first";

/// Reads a list as Python, NumPy, JSON, Spark or PostgreSQL writes it, such as `[1, 'a']`, `[1 2]`,
/// `[np.int64(1)]`, `(1, 2)` or `{1,2}`. It is packed into `out`, which is emptied first.
pub(crate) fn bracketed<'a>(text: &[u8], out: &'a mut Vec<u8>) -> Result<Value<'a>, NoList> {
    if let Some(items) = inside_other_brackets(text) {
        return bracketed(&[b"[", items, b"]"].concat(), out);
    }
    if !text.starts_with(b"[") && !text.starts_with(b"array([") {
        return Err(NoList::Other);
    }
    out.clear();
    let mut reader = ListReader { rest: text, has_commas: text.contains(&b',') };
    reader.item(0, b']', out)?;
    if reader.rest.is_empty() { Ok(Value::unpack(out)) } else { Err(NoList::Other) }
}

/// The items of a tuple, a set or an array of PostgreSQL's. A remark such as `(none)`, an object of
/// JSON's and a vector of Spark's are none of those.
fn inside_other_brackets(text: &[u8]) -> Option<&[u8]> {
    let items = match text {
        [b'(', items @ .., b')'] if items.is_empty() || items.contains(&b',') => items,
        [b'{', items @ .., b'}'] if !items.contains(&b':') => items,
        _ => return None,
    };
    (!items.iter().any(|byte| b"[{|".contains(byte))).then_some(items)
}

/// Reads `a|b|c` as [`bracketed`] reads `[a, b, c]`.
pub(crate) fn piped<'a>(text: &[u8], out: &'a mut Vec<u8>) -> Value<'a> {
    out.clear();
    value::begin_list(out);
    text.split(|&byte| byte == b'|').for_each(|item| framed(out, |out| pack_bare(item, out)));
    Value::unpack(out)
}

struct ListReader<'a> {
    rest: &'a [u8],
    /// If it has none, spaces end its items.
    has_commas: bool,
}

impl<'a> ListReader<'a> {
    /// Packs the next item, which ends before `closing` at the latest.
    fn item(&mut self, depth: usize, closing: u8, out: &mut Vec<u8>) -> Result<(), NoList> {
        let is_call = self.enter_call();
        match self.rest {
            _ if depth > MAX_DEPTH => Err(NoList::Other),
            _ if is_call => {
                self.item(depth + 1, b')', out)?;
                // Passes over any `dtype=…`.
                self.take_until(|byte| byte == b')');
                self.rest = self.rest.strip_prefix(b")").ok_or(NoList::Other)?;
                Ok(())
            }
            [b'[', ..] => self.list(depth, out),
            [b'\'' | b'"', ..] => self.quoted(out),
            _ => {
                let ends_at_space = !self.has_commas;
                let is_end = |byte: u8| {
                    byte == b',' || byte == closing || (ends_at_space && byte.is_ascii_whitespace())
                };
                match self.take_until(is_end).trim_ascii() {
                    b"..." => return Err(NoList::Shortened),
                    bare => pack_bare(bare, out),
                }
                Ok(())
            }
        }
    }

    fn list(&mut self, depth: usize, out: &mut Vec<u8>) -> Result<(), NoList> {
        value::begin_list(out);
        self.rest = &self.rest[1..];
        loop {
            self.rest = self.rest.trim_ascii_start();
            match self.rest {
                [] => return Err(NoList::Other),
                [b']', after @ ..] => {
                    self.rest = after;
                    return Ok(());
                }
                _ => framed(out, |out| self.item(depth + 1, b']', out))?,
            }
            self.rest = self.rest.trim_ascii_start();
            self.rest = self.rest.strip_prefix(b",").unwrap_or(self.rest);
        }
    }

    fn quoted(&mut self, out: &mut Vec<u8>) -> Result<(), NoList> {
        let (quote, mut end) = (self.rest[0], 1);
        while *self.rest.get(end).ok_or(NoList::Other)? != quote {
            end += if self.rest[end] == b'\\' { 2 } else { 1 };
        }
        let inside = &self.rest[1..end];
        self.rest = &self.rest[end + 1..];
        if !inside.contains(&b'\\') {
            Value::Text(inside).pack(out);
            return Ok(());
        }
        // Python's escapes are JSON's, but for its own quote and `\xNN`.
        let mut json = String::from_utf8_lossy(inside).replace("\\x", "\\u00");
        if quote == b'\'' {
            json = json.replace("\\'", "'").replace('"', "\\\"");
        }
        let text = serde_json::from_str::<String>(&format!("\"{json}\""));
        Value::Text(text.as_ref().map_or(inside, String::as_bytes)).pack(out);
        Ok(())
    }

    /// Moves past `np.int64(` or `array(`, if that comes next.
    fn enter_call(&mut self) -> bool {
        if !self.rest.starts_with(b"np.") && !self.rest.starts_with(b"array(") {
            return false;
        }
        let is_name = |byte: &&u8| byte.is_ascii_alphanumeric() || b"._".contains(byte);
        let inside = self.rest[self.rest.iter().take_while(is_name).count()..].strip_prefix(b"(");
        self.rest = inside.unwrap_or(self.rest);
        inside.is_some()
    }

    fn take_until(&mut self, is_end: impl Fn(u8) -> bool) -> &'a [u8] {
        let end = self.rest.iter().position(|&byte| is_end(byte)).unwrap_or(self.rest.len());
        let taken;
        (taken, self.rest) = self.rest.split_at(end);
        taken
    }
}

/// Packs an item that has no quotes.
fn pack_bare(text: &[u8], out: &mut Vec<u8>) {
    let text = text.trim_ascii();
    // `12e5` is likelier to be hexadecimal than a float, which would have a point or a sign.
    let is_code =
        text.iter().any(u8::is_ascii_alphabetic) && !text.iter().any(|b| b".+-".contains(b));
    let value = match text {
        _ if NO_VALUE.contains(&text) => Value::Missing,
        b"np.True_" => Value::Text(b"true"),
        b"np.False_" => Value::Text(b"false"),
        [b'0', b'0'..=b'9', ..] => Value::Text(text),
        _ if !is_code && fast_float2::parse::<f64, _>(text).is_ok() => Value::Numeral(text),
        _ => Value::Text(text),
    };
    value.pack(out);
}

/// The fields of the struct in which Spark ML stores a vector. `type` is 0 if it is sparse.
pub(crate) const VECTOR_FIELDS: [&str; 4] = ["type", "size", "indices", "values"];

/// A sparse vector of Spark ML's. Every format hands one on as the text that Spark writes for it,
/// such as `(4,[0,2],[1.5,2.0])`.
#[derive(Debug, PartialEq)]
pub(crate) struct SparseVector {
    pub size: usize,
    pub entries: Vec<(usize, f64)>,
}

impl SparseVector {
    /// Packs the one whose fields have these texts in JSON.
    pub(crate) fn pack([size, indices, values]: [&str; 3], out: &mut Vec<u8>) {
        Value::Text(format!("({size},{indices},{values})").as_bytes()).pack(out);
    }

    pub(crate) fn read(text: &[u8]) -> Option<Self> {
        let json = [b"[", text.strip_prefix(b"(")?.strip_suffix(b")")?, b"]"].concat();
        let (size, indices, values): (usize, Vec<usize>, Vec<Option<f64>>) =
            serde_json::from_slice(&json).ok()?;
        let is_sound = indices.len() == values.len() && indices.iter().all(|&index| index < size);
        let values = values.into_iter().map(|value| value.unwrap_or(f64::NAN));
        is_sound.then(|| Self { size, entries: indices.into_iter().zip(values).collect() })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(text: &str) -> Result<serde_json::Value, NoList> {
        bracketed(text.as_bytes(), &mut Vec::new()).map(Value::to_json)
    }

    #[test]
    fn each_program_s_spelling_gives_the_same_items() {
        for (expected, spellings) in [
            (
                json!([1, 2]),
                &[
                    "[1, 2]",
                    "[1,2]",
                    "[ 1\n  2]",
                    "[np.int64(1), np.int64(2)]",
                    "array([1, 2], dtype=int32)",
                ][..],
            ),
            (
                json!(["a, b", "it's", null]),
                &[
                    r#"['a, b', "it's", None]"#,
                    r#"["a, b","it\u0027s",null]"#,
                    r"[np.str_('a, b') 'it\'s' nan]",
                ],
            ),
            (json!(["New York", "007", "12e5"]), &["[New York, 007, 12e5]"]),
            (json!([[1.5], []]), &["[[1.5], []]", "[array([1.5]), array([], dtype=float64)]"]),
        ] {
            spellings
                .iter()
                .for_each(|text| assert_eq!(read(text), Ok(expected.clone()), "{text}"));
        }
    }

    #[test]
    fn other_text_is_no_list() {
        for text in ["a", "[a] and [b]", "[0, 10)", "['a]", "['a\\", &"[".repeat(100_000)] {
            assert_eq!(read(text), Err(NoList::Other));
        }
        assert_eq!(read("[0 1 ... 998 999]"), Err(NoList::Shortened));
    }
}
