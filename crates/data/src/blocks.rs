//! Fetches any block of a dataset.
//!
//! A file that allows no cheap seek is unpacked once, into an unlinked temporary file.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use gradhive_core::paths::is_remote;
use gradhive_core::{Error, Result};
use gradhive_storage::store::Reader;

use crate::Dataset;
use crate::dataset::IndexedFile;
use crate::format::parquet::Parquet;
use crate::format::{Format, Position, Records};
use crate::source::unreadable;
use crate::stamp::Stamp;

const MAX_OPEN_FILES: usize = 256;
/// A larger block is parsed as it is read. A run of blank lines can make one of any size.
const MAX_FETCHED_BYTES: u64 = 32 << 20;
const PIECE_BYTES: usize = 1 << 20;

/// Whether a block is small enough for [`Access::fetch`].
pub(crate) fn is_fetched(indexed: &IndexedFile, block: usize) -> bool {
    indexed.bounds[block + 1].offset - indexed.bounds[block].offset <= MAX_FETCHED_BYTES
}

/// A spool from an offset on. Many threads read it, so none may move its position.
struct SpoolTail(Arc<File>, u64);

impl Read for SpoolTail {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(out, self.1).inspect(|&count| self.1 += count as u64)
    }
}

/// An open file, whose blocks any thread can fetch.
#[derive(Clone)]
pub(crate) enum Access {
    Bytes(Reader),
    Records(Arc<dyn Records>),
    /// Its records are decoded by columns, with no bytes in between.
    Parquet(Arc<Parquet>),
    /// With where it starts in the spool. One spool keeps open files few.
    Spooled(Arc<File>, u64),
}

impl Access {
    /// Whether a fetch takes long enough to be worth a thread.
    pub(crate) fn is_slow(&self) -> bool {
        match self {
            Self::Bytes(reader) => reader.etag().is_some(),
            other => matches!(other, Self::Records(_)),
        }
    }

    /// Replaces `out` with the bytes of a block.
    pub(crate) fn fetch(
        &self,
        indexed: &IndexedFile,
        block: usize,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        let (start, end) = (indexed.bounds[block], indexed.bounds[block + 1]);
        out.resize((end.offset - start.offset) as usize, 0);
        let fetched = match self {
            Self::Bytes(reader) => reader.read_exact_at(out, start.offset),
            Self::Spooled(spool, base) => spool.read_exact_at(out, base + start.offset),
            Self::Records(_) | Self::Parquet(_) => {
                self.reader(start..end).and_then(|mut packed| packed.read_exact(out))
            }
        };
        fetched.map_err(|e| unreadable(&indexed.file.path, &e))
    }

    /// The bytes of a block, a piece at a time.
    pub(crate) fn stream(
        &self,
        indexed: &IndexedFile,
        block: usize,
    ) -> Result<impl BufRead + use<>> {
        let (start, end) = (indexed.bounds[block], indexed.bounds[block + 1]);
        let rest = self.reader(start..end).map_err(|e| unreadable(&indexed.file.path, &e))?;
        Ok(io::BufReader::with_capacity(PIECE_BYTES, rest.take(end.offset - start.offset)))
    }

    /// It may go on past the end of `range`.
    fn reader(&self, Range { start, end }: Range<Position>) -> io::Result<Box<dyn Read>> {
        Ok(match self {
            Self::Bytes(reader) => {
                let mut stream = reader.stream();
                stream.seek(SeekFrom::Start(start.offset))?;
                Box::new(stream)
            }
            Self::Spooled(spool, base) => Box::new(SpoolTail(spool.clone(), base + start.offset)),
            Self::Records(records) => records.packed(start.lines..end.lines)?,
            Self::Parquet(file) => file.packed(start.lines..end.lines)?,
        })
    }
}

#[derive(Default)]
pub(crate) struct OpenFiles {
    /// By their numbers in the dataset.
    open: HashMap<usize, Access>,
    spooled: usize,
    spool: Option<Arc<File>>,
    /// As last verified.
    stamps: HashMap<usize, Vec<Stamp>>,
    holds_parquet: bool,
}

impl OpenFiles {
    /// A reader that `holds_parquet` decodes each such file whole, so it needs no cheap seek in them.
    pub(crate) fn new(holds_parquet: bool) -> Self {
        Self { holds_parquet, ..Self::default() }
    }

    pub(crate) fn get(&mut self, dataset: &Dataset, file: usize) -> Result<Access> {
        if let Some(access) = self.open.get(&file) {
            return Ok(access.clone());
        }
        if self.open.len() - self.spooled == MAX_OPEN_FILES {
            self.open.retain(|_, access| matches!(access, Access::Spooled(..)));
        }
        let access = self.open(dataset, &dataset.files[file]);
        // From here on, each read from S3 insists on the version that was opened.
        self.stamps(dataset, file).filter(|stamp| stamp.is_costly()).try_for_each(Stamp::verify)?;
        Ok(self.open.entry(file).or_insert(access?).clone())
    }

    /// Fails if a local file has changed.
    pub(crate) fn verify(&mut self, dataset: &Dataset, file: usize) -> Result<()> {
        self.stamps(dataset, file).filter(|stamp| !stamp.is_costly()).try_for_each(Stamp::verify)
    }

    fn stamps(
        &mut self,
        dataset: &Dataset,
        file: usize,
    ) -> impl Iterator<Item = &mut Stamp> + use<'_> {
        self.stamps.entry(file).or_insert_with(|| dataset.files[file].stamps.clone()).iter_mut()
    }

    fn open(
        &mut self,
        dataset: &Dataset,
        IndexedFile { file, .. }: &IndexedFile,
    ) -> Result<Access> {
        let unreadable = |error| unreadable(&file.path, &error);
        if file.is_plain() && (dataset.is_streamed || !is_remote(&file.path)) {
            return Reader::open(&file.path).map(Access::Bytes).map_err(unreadable);
        }
        if file.format == Format::Parquet {
            let parquet = Parquet::of(file).map_err(unreadable)?;
            if self.holds_parquet || dataset.is_streamed && parquet.seeks_cheaply() {
                return Ok(Access::Parquet(parquet.into()));
            }
        } else if let Some(records) = file.records().map_err(unreadable)? {
            return Ok(Access::Records(records.into()));
        }
        let no_room = |error: io::Error| {
            let (path, folder) = (file.path.display(), std::env::temp_dir());
            Error::failed(format!(
                "can't unpack {path} into {}: {error}; point TMPDIR at a folder with room",
                folder.display()
            ))
        };
        let mut spool = match &self.spool {
            Some(spool) => spool.clone(),
            None => self.spool.insert(tempfile::tempfile().map_err(no_room)?.into()).clone(),
        };
        let (base, mut contents) =
            (spool.seek(SeekFrom::End(0)).map_err(no_room)?, file.contents().map_err(unreadable)?);
        let mut out = io::BufWriter::with_capacity(1 << 18, spool.clone());
        while let piece @ [_, ..] = contents.fill_buf().map_err(unreadable)? {
            let len = piece.len();
            out.write_all(piece).map_err(no_room)?;
            contents.consume(len);
        }
        out.flush().map_err(no_room)?;
        self.spooled += 1;
        Ok(Access::Spooled(spool, base))
    }
}
