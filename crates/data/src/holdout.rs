//! Decides which records `--validation-split` holds out. For `--split-by`, that takes a pass over the times.

use gradhive_core::settings::Settings;
use gradhive_core::{Error, Result, quoted};

use crate::format::{DataFile, Position, Row};
use crate::histogram::Histogram;
use crate::pass::{self, BadRecords, Visitor};
use crate::subset::{Subset, Time, TimeColumn};
use crate::{Dataset, Notes, sniff};

type Counts = Histogram<Time>;

/// The training side, if the job splits its data.
pub(crate) fn training_side(
    files: &mut [DataFile],
    (settings, bad): (&Settings, &BadRecords),
    notes: &mut Notes,
) -> Result<Option<Subset>> {
    let Some(share) = settings.validation_split else { return Ok(None) };
    let Some(column) = &settings.split_by else { return Ok(Some(Subset::all_but(share))) };
    let first = first_held_out(files, (column, share), settings, bad)?;
    let (name, time) = (quoted(column), first.in_words());
    notes.add_always(format!("held out: the records whose {name} is {time} or later"));
    Ok(Some(Subset::before(column, first)))
}

/// The time from which on the records come nearest to `share` of all, with some on each side.
pub(crate) fn start_of_last(counts: &Counts, share: f64) -> Option<Time> {
    let mut later: u64 = counts.bins().map(|(count, _)| count).sum();
    let wanted = share * later as f64;
    let misses = counts.bins().map(|(count, earliest)| {
        let miss = (later as f64 - wanted).abs();
        later -= count;
        (miss, earliest)
    });
    misses.skip(1).min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, earliest)| earliest)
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
        times.into_iter().for_each(|time| total.put((1, time)));
        Ok(())
    }

    fn merge(&self, total: &mut Counts, later: Counts) {
        total.merge(later);
    }
}

/// The time at which the latest `share` of the records begins. Records of one time stay together.
fn first_held_out(
    files: &mut [DataFile],
    (column, share): (&str, f64),
    settings: &Settings,
    bad: &BadRecords,
) -> Result<Time> {
    sniff::settle_time_column(files, column, (settings, None))?;
    let mut narrow = files.to_vec();
    narrow.iter_mut().try_for_each(|file| file.keep(&[column]))?;
    // The pass over the training side meets the same bad records again, and counts them then.
    let (dataset, bad) = (Dataset::new(settings, false), &mut bad.clone());
    let (_, counts) = pass::run(&narrow, dataset, &Counting(column), bad)?;
    let refuse = |why: String| Error::input(format!("--split-by {} {why}", quoted(column)));
    let example =
        |is_date| counts.bins().map(|(_, time)| time).find(|time| time.is_date == is_date);
    if let [Some(number), Some(date)] = [false, true].map(|kind| example(kind).map(Time::in_words))
    {
        return Err(refuse(format!(
            "holds both dates, such as {date}, and numbers, such as {number}; write them all one way"
        )));
    }
    start_of_last(&counts, share).ok_or_else(|| {
        refuse("has fewer than two different times; name another column, or drop the flag".into())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_threshold_of_a_million_times_is_close_and_the_same_in_any_order_or_parts() {
        let of = |seconds: &mut dyn Iterator<Item = i32>| {
            let mut counts = Counts::default();
            let time = |second| Time { number: 1.7e9 + f64::from(second), is_date: true };
            seconds.for_each(|second| counts.put((1, time(second))));
            counts
        };
        let (whole, mut merged) = (of(&mut (0..1_000_000)), of(&mut (990_000..1_000_000)));
        Counting("").merge(&mut merged, of(&mut (0..990_000).rev()));
        let [first, second] = [&whole, &merged].map(|all| start_of_last(all, 0.2).unwrap().number);
        assert!(whole.bins().count() <= 1 << 18 && first == second, "{first} {second}");
        assert!((first - 1.7e9 - 8e5).abs() <= 4.0, "{first}");
    }
}
