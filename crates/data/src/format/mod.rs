//! File formats. Each turns a file into rows of named cells; the rest of the crate sees only those.

mod delimited;
pub(crate) mod idx;
pub(crate) mod libsvm;

use std::fmt::Display;
use std::io::{self, BufRead, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use gradhive_core::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::Notes;
use crate::source::{stream, unreadable};

/// A longer record is refused, rather than let an unclosed quote swallow a file.
const MAX_RECORD_BYTES: usize = 16 << 20;
/// How much of a file its format is told from.
const HEAD_BYTES: u64 = 1 << 20;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Format {
    Delimited { separator: u8 },
    Libsvm(libsvm::Layout),
    Idx(idx::Header),
}

/// A place in a file's decompressed contents.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Position {
    pub offset: u64,
    /// Lines before it; in a binary file, records.
    pub lines: u64,
}

/// A file whose format is known.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct DataFile {
    pub path: PathBuf,
    pub format: Format,
    pub columns: Vec<String>,
    /// After any title and header.
    pub start: Position,
}

/// One record.
#[derive(Debug, Default)]
pub(crate) struct Row {
    bytes: Vec<u8>,
    cells: Vec<Range<usize>>,
    pub start: Position,
}

impl Row {
    /// A cell as it is in the file.
    #[inline]
    pub(crate) fn raw(&self, column: usize) -> &[u8] {
        &self.bytes[self.cells[column].clone()]
    }

    /// A cell of text, without the spaces around it.
    #[inline]
    pub(crate) fn text(&self, column: usize) -> &[u8] {
        self.raw(column).trim_ascii()
    }

    fn clear(&mut self, start: Position) {
        self.bytes.clear();
        self.cells.clear();
        self.start = start;
    }

    fn push(&mut self, cell: &[u8]) {
        self.cells.push(self.bytes.len()..self.bytes.len() + cell.len());
        self.bytes.extend_from_slice(cell);
    }
}

/// Why a parser stopped.
#[derive(Debug)]
pub(crate) enum Fault {
    Io(io::Error),
    Malformed(String),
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

    /// Forgets the last input, before another.
    fn reset(&mut self) {}
}

impl DataFile {
    /// Tells a file's format from its contents. A libsvm file's layout is chosen later.
    pub(crate) fn open(path: &Path, column_names: &[String], notes: &mut Notes) -> Result<Self> {
        let refuse = |why: &str| Err(Error::input(format!("{} {why}", path.display())));
        let mut head = Vec::new();
        stream(path)?.take(HEAD_BYTES).read_to_end(&mut head).map_err(|e| unreadable(path, &e))?;
        let whole = (head.len() as u64) < HEAD_BYTES;
        let text = head.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&head);
        let start = Position { offset: (head.len() - text.len()) as u64, lines: 0 };
        if text.trim_ascii().is_empty() {
            refuse("is empty; remove it from the job's data")
        } else if idx::recognizes(&head) {
            idx::open(path, &head)
        } else if head.starts_with(b"\xff\xfe") || head.starts_with(b"\xfe\xff") {
            refuse("is UTF-16; save it as UTF-8")
        } else if let Some(at) = text.iter().take(4096).position(|&byte| byte == 0) {
            let line = 1 + text[..at].iter().filter(|&&byte| byte == b'\n').count();
            refuse(&format!(
                "is not CSV, TSV, libsvm or IDX, plain or gzipped (line {line} has a zero byte); mend or convert it"
            ))
        } else if libsvm::recognizes(text) {
            let layout = libsvm::Layout::List;
            let columns = layout.columns();
            Ok(Self { path: path.to_owned(), format: Format::Libsvm(layout), columns, start })
        } else {
            delimited::open(path, (text, whole), start, column_names, notes)
        }
    }

    pub(crate) fn parser(&self) -> Result<Box<dyn Parser>> {
        Ok(match &self.format {
            Format::Delimited { separator } => {
                Box::new(delimited::Delimited::new(*separator, Some(self.columns.len())))
            }
            Format::Libsvm(layout) => Box::new(libsvm::Libsvm::new(layout.clone())),
            Format::Idx(header) => Box::new(idx::Idx::new(header)?),
        })
    }

    /// Calls `visit` on each row of `input`, which begins at `at`, until it returns false.
    /// `visit` fails with what is wrong with the row. Returns where reading ended.
    pub(crate) fn parse(
        &self,
        (parser, row): (&mut dyn Parser, &mut Row),
        input: &mut dyn BufRead,
        mut at: Position,
        mut visit: impl FnMut(&Row) -> Result<bool, String>,
    ) -> Result<Position> {
        parser.reset();
        loop {
            match parser.next(input, &mut at, row) {
                Ok(true) if visit(row).map_err(|why| self.malformed(row.start, why))? => {}
                Ok(_) => return Ok(at),
                Err(Fault::Io(error)) => return Err(unreadable(&self.path, &error)),
                Err(Fault::Malformed(why)) => return Err(self.malformed(row.start, why)),
            }
        }
    }

    /// As [`Self::parse`], from the file's first record.
    pub(crate) fn scan(&self, visit: impl FnMut(&Row) -> Result<bool, String>) -> Result<Position> {
        let mut input = stream(&self.path)?;
        io::copy(&mut input.by_ref().take(self.start.offset), &mut io::sink())
            .map_err(|e| unreadable(&self.path, &e))?;
        self.parse((&mut *self.parser()?, &mut Row::default()), &mut input, self.start, visit)
    }

    /// The error for the record at `at`.
    pub(crate) fn malformed(&self, at: Position, why: impl Display) -> Error {
        let (path, number) = (self.path.display(), at.lines + 1);
        Error::input(match self.format {
            Format::Idx(_) => format!("{path}, record {number}: {why}"),
            _ => format!("{path}:{number}: {why}"),
        })
    }

    /// The column called `name`, in that letter case or else in any.
    pub(crate) fn column(&self, name: &str) -> Result<usize> {
        let exact = self.columns.iter().position(|column| column == name);
        let found =
            exact.or_else(|| self.columns.iter().position(|c| c.eq_ignore_ascii_case(name)));
        found.ok_or_else(|| {
            let mut error = gradhive_core::unknown_name("column", name, &self.columns);
            if matches!(self.format, Format::Delimited { .. }) && !error.message.ends_with('?') {
                error.message += ". If the file has no header, give --column-names";
            } else if matches!(self.format, Format::Libsvm(_)) {
                error.message += ". This file is libsvm; give all of a job's data in one format";
            }
            error.within(self.path.display())
        })
    }
}
