//! CSV and TSV: the separator, title lines and header are found from the file's first lines.

use std::io::BufRead;
use std::path::Path;

use csv_core::ReadRecordResult;
use gradhive_core::{Error, Result, quoted};
use wide::u8x16;

use super::{DataFile, Fault, Format, MAX_RECORD_BYTES, Parser, Position, Row};
use crate::Notes;

/// On a tie the last wins: a comma inside the cells of a TSV is likelier than the reverse.
const SEPARATORS: [u8; 4] = [b'|', b',', b';', b'\t'];
const SAMPLE_ROWS: usize = 100;
const BLOCK_BYTES: usize = 64;

pub(super) struct Delimited {
    reader: csv_core::Reader,
    separator: u8,
    ends: Vec<usize>,
    /// The record as it is in the file.
    raw: Vec<u8>,
    /// Fields that every row must have.
    width: Option<usize>,
}

impl Delimited {
    pub(super) fn new(separator: u8, width: Option<usize>) -> Self {
        let reader = csv_core::ReaderBuilder::new().delimiter(separator).build();
        Self { reader, separator, ends: vec![0; 64], raw: Vec::new(), width }
    }

    /// Takes a whole line that has no quote, as most have none, and returns its length.
    fn read_plain(&self, buffer: &[u8], row: &mut Row) -> Option<usize> {
        let end =
            memchr::memchr3(b'\n', b'\r', b'"', buffer).filter(|&end| end < MAX_RECORD_BYTES)?;
        let len = match buffer[end..] {
            [b'\n', ..] => end + 1,
            [b'\r', b'\n', ..] => end + 2,
            _ => return None,
        };
        // Whole blocks, of which the last ends in zeros.
        let padded = end.next_multiple_of(BLOCK_BYTES);
        row.bytes.resize(row.bytes.len().max(padded), 0);
        row.bytes[..end].copy_from_slice(&buffer[..end]);
        row.bytes[end..padded].fill(0);
        row.cells.clear();
        let (mut start, separator) = (0, u8x16::splat(self.separator));
        let blocks = row.bytes[..padded].as_chunks::<BLOCK_BYTES>().0;
        for (base, block) in (0..).step_by(BLOCK_BYTES).zip(blocks) {
            // A mask, since a branch on each byte would be mispredicted at every field.
            let mut found = block.as_chunks().0.iter().rfold(0u64, |mask, &bytes| {
                mask << 16 | u8x16::new(bytes).simd_eq(separator).to_bitmask() as u64
            });
            while found != 0 {
                let at = base + found.trailing_zeros() as usize;
                row.cells.push(std::mem::replace(&mut start, at + 1)..at);
                found &= found - 1;
            }
        }
        row.cells.push(start..end);
        Some(len)
    }

    fn read(
        &mut self,
        input: &mut dyn BufRead,
        at: &mut Position,
        row: &mut Row,
    ) -> Result<bool, Fault> {
        // The library skips line ends too, but then a record's first line would be unknown.
        while let Some(&byte @ (b'\r' | b'\n')) = input.fill_buf()?.first() {
            input.consume(1);
            at.offset += 1;
            at.lines += u64::from(byte == b'\n');
        }
        row.start = *at;
        if let Some(len) = self.read_plain(input.fill_buf()?, row) {
            input.consume(len);
            (at.offset, at.lines) = (at.offset + len as u64, at.lines + 1);
            return Ok(true);
        }
        self.raw.clear();
        let (mut written, mut fields) = (0, 0);
        let first_line = self.reader.line();
        loop {
            let buffer = input.fill_buf()?;
            // A line end closes the last record too, unless a quote is open.
            let closing = buffer.is_empty() && at.offset > row.start.offset;
            let bytes: &[u8] = if closing { b"\n" } else { buffer };
            let (result, read, wrote, ended) =
                self.reader.read_record(bytes, &mut row.bytes[written..], &mut self.ends[fields..]);
            if !closing {
                self.raw.extend_from_slice(&bytes[..read]);
                input.consume(read);
                at.offset += read as u64;
            }
            (written, fields) = (written + wrote, fields + ended);
            if (at.offset - row.start.offset) as usize > MAX_RECORD_BYTES {
                let why = "this record is over 16 MiB; look for a quote that is never closed";
                return Err(Fault::Malformed(why.into()));
            }
            match result {
                ReadRecordResult::InputEmpty if closing => {
                    let why = "a quote opens in this record and is never closed; close it";
                    return Err(Fault::Malformed(why.into()));
                }
                ReadRecordResult::InputEmpty => {}
                ReadRecordResult::OutputFull => row.bytes.resize(row.bytes.len() * 2 + 1024, 0),
                ReadRecordResult::OutputEndsFull => self.ends.resize(self.ends.len() * 2, 0),
                ReadRecordResult::Record => break,
                ReadRecordResult::End => return Ok(false),
            }
        }
        let has_quotes = self.raw.len() > written + fields;
        if has_quotes && swallows_rows(&self.raw, self.separator) {
            let why =
                "a stray quote in this row joins it to later ones; double it, and quote its field";
            return Err(Fault::Malformed(why.into()));
        }
        at.lines += self.reader.line() - first_line;
        // A carriage return alone ends a line too. With a line feed, that is counted next time.
        at.lines +=
            u64::from(self.raw.last() == Some(&b'\r') && input.fill_buf()?.first() != Some(&b'\n'));
        row.cells.clear();
        let mut start = 0;
        row.cells
            .extend(self.ends[..fields].iter().map(|&end| std::mem::replace(&mut start, end)..end));
        Ok(true)
    }
}

/// Whether a quoted field runs over a line end, and then goes on after its closing quote. The library
/// allows that, but it is what two stray quotes in different rows look like.
fn swallows_rows(mut record: &[u8], separator: u8) -> bool {
    let ends_field = |&byte: &u8| byte == separator || byte == b'\r' || byte == b'\n';
    while !record.is_empty() {
        let (mut quoted, mut multiline) = (record[0] == b'"', false);
        record = &record[usize::from(quoted)..];
        while quoted {
            let inside = record.iter().take_while(|&&byte| byte != b'"').count();
            multiline |= record[..inside].iter().any(|byte| b"\r\n".contains(byte));
            quoted = record.get(inside + 1) == Some(&b'"');
            record = record.get(inside + 1 + usize::from(quoted)..).unwrap_or_default();
        }
        let rest = record.iter().take_while(|byte| !ends_field(byte)).count();
        if multiline && !record[..rest].trim_ascii().is_empty() {
            return true;
        }
        record = record.get(rest + 1..).unwrap_or_default();
    }
    false
}

impl Parser for Delimited {
    fn next(
        &mut self,
        input: &mut dyn BufRead,
        at: &mut Position,
        row: &mut Row,
    ) -> Result<bool, Fault> {
        while self.read(input, at, row)? {
            let found = row.cells.len();
            if (0..found).all(|column| row.text(column).is_empty()) {
                continue;
            }
            return match self.width {
                Some(width) if width != found => Err(Fault::Malformed(format!(
                    "this row has {found} fields, but there are {width} columns; \
                     mend the row, and quote any field that holds the separator"
                ))),
                _ => Ok(true),
            };
        }
        Ok(false)
    }

    fn reset(&mut self) {
        self.reader.reset();
    }
}

/// One of a file's first rows.
struct Sampled {
    cells: Vec<String>,
    start: Position,
    end: Position,
}

fn sample((mut head, whole): (&[u8], bool), mut at: Position, separator: u8) -> Vec<Sampled> {
    let (mut parser, mut row, mut rows) =
        (Delimited::new(separator, None), Row::default(), Vec::new());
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

pub(super) fn open(
    path: &Path,
    head: (&[u8], bool),
    start: Position,
    column_names: &[String],
    notes: &mut Notes,
) -> Result<DataFile> {
    let samples = SEPARATORS.map(|separator| (separator, sample(head, start, separator)));
    let best = samples.into_iter().max_by_key(|(_, rows)| agreement(rows));
    let (separator, rows) = best.expect("there are separators");
    let format = Format::Delimited { separator };
    let mut file =
        DataFile { path: path.to_owned(), format, columns: column_names.to_vec(), start };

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
        let why = "found no columns; separate them with commas, tabs, semicolons or |";
        return Err(file.malformed(start, why));
    };
    for title in &rows[..titles] {
        let (line, text) = (title.start.lines + 1, quoted(&title.cells.concat()));
        notes.add(format!("{}:{line}: passed over the title {text}", path.display()));
    }

    let is_named = |cell: &String| column_names.iter().any(|name| name.eq_ignore_ascii_case(cell));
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
    Ok(file)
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
