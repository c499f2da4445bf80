//! From a cell to the one spelling of its category, which is the text that is hashed.

use std::borrow::Cow;

use chrono::{DateTime, NaiveDate};
use gradhive_core::quoted;
use gradhive_core::settings::DateOrder;
use gradhive_model::values::{
    DateText, Holds, IdHash, InexactFloat, Recipe, is_plain, read_date, spell_category, spell_float,
};

use super::number::Numbers;
use crate::conventions::Conventions;
use crate::value::{Value, boolean_word, is_missing_number};

/// From here on, a 32-bit float can't hold every whole number.
const FIRST_INEXACT_SINGLE: f32 = (1 << 24) as f32;

/// Spells the values of one feature in one file.
#[derive(Debug)]
pub(super) struct Speller {
    id_hash: IdHash,
    holds: Option<Holds>,
    /// The spellings of false and true. They are the training data's own, so that a plugin's
    /// `value_id` of the word gives the feature's id.
    booleans: [Vec<u8>; 2],
    /// A plain text that begins with a later byte may need respelling: any word among numbers,
    /// and anything at all among dates or booleans.
    last_plain_initial: u8,
    numbers: Numbers,
    date_order: Option<DateOrder>,
    has_days_in_milliseconds: bool,
    /// The column is a number too, so a huge float in it is a measurement, and no damaged id.
    pub is_also_dense: bool,
}

impl Speller {
    pub(super) fn new(id_hash: IdHash, recipe: &Recipe, conventions: &Conventions) -> Self {
        let holds = recipe.holds;
        let words = recipe.booleans.clone().unwrap_or(["0", "1"].map(String::from));
        let booleans = words.map(|word| spell_category(word.as_bytes()).unwrap_or_default().into());
        let (numbers, date_order) = (Numbers::of(conventions), conventions.date_order);
        let last_plain_initial = match holds {
            None => u8::MAX,
            Some(Holds::Numbers) => b'9',
            Some(_) => 0,
        };
        Self {
            id_hash,
            holds,
            booleans,
            last_plain_initial,
            numbers,
            date_order,
            has_days_in_milliseconds: conventions.has_days_in_milliseconds,
            is_also_dense: false,
        }
    }

    /// Whether `text` is surely its own spelling.
    #[inline(always)]
    pub(super) fn is_canonical(&self, text: &[u8]) -> bool {
        (is_plain(text) && text[0] <= self.last_plain_initial)
            || (self.holds == Some(Holds::Booleans) && self.booleans.iter().any(|own| own == text))
    }

    /// Whether any text of digits alone passes [`Self::is_canonical`].
    pub(super) fn keeps_digits(&self) -> bool {
        self.last_plain_initial >= b'9'
    }

    /// Empty if the value is missing. An error ends a sentence about the column.
    pub(super) fn spell<'a>(
        &'a self,
        value: Value<'a>,
        scratch: &'a mut Vec<u8>,
    ) -> Result<Cow<'a, [u8]>, String> {
        let text = value.token(scratch)?;
        if self.id_hash == IdHash::V1 {
            return Ok(text.into());
        }
        let spelt = match self.holds {
            _ if is_inexact(value.scalar()?) => Err(InexactFloat),
            _ if self.is_canonical(text) => Ok(text.into()),
            Some(_) if is_missing_number(text) => Ok(Cow::default()),
            Some(Holds::Numbers) => self.spell_number(value, text),
            Some(Holds::Dates) => match self.date_in(text) {
                Some(date) => return self.spell_date(text, date).map(Cow::Owned),
                None => spell_category(text),
            },
            Some(Holds::Booleans) => self.spell_boolean(text),
            _ => spell_category(text),
        };
        match spelt {
            Ok(spelt) => Ok(spelt),
            Err(InexactFloat) if self.is_also_dense => Ok(text.into()),
            Err(InexactFloat) => Err(format!(
                "holds the id {} as a float, which is too large to have kept all its digits; \
                 save the ids again as integers or text, from data that has them whole",
                quoted(&String::from_utf8_lossy(text))
            )),
        }
    }

    fn spell_boolean<'a>(&'a self, text: &'a [u8]) -> Result<Cow<'a, [u8]>, InexactFloat> {
        let spelt = spell_category(text)?;
        let truth = match &*spelt {
            b"0" => Some(false),
            b"1" => Some(true),
            word => boolean_word(word),
        };
        Ok(truth.map_or(spelt, |truth| Cow::from(&self.booleans[usize::from(truth)])))
    }

    fn spell_number<'a>(
        &self,
        value: Value,
        text: &'a [u8],
    ) -> Result<Cow<'a, [u8]>, InexactFloat> {
        let is_written = matches!(value, Value::Untyped(_) | Value::Text(_));
        let is_padded = matches!(text, [b'0', b'0'..=b'9', ..]);
        let plain = (is_written && !is_padded).then(|| self.numbers.plain(text)).flatten();
        let Some(plain) = plain else { return spell_category(text) };
        let plain = plain.strip_prefix(b"+").unwrap_or(&plain);
        // A whole number keeps all its digits, however many it has.
        let is_whole = plain.iter().all(|&byte| byte.is_ascii_digit() || byte == b'-');
        Ok(match fast_float2::parse(plain) {
            Ok(number) if !is_whole => spell_float(number)?.into_bytes().into(),
            _ => plain.to_owned().into(),
        })
    }

    fn date_in(&self, text: &[u8]) -> Option<DateText> {
        let day = self.has_days_in_milliseconds.then(|| day_in_milliseconds(text));
        day.flatten().or_else(|| date_in(text))
    }

    fn spell_date(&self, text: &[u8], date: DateText) -> Result<Vec<u8>, String> {
        match (date.in_order(self.date_order), self.date_order) {
            (Some(moment), _) => Ok(moment.to_string().into_bytes()),
            (None, None) => Err(two_dates(text, date)),
            (None, Some(order)) => Err(format!(
                "holds {}, but its dates have the {} first; write them all one way, or check --date-order",
                quoted(&String::from_utf8_lossy(text)),
                if order == DateOrder::Dmy { "day" } else { "month" }
            )),
        }
    }
}

/// Whether a value whose type is a float is too large for that to have kept all of an id's digits.
fn is_inexact(value: Value) -> bool {
    match value {
        Value::Single(number) => number.is_finite() && number.abs() >= FIRST_INEXACT_SINGLE,
        Value::Double(number) => number.abs() > 1e15 && spell_float(number).is_err(),
        // JSON's floats look like this, and Parquet's decimals, which are exact, hardly ever do.
        Value::Numeral(digits)
            if digits.ends_with(b".0") || digits.iter().any(u8::is_ascii_alphabetic) =>
        {
            fast_float2::parse(digits).is_ok_and(|number| is_inexact(Value::Double(number)))
        }
        _ => false,
    }
}

/// The date in a column that is known to hold dates. There it may also be written as `20260131`,
/// or as the seconds or milliseconds since 1970, which is how pandas writes JSON.
pub(crate) fn date_in(text: &[u8]) -> Option<DateText> {
    let text = str::from_utf8(text).ok()?;
    let Ok(number) = text.parse::<i64>() else { return read_date(text) };
    let moment = match text.trim_start_matches('-').len() {
        8 => NaiveDate::parse_from_str(text, "%Y%m%d").ok()?.into(),
        9..=10 => DateTime::from_timestamp(number, 0)?.naive_utc(),
        11..=13 => DateTime::from_timestamp_millis(number)?.naive_utc(),
        _ => return None,
    };
    Some(moment.into())
}

/// The date, if `text` counts the milliseconds from 1970 to a midnight.
pub(crate) fn day_in_milliseconds(text: &[u8]) -> Option<DateText> {
    let count: i64 = str::from_utf8(text).ok()?.parse().ok()?;
    let moment = DateTime::from_timestamp_millis(count).filter(|_| count % 86_400_000 == 0)?;
    Some(moment.naive_utc().into())
}

/// What is wrong with a date that has two readings. It ends a sentence about the column.
pub(crate) fn two_dates(text: &[u8], date: DateText) -> String {
    let [day_first, month_first] = [DateOrder::Dmy, DateOrder::Mdy]
        .map(|order| date.in_order(Some(order)).map(|day| day.to_string()).unwrap_or_default());
    format!(
        "holds {}, whose day may come first or second; give --date-order dmy to read it as \
         {day_first}, or --date-order mdy to read it as {month_first}",
        quoted(&String::from_utf8_lossy(text))
    )
}
