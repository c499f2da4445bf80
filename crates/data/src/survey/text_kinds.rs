//! Whether a column's texts are all numbers, all dates or all booleans, whatever type the file gives them.

use gradhive_core::settings::DecimalMark;
use gradhive_model::values::{Holds, read_date};

use crate::durations;
use crate::marks::plain_number;
use crate::value::{boolean_word, is_missing_number};

#[derive(Clone, Debug, Default)]
pub(super) struct TextKinds {
    has_numbers: bool,
    has_dates: bool,
    has_words: bool,
    /// Whether a word is neither `true` nor `false`.
    has_other_words: bool,
    /// The first word for false and the first for true, such as `No` and `Yes`.
    boolean_words: [Option<String>; 2],
    /// Whether a word can't mean either.
    has_names: bool,
    /// Some value, such as `007`, is a code however much it looks like a number.
    pub is_padded: bool,
    /// How many digits follow the point in the first number that has a fraction.
    first_decimals: Option<usize>,
    decimals_differ: bool,
    decimals_end_in_zero: bool,
}

impl TextKinds {
    /// Returns the number in `text`, if it has one.
    pub(super) fn add(&mut self, text: &[u8]) -> Option<f64> {
        if is_missing_number(text) {
            return None;
        }
        let text = str::from_utf8(text).unwrap_or_default();
        let number = self.plain(text).or_else(|| marked(text)).or_else(|| durations::of_text(text));
        // One word settles it, and reading dates is slow.
        let is_date = number.is_none() && !self.has_words && read_date(text).is_some();
        self.has_numbers |= number.is_some();
        self.has_dates |= is_date;
        let is_word = number.is_none() && !is_date;
        let is_boolean = ["true", "false"].iter().any(|word| text.eq_ignore_ascii_case(word));
        self.has_words |= is_word;
        self.has_other_words |= is_word && !is_boolean;
        match boolean_word(text.as_bytes()) {
            Some(truth) => {
                self.boolean_words[usize::from(truth)].get_or_insert_with(|| text.to_owned());
            }
            None => self.has_names |= is_word,
        }
        number
    }

    /// The column's words for false and true, if it has nothing else and they aren't just those.
    pub(super) fn booleans(&self) -> Option<[String; 2]> {
        let [Some(no), Some(yes)] = self.boolean_words.clone() else { return None };
        // `F` and `Y`, or `N` and `T`, are more likely to be codes.
        let are_codes = ["fy", "nt"].contains(&&*format!("{no}{yes}").to_lowercase());
        (self.has_other_words && !self.has_names && !are_codes).then_some([no, yes])
    }

    fn plain(&mut self, text: &str) -> Option<f64> {
        let number: f64 = fast_float2::parse(text).ok()?;
        self.is_padded |= matches!(text.as_bytes(), [b'0', b'0'..=b'9', ..]);
        let has_decimals = number.fract() != 0.0 && !text.contains(['e', 'E']);
        if let Some((_, digits)) = text.split_once('.').filter(|_| has_decimals) {
            self.decimals_differ |=
                *self.first_decimals.get_or_insert(digits.len()) != digits.len();
            self.decimals_end_in_zero |= digits.ends_with('0');
        }
        Some(number)
    }

    /// What the column holds, if it has `typed_numbers` beside these texts.
    pub(super) fn holds(&self, typed_numbers: u64) -> Option<Holds> {
        // No program writes the numbers `1.9` and `1.10` in one column, so those are versions.
        let are_codes = self.is_padded || (self.decimals_differ && self.decimals_end_in_zero);
        match (self.has_numbers || typed_numbers > 0, self.has_dates, self.has_words) {
            (true, false, false) if !are_codes => Some(Holds::Numbers),
            (false, true, false) => Some(Holds::Dates),
            (false, false, true) if !self.has_other_words || self.booleans().is_some() => {
                Some(Holds::Booleans)
            }
            _ => None,
        }
    }
}

/// A number with either decimal mark. `$5` and `5%` count too, so that they are refused as numbers
/// with units, and not hashed.
pub(super) fn marked(text: &str) -> Option<f64> {
    if text.contains(|c: char| c.is_ascii_alphabetic() && c != 'e' && c != 'E') {
        return None;
    }
    let bare = text.replace(['$', '€', '£', '%'], "");
    let mut marks = [DecimalMark::Point, DecimalMark::Comma].into_iter();
    marks.find_map(|mark| plain_number(bare.trim().as_bytes(), mark)?.parse().ok())
}
