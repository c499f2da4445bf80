//! Reads a file that has arrived, some rows at a time.

use std::io::{BufRead, Read};
use std::path::Path;
use std::sync::Arc;

use gradhive_core::settings::Settings;
use gradhive_core::stream::FileMark;
use gradhive_core::{Error, Result};
use gradhive_model::Schema;

use super::records::{RowDecoder, StreamRecords};
use crate::conventions::Rules;
use crate::format::{
    self, ColumnNames, DataFile, Fault, Format, Opening, Parsing, Position, open_all,
};
use crate::needs::trained_from;
use crate::scan::{open_to_read, project};
use crate::source::unreadable;
use crate::stamp::Stamp;
use crate::{Notes, sniff};

const CHECKED_BYTES: u64 = 1 << 20;

/// What the file at `path` holds now.
pub fn file_mark(path: &Path) -> Result<FileMark> {
    Stamp::take(path).map(Stamp::into_mark)
}

/// Whether a file seems to have been written to its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// It has no rows.
    Empty,
    /// It does.
    Whole,
    /// Its last line has no line end, and so may have lost some of its last value.
    OpenLine,
    /// It ends inside a record, or it can't be read at all.
    Broken,
}

impl Ending {
    /// That of the file at `path`, with the number of its sound rows, up to `most_counted`.
    pub fn of(path: &Path, settings: &Settings, most_counted: u64) -> (Self, u64) {
        let attempt = || {
            if format::is_empty(path)? {
                return Ok((Self::Empty, 0));
            }
            let opening = Opening {
                names: ColumnNames { all: &settings.column_names.0, ..Default::default() },
                encoding: settings.encoding.as_deref(),
                rules: Rules::Current,
                finds_every_key: false,
            };
            let paths = (&[path.to_owned()][..], &settings.table_versions);
            let (file, mut rows) = (open_all(paths, opening, &mut Notes::default())?.remove(0), 0);
            file.sample(|_| {
                rows += 1;
                rows < most_counted
            })?;
            Result::<_>::Ok((check_through(&file)?, rows))
        };
        attempt().unwrap_or((Self::Broken, 0))
    }
}

/// Reads all of `file`, so that one which is cut short or in another encoding is refused before any of
/// it is trained on.
fn check_through(file: &DataFile) -> Result<Ending> {
    let (mut input, mut at) = (file.body()?, file.start);
    let unreadable = |error| unreadable(&file.path, &error);
    if input.fill_buf().map_err(unreadable)?.is_empty() {
        return Ok(Ending::Empty);
    }
    if !file.format.is_text() {
        // Parquet has its index at its end, so it is whole if it opens.
        return if file.format == Format::Parquet { Ok(()) } else { file.sample(|_| true) }
            .map(|()| Ending::Whole);
    }
    let mut text = Vec::new();
    while !input.fill_buf().map_err(unreadable)?.is_empty() {
        text.clear();
        // The rest of the line follows, so that no character is split.
        input.by_ref().take(CHECKED_BYTES).read_to_end(&mut text).map_err(unreadable)?;
        input.by_ref().take(16 * CHECKED_BYTES).read_until(b'\n', &mut text).map_err(unreadable)?;
        file.check_utf8(&text, at)?;
        at.lines += memchr::memchr_iter(b'\n', &text).count() as u64;
    }
    let last = text.rsplit(|byte| b"\r\n".contains(byte)).next().unwrap_or_default();
    let (mut parser, mut row) = file.parser()?;
    Ok(match parser.next(&mut &*last, &mut at, &mut row) {
        _ if last.trim_ascii().is_empty() => Ending::Whole,
        Ok(_) if file.format == Format::Jsonl => Ending::Whole,
        Ok(_) => Ending::OpenLine,
        Err(_) => Ending::Broken,
    })
}

/// A place in an open file.
pub struct FileCursor {
    file: DataFile,
    parsing: Parsing,
    input: Box<dyn BufRead + Send>,
    at: Position,
    decoder: RowDecoder,
    /// The rows before that place, sound or not.
    pub rows: u64,
    /// Whether there are none after it.
    pub is_at_end: bool,
}

impl FileCursor {
    /// Opens `path` to be read under `schema`, from the row that follows the first so many `rows`.
    pub fn open(
        (path, rows): (&Path, u64),
        schema: &Arc<Schema>,
        settings: &Settings,
    ) -> Result<Self> {
        let (notes, names) = (&mut Notes::default(), trained_from(schema));
        let mut files = open_to_read(&[path.to_owned()], (schema, false), settings, notes)?;
        if files[0].format == Format::Images || !files[0].companions().is_empty() {
            return Err(Error::input(format!(
                "{} has its labels elsewhere, and --watch reads each file alone; write the records as \
                 Parquet, TFRecord or .npz",
                path.display()
            )));
        }
        files[0].allow_missing(&names);
        project(&mut files, &Vec::from_iter(names.iter().map(String::as_str)))?;
        sniff::settle(&mut files, (schema, false), settings, notes)?;
        let file = files.remove(0);
        if rows == 0 {
            check_through(&file)?;
        }
        let mut cursor = Self {
            parsing: file.parser()?,
            input: file.body()?,
            at: file.start,
            decoder: RowDecoder::new(schema, &file)?,
            rows: 0,
            is_at_end: false,
            file,
        };
        cursor.pass(rows, None).map(|()| cursor)
    }

    /// Adds the next rows to `out`, up to `most`.
    pub fn read(&mut self, most: u64, out: &mut StreamRecords) -> Result<()> {
        self.pass(most, Some(out))
    }

    fn pass(&mut self, most: u64, mut out: Option<&mut StreamRecords>) -> Result<()> {
        let Self { file, parsing: (parser, row), input, at, decoder, rows, is_at_end } = self;
        let end = rows.saturating_add(most);
        loop {
            *is_at_end |= input.fill_buf().map_err(|e| unreadable(&file.path, &e))?.is_empty();
            if *is_at_end || *rows == end {
                return Ok(());
            }
            let parsed = match parser.next(input, at, row) {
                Ok(true) => Ok(()),
                Ok(false) => {
                    *is_at_end = true;
                    continue;
                }
                Err(Fault::Malformed(why)) => Err(why),
                Err(fault) => return Err(file.explain(row.start, fault)),
            };
            *rows += 1;
            if let Some(out) = &mut out
                && let Err(why) = parsed.and_then(|()| decoder.add(row, out))
            {
                out.skip(|| file.malformed(row.start, why).message);
            }
        }
    }
}
