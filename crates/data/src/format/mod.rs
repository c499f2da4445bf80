//! File formats. Each turns a file into rows of named cells; the rest of the crate sees only those.

pub(crate) mod arrow;
mod delimited;
mod dialect;
pub(crate) mod entries;
mod example;
mod flat_json;
pub(crate) mod idx;
pub(crate) mod images;
pub(crate) mod jsonl;
mod keyed;
pub(crate) mod libsvm;
pub(crate) mod numpy;
mod open;
mod packed;
pub(crate) mod parquet;
mod quotes;
mod recordio;
mod row;
pub(crate) mod scalars;

use std::fmt::Display;
use std::io::{self, BufRead, Read};
use std::ops::ControlFlow;
use std::path::PathBuf;

use gradhive_core::{Error, Result};
pub(crate) use open::{ColumnNames, Opening, find_keys, is_empty, open_all};
pub(crate) use packed::Records;
pub(crate) use row::{Fault, Parser, Position, Row};
use serde::{Deserialize, Serialize};

use crate::conventions::{Conventions, Rules};
use crate::source::{self, Wrapping, unreadable};
use crate::tables::{DeletedRows, TablePart};

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";
/// How many of the data's first rows are read to learn its columns and what they hold.
pub(crate) const SURVEY_ROWS: u64 = 10_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Format {
    Delimited {
        /// A colon stands for `::`.
        separator: u8,
        /// In data to predict, a row like `,,` is a record whose values are all missing.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        keeps_empty_rows: bool,
        /// Whether a quote inside a field is written after a backslash.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        has_backslashes: bool,
    },
    Libsvm(libsvm::Layout),
    Idx(idx::Header),
    Jsonl,
    Tfrecord,
    Recordio,
    Parquet,
    Numpy(numpy::Slots),
    Images,
    /// The packed rows that gradhive makes of a log. Each cell holds ids, and no values.
    Histories,
}

impl Format {
    fn delimited(separator: u8, has_backslashes: bool) -> Self {
        Self::Delimited { separator, keeps_empty_rows: false, has_backslashes }
    }

    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Delimited { separator: b'\t', .. } => "tsv",
            Self::Delimited { .. } => "csv",
            Self::Libsvm(libsvm::Layout::Ffm(_)) => "libffm",
            Self::Libsvm(_) => "libsvm",
            Self::Idx(_) => "idx",
            Self::Jsonl => "jsonl",
            Self::Tfrecord => "tfrecord",
            Self::Recordio => "recordio",
            Self::Parquet => "parquet",
            Self::Numpy(_) => "numpy",
            Self::Images => "images",
            Self::Histories => "histories",
        }
    }

    /// Whether its cells are plain text.
    pub(crate) fn is_untyped(&self) -> bool {
        matches!(self, Self::Delimited { .. } | Self::Libsvm(_))
    }

    /// Whether it is made of lines of text.
    pub(crate) fn is_text(&self) -> bool {
        self.is_untyped() || *self == Self::Jsonl
    }

    /// Whether its columns are found by name, so that any may be left unread.
    fn selects(&self) -> bool {
        !self.is_untyped() && !matches!(self, Self::Idx(_))
    }

    pub(crate) fn is_keyed(&self) -> bool {
        matches!(self, Self::Jsonl | Self::Tfrecord | Self::Recordio)
    }
}

/// A file whose format is known.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct DataFile {
    pub path: PathBuf,
    pub format: Format,
    pub columns: Vec<String>,
    /// After any title and header.
    pub start: Position,
    /// More columns, each with one value: the Hive partitions that it is in.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub partitions: Vec<(String, String)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub wrappings: Vec<Wrapping>,
    #[serde(default)]
    pub conventions: Conventions,
    /// Its place in a Delta table.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub table: Option<Box<TablePart>>,
}

/// A parser, and the row that it fills.
pub(crate) type Parsing = (Box<dyn Parser>, Row);

/// The place of `name`, in that letter case or else in any.
pub(crate) fn position_of<'a>(
    names: impl Iterator<Item = &'a String> + Clone,
    name: &str,
) -> Option<usize> {
    names
        .clone()
        .position(|known| known == name)
        .or_else(|| { names }.position(|known| known.eq_ignore_ascii_case(name)))
}

impl DataFile {
    /// Stands for records that are in memory, whose cells are typed as Parquet's are. Errors give it a `name`.
    pub(crate) fn in_memory(name: &str, columns: Vec<String>, conventions: Conventions) -> Self {
        let (start, partitions, wrappings, table) = Default::default();
        let (path, format) = (name.into(), Format::Parquet);
        Self { path, format, columns, start, partitions, wrappings, conventions, table }
    }

    /// Its columns, and then its partitions.
    pub(crate) fn names(&self) -> impl Iterator<Item = &String> + Clone {
        self.columns.iter().chain(self.partitions.iter().map(|(name, _)| name))
    }

    /// The column called `name`, in that letter case or else in any.
    pub(crate) fn column(&self, name: &str) -> Result<usize> {
        position_of(self.names(), name).ok_or_else(|| {
            let hint = match self.format {
                Format::Delimited { .. } => ". If the file has no header, give --column-names",
                Format::Libsvm(_) => {
                    ". This file is libsvm; give all of a job's data in one format"
                }
                Format::Numpy(_) => {
                    ". Split a matrix with --column-names, or save y.npy beside x.npy"
                }
                _ => "",
            };
            gradhive_core::unknown_name_with_hint("column", name, self.names(), hint)
                .within(self.path.display())
        })
    }

    /// What the file itself calls the column `name`. `None` if only its table has that column.
    pub(crate) fn stored_name<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        let other = self.table.as_ref().and_then(|part| part.stored_names.get(name));
        other.map_or(Some(name), Option::as_deref)
    }

    /// The rows that its table has deleted.
    pub(crate) fn deleted_rows(&self) -> io::Result<DeletedRows> {
        self.table.as_deref().map_or(Ok(DeletedRows::default()), TablePart::deleted_rows)
    }

    /// The shape of a column's arrays, if the file declares one.
    pub(crate) fn shape(&self, column: usize) -> &[usize] {
        match (&self.format, self.columns.get(column)) {
            (Format::Idx(header), _) if column == 1 => &header.shape,
            (Format::Numpy(slots), Some(name)) => &slots[name].shape,
            _ => &[],
        }
    }

    /// In a format whose records name their fields, takes any of `names` that it lacks as missing values.
    pub(crate) fn allow_missing(&mut self, names: &[String]) {
        let absent =
            Vec::from_iter(names.iter().filter(|name| self.column(name).is_err()).cloned());
        if self.format.is_keyed() {
            keyed::unite(&mut self.columns, &absent);
        }
    }

    /// Leaves unread what is not among `names`, where the format can.
    pub(crate) fn keep(&mut self, names: &[&str]) -> Result<()> {
        let kept = names
            .iter()
            .map(|name| self.column(name))
            .collect::<Result<std::collections::BTreeSet<_>>>()?;
        let mut numbers = 0..;
        let mut is_kept = || numbers.next().is_some_and(|number| kept.contains(&number));
        let selects = self.format.selects();
        self.columns.retain(|_| is_kept() || !selects);
        self.partitions.retain(|_| is_kept());
        if let Some(part) = &mut self.table {
            part.stored_names.retain(|name, _| self.columns.contains(name));
        }
        Ok(())
    }

    /// Whether the cells of `column` are libsvm's pairs.
    pub(crate) fn has_pairs(&self, column: &str) -> bool {
        matches!(&self.format, Format::Libsvm(layout) if layout.has_pairs(column))
    }

    /// Refuses text that isn't UTF-8, whose categories would match those of no other file. `bytes`
    /// begin at `start`, and may end inside a character.
    pub(crate) fn check_utf8(&self, bytes: &[u8], start: Position) -> Result<()> {
        if !self.format.is_text() || self.conventions.rules != Rules::Current {
            return Ok(());
        }
        let Some(error) = str::from_utf8(bytes).err().filter(|e| e.error_len().is_some()) else {
            return Ok(());
        };
        let lines =
            start.lines + memchr::memchr_iter(b'\n', &bytes[..error.valid_up_to()]).count() as u64;
        let why = "this line is not UTF-8; name the file's encoding, as in --encoding windows-1252, or save it as UTF-8";
        Err(self.malformed(Position { lines, ..start }, why))
    }

    /// The other files that it is read with.
    pub(crate) fn companions(&self) -> Vec<&PathBuf> {
        match &self.format {
            Format::Idx(header) => vec![&header.labels],
            Format::Numpy(slots) => {
                slots.values().map(|slot| &slot.file).filter(|file| **file != self.path).collect()
            }
            _ => Vec::new(),
        }
    }

    /// Whether [`Self::contents`] is just the bytes of the file.
    pub(crate) fn is_plain(&self) -> bool {
        self.wrappings.is_empty()
            && self.conventions.encoding.is_none()
            && !matches!(
                self.format,
                Format::Recordio | Format::Parquet | Format::Numpy(_) | Format::Images
            )
    }

    /// Access by record number, if the format has it.
    pub(crate) fn records(&self) -> io::Result<Option<Box<dyn Records>>> {
        Ok(match self.format {
            Format::Parquet => Some(Box::new(parquet::Parquet::of(self)?)),
            Format::Images => Some(Box::new(images::Images::open(&self.path, &self.columns)?)),
            _ => None,
        })
    }

    /// The bytes that [`Position`]s count in.
    pub(crate) fn contents(&self) -> io::Result<Box<dyn BufRead + Send>> {
        match (self.records()?, &self.format) {
            (Some(records), _) => records.packed(0..u64::MAX),
            (_, Format::Numpy(slots)) => {
                numpy::stream(slots, &self.columns, self.conventions.rules)
            }
            (_, Format::Recordio) => source::stream(&self.path).map(recordio::unpacked),
            _ => source::stream(&self.path).map(|input| match &self.conventions.encoding {
                Some(name) => source::decoded(input, name),
                None => input,
            }),
        }
    }

    /// [`Self::contents`] from the first record.
    pub(crate) fn body(&self) -> Result<Box<dyn BufRead + Send>> {
        let attempt = || {
            let mut input = self.contents()?;
            io::copy(&mut input.by_ref().take(self.start.offset), &mut io::sink()).map(|_| input)
        };
        attempt().map_err(|e| unreadable(&self.path, &e))
    }

    pub(crate) fn parser(&self) -> Result<Parsing> {
        let parser: Box<dyn Parser> = match &self.format {
            Format::Delimited { separator, keeps_empty_rows, has_backslashes } => {
                let mut parser =
                    delimited::Delimited::new(*separator, *has_backslashes, &self.columns);
                parser.refuses_doubtful_quotes = self.conventions.rules == Rules::Current;
                if self.conventions.rules == Rules::StoredJob {
                    parser.keep_headers();
                }
                parser.keeps_empty_rows = *keeps_empty_rows;
                Box::new(parser)
            }
            Format::Libsvm(layout) => Box::new(libsvm::Libsvm::new(layout.clone(), self)),
            Format::Idx(header) => Box::new(idx::Idx::new(header)?),
            Format::Jsonl => Box::new(jsonl::Jsonl::new(&self.columns)),
            Format::Tfrecord | Format::Recordio => {
                Box::new(example::Examples::new(&self.columns, self.format == Format::Tfrecord))
            }
            Format::Parquet | Format::Numpy(_) | Format::Images | Format::Histories => {
                Box::new(packed::Packed(self.columns.len()))
            }
        };
        Ok((parser, Row { partitions: self.partitions.clone(), ..Row::default() }))
    }

    /// Calls `visit` on each record of `input`, which begins at `at`: with its place, and its row or
    /// what is wrong with it.
    pub(crate) fn parse(
        &self,
        (parser, row): &mut Parsing,
        (input, mut at): (&mut dyn BufRead, Position),
        mut visit: impl FnMut(Position, Result<&Row, String>) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        parser.reset();
        while !input.fill_buf().map_err(|e| unreadable(&self.path, &e))?.is_empty() {
            let flow = match parser.next(input, &mut at, row) {
                Ok(true) => visit(row.start, Ok(row))?,
                Ok(false) => break,
                Err(Fault::Malformed(why)) => visit(row.start, Err(why))?,
                Err(fault) => return Err(self.explain(row.start, fault)),
            };
            if flow.is_break() {
                break;
            }
        }
        Ok(())
    }

    /// Calls `visit` on the sound rows from the first, until it returns false. Others are for the
    /// full pass to report.
    pub(crate) fn sample(&self, mut visit: impl FnMut(&Row) -> bool) -> Result<()> {
        self.parse(&mut self.parser()?, (&mut self.body()?, self.start), |_, row| {
            Ok(if row.is_ok_and(|row| !visit(row)) {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            })
        })
    }

    pub(crate) fn explain(&self, at: Position, fault: Fault) -> Error {
        match fault {
            Fault::Io(error) => unreadable(&self.path, &error),
            Fault::Malformed(why) | Fault::Broken(why) => self.malformed(at, why),
        }
    }

    /// The error for the record at `at`.
    pub(crate) fn malformed(&self, at: Position, why: impl Display) -> Error {
        let (path, number) = (self.path.display(), at.lines + 1);
        let image = (self.format == Format::Images)
            .then(|| images::path_of(&self.path, at.lines))
            .flatten();
        Error::input(match (&self.format, image) {
            (_, Some(image)) => format!("{}: {why}", image.display()),
            (Format::Delimited { .. } | Format::Libsvm(_) | Format::Jsonl, _) => {
                format!("{path}:{number}: {why}")
            }
            _ => format!("{path}, record {number}: {why}"),
        })
    }
}
