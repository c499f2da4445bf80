//! Which master owns a job folder.
//!
//! A master claims the next generation by creating `generations/N`, which must not exist, and keeps
//! that file locked, or in S3 [leased](crate::lease). A higher number supersedes it. Its notes for a successor go in `N.json`, so a
//! master that was frozen can't write over its successor's.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use gradhive_core::paths::is_remote;
use gradhive_core::{Error, Generation, Result};
use rustix::fs::{FlockOperation, flock};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::durable::{self, PUBLIC, names, removed, unwritable};
use crate::lease::{self, Lease};
use crate::store::{self, Object};

/// A job folder's `generations/`.
#[derive(Clone, Debug)]
pub struct Generations(PathBuf);

impl Generations {
    pub(crate) fn new(folder: &Path) -> Self {
        Self(folder.to_owned())
    }

    /// The highest claimed, or 0.
    pub fn latest(&self) -> Result<Generation> {
        let claimed = names(&self.0)?.into_iter().filter_map(|name| name.parse().ok());
        Ok(Generation(claimed.max().unwrap_or(0)))
    }

    /// The latest generation, if the process that claimed it lives.
    pub fn held(&self) -> Result<Option<Generation>> {
        loop {
            let latest = self.latest()?;
            let path = self.claim_path(latest);
            let is_held = if is_remote(&path) { lease::is_held } else { is_locked };
            if is_held(&path)? {
                return Ok(Some(latest));
            }
            // Its master may have moved on to the next just now.
            if self.latest()? == latest {
                return Ok(None);
            }
        }
    }

    /// Claims the generation after `latest`. `None` if another master was first.
    pub fn claim_after(&self, latest: Generation) -> Result<Option<Tenure>> {
        let tenure = self.take_after(latest)?;
        if tenure.is_some() {
            self.sync()?;
        }
        Ok(tenure)
    }

    /// The same, but the claim may not outlast a power cut until [`Self::sync`].
    fn take_after(&self, latest: Generation) -> Result<Option<Tenure>> {
        let generation = Generation(latest.0 + 1);
        let attempt = || {
            if let Some(object) = Object::at(&self.claim_path(generation))? {
                return Lease::take(object).map(|_lease| Hold::Remote { _lease });
            }
            store::make_folder(&self.0)?;
            // Locked before it has its name, so that it is never seen unlocked.
            let file = durable::temporary(&self.0, PUBLIC)?;
            flock(file.as_file(), FlockOperation::NonBlockingLockExclusive)?;
            let _lock = file.persist_noclobber(self.claim_path(generation))?;
            Ok(Hold::Local { _lock })
        };
        match attempt() {
            Ok(_hold) => Ok(Some(Tenure { generations: self.clone(), generation, _hold })),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(None),
            Err(error) => Err(unwritable(&self.0, error)),
        }
    }

    fn sync(&self) -> Result<()> {
        durable::sync_folder(&self.0).map_err(|e| unwritable(&self.0, e))
    }

    /// The latest notes that a master left.
    pub fn notes<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        let latest = self.noted()?.max();
        latest.map_or(Ok(None), |latest| durable::read_json(&self.notes_path(latest)))
    }

    /// Removes the notes of generations before `end`.
    pub(crate) fn drop_notes(&self, end: Generation) -> Result<()> {
        let mut old =
            self.noted()?.filter(|&generation| generation < end).map(|g| self.notes_path(g));
        old.try_for_each(|path| removed(&path, store::remove(&path)))
    }

    fn noted(&self) -> Result<impl Iterator<Item = Generation>> {
        let noted = |name: String| name.strip_suffix(".json")?.parse().ok().map(Generation);
        Ok(names(&self.0)?.into_iter().filter_map(noted))
    }

    fn claim_path(&self, generation: Generation) -> PathBuf {
        self.0.join(generation.to_string())
    }

    fn notes_path(&self, generation: Generation) -> PathBuf {
        self.0.join(format!("{generation}.json"))
    }
}

/// Whether a process holds the lock on a claim.
fn is_locked(claim: &Path) -> Result<bool> {
    let look = || match flock(File::open(claim)?, FlockOperation::NonBlockingLockShared) {
        Ok(()) => Ok(false),
        Err(rustix::io::Errno::WOULDBLOCK) => Ok(true),
        Err(error) => Err(error.into()),
    };
    Ok(store::named(claim, store::with_retries(look))?.unwrap_or(false))
}

/// A master's hold on a job folder. It ends when dropped, or when the process dies.
#[derive(Debug)]
pub struct Tenure {
    generations: Generations,
    generation: Generation,
    _hold: Hold,
}

#[derive(Debug)]
enum Hold {
    Local { _lock: File },
    Remote { _lease: Lease },
}

impl Tenure {
    /// The latest that this master claimed.
    pub fn generation(&self) -> Generation {
        self.generation
    }

    /// Fails once another master has claimed a later generation, and also if that can't be ruled out.
    pub fn check(&self) -> Result<()> {
        let next = self.generations.claim_path(Generation(self.generation.0 + 1));
        if store::exists(&next)? { Err(superseded()) } else { Ok(()) }
    }

    /// Claims the next generation.
    pub fn renew(&mut self) -> Result<Generation> {
        // Held before the sync, so that if that fails this master doesn't take its own claim for a rival's.
        *self = self.generations.take_after(self.generation)?.ok_or_else(superseded)?;
        self.generations.sync()?;
        Ok(self.generation)
    }

    /// Leaves `notes` for a successor, in place of any before.
    pub fn leave_notes(&self, notes: &impl Serialize) -> Result<()> {
        self.check()?;
        durable::write_json(&self.generations.notes_path(self.generation), notes)?;
        self.generations.drop_notes(self.generation)
    }
}

fn superseded() -> Error {
    Error::failed("another master has taken over the job")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_is_claimed_once_and_a_superseded_master_can_do_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let generations = Generations::new(dir.path());
        let mut first = generations.claim_after(Generation(0)).unwrap().unwrap();
        assert!(generations.claim_after(Generation(0)).unwrap().is_none());
        assert_eq!(
            (first.renew(), generations.held()),
            (Ok(Generation(2)), Ok(Some(Generation(2))))
        );
        first.leave_notes(&"first").unwrap();

        let second = generations.claim_after(Generation(2)).unwrap().unwrap();
        assert_eq!(generations.notes(), Ok(Some("first".to_owned())));
        second.leave_notes(&"second").unwrap();
        assert!(
            first.leave_notes(&"late").is_err() && first.renew().is_err() && second.check().is_ok()
        );
        assert_eq!(generations.notes(), Ok(Some("second".to_owned())));
        drop(second);
        assert_eq!(generations.held(), Ok(None));
    }

    #[test]
    fn a_claim_that_cannot_be_looked_at_stops_the_master_and_keeps_others_out() {
        let dir = tempfile::tempdir().unwrap();
        let generations = Generations::new(dir.path());
        let tenure = generations.claim_after(Generation(0)).unwrap().unwrap();
        // Every look at a link to itself fails.
        std::os::unix::fs::symlink("2", dir.path().join("2")).unwrap();
        assert!(tenure.check().is_err() && generations.held().is_err());
    }
}
