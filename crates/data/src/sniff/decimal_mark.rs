//! Tells whether `1.234` in a file is a little over one, or over a thousand.

use gradhive_core::settings::DecimalMark::{self, Comma, Point};
use gradhive_core::{Error, Result, quoted};
use gradhive_model::Schema;
use gradhive_model::values::Holds;
use rayon::prelude::*;

use super::{SAMPLE_ROWS, unanimous};
use crate::Notes;
use crate::conventions::Rules;
use crate::format::{DataFile, Format, Position};
use crate::marks::plain_number;
use crate::needs::{Needs, sparse_column};
use crate::value::Value;

/// How far a file with tabs is searched for a mark. Large ones often have only whole numbers.
const MOST_TAB_ROWS: u64 = 100_000;
/// Where the rest of a file speaks for one mark, it takes this many numbers like `1.234`, and as
/// many like `987`, to put a column in doubt.
const MANY: u64 = 10;

/// What the cells of one column show.
#[derive(Clone, Debug, Default)]
struct Column {
    name: String,
    /// Whether it is a category, in which `1,5` may as well be two ids.
    is_category: bool,
    /// Numbers that can only have a decimal point, and those that can only have a decimal comma.
    points: u64,
    commas: u64,
    /// Numbers like `1.234`, and those like `1,234`.
    ambiguous_points: Examples,
    ambiguous_commas: Examples,
    /// Numbers like `987`, which suggest that the former have thousands marks.
    hundreds: u64,
}

#[derive(Clone, Debug, Default)]
struct Examples {
    count: u64,
    first: Option<(Position, Vec<u8>)>,
}

impl Column {
    fn add(&mut self, text: &[u8], at: Position) {
        if !text.iter().any(|byte| b".,".contains(byte)) {
            let digits = text.strip_prefix(b"-").unwrap_or(text);
            self.hundreds += u64::from(digits.len() == 3 && digits.iter().all(u8::is_ascii_digit));
            return;
        }
        match (plain_number(text, Point), plain_number(text, Comma)) {
            (Some(_), None) => self.points += 1,
            (None, Some(_)) => self.commas += 1,
            (Some(_), Some(_)) => {
                let examples = if text.contains(&b'.') {
                    &mut self.ambiguous_points
                } else {
                    &mut self.ambiguous_commas
                };
                examples.count += 1;
                examples.first.get_or_insert_with(|| (at, text.to_owned()));
            }
            (None, None) => {}
        }
    }

    /// Numbers that could be read either way, in a file that shows `mark`.
    fn ambiguous_examples(&self, mark: Option<DecimalMark>, separator: u8) -> Option<&Examples> {
        let looks_grouped = |examples: &Examples, least: u64| {
            self.points + self.commas == 0 && examples.count.min(self.hundreds) >= least
        };
        let (points, commas) = (&self.ambiguous_points, &self.ambiguous_commas);
        match mark {
            Some(Point) => Some(points).filter(|examples| looks_grouped(examples, MANY)),
            // A stray `1,5` must not turn a whole column of `1.234` into thousands.
            Some(Comma) if separator == b',' && self.hundreds == 0 && points.count >= MANY => {
                Some(points)
            }
            Some(Comma) => Some(commas).filter(|examples| looks_grouped(examples, MANY)),
            None if commas.count > 0 && !self.is_category => Some(commas),
            None => Some(points).filter(|examples| match separator {
                // Spreadsheets write semicolons where the decimal mark is a comma.
                b';' => examples.count > 0,
                b',' => looks_grouped(examples, MANY),
                _ => looks_grouped(examples, 1),
            }),
        }
    }
}

/// The mark that most of a file's numbers show. Its categories count only if nothing else does.
fn shown(columns: &[Column]) -> Option<DecimalMark> {
    [false, true].into_iter().find_map(|is_category| {
        let own = || columns.iter().filter(|column| column.is_category == is_category);
        let points: u64 = own().map(|column| column.points).sum();
        let commas: u64 = own().map(|column| column.commas).sum();
        (points + commas > 0).then_some(if commas >= points { Comma } else { Point })
    })
}

/// The field separator, if the file is text whose numbers may have either mark.
/// Numbers in JSON's strings count as CSV.
fn separator(file: &DataFile) -> Option<u8> {
    match file.format {
        Format::Delimited { separator, .. } => Some(separator),
        Format::Jsonl => Some(b','),
        _ => None,
    }
}

/// Reads until the mark is plain, or would be a point whatever came later.
fn gather_evidence(file: &DataFile, mut columns: Vec<Column>) -> Result<Vec<Column>> {
    let Some(separator) = separator(file).filter(|_| !columns.is_empty()) else {
        return Ok(columns);
    };
    let places = columns.iter().map(|column| file.column(&column.name));
    let (places, mut rows) = (places.collect::<Result<Vec<_>>>()?, 0u64);
    file.sample(|row| {
        for (column, &place) in columns.iter_mut().zip(&places) {
            if let Value::Untyped(text) | Value::Text(text) = row.value(place) {
                column.add(text.trim_ascii(), row.start);
            }
        }
        rows += 1;
        !rows.is_multiple_of(SAMPLE_ROWS) || {
            let mark = shown(&columns);
            let may_show_later = separator == b';' || (separator != b',' && rows < MOST_TAB_ROWS);
            (mark.is_none() && may_show_later)
                || columns.iter().any(|column| column.ambiguous_examples(mark, separator).is_some())
        }
    })?;
    Ok(columns)
}

pub(super) fn settle(
    files: &mut [DataFile],
    (schema, is_unlabelled): (&Schema, bool),
    given: Option<DecimalMark>,
    notes: &mut Notes,
) -> Result<()> {
    if given.is_some() {
        let others = files.iter_mut().filter(|file| !matches!(file.format, Format::Libsvm(_)));
        others.for_each(|file| file.conventions.decimal_mark = given);
        return Ok(());
    }
    let column = |name: &str, is_category| Column {
        name: name.to_owned(),
        is_category,
        ..Column::default()
    };
    let numbers = Needs::of(schema, is_unlabelled).numbers;
    let codes = schema.sparse.iter().filter(|feature| {
        feature.recipe.holds == Some(Holds::Numbers)
            && !feature.multi_valued
            && !numbers.contains(&sparse_column(feature))
    });
    let codes = codes.map(|feature| column(sparse_column(feature), true));
    let blank: Vec<Column> = numbers.iter().map(|name| column(name, false)).chain(codes).collect();

    let looks: Vec<_> = files.par_iter().map(|file| gather_evidence(file, blank.clone())).collect();
    let looks = looks.into_iter().collect::<Result<Vec<_>>>()?;
    let first_separator = files.first().and_then(separator);
    let are_alike = files.iter().all(|file| separator(file) == first_separator);
    let of_all = unanimous(looks.iter().map(|columns| shown(columns))).filter(|_| are_alike);
    for (file, columns) in files.iter_mut().zip(&looks) {
        let Some(separator) = separator(file) else { continue };
        let is_stored = file.conventions.rules == Rules::StoredJob;
        let mark = shown(columns).or(of_all.filter(|_| !is_stored));
        for column in columns.iter().filter(|_| !is_stored) {
            if let Some((at, text)) = column
                .ambiguous_examples(mark, separator)
                .and_then(|examples| examples.first.as_ref())
            {
                return Err(refusal(file, *at, (text, &column.name)));
            }
        }
        if mark == Some(Comma) {
            notes.add(format!("{} has decimal commas: 1,5 is read as 1.5", file.path.display()));
        }
        file.conventions.decimal_mark = mark;
    }
    Ok(())
}

fn refusal(file: &DataFile, at: Position, (text, column): (&[u8], &str)) -> Error {
    let [point, comma] = [Point, Comma].map(|mark| plain_number(text, mark).unwrap_or_default());
    let (text, column) = (quoted(&String::from_utf8_lossy(text)), quoted(column));
    let why = format!(
        "{text} in column {column} may have a thousands mark or a decimal mark; \
         give --decimal-mark point to read it as {point}, or --decimal-mark comma to read it as {comma}"
    );
    file.malformed(at, why)
}
