//! From the paths that a user gave to a list of files.

use std::fs;
use std::path::{Path, PathBuf};

use gradhive_core::{Error, Result};

use crate::format::idx;
use crate::source::unreadable;

/// Also ends a loop of symbolic links.
const MAX_DEPTH: usize = 32;

/// The files in `paths`, with each folder's in name order.
pub(crate) fn list(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in paths {
        let before = files.len();
        add(path, 0, &mut files)?;
        if files.len() == before {
            return Err(Error::input(format!("{} holds no data files", path.display())));
        }
    }
    Ok(files)
}

fn add(path: &Path, depth: usize, files: &mut Vec<PathBuf>) -> Result<()> {
    let refuse = |why: &str| Err(Error::input(format!("{} {why}", path.display())));
    let metadata = fs::metadata(path).map_err(|e| unreadable(path, &e))?;
    if path.to_str().is_none() {
        return refuse("has a name that isn't UTF-8; rename it");
    }
    if metadata.is_file() {
        files.push(path.to_owned());
        return Ok(());
    }
    if !metadata.is_dir() {
        return refuse("is a pipe or a device, but data is read more than once; save it to a file");
    }
    if depth == MAX_DEPTH {
        return refuse("is nested too deeply; look for a loop of links");
    }
    let entries = fs::read_dir(path).and_then(|dir| dir.map(|entry| Ok(entry?.path())).collect());
    let mut entries: Vec<PathBuf> = entries.map_err(|e| unreadable(path, &e))?;
    entries.sort();
    for entry in entries {
        let name = entry.file_name().unwrap_or_default().to_string_lossy();
        // Markers and checksums that Spark and Hadoop leave, and the labels of an IDX pair.
        if !name.starts_with(['.', '_']) && !idx::is_labels_name(&name) {
            add(&entry, depth + 1, files)?;
        }
    }
    Ok(())
}
