//! Writes that survive a crash whole or not at all.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use gradhive_core::{Error, Result};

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

/// Puts a written file on disk, and gives its length and [`checksum`].
pub(crate) fn seal(path: &Path) -> io::Result<(u64, String)> {
    let (mut file, mut hasher) = (File::open(path)?, xxhash_rust::xxh3::Xxh3::new());
    file.sync_all()?;
    let mut buffer = vec![0; 1 << 20];
    while let read @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..read]);
    }
    Ok((file.metadata()?.len(), format!("{:016x}", hasher.digest())))
}

/// What `folder` holds, if it exists.
pub(crate) fn names(folder: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}

pub(crate) fn temporary(folder: &Path, mode: u32) -> io::Result<tempfile::NamedTempFile> {
    let permissions = fs::Permissions::from_mode(mode);
    tempfile::Builder::new().prefix(TEMPORARY).permissions(permissions).tempfile_in(folder)
}

pub(crate) fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

pub(crate) fn sync_folder(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

/// Puts `contents` at `path` in one step, once they are on disk.
pub(crate) fn write(path: &Path, contents: &[u8], mode: u32) -> Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    let attempt = || {
        let mut file = temporary(folder, mode)?;
        file.write_all(contents)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        sync_folder(folder)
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
