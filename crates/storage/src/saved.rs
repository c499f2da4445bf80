//! Saved weights of either kind, found from the path that a user gave.

use std::path::Path;

use gradhive_core::{Error, Result};

use crate::checkpoint::{self, Checkpoint, CheckpointStore};
use crate::export::{self, Export, Manifest};
use crate::folder::JobFolder;
use crate::store::exists;

/// An export or a checkpoint.
#[derive(Debug)]
#[allow(missing_docs)]
#[allow(clippy::large_enum_variant, reason = "a process holds one or two")]
pub enum Saved {
    Export(Export),
    Checkpoint(Checkpoint),
}

impl Saved {
    /// For scoring. A job folder gives its export, or else its latest checkpoint.
    pub fn to_score(path: &Path) -> Result<Self> {
        let folder = JobFolder::new(path);
        for place in [path, &folder.model()] {
            if exists(&place.join(export::MANIFEST))? {
                return Export::open(place).map(Self::Export);
            }
        }
        if exists(&path.join(checkpoint::MANIFEST))? {
            return Ok(Self::Checkpoint(Checkpoint::open(path)?));
        }
        for store in [folder.checkpoints(), CheckpointStore::new(path)] {
            if let Some(latest) = store.list()?.pop() {
                return Ok(Self::Checkpoint(Checkpoint::open(&store.path(latest))?));
            }
        }
        Err(Error::input(format!(
            "{} has no {} and no checkpoint; name a job's folder, its model/, or one of its checkpoints",
            path.display(),
            export::MANIFEST
        )))
    }

    /// For a warm start. As [`Self::to_score`], but a job's export gives way to the checkpoint of
    /// the same weights, which has the optimizer's state too.
    pub fn to_train(path: &Path) -> Result<Self> {
        let (saved, store) = (Self::to_score(path)?, JobFolder::new(path).checkpoints());
        match (&saved, store.at(saved.model().model_version)?) {
            (Self::Export(_), Some(id)) => Ok(Self::Checkpoint(Checkpoint::open(&store.path(id))?)),
            _ => Ok(saved),
        }
    }

    /// The model that the weights are of.
    pub fn model(&self) -> &Manifest {
        match self {
            Self::Export(export) => export.manifest(),
            Self::Checkpoint(checkpoint) => &checkpoint.contents().model,
        }
    }

    /// Where it is.
    pub fn folder(&self) -> &Path {
        match self {
            Self::Export(export) => export.folder(),
            Self::Checkpoint(checkpoint) => checkpoint.folder(),
        }
    }
}
