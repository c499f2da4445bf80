//! What the data's first rows say of each column.

mod column;
mod joined;
mod tally;
mod text_kinds;

use column::ColumnSurvey;
use gradhive_core::Result;
pub(crate) use tally::Tally;

use crate::format::{DataFile, Format, SURVEY_ROWS, position_of};
use crate::value::Value;

const SAMPLE_BYTES: usize = 256 << 20;
/// Of a column that has no value in the first rows.
const LATE_VALUES: u64 = 100;

/// A tally for each of `names`. With `reads_on`, a column that starts empty is followed until it
/// has values, so one whose tally is still empty has none at all.
pub(crate) fn survey(files: &[DataFile], names: &[&str], reads_on: bool) -> Result<Vec<Tally>> {
    let (mut rows, mut all_bytes) = (0, 0);
    let mut tallies = look(files, names, |_, bytes| {
        (rows, all_bytes) = (rows + 1, all_bytes + bytes);
        rows < SURVEY_ROWS && all_bytes < SAMPLE_BYTES
    })?;
    let is_late = |&at: &usize| tallies[at].is_empty() && files[0].column(names[at]).is_ok();
    let late: Vec<usize> = (0..names.len()).filter(is_late).collect();
    if reads_on && !late.is_empty() && (rows == SURVEY_ROWS || all_bytes >= SAMPLE_BYTES) {
        let late_names: Vec<&str> = late.iter().map(|&at| names[at]).collect();
        let found = look(files, &late_names, |columns, _| {
            columns.iter().any(|column| column.values() < LATE_VALUES)
        })?;
        late.into_iter().zip(found).for_each(|(at, tally)| tallies[at] = tally);
    }
    Ok(tallies)
}

/// Reads rows for as long as `wants_more`, which is told the size of each.
fn look(
    files: &[DataFile],
    names: &[&str],
    mut wants_more: impl FnMut(&[ColumnSurvey], usize) -> bool,
) -> Result<Vec<Tally>> {
    let (mut columns, mut goes_on) = (vec![ColumnSurvey::default(); names.len()], true);
    for file in files {
        let mut file = file.clone();
        file.keep(&Vec::from_iter(
            names.iter().copied().filter(|name| position_of(file.names(), name).is_some()),
        ))?;
        let places: Vec<_> = names.iter().map(|name| position_of(file.names(), name)).collect();
        // A `tf.Example` has lists of its own, and libsvm has pairs.
        let has_text_lists =
            !matches!(file.format, Format::Tfrecord | Format::Recordio | Format::Libsvm(_));
        file.sample(|row| {
            for (column, place) in columns.iter_mut().zip(&places) {
                let value = match place.map_or(Value::Missing, |column| row.value(column)) {
                    // Many programs put every JSON value in quotes.
                    Value::Text(text) if file.format == Format::Jsonl => {
                        Value::Untyped(text.trim_ascii())
                    }
                    value => value,
                };
                column.add(value, has_text_lists);
            }
            // Only whole images are large enough to matter, and the sample must not depend on the format.
            goes_on = wants_more(&columns, if file.format.is_untyped() { 0 } else { row.bytes() });
            goes_on
        })?;
        for (column, place) in columns.iter_mut().zip(places) {
            column.declare_shape(place.map_or(&[][..], |place| file.shape(place)));
        }
        if !goes_on {
            break;
        }
    }
    Ok(columns.into_iter().map(ColumnSurvey::into_tally).collect())
}
