//! Tells each file's format and columns from its contents.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use gradhive_core::{Error, Result, quoted};
use rayon::prelude::*;

use super::entries::{self, Entry};
use super::*;
use crate::tables::TableVersions;
use crate::{Notes, files, tfrecord};

/// How much of a file its format is told from.
const HEAD_BYTES: u64 = 1 << 20;
/// Of each file whose records name their fields, to find its columns. The first file is read as
/// far as the survey goes.
const KEY_SAMPLE_RECORDS: u64 = 1000;

/// The columns of files that have no header.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ColumnNames<'a> {
    pub all: &'a [String],
    /// Taken for a file with just so many columns: those of data to predict, which has no label.
    pub fewer: &'a [String],
    /// The only column that data to predict needs, and so may have.
    pub lone: Option<&'a str>,
}

impl<'a> ColumnNames<'a> {
    /// Those of a file with `width` columns, if any are just so many.
    pub(super) fn of_width(&self, width: usize) -> Option<&'a [String]> {
        [self.all, self.fewer].into_iter().find(|names| !names.is_empty() && names.len() == width)
    }
}

/// What a job says of how its files are to be opened.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Opening<'a> {
    pub names: ColumnNames<'a>,
    /// `--encoding`.
    pub encoding: Option<&'a str>,
    pub rules: Rules,
    /// Whether files whose records name their fields are read through, to find all their columns.
    /// Spark leaves a null out, so a column may first come anywhere.
    pub finds_every_key: bool,
}

/// The encoding that `--encoding` names, unless that is UTF-8.
fn other_encoding(name: Option<&str>) -> Result<Option<&'static str>> {
    let Some(name) = name else { return Ok(None) };
    let encoding = encoding_rs::Encoding::for_label_no_replacement(name.as_bytes()).ok_or_else(|| {
        Error::input(format!(
            "--encoding {} is unknown; give its name on the web, such as windows-1252, latin1, shift_jis or gbk",
            quoted(name)
        ))
    })?;
    Ok((encoding != encoding_rs::UTF_8).then(|| encoding.name()))
}

fn head(path: &Path) -> io::Result<(Vec<u8>, Vec<Wrapping>)> {
    let ((input, wrappings), mut head) = (source::unwrapped(path)?, Vec::new());
    input.take(HEAD_BYTES).read_to_end(&mut head)?;
    Ok((head, wrappings))
}

fn is_blank(head: &[u8]) -> bool {
    (head.len() as u64) < HEAD_BYTES
        && head.strip_prefix(BYTE_ORDER_MARK).unwrap_or(head).trim_ascii().is_empty()
}

pub(crate) fn is_empty(path: &Path) -> Result<bool> {
    match head(path) {
        Err(error) if gradhive_storage::store::is_transient(&error) => {
            Err(source::unreadable(path, &error))
        }
        // A folder of images, or a file that is damaged, is not empty either.
        head => Ok(head.is_ok_and(|(head, _)| is_blank(&head))),
    }
}

/// Opens all that `paths` lead to. A libsvm file's layout is chosen later.
pub(crate) fn open_all(
    (paths, versions): (&[PathBuf], &TableVersions),
    opening: Opening,
    notes: &mut Notes,
) -> Result<Vec<DataFile>> {
    let opening = Opening { encoding: other_encoding(opening.encoding)?, ..opening };
    let entries = entries::list(paths, versions, notes)?;
    let open = |entry| {
        let mut notes = Notes::default();
        (open(entry, opening, &mut notes), notes)
    };
    let (opened, mut files): (Vec<_>, _) = (entries.par_iter().map(open).collect(), Vec::new());
    let empty = |entry: &Entry| {
        Error::input(format!("{} is empty; remove it from the job's data", entry.path().display()))
    };
    for (entry, (file, own_notes)) in entries.iter().zip(opened) {
        notes.merge(own_notes);
        match file? {
            Some(file) => files.push(file),
            None if matches!(entry, Entry::Named(_)) => return Err(empty(entry)),
            // Spark writes one for a partition with no rows.
            None => notes.add(format!("passed over {}, which is empty", entry.path().display())),
        }
    }
    if files.is_empty() {
        return Err(entries.first().map_or(
            Error::input("no data is named; give its PATH, and the job file as --job-file"),
            empty,
        ));
    }
    if files[0].format.is_keyed() && !opening.finds_every_key {
        files[0].columns = keys(&files[0], SURVEY_ROWS)?;
    }
    share_keys(&mut files);
    Ok(files)
}

/// `None` if it is empty.
fn open(entry: &Entry, opening: Opening, notes: &mut Notes) -> Result<Option<DataFile>> {
    let (path, names) = (entry.path(), opening.names);
    let (unreadable, refuse) = (
        |e| unreadable(path, &e),
        |why: &str| Err(Error::input(format!("{} {why}", path.display()))),
    );
    let new = |format, columns| DataFile {
        path: path.to_owned(),
        format,
        columns,
        start: Position::default(),
        partitions: files::partitions(path),
        wrappings: Vec::new(),
        conventions: Conventions { rules: opening.rules, ..Conventions::default() },
        table: None,
    };
    if let Entry::Delta(file) = entry {
        let (columns, part) = parquet::columns_in_table(file).map_err(unreadable)?;
        let (partitions, table) = (file.partitions(), Some(part.into()));
        return Ok(Some(DataFile { partitions, table, ..new(Format::Parquet, columns) }));
    }
    if matches!(entry, Entry::Images(_)) {
        return Ok(Some(new(Format::Images, images::COLUMNS.map(String::from).into())));
    }
    let (head, wrappings) = head(path).map_err(unreadable)?;
    let new = |format, columns| DataFile { wrappings: wrappings.clone(), ..new(format, columns) };
    let zero = head.iter().take(4096).position(|&byte| byte == 0);
    let mut file = if is_blank(&head) {
        return Ok(None);
    } else if tfrecord::recognizes(&head) {
        new(Format::Tfrecord, Vec::new())
    } else if recordio::recognizes(&head) {
        new(Format::Recordio, Vec::new())
    } else if parquet::recognizes(&head) && zero.is_some() {
        if !wrappings.is_empty() {
            return refuse(
                "is Parquet inside gzip or zstd; unpack it, since Parquet compresses its own pages",
            );
        }
        new(Format::Parquet, parquet::Parquet::open(path).map_err(unreadable)?.names())
    } else if numpy::recognizes(&head) {
        let slots = numpy::open(path, &head, names).map_err(unreadable)?;
        let columns = slots.iter().map(|(name, _)| name.clone()).collect();
        new(Format::Numpy(slots.into_iter().collect()), columns)
    } else if idx::recognizes(&head) {
        let (header, start) = idx::open(path, &head)?;
        DataFile { start, ..new(Format::Idx(header), vec!["label".to_owned(), "image".to_owned()]) }
    } else {
        let mut file = new(Format::delimited(b',', false), Vec::new());
        // A byte-order mark has already said what the encoding is.
        let is_marked = wrappings.contains(&Wrapping::Utf16) || head.starts_with(BYTE_ORDER_MARK);
        file.conventions.encoding = opening.encoding.filter(|_| !is_marked).map(str::to_owned);
        open_text(file, head, names, notes)?
    };
    if file.format.is_keyed() {
        file.columns =
            keys(&file, if opening.finds_every_key { u64::MAX } else { KEY_SAMPLE_RECORDS })?;
    }
    let mut seen = std::collections::HashSet::new();
    if let Some(name) = file.columns.iter().find(|name| !name.is_empty() && !seen.insert(*name)) {
        return refuse(&format!("has two columns called {}; rename one", quoted(name)));
    }
    Ok(Some(file))
}

/// Completes a `file` that is in no binary format, and begins with `head`.
fn open_text(
    mut file: DataFile,
    mut head: Vec<u8>,
    names: ColumnNames,
    notes: &mut Notes,
) -> Result<DataFile> {
    let path = file.path.clone();
    if file.conventions.encoding.is_some() {
        head.clear();
        let read = file.contents().and_then(|input| input.take(HEAD_BYTES).read_to_end(&mut head));
        read.map_err(|e| unreadable(&path, &e))?;
    }
    let refuse = |why: &str| Err(Error::input(format!("{} {why}", path.display())));
    let text = head.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&head);
    file.start.offset = (head.len() - text.len()) as u64;
    if let Some(at) = text.iter().take(4096).position(|&byte| byte == 0) {
        let line = 1 + text[..at].iter().filter(|&&byte| byte == b'\n').count();
        return refuse(&format!(
            "is in no format that gradhive reads, or is damaged (line {line} has a zero byte); convert it to \
             Parquet or CSV. If it is text in UTF-16, give --encoding utf-16le"
        ));
    }
    file.check_utf8(text, file.start)?;
    if str::from_utf8(text).is_err_and(|error| error.error_len().is_some()) {
        notes.add(format!(
            "warning: {} is not UTF-8. This model's id hash, xxh3-v1, takes its bytes as they are, so its \
             categories match only if the training data had the same encoding; if that was UTF-8, give --encoding",
            path.display()
        ));
    }
    if jsonl::is_array(text) {
        refuse("is one JSON array; write it as JSON Lines, with an object on each line")
    } else if jsonl::recognizes(text) {
        Ok(DataFile { format: Format::Jsonl, ..file })
    } else if let Some(layout) = libsvm::recognize(text) {
        let columns = layout.columns(libsvm::has_qid(text));
        Ok(DataFile { format: Format::Libsvm(layout), columns, ..file })
    } else {
        dialect::open(file, (text, (head.len() as u64) < HEAD_BYTES), names, notes)
    }
}

/// The keys in a file's first `records`.
fn keys(file: &DataFile, records: u64) -> Result<Vec<String>> {
    // With no columns, no value can end a record before all its keys are met.
    let file = &DataFile { columns: Vec::new(), ..file.clone() };
    let (mut parser, mut seen, mut first_fault) = (file.parser()?, 0, None);
    file.parse(&mut parser, (&mut file.body()?, file.start), |at, row| {
        first_fault = first_fault.take().or(row.err().map(|why| (at, why)));
        seen += 1;
        Ok(if seen < records { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
    })?;
    let mut keys = parser.0.keys().map(std::mem::take).unwrap_or_default();
    if let Some((at, why)) = first_fault.filter(|_| keys.is_empty()) {
        return Err(file.malformed(at, why));
    }
    // A `tf.Example` holds its features in any order.
    if file.format != Format::Jsonl {
        keys.sort();
    }
    let mut seen = std::collections::HashSet::new();
    keys.retain(|key| seen.insert(key.to_ascii_lowercase()));
    Ok(keys)
}

/// A key that one file has is a missing value in the others.
fn share_keys(files: &mut [DataFile]) {
    let mut all = Vec::new();
    files
        .iter()
        .filter(|file| file.format.is_keyed())
        .for_each(|file| keyed::unite(&mut all, &file.columns));
    files
        .iter_mut()
        .filter(|file| file.format.is_keyed())
        .for_each(|file| keyed::unite(&mut file.columns, &all));
}

/// Reads on through files whose records name their fields, until all of `names` have been met.
pub(crate) fn find_keys(files: &mut [DataFile], names: &[&str]) -> Result<()> {
    for at in 0..files.len() {
        let file = &files[at];
        if file.format.is_keyed() && names.iter().any(|name| file.column(name).is_err()) {
            let found = keys(file, u64::MAX)?;
            files
                .iter_mut()
                .filter(|file| file.format.is_keyed())
                .for_each(|file| keyed::unite(&mut file.columns, &found));
        }
    }
    Ok(())
}
