//! The one spelling of a category, which is what the id hash `xxh3-v2` hashes.
//!
//! Stored models depend on these exact rules, so a change needs a new version of the hash.

use std::borrow::Cow;

use icu_normalizer::ComposingNormalizerBorrowed;

use crate::dates;

/// From here on, a 64-bit float can't hold every whole number.
const FIRST_INEXACT_DOUBLE: f64 = (1u64 << 53) as f64;

/// What pandas, Spark, databases and spreadsheets write for no value. `NA` and `None` are not
/// among them, because they are also ordinary names.
const MISSING: [&str; 8] = ["nan", "NaN", "NaT", "<NA>", "null", "NULL", "\\N", "#N/A"];

/// The booleans and the words for a missing value begin with these, or with a mark.
const WORD_INITIALS: [u8; 8] = *b"tTfFnN<\\";

/// Spreadsheets and web pages put these in place of spaces.
const NO_BREAK_SPACES: [char; 2] = ['\u{a0}', '\u{202f}'];

/// A number that was written as a float, and is too large for one to have kept all its digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InexactFloat;

/// Whether `text` is plainly its own spelling, as most ids are. This runs on every cell, so it
/// looks at eight bytes at a time, and may say no to a text that would stay as it is.
#[inline(always)]
pub fn is_plain(text: &[u8]) -> bool {
    const EACH: u64 = u64::from_le_bytes([1; 8]);
    // The top bit of a byte ends up set if the byte is beyond ASCII, below `0`, or a colon.
    let marks = |word: u64| {
        word | word.wrapping_sub(EACH * 0x30) | (word ^ (EACH * 0x3a)).wrapping_sub(EACH)
    };
    let found = match (text, text.last_chunk::<8>()) {
        (_, Some(&last)) => {
            let words = text.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
            words.fold(marks(u64::from_le_bytes(last)), |found, word| found | marks(word))
        }
        ([], _) => return false,
        (&[first, ..], _) if first > b'9' && WORD_INITIALS.contains(&first) => return false,
        (&[a, b, c, d, ..], _) => {
            let [e, f, g, h] = *text.last_chunk().unwrap_or(&[0; 4]);
            marks(u64::from_le_bytes([a, b, c, d, e, f, g, h]))
        }
        (&[first, ..], _) => {
            let (middle, last) = (text[text.len() / 2], text[text.len() - 1]);
            marks(u64::from_le_bytes([first, middle, last, last, last, last, last, last]))
        }
    };
    found & (EACH * 0x80) == 0
}

/// The one spelling of `text`, which is empty for a missing value. Bytes that aren't text, such
/// as a binary UUID, stay as they are.
pub fn spell_category(text: &[u8]) -> Result<Cow<'_, [u8]>, InexactFloat> {
    let Ok(text) = str::from_utf8(text) else { return Ok(text.into()) };
    Ok(match spell_text(text.trim())? {
        Cow::Borrowed(text) => text.as_bytes().into(),
        Cow::Owned(text) => text.into_bytes().into(),
    })
}

fn spell_text(text: &str) -> Result<Cow<'_, str>, InexactFloat> {
    Ok(if text.contains(NO_BREAK_SPACES) {
        spell_text(&text.replace(NO_BREAK_SPACES, " "))?.into_owned().into()
    } else if !text.is_ascii() {
        ComposingNormalizerBorrowed::new_nfc().normalize(text)
    } else if MISSING.contains(&text) {
        "".into()
    } else if text.eq_ignore_ascii_case("true") {
        "1".into()
    } else if text.eq_ignore_ascii_case("false") {
        "0".into()
    } else if let Some(number) = float(text) {
        spell_float(number)?.into()
    } else {
        dates::read(text)
            .and_then(|date| date.certain())
            .map_or(text.into(), |moment| moment.to_string().into())
    })
}

/// The one spelling of a float: its shortest digits, with no exponent, and no point if it is whole.
pub fn spell_float(number: f64) -> Result<String, InexactFloat> {
    match number {
        _ if number.is_nan() => Ok(String::new()),
        _ if number.is_finite() && number.abs() >= FIRST_INEXACT_DOUBLE => Err(InexactFloat),
        // Adding zero turns -0 into 0.
        _ => Ok((number + 0.0).to_string()),
    }
}

/// The number in `36.0`, `3.6E1` or `1e+05`, which are how programs write floats. `007.0` is a
/// code, `12e5` may be hexadecimal, and `1.10` may be a version, so none of those is one.
fn float(text: &str) -> Option<f64> {
    let is_digits = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    let unsigned = text.strip_prefix('-').unwrap_or(text);
    let (mantissa, exponent) = split(unsigned, &['e', 'E']);
    let (whole, fraction) = split(mantissa, &['.']);
    let is_float = match (fraction, exponent) {
        (Some(fraction), None) => fraction.bytes().all(|byte| byte == b'0'),
        (Some(fraction), Some(_)) => is_digits(fraction),
        (None, exponent) => whole.len() == 1 && exponent?.starts_with(['+', '-']),
    };
    let is_padded = whole.len() > 1 && whole.starts_with('0');
    (is_float && !whole.is_empty() && is_digits(whole) && !is_padded).then(|| text.parse().ok())?
}

fn split<'a>(text: &'a str, marks: &[char]) -> (&'a str, Option<&'a str>) {
    text.split_once(marks).map_or((text, None), |(before, after)| (before, Some(after)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spelt(text: &str) -> String {
        spell_text(text).unwrap().into_owned()
    }

    #[test]
    fn the_spellings_of_one_value_become_one() {
        for (expected, spellings) in [
            ("36", &["36", "36.0", "36.", "36.000", "3.6E1", "3.6e+01"][..]),
            ("100000", &["1e+05", "1.0E5"]),
            ("0.00001", &["1e-05", "1.0E-5"]),
            ("0", &["-0.0", "false", "False", "FALSE"]),
            ("1", &["1.0", "true", "True", "TRUE"]),
            ("", &["nan", "NaN", "NaT", "<NA>", "NULL", "\\N"]),
            ("New York", &["New\u{a0}York"]),
            ("caf\u{e9}", &["caf\u{e9}", "cafe\u{301}"]),
            ("2026-01-31", &["2026-01-31 00:00:00", "31/01/2026", "Jan 31, 2026"]),
        ] {
            spellings.iter().for_each(|text| assert_eq!(spelt(text), expected, "{text}"));
        }
    }

    #[test]
    fn values_that_only_look_alike_stay_apart() {
        for text in [
            "007",
            "007.0",
            "12e5",
            "68e10123",
            "1.10",
            "NA",
            "None",
            "Nan",
            "01/02/2026",
            "1-2-3",
            "x\u{b2}",
            "9007199254740993",
        ] {
            assert_eq!(spelt(text), text);
        }
    }

    #[test]
    fn a_text_that_passes_for_plain_is_its_own_spelling() {
        use gradhive_core::random::{Purpose, Rng};

        let pieces = [
            "1", "20", "2026", "e", "ab", ".0", "-", "+", ":", " ", "e\u{301}", "true", "NaN",
            "<NA>", "\\N",
        ];
        let (mut rng, mut plain) = (Rng::new(1, Purpose::WindowOrder, &[]), 0);
        for _ in 0..20_000 {
            let text: String =
                (0..=rng.below(6)).map(|_| pieces[rng.below(pieces.len())]).collect();
            if is_plain(text.as_bytes()) {
                plain += 1;
                assert_eq!(spell_category(text.as_bytes()).unwrap(), text.as_bytes(), "{text}");
            }
        }
        assert!(plain > 1000 && is_plain(b"68fd1e64") && is_plain(b"7"));
    }

    #[test]
    fn a_float_that_may_have_lost_digits_is_refused() {
        assert_eq!(spelt("9007199254740991.0"), "9007199254740991");
        for text in ["9007199254740992.0", "1.2345678901234567e+18", "-1e+16"] {
            assert_eq!(spell_text(text), Err(InexactFloat), "{text}");
        }
    }
}
