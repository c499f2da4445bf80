//! How a file writes its text, numbers and dates, where the same characters could mean two things.

mod date_order;
mod decimal_mark;

use gradhive_core::Result;
use gradhive_core::settings::{DateOrder, DecimalMark, Settings};
use gradhive_model::Schema;
use serde::{Deserialize, Serialize};

use crate::Notes;
use crate::format::DataFile;

/// A file's conventions are first judged after this many rows, and again after each as many more.
const SAMPLE_ROWS: u64 = 1000;

/// Which version of the parsing rules applies. A model that was stored before format 3 keeps the old
/// rules, so that it sees the inputs that it was trained on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Rules {
    #[default]
    Current,
    /// The model's ids are hashes of its values' bytes, as they were written.
    StoredModel,
    /// Such a model's own job is resumed, so just the same records must be found sound as before.
    StoredJob,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Conventions {
    /// From `--encoding`, if the file is text and that isn't UTF-8.
    pub encoding: Option<String>,
    /// If nothing shows it, a point is a decimal point, and a number with a comma is refused.
    pub decimal_mark: Option<DecimalMark>,
    pub date_order: Option<DateOrder>,
    pub rules: Rules,
}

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
