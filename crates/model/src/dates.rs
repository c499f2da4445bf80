//! Dates and times, in the spellings that programs and spreadsheets write.

use std::fmt;

use chrono::{FixedOffset, Month, NaiveDate, NaiveDateTime, NaiveTime, Weekday};
use gradhive_core::settings::DateOrder;

const LONGEST_BYTES: usize = 60;
const TIME_FORMATS: [&str; 4] = ["%I:%M:%S%.f %p", "%I:%M %p", "%H:%M:%S%.f", "%H:%M"];

/// A time of day, or a point in time. One that came with a zone is in UTC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Moment {
    Time(NaiveTime),
    Dated(NaiveDateTime),
}

impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Time(time) => time.fmt(f),
            // Many programs store a day as its midnight.
            Self::Dated(moment) if moment.time() == NaiveTime::MIN => moment.date().fmt(f),
            Self::Dated(moment) => moment.fmt(f),
        }
    }
}

/// What a text may mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DateText {
    /// Its spelling says which part is which.
    Plain(Moment),
    /// It is like `01/02/2026`. At least one of the readings exists. Where dates are written
    /// with points, as in `01.02.2026`, the day comes first unless something says otherwise.
    #[allow(missing_docs)]
    Ordered { day_first: Option<Moment>, month_first: Option<Moment>, has_points: bool },
}

impl From<NaiveDateTime> for DateText {
    fn from(moment: NaiveDateTime) -> Self {
        Self::Plain(Moment::Dated(moment))
    }
}

impl DateText {
    /// Its meaning, if it has only one.
    pub fn certain(self) -> Option<Moment> {
        match self {
            Self::Plain(moment) => Some(moment),
            Self::Ordered { day_first, month_first, has_points }
                if has_points || day_first == month_first =>
            {
                day_first.or(month_first)
            }
            Self::Ordered { day_first, month_first, .. } => day_first.xor(month_first),
        }
    }

    /// Its meaning in a file whose dates have this `order`.
    pub fn in_order(self, order: Option<DateOrder>) -> Option<Moment> {
        match (self, order) {
            (Self::Ordered { day_first, .. }, Some(DateOrder::Dmy)) => day_first,
            (Self::Ordered { month_first, .. }, Some(DateOrder::Mdy)) => month_first,
            _ => self.certain(),
        }
    }
}

/// Reads a date, a time of day or both. The year must have four digits.
pub fn read(text: &str) -> Option<DateText> {
    if text.len() > LONGEST_BYTES {
        return None;
    }
    let Some((before, _)) = text.split_once(':') else {
        return date(text, |day| Some(day.into()));
    };
    let (day, clock) = text.split_at(before.trim_end_matches(|c: char| c.is_ascii_digit()).len());
    let (time, zone) = TIME_FORMATS
        .iter()
        .find_map(|format| NaiveTime::parse_and_remainder(clock, format).ok())?;
    if day.is_empty() {
        return zone.is_empty().then_some(DateText::Plain(Moment::Time(time)));
    }
    let offset: FixedOffset = match zone.trim() {
        "" | "Z" | "UTC" | "GMT" => FixedOffset::east_opt(0)?,
        hours if hours.len() == 3 => format!("{hours}:00").parse().ok()?,
        other if other.len() <= "+00:00".len() => other.parse().ok()?,
        _ => return None,
    };
    date(day.strip_suffix(['T', ' '])?, |day| day.and_time(time).checked_sub_offset(offset))
}

/// Reads the three parts of a date. `complete` adds the time of day.
fn date(text: &str, complete: impl Fn(NaiveDate) -> Option<NaiveDateTime>) -> Option<DateText> {
    let mut parts =
        text.split(['-', '/', '.', ',', ' ']).filter(|part| !part.is_empty()).peekable();
    parts.next_if(|part| part.parse::<Weekday>().is_ok());
    let (first, second, third) = (parts.next()?, parts.next()?, parts.next()?);
    let number = |part: &str, digits: std::ops::RangeInclusive<usize>| {
        let is_number = digits.contains(&part.len()) && part.bytes().all(|b| b.is_ascii_digit());
        is_number.then(|| part.parse::<u32>().ok())?
    };
    let named = |part: &str| Some(part.parse::<Month>().ok()?.number_from_month());
    let moment = |year: &str, month: &str, day: &str| {
        let (year, month) = (number(year, 4..=4)?, number(month, 1..=2).or_else(|| named(month))?);
        complete(NaiveDate::from_ymd_opt(year as i32, month, number(day, 1..=2)?)?)
            .map(Moment::Dated)
    };
    let has_name = named(first).or(named(second)).is_some();
    // Three numbers with only spaces or commas between them are a list.
    if parts.next().is_some() || !(has_name || text.contains(['-', '/', '.'])) {
        return None;
    }
    if let Some(moment) = moment(first, second, third) {
        return Some(DateText::Plain(moment));
    }
    let (day_first, month_first) = (moment(third, second, first), moment(third, first, second));
    let either = day_first.or(month_first)?;
    Some(match has_name {
        true => DateText::Plain(either),
        false => DateText::Ordered { day_first, month_first, has_points: text.contains('.') },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_unambiguous_spelling_gives_the_same_moment() {
        for (expected, spellings) in [
            (
                "2026-02-01",
                &[
                    "2026-02-01",
                    "2026/2/1",
                    "01.02.2026",
                    "1 Feb 2026",
                    "01-FEB-2026",
                    "February 1, 2026",
                    "Sun, 01 Feb 2026 00:00:00 GMT",
                    "2026-02-01T00:00:00.000Z",
                    "2026-02-01 01:00:00+01",
                    "2026-01-31T19:00:00-0500",
                ][..],
            ),
            (
                "2026-02-13 15:04:00",
                &[
                    "2026-02-13T15:04",
                    "2/13/2026 3:04 PM",
                    "13/02/2026 15:04:00",
                    "2026-02-13 15:04:00.000000000",
                    "2026-02-13 20:34:00+05:30",
                    "2026-02-13 15:04:00 UTC",
                ],
            ),
            ("2026-02-13 15:04:05.500", &["2026-02-13 15:04:05.5", "2026-02-13T15:04:05.500000"]),
            ("09:05:00", &["9:05", "09:05:00.000", "9:05 am"]),
        ] {
            for text in spellings {
                let found = read(text).and_then(DateText::certain).map(|moment| moment.to_string());
                assert_eq!(found.as_deref(), Some(expected), "{text}");
            }
        }
    }

    #[test]
    fn a_date_with_two_readings_needs_an_order() {
        let found = [None, Some(DateOrder::Dmy), Some(DateOrder::Mdy)]
            .map(|order| read("01/02/2026").unwrap().in_order(order).map(|day| day.to_string()));
        assert_eq!(found, [None, Some("2026-02-01".into()), Some("2026-01-02".into())]);
    }

    #[test]
    fn other_text_is_no_date() {
        for text in [
            "2026-13-01",
            "1/2/26",
            "1.2.3",
            "2026 1 2",
            "10.0.0.1",
            "a:b",
            "25:00",
            "12:30 sharp",
            "00:1A:2B",
            "2026-01-02-3",
        ] {
            assert_eq!(read(text), None, "{text}");
        }
    }
}
