//! One record, and the parsers that fill it.

use std::io::{self, BufRead, Read};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::value::Value;

/// A longer record is refused, rather than let an unclosed quote or a damaged length swallow a file.
pub(crate) const MAX_RECORD_BYTES: usize = 16 << 20;

/// A place in a file's decompressed contents.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Position {
    pub offset: u64,
    /// Lines before it; in a binary file, records.
    pub lines: u64,
}

impl Position {
    pub(super) fn pass_line(&mut self, bytes: usize) {
        *self = Self { offset: self.offset + bytes as u64, lines: self.lines + 1 };
    }
}

#[derive(Debug, Default)]
pub(crate) struct Row {
    pub(super) bytes: Vec<u8>,
    pub(super) cells: Vec<Range<usize>>,
    /// Whether the cells are packed [`Value`]s, rather than text.
    pub(super) is_typed: bool,
    /// The columns after the cells: the file's Hive partitions.
    pub(super) partitions: Vec<(String, String)>,
    pub start: Position,
}

impl Row {
    /// A row with no cells yet, whose cells will be parts of `packed`.
    pub(crate) fn over(packed: Vec<u8>) -> Self {
        Self { bytes: packed, is_typed: true, ..Self::default() }
    }

    /// Makes it the record whose cells are these parts of its bytes.
    pub(crate) fn set_cells(&mut self, cells: impl Iterator<Item = Range<usize>>) {
        self.cells.clear();
        self.cells.extend(cells);
    }

    #[inline]
    pub(crate) fn value(&self, column: usize) -> Value<'_> {
        match self.cells.get(column) {
            Some(cell) if self.is_typed => Value::unpack(&self.bytes[cell.clone()]),
            Some(cell) => Value::Untyped(self.bytes[cell.clone()].trim_ascii()),
            None => Value::Untyped(self.partitions[column - self.cells.len()].1.as_bytes()),
        }
    }

    /// As [`Self::value`], but text keeps the spaces around it.
    pub(crate) fn unaltered(&self, column: usize) -> Value<'_> {
        match self.cells.get(column) {
            Some(cell) if !self.is_typed => Value::Untyped(&self.bytes[cell.clone()]),
            _ => self.value(column),
        }
    }

    /// The text of a column, if [`Self::value`] would give it as untyped from the file itself. Most
    /// are such, and need no [`Value`] made.
    #[inline(always)]
    pub(crate) fn untyped(&self, column: usize) -> Option<&[u8]> {
        (!self.is_typed && column < self.cells.len()).then(|| self.text(column))
    }

    /// A cell of text, without the spaces around it.
    #[inline(always)]
    pub(super) fn text(&self, column: usize) -> &[u8] {
        let cell = &self.bytes[self.cells[column].clone()];
        match cell {
            [b'!'..=u8::MAX, .., b'!'..=u8::MAX] => cell,
            _ => cell.trim_ascii(),
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes.len()
    }

    pub(crate) fn clear(&mut self, start: Position, is_typed: bool) {
        self.bytes.clear();
        self.cells.clear();
        (self.start, self.is_typed) = (start, is_typed);
    }

    /// Adds the cell that `fill` writes.
    pub(crate) fn push_with<T>(&mut self, fill: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        let start = self.bytes.len();
        let outcome = fill(&mut self.bytes);
        self.cells.push(start..self.bytes.len());
        outcome
    }

    /// Begins a record with so many typed cells, all of them missing.
    pub(crate) fn clear_cells(&mut self, start: Position, cells: usize) {
        self.clear(start, true);
        self.cells.resize(cells, 0..0);
    }

    /// Sets a cell to what `fill` writes.
    #[inline]
    pub(crate) fn set_with<T>(&mut self, cell: usize, fill: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        let start = self.bytes.len();
        let outcome = fill(&mut self.bytes);
        self.cells[cell] = start..self.bytes.len();
        outcome
    }

    pub(super) fn push(&mut self, cell: &[u8]) {
        self.push_with(|bytes| bytes.extend_from_slice(cell));
    }
}

/// Why a parser stopped.
#[derive(Debug)]
pub(crate) enum Fault {
    Io(io::Error),
    /// This record is bad, and the parser is past it.
    Malformed(String),
    /// Where the next record starts is unknown.
    Broken(String),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

/// Reads records of one format.
pub(crate) trait Parser: Send {
    /// Reads the record at `at`, and moves `at` past it. False at the end of the input.
    fn next(
        &mut self,
        input: &mut dyn BufRead,
        at: &mut Position,
        row: &mut Row,
    ) -> Result<bool, Fault>;

    /// Only finds the end of a record or of a blank line, so that other threads can parse what lies before.
    fn skip(
        &mut self,
        input: &mut dyn BufRead,
        at: &mut Position,
        row: &mut Row,
    ) -> Result<bool, Fault> {
        self.next(input, at, row)
    }

    /// Forgets the last input, before another.
    fn reset(&mut self) {}

    /// In a format whose records name their own fields: collects the names, from now on.
    fn keys(&mut self) -> Option<&mut Vec<String>> {
        None
    }
}

/// Replaces `line` with the next one. False at the end of the input.
pub(super) fn read_line(
    input: &mut dyn BufRead,
    at: &mut Position,
    line: &mut Vec<u8>,
) -> Result<bool, Fault> {
    line.clear();
    match input.take(MAX_RECORD_BYTES as u64 + 1).read_until(b'\n', line)? {
        0 => Ok(false),
        read if read > MAX_RECORD_BYTES => {
            Err(Fault::Broken("this line is over 16 MiB; check its line ends".into()))
        }
        read => {
            at.pass_line(read);
            Ok(true)
        }
    }
}

/// Replaces `out` with the next `len` bytes. Memory is taken only as they arrive.
pub(super) fn read_counted(
    input: &mut dyn BufRead,
    len: u64,
    out: &mut Vec<u8>,
) -> Result<(), Fault> {
    if len > MAX_RECORD_BYTES as u64 {
        return Err(Fault::Broken(format!(
            "this record claims {len} bytes, over the limit of 16 MiB; make it smaller, or if it is damaged, copy the file again"
        )));
    }
    out.clear();
    if let Some(buffered) = input.fill_buf()?.get(..len as usize) {
        out.extend_from_slice(buffered);
        input.consume(len as usize);
    } else if (input.take(len).read_to_end(out)? as u64) < len {
        return Err(Fault::Broken("the file ends inside this record; copy it again".into()));
    }
    Ok(())
}

/// Replaces `out` with a record that follows its length in four bytes. False at the end of the input.
pub(super) fn read_framed(
    input: &mut dyn BufRead,
    at: &mut Position,
    out: &mut Vec<u8>,
) -> Result<bool, Fault> {
    if input.fill_buf()?.is_empty() {
        return Ok(false);
    }
    let mut len = [0; 4];
    input.read_exact(&mut len)?;
    read_counted(input, u32::from_le_bytes(len).into(), out)?;
    at.pass_line(4 + out.len());
    Ok(true)
}
