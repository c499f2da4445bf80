//! Finds a CSV or TSV file's separator, title lines and header from its first lines.

use std::ops::ControlFlow;

use gradhive_core::{Error, Result, quoted};

use super::delimited::{DOUBLE_COLON, Delimited};
use super::quotes::has_backslash_escapes;
use super::{ColumnNames, DataFile, Format, Parser, Position, Row};
use crate::Notes;
use crate::conventions::Rules;

/// On a tie the last wins: a comma inside the cells of a TSV is likelier than the reverse.
const SEPARATORS: [u8; 5] = [DOUBLE_COLON, b'|', b',', b';', b'\t'];
const SAMPLE_ROWS: usize = 100;
const TOTALS: [&str; 4] = ["total", "totals", "total:", "grand total"];

/// One of a file's first rows.
struct Sampled {
    cells: Vec<String>,
    start: Position,
    end: Position,
}

fn sample(
    (mut head, whole): (&[u8], bool),
    mut at: Position,
    (separator, has_backslashes): (u8, bool),
) -> Vec<Sampled> {
    let (mut parser, mut row, mut rows) =
        (Delimited::new(separator, has_backslashes, &[]), Row::default(), Vec::new());
    while rows.len() < SAMPLE_ROWS && matches!(parser.next(&mut head, &mut at, &mut row), Ok(true))
    {
        if head.is_empty() && !whole {
            break;
        }
        let cell = |column| String::from_utf8_lossy(row.text(column)).into_owned();
        rows.push(Sampled {
            cells: (0..row.cells.len()).map(cell).collect(),
            start: row.start,
            end: at,
        });
    }
    rows
}

/// How many rows have the commonest number of fields above one, and that number.
fn agreement(rows: &[Sampled]) -> (usize, usize) {
    let widths = || rows.iter().map(|row| row.cells.len()).filter(|&width| width > 1);
    widths().map(|width| (widths().filter(|&w| w == width).count(), width)).max().unwrap_or((0, 1))
}

/// Completes `file`, whose text begins with `head`.
pub(super) fn open(
    mut file: DataFile,
    head: (&[u8], bool),
    names: ColumnNames,
    notes: &mut Notes,
) -> Result<DataFile> {
    let (path, start) = (file.path.clone(), file.start);
    let whole_lines =
        if head.1 { head.0 } else { &head.0[..memchr::memrchr(b'\n', head.0).unwrap_or(0)] };
    let has_backslashes = |separator| {
        file.conventions.rules == Rules::Current && has_backslash_escapes(whole_lines, separator)
    };
    let samples = SEPARATORS
        .map(|separator| (separator, has_backslashes(separator)))
        .map(|dialect| (dialect, sample(head, start, dialect)));
    let is_lone = |rows: &[Sampled]| match (rows.first().map(|row| &row.cells[..]), names.lone) {
        (Some([cell]), Some(lone)) => cell.eq_ignore_ascii_case(lone),
        _ => false,
    };
    if let Some(((separator, has_backslashes), rows)) =
        samples.iter().find(|((mark, _), rows)| *mark == b',' && is_lone(rows))
    {
        file.format = Format::delimited(*separator, *has_backslashes);
        return Ok(DataFile { columns: rows[0].cells.clone(), start: rows[0].end, ..file });
    }
    // Lists like `a|b|c` may agree as well as the columns do.
    let best = samples.into_iter().max_by_key(|(_, rows)| {
        let (agreeing, width) = agreement(rows);
        (agreeing, names.of_width(width).is_some(), width)
    });
    let ((separator, has_backslashes), rows) = best.expect("there are separators");
    let column_names = names.of_width(agreement(&rows).1).unwrap_or(names.all);
    file.columns = column_names.to_vec();

    let is_title = |row: &&Sampled| {
        let filled = row.cells.iter().filter(|cell| !cell.is_empty()).count();
        // A spreadsheet pads its title with separators, but so does a sparse row of data.
        // Excel may begin with `sep=,`.
        row.cells.len() == 1
            || (filled == 1 && row.cells[0] == "sep=")
            || (filled == 1 && row.cells.len() > 2 && column_names.is_empty())
    };
    let titles = rows.iter().take_while(is_title).count();
    let Some(first) = rows.get(titles) else {
        let why = match head.1 || rows.len() == SAMPLE_ROWS {
            true => {
                "found no columns; separate them with commas, tabs, semicolons, | or ::, \
                     or if the file has just one, add the others that are needed"
            }
            false => {
                "the first row must end within the file's first 1 MiB; keep so many columns as lists \
                 in Parquet, or remove any run of blank lines above it"
            }
        };
        return Err(file.malformed(start, why));
    };
    for title in &rows[..titles] {
        let (line, text) = (title.start.lines + 1, quoted(&title.cells.concat()));
        notes.add(format!("{}:{line}: passed over the title {text}", path.display()));
    }

    let is_named = |cell: &String| names.all.iter().any(|name| name.eq_ignore_ascii_case(cell));
    let has_header = column_names.is_empty() || first.cells.iter().all(is_named);
    file.start = if has_header { first.end } else { first.start };
    if has_header {
        file.columns = first.cells.clone();
    } else if first.cells.len() != column_names.len() {
        let (found, named) = (first.cells.len(), column_names.len());
        let why = format!(
            "this row has {found} fields, but --column-names has {named} names (by default, a saved model's); give this file's, or --column-names '' if it has a header"
        );
        return Err(file.malformed(first.start, why));
    }
    check_names(&file.columns).map_err(|why| file.malformed(first.start, why))?;
    file.format = Format::delimited(separator, has_backslashes);
    if head.1 && file.conventions.rules == Rules::Current {
        refuse_totals(&file, &head.0[(file.start.offset - start.offset) as usize..])?;
    }
    Ok(file)
}

/// A spreadsheet may end in a row of sums, which would pass for a record with huge numbers.
fn refuse_totals(file: &DataFile, mut body: &[u8]) -> Result<()> {
    let (mut totals, mut last) = (0, None);
    file.parse(&mut file.parser()?, (&mut body, file.start), |at, row| {
        let first = row.ok().and_then(|row| {
            (0..row.cells.len()).map(|at| row.text(at)).find(|cell| !cell.is_empty())
        });
        let is_total = first.is_some_and(|cell| {
            TOTALS.iter().any(|word| cell.eq_ignore_ascii_case(word.as_bytes()))
        });
        (totals, last) = (totals + usize::from(is_total), is_total.then_some(at));
        Ok(ControlFlow::Continue(()))
    })?;
    // A word that other rows have too is an ordinary value.
    match last.filter(|_| totals == 1) {
        Some(at) => Err(file.malformed(
            at,
            "the last row looks like a row of totals; remove it, or move it up if it is a record",
        )),
        None => Ok(()),
    }
}

fn check_names(columns: &[String]) -> Result<()> {
    let named = || columns.iter().filter(|name| !name.is_empty());
    if named().all(|name| name.parse::<f64>().is_ok()) {
        return Err(Error::input("this looks like data, not a header; give --column-names"));
    }
    let mut seen = std::collections::HashSet::new();
    match named().find(|name| !seen.insert(*name)) {
        Some(name) => Err(Error::input(format!(
            "two columns are called {}; rename one, or give --column-names if there is no header",
            quoted(name)
        ))),
        None => Ok(()),
    }
}
