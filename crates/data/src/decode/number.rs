//! From a cell to a number.

use std::borrow::Cow;

use gradhive_core::quoted;
use gradhive_core::settings::DecimalMark;

use crate::conventions::{Conventions, Rules};
use crate::durations;
use crate::marks::plain_number;
use crate::value::{Value, is_missing_number};

#[cold]
pub(crate) fn in_column(column: &str, why: &str) -> String {
    format!("column {} {why}", quoted(column))
}

/// Reads the numbers of one file.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Numbers {
    mark: Option<DecimalMark>,
    rules: Rules,
}

impl Numbers {
    /// For numbers that a program wrote for another.
    pub(crate) const PLAIN: Self = Self { mark: None, rules: Rules::Current };

    pub(crate) fn of(conventions: &Conventions) -> Self {
        Self { mark: conventions.decimal_mark, rules: conventions.rules }
    }

    /// Thousands marks, `<NA>` and `NaT`. To a resumed job from before format 3, they make bad records.
    fn reads_new_spellings(self) -> bool {
        self.rules != Rules::StoredJob
    }

    fn has_commas(self) -> bool {
        self.mark == Some(DecimalMark::Comma)
    }

    /// The number in `text`, if it is of the commonest and simplest kind.
    #[inline(always)]
    pub(super) fn short(self, text: &[u8]) -> Option<f64> {
        if self.has_commas() { None } else { short_decimal(text) }
    }

    /// A cell's number, which float32 can hold. NaN if it is missing.
    #[inline(always)]
    pub(crate) fn read(self, value: Value, column: &str) -> Result<f64, String> {
        match value {
            Value::Single(number) if !number.is_infinite() => Ok(number.into()),
            Value::Double(number) if !(number as f32).is_infinite() => Ok(number),
            Value::Numeral(digits) => {
                short_decimal(digits).map_or_else(|| self.read_any(value, column), Ok)
            }
            _ => self.read_any(value, column),
        }
    }

    fn read_any(self, value: Value, column: &str) -> Result<f64, String> {
        let number = match value {
            Value::Untyped(text) => self.read_text(text, column)?,
            Value::Numeral(digits) => Self::PLAIN.read_text(digits, column)?,
            Value::Text(text) => self.read_text(text.trim_ascii(), column)?,
            Value::Single(number) => number.into(),
            Value::Double(number) => number,
            Value::Missing => f64::NAN,
            other => {
                return self.read(other.scalar().map_err(|why| in_column(column, &why))?, column);
            }
        };
        if (number as f32).is_infinite() {
            let why = format!("holds {number:e}, which is not a finite float32; mend the row");
            return Err(in_column(column, &why));
        }
        Ok(number)
    }

    /// `text` with a decimal point and no thousands marks, if it is a number.
    pub(crate) fn plain(self, text: &[u8]) -> Option<Cow<'_, [u8]>> {
        if !self.has_commas() && fast_float2::parse(text).is_ok_and(f64::is_finite) {
            return Some(text.into());
        }
        let duration = str::from_utf8(text).ok().and_then(durations::of_text);
        if let Some(milliseconds) = duration.filter(|_| self.rules == Rules::Current) {
            return Some(milliseconds.to_string().into_bytes().into());
        }
        let mark = self.mark.or((!text.contains(&b',')).then_some(DecimalMark::Point))?;
        let plain = plain_number(text, mark)?;
        (self.reads_new_spellings() || !text.ends_with(b"-") && plain.len() == text.len())
            .then(|| plain.into_bytes().into())
    }

    #[inline]
    fn read_text(self, text: &[u8], column: &str) -> Result<f64, String> {
        let usual = || parse(text).filter(|_| !self.has_commas());
        match self.short(text).or_else(usual).or_else(|| parse(&self.plain(text)?)) {
            Some(number) => Ok(number),
            None if !self.reads_new_spellings()
                && [&b"<na>"[..], b"nat"].contains(&&text.to_ascii_lowercase()[..]) =>
            {
                Err(self.not_a_number(text, column))
            }
            None if is_missing_number(text) || text.eq_ignore_ascii_case(b"-nan") => Ok(f64::NAN),
            None if text.eq_ignore_ascii_case(b"true") => Ok(1.0),
            None if text.eq_ignore_ascii_case(b"false") => Ok(0.0),
            None => Err(self.not_a_number(text, column)),
        }
    }

    #[cold]
    fn not_a_number(self, text: &[u8], column: &str) -> String {
        let is_number = |mark| plain_number(text, mark).is_some();
        let (shown, column) = (quoted(&String::from_utf8_lossy(text)), quoted(column));
        let overflows = fast_float2::parse(text).is_ok_and(f64::is_infinite);
        let problem = match self.mark {
            _ if overflows && text.iter().any(u8::is_ascii_digit) => {
                "is not a finite float32; mend the row"
            }
            Some(DecimalMark::Comma) if is_number(DecimalMark::Point) => {
                "has a decimal point, but this file's numbers have decimal commas; write them all one way"
            }
            Some(DecimalMark::Point) if is_number(DecimalMark::Comma) => {
                "has a decimal comma, but this file's numbers have decimal points; write them all one way"
            }
            None if is_number(DecimalMark::Point) || is_number(DecimalMark::Comma) => {
                "has a thousands mark or a decimal comma; give --decimal-mark point or --decimal-mark comma"
            }
            _ if text.iter().any(u8::is_ascii_digit) => {
                "is not a finite number; write numbers with no units, or train with the column in --sparse-features"
            }
            _ => {
                "is not a finite number; mend the row, or train with the column in --sparse-features"
            }
        };
        format!("{shown} in column {column} {problem}")
    }
}

/// A finite number, which narrows to just the float32 that its text is nearest to.
#[inline]
fn parse(text: &[u8]) -> Option<f64> {
    const HALFWAY: u64 = 1 << 28;
    let number = fast_float2::parse(text).ok().filter(|number: &f64| number.is_finite())?;
    if number.to_bits() % (2 * HALFWAY) != HALFWAY {
        return Some(number);
    }
    // It has been rounded to halfway between two float32s, and the text decides between them.
    Some(match fast_float2::parse::<f32, _>(text).ok()?.total_cmp(&(number as f32)) {
        std::cmp::Ordering::Less => number.next_down(),
        std::cmp::Ordering::Equal => number,
        std::cmp::Ordering::Greater => number.next_up(),
    })
}

/// Up to seven digits, perhaps with a point, as most cells are. The digits and the power of ten are
/// both exact, so their quotient is rounded as a full parser would round it.
#[inline(always)]
fn short_decimal(text: &[u8]) -> Option<f64> {
    const POWERS: [f64; 7] = [1.0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6];
    if !(1..=POWERS.len()).contains(&text.len()) || text == b"." {
        return None;
    }
    let (mut digits, mut decimals) = (0, None);
    for (at, &byte) in text.iter().enumerate() {
        match byte {
            b'0'..=b'9' => digits = 10 * digits + i32::from(byte - b'0'),
            b'.' if decimals.is_none() => decimals = Some(text.len() - 1 - at),
            _ => return None,
        }
    }
    Some(f64::from(digits) / POWERS[decimals.unwrap_or(0)])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_narrow_to_the_bits_that_the_standard_parser_gives() {
        let odd = [
            "",
            ".",
            "1.2.",
            "-1",
            "1e3",
            "5.",
            ".5",
            "9999999",
            "16777217",
            "16777217.000000001",
            "7.038531e-26",
        ];
        let points = (0..1_000_000).step_by(7).map(|number| {
            let mut text = number.to_string();
            text.insert(number % (text.len() + 1), '.');
            text
        });
        for text in points.chain(odd.map(String::from)) {
            let found = Numbers::PLAIN.read_text(text.as_bytes(), "x").ok();
            let found = found.filter(|number| !number.is_nan()).map(|number| number as f32);
            assert_eq!(found, text.parse().ok(), "{text}");
        }
    }
}
