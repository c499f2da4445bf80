//! Saved weights of either kind, found from the path that a user gave.

use std::path::Path;

use gradhive_core::{Error, Result, settings};

use crate::assets::{self, Asset};
use crate::checkpoint::{self, Checkpoint, CheckpointStore};
use crate::checksum::checksum;
use crate::export::{self, Export, Manifest};
use crate::folder::JobFolder;
use crate::records::JobStatus;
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
    /// For scoring. A job folder gives its export, or else its latest checkpoint. While a stream is held
    /// back, those have learnt from what it is held back for, so its folder gives the checkpoint that is served.
    pub fn to_score(path: &Path) -> Result<Self> {
        let folder = JobFolder::new(path);
        if exists(&path.join(export::MANIFEST))? {
            return Export::open(path).map(Self::Export);
        }
        if let Some(held) = folder.held_checkpoint()? {
            return Ok(Self::Checkpoint(Checkpoint::open(folder.checkpoints().location(held))?));
        }
        if exists(&folder.model().join(export::MANIFEST))? {
            return Export::open(&folder.model()).map(Self::Export);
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
            "{} has no {} and no checkpoint, or is no folder; name a job's folder, its model/, or one of its checkpoints",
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

    /// For serving a job as it trains: what it would export if it ended now. `None` until it has
    /// saved something that it has learnt. Any other folder gives what [`Self::to_score`] does.
    pub fn to_follow(path: &Path) -> Result<Option<Self>> {
        let folder = JobFolder::new(path);
        if exists(&path.join(export::MANIFEST))? || exists(&path.join(checkpoint::MANIFEST))? {
            return Self::to_score(path).map(Some);
        }
        let has_succeeded = folder.summary()?.is_some_and(|end| end.status == JobStatus::Succeeded);
        for store in
            [folder.checkpoints(), CheckpointStore::new(path)].iter().filter(|_| !has_succeeded)
        {
            let Some(latest) = store.list()?.pop().filter(|id| id.version > 0) else { continue };
            let latest = Checkpoint::open(store.location(latest))?;
            // A stream says itself what may be served, in `published/`.
            if latest.contents().decisions.stream.is_some() && folder.is_job()? {
                return Ok(None);
            }
            let wants_last =
                folder.settings()?.is_some_and(|job| job.export == Some(settings::Export::Last));
            let best = latest.contents().decisions.best.as_ref().filter(|_| !wants_last);
            return Ok(Some(Self::Checkpoint(
                match best.map(|best| store.at(best.model_version)).transpose()? {
                    Some(Some(best)) => Checkpoint::open(store.location(best))?,
                    _ => latest,
                },
            )));
        }
        let is_exported = exists(&folder.model().join(export::MANIFEST))?;
        is_exported.then(|| Export::open(&folder.model()).map(Self::Export)).transpose()
    }

    /// Differs between any two sets of weights, wherever they are.
    pub fn digest(&self) -> String {
        let json = match self {
            Self::Export(export) => serde_json::to_vec(&(self.model(), export.entries())),
            Self::Checkpoint(checkpoint) => {
                serde_json::to_vec(&(self.model(), checkpoint.entries()))
            }
        };
        checksum(&json.expect("it was read from JSON"))
    }

    /// The model that the weights are of.
    pub fn model(&self) -> &Manifest {
        match self {
            Self::Export(export) => export.manifest(),
            Self::Checkpoint(checkpoint) => &checkpoint.contents().model,
        }
    }

    /// The asset called `name`, if the model has one.
    pub fn asset(&self, name: &str) -> Option<Asset> {
        let path = match self {
            Self::Export(export) => export.asset_path(name),
            Self::Checkpoint(checkpoint) => assets::of_checkpoint(checkpoint.folder()).join(name),
        };
        Some(Asset { path, stamp: self.model().inputs.assets.get(name)?.clone() })
    }

    /// Where it is.
    pub fn folder(&self) -> &Path {
        match self {
            Self::Export(export) => export.folder(),
            Self::Checkpoint(checkpoint) => checkpoint.folder(),
        }
    }
}
