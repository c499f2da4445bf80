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

pub(super) struct Inventory {
    /// All the files, as they were last listed.
    pub listed: BTreeSet<String>,
    /// Those that the job has yet to begin.
    pub newcomers: BTreeMap<String, Newcomer>,
    /// The files that it has read and that are no longer there, each with when it was missed.
    pub absent: BTreeMap<String, Instant>,
    /// How files looked when they were last found to have their old contents, if that isn't as their marks say.
    touched: HashMap<String, Look>,
    /// The remote file that was checked last.
    checked: String,
    due_at: Instant,
    /// Since when the folder can't be read, and why.
    trouble: Option<(Instant, String)>,
}

impl Inventory {
    pub(super) fn new() -> Self {
        let (listed, newcomers, absent, touched, checked, trouble) = Default::default();
        Self { listed, newcomers, absent, touched, checked, due_at: Instant::now(), trouble }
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
            Ok(listed) => (self.listed, self.trouble) = (listed, None),
            Err(error) => {
                self.note_trouble(&error);
                return Ok(false);
            }
        }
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
        touched.retain(|name, _| listed.contains(name));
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
            offset.file.as_ref().map_or(Ok(None), |mark| self.verify(name, mark).map(Some))?;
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

    pub(super) fn note_trouble(&mut self, error: &Error) {
        let since = self.trouble.take().map_or(Instant::now(), |(since, _)| since);
        self.trouble = Some((since, error.message.clone()));
    }

    pub(super) fn has_trouble(&self) -> bool {
        self.trouble.is_some()
    }

    pub(super) fn outage(&self) -> Option<String> {
        self.trouble
            .clone()
            .filter(|(since, _)| since.elapsed() >= BRIEF_TROUBLE)
            .map(|(_, why)| why)
    }
}
