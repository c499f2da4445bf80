//! Reads any part of a file.

use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, Bytes};

use super::{Location, OpenFile};

/// A stream from a remote store starts with a small request, since often only its head is wanted.
const FIRST_REQUEST_BYTES: u64 = 1 << 18;
const MAX_REQUEST_BYTES: u64 = 32 << 20;

/// An open file.
#[derive(Clone, Debug)]
pub struct Reader(Arc<dyn OpenFile>);

impl Reader {
    /// Opens a file, or finds an object.
    pub fn open(file: impl Into<Location>) -> io::Result<Self> {
        let file = file.into();
        file.store().open(file.path()).map(Self)
    }

    /// Its length.
    pub fn size(&self) -> u64 {
        self.0.size()
    }

    /// What a remote store calls this version of the file.
    pub fn etag(&self) -> Option<&str> {
        self.0.etag()
    }

    /// The bytes in each of `ranges`. One that is beyond the file allocates nothing.
    pub fn ranges(&self, ranges: &[Range<u64>]) -> io::Result<Vec<Bytes>> {
        if ranges.iter().any(|range| range.start > range.end || range.end > self.size()) {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.0.ranges(ranges)
    }

    /// The bytes in `range`.
    pub fn range(&self, range: Range<u64>) -> io::Result<Bytes> {
        Ok(self.ranges(&[range])?.remove(0))
    }

    /// Fills `out` from `offset`.
    pub fn read_exact_at(&self, out: &mut [u8], offset: u64) -> io::Result<()> {
        self.0.read_exact_at(out, offset)
    }

    /// The file from its start.
    pub fn stream(&self) -> Stream {
        Stream {
            reader: self.clone(),
            offset: 0,
            fetched: Bytes::new(),
            request_bytes: FIRST_REQUEST_BYTES,
        }
    }
}

/// A place in a [`Reader`].
#[derive(Debug)]
pub struct Stream {
    reader: Reader,
    offset: u64,
    /// From `offset` on.
    fetched: Bytes,
    request_bytes: u64,
}

impl Read for Stream {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = if self.reader.0.is_remote() {
            if self.fetched.is_empty() && self.offset < self.reader.size() {
                let end = self.reader.size().min(self.offset + self.request_bytes);
                self.fetched = self.reader.range(self.offset..end)?;
                self.request_bytes = MAX_REQUEST_BYTES.min(4 * self.request_bytes);
            }
            (&mut self.fetched).reader().read(out)?
        } else {
            self.reader.0.read_at(out, self.offset)?
        };
        self.offset += count as u64;
        Ok(count)
    }
}

impl Seek for Stream {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let offset = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::End(step) => self.reader.size().checked_add_signed(step),
            SeekFrom::Current(step) => self.offset.checked_add_signed(step),
        };
        let offset = offset.ok_or(io::ErrorKind::InvalidInput)?;
        if offset != self.offset {
            *self = Self { offset, ..self.reader.stream() };
        }
        Ok(offset)
    }
}
