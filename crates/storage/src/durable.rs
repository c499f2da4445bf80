//! Writes that survive a crash whole or not at all.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use gradhive_core::{Error, Result};

pub(crate) const PUBLIC: u32 = 0o666;
pub(crate) const PRIVATE: u32 = 0o600;

pub(crate) fn unwritable(path: &Path, error: impl std::fmt::Display) -> Error {
    Error::failed(format!("can't write {}: {error}", path.display()))
}

pub(crate) fn sync_folder(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

/// Puts `contents` at `path` in one step, once they are on disk.
pub(crate) fn write(path: &Path, contents: &[u8], mode: u32) -> Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    let attempt = || {
        let permissions = fs::Permissions::from_mode(mode);
        let mut file = tempfile::Builder::new().permissions(permissions).tempfile_in(folder)?;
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
