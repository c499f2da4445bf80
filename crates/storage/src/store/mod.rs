//! One interface over disks, HDFS and object stores.
//!
//! A [`Store`] does the I/O. A [`Location`] is a path in one, and is what the job folder, checkpoints
//! and exports are built on. The functions here are for callers that have only a path or a URL.

mod appended;
mod direct;
mod disk;
mod error;
mod fenced;
mod hdfs;
mod lease;
mod location;
mod reader;
mod remote;
mod runtime;
mod s3;
mod writer;

use std::ffi::OsString;
use std::fmt::Debug;
use std::io::{self, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, slice};

use bytes::Bytes;
pub(crate) use error::removed;
pub use error::{Fault, found, is_transient, named, unreadable, unwritable, with_retries};
pub use fenced::Fence;
use gradhive_core::Result;
use gradhive_core::paths::{cluster_and_path, is_in_s3};
pub use hdfs::default_file_system;
pub use location::Location;
use object_store::ObjectStore;
pub use reader::{Reader, Stream};
pub(crate) use s3::lasting_secret;
pub use writer::Writer;

/// Begins the name of a file that is not yet whole.
pub(crate) const TEMPORARY: &str = ".gradhive-partial-";
/// Begins the name of the folder of an export that is not yet whole.
pub(crate) const UNFINISHED_EXPORT: &str = ".gradhive-partial-model-";

/// Who may read a new file, where the store has a say in that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Readers {
    Anyone,
    Owner,
}

/// Held for as long as a [`Store::claim`] should last.
pub type Claim = Box<dyn Debug + Send + Sync>;

/// A place that keeps files: a disk, HDFS or an object store.
///
/// [`Fault::of`] tells what an error means. Only [`Fault::Absent`] says that there is no such file.
pub trait Store: Debug + Send + Sync {
    /// A file's contents.
    fn read(&self, path: &Path) -> io::Result<Vec<u8>>;

    /// The length of each of `paths`, which S3 is asked for side by side.
    fn sizes(&self, paths: &[PathBuf]) -> Vec<io::Result<u64>>;

    /// What is just below `folder`.
    fn names(&self, folder: &Path) -> io::Result<Vec<String>>;

    /// Opens a file to read parts of it.
    fn open(&self, path: &Path) -> io::Result<Arc<dyn OpenFile>>;

    /// Replaces a file in one step. It outlasts a power cut once this has returned.
    fn write(&self, path: &Path, contents: &[u8], readers: Readers) -> io::Result<()>;

    /// Adds to the end of a file, which is made if there is none.
    fn append(&self, path: &Path, contents: &[u8]) -> io::Result<()>;

    /// Begins a file that takes its name only once it is finished.
    fn create(&self, path: &Path) -> io::Result<Box<dyn NewFile>>;

    /// Begins a large file that is seldom read. Unlike [`Self::create`], it may be seen half written.
    fn create_bulk(&self, path: &Path) -> io::Result<Box<dyn NewFile>> {
        self.create(path)
    }

    /// Copies a file.
    fn copy(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.write(to, &self.read(from)?, Readers::Anyone)
    }

    /// Removes a file.
    fn remove(&self, path: &Path) -> io::Result<()>;

    /// Removes each of `paths`, which in S3 is done side by side.
    fn remove_all(&self, paths: &[PathBuf]) -> Vec<io::Result<()>> {
        paths.iter().map(|path| self.remove(path)).collect()
    }

    /// Creates `path`, and marks it as this process's for as long as the claim and the process last.
    /// Of all who try, exactly one succeeds. The others get [`io::ErrorKind::AlreadyExists`].
    fn claim(&self, path: &Path) -> io::Result<Claim>;

    /// Whether the claim on `path` still lasts.
    fn is_claimed(&self, path: &Path) -> io::Result<bool>;

    /// Fails unless claims in `folder` can be relied on.
    fn check_claims(&self, _folder: &Path) -> io::Result<()> {
        Ok(())
    }

    /// How often a file that is being watched is worth asking about. Zero where that costs little.
    fn poll_interval(&self) -> Duration {
        Duration::ZERO
    }

    /// Whether it has real folders. In an object store a folder is only the start of some names.
    fn has_folders(&self) -> bool {
        false
    }

    /// Does `change` to a folder. A store without folders has nothing to do.
    fn change_folder(&self, _folder: &Path, _change: FolderChange) -> io::Result<()> {
        Ok(())
    }
}

/// What can be done to a real folder.
#[derive(Clone, Copy, Debug)]
pub enum FolderChange<'a> {
    /// Makes it, and any above it, unless they exist.
    Make,
    /// Makes the names in it outlast a power cut.
    Sync,
    /// Removes it if it is empty.
    Remove,
    /// Gives it this path. It may be a file as well.
    Rename(&'a Path),
    /// Gives it this path, and any folder that was there gets its own.
    Swap(&'a Path),
}

/// A file that is open for reading.
pub trait OpenFile: Debug + Send + Sync {
    /// Its length when it was opened.
    fn size(&self) -> u64;

    /// Reads from `offset`, and says how many bytes there were.
    fn read_at(&self, out: &mut [u8], offset: u64) -> io::Result<usize>;

    /// Fills `out` from `offset`.
    fn read_exact_at(&self, out: &mut [u8], offset: u64) -> io::Result<()>;

    /// The bytes in each of `ranges`, which are within the file.
    fn ranges(&self, ranges: &[Range<u64>]) -> io::Result<Vec<Bytes>> {
        let read = |range: &Range<u64>| {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            self.read_exact_at(&mut bytes, range.start).map(|()| bytes.into())
        };
        ranges.iter().map(read).collect()
    }

    /// Whether each read is a request over a network, so that small ones are worth joining.
    fn is_remote(&self) -> bool {
        false
    }

    /// What the store calls this version of the file.
    fn etag(&self) -> Option<&str> {
        None
    }
}

/// A file that is being written.
pub trait NewFile: Write + Debug + Send {
    /// Returns once the whole file is stored under its name.
    fn finish(self: Box<Self>) -> io::Result<()>;
}

/// The store that a path or a URL is in.
pub fn of(path: &Path) -> Arc<dyn Store> {
    if is_in_s3(path) {
        Arc::new(s3::S3)
    } else if cluster_and_path(path).is_some() {
        Arc::new(hdfs::Hdfs)
    } else {
        Arc::new(disk::Disk)
    }
}

/// What tells `path` from any other on this machine. One URL may name files in two stores.
pub fn identity(path: &Path) -> OsString {
    let store = match cluster_and_path(path) {
        Some((cluster, _)) if cluster.contains(':') => None,
        Some(_) => hdfs::config::folder().map(|folder| folder.display().to_string()),
        None => is_in_s3(path).then(s3::endpoint).flatten(),
    };
    let mut text = OsString::from(path);
    if let Some(store) = store {
        text.push(format!(
            "@{}",
            crate::checksum::checksum(store.trim_end_matches('/').as_bytes())
        ));
    }
    text
}

/// The client for the store of a URL, for a library that makes its own requests. `None` for a local path.
pub fn client(path: &Path) -> io::Result<Option<Arc<dyn ObjectStore>>> {
    match cluster_and_path(path) {
        Some((cluster, _)) => Ok(Some(hdfs::client(cluster))),
        None => is_in_s3(path).then(|| s3::client(path)).transpose(),
    }
}

/// Every file below a URL, with its length. A store that lists one folder at a time enters only
/// those that are wanted, and gives each of the others as an empty file.
pub fn files_under(
    url: &Path,
    is_wanted: &dyn Fn(&Path) -> bool,
) -> io::Result<Vec<(PathBuf, u64)>> {
    if is_in_s3(url) { s3::objects_under(url) } else { hdfs::files_under(url, is_wanted) }
}

/// Whether other machines may be writing to `path`, unseen by this one's kernel.
pub fn is_on_network(path: &Path) -> bool {
    /// As `statfs` numbers them: NFS, SMB in two versions, Ceph, Lustre, 9P, and anything behind FUSE.
    const KINDS: [u32; 7] =
        [0x6969, 0xff53_4d42, 0xfe53_4d42, 0xc3_6400, 0xbd0_0bd0, 0x102_1997, 0x6573_5546];
    gradhive_core::paths::is_remote(path)
        || rustix::fs::statfs(path).is_ok_and(|found| KINDS.contains(&(found.f_type as u32)))
}

/// A file's contents.
pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    of(path).read(path)
}

/// A file's length.
pub fn size(path: &Path) -> io::Result<u64> {
    of(path).sizes(slice::from_ref(&path.to_owned())).remove(0)
}

/// What is just below `folder`.
pub fn names(folder: &Path) -> io::Result<Vec<String>> {
    of(folder).names(folder)
}

/// Whether two URLs lead to one file in HDFS, where a cluster has several names.
pub fn are_one_file_in_hdfs(urls: [&Path; 2]) -> io::Result<bool> {
    match urls.map(cluster_and_path) {
        [Some((_, one)), Some((_, other))] if one == other => {}
        _ => return Ok(false),
    }
    let [one, other] = urls.map(|url| found(Reader::open(url)));
    Ok(one?.zip(other?).is_some_and(|(one, other)| one.etag() == other.etag()))
}

/// Removes a file.
pub fn remove(path: &Path) -> io::Result<()> {
    of(path).remove(path)
}

/// Makes a folder, and any above it, unless they exist.
pub fn make_folder(folder: &Path) -> io::Result<()> {
    of(folder).change_folder(folder, FolderChange::Make)
}

/// Whether a file, a local folder or an object is at `path`.
pub fn exists(path: &Path) -> Result<bool> {
    Location::from(path).exists()
}

/// The first of `paths` that exists.
pub fn first_found(paths: impl IntoIterator<Item = PathBuf>) -> io::Result<Option<PathBuf>> {
    for path in paths {
        if found(size(&path))?.is_some() {
            return Ok(Some(path));
        }
    }
    Ok(None)
}

/// Whether `path` leads to an ordinary local file.
pub fn is_file(path: &Path) -> Result<bool> {
    Ok(metadata(path)?.is_some_and(|metadata| metadata.is_file()))
}

/// Whether `path` leads to a local folder.
pub fn is_dir(path: &Path) -> Result<bool> {
    Ok(metadata(path)?.is_some_and(|metadata| metadata.is_dir()))
}

/// What the disk says of `path`, if anything is there.
pub fn metadata(path: &Path) -> Result<Option<fs::Metadata>> {
    named(path, with_retries(|| fs::metadata(path)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_path_with_nothing_at_it_is_absent() {
        let dir = tempfile::tempdir().unwrap();
        let (file, link) = (dir.path().join("file"), dir.path().join("loop"));
        fs::write(&file, "").unwrap();
        std::os::unix::fs::symlink(&link, &link).unwrap();
        let answers = |path: &Path| [exists(path), is_file(path), is_dir(path)];
        assert_eq!(answers(&file), [Ok(true), Ok(true), Ok(false)]);
        assert_eq!(answers(dir.path()), [Ok(true), Ok(false), Ok(true)]);
        for absent in [dir.path().join("nothing"), file.join("below")] {
            assert_eq!(answers(&absent), [Ok(false), Ok(false), Ok(false)]);
        }
        assert!(answers(&link).iter().all(|answer| answer.is_err()));
    }
}
