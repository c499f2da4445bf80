//! Reads any part of a file.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use bytes::{Buf, Bytes};

use super::{Object, with_retries};

/// A stream from S3 starts with a small request, since often only its head is wanted.
const FIRST_REQUEST_BYTES: u64 = 1 << 18;
const MAX_REQUEST_BYTES: u64 = 32 << 20;

#[derive(Clone, Debug)]
enum Source {
    Local(Arc<File>),
    /// With its ETag, which every read insists on.
    Remote(Object, Option<String>),
}

/// An open file.
#[derive(Clone, Debug)]
pub struct Reader {
    source: Source,
    size: u64,
}

impl Reader {
    /// Opens a file, or finds an object.
    pub fn open(path: &Path) -> io::Result<Self> {
        let Some(object) = Object::at(path)? else {
            let file = with_retries(|| File::open(path))?;
            let size = with_retries(|| file.metadata())?.len();
            return Ok(Self { size, source: Source::Local(file.into()) });
        };
        let found = object.head()?;
        Ok(Self { size: found.size, source: Source::Remote(object, found.e_tag) })
    }

    /// Its length.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// What S3 calls this version of the object.
    pub fn etag(&self) -> Option<&str> {
        if let Source::Remote(_, etag) = &self.source { etag.as_deref() } else { None }
    }

    /// The bytes in each of `ranges`. One that is beyond the file allocates nothing.
    pub fn ranges(&self, ranges: &[Range<u64>]) -> io::Result<Vec<Bytes>> {
        if ranges.iter().any(|range| range.start > range.end || range.end > self.size) {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        match &self.source {
            Source::Remote(object, etag) => object.get_ranges(ranges, etag.clone()),
            Source::Local(file) => {
                let read = |range: &Range<u64>| {
                    let mut bytes = vec![0; (range.end - range.start) as usize];
                    with_retries(|| file.read_exact_at(&mut bytes, range.start))
                        .map(|()| bytes.into())
                };
                ranges.iter().map(read).collect()
            }
        }
    }

    /// The bytes in `range`.
    pub fn range(&self, range: Range<u64>) -> io::Result<Bytes> {
        Ok(self.ranges(&[range])?.remove(0))
    }

    /// Fills `out` from `offset`.
    pub fn read_exact_at(&self, out: &mut [u8], offset: u64) -> io::Result<()> {
        match &self.source {
            Source::Local(file) => with_retries(|| file.read_exact_at(out, offset)),
            Source::Remote(..) => {
                (&*self.range(offset..offset + out.len() as u64)?).read_exact(out)
            }
        }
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
        let count = match &self.reader.source {
            Source::Local(file) => with_retries(|| file.read_at(out, self.offset))?,
            Source::Remote(..) => {
                if self.fetched.is_empty() && self.offset < self.reader.size {
                    let end = self.reader.size.min(self.offset + self.request_bytes);
                    self.fetched = self.reader.range(self.offset..end)?;
                    self.request_bytes = MAX_REQUEST_BYTES.min(4 * self.request_bytes);
                }
                (&mut self.fetched).reader().read(out)?
            }
        };
        self.offset += count as u64;
        Ok(count)
    }
}

impl Seek for Stream {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let offset = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::End(step) => self.reader.size.checked_add_signed(step),
            SeekFrom::Current(step) => self.offset.checked_add_signed(step),
        };
        let offset = offset.ok_or(io::ErrorKind::InvalidInput)?;
        if offset != self.offset {
            *self = Self { offset, ..self.reader.stream() };
        }
        Ok(offset)
    }
}
