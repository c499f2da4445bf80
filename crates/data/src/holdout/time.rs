//! `--split-by`: finds the time from which records are held out.

use std::collections::BTreeMap;

use gradhive_core::settings::{DateOrder, Settings};
use gradhive_core::{Error, Result, quoted};
use gradhive_model::values::{Moment, read_date};
use serde::{Deserialize, Serialize};

use crate::decode::number::{Numbers, in_column};
use crate::decode::speller::two_dates;
use crate::format::{DataFile, Position, Row};
use crate::pass::{self, BadRecords, Visitor};
use crate::{Dataset, sniff};

/// Up to this many distinct times, the share that is held out is as near as their ties allow.
const MAX_BINS: usize = 1 << 18;

/// A value of the column. A date counts as its seconds since 1970.
#[derive(Clone, Copy, Debug)]
pub(super) struct Time {
    number: f64,
    is_date: bool,
}

impl Time {
    /// An integer that sorts as the time does.
    fn key(self) -> u64 {
        let bits = (self.number + 0.0).to_bits();
        if bits >> 63 == 1 { !bits } else { bits | 1 << 63 }
    }

    fn in_words(self) -> String {
        let date = chrono::DateTime::from_timestamp_micros((self.number * 1e6).round() as i64);
        match date.filter(|_| self.is_date) {
            Some(date) => Moment::Dated(date.naive_utc()).to_string(),
            None => self.number.to_string(),
        }
    }
}

/// The key of the earliest time that is held out.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Threshold(u64);

impl Threshold {
    pub(super) fn is_reached_by(self, time: Time) -> bool {
        time.key() >= self.0
    }
}

/// Reads the column in one file.
#[derive(Debug)]
pub(super) struct TimeColumn {
    name: String,
    place: usize,
    numbers: Numbers,
    date_order: Option<DateOrder>,
    scratch: Vec<u8>,
}

impl TimeColumn {
    pub(super) fn new(name: &str, file: &DataFile) -> Result<Self> {
        Ok(Self {
            name: name.to_owned(),
            place: file.column(name)?,
            numbers: Numbers::of(&file.conventions),
            date_order: file.conventions.date_order,
            scratch: Vec::new(),
        })
    }

    pub(super) fn read(&mut self, row: &Row) -> Result<Time, String> {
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
            format!(
                "--split-by {} holds {}, which is neither a date nor a number; give each record a \
                 time, as in 2026-01-31 12:00",
                quoted(name),
                quoted(&String::from_utf8_lossy(text))
            )
        })
    }
}

/// Counts of times, of which neighbours are joined to keep them few. Their order changes nothing.
#[derive(Debug, Default)]
struct Counts {
    /// By the leading bits of the key: how many, and the earliest of them.
    bins: BTreeMap<u64, (u64, Time)>,
    dropped_bits: u32,
    /// One number and one date, if there was any.
    examples: [Option<Time>; 2],
}

impl Counts {
    fn add(&mut self, (count, time): (u64, Time)) {
        self.examples[usize::from(time.is_date)].get_or_insert(time);
        let bin = self.bins.entry(time.key() >> self.dropped_bits).or_insert((0, time));
        *bin = (bin.0 + count, std::cmp::min_by_key(bin.1, time, |time| time.key()));
        if self.bins.len() > MAX_BINS {
            self.coarsen(self.dropped_bits + 1);
        }
    }

    fn coarsen(&mut self, dropped_bits: u32) {
        self.dropped_bits = dropped_bits;
        std::mem::take(&mut self.bins).into_values().for_each(|bin| self.add(bin));
    }

    /// The time from which on the records come nearest to `share` of all, with some on each side.
    fn start_of_last(&self, share: f64) -> Option<Time> {
        let mut later: u64 = self.bins.values().map(|(count, _)| count).sum();
        let wanted = share * later as f64;
        let misses = self.bins.values().map(|&(count, earliest)| {
            let miss = (later as f64 - wanted).abs();
            later -= count;
            (miss, earliest)
        });
        misses.skip(1).min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, earliest)| earliest)
    }
}

/// A pass that counts the times of the column with this name.
struct Counting<'a>(&'a str);

impl Visitor for Counting<'_> {
    type Part = (TimeColumn, Vec<Time>);
    type Total = Counts;

    fn row_values(&self) -> usize {
        1
    }

    fn part(&self, file: &DataFile) -> Result<Self::Part> {
        Ok((TimeColumn::new(self.0, file)?, Vec::new()))
    }

    fn visit(&self, (column, times): &mut Self::Part, row: &Row) -> Result<(), String> {
        column.read(row).map(|time| times.push(time))
    }

    fn total(&self) -> Counts {
        Counts::default()
    }

    fn add(
        &self,
        total: &mut Counts,
        (_, times): Self::Part,
        _: (usize, &[Position]),
    ) -> Result<(), (Position, String)> {
        times.into_iter().for_each(|time| total.add((1, time)));
        Ok(())
    }

    fn merge(&self, total: &mut Counts, later: Counts) {
        if later.dropped_bits > total.dropped_bits {
            total.coarsen(later.dropped_bits);
        }
        later.bins.into_values().for_each(|bin| total.add(bin));
    }
}

/// Where the latest `share` of the records begins, and that time in words. Records of one time stay together.
pub(super) fn threshold(
    files: &mut [DataFile],
    (column, share): (&str, f64),
    settings: &Settings,
    bad: &BadRecords,
) -> Result<(Threshold, String)> {
    sniff::settle_time_column(files, column, settings)?;
    let mut narrow = files.to_vec();
    narrow.iter_mut().try_for_each(|file| file.keep(&[column]))?;
    // The pass over the training side meets the same bad records again, and counts them then.
    let (dataset, bad) = (Dataset::new(settings, false), &mut bad.clone());
    let (_, counts) = pass::run(&narrow, dataset, &Counting(column), bad)?;
    let refuse = |why: String| Error::input(format!("--split-by {} {why}", quoted(column)));
    if let [Some(number), Some(date)] = counts.examples.map(|time| time.map(Time::in_words)) {
        return Err(refuse(format!(
            "holds both dates, such as {date}, and numbers, such as {number}; write them all one way"
        )));
    }
    let first = counts.start_of_last(share).ok_or_else(|| {
        refuse("has fewer than two different times; name another column, or drop the flag".into())
    })?;
    Ok((Threshold(first.key()), first.in_words()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_threshold_of_a_million_times_is_close_and_the_same_in_any_order_or_parts() {
        let of = |seconds: &mut dyn Iterator<Item = i32>| {
            let mut counts = Counts::default();
            let time = |second| Time { number: 1.7e9 + f64::from(second), is_date: true };
            seconds.for_each(|second| counts.add((1, time(second))));
            counts
        };
        let (whole, mut merged) = (of(&mut (0..1_000_000)), of(&mut (990_000..1_000_000)));
        Counting("").merge(&mut merged, of(&mut (0..990_000).rev()));
        let [first, second] = [&whole, &merged].map(|all| all.start_of_last(0.2).unwrap().number);
        assert!(whole.bins.len() <= MAX_BINS && first == second, "{first} {second}");
        assert!((first - 1.7e9 - 8e5).abs() <= 4.0, "{first}");
    }
}
