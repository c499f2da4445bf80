//! A job's `checkpoints/` folder. Only files that a checkpoint is made of are ever removed from it.

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};

use gradhive_core::{Generation, Result};
use serde::{Deserialize, Serialize};

use super::{Checkpoint, MANIFEST, Unusable};
use crate::store::{FolderChange, Location, TEMPORARY, unwritable};

/// Begins the name of a checkpoint that has been set aside.
const DAMAGED: &str = "damaged-";

/// Names a checkpoint. Later ones sort later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CheckpointId {
    /// Steps applied.
    pub version: u64,
    /// The generation that took it.
    pub generation: Generation,
    /// Counts the attempts of the master that took it.
    pub serial: u64,
}

impl fmt::Display for CheckpointId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "step-{:09}-{}-{}", self.version, self.generation, self.serial)
    }
}

impl CheckpointId {
    pub(super) fn parse(name: &str) -> Option<Self> {
        let mut numbers = name.strip_prefix("step-")?.split('-').map(|part| part.parse().ok());
        let (version, generation) = (numbers.next()??, Generation(numbers.next()??));
        Some(Self { version, generation, serial: numbers.next()?? })
            .filter(|id| id.to_string() == name)
    }
}

/// Which completed checkpoints to keep, besides those that these build on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Retention {
    /// Those of this many versions, the latest. 0 keeps every version.
    pub latest: u32,
    /// That of this version too.
    pub best: Option<u64>,
    /// And these, which a stream serves or may be sent back to.
    pub pinned: Vec<CheckpointId>,
}

/// The checkpoints of one job.
#[derive(Clone, Debug)]
pub struct CheckpointStore(Location);

/// What the folder holds, each list in order.
#[derive(Default)]
struct Listing {
    complete: Vec<CheckpointId>,
    incomplete: Vec<CheckpointId>,
}

impl CheckpointStore {
    /// Touches nothing.
    pub fn new(folder: impl Into<Location>) -> Self {
        Self(folder.into())
    }

    /// A checkpoint's folder.
    pub fn location(&self, id: CheckpointId) -> Location {
        self.0.join(id.to_string())
    }

    /// The path of that.
    pub fn path(&self, id: CheckpointId) -> PathBuf {
        self.0.path().join(id.to_string())
    }

    /// Those that were completed, the latest last.
    pub fn list(&self) -> Result<Vec<CheckpointId>> {
        Ok(self.listing()?.complete)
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
            match Checkpoint::open(self.location(id)) {
                Ok(checkpoint) => return Ok(Some(checkpoint)),
                Err(Unusable::Refused(error)) if self.is_complete(id)? => return Err(error),
                // It is damaged, or a running job has just pruned it.
                Err(_) => {}
            }
        }
        Ok(None)
    }

    /// Whether its manifest has been written.
    pub fn is_complete(&self, id: CheckpointId) -> Result<bool> {
        self.location(id).join(MANIFEST).exists()
    }

    /// Adds a copy of another job's `checkpoint`.
    pub fn adopt(&self, checkpoint: &Checkpoint) -> Result<()> {
        checkpoint.copy_to(&self.0)
    }

    /// Makes the folder that servers will write to.
    pub fn begin(&self, id: CheckpointId) -> Result<PathBuf> {
        self.location(id).change_folder(FolderChange::Make).map(|()| self.path(id))
    }

    /// Removes the checkpoints that `retention` doesn't keep, if one is given, and what is left of those
    /// that were never completed, except one `in_progress`. Returns the completed ones that stay.
    ///
    /// Nothing that is later than the master's `own` generation is touched or counted. That is a
    /// second guard, beside the fence, against a master that was frozen in the middle of this call.
    pub fn clean(
        &self,
        own: Generation,
        retention: Option<Retention>,
        in_progress: Option<CheckpointId>,
    ) -> Result<Vec<CheckpointId>> {
        let Listing { complete, incomplete } = self.listing()?;
        let retention = retention.filter(|_| complete.iter().all(|id| id.generation <= own));
        let (mut kept, mut needless) = (Vec::<CheckpointId>::new(), Vec::new());
        for id in complete.into_iter().rev() {
            let is_needless = |&Retention { latest, best, ref pinned }: &Retention| {
                let is_repeat = kept.last().is_some_and(|later| later.version == id.version);
                let is_old = latest != 0 && kept.len() >= latest as usize;
                !pinned.contains(&id) && (is_repeat || (is_old && best != Some(id.version)))
            };
            if retention.as_ref().is_some_and(is_needless) {
                needless.push(id)
            } else {
                kept.push(id)
            }
        }
        let mut abandoned = Vec::from_iter(
            incomplete.into_iter().filter(|&id| id.generation <= own && in_progress != Some(id)),
        );
        if let Some(oldest) = needless.iter().chain(&abandoned).min() {
            let later = Vec::from_iter(kept.iter().copied().filter(|id| id > oldest));
            let mut needed = self.links_of(&later)?;
            if retention.is_some_and(|own| own.latest > 1) {
                needed.extend(self.spare_chain(&kept, &needless, &needed)?);
            }
            kept.extend(needless.extract_if(.., |id| needed.contains(id)));
            abandoned.retain(|id| !needed.contains(id));
        }
        // All the manifests go first, so that no listed checkpoint ever lacks a link.
        if needless.len() > 1 {
            self.0
                .remove_all(needless.iter().map(|id| Path::new(&id.to_string()).join(MANIFEST)))?;
        }
        let remove_each = |ids: &[CheckpointId]| self.0.each(ids, &|&id| self.remove(id));
        // A server may still be writing to an abandoned one. The next call tries that one again.
        let (removals, _) = self.0.both(|| remove_each(&needless), || remove_each(&abandoned));
        removals.into_iter().collect::<Result<()>>()?;
        kept.sort();
        Ok(kept)
    }

    /// The checkpoints that any of `ids` builds on. One whose manifest is damaged can't be loaded, and so needs none.
    fn links_of(&self, ids: &[CheckpointId]) -> Result<BTreeSet<CheckpointId>> {
        let mut links = BTreeSet::new();
        for opened in self.0.each(ids, &|&id| Checkpoint::open_manifest(self.location(id))) {
            match opened {
                Ok(own) => links.extend(own.builds_on().filter_map(CheckpointId::parse)),
                Err(Unusable::Damaged(_)) => {}
                Err(Unusable::Refused(error)) => return Err(error),
            }
        }
        Ok(links)
    }

    /// If the two latest checkpoints share a file, damage to it would leave the job with neither. This
    /// then gives the links of the chain before theirs. `kept` and `needless` have the latest first.
    fn spare_chain(
        &self,
        kept: &[CheckpointId],
        needless: &[CheckpointId],
        needed: &BTreeSet<CheckpointId>,
    ) -> Result<BTreeSet<CheckpointId>> {
        let Some(latest) = kept.first().filter(|_| !needed.is_empty()) else {
            return Ok(BTreeSet::new());
        };
        let base = self.links_of(&[*latest])?.first().copied();
        let earlier = kept.iter().chain(needless).filter(|&&id| Some(id) < base).max();
        let Some(&last) = earlier else { return Ok(BTreeSet::new()) };
        Ok(self.links_of(&[last])?.into_iter().chain([last]).collect())
    }

    /// Keeps a damaged checkpoint under a name that no job uses, and returns that.
    pub fn set_aside(&self, id: CheckpointId) -> Result<PathBuf> {
        let (folder, aside) = (self.location(id), self.0.join(format!("{DAMAGED}{id}")));
        let later = Vec::from_iter(self.list()?.into_iter().filter(|&other| other > id));
        if folder.store().has_folders() && !self.links_of(&later)?.contains(&id) {
            folder.change_folder(FolderChange::Rename(aside.path()))?;
        } else {
            // Only the manifest moves. A later checkpoint may need only sound blocks of the files. And
            // moving an object means copying it, which takes long and fails above 5 GB.
            let (from, to) = (folder.join(MANIFEST), aside.join(MANIFEST));
            aside.change_folder(FolderChange::Make)?;
            folder.store().copy(from.path(), to.path()).map_err(|e| unwritable(to.path(), e))?;
            from.remove()?;
        }
        Ok(aside.path().to_owned())
    }

    /// Removes a checkpoint. Its manifest goes first, so that what is left never passes for whole.
    pub fn remove(&self, id: CheckpointId) -> Result<()> {
        let folder = self.location(id);
        let is_ours = |name: &str| {
            let number = name.strip_prefix("shard-").and_then(|rest| rest.strip_suffix(".bin"));
            number.is_some_and(|number| number.parse::<u32>().is_ok())
                || name.starts_with(TEMPORARY)
        };
        let (names, removal) = folder.both(|| folder.names(), || folder.join(MANIFEST).remove());
        removal?;
        folder.remove_all(names?.into_iter().filter(|name| is_ours(name)))?;
        // It stays if someone put a file of their own in it.
        let _ = folder.change_folder(FolderChange::Remove);
        Ok(())
    }

    fn listing(&self) -> Result<Listing> {
        let names = self.0.names()?;
        let mut ids = Vec::from_iter(names.iter().filter_map(|name| CheckpointId::parse(name)));
        ids.sort();
        let manifests = ids.iter().map(|id| Path::new(&id.to_string()).join(MANIFEST));
        let (sizes, mut listing) = (self.0.sizes(manifests)?, Listing::default());
        for (id, size) in ids.into_iter().zip(sizes) {
            if size.is_some() {
                listing.complete.push(id);
            } else if !names.contains(&format!("{DAMAGED}{id}")) {
                listing.incomplete.push(id);
            }
        }
        Ok(listing)
    }
}
