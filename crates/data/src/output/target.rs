//! A file that a command has been asked to write.

use std::path::{Path, PathBuf};

use gradhive_core::{Error, Result};
use gradhive_storage::store::{self, Writer};

pub(super) fn unwritable(path: &Path, error: impl std::fmt::Display) -> Error {
    Error::failed(format!("can't write {}: {error}", path.display()))
}

/// Its name has been checked, and nothing is written yet.
#[derive(Clone, Debug)]
pub struct Target {
    pub(super) path: PathBuf,
    /// The one that names it.
    flag: &'static str,
    pub(super) is_parquet: bool,
}

impl Target {
    /// The file at `path`, whose name decides its format.
    pub fn new(path: &Path, flag: &'static str) -> Result<Self> {
        let target = Self { path: path.to_owned(), flag, is_parquet: false };
        let extension =
            path.extension().and_then(|extension| extension.to_str()).map(str::to_lowercase);
        match extension.as_deref() {
            _ if gradhive_core::paths::has_other_scheme(path) => {
                Err(target.refuse("is neither a file nor an s3:// or hdfs:// URL"))
            }
            _ if store::metadata(path)?.is_some_and(|found| !found.is_file()) => {
                Err(target.refuse("is a folder or a device; name a file"))
            }
            Some("parquet" | "pq") => Ok(Self { is_parquet: true, ..target }),
            Some("csv") | None => Ok(target),
            Some(_) => Err(target.refuse("must end in .csv or .parquet")),
        }
    }

    fn refuse(&self, why: &str) -> Error {
        Error::input(format!("{} {} {why}", self.flag, self.path.display()))
    }

    /// Refuses to write over one of the command's `inputs`.
    pub fn keep_apart_from<'a>(&self, inputs: impl Iterator<Item = &'a Path>) -> Result<()> {
        let real = |path: &Path| -> Result<_> {
            Ok(store::named(path, path.canonicalize())?.unwrap_or_else(|| path.to_owned()))
        };
        for input in inputs {
            let is_same = store::are_one_file_in_hdfs([input, &self.path])
                .map_err(|error| store::unreadable(&self.path, &error))?;
            if is_same || real(input)? == real(&self.path)? {
                return Err(self.refuse("is among the data to predict; name another file"));
            }
        }
        Ok(())
    }

    /// Dropping what this gives leaves any earlier file as it was.
    pub(super) fn begin(&self) -> Result<Writer> {
        Writer::new(&self.path).map_err(|error| match store::is_transient(&error) {
            true => unwritable(&self.path, error),
            false => {
                Error::input(format!("{}; check {}", unwritable(&self.path, error), self.flag))
            }
        })
    }
}
