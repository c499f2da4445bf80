//! Blocking calls for one path in HDFS.

use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use gradhive_core::paths::cluster_and_path;
use hdfs_native::client::FileStatus;
use hdfs_native::file::FileWriter;
use hdfs_native::{Client, HdfsError, WriteOptions};

use super::cluster::{Cluster, absent};
use crate::store::{NewFile, Readers, TEMPORARY};

/// A file up to this size is held until it is finished, so that a failed write can be repeated.
const PIECE_BYTES: usize = 32 << 20;
/// About how much the library may still hold when a write returns, which closing must send.
const UNSENT_BYTES: usize = 4 << 20;

/// A file or a folder, which may not exist.
#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub cluster: Arc<Cluster>,
    /// From the cluster's root.
    path: String,
}

impl Entry {
    pub(super) fn at(url: &Path) -> io::Result<Self> {
        let (cluster, path) = cluster_and_path(url).ok_or(ErrorKind::InvalidInput)?;
        Ok(Self { cluster: Cluster::named(cluster)?, path: format!("/{path}") })
    }

    pub(super) fn call_once<T: Send + 'static, F>(
        &self,
        call: impl FnOnce(Client, String) -> F,
    ) -> io::Result<T>
    where
        F: Future<Output = hdfs_native::Result<T>> + Send + 'static,
    {
        self.cluster.call_once(0, call(self.cluster.client()?, self.path.clone()))
    }

    fn call<T: Send + 'static, F>(&self, call: impl Fn(Client, String) -> F) -> io::Result<T>
    where
        F: Future<Output = hdfs_native::Result<T>> + Send + 'static,
    {
        self.cluster.with_retries(|| self.call_once(&call))
    }

    pub(super) fn status(&self) -> io::Result<FileStatus> {
        self.call(|client, path| async move { client.get_file_info(&path).await })
    }

    /// What is just below it, by name.
    pub(super) fn children(&self) -> io::Result<Vec<(String, FileStatus)>> {
        let listed =
            self.call(|client, path| async move { client.list_status(&path, false).await })?;
        // A file's listing is the file itself.
        if listed.iter().any(|status| status.path == self.path) {
            return Err(ErrorKind::NotADirectory.into());
        }
        let name = |status: &FileStatus| status.path.rsplit('/').next().unwrap_or("").to_owned();
        Ok(listed.into_iter().map(|status| (name(&status), status)).collect())
    }

    pub(super) fn make_folder(&self) -> io::Result<()> {
        let mode = self.cluster.allowed_mode;
        self.call(|client, path| async move { client.mkdirs(&path, mode, true).await })
    }

    /// Removes a file, or a folder that is empty.
    pub(super) fn remove(&self) -> io::Result<()> {
        let was_there =
            self.call(|client, path| async move { client.delete(&path, false).await })?;
        was_there.then_some(()).ok_or_else(absent)
    }

    pub(super) fn rename(&self, to: &Self) -> io::Result<()> {
        self.move_to(to, IfExists::Replace)
    }

    fn move_to(&self, to: &Self, existing: IfExists) -> io::Result<()> {
        let mut is_retry = false;
        self.cluster.with_retries(|| match self.rename_once(to, existing) {
            // An earlier try has moved it, and only its reply was lost.
            Err(error) if is_retry && error.kind() == ErrorKind::NotFound => to.status().map(drop),
            outcome => {
                is_retry = true;
                outcome
            }
        })
    }

    /// Fails unless a file can be made beside it.
    pub(super) fn check_writable(&self) -> io::Result<()> {
        self.cluster.with_retries(|| Partial::beside(self, Readers::Anyone)?.close())
    }

    fn rename_once(&self, to: &Self, existing: IfExists) -> io::Result<()> {
        let (to, replaces) = (to.path.clone(), existing == IfExists::Replace);
        self.call_once(|client, from| async move { client.rename(&from, &to, replaces).await })
    }

    /// Writes a whole file, which appears in one step.
    pub(super) fn put(
        &self,
        contents: &[u8],
        readers: Readers,
        existing: IfExists,
    ) -> io::Result<()> {
        let contents = Bytes::copy_from_slice(contents);
        self.cluster.with_retries(|| {
            let mut partial = Partial::beside(self, readers)?;
            partial.write(contents.clone())?;
            partial.put_in_place(self, existing)
        })
    }

    pub(super) fn upload(self) -> Upload {
        Upload { destination: self, partial: None, pending: Vec::new() }
    }
}

/// What to do about a file that has the name already.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum IfExists {
    Replace,
    Fail,
}

/// A file under a temporary name. Dropping it removes it.
struct Partial {
    entry: Entry,
    /// `None` once a write has failed.
    writer: Option<FileWriter>,
    is_in_place: bool,
}

impl Partial {
    fn beside(destination: &Entry, readers: Readers) -> io::Result<Self> {
        let folder = destination.path.rsplit_once('/').map_or("", |(folder, _)| folder);
        let own = getrandom::u64().map_err(io::Error::other)?;
        let entry =
            Entry { path: format!("{folder}/{TEMPORARY}{own:016x}"), ..destination.clone() };
        let wanted = if readers == Readers::Owner { 0o600 } else { 0o666 };
        let options = WriteOptions::default().permission(wanted & entry.cluster.allowed_mode);
        let writer =
            entry.call_once(|client, path| async move { client.create(&path, options).await });
        Ok(Self { writer: Some(writer?), entry, is_in_place: false })
    }

    fn take_writer(&mut self) -> io::Result<FileWriter> {
        self.writer.take().ok_or_else(|| io::Error::other("an earlier part failed"))
    }

    fn write(&mut self, bytes: Bytes) -> io::Result<()> {
        let (mut writer, length) = (self.take_writer()?, bytes.len());
        let write =
            async move { writer.write_bytes(bytes).await.map(|_| writer).map_err(of_datanode) };
        self.writer = Some(self.entry.cluster.call_once(length, write)?);
        Ok(())
    }

    fn close(&mut self) -> io::Result<()> {
        let mut writer = self.take_writer()?;
        let close = async move {
            match writer.hsync().await {
                // An erasure-coded file can't be synced, and relies on its parity.
                Ok(()) | Err(HdfsError::OperationFailed(_)) => writer.close().await,
                Err(error) => Err(of_datanode(error)),
            }
        };
        self.entry.cluster.call_once(UNSENT_BYTES, close)
    }

    fn put_in_place(mut self, destination: &Entry, existing: IfExists) -> io::Result<()> {
        self.close()?;
        self.entry.move_to(destination, existing)?;
        self.is_in_place = true;
        Ok(())
    }
}

/// The library doesn't say whose connection failed. While data is sent, it is most likely a DataNode's.
fn of_datanode(error: HdfsError) -> HdfsError {
    match error {
        HdfsError::IOError(cause) => HdfsError::DataTransferError(cause.to_string()),
        other => other,
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        if !self.is_in_place {
            let _ = self
                .entry
                .call_once(|client, path| async move { client.delete(&path, false).await });
        }
    }
}

/// A file that appears when it is finished. Dropping it leaves nothing.
pub(super) struct Upload {
    destination: Entry,
    partial: Option<Partial>,
    pending: Vec<u8>,
}

impl std::fmt::Debug for Upload {
    fn fmt(&self, to: &mut std::fmt::Formatter) -> std::fmt::Result {
        to.debug_tuple("Upload").field(&self.destination).finish()
    }
}

impl Write for Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = bytes.len().min(PIECE_BYTES);
        self.pending.extend_from_slice(&bytes[..count]);
        if self.pending.len() < PIECE_BYTES {
            return Ok(count);
        }
        let piece = Bytes::from(std::mem::take(&mut self.pending));
        if let Some(partial) = &mut self.partial {
            return partial.write(piece).map(|()| count);
        }
        let begin = || {
            let mut partial = Partial::beside(&self.destination, Readers::Anyone)?;
            partial.write(piece.clone()).map(|()| partial)
        };
        // The piece is kept if it can't be sent, so that the file is never finished without it.
        let begun = self.destination.cluster.with_retries(begin);
        self.partial = Some(begun.inspect_err(|_| self.pending = piece.into())?);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl NewFile for Upload {
    fn finish(self: Box<Self>) -> io::Result<()> {
        let Self { destination, partial, pending } = *self;
        let Some(mut partial) = partial else {
            return destination.put(&pending, Readers::Anyone, IfExists::Replace);
        };
        partial.write(pending.into())?;
        partial.put_in_place(&destination, IfExists::Replace)
    }
}
