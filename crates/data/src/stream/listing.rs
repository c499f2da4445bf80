//! Lists what has arrived in a watched folder.

use std::path::{Path, PathBuf};

use gradhive_core::paths::is_remote;
use gradhive_core::{Error, Result};
use gradhive_storage::store;

use crate::Notes;
use crate::files::Selection;
use crate::tables::{self, Detector, Live, TableVersions};

/// Programs give a file such an ending until they have written it.
const UNFINISHED: [&str; 7] =
    [".tmp", ".temp", ".part", ".partial", ".inprogress", ".crdownload", "~"];

/// The files that `paths` lead to now, in name order. There may be none.
pub fn arrived_files(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let (mut all, mut detector) = (Vec::new(), Detector::default());
    for path in paths {
        let found =
            tables::live(path, (&mut detector, &TableVersions::new()), &mut Notes::default());
        let Live { plain, delta } = match found {
            Err(_) if is_empty_prefix(path) => continue,
            found => found?,
        };
        if let Some(file) = delta.first() {
            return Err(Error::input(format!(
                "--watch can't follow the Delta table {}, whose old rows come again in new files when \
                 it is compacted; write the new rows to a plain folder or a topic",
                file.part.table.display()
            )));
        }
        all.extend(plain);
    }
    all.retain(|file| {
        let name = file.to_string_lossy().to_ascii_lowercase();
        !UNFINISHED.iter().any(|ending| name.ends_with(ending))
    });
    all.sort();
    all.dedup();
    Ok(all)
}

/// A bucket has no folder until something is in it.
fn is_empty_prefix(path: &Path) -> bool {
    let is_empty =
        |own: Selection| store::files_under(&own.root, &|_| true).is_ok_and(|all| all.is_empty());
    is_remote(path) && Selection::new(path).is_ok_and(is_empty)
}
