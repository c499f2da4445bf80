//! The job folder.

use std::io;
use std::io::ErrorKind::{
    AlreadyExists, NotADirectory, NotFound, PermissionDenied, ReadOnlyFilesystem,
};
use std::path::{Path, PathBuf};

use gradhive_core::paths::{CONVERTED, has_other_scheme, is_remote};
use gradhive_core::settings::{JobFile, JobFlags, Settings};
use gradhive_core::{Error, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::durable::{
    self, PRIVATE, PUBLIC, TEMPORARY, append_json, names, read_json, removed, unwritable,
};
use crate::export::MANIFEST;
use crate::store::{self, Reader};
use crate::{
    Event, Generations, JobStatus, Logs, MasterContact, MetricsLine, Shelf, Summary, Tenure,
    TrainLine,
};

const FORMAT_VERSION: u32 = 1;
/// Marks the folder as a job's, and holds its format version.
const MARKER: &str = ".gradhive";
const MODEL: &str = "model";
const CHECKPOINTS: &str = "checkpoints";
const GENERATIONS: &str = "generations";
const LOGS: &str = "logs";
const SETTINGS: &str = "job.toml";
const DATA: &str = "data.json";
const INDEX: &str = "index.json";
const SUMMARY: &str = "summary.json";
const METRICS: &str = "metrics.jsonl";
const EVENTS: &str = "events.jsonl";
const CHECKUP: &str = "checkup.json";
const CONTACT: &str = "master.json";
const TOKEN: &str = "token";
/// What a job records of itself.
const RECORDS: [&str; 7] = [SETTINGS, crate::code::CODE, DATA, INDEX, SUMMARY, METRICS, EVENTS];

#[derive(Serialize, Deserialize)]
struct Marker {
    format_version: u32,
}

/// 256 random bits in hex.
pub fn random_token() -> Result<String> {
    let mut bytes = [0u8; 32];
    getrandom::fill(&mut bytes).map_err(|e| Error::failed(format!("can't make a token: {e}")))?;
    Ok(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
}

/// A job folder, which may not exist yet.
#[derive(Clone, Debug)]
pub struct JobFolder(PathBuf);

impl JobFolder {
    /// Touches nothing.
    pub fn new(path: &Path) -> Self {
        Self(path.to_owned())
    }

    /// The folder.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Where the export goes.
    pub fn model(&self) -> PathBuf {
        self.0.join(MODEL)
    }

    /// Its checkpoints.
    pub fn checkpoints(&self) -> Shelf {
        Shelf::new(&self.0.join(CHECKPOINTS))
    }

    /// Who has owned it.
    pub fn generations(&self) -> Generations {
        Generations::new(&self.0.join(GENERATIONS))
    }

    /// Whether a master lives, even a frozen one.
    pub fn is_running(&self) -> Result<bool> {
        Ok(self.generations().held()?.is_some())
    }

    /// Whether it holds a model, or the checkpoint of any step.
    pub fn has_progress(&self) -> Result<bool> {
        Ok(store::exists(&self.model().join(MANIFEST))?
            || self.checkpoints().list()?.iter().any(|id| id.version > 0))
    }

    /// Its processes' logs.
    pub fn logs(&self) -> Logs {
        Logs::new(self.0.join(LOGS))
    }

    /// Where the master of `gradhive predict` puts the model's outputs, as raw float32.
    pub fn predictions(&self) -> PathBuf {
        self.0.join("predictions.f32")
    }

    /// Whether it is a job's folder already. Refuses one of a newer format, or one that holds
    /// someone else's files under names that a job writes. Touches nothing.
    pub fn is_job(&self) -> Result<bool> {
        let marker = self.0.join(MARKER);
        let others = [CONTACT, TOKEN, CHECKUP, MODEL, CHECKPOINTS, GENERATIONS];
        if has_other_scheme(&self.0) {
            return Err(self.refuse("is neither a folder nor an s3:// URL".to_owned()));
        }
        // Listed first: a master that is starting now writes its marker before any of these.
        let present = store::first_look(&self.0, names(&self.0))?;
        let taken =
            RECORDS.into_iter().chain(others).find(|name| present.iter().any(|p| p == name));
        if store::exists(&marker)? {
            return match read_json(&marker)? {
                Some(Marker { format_version: FORMAT_VERSION }) => Ok(true),
                Some(Marker { format_version }) => Err(Error::input(format!(
                    "{} has format version {format_version}, but this gradhive reads {FORMAT_VERSION}; upgrade it",
                    self.0.display()
                ))),
                None => Err(self.refuse(format!("has a {MARKER} that is damaged"))),
            };
        }
        taken.map_or(Ok(false), |name| {
            Err(self.refuse(format!("is not a job folder, and a job would overwrite its {name}")))
        })
    }

    /// Makes it a job's folder, unless it is one.
    pub fn create(&self) -> Result<()> {
        let is_job = self.is_job()?;
        crate::lease::check_store(&self.0)?;
        if is_job {
            return Ok(());
        }
        let marker = serde_json::json!(Marker { format_version: FORMAT_VERSION });
        let made = store::make_folder(&self.0).and_then(|()| {
            durable::try_write(&self.0.join(MARKER), format!("{marker:#}\n").as_bytes(), PUBLIC)
        });
        made.map_err(|error| match error.kind() {
            PermissionDenied | ReadOnlyFilesystem | NotFound | NotADirectory | AlreadyExists => {
                self.refuse(format!("can't be made or written to ({error})"))
            }
            _ => unwritable(&self.0, error),
        })
    }

    fn refuse(&self, why: String) -> Error {
        Error::input(format!("{} {why}; choose another --job-dir", self.0.display()))
    }

    /// Forgets a job that has made no progress, so that another can begin.
    pub fn reset(&self, tenure: &Tenure) -> Result<()> {
        let shelf = self.checkpoints();
        shelf
            .list()?
            .into_iter()
            .filter(|id| id.version == 0)
            .try_for_each(|id| shelf.remove(id))?;
        self.generations().drop_notes(tenure.generation())?;
        // The reader's code may have changed.
        let converted = names(&self.0.join(CONVERTED))?;
        self.remove(converted.iter().map(|name| Path::new(CONVERTED).join(name)))?;
        self.remove(RECORDS.into_iter().chain([CHECKUP]))
    }

    /// Makes it the folder of an unfinished job again.
    pub fn reopen(&self) -> Result<()> {
        for name in names(&self.0)?.into_iter().filter(|name| name.starts_with(TEMPORARY)) {
            // A folder is an unfinished export, which the next export clears.
            if !store::is_dir(&self.0.join(&name))? {
                self.remove([name])?;
            }
        }
        self.remove([SUMMARY])
    }

    fn remove(&self, names: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<()> {
        let mut paths = names.into_iter().map(|name| self.0.join(name));
        paths.try_for_each(|path| removed(&path, store::remove(&path)))
    }

    /// What `job.toml` says, once it has been written.
    pub fn settings(&self) -> Result<Option<Settings>> {
        let path = self.0.join(SETTINGS);
        let text = store::read(&path).and_then(|bytes| io::read_to_string(bytes.as_slice()));
        let Some(text) = store::named(&path, text)? else { return Ok(None) };
        Settings::resolve(Some(JobFile { path: &path, text: &text }), JobFlags::default(), &self.0)
            .map(Some)
    }

    /// Writes `data.json`, which pins the job's data, and before it `index.json`, which only saves time.
    pub fn write_data(&self, pinned: &impl Serialize, index: &impl Serialize) -> Result<()> {
        let path = self.0.join(INDEX);
        durable::write(
            &path,
            &serde_json::to_vec(index).map_err(|e| unwritable(&path, e))?,
            PUBLIC,
        )?;
        durable::write_json(&self.0.join(DATA), pinned)
    }

    /// What `data.json` says. A damaged one is an error, since without it any data would pass.
    pub fn pinned_data<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        let path = self.0.join(DATA);
        let pinned = durable::read(&path)?.map(|bytes| serde_json::from_slice(&bytes));
        pinned.transpose().map_err(|error| {
            Error::input(format!(
                "{} is damaged: {error}; if the job's data hasn't changed, remove that file",
                path.display()
            ))
        })
    }

    /// What `index.json` says.
    pub fn index<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        read_json(&self.0.join(INDEX))
    }

    /// Writes `job.toml`.
    pub fn write_settings(&self, settings: &Settings) -> Result<()> {
        durable::write(&self.0.join(SETTINGS), settings.to_toml()?.as_bytes(), PUBLIC)
    }

    /// Writes the token, readable by its owner alone.
    pub fn write_token(&self, token: &str) -> Result<()> {
        durable::write(&self.0.join(TOKEN), token.as_bytes(), PRIVATE)
    }

    /// The token, until the job has succeeded. Other users are not meant to read it, and get `None`.
    pub fn token(&self) -> Result<Option<String>> {
        let path = self.0.join(TOKEN);
        match store::read(&path) {
            Err(error) if error.kind() == PermissionDenied => Ok(None),
            read => Ok(store::named(&path, read)?.and_then(|bytes| String::from_utf8(bytes).ok())),
        }
    }

    /// Says where the master listens.
    pub fn write_contact(&self, contact: &MasterContact) -> Result<()> {
        durable::write_json(&self.0.join(CONTACT), contact)
    }

    /// Where the master listens, while one runs.
    pub fn contact(&self) -> Result<Option<MasterContact>> {
        read_json(&self.0.join(CONTACT))
    }

    /// How long to wait between looks at it, if a disk would be given `local`.
    pub fn poll_interval(&self, local: std::time::Duration) -> std::time::Duration {
        if is_remote(&self.0) { local.max(std::time::Duration::from_millis(250)) } else { local }
    }

    /// Writes `summary.json`, and removes what only a running job needs.
    pub fn finish(&self, summary: Summary) -> Result<()> {
        let summary = Summary { format_version: FORMAT_VERSION, ..summary };
        let written = durable::write_json(&self.0.join(SUMMARY), &summary);
        // Processes that outlive a stop may join the job again when it is resumed.
        let token = (summary.status == JobStatus::Succeeded).then_some(TOKEN);
        self.remove([CONTACT].into_iter().chain(token)).and(written)
    }

    /// The summary, once the job has ended.
    pub fn summary(&self) -> Result<Option<Summary>> {
        read_json(&self.0.join(SUMMARY))
    }

    /// Writes `checkup.json`: how the processes fared at the end.
    pub fn write_checkup(&self, checkup: &impl Serialize) -> Result<()> {
        durable::write_json(&self.0.join(CHECKUP), checkup)
    }

    /// What `checkup.json` says.
    pub fn checkup<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        read_json(&self.0.join(CHECKUP))
    }

    /// Where TensorBoard's event files go, unless the job says otherwise.
    pub fn tensorboard(&self) -> PathBuf {
        self.0.join("tensorboard")
    }

    /// The whole lines of `metrics.jsonl`.
    pub fn metrics(&self) -> Result<Vec<MetricsLine>> {
        let bytes = durable::read(&self.0.join(METRICS))?.unwrap_or_default();
        let lines = bytes.split(|&byte| byte == b'\n');
        Ok(lines.filter_map(|line| serde_json::from_slice(line).ok()).collect())
    }

    /// Adds a line to `metrics.jsonl`.
    pub fn add_metrics(&self, line: &MetricsLine) -> Result<()> {
        append_json(&self.0.join(METRICS), line)
    }

    /// Drops the lines of `metrics.jsonl` that will be written again: those of training after
    /// `version`, and of evaluations after `judged_version`. Returns the furthest step that it had,
    /// and the lines that stand.
    pub fn rewind_metrics(
        &self,
        version: u64,
        judged_version: u64,
    ) -> Result<(u64, Vec<MetricsLine>)> {
        let path = self.0.join(METRICS);
        let bytes = durable::read(&path)?.unwrap_or_default();
        let (mut furthest, mut lines, mut kept) = (0, Vec::new(), Vec::new());
        for text in bytes.split_inclusive(|&byte| byte == b'\n') {
            let Ok(line) = serde_json::from_slice(text) else { continue };
            let stands = match line {
                MetricsLine::Train(TrainLine { model_version, .. }) => {
                    furthest = furthest.max(model_version);
                    model_version <= version
                }
                MetricsLine::Evaluation { model_version, .. } => model_version <= judged_version,
            };
            if stands {
                kept.extend(text);
                lines.push(line);
            }
        }
        if kept.len() < bytes.len() {
            durable::write(&path, &kept, PUBLIC)?;
        }
        Ok((furthest, lines))
    }

    /// The offset in `events.jsonl` of the next event.
    pub fn events_end(&self) -> Result<u64> {
        let path = self.0.join(EVENTS);
        Ok(store::named(&path, store::size(&path))?.unwrap_or(0))
    }

    /// Adds a line to `events.jsonl`.
    pub fn add_event(&self, event: &Event) -> Result<()> {
        append_json(&self.0.join(EVENTS), event)
    }

    /// The whole lines of `events.jsonl` after byte `offset`, which moves past them.
    pub fn events_after(&self, offset: &mut u64) -> Result<Vec<Event>> {
        let path = self.0.join(EVENTS);
        let read = |file: Reader| file.range(file.size().min(*offset)..file.size());
        let bytes = match Reader::open(&path).and_then(read) {
            // In S3 a new event replaces the object. The next call reads the new one.
            Err(error)
                if is_remote(&path) && error.kind() == io::ErrorKind::StaleNetworkFileHandle =>
            {
                return Ok(Vec::new());
            }
            read => store::named(&path, read)?.unwrap_or_default(),
        };
        let lines = bytes.split_inclusive(|&byte| byte == b'\n');
        let whole =
            lines.filter(|line| line.ends_with(b"\n")).inspect(|line| *offset += line.len() as u64);
        Ok(whole.filter_map(|line| serde_json::from_slice(line).ok()).collect())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_users_own_files_are_not_overwritten() {
        for name in [SETTINGS, CHECKPOINTS] {
            let dir = tempfile::tempdir().unwrap();
            fs::write(dir.path().join(name), "mine").unwrap();
            assert!(JobFolder::new(dir.path()).create().unwrap_err().message.contains(name));
            assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
            assert_eq!(fs::read_to_string(dir.path().join(name)).unwrap(), "mine");
        }
    }
}
