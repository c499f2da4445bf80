//! An open file in a remote store, where each read is a request for some ranges.

use std::fmt::Debug;
use std::io::{self, ErrorKind, Read};
use std::ops::Range;

use bytes::Bytes;

use super::OpenFile;

/// Fetches parts of one version of a file.
pub(super) trait Ranges: Debug + Send + Sync {
    /// The bytes in each of `ranges`, which are within the file.
    fn fetch(&self, ranges: &[Range<u64>]) -> io::Result<Vec<Bytes>>;
}

#[derive(Debug)]
pub(super) struct RemoteFile<R> {
    pub source: R,
    pub size: u64,
    pub etag: Option<String>,
}

impl<R: Ranges> OpenFile for RemoteFile<R> {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, out: &mut [u8], offset: u64) -> io::Result<usize> {
        let count = self.size.saturating_sub(offset).min(out.len() as u64) as usize;
        self.read_exact_at(&mut out[..count], offset.min(self.size)).map(|()| count)
    }

    fn read_exact_at(&self, out: &mut [u8], offset: u64) -> io::Result<()> {
        let range = offset..offset + out.len() as u64;
        if range.end > self.size {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        (&*self.ranges(&[range])?[0]).read_exact(out)
    }

    fn ranges(&self, ranges: &[Range<u64>]) -> io::Result<Vec<Bytes>> {
        self.source.fetch(ranges)
    }

    fn is_remote(&self) -> bool {
        true
    }

    fn etag(&self) -> Option<&str> {
        self.etag.as_deref()
    }
}
