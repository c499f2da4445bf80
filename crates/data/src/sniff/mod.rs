//! Tells each file's decimal mark and order of dates from its rows.

mod date_order;
mod decimal_mark;

use date_order::Sample;
use gradhive_core::Result;
use gradhive_core::settings::{DateOrder, Settings};
use gradhive_model::Schema;
use gradhive_model::values::{Holds, read_date};

use crate::Notes;
use crate::format::{DataFile, Row};
use crate::needs::sparse_column;

/// A file's conventions are first judged after this many rows, and again after each as many more.
const SAMPLE_ROWS: u64 = 1000;

/// Settles each file's decimal mark and order of dates, from the flags or else from its rows.
pub(crate) fn settle(
    files: &mut [DataFile],
    (schema, is_unlabelled): (&Schema, bool),
    settings: &Settings,
    notes: &mut Notes,
) -> Result<()> {
    decimal_mark::settle(files, (schema, is_unlabelled), settings.decimal_mark, notes)?;
    settle_dates(files, schema, settings.date_order, sample_file)
}

/// Settles the order of dates alone, from rows that `sample` gives, unless it is `given`.
pub(crate) fn settle_dates(
    files: &mut [DataFile],
    schema: &Schema,
    given: Option<DateOrder>,
    sample: impl Sample,
) -> Result<()> {
    let dates = schema.sparse.iter().filter(|feature| feature.recipe.holds == Some(Holds::Dates));
    let names = Vec::from_iter(dates.map(sparse_column));
    date_order::settle(files, &names, (given, schema.date_order), sample)
}

fn sample_file(file: &DataFile, visit: &mut dyn FnMut(&Row) -> bool) -> Result<()> {
    file.sample(visit)
}

/// Settles the order of dates in the files that [`settle`] has left with none, from the column of
/// `--split-by`. That may hold plain numbers instead. Dates that don't show it have the order that was `trained` on.
pub(crate) fn settle_time_column(
    files: &mut [DataFile],
    name: &str,
    (settings, trained): (&Settings, Option<DateOrder>),
) -> Result<()> {
    let (mut has_dates, mut rows, mut scratch) = (false, 0, Vec::new());
    for file in files.iter().filter(|file| file.conventions.date_order.is_none()) {
        let place = file.column(name)?;
        file.sample(|row| {
            let text = row.value(place).token(&mut scratch).unwrap_or_default();
            has_dates |= str::from_utf8(text).ok().and_then(read_date).is_some();
            rows += 1;
            !has_dates && rows < SAMPLE_ROWS
        })?;
    }
    let names = Vec::from_iter(has_dates.then_some(name));
    date_order::settle(files, &names, (settings.date_order, trained), sample_file)
}

/// What all the files that show anything agree on. Parts of one table share their conventions.
fn unanimous<T: Copy + PartialEq>(shown: impl Iterator<Item = Option<T>>) -> Option<T> {
    let mut shown = shown.flatten();
    shown.next().filter(|first| shown.all(|other| other == *first))
}
