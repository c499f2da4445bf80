//! Tells whether a data file is still the one that a job began with.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gradhive_core::paths::{CONVERTED, is_remote};
use gradhive_core::settings::Settings;
use gradhive_core::stream::FileMark;
use gradhive_core::{Error, Result};
use gradhive_storage::store::Reader;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::format::{self, DataFile, Format, images};
use crate::source::unreadable;
use crate::tables::{self, Detector, Live, TableVersions};
use crate::{Notes, files};

/// A file's contents at one time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stamp {
    path: PathBuf,
    bytes: u64,
    /// Seconds and nanoseconds. While it stands, the file isn't read again.
    modified: (i64, i64),
    /// For a remote file, of what its store calls this version. For images, of their names and lengths.
    xxh3: String,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_images: bool,
}

fn digest(bytes: &[u8]) -> String {
    format!("{:016x}", xxhash_rust::xxh3::xxh3_64(bytes))
}

impl Stamp {
    /// Of `file`, and of any that it is read with.
    pub(crate) fn all_of(file: &DataFile) -> Result<Vec<Self>> {
        if file.format == Format::Images {
            return Ok(vec![Self::of_images(&file.path)?]);
        }
        [&file.path].into_iter().chain(file.companions()).map(|path| Self::take(path)).collect()
    }

    /// Whether verifying it takes a request or a listing, and so is not for every read.
    pub(crate) fn is_costly(&self) -> bool {
        self.is_images || is_remote(&self.path)
    }

    fn of_images(path: &Path) -> Result<Self> {
        let mut found = files::expand(path)?.files;
        found.retain(|(file, _)| images::is_image_name(file));
        let (bytes, names) = (
            found.iter().map(|(_, size)| size).sum(),
            serde_json::to_vec(&found).map_err(Error::failed)?,
        );
        Ok(Self {
            path: path.to_owned(),
            bytes,
            modified: (0, 0),
            xxh3: digest(&names),
            is_images: true,
        })
    }

    /// The same, as a stream keeps it.
    pub(crate) fn into_mark(self) -> FileMark {
        FileMark { bytes: self.bytes, modified: self.modified, xxh3: self.xxh3, is_finished: false }
    }

    pub(crate) fn take(path: &Path) -> Result<Self> {
        let stamp = |bytes, modified, xxh3| Self {
            path: path.to_owned(),
            bytes,
            modified,
            xxh3,
            is_images: false,
        };
        let attempt = || {
            if is_remote(path) {
                let object = Reader::open(path)?;
                return Ok(stamp(
                    object.size(),
                    (0, 0),
                    digest(object.etag().unwrap_or_default().as_bytes()),
                ));
            }
            let mut file = File::open(path)?;
            let (metadata, mut hasher) = (file.metadata()?, xxhash_rust::xxh3::Xxh3::new());
            let mut buffer = vec![0; 1 << 18];
            while let count @ 1.. = file.read(&mut buffer)? {
                hasher.update(&buffer[..count]);
            }
            let (modified, xxh3) =
                ((metadata.mtime(), metadata.mtime_nsec()), format!("{:016x}", hasher.digest()));
            Ok(stamp(metadata.len(), modified, xxh3))
        };
        attempt().map_err(|e| unreadable(path, &e))
    }

    /// Fails if the contents differ now. A file that was only touched or copied passes.
    pub(crate) fn verify(&mut self) -> Result<()> {
        if self.is_costly() {
            let fresh =
                if self.is_images { Self::of_images(&self.path) } else { Self::take(&self.path) };
            return if fresh? == *self {
                Ok(())
            } else {
                Err(changed(&self.path, "has other contents"))
            };
        }
        let now = gradhive_storage::store::with_retries(|| fs::metadata(&self.path))
            .map_err(|e| unreadable(&self.path, &e))?;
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
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pinned {
    pub(crate) files: Vec<Stamp>,
    /// The version of each Delta table that they are from.
    #[serde(default, skip_serializing_if = "TableVersions::is_empty")]
    pub tables: TableVersions,
}

/// Every file that `paths` lead to, whatever it holds.
fn sources(paths: &[PathBuf], versions: &TableVersions) -> Result<Vec<PathBuf>> {
    let (mut all, mut detector) = (Vec::new(), Detector::default());
    for path in paths {
        let Live { plain, delta } =
            tables::live(path, (&mut detector, versions), &mut Notes::default())?;
        if plain.is_empty() && delta.is_empty() {
            return Err(Error::input(format!("{} holds no files; check the path", path.display())));
        }
        all.extend(plain);
        delta.into_iter().try_for_each(|file| file.into_plain().map(|path| all.push(path)))?;
    }
    Ok(all)
}

impl Pinned {
    /// The files that a data reader is given for `paths`, as they are now.
    pub fn of_sources(paths: &[PathBuf], versions: &TableVersions) -> Result<Self> {
        let sources = sources(paths, versions)?;
        let stamps = Vec::from_par_iter(sources.par_iter().map(|path| Stamp::take(path)));
        Ok(Self { files: stamps.into_iter().collect::<Result<_>>()?, ..Self::default() })
    }

    /// Each file, with a digest of its path and contents.
    pub fn digests(&self) -> impl Iterator<Item = (&Path, String)> {
        self.files.iter().map(|Stamp { path, xxh3, .. }| {
            (path.as_path(), digest(format!("{xxh3}{}", path.display()).as_bytes()))
        })
    }

    /// Pins the files of `other` too.
    pub fn add(&mut self, other: Self) {
        self.files.extend(other.files);
    }

    /// Looks for what a data reader gave in `job`, since a job's folder may be moved.
    #[must_use]
    pub fn moved_to(mut self, job: &Path) -> Self {
        for Stamp { path, .. } in &mut self.files {
            if path.parent().is_some_and(|folder| folder.ends_with(CONVERTED)) {
                *path = job.join(CONVERTED).join(path.file_name().unwrap_or_default());
            }
        }
        self
    }

    /// A warning for each Delta table in `settings` that has been written since it was pinned.
    pub fn outdated_tables(&self, settings: &Settings) -> Result<Vec<String>> {
        let mut now = Settings { table_versions: TableVersions::new(), ..settings.clone() };
        if !self.tables.is_empty() {
            crate::pin_tables(&mut now)?;
        }
        let warning = |(table, pinned): (&PathBuf, &u64)| {
            let latest = now.table_versions.get(table).filter(|latest| *latest != pinned)?;
            Some(format!(
                "warning: this job is of version {pinned} of the Delta table {}, which is now at \
                 version {latest}; to train on that, choose another --job-dir",
                table.display()
            ))
        };
        Ok(self.tables.iter().filter_map(warning).collect())
    }

    /// Fails unless the paths in `settings` lead to these same files, unchanged.
    pub fn verify(mut self, settings: &Settings) -> Result<()> {
        let verify = |stamp: &mut Stamp| {
            let table = self.tables.iter().find(|(table, _)| stamp.path.starts_with(table));
            stamp.verify().map_err(|error| match table {
                Some((_, version)) => error.within(format!(
                    "the job reads version {version} of a Delta table, which VACUUM must keep"
                )),
                None => error,
            })
        };
        self.files
            .par_iter_mut()
            .map(verify)
            .collect::<Vec<_>>()
            .into_iter()
            .collect::<Result<()>>()?;
        let known: std::collections::HashSet<&Path> =
            self.files.iter().map(|stamp| stamp.path.as_path()).collect();
        for paths in [&settings.training_data, &settings.validation_data] {
            let found = match settings.data_reader() {
                Some(_) => sources(&paths.0, &self.tables)?,
                None => {
                    let entries =
                        format::entries::list(&paths.0, &self.tables, &mut Notes::default())?;
                    entries.iter().map(|entry| entry.path().to_owned()).collect()
                }
            };
            for new in found.iter().filter(|path| !known.contains(path.as_path())) {
                if !format::is_empty(new)? {
                    return Err(changed(new, "is new"));
                }
            }
        }
        Ok(())
    }
}
