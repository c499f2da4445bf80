//! Writes that survive a crash whole or not at all.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use gradhive_core::{Error, Result};
use object_store::PutMode;
use parking_lot::Mutex;

use crate::store::{self, Object};

pub(crate) const PUBLIC: u32 = 0o666;
pub(crate) const PRIVATE: u32 = 0o600;

/// Begins the name of a file that is not yet whole.
pub(crate) const TEMPORARY: &str = ".gradhive-partial-";

pub(crate) fn unwritable(path: &Path, error: impl Into<io::Error>) -> Error {
    use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
    let error = error.into();
    let remedy = match error.kind() {
        StorageFull | QuotaExceeded | FileTooLarge => {
            "; the disk is full, but earlier checkpoints are whole: make room, and run the same command"
        }
        _ => "",
    };
    Error::failed(format!("can't write {}: {error}{remedy}", path.display()))
}

pub(crate) fn checksum(bytes: &[u8]) -> String {
    format!("{:016x}", xxhash_rust::xxh3::xxh3_64(bytes))
}

/// Gives a written file's length and [`checksum`], and then puts it at `path` for good.
pub(crate) fn seal(written: &Path, path: &Path) -> io::Result<(u64, String)> {
    let (mut file, mut hasher) = (File::open(written)?, xxhash_rust::xxh3::Xxh3::new());
    let mut upload = Object::at(path)?.map(|object| object.upload()).transpose()?;
    let mut buffer = vec![0; 1 << 20];
    while let read @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..read]);
        upload.iter_mut().try_for_each(|upload| upload.write(&buffer[..read]))?;
    }
    upload.map_or_else(|| file.sync_all(), |upload| upload.finish())?;
    Ok((file.metadata()?.len(), format!("{:016x}", hasher.digest())))
}

/// What `folder` holds, or nothing if there is no such folder.
pub(crate) fn names(folder: &Path) -> Result<Vec<String>> {
    Ok(store::named(folder, store::names(folder))?.unwrap_or_default())
}

/// A file's contents, if there is such a file.
pub(crate) fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    store::named(path, store::read(path))
}

pub(crate) fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

pub(crate) fn temporary(folder: &Path, mode: u32) -> io::Result<tempfile::NamedTempFile> {
    let permissions = fs::Permissions::from_mode(mode);
    tempfile::Builder::new().prefix(TEMPORARY).permissions(permissions).tempfile_in(folder)
}

/// `None` also for a file that was read but holds no `T`, so it is for records that a job can do without.
pub(crate) fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    Ok(read(path)?.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
}

pub(crate) fn sync_folder(folder: &Path) -> io::Result<()> {
    store::on_disk(folder, |folder| File::open(folder)?.sync_all())
}

pub(crate) fn put_in_place(file: tempfile::NamedTempFile, path: &Path) -> io::Result<()> {
    file.as_file().sync_all()?;
    file.persist(path)?;
    sync_folder(parent(path))
}

/// Puts `contents` at `path` in one step, once they are on disk.
pub(crate) fn write(path: &Path, contents: &[u8], mode: u32) -> Result<()> {
    try_write(path, contents, mode).map_err(|e| unwritable(path, e))
}

/// [`write`], for a caller that words the error itself.
pub(crate) fn try_write(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    if let Some(object) = Object::at(path)? {
        return object.put(contents, PutMode::Overwrite);
    }
    let mut file = temporary(parent(path), mode)?;
    file.write_all(contents)?;
    put_in_place(file, path)
}

pub(crate) fn open_to_append(path: &Path) -> io::Result<File> {
    File::options().create(true).append(true).open(path)
}

/// Adds a line of JSON. An object can't grow, so it is written again.
pub(crate) fn append_json(path: &Path, value: &impl serde::Serialize) -> Result<()> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let attempt = || {
        let line = serde_json::to_string(value)? + "\n";
        let Some(object) = Object::at(path)? else {
            return open_to_append(path)?.write_all(line.as_bytes());
        };
        let _turn = ONE_AT_A_TIME.lock();
        let before = match object.get() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Default::default(),
            found => found?,
        };
        object.put(&[&before, line.as_bytes()].concat(), PutMode::Overwrite)
    };
    attempt().map_err(|e| unwritable(path, e))
}

pub(crate) fn write_json(path: &Path, value: &impl serde::Serialize) -> Result<()> {
    let text = serde_json::to_string_pretty(value).map_err(|e| unwritable(path, e))?;
    write(path, (text + "\n").as_bytes(), PUBLIC)
}

/// Treats a path that is already gone as removed.
pub(crate) fn removed(path: &Path, outcome: io::Result<()>) -> Result<()> {
    match outcome {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(unwritable(path, error)),
        _ => Ok(()),
    }
}
