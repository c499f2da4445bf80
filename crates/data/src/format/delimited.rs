//! The records of CSV and TSV.

use std::io::BufRead;

use csv_core::ReadRecordResult;
use wide::u8x16;

use super::quotes::{are_whole_rows, has_backslash_escapes, swallows_rows};
use super::row::{MAX_RECORD_BYTES, read_line};
use super::{BYTE_ORDER_MARK, Fault, Parser, Position, Row};

const BLOCK_BYTES: usize = 64;
/// Stands for the separator `::`, which MovieLens has. Such files have no quotes.
pub(super) const DOUBLE_COLON: u8 = b':';

pub(super) struct Delimited {
    reader: csv_core::Reader,
    separator: u8,
    ends: Vec<usize>,
    /// The record as it is in the file.
    raw: Vec<u8>,
    /// Every row must have a field for each. Empty while they are not yet known.
    columns: Vec<String>,
    /// For each byte, whether a column's name begins with it. That rules out most rows as headers.
    initials: [bool; 256],
    /// Whether a row like `,,` is a record.
    pub keeps_empty_rows: bool,
    /// Whether a backslash escapes a quote.
    has_backslashes: bool,
    /// Whether a row is refused if its quotes have a second reading.
    pub refuses_doubtful_quotes: bool,
}

impl Delimited {
    pub(super) fn new(separator: u8, has_backslashes: bool, columns: &[String]) -> Self {
        let escape = has_backslashes.then_some(b'\\');
        let reader = csv_core::ReaderBuilder::new().delimiter(separator).escape(escape).build();
        let (ends, raw, mut initials) = (vec![0; 64], Vec::new(), [false; 256]);
        for initial in columns.iter().filter_map(|name| name.bytes().next()) {
            initials[usize::from(initial.to_ascii_lowercase())] = true;
        }
        let columns = columns.to_vec();
        Self {
            reader,
            separator,
            ends,
            raw,
            columns,
            initials,
            has_backslashes,
            keeps_empty_rows: false,
            refuses_doubtful_quotes: false,
        }
    }

    /// Makes it take a header that comes again for a record, as a job from before format 3 did.
    pub(super) fn keep_headers(&mut self) {
        self.initials = [false; 256];
    }

    /// Whether `row` is the header again, as it is where files were joined end to end.
    fn is_header(&self, row: &Row) -> Result<bool, Fault> {
        let last = row.text(row.cells.len() - 1).first();
        let may_be = last.is_some_and(|byte| self.initials[usize::from(byte.to_ascii_lowercase())]);
        // In a file of one column, a value as short as `x` may well be the column's name by chance.
        if !may_be || matches!(&self.columns[..], [only] if only.len() < 3) {
            return Ok(false);
        }
        let cells = (0..row.cells.len()).map(|column| {
            let text = row.text(column);
            let text = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text);
            // A quote after a byte-order mark is not taken for one.
            text.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\"")).unwrap_or(text)
        });
        let is = |name: &String, cell: &[u8]| name.as_bytes().eq_ignore_ascii_case(cell);
        if self.columns.iter().zip(cells.clone()).all(|(name, cell)| is(name, cell)) {
            return Ok(true);
        }
        if self.columns.iter().all(|name| cells.clone().any(|cell| is(name, cell))) {
            let why = "this row is a header with the columns in another order; give the joined files one by one";
            return Err(Fault::Broken(why.into()));
        }
        Ok(false)
    }

    fn read_double_colons(
        input: &mut dyn BufRead,
        at: &mut Position,
        row: &mut Row,
    ) -> Result<bool, Fault> {
        row.clear(*at, false);
        let is_line = read_line(input, at, &mut row.bytes)?;
        let ends = memchr::memmem::find_iter(&row.bytes, "::").chain([row.bytes.len()]);
        let mut start = 0;
        row.cells.extend(ends.map(|end| std::mem::replace(&mut start, end + 2)..end));
        Ok(is_line)
    }

    /// Takes a whole line that has no quote, as most have none, and returns its length.
    fn read_plain(&self, buffer: &[u8], row: &mut Row) -> Option<usize> {
        let (end, len) = plain_line(buffer)?;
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
            row.cells.extend((0..found.count_ones()).map(|_| {
                let at = base + found.trailing_zeros() as usize;
                found &= found - 1;
                std::mem::replace(&mut start, at + 1)..at
            }));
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
        if self.separator == DOUBLE_COLON {
            return Self::read_double_colons(input, at, row);
        }
        let blank = *at;
        // The library skips line ends too, but then a record's first line would be unknown.
        while let Some(&byte @ (b'\r' | b'\n')) = input.fill_buf()?.first() {
            input.consume(1);
            at.offset += 1;
            at.lines += u64::from(byte == b'\n');
        }
        // In a file of one column, that is also how a missing value is written.
        if self.keeps_empty_rows
            && self.columns.len() == 1
            && at.offset > blank.offset
            && !input.fill_buf()?.is_empty()
        {
            let why = "a blank line here may be a record with no value, or nothing; write \"\" on it to \
                       have it scored, or remove it";
            row.start = blank;
            return Err(Fault::Broken(why.into()));
        }
        row.start = *at;
        if let Some(len) = self.read_plain(input.fill_buf()?, row) {
            input.consume(len);
            at.pass_line(len);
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
                return Err(Fault::Broken(why.into()));
            }
            match result {
                ReadRecordResult::InputEmpty if closing => {
                    let why = "a quote opens in this record and is never closed; close it";
                    return Err(Fault::Broken(why.into()));
                }
                ReadRecordResult::InputEmpty => {}
                ReadRecordResult::OutputFull => row.bytes.resize(row.bytes.len() * 2 + 1024, 0),
                ReadRecordResult::OutputEndsFull => self.ends.resize(self.ends.len() * 2, 0),
                ReadRecordResult::Record => break,
                ReadRecordResult::End => return Ok(false),
            }
        }
        let has_quotes = self.raw.len() > written + fields && !self.has_backslashes;
        if has_quotes
            && self.refuses_doubtful_quotes
            && has_backslash_escapes(&self.raw, self.separator)
        {
            let why = "this row escapes a quote with a backslash, as the file's first rows don't; \
                       write the file with its quotes doubled, which in Spark is .option(\"escape\", '\"')";
            return Err(Fault::Broken(why.into()));
        }
        let may_be_rows = self.separator == b'\t'
            && self.refuses_doubtful_quotes
            && are_whole_rows(&self.raw, self.columns.len());
        if has_quotes && (may_be_rows || swallows_rows(&self.raw, self.separator)) {
            let why =
                "a stray quote in this row joins it to later ones; double it, and quote its field";
            return Err(Fault::Broken(why.into()));
        }
        at.lines += self.reader.line() - first_line;
        // A carriage return ends a line, with or without the line feed that the library leaves unread.
        if self.raw.last() == Some(&b'\r') {
            let has_feed = input.fill_buf()?.first() == Some(&b'\n');
            input.consume(usize::from(has_feed));
            (at.offset, at.lines) = (at.offset + u64::from(has_feed), at.lines + 1);
        }
        row.cells.clear();
        let mut start = 0;
        row.cells
            .extend(self.ends[..fields].iter().map(|&end| std::mem::replace(&mut start, end)..end));
        if self.raw.windows(3).any(|three| three == [self.separator, b' ', b'"'])
            || self.raw.starts_with(b" \"")
        {
            unquote_padded(row);
        }
        Ok(true)
    }
}

/// The length of a whole line that has no quote, without its end and with it.
fn plain_line(buffer: &[u8]) -> Option<(usize, usize)> {
    let end = memchr::memchr3(b'\n', b'\r', b'"', buffer).filter(|&end| end < MAX_RECORD_BYTES)?;
    match buffer[end..] {
        [b'\n', ..] => Some((end, end + 1)),
        [b'\r', b'\n', ..] => Some((end, end + 2)),
        _ => None,
    }
}

/// The library takes a quote after a space for text.
fn unquote_padded(row: &mut Row) {
    for column in 0..row.cells.len() {
        if let ([b' ', ..], [b'"', inside @ .., b'"']) =
            (&row.bytes[row.cells[column].clone()], row.text(column))
        {
            let mut inside = inside.to_vec();
            let mut is_first = false;
            inside.retain(|&byte| {
                is_first = byte == b'"' && !is_first;
                !is_first
            });
            let start = row.cells[column].start;
            row.bytes[start..][..inside.len()].copy_from_slice(&inside);
            row.cells[column] = start..start + inside.len();
        }
    }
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
            let is_blank = (0..found).all(|column| row.text(column).is_empty());
            let width = self.columns.len();
            if is_blank && !(self.keeps_empty_rows && width == found) {
                continue;
            }
            if width != found && width != 0 {
                return Err(Fault::Malformed(format!(
                    "this row has {found} fields, but there are {width} columns; \
                     mend the row, and quote any field that holds the separator"
                )));
            }
            if !self.is_header(row)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn skip(
        &mut self,
        input: &mut dyn BufRead,
        at: &mut Position,
        row: &mut Row,
    ) -> Result<bool, Fault> {
        let Some((_, len)) = plain_line(input.fill_buf()?) else {
            return self.read(input, at, row);
        };
        input.consume(len);
        at.pass_line(len);
        Ok(true)
    }

    fn reset(&mut self) {
        self.reader.reset();
    }
}
