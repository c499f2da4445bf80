//! The job folder.

mod lines;

use std::io;
use std::io::ErrorKind::{
    AlreadyExists, NotADirectory, NotFound, PermissionDenied, ReadOnlyFilesystem,
};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use gradhive_core::paths::{CONVERTED, has_other_scheme, is_in_s3};
use gradhive_core::settings::{JobFile, JobFlags, Settings};
use gradhive_core::{Error, Generation, Result, printable};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::assets;
use crate::checkpoint::{CheckpointId, CheckpointStore};
use crate::code::{CodeRecord, NOTEBOOK_MODULE, PluginRun};
use crate::export::MANIFEST;
use crate::generations::Generations;
use crate::logs::Logs;
use crate::published::Published;
use crate::records::{JobStatus, MasterContact, Summary};
use crate::store::{
    self, Fault, Fence, FolderChange, Location, Readers, TEMPORARY, UNFINISHED_EXPORT, unwritable,
};
use crate::stream_log::StreamLog;
use crate::token;

const FORMAT_VERSION: u32 = 1;
/// Marks the folder as a job's, and holds its format version.
const MARKER: &str = ".gradhive";
const MODEL: &str = "model";
const CHECKPOINTS: &str = "checkpoints";
const GENERATIONS: &str = "generations";
const PUBLISHED: &str = "published";
const STREAM: &str = "stream";
const LOGS: &str = "logs";
const NOTEBOOK: &str = "notebook";
const SETTINGS: &str = "job.toml";
const CODE: &str = "code.json";
const DATA: &str = "data.json";
const INDEX: &str = "index.json";
const SUMMARY: &str = "summary.json";
const METRICS: &str = "metrics.jsonl";
const EVENTS: &str = "events.jsonl";
const CHECKUP: &str = "checkup.json";
const CONTACT: &str = "master.json";
const TOKEN: &str = "token";
/// What a job records of itself.
const RECORDS: [&str; 7] = [SETTINGS, CODE, DATA, INDEX, SUMMARY, METRICS, EVENTS];

#[derive(Serialize, Deserialize)]
struct Marker {
    format_version: u32,
}

/// A job folder, which may not exist yet.
#[derive(Clone, Debug)]
pub struct JobFolder(Location);

impl JobFolder {
    /// Touches nothing.
    pub fn new(folder: impl Into<Location>) -> Self {
        Self(folder.into())
    }

    /// The same folder, in which nothing is changed once `fence` refuses. A master writes through this.
    #[must_use]
    pub fn fenced(&self, fence: Arc<dyn Fence>) -> Self {
        Self(self.0.fenced(fence))
    }

    /// The folder.
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Runs two pieces of work on it that don't depend on each other, side by side if it is remote.
    pub fn both<A: Send, B>(
        &self,
        first: impl FnOnce() -> Result<A> + Send,
        second: impl FnOnce() -> Result<B>,
    ) -> Result<(A, B)> {
        let (first, second) = self.0.both(first, second);
        Ok((first?, second?))
    }

    /// Where the export goes.
    pub fn model(&self) -> PathBuf {
        self.path().join(MODEL)
    }

    /// The same, to write it through this folder's fence.
    pub fn model_location(&self) -> Location {
        self.0.join(MODEL)
    }

    /// Its checkpoints.
    pub fn checkpoints(&self) -> CheckpointStore {
        CheckpointStore::new(self.0.join(CHECKPOINTS))
    }

    /// What it has made of its data.
    pub fn assets(&self) -> Location {
        self.0.join(assets::FOLDER)
    }

    /// What it has published, if it learns from a stream.
    pub fn published(&self) -> Published {
        Published::new(self.0.join(PUBLISHED))
    }

    /// While its stream may not publish: the checkpoint that is served, or that what is served builds on.
    pub fn held_checkpoint(&self) -> Result<Option<CheckpointId>> {
        let Some(hold) = self.published().hold()? else { return Ok(None) };
        let served = self.published().to_serve()?.ok_or_else(|| {
            let path = self.path().display();
            Error::input(format!(
                "{path} has published nothing, since {}; lift that with `gradhive publish {path} --resume`, or name its model/",
                printable(&hold.why)
            ))
        })?;
        Ok(Some(served.checkpoint))
    }

    /// Which records it has trained on, if it learns from a stream.
    pub fn stream_log(&self) -> StreamLog {
        StreamLog::new(self.0.join(STREAM))
    }

    /// Who has owned it.
    pub fn generations(&self) -> Generations {
        Generations::new(self.0.join(GENERATIONS))
    }

    /// Whether a master lives, even a frozen one.
    pub fn is_running(&self) -> Result<bool> {
        Ok(self.generations().held()?.is_some())
    }

    /// Whether it holds a model, or the checkpoint of any step.
    pub fn has_progress(&self) -> Result<bool> {
        Ok(self.model_location().join(MANIFEST).exists()?
            || self.checkpoints().list()?.iter().any(|id| id.version > 0))
    }

    /// Its processes' logs.
    pub fn logs(&self) -> Logs {
        Logs::new(self.path().join(LOGS))
    }

    /// Where the master of `gradhive predict` puts the model's outputs, as raw float32.
    pub fn predictions(&self) -> PathBuf {
        self.path().join("predictions.f32")
    }

    /// Whether it is a job's folder already. Refuses one of a newer format, or one that holds
    /// someone else's files under names that a job writes. Touches nothing.
    pub fn is_job(&self) -> Result<bool> {
        let marker = self.0.join(MARKER);
        let others = [CONTACT, TOKEN, CHECKUP, MODEL, CHECKPOINTS, GENERATIONS];
        if has_other_scheme(self.path()) {
            return Err(self.refuse("is neither a folder nor an s3:// or hdfs:// URL".to_owned()));
        }
        // Listed first: a master that is starting now writes its marker before any of these.
        let present = self.0.names()?;
        let taken =
            RECORDS.into_iter().chain(others).find(|name| present.iter().any(|p| p == name));
        if taken.is_none() && !present.iter().any(|name| name == MARKER) {
            return Ok(false);
        }
        if let Some(bytes) = marker.read()? {
            return match serde_json::from_slice(&bytes).ok() {
                Some(Marker { format_version: FORMAT_VERSION }) => Ok(true),
                Some(Marker { format_version }) => Err(Error::input(format!(
                    "{} has format version {format_version}, but this gradhive reads {FORMAT_VERSION}; upgrade it",
                    self.path().display()
                ))),
                None => Err(self.refuse(format!("has a {MARKER} that is damaged"))),
            };
        }
        taken.map_or(Ok(false), |name| {
            Err(self.refuse(format!("is not a job folder, and a job would overwrite its {name}")))
        })
    }

    /// Makes it a job's folder, unless it is one. True if it has made it one.
    pub fn create(&self) -> Result<bool> {
        let (is_job, store) = (self.is_job()?, self.0.store());
        store.check_claims(self.path()).map_err(|error| match Fault::of(&error) {
            Fault::Transient => unwritable(self.path(), error),
            _ => Error::input(unwritable(self.path(), error)),
        })?;
        if is_job {
            return Ok(false);
        }
        let marker = serde_json::json!(Marker { format_version: FORMAT_VERSION });
        let made = store.change_folder(self.path(), FolderChange::Make).and_then(|()| {
            store.write(
                &self.path().join(MARKER),
                format!("{marker:#}\n").as_bytes(),
                Readers::Anyone,
            )
        });
        made.map(|()| true).map_err(|error| match error.kind() {
            PermissionDenied | ReadOnlyFilesystem | NotFound | NotADirectory | AlreadyExists => {
                self.refuse(format!("can't be made or written to ({error})"))
            }
            _ => unwritable(self.path(), error),
        })
    }

    fn refuse(&self, why: String) -> Error {
        Error::input(format!("{} {why}; choose another --job-dir", self.path().display()))
    }

    /// Forgets a job that has made no progress, so that another can begin in generation `own`.
    pub fn reset(&self, own: Generation) -> Result<()> {
        let checkpoints = self.checkpoints();
        checkpoints
            .list()?
            .into_iter()
            .filter(|id| id.version == 0)
            .try_for_each(|id| checkpoints.remove(id))?;
        self.generations().remove_journals(own)?;
        self.both(|| self.published().clear(), || self.stream_log().clear())?;
        // The reader's code may have changed.
        let converted = self.0.join(CONVERTED).names()?;
        self.remove(converted.iter().map(|name| Path::new(CONVERTED).join(name)))?;
        self.assets().remove_all(self.assets().names()?)?;
        let is_record = |name: &String| RECORDS.contains(&name.as_str()) || name == CHECKUP;
        self.remove(self.0.names()?.into_iter().filter(is_record))
    }

    /// Makes it the folder of an unfinished job again.
    pub fn reopen(&self) -> Result<()> {
        for name in self.0.names()? {
            // The next export clears an unfinished one.
            let is_partial = name.starts_with(TEMPORARY) && !name.starts_with(UNFINISHED_EXPORT);
            if is_partial || name == SUMMARY {
                self.0.join(name).remove()?;
            }
        }
        Ok(())
    }

    fn remove(&self, names: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<()> {
        self.0.remove_all(names)
    }

    /// What `job.toml` says, once it has been written.
    pub fn settings(&self) -> Result<Option<Settings>> {
        let path = self.path().join(SETTINGS);
        let text =
            self.0.store().read(&path).and_then(|bytes| io::read_to_string(bytes.as_slice()));
        let Some(text) = store::named(&path, text)? else { return Ok(None) };
        Settings::resolve(
            Some(JobFile { path: &path, text: &text }),
            JobFlags::default(),
            self.path(),
        )
        .map(Some)
    }

    /// Writes `data.json`, which pins the job's data, and before it `index.json`, which only saves time.
    pub fn write_data(&self, pinned: &impl Serialize, index: &impl Serialize) -> Result<()> {
        let file = self.0.join(INDEX);
        let index = serde_json::to_vec(index).map_err(|e| unwritable(file.path(), e))?;
        file.write(&index, Readers::Anyone)?;
        self.0.join(DATA).write_json(pinned)
    }

    /// What `data.json` says. A damaged one is an error, since without it any data would pass.
    pub fn pinned_data<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        self.read_binding_record(DATA, "the job's data")
    }

    /// What `code.json` says, once a plugin's worker has joined the job.
    pub fn code(&self) -> Result<Option<CodeRecord>> {
        self.read_binding_record(CODE, "the plugin's code")
    }

    /// Writes `code.json`.
    pub fn write_code(&self, record: &CodeRecord) -> Result<()> {
        self.0.join(CODE).write_json(record)
    }

    /// The zoo in it that holds the class of a model that was defined in a notebook.
    pub fn notebook(&self) -> PathBuf {
        self.path().join(NOTEBOOK)
    }

    /// Copies the class of `run` there, if it was defined in a notebook.
    pub fn keep_notebook(&self, run: &PluginRun) -> Result<()> {
        let Some(zoo) = run.model_zoo.as_ref().filter(|_| run.is_from_notebook()) else {
            return Ok(());
        };
        // A master that was started by hand may not have the workers' files.
        let Some(module) = Location::from(&zoo.join(NOTEBOOK_MODULE)).read()? else {
            return Ok(());
        };
        self.0.join(NOTEBOOK).change_folder(FolderChange::Make)?;
        self.0.join(NOTEBOOK).join(NOTEBOOK_MODULE).write(&module, Readers::Anyone)
    }

    /// Reads the file `name`, which ties the job to its `subject`.
    fn read_binding_record<T: DeserializeOwned>(
        &self,
        name: &str,
        subject: &str,
    ) -> Result<Option<T>> {
        let file = self.0.join(name);
        file.read()?.map(|bytes| serde_json::from_slice(&bytes)).transpose().map_err(|error| {
            Error::input(format!(
                "{} is damaged: {error}; if {subject} hasn't changed, remove that file",
                file.path().display()
            ))
        })
    }

    /// What `index.json` says.
    pub fn index<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        self.0.join(INDEX).read_json()
    }

    /// Writes `job.toml`.
    pub fn write_settings(&self, settings: &Settings) -> Result<()> {
        self.0.join(SETTINGS).write(settings.to_toml()?.as_bytes(), Readers::Anyone)
    }

    /// Makes a token, and leaves here what [`Self::token`] needs to find it.
    pub fn new_token(&self) -> Result<String> {
        let random = token::random_token()?;
        self.0.join(TOKEN).write(random.as_bytes(), Readers::Owner)?;
        self.token_from(random)
    }

    /// Leaves a token that the user chose for their other commands, if it can be hidden from other users.
    pub fn share_token(&self, token: &str) -> Result<()> {
        match is_in_s3(self.path()) {
            true => self.forget_token(),
            false => self.0.join(TOKEN).write(token.as_bytes(), Readers::Owner),
        }
    }

    /// Removes the token of an earlier run.
    pub fn forget_token(&self) -> Result<()> {
        self.remove([TOKEN])
    }

    /// The token, until the job has succeeded. Other users get `None`, or in S3 one that opens nothing.
    pub fn token(&self) -> Result<Option<String>> {
        let path = self.path().join(TOKEN);
        let stored = match self.0.store().read(&path) {
            Err(error) if error.kind() == PermissionDenied => None,
            read => store::named(&path, read)?.and_then(|bytes| String::from_utf8(bytes).ok()),
        };
        stored.map(|stored| self.token_from(stored)).transpose()
    }

    fn token_from(&self, stored: String) -> Result<String> {
        if is_in_s3(self.path()) { token::from_salt(self.path(), &stored) } else { Ok(stored) }
    }

    /// Says where the master listens.
    pub fn write_contact(&self, contact: &MasterContact) -> Result<()> {
        self.0.join(CONTACT).write_json(contact)
    }

    /// Where the master listens, while one runs.
    pub fn contact(&self) -> Result<Option<MasterContact>> {
        self.0.join(CONTACT).read_json()
    }

    /// How long to wait between polls of it, if a disk would be given `local`.
    pub fn poll_interval(&self, local: Duration) -> Duration {
        local.max(self.0.store().poll_interval())
    }

    /// Writes `summary.json`, and removes what only a running job needs.
    pub fn finish(&self, summary: Summary) -> Result<()> {
        let summary = Summary { format_version: FORMAT_VERSION, ..summary };
        let written = self.0.join(SUMMARY).write_json(&summary);
        // Processes that outlive a stop may join the job again when it is resumed.
        let token = (summary.status == JobStatus::Succeeded).then_some(TOKEN);
        self.remove([CONTACT].into_iter().chain(token)).and(written)
    }

    /// The summary, once the job has ended.
    pub fn summary(&self) -> Result<Option<Summary>> {
        self.0.join(SUMMARY).read_json()
    }

    /// Writes `checkup.json`: how the processes fared at the end.
    pub fn write_checkup(&self, checkup: &impl Serialize) -> Result<()> {
        self.0.join(CHECKUP).write_json(checkup)
    }

    /// What `checkup.json` says.
    pub fn checkup<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        self.0.join(CHECKUP).read_json()
    }

    /// Where TensorBoard's event files go, unless the job says otherwise.
    pub fn tensorboard(&self) -> PathBuf {
        self.path().join("tensorboard")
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
