//! Which master owns a job folder.
//!
//! A master claims the next generation by creating `generations/N`, which must not exist. That is
//! its leader lease, and a higher number supersedes it. Its journal goes in `N.json`, so a master
//! that was frozen can't write over its successor's.

use std::io;
use std::time::{Duration, Instant};

use gradhive_core::{Error, Generation, Result};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::store::{self, Claim, Fence, FolderChange, Location, unwritable};

/// In a store where each request takes a while, a check of the lease holds for this many of its
/// poll intervals. That is less than a master must be silent for before another is started.
const POLLS_PER_CHECK: u32 = 4;

/// A job folder's `generations/`.
#[derive(Clone, Debug)]
pub struct Generations(Location);

impl Generations {
    pub(crate) fn new(folder: Location) -> Self {
        Self(folder)
    }

    /// The highest claimed, or 0.
    pub fn latest(&self) -> Result<Generation> {
        let claimed = self.0.names()?.into_iter().filter_map(|name| name.parse().ok());
        Ok(Generation(claimed.max().unwrap_or(0)))
    }

    /// The latest generation, if the process that claimed it lives.
    pub fn held(&self) -> Result<Option<Generation>> {
        let mut latest = self.latest()?;
        while latest > Generation(0) {
            let claim = self.claim_file(latest);
            if store::named(claim.path(), claim.store().is_claimed(claim.path()))? == Some(true) {
                return Ok(Some(latest));
            }
            // Its master may have moved on to the next generation just now.
            if std::mem::replace(&mut latest, self.latest()?) == latest {
                break;
            }
        }
        Ok(None)
    }

    /// Claims the generation after `latest`. `None` if another master was first.
    pub fn claim_after(&self, latest: Generation) -> Result<Option<LeaderLease>> {
        let (generation, start) = (Generation(latest.0 + 1), Instant::now());
        let Some(claim) = self.claim(generation)? else { return Ok(None) };
        self.0.change_folder(FolderChange::Sync)?;
        Ok(Some(LeaderLease {
            generations: self.clone(),
            current: Mutex::new((generation, claim)),
            confirmed_at: Mutex::new(Some(start)),
            journal_in: Mutex::new(None),
        }))
    }

    /// The claim may not outlast a power cut until the folder is synced.
    fn claim(&self, generation: Generation) -> Result<Option<Claim>> {
        self.0.change_folder(FolderChange::Make)?;
        match self.0.store().claim(self.claim_file(generation).path()) {
            Ok(claim) => Ok(Some(claim)),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(None),
            Err(error) => Err(unwritable(self.0.path(), error)),
        }
    }

    /// The latest journal that a master wrote.
    pub fn journal<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        let latest = self.with_journals()?.max();
        latest.map_or(Ok(None), |latest| self.journal_file(latest).read_json())
    }

    /// Removes the journals of generations before `end`.
    pub fn remove_journals(&self, end: Generation) -> Result<()> {
        let mut old = self.with_journals()?.filter(|&generation| generation < end);
        old.try_for_each(|generation| self.journal_file(generation).remove())
    }

    fn with_journals(&self) -> Result<impl Iterator<Item = Generation>> {
        let number = |name: String| name.strip_suffix(".json")?.parse().ok().map(Generation);
        Ok(self.0.names()?.into_iter().filter_map(number))
    }

    fn claim_file(&self, generation: Generation) -> Location {
        self.0.join(generation.to_string())
    }

    fn journal_file(&self, generation: Generation) -> Location {
        self.0.join(format!("{generation}.json"))
    }
}

/// A master's hold on a job folder. It ends when dropped, or when the process dies.
#[derive(Debug)]
pub struct LeaderLease {
    generations: Generations,
    /// The lock is held while the next generation is being claimed.
    current: Mutex<(Generation, Claim)>,
    /// When the last check that found no successor began. `None` once one has been found.
    confirmed_at: Mutex<Option<Instant>>,
    /// The generation that the journal was last written in.
    journal_in: Mutex<Option<Generation>>,
}

impl LeaderLease {
    /// The latest that this master claimed.
    pub fn generation(&self) -> Generation {
        self.current.lock().0
    }

    /// How often to call [`Self::confirm`], so that writes need not wait for a check of their own.
    pub fn check_interval(&self) -> Duration {
        self.trusted_for() / 2
    }

    fn trusted_for(&self) -> Duration {
        self.generations.0.store().poll_interval() * POLLS_PER_CHECK
    }

    /// Asks the store whether another master has claimed a later generation, and fails if one has.
    pub fn confirm(&self) -> Result<()> {
        let (start, own) = (Instant::now(), self.generation());
        let has_next = self.generations.claim_file(Generation(own.0 + 1)).exists()?;
        // Another thread of this master may have claimed that one meanwhile.
        let is_superseded = has_next && self.generation() == own;
        let mut confirmed_at = self.confirmed_at.lock();
        *confirmed_at = confirmed_at.filter(|_| !is_superseded).map(|last| last.max(start));
        confirmed_at.map(drop).ok_or_else(superseded)
    }

    /// Claims the next generation.
    pub fn renew(&self) -> Result<Generation> {
        let mut current = self.current.lock();
        let next = Generation(current.0.0 + 1);
        // It is recorded before the sync, so that if the sync fails this master doesn't take its own
        // claim for a rival's.
        *current = (next, self.generations.claim(next)?.ok_or_else(superseded)?);
        self.generations.0.change_folder(FolderChange::Sync).map(|()| next)
    }

    /// Lets another master take over at once, without waiting for this process to end.
    pub fn release(&self) {
        *self.confirmed_at.lock() = None;
        self.current.lock().1 = Box::new(());
    }

    /// Writes this generation's journal, which a successor reads in place of any before it.
    pub fn write_journal(&self, journal: &impl Serialize) -> Result<()> {
        self.check()?;
        let own = self.generation();
        self.generations.journal_file(own).write_json(journal)?;
        // A successor that came during the write may have read the journal before this one. Then this
        // master must not act on what it has written.
        self.check()?;
        if self.journal_in.lock().replace(own) == Some(own) {
            return Ok(());
        }
        self.generations.remove_journals(own)
    }
}

impl Fence for LeaderLease {
    fn check(&self) -> Result<()> {
        let confirmed_at = self.confirmed_at.lock().ok_or_else(superseded)?;
        if confirmed_at.elapsed() < self.trusted_for() { Ok(()) } else { self.confirm() }
    }
}

fn superseded() -> Error {
    Error::failed("another master has taken over the job")
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::store::Readers;

    #[test]
    fn a_number_is_claimed_once_and_a_superseded_master_can_do_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let generations = Generations::new(dir.path().into());
        let first = Arc::new(generations.claim_after(Generation(0)).unwrap().unwrap());
        assert!(generations.claim_after(Generation(0)).unwrap().is_none());
        assert_eq!(
            (first.renew(), generations.held()),
            (Ok(Generation(2)), Ok(Some(Generation(2))))
        );
        first.write_journal(&"first").unwrap();
        let file = Location::from(dir.path()).fenced(first.clone()).join("file");
        file.write(b"first", Readers::Anyone).unwrap();

        let second = generations.claim_after(Generation(2)).unwrap().unwrap();
        assert_eq!(generations.journal(), Ok(Some("first".to_owned())));
        second.write_journal(&"second").unwrap();
        let attempts = [
            first.write_journal(&"late"),
            first.renew().map(drop),
            file.write(b"late", Readers::Anyone),
            file.append_json(&["late"]),
            file.remove(),
        ];
        assert!(attempts.iter().all(|attempt| *attempt == Err(superseded())), "{attempts:?}");
        assert_eq!((file.read(), second.check()), (Ok(Some(b"first".to_vec())), Ok(())));
        assert_eq!(generations.journal(), Ok(Some("second".to_owned())));
        drop(second);
        assert_eq!(generations.held(), Ok(None));
    }

    #[test]
    fn a_journal_does_not_count_as_stored_if_a_successor_came_while_it_was_written() {
        struct Overtaken(Generations);

        impl Serialize for Overtaken {
            fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                self.0.claim_after(Generation(1)).unwrap();
                to.serialize_unit()
            }
        }

        let dir = tempfile::tempdir().unwrap();
        let generations = Generations::new(dir.path().into());
        let lease = generations.claim_after(Generation(0)).unwrap().unwrap();
        assert_eq!(lease.write_journal(&Overtaken(generations)), Err(superseded()));
    }

    #[test]
    fn a_claim_that_cannot_be_read_stops_the_master_and_keeps_others_out() {
        let dir = tempfile::tempdir().unwrap();
        let generations = Generations::new(dir.path().into());
        let lease = generations.claim_after(Generation(0)).unwrap().unwrap();
        // Every call on a link to itself fails.
        std::os::unix::fs::symlink("2", dir.path().join("2")).unwrap();
        assert!(lease.check().is_err() && generations.held().is_err());
    }
}
