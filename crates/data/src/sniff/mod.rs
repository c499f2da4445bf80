//! Tells each file's decimal mark and order of dates from its rows.

mod date_order;
mod decimal_mark;

use gradhive_core::Result;
use gradhive_core::settings::Settings;
use gradhive_model::Schema;

use crate::Notes;
use crate::format::DataFile;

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
    date_order::settle(files, schema, settings.date_order)
}

/// What all the files that show anything agree on. Parts of one table share their conventions.
fn unanimous<T: Copy + PartialEq>(shown: impl Iterator<Item = Option<T>>) -> Option<T> {
    let mut shown = shown.flatten();
    shown.next().filter(|first| shown.all(|other| other == *first))
}
