//! Tells whether a folder is a table, from the log that is in it.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use gradhive_core::Result;
use gradhive_core::paths::is_remote;
use gradhive_storage::store;

use super::name_of;
use crate::files::is_hidden;
use crate::source::unreadable;
use crate::table_markers::{DELTA_LOG, HUDI_LOG, ICEBERG_LOG, SPARK_LOG};

#[derive(Clone, Debug)]
pub(super) enum Table {
    /// It has no version before its first commit.
    Delta { latest: Option<u64> },
    /// What Spark's structured streaming wrote, with the names in its log.
    SparkStream(Vec<String>),
    /// One that is refused. The text is its kind, after "a" or "an".
    Unread(&'static str),
}

/// Remembers what it found, since in S3 each look is a request, and a job's paths share folders.
#[derive(Default)]
pub(crate) struct Detector(HashMap<PathBuf, Option<Table>>);

impl Detector {
    pub(super) fn table_at(&mut self, folder: &Path) -> Result<Option<Table>> {
        self.look(folder).map_err(|(log, error)| unreadable(&log, &error))
    }

    /// The nearest table that `root` is, or is inside. If a link or `..` hides that, `root` is
    /// replaced by its real path.
    pub(super) fn enclosing(&mut self, root: &mut PathBuf) -> Result<Option<(PathBuf, Table)>> {
        let real = real_path(root)?;
        let folders = real.ancestors().take_while(|folder| is_remote(folder) == is_remote(&real));
        let mut is_near = true;
        for (height, folder) in folders.enumerate() {
            let may_be_file = height == 0 && folder.extension().is_some();
            // In S3 that would cost requests for each file. If it is a table, its listing shows that.
            let table = match if may_be_file { Ok(None) } else { self.look(folder) } {
                // A user's rights often begin at some folder. No table of theirs is above it.
                Err((_, error)) if error.kind() == ErrorKind::PermissionDenied && !is_near => None,
                // A policy may grant one object and no listing. That object is then all there is to read.
                Err((_, error))
                    if error.kind() == ErrorKind::PermissionDenied
                        && is_remote(&real)
                        && store::Reader::open(&real).is_ok() =>
                {
                    return Ok(None);
                }
                // The store is away or badly set up, which has nothing to do with the log that was looked for.
                Err((_, error))
                    if is_remote(&real) && error.kind() != ErrorKind::PermissionDenied =>
                {
                    return Err(unreadable(&real, &error));
                }
                found => found.map_err(|(log, error)| unreadable(&log, &error))?,
            };
            if let Some(table) = table {
                return Ok(Some(match root.ancestors().nth(height).map(Path::to_owned) {
                    Some(spelt) if real_path(&spelt)? == folder => (spelt, table),
                    _ => {
                        root.clone_from(&real);
                        (folder.to_owned(), table)
                    }
                }));
            }
            let name = name_of(folder);
            // A table's own hidden folders, such as its log, are not its rows.
            if is_hidden(&name) {
                break;
            }
            is_near &= name.contains('=') || may_be_file;
        }
        Ok(None)
    }

    fn look(&mut self, folder: &Path) -> Result<Option<Table>, (PathBuf, io::Error)> {
        if let Some(known) = self.0.get(folder) {
            return Ok(known.clone());
        }
        let names = |log: &str| {
            let log = folder.join(log);
            names_in(&log).map_err(|error| (log, error))
        };
        // Delta comes first, since it can keep Iceberg's and Hudi's logs up to date beside its own.
        let table = if let Some(log) = names(DELTA_LOG)? {
            let latest = log.iter().filter_map(|name| delta_version(name)).max();
            Some(Table::Delta { latest })
        } else if names(HUDI_LOG)?.is_some() {
            Some(Table::Unread("a Hudi"))
        } else if let Some(log) = names(SPARK_LOG)? {
            Some(Table::SparkStream(log))
        } else {
            let log = names(ICEBERG_LOG)?.unwrap_or_default();
            log.iter().any(|name| is_iceberg_version(name)).then_some(Table::Unread("an Iceberg"))
        };
        self.0.insert(folder.to_owned(), table.clone());
        Ok(table)
    }
}

fn is_absence(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

/// `None` if there is no such folder.
fn names_in(folder: &Path) -> io::Result<Option<Vec<String>>> {
    match store::names(folder) {
        Ok(names) => Ok(Some(names).filter(|names| !(names.is_empty() && is_remote(folder)))),
        Err(error) if is_absence(&error) => Ok(None),
        Err(error) => Err(error),
    }
}

/// A path that doesn't exist stays as it is, and is reported when it is listed.
fn real_path(path: &Path) -> Result<PathBuf> {
    if is_remote(path) {
        return Ok(path.to_owned());
    }
    match path.canonicalize() {
        Err(error) if is_absence(&error) => Ok(path.to_owned()),
        real => real.map_err(|error| unreadable(path, &error)),
    }
}

/// The version of a commit or a checkpoint in a Delta table's log.
fn delta_version(name: &str) -> Option<u64> {
    let (digits, rest) = name.split_at_checked(20)?;
    (rest == ".json" || rest.starts_with(".checkpoint.")).then(|| digits.parse().ok())?
}

/// As in `v3.metadata.json` and `00003-UUID.gz.metadata.json`.
fn is_iceberg_version(name: &str) -> bool {
    name.trim_start_matches('v').starts_with(|first: char| first.is_ascii_digit())
        && name.trim_end_matches(".gz").ends_with(".metadata.json")
}
