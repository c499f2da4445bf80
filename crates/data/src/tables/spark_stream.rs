//! The log that Spark's structured streaming keeps in `_spark_metadata`. The file `N` lists what
//! batch N committed, and `N.compact` what all batches up to N did. A batch that was run again
//! leaves files that are in no list.

use std::collections::HashSet;
use std::path::Path;

use gradhive_core::{Error, Result};
use gradhive_storage::store;
use percent_encoding::percent_decode_str;
use serde::Deserialize;

use crate::source::unreadable;
use crate::table_markers::SPARK_LOG;

#[derive(Deserialize)]
struct Entry {
    /// A URL where the stream wrote, from which the folder may since have been copied.
    path: String,
    action: String,
}

/// The names of the committed files under `folder`, whose log holds the files called `log`.
/// Each has a UUID in it, so the name alone identifies the file.
pub(super) fn committed(folder: &Path, log: &[String]) -> Result<HashSet<String>> {
    let batch = |name: &str| name.parse::<u64>().ok();
    let compacted = log.iter().filter_map(|name| batch(name.strip_suffix(".compact")?)).max();
    let last = log.iter().filter_map(|name| batch(name)).max().max(compacted);
    let mut names = HashSet::new();
    for number in last.into_iter().flat_map(|last| compacted.unwrap_or(0)..=last) {
        let ending = if Some(number) == compacted { ".compact" } else { "" };
        let path = folder.join(SPARK_LOG).join(format!("{number}{ending}"));
        let refuse = |why: &dyn std::fmt::Display| {
            Error::input(format!(
                "{} doesn't say which files were committed ({why}); have Spark read {} and write \
                 it to a new folder",
                path.display(),
                folder.display()
            ))
        };
        let bytes = store::read(&path).map_err(|error| match error.kind() {
            std::io::ErrorKind::NotFound => refuse(&"it is missing"),
            _ => unreadable(&path, &error),
        })?;
        let mut lines = str::from_utf8(&bytes).map_err(|error| refuse(&error))?.lines();
        if lines.next() != Some("v1") {
            return Err(refuse(&"its first line is not `v1`"));
        }
        for line in lines {
            let entry: Entry = serde_json::from_str(line).map_err(|error| refuse(&error))?;
            let name = entry.path.rsplit('/').next().unwrap_or_default();
            let name = percent_decode_str(name).decode_utf8_lossy().into_owned();
            match entry.action.as_str() {
                "add" => names.insert(name),
                "delete" => names.remove(&name),
                _ => return Err(refuse(&"it has an unknown action")),
            };
        }
    }
    Ok(names)
}
