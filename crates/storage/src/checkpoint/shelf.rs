//! A job's `checkpoints/` folder. Only files that a checkpoint is made of are ever removed from it.

use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};

use gradhive_core::{Generation, Result};
use serde::{Deserialize, Serialize};

use super::{Checkpoint, MANIFEST, Unusable};
use crate::durable::{TEMPORARY, names, removed, unwritable};
use crate::store;

/// Names a checkpoint. Later ones sort later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CheckpointId {
    /// Steps applied.
    pub version: u64,
    /// The generation that took it.
    pub generation: Generation,
    /// Counts that generation's attempts.
    pub serial: u64,
}

impl fmt::Display for CheckpointId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "step-{:09}-{}-{}", self.version, self.generation, self.serial)
    }
}

impl CheckpointId {
    fn parse(name: &str) -> Option<Self> {
        let mut numbers = name.strip_prefix("step-")?.split('-').map(|part| part.parse().ok());
        let (version, generation) = (numbers.next()??, Generation(numbers.next()??));
        Some(Self { version, generation, serial: numbers.next()?? })
            .filter(|id| id.to_string() == name)
    }
}

/// The checkpoints of one job.
#[derive(Clone, Debug)]
pub struct Shelf {
    folder: PathBuf,
}

impl Shelf {
    /// Touches nothing.
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned() }
    }

    /// A checkpoint's folder.
    pub fn path(&self, id: CheckpointId) -> PathBuf {
        self.folder.join(id.to_string())
    }

    /// Those that were completed, the latest last.
    pub fn list(&self) -> Result<Vec<CheckpointId>> {
        self.select(true)
    }

    /// The latest one of `version`.
    pub fn at(&self, version: u64) -> Result<Option<CheckpointId>> {
        Ok(self.list()?.into_iter().rfind(|id| id.version == version))
    }

    /// The steps in the latest one.
    pub fn latest_version(&self) -> Result<Option<u64>> {
        Ok(self.list()?.pop().map(|id| id.version))
    }

    /// The latest whose manifest is sound. One that couldn't be read is an error, since it may be sound.
    pub fn latest_sound(&self) -> Result<Option<Checkpoint>> {
        for id in self.list()?.into_iter().rev() {
            match Checkpoint::open(&self.path(id)) {
                Ok(checkpoint) => return Ok(Some(checkpoint)),
                Err(Unusable::Refused(error)) if self.is_complete(id)? => return Err(error),
                // It is damaged, or a running job has just pruned it.
                Err(_) => {}
            }
        }
        Ok(None)
    }

    /// Makes the folder that servers will write to.
    pub fn begin(&self, id: CheckpointId) -> Result<PathBuf> {
        let path = self.path(id);
        store::make_folder(&path).map_err(|e| unwritable(&path, e))?;
        Ok(path)
    }

    /// Removes all but those of the latest `keep` versions and of version `best`. 0 keeps every version.
    /// A master of generation `own` that was frozen leaves its successor's shelf alone.
    pub fn prune(&self, own: Generation, keep: u32, best: Option<u64>) -> Result<()> {
        let (mut versions, whole) = (Vec::new(), self.list()?);
        if whole.iter().any(|id| id.generation > own) {
            return Ok(());
        }
        for id in whole.into_iter().rev() {
            let is_repeat = versions.last() == Some(&id.version);
            let is_old = keep != 0 && versions.len() >= keep as usize && best != Some(id.version);
            if is_repeat || is_old { self.remove(id)? } else { versions.push(id.version) }
        }
        Ok(())
    }

    /// Removes what is left of checkpoints that were never completed, up to generation `own`.
    pub fn sweep(&self, own: Generation, except: Option<CheckpointId>) -> Result<()> {
        let is_left = |&id: &CheckpointId| id.generation <= own && except != Some(id);
        for id in self.select(false)?.into_iter().filter(is_left) {
            // A server may still be writing there. The next sweep tries again.
            let _ = self.remove(id);
        }
        Ok(())
    }

    /// Keeps a damaged checkpoint under a name that no job uses.
    pub fn set_aside(&self, id: CheckpointId) -> Result<PathBuf> {
        let aside = self.folder.join(format!("damaged-{id}"));
        let (folder, unmoved) = (self.path(id), |error| unwritable(&aside, error));
        if gradhive_core::paths::is_remote(&folder) {
            for name in names(&folder)? {
                store::rename(&folder.join(&name), &aside.join(name)).map_err(unmoved)?;
            }
        } else {
            fs::rename(folder, &aside).map_err(unmoved)?;
        }
        Ok(aside)
    }

    /// Removes a checkpoint. Its manifest goes first, so that what is left never passes for whole.
    pub fn remove(&self, id: CheckpointId) -> Result<()> {
        let folder = self.path(id);
        let is_ours = |name: &str| {
            let number = name.strip_prefix("shard-").and_then(|rest| rest.strip_suffix(".bin"));
            number.is_some_and(|number| number.parse::<u32>().is_ok())
                || name.starts_with(TEMPORARY)
        };
        let shards = names(&folder)?.into_iter().filter(|name| is_ours(name));
        for path in [MANIFEST.to_owned()].into_iter().chain(shards).map(|name| folder.join(name)) {
            removed(&path, store::remove(&path))?;
        }
        // It stays if someone put a file of their own in it.
        let _ = store::on_disk(&folder, fs::remove_dir);
        Ok(())
    }

    /// Those that were completed, or those that were not, in order.
    fn select(&self, is_complete: bool) -> Result<Vec<CheckpointId>> {
        let mut ids = Vec::new();
        for id in names(&self.folder)?.iter().filter_map(|name| CheckpointId::parse(name)) {
            if self.is_complete(id)? == is_complete {
                ids.push(id);
            }
        }
        ids.sort();
        Ok(ids)
    }

    fn is_complete(&self, id: CheckpointId) -> Result<bool> {
        store::exists(&self.path(id).join(MANIFEST))
    }
}
