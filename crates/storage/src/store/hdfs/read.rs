//! Reads one version of a file in HDFS.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use hdfs_native::client::FileStatus;
use hdfs_native::file::FileReader;
use parking_lot::Mutex;

use super::file::Entry;
use crate::store::remote::{Ranges, RemoteFile};
use crate::store::{Fault, OpenFile};

const READS_IN_FLIGHT: usize = 8;

/// Where a file's blocks were when it was last asked.
type Blocks = Arc<FileReader>;

/// HDFS has no ETags, but a file that is replaced or grows gets a new time.
fn version(status: &FileStatus) -> String {
    format!("{}-{}", status.modification_time, status.length)
}

fn locate_once(entry: &Entry) -> io::Result<(String, Blocks)> {
    let (status, blocks) = entry.call_once(|client, path| async move {
        let status = client.get_file_info(&path).await?;
        let blocks = if status.isdir { None } else { Some(client.read(&path).await?) };
        Ok((status, blocks))
    })?;
    let blocks = blocks.ok_or(ErrorKind::IsADirectory)?;
    if blocks.file_length() != status.length {
        return Err(Fault::transient(
            "it is still being written; run the same command once it is whole",
        ));
    }
    Ok((version(&status), Arc::new(blocks)))
}

fn read_once(entry: &Entry, blocks: Blocks, ranges: &[Range<u64>]) -> io::Result<Vec<Bytes>> {
    let place = |range: &Range<u64>| (range.start as usize, (range.end - range.start) as usize);
    let places = Vec::from_iter(ranges.iter().map(place));
    let bytes = places.iter().map(|(_, length)| length).sum();
    let read = move |(offset, length)| {
        let blocks = blocks.clone();
        async move { blocks.read_range(offset, length).await }
    };
    let all = stream::iter(places).map(read).buffered(READS_IN_FLIGHT).try_collect();
    entry.cluster.call_once(bytes, all)
}

/// The whole of whichever version is there.
pub(super) fn whole(entry: &Entry) -> io::Result<Vec<u8>> {
    entry.cluster.with_retries(|| {
        let blocks = entry.call_once(|client, path| async move { client.read(&path).await })?;
        let all = 0..blocks.file_length() as u64;
        Ok(read_once(entry, Arc::new(blocks), &[all])?.remove(0).into())
    })
}

pub(super) fn open(entry: Entry) -> io::Result<Arc<dyn OpenFile>> {
    let (version, blocks) = entry.cluster.with_retries(|| locate_once(&entry))?;
    let (size, etag) = (blocks.file_length() as u64, Some(version.clone()));
    let source = Version { entry, version, blocks: Mutex::new(Some(blocks)) };
    Ok(Arc::new(RemoteFile { source, size, etag }))
}

struct Version {
    entry: Entry,
    version: String,
    /// `None` after a failed read, since blocks move and the tokens for them expire.
    blocks: Mutex<Option<Blocks>>,
}

impl Version {
    fn blocks(&self) -> io::Result<Blocks> {
        let mut known = self.blocks.lock();
        if let Some(blocks) = &*known {
            return Ok(blocks.clone());
        }
        match locate_once(&self.entry)? {
            (version, blocks) if version == self.version => Ok(known.insert(blocks).clone()),
            _ => Err(Fault::replaced()),
        }
    }
}

impl std::fmt::Debug for Version {
    fn fmt(&self, to: &mut std::fmt::Formatter) -> std::fmt::Result {
        to.debug_tuple("Version").field(&self.entry).field(&self.version).finish()
    }
}

impl Ranges for Version {
    fn fetch(&self, ranges: &[Range<u64>]) -> io::Result<Vec<Bytes>> {
        self.entry.cluster.with_retries(|| {
            read_once(&self.entry, self.blocks()?, ranges)
                .inspect_err(|_| *self.blocks.lock() = None)
        })
    }
}
