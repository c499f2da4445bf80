//! Tells whether a data file is still the one that a job began with.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gradhive_core::settings::Settings;
use gradhive_core::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::files;
use crate::source::unreadable;

/// A file's contents at one time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stamp {
    path: PathBuf,
    bytes: u64,
    /// Seconds and nanoseconds. While it stands, the file isn't read again.
    modified: (i64, i64),
    xxh3: String,
}

impl Stamp {
    pub(crate) fn take(path: &Path) -> Result<Self> {
        let attempt = || {
            let mut file = File::open(path)?;
            let (metadata, mut hasher) = (file.metadata()?, xxhash_rust::xxh3::Xxh3::new());
            let mut buffer = vec![0; 1 << 18];
            while let count @ 1.. = file.read(&mut buffer)? {
                hasher.update(&buffer[..count]);
            }
            let (modified, xxh3) =
                ((metadata.mtime(), metadata.mtime_nsec()), format!("{:016x}", hasher.digest()));
            Ok(Self { path: path.to_owned(), bytes: metadata.len(), modified, xxh3 })
        };
        attempt().map_err(|e| unreadable(path, &e))
    }

    /// Fails if the contents differ now. A file that was only touched or copied passes.
    pub(crate) fn verify(&mut self) -> Result<()> {
        let now = fs::metadata(&self.path).map_err(|e| unreadable(&self.path, &e))?;
        if now.len() != self.bytes {
            return Err(changed(
                &self.path,
                &format!("has {} bytes, where it had {}", now.len(), self.bytes),
            ));
        }
        if (now.mtime(), now.mtime_nsec()) != self.modified {
            let fresh = Self::take(&self.path)?;
            if fresh.xxh3 != self.xxh3 {
                return Err(changed(&self.path, "has other contents"));
            }
            *self = fresh;
        }
        Ok(())
    }
}

fn changed(path: &Path, how: &str) -> Error {
    Error::input(format!(
        "the data changed after the job began: {} {how}; put the data back as it was, \
         or train in a new --job-dir with --checkpoint-dir-for-init",
        path.display()
    ))
}

/// The files that a job began with. It is `data.json` in the job's folder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pinned {
    pub(crate) files: Vec<Stamp>,
}

impl Pinned {
    /// Fails unless the paths in `settings` lead to these same files, unchanged.
    pub fn verify(mut self, settings: &Settings) -> Result<()> {
        self.files.iter_mut().try_for_each(Stamp::verify)?;
        let known: std::collections::HashSet<&PathBuf> =
            self.files.iter().map(|stamp| &stamp.path).collect();
        for paths in [&settings.training_data, &settings.validation_data] {
            if let Some(new) = files::list(&paths.0)?.iter().find(|path| !known.contains(path)) {
                return Err(changed(new, "is new"));
            }
        }
        Ok(())
    }
}
