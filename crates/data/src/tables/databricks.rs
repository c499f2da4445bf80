//! Databricks' commit markers. A write puts `_started_ID` in each folder that it writes to, names
//! its files `…-tid-ID-…`, and ends with `_committed_ID`, which lists what it added and removed.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use gradhive_core::{Error, Result};
use gradhive_storage::store;
use rayon::prelude::*;
use serde::Deserialize;

use super::name_of;
use crate::source::unreadable;
use crate::table_markers::{DATABRICKS_COMMITTED, DATABRICKS_STARTED, is_databricks_marker};

/// The id of the write that made the file called `name`.
fn write_of(name: &str) -> Option<&str> {
    Some(name.split_once("-tid-")?.1.split_once('-')?.0)
}

/// What one folder's markers say.
#[derive(Default)]
struct Commits {
    /// The writes that have a marker of either kind.
    marked: HashSet<String>,
    added: HashSet<String>,
    removed: HashSet<String>,
}

impl Commits {
    fn read(folder: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Commit {
            added: Vec<String>,
            #[serde(default)]
            removed: Vec<String>,
        }
        let mut all = Self::default();
        let names = store::names(folder).map_err(|error| unreadable(folder, &error))?;
        for name in names.iter().filter(|name| is_databricks_marker(name)) {
            all.marked.insert(
                name.trim_start_matches(DATABRICKS_STARTED)
                    .trim_start_matches(DATABRICKS_COMMITTED)
                    .into(),
            );
            if name.starts_with(DATABRICKS_COMMITTED) {
                let path = folder.join(name);
                let text = store::read(&path).map_err(|error| unreadable(&path, &error))?;
                let Commit { added, removed } = serde_json::from_slice(&text).map_err(|error| {
                    Error::input(format!(
                        "{} doesn't say which files were committed ({error}); wait for the write \
                         to end, or write the table again to a new folder",
                        path.display()
                    ))
                })?;
                all.added.extend(added);
                all.removed.extend(removed);
            }
        }
        Ok(all)
    }

    /// A file whose write has no marker counts: `VACUUM` removes the markers of old writes.
    fn counts(&self, name: &str) -> bool {
        let is_marked = write_of(name).is_some_and(|write| self.marked.contains(write));
        (self.added.contains(name) || !is_marked) && !self.removed.contains(name)
    }
}

/// Takes from `files` those that don't count. A listing saw markers in the `marked` folders.
pub(super) fn take_uncommitted(
    files: &mut Vec<PathBuf>,
    marked: &BTreeSet<PathBuf>,
) -> Result<Vec<PathBuf>> {
    let folders = BTreeSet::from_iter(files.iter().filter_map(|file| {
        let folder = file.parent()?;
        (marked.contains(folder) || write_of(&name_of(file)).is_some()).then_some(folder)
    }));
    let read = |folder: &Path| Commits::read(folder).map(|commits| (folder.to_owned(), commits));
    let commits: HashMap<_, _> = folders.into_par_iter().map(read).collect::<Result<_>>()?;
    let is_left_out = |file: &mut PathBuf| {
        let own = file.parent().and_then(|folder| commits.get(folder));
        own.is_some_and(|commits| !commits.counts(&name_of(file)))
    };
    Ok(files.extract_if(.., is_left_out).collect())
}
