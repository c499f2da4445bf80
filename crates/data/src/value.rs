//! One cell of any format, and its packed form: a tag, then the bytes.

use std::io::Write;

/// A list may nest this deep.
pub(crate) const MAX_DEPTH: usize = 8;

const MISSING_NUMBERS: [&str; 11] =
    ["", "?", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n"];

pub(crate) fn is_missing_number(text: &[u8]) -> bool {
    MISSING_NUMBERS.iter().any(|missing| text.eq_ignore_ascii_case(missing.as_bytes()))
}

/// What a word means if its column holds booleans.
pub(crate) fn boolean_word(text: &[u8]) -> Option<bool> {
    let is_among =
        |words: [&str; 4]| words.iter().any(|word| text.eq_ignore_ascii_case(word.as_bytes()));
    let is_true = is_among(["true", "t", "yes", "y"]);
    (is_true || is_among(["false", "f", "no", "n"])).then_some(is_true)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Value<'a> {
    Missing,
    /// A cell of a format without types, which may be a number too.
    Untyped(&'a [u8]),
    /// A string, or bytes such as a PNG file.
    Text(&'a [u8]),
    /// An integer or a decimal, in digits, so that none is rounded.
    Numeral(&'a [u8]),
    Single(f32),
    Double(f64),
    /// An array of numbers from 0 to 255.
    Pixels(&'a [u8]),
    List(Items<'a>),
    /// The name of a type that no feature can be made from.
    Unusable(&'a [u8]),
}

/// Packed values, each after its length.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Items<'a>(pub &'a [u8]);

impl<'a> Items<'a> {
    #[inline]
    pub(crate) fn next_packed(&mut self) -> Option<&'a [u8]> {
        let (len, rest) = self.0.split_first_chunk()?;
        let (item, rest) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
        self.0 = rest;
        Some(item)
    }

    pub(crate) fn iter(mut self) -> impl Iterator<Item = Value<'a>> + Clone {
        std::iter::from_fn(move || self.next_packed().map(Value::unpack))
    }
}

/// Appends what `fill` writes, after its length.
#[inline]
pub(crate) fn framed<T>(out: &mut Vec<u8>, fill: impl FnOnce(&mut Vec<u8>) -> T) -> T {
    let start = out.len();
    out.extend([0; 4]);
    let outcome = fill(out);
    let len = u32::try_from(out.len() - start - 4).unwrap_or(u32::MAX);
    out[start..start + 4].copy_from_slice(&len.to_le_bytes());
    outcome
}

/// Begins a packed list. Its items follow, each [`framed`].
pub(crate) fn begin_list(out: &mut Vec<u8>) {
    out.push(b'L');
}

pub(crate) fn pack_integer(number: impl itoa::Integer, out: &mut Vec<u8>) {
    Value::Numeral(itoa::Buffer::new().format(number).as_bytes()).pack(out);
}

pub(crate) fn pack_truth(truth: bool, out: &mut Vec<u8>) {
    Value::Text(if truth { b"true" } else { b"false" }).pack(out);
}

impl<'a> Value<'a> {
    #[inline(always)]
    pub(crate) fn pack(self, out: &mut Vec<u8>) {
        let mut put = |tag: u8, bytes: &[u8]| {
            out.push(tag);
            out.extend_from_slice(bytes);
        };
        match self {
            Self::Missing => {}
            Self::Untyped(text) | Self::Text(text) => put(b'T', text),
            Self::Numeral(digits) => put(b'N', digits),
            Self::Single(number) => put(b'S', &number.to_le_bytes()),
            Self::Double(number) => put(b'D', &number.to_le_bytes()),
            Self::Pixels(bytes) => put(b'P', bytes),
            Self::List(items) => put(b'L', items.0),
            Self::Unusable(name) => put(b'U', name),
        }
    }

    #[inline(always)]
    pub(crate) fn unpack(packed: &'a [u8]) -> Self {
        match *packed {
            [b'T', ref text @ ..] => Self::Text(text),
            [b'N', ref digits @ ..] => Self::Numeral(digits),
            [b'S', a, b, c, d] => Self::Single(f32::from_le_bytes([a, b, c, d])),
            [b'D', a, b, c, d, e, f, g, h] => {
                Self::Double(f64::from_le_bytes([a, b, c, d, e, f, g, h]))
            }
            [b'P', ref bytes @ ..] => Self::Pixels(bytes),
            [b'L', ref items @ ..] => Self::List(Items(items)),
            [b'U', ref name @ ..] => Self::Unusable(name),
            _ => Self::Missing,
        }
    }

    /// A list of one is its item, and a list of none is missing: `tf.Example` can't tell them apart.
    pub(crate) fn scalar(self) -> Result<Self, String> {
        match self {
            Self::List(items) => match (items.iter().next(), items.iter().nth(1)) {
                (first, None) => first.map_or(Ok(Self::Missing), Self::scalar),
                _ => Err(
                    "holds a list, where one value is expected; mend the row, or give the feature \
                          `pooling` or `shape` in [features.NAME]"
                        .into(),
                ),
            },
            Self::Pixels(&[byte]) => Ok(Self::Single(byte.into())),
            Self::Pixels(_) => {
                Err("holds an array, where one value is expected; name it in --dense-features"
                    .into())
            }
            Self::Unusable(name) => Err(unusable(&String::from_utf8_lossy(name))),
            single => Ok(single),
        }
    }

    /// Its one spelling as a category or a label: integer 36, text `36` and float 36.0 are the same.
    /// Empty if it is missing.
    #[inline]
    pub(crate) fn token<'b>(self, scratch: &'b mut Vec<u8>) -> Result<&'b [u8], String>
    where
        'a: 'b,
    {
        if let Self::Untyped(text) = self { Ok(text) } else { self.typed_token(scratch) }
    }

    fn typed_token<'b>(self, scratch: &'b mut Vec<u8>) -> Result<&'b [u8], String>
    where
        'a: 'b,
    {
        let number = match self.scalar()? {
            Self::Untyped(text) | Self::Text(text) => return Ok(text.trim_ascii()),
            Self::Numeral(digits) if digits.iter().any(u8::is_ascii_alphabetic) => {
                fast_float2::parse(digits).unwrap_or(f64::NAN)
            }
            Self::Numeral(digits) => return Ok(without_idle_zeros(digits)),
            Self::Single(number) if number.fract() != 0.0 && number.is_finite() => {
                scratch.clear();
                return write!(scratch, "{number}")
                    .map(|()| &scratch[..])
                    .map_err(|e| e.to_string());
            }
            Self::Single(number) => number.into(),
            Self::Double(number) => number,
            _ => f64::NAN,
        };
        scratch.clear();
        if number.fract() == 0.0 && number.abs() < 9e18 {
            scratch.extend_from_slice(itoa::Buffer::new().format(number as i64).as_bytes());
        } else if !number.is_nan() {
            write!(scratch, "{number}").map_err(|e| e.to_string())?;
        }
        Ok(scratch)
    }

    /// For people. Bytes that aren't UTF-8 are in hex.
    pub(crate) fn to_json(self) -> serde_json::Value {
        let text = |bytes: &[u8]| match str::from_utf8(bytes) {
            Ok(text) => text.to_owned(),
            Err(_) => bytes.iter().fold("0x".to_owned(), |hex, byte| hex + &format!("{byte:02x}")),
        };
        match self {
            Self::Missing => serde_json::Value::Null,
            Self::Untyped(bytes) | Self::Text(bytes) => text(bytes).into(),
            Self::Numeral(digits) => {
                serde_json::from_slice(digits).unwrap_or_else(|_| text(digits).into())
            }
            Self::Single(number) => number.to_string().parse::<f64>().ok().into(),
            Self::Double(number) => number.into(),
            Self::Pixels(bytes) => bytes.into(),
            Self::List(items) => items.iter().map(Self::to_json).collect(),
            Self::Unusable(name) => format!("<{}>", text(name)).into(),
        }
    }
}

pub(crate) fn unusable(type_name: &str) -> String {
    format!(
        "is of type {type_name}, which no model can use; use plain values or lists in its place, or train without it"
    )
}

fn without_idle_zeros(digits: &[u8]) -> &[u8] {
    let kept = match digits.iter().position(|&byte| byte == b'.') {
        Some(point) => digits[point + 1..]
            .iter()
            .rposition(|&byte| byte != b'0')
            .map_or(point, |last| point + last + 2),
        None => digits.len(),
    };
    if &digits[..kept] == b"-0" { b"0" } else { &digits[..kept] }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_has_one_spelling_whatever_its_type() {
        use Value::*;
        for (values, expected) in [
            (
                vec![
                    Text(b" 36"),
                    Numeral(b"36"),
                    Numeral(b"36.00"),
                    Numeral(b"3.6e1"),
                    Single(36.0),
                    Double(36.0),
                ],
                "36",
            ),
            (vec![Numeral(b"0.10"), Single(0.1), Double(0.1)], "0.1"),
            (vec![Numeral(b"-0.0"), Single(-0.0), Numeral(b"0")], "0"),
            (vec![Numeral(b"100"), Numeral(b"100.0")], "100"),
            (vec![Missing, Text(b""), Single(f32::NAN), Double(f64::NAN), List(Items(b""))], ""),
            (vec![Text(b"036.0"), Untyped(b"036.0")], "036.0"),
        ] {
            for value in values {
                assert_eq!(value.token(&mut Vec::new()).unwrap(), expected.as_bytes(), "{value:?}");
            }
        }
    }
}
