//! Compares what a watched folder holds with what the job has read of it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;
use std::time::{Duration, Instant};

use gradhive_core::paths::is_remote;
use gradhive_core::settings::Settings;
use gradhive_core::stream::{FileMark, Offsets};
use gradhive_core::{Error, Result};
use gradhive_data::stream::{arrived_files, file_mark};

use super::readiness::{Look, Newcomer, look_at};

const LOCAL_INTERVAL: Duration = Duration::from_millis(100);
const REMOTE_INTERVAL: Duration = Duration::from_secs(1);
/// A file may go while its folder is being listed, so only a longer trouble is an outage.
const BRIEF_TROUBLE: Duration = Duration::from_secs(2);
/// The journal and each checkpoint have an entry for every file that has been read and is still there.
const MOST_FILES: usize = 100_000;
/// Stands for the folder itself among the names of its files.
const FOLDER: &str = "";

pub(super) struct Inventory {
    /// All the files, as they were last listed.
    pub listed: BTreeSet<String>,
    /// Those that the job has yet to begin.
    pub newcomers: BTreeMap<String, Newcomer>,
    /// The files that it has read and that are no longer there, each with when it was missed.
    pub absent: BTreeMap<String, Instant>,
    /// Those that `--start-from latest` passed over, and that have changed since. They are new after all.
    pub rewritten: BTreeSet<String>,
    /// How files looked when they were last found to have their old contents, if that isn't as their marks say.
    touched: HashMap<String, Look>,
    /// The remote file that was checked last.
    checked: String,
    due_at: Instant,
    /// Since when the folder or a file can't be read, and why.
    troubles: BTreeMap<String, (Instant, String)>,
}

impl Inventory {
    pub(super) fn new() -> Self {
        let (listed, newcomers, absent, touched, checked, troubles) = Default::default();
        let (rewritten, due_at) = (BTreeSet::new(), Instant::now());
        Self { listed, newcomers, absent, rewritten, touched, checked, due_at, troubles }
    }

    pub(super) fn list(settings: &Settings) -> Result<BTreeSet<String>> {
        let is_own =
            |file: &Path| settings.job_dir.as_ref().is_some_and(|job| file.starts_with(job));
        let files =
            arrived_files(&settings.training_data.0)?.into_iter().filter(|file| !is_own(file));
        Ok(files.map(|file| file.to_string_lossy().into_owned()).collect())
    }

    /// Lists the folder again if that is due, and says whether it has. Fails if a file that was read has changed.
    pub(super) fn refresh(&mut self, settings: &Settings, offsets: &Offsets) -> Result<bool> {
        let now = Instant::now();
        if now < self.due_at {
            return Ok(false);
        }
        let is_far = settings.training_data.0.iter().any(|path| is_remote(path));
        let interval = if is_far { REMOTE_INTERVAL } else { LOCAL_INTERVAL };
        self.due_at = now + interval;
        match Self::list(settings) {
            Ok(listed) => self.listed = listed,
            Err(error) => {
                self.note_trouble(FOLDER, error.message);
                return Ok(false);
            }
        }
        if self.listed.len() > MOST_FILES {
            return Err(Error::input(format!(
                "--training-data has {} files, and --watch keeps track of {MOST_FILES} at most; move away \
                 those that have been trained on, or write fewer and larger files, and run the job again",
                self.listed.len()
            )));
        }
        self.troubles.retain(|name, _| self.listed.contains(name));
        let Self { listed, newcomers, absent, touched, .. } = self;
        newcomers.retain(|name, _| listed.contains(name) && !offsets.contains_key(name));
        for name in listed.iter().filter(|name| !offsets.contains_key(*name)) {
            // All settle side by side, and not each only once its turn has come.
            if !newcomers.contains_key(name) {
                let newcomer = newcomers.entry(name.clone()).or_insert_with(Newcomer::new);
                let _ = newcomer.look_again(Path::new(name));
            }
        }
        absent.retain(|name, _| !listed.contains(name) && offsets.contains_key(name));
        touched.retain(|name, _| offsets.contains_key(name));
        for name in offsets.keys().filter(|name| !listed.contains(*name)) {
            absent.entry(name.clone()).or_insert(now);
        }
        self.check_unchanged(offsets)?;
        // A large folder takes a tenth of the time at most.
        self.due_at = now + interval.max(10 * now.elapsed());
        Ok(true)
    }

    /// A remote file takes a request, so those are checked one at a time, in turn.
    fn check_unchanged(&mut self, offsets: &Offsets) -> Result<()> {
        let present = offsets.iter().filter(|(name, _)| self.listed.contains(*name));
        let (remote, local): (Vec<_>, Vec<_>) =
            present.partition(|(name, _)| is_remote(Path::new(name)));
        let next = remote.iter().find(|(name, _)| **name > self.checked).or(remote.first());
        self.checked = next.map(|(name, _)| (*name).clone()).unwrap_or_default();
        for (name, offset) in local.iter().chain(next) {
            match offset.file.as_ref().map(|mark| self.verify(name, mark)) {
                Some(Err(_)) if offset.next == 0 => _ = self.rewritten.insert((*name).clone()),
                Some(Err(error)) => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    /// False if the file can't be read just now. Fails if it is no longer the one of `mark`.
    pub(super) fn verify(&mut self, name: &str, mark: &FileMark) -> Result<bool> {
        let path = Path::new(name);
        let Ok(look) = look_at(path) else { return Ok(false) };
        let is_as_known =
            look == (mark.bytes, mark.modified) || self.touched.get(name) == Some(&look);
        if is_as_known && !is_remote(path) {
            return Ok(true);
        }
        let Ok(now) = file_mark(path) else { return Ok(false) };
        if (now.bytes, &now.xxh3) != (mark.bytes, &mark.xxh3) {
            return Err(Error::input(format!(
                "{name} has changed since the job read it: it had {} bytes, and has {}{}. Put it back as it \
                 was or remove it, and write new rows to a file with a new name",
                mark.bytes,
                now.bytes,
                if now.bytes == mark.bytes { " with other contents" } else { "" }
            )));
        }
        self.touched.insert(name.to_owned(), look);
        Ok(true)
    }

    /// The file that has gone and that `mark` is of, if there is one.
    pub(super) fn old_name(&self, mark: &FileMark, offsets: &Offsets) -> Option<String> {
        // The time tells it from a new file with the same contents.
        let is_same = |name: &&String| {
            offsets.get(*name).and_then(|own| own.file.as_ref()).is_some_and(|old| {
                let modified = self.touched.get(*name).map_or(old.modified, |look| look.1);
                (old.bytes, &old.xxh3, modified) == (mark.bytes, &mark.xxh3, mark.modified)
            })
        };
        self.absent.keys().find(is_same).cloned()
    }

    /// A warning, if the folder has half of the files that it may have.
    pub(super) fn crowding(&self) -> Option<String> {
        (self.listed.len() > MOST_FILES / 2).then(|| {
            format!(
                "warning: --training-data has over {} files, and the job fails at {MOST_FILES}; move away \
                 those that have been trained on",
                MOST_FILES / 2
            )
        })
    }

    pub(super) fn note_trouble(&mut self, name: &str, why: String) {
        self.troubles.entry(name.to_owned()).or_insert((Instant::now(), String::new())).1 = why;
    }

    pub(super) fn end_trouble(&mut self, name: &str) {
        self.troubles.remove(name);
    }

    pub(super) fn has_trouble(&self) -> bool {
        !self.troubles.is_empty()
    }

    pub(super) fn outage(&self) -> Option<String> {
        let lasting = self.troubles.values().find(|(since, _)| since.elapsed() >= BRIEF_TROUBLE);
        lasting.map(|(_, why)| why.clone())
    }
}
