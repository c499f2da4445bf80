//! Files on a disk or in S3, by [path or URL](gradhive_core::paths).

mod bucket;
mod look;
mod reader;
mod writer;

use std::ffi::OsString;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

pub(crate) use bucket::Object;
use gradhive_core::paths::bucket_and_key;
pub(crate) use look::first_look;
pub use look::{
    exists, first_found, found, is_dir, is_file, is_transient, metadata, named, unreadable,
    with_retries,
};
pub use reader::{Reader, Stream};
pub use writer::Writer;

/// What tells `path` from any other on this machine. One URL may name objects in two stores.
pub fn identity(path: &Path) -> OsString {
    let mut text = OsString::from(path);
    if let Some(endpoint) = bucket::endpoints().last().filter(|_| bucket_and_key(path).is_some()) {
        let store = crate::durable::checksum(endpoint.trim_end_matches('/').as_bytes());
        text.push(format!("@{store}"));
    }
    text
}

/// The client for the bucket of a URL, for a library that makes its own requests. `None` for a local path.
pub fn client(path: &Path) -> io::Result<Option<std::sync::Arc<dyn object_store::ObjectStore>>> {
    Ok(Object::at(path)?.map(|object| std::sync::Arc::new(object.client) as _))
}

/// A file's contents.
pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    Object::at(path)?
        .map_or_else(|| with_retries(|| fs::read(path)), |object| Ok(object.get()?.into()))
}

/// A file's length.
pub fn size(path: &Path) -> io::Result<u64> {
    Object::at(path)?.map_or_else(
        || with_retries(|| Ok(fs::metadata(path)?.len())),
        |object| Ok(object.head()?.size),
    )
}

/// Every object below a URL, with its length.
pub fn objects_under(url: &Path) -> io::Result<Vec<(PathBuf, u64)>> {
    let Some((object, (bucket, _))) = Object::at(url)?.zip(bucket_and_key(url)) else {
        return Ok(Vec::new());
    };
    let found = object.descendants()?.into_iter();
    Ok(found
        .map(|found| (format!("s3://{bucket}/{}", found.location).into(), found.size))
        .collect())
}

/// What is just below `folder`.
pub fn names(folder: &Path) -> io::Result<Vec<String>> {
    if let Some(object) = Object::at(folder)? {
        return object.names();
    }
    let entries: Vec<_> = with_retries(|| fs::read_dir(folder)?.collect())?;
    Ok(entries
        .iter()
        .filter_map(|entry: &fs::DirEntry| entry.file_name().into_string().ok())
        .collect())
}

/// Removes a file.
pub fn remove(path: &Path) -> io::Result<()> {
    Object::at(path)?.map_or_else(|| fs::remove_file(path), |object| object.delete())
}

/// In S3 it is a copy and a removal.
pub(crate) fn rename(from: &Path, to: &Path) -> io::Result<()> {
    match Object::at(from)?.zip(Object::at(to)?) {
        Some((from, to)) => from.rename(to),
        None => fs::rename(from, to),
    }
}

/// Makes a local folder, and any above it, unless they exist.
pub fn make_folder(folder: &Path) -> io::Result<()> {
    let attempt = || match fs::create_dir_all(folder) {
        // The library also answers so when its look at a folder that exists has failed.
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            if fs::metadata(folder)?.is_dir() { Ok(()) } else { Err(error) }
        }
        made => made,
    };
    on_disk(folder, |_| with_retries(attempt))
}

/// Runs `act` on a local folder. S3 has none to make, sync or remove.
pub fn on_disk<'a>(
    folder: &'a Path,
    act: impl FnOnce(&'a Path) -> io::Result<()>,
) -> io::Result<()> {
    if gradhive_core::paths::is_remote(folder) { Ok(()) } else { act(folder) }
}
