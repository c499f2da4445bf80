//! The times in a column, such as that of `--split-by`.

use gradhive_core::settings::DateOrder;
use gradhive_core::{Result, quoted};
use gradhive_model::values::{Moment, read_date};

use crate::decode::number::{Numbers, in_column};
use crate::decode::speller::two_dates;
use crate::format::{DataFile, Row};
use crate::histogram::Sortable;

/// A value of the column. A date counts as its seconds since 1970.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Time {
    pub number: f64,
    pub is_date: bool,
}

impl Sortable for Time {
    const MAX_BINS: usize = 1 << 18;

    fn key(self) -> u64 {
        let bits = (self.number + 0.0).to_bits();
        if bits >> 63 == 1 { !bits } else { bits | 1 << 63 }
    }
}

impl Time {
    /// The number that has this [`Sortable::key`].
    pub(crate) fn number_of(key: u64) -> f64 {
        f64::from_bits(if key >> 63 == 1 { key ^ 1 << 63 } else { !key })
    }

    pub(crate) fn in_words(self) -> String {
        let date = chrono::DateTime::from_timestamp_micros((self.number * 1e6).round() as i64);
        match date.filter(|_| self.is_date) {
            Some(date) => Moment::Dated(date.naive_utc()).to_string(),
            None => self.number.to_string(),
        }
    }
}

/// Reads the column in one file.
#[derive(Debug)]
pub(crate) struct TimeColumn {
    name: String,
    /// What an error calls it, before its name.
    pub called: &'static str,
    pub place: usize,
    numbers: Numbers,
    date_order: Option<DateOrder>,
    scratch: Vec<u8>,
}

impl TimeColumn {
    pub(crate) fn new(name: &str, file: &DataFile) -> Result<Self> {
        Ok(Self {
            name: name.to_owned(),
            called: "--split-by",
            place: file.column(name)?,
            numbers: Numbers::of(&file.conventions),
            date_order: file.conventions.date_order,
            scratch: Vec::new(),
        })
    }

    pub(crate) fn read(&mut self, row: &Row) -> Result<Time, String> {
        let (value, name) = (row.value(self.place), self.name.as_str());
        let text = value.token(&mut self.scratch).map_err(|why| in_column(name, &why))?;
        let date = str::from_utf8(text).ok().and_then(read_date);
        match date.map(|date| (date.in_order(self.date_order), date)) {
            Some((Some(Moment::Dated(moment)), _)) => {
                let number = moment.and_utc().timestamp_micros() as f64 / 1e6;
                return Ok(Time { number, is_date: true });
            }
            Some((None, date)) if self.date_order.is_none() => {
                return Err(in_column(name, &two_dates(text, date)));
            }
            _ => {}
        }
        let number = self.numbers.read(value, name).ok().filter(|number| number.is_finite());
        number.map(|number| Time { number, is_date: false }).ok_or_else(|| {
            let problem = match &*String::from_utf8_lossy(text) {
                "" => "is missing".to_owned(),
                text => format!("holds {}, which is neither a date nor a number", quoted(text)),
            };
            let name = quoted(name);
            format!(
                "{} {name} {problem}; give each record a time, as in 2026-01-31 12:00",
                self.called
            )
        })
    }
}
