//! The files that a job makes from its data and that belong to its model: the catalogue, the users'
//! histories, and the values behind ids. See docs/formats.md.
//!
//! A job keeps them in its `_assets/`, where its checkpoints share them, and copies them into its export.

mod arrays;
mod catalogue;
mod histories;
mod values;

use std::path::{Path, PathBuf};

pub use catalogue::Catalogue;
use gradhive_model::values::AssetStamp;
pub use histories::{Event, Histories, HistoriesWriter, UserEvents};
use serde::{Deserialize, Serialize};
pub use values::{KeptValues, Values};

/// The folder, in a job's.
pub(crate) const FOLDER: &str = "_assets";
/// The name of the [`Catalogue`].
pub const CATALOGUE: &str = "catalogue.safetensors";
/// The name of the [`Histories`].
pub const HISTORIES: &str = "histories.safetensors";
/// The name of the [`KeptValues`].
pub const VALUES: &str = "values.safetensors";
pub(crate) const NAMES: [&str; 3] = [CATALOGUE, HISTORIES, VALUES];

/// Where such a file is, and what it should hold.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Asset {
    pub path: PathBuf,
    pub stamp: AssetStamp,
}

/// Where a checkpoint in the folder `checkpoint` has its assets, if it is still in its job's folder.
pub(crate) fn of_checkpoint(checkpoint: &Path) -> PathBuf {
    checkpoint.ancestors().nth(2).unwrap_or(checkpoint).join(FOLDER)
}
