//! Tells whether `01/02/2026` in a file is in February or in January.

use gradhive_core::settings::DateOrder;
use gradhive_core::{Result, quoted};
use gradhive_model::values::DateText;
use rayon::prelude::*;

use super::{SAMPLE_ROWS, unanimous};
use crate::decode::number;
use crate::decode::speller::{date_in, day_in_milliseconds, two_dates};
use crate::format::{DataFile, Format, Position, Row};
use crate::value::is_missing_number;

/// Goes through the rows of a file, until the visitor returns false.
pub(crate) trait Sample:
    Fn(&DataFile, &mut dyn FnMut(&Row) -> bool) -> Result<()> + Copy + Sync
{
}

impl<F: Fn(&DataFile, &mut dyn FnMut(&Row) -> bool) -> Result<()> + Copy + Sync> Sample for F {}

/// What a file's columns of dates show.
#[derive(Debug, Default)]
struct Evidence {
    order: Option<DateOrder>,
    /// Whether some date can only be a count of seconds.
    has_seconds: bool,
    /// The first date with two readings, and the message for it.
    ambiguous: Option<(Position, String)>,
}

/// The values of one column that are no dates.
#[derive(Clone, Debug, Default)]
struct Others {
    /// Their number, less that of the dates.
    lead: i64,
    first: Option<(Position, String)>,
}

/// Reads on for as long as there are dates with two readings, and none that settles them.
fn gather_evidence(file: &DataFile, names: &[&str], sample: impl Sample) -> Result<Evidence> {
    let mut file = file.clone();
    file.keep(names)?;
    let places = names.iter().map(|name| file.column(name)).collect::<Result<Vec<_>>>()?;
    let (mut shown, mut others) = (Evidence::default(), vec![Others::default(); names.len()]);
    let (mut rows, mut has_points, mut scratch) = (0, false, Vec::new());
    sample(&file, &mut |row| {
        for ((name, &place), others) in names.iter().zip(&places).zip(&mut others) {
            let text = row.value(place).token(&mut scratch).unwrap_or_default();
            let day = day_in_milliseconds(text).filter(|_| file.format == Format::Jsonl);
            let is_count = matches!(text.len(), 9..=10) && text.iter().all(u8::is_ascii_digit);
            shown.has_seconds |= is_count && day.is_none();
            let date = day.or_else(|| date_in(text));
            others.lead -= i64::from(date.is_some());
            match date {
                Some(DateText::Ordered { month_first: None, .. }) => {
                    shown.order.get_or_insert(DateOrder::Dmy);
                }
                Some(DateText::Ordered { day_first: None, .. }) => {
                    shown.order.get_or_insert(DateOrder::Mdy);
                }
                Some(DateText::Ordered { has_points: true, .. }) => has_points = true,
                Some(date) if date.certain().is_none() => {
                    let why = || number::in_column(name, &two_dates(text, date));
                    shown.ambiguous.get_or_insert_with(|| (row.start, why()));
                }
                None if !is_missing_number(text) => {
                    others.lead += 1;
                    let text = || String::from_utf8_lossy(text).into_owned();
                    others.first.get_or_insert_with(|| (row.start, text()));
                }
                _ => {}
            }
        }
        rows += 1;
        rows < SAMPLE_ROWS || (shown.ambiguous.is_some() && shown.order.is_none())
    })?;
    for (name, others) in names.iter().zip(others).filter(|(_, others)| others.lead > 0) {
        if let Some((at, text)) = others.first {
            let why = format!(
                "column {} has dates in the training data, but {} can't be read as one; \
                 write them like 2026-01-31, with four digits for the year",
                quoted(name),
                quoted(&text)
            );
            return Err(file.malformed(at, why));
        }
    }
    shown.order = shown.order.or(has_points.then_some(DateOrder::Dmy));
    Ok(shown)
}

/// Goes by the columns `names`. The order that is `given` beats what they show, and that of `training`
/// counts where they show none.
pub(super) fn settle(
    files: &mut [DataFile],
    names: &[&str],
    (given, training): (Option<DateOrder>, Option<DateOrder>),
    sample: impl Sample,
) -> Result<()> {
    if names.is_empty() {
        return Ok(());
    }
    let looks: Vec<_> = files.par_iter().map(|file| gather_evidence(file, names, sample)).collect();
    let looks = looks.into_iter().collect::<Result<Vec<_>>>()?;
    let of_all = unanimous(looks.iter().map(|shown| shown.order));
    for (file, shown) in files.iter_mut().zip(looks) {
        file.conventions.has_days_in_milliseconds =
            file.format == Format::Jsonl && !shown.has_seconds;
        let own = file.conventions.date_order.or(shown.order);
        file.conventions.date_order = given.or(own).or(of_all).or(training);
        if let (None, Some((at, why))) = (file.conventions.date_order, shown.ambiguous) {
            return Err(file.malformed(at, why));
        }
    }
    Ok(())
}
