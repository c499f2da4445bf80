//! Saved weights that are read where they lie, so that a model may be larger than memory.
//!
//! One process opens and checks the files ([`WeightFiles`]). Any number of others map them
//! ([`MappedWeights`]), and so share one copy in the page cache.
//!
//! A model that follows a stream has several *layers* of such files. The lowest is a checkpoint, and each
//! of the others hides the rows under it that have changed.

mod files;
mod layers;
mod map;
mod search;

use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;
use std::time::SystemTime;

pub use files::WeightFiles;
pub use map::{MappedWeights, read_rows};
use serde::{Deserialize, Serialize};

/// Where each weight is. Tensors and tables are numbered as in the saved model.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Layout {
    files: Vec<FileName>,
    dense: Vec<DensePart>,
    tables: Vec<Vec<RowsPart>>,
}

impl Layout {
    fn empty(tables: usize) -> Self {
        Self { tables: vec![vec![]; tables], ..Self::default() }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct FileName {
    /// It leads to the file that was checked, even once that has been replaced or removed.
    open_path: PathBuf,
    /// The path that the user knows.
    shown_path: PathBuf,
    stamp: Stamp,
}

/// What changes when a file is written to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Stamp {
    bytes: u64,
    modified: SystemTime,
}

impl Stamp {
    fn of(file: &File) -> std::io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self { bytes: metadata.len(), modified: metadata.modified()? })
    }
}

/// Fails if someone has written to one of the `files` since it was checked. A mapping shows such a
/// write at once, so what is read from it could be a mixture of two models.
fn check_unchanged(names: &[FileName], files: &[File]) -> gradhive_core::Result<()> {
    let is_changed = |(name, file): &(&FileName, &File)| Stamp::of(file).ok() != Some(name.stamp);
    match names.iter().zip(files).find(is_changed) {
        None => Ok(()),
        Some((name, _)) => Err(gradhive_core::Error::failed(format!(
            "{} was overwritten while it was in use; to replace a model, move a whole folder into its place",
            name.shown_path.display()
        ))),
    }
}

/// Some values of a dense tensor.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct DensePart {
    tensor: usize,
    values: Range<usize>,
    file: usize,
    offset: usize,
}

/// Some rows of a table, with their ids, which ascend as signed numbers.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct RowsPart {
    file: usize,
    /// In bytes.
    ids: Range<usize>,
    /// Empty if these ids have lost their rows.
    rows: Range<usize>,
    directory: search::Directory,
    /// It has no id outside these.
    partitions: Range<usize>,
}

#[cfg(test)]
mod tests;
