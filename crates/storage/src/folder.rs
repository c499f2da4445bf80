//! The job folder.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use gradhive_core::settings::Settings;
use gradhive_core::{Error, Generation, Result};
use rustix::fs::{FlockOperation, flock};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::durable::{self, PRIVATE, PUBLIC, removed, unwritable};
use crate::export::{MANIFEST, staging_path};
use crate::{Event, MasterContact, MetricsLine, Summary};

const FORMAT_VERSION: u32 = 1;
/// Marks the folder as a job's, holds its format version, and is locked by the running master.
const MARKER: &str = ".gradhive";
const MODEL: &str = "model";
const SETTINGS: &str = "job.toml";
const SUMMARY: &str = "summary.json";
const METRICS: &str = "metrics.jsonl";
const EVENTS: &str = "events.jsonl";
const CONTACT: &str = "master.json";
const TOKEN: &str = "token";
/// What one attempt at a job writes, and the next replaces.
const ATTEMPT_FILES: [&str; 5] = [SETTINGS, SUMMARY, METRICS, EVENTS, CONTACT];

/// 256 random bits in hex.
pub fn random_token() -> Result<String> {
    let mut bytes = [0u8; 32];
    getrandom::fill(&mut bytes).map_err(|e| Error::failed(format!("can't make a token: {e}")))?;
    Ok(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
}

/// Keeps other masters out of a folder until it is dropped, or its process dies.
#[derive(Debug)]
pub struct JobLock(#[allow(dead_code)] File);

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

    /// The log of the process called `name`.
    pub fn log(&self, name: &str) -> PathBuf {
        self.0.join("logs").join(format!("{name}.log"))
    }

    /// Opens that log for appending.
    pub fn open_log(&self, name: &str) -> Result<File> {
        let path = self.log(name);
        fs::create_dir_all(self.0.join("logs"))
            .and_then(|()| append(&path))
            .map_err(|e| unwritable(&path, e))
    }

    /// Takes the folder for a new attempt. Refuses one that is in use, holds a model, or holds
    /// someone else's files under names that a job writes.
    pub fn claim(&self) -> Result<JobLock> {
        let refuse = |why: String| {
            Error::input(format!("{} {why}; choose another --job-dir", self.0.display()))
        };
        let marker = self.0.join(MARKER);
        if !marker.exists() {
            let ours = ATTEMPT_FILES.iter().chain(&[TOKEN]).map(|name| self.0.join(name));
            let mut ours = ours.chain([self.model(), staging_path(&self.model())]);
            if let Some(taken) = ours.find(|path| path.symlink_metadata().is_ok()) {
                let name = taken.file_name().unwrap_or_default().display();
                return Err(refuse(format!(
                    "is not a job folder, and a job would overwrite its {name}"
                )));
            }
        }
        let opened = fs::create_dir_all(&self.0).and_then(|()| append(&marker));
        let mut file = opened.map_err(|e| refuse(format!("can't be written ({e})")))?;
        match flock(&file, FlockOperation::NonBlockingLockExclusive) {
            Err(rustix::io::Errno::WOULDBLOCK) => return Err(refuse("holds a running job".into())),
            other => other.map_err(|e| refuse(format!("can't be locked ({e})")))?,
        }
        let version = format!("{{\"format_version\": {FORMAT_VERSION}}}\n");
        match fs::read_to_string(&marker).map_err(|e| unwritable(&marker, e))? {
            text if text.is_empty() => {
                file.write_all(version.as_bytes()).map_err(|e| unwritable(&marker, e))?
            }
            text if text != version => return Err(refuse("is from a newer gradhive".into())),
            _ => {}
        }
        if self.model().join(MANIFEST).exists() {
            return Err(refuse("already holds a trained model".into()));
        }
        for path in ATTEMPT_FILES.map(|name| self.0.join(name)) {
            removed(&path, fs::remove_file(&path))?;
        }
        Ok(JobLock(file))
    }

    /// Claims the lowest unused generation, by creating its file if absent.
    pub fn claim_generation(&self) -> Result<Generation> {
        let folder = self.0.join("generations");
        let attempt = || {
            fs::create_dir_all(&folder)?;
            let mut number = 1;
            loop {
                match File::create_new(folder.join(number.to_string())) {
                    Err(error) if error.kind() == io::ErrorKind::AlreadyExists => number += 1,
                    other => {
                        return other.and_then(|_| durable::sync_folder(&folder)).map(|()| number);
                    }
                }
            }
        };
        attempt().map(Generation).map_err(|e| unwritable(&folder, e))
    }

    /// Writes `job.toml`.
    pub fn write_settings(&self, settings: &Settings) -> Result<()> {
        durable::write(&self.0.join(SETTINGS), settings.to_toml()?.as_bytes(), PUBLIC)
    }

    /// Writes the token, readable by its owner alone.
    pub fn write_token(&self, token: &str) -> Result<()> {
        durable::write(&self.0.join(TOKEN), token.as_bytes(), PRIVATE)
    }

    /// The token, while a master runs.
    pub fn token(&self) -> Option<String> {
        fs::read_to_string(self.0.join(TOKEN)).ok()
    }

    /// Says where the master listens.
    pub fn write_contact(&self, contact: &MasterContact) -> Result<()> {
        durable::write_json(&self.0.join(CONTACT), contact)
    }

    /// Where the master listens, while one runs.
    pub fn contact(&self) -> Option<MasterContact> {
        read_json(&self.0.join(CONTACT))
    }

    /// Writes `summary.json`, and removes what only a running job needs.
    pub fn finish(&self, summary: Summary) -> Result<()> {
        for path in [CONTACT, TOKEN].map(|name| self.0.join(name)) {
            removed(&path, fs::remove_file(&path))?;
        }
        durable::write_json(
            &self.0.join(SUMMARY),
            &Summary { format_version: FORMAT_VERSION, ..summary },
        )
    }

    /// The summary, once the job has ended.
    pub fn summary(&self) -> Option<Summary> {
        read_json(&self.0.join(SUMMARY))
    }

    /// Adds a line to `metrics.jsonl`.
    pub fn add_metrics(&self, line: &MetricsLine) -> Result<()> {
        append_json(&self.0.join(METRICS), line)
    }

    /// Adds a line to `events.jsonl`.
    pub fn add_event(&self, event: &Event) -> Result<()> {
        append_json(&self.0.join(EVENTS), event)
    }

    /// The whole lines of `events.jsonl` after byte `offset`, which moves past them.
    pub fn events_after(&self, offset: &mut u64) -> Vec<Event> {
        let mut bytes = Vec::new();
        let read = File::open(self.0.join(EVENTS)).and_then(|mut file| {
            file.seek(SeekFrom::Start(*offset))?;
            file.read_to_end(&mut bytes)
        });
        let lines = bytes[..read.unwrap_or(0)].split_inclusive(|&byte| byte == b'\n');
        let whole =
            lines.filter(|line| line.ends_with(b"\n")).inspect(|line| *offset += line.len() as u64);
        whole.filter_map(|line| serde_json::from_slice(line).ok()).collect()
    }
}

fn append(path: &Path) -> io::Result<File> {
    File::options().create(true).append(true).open(path)
}

fn append_json(path: &Path, value: &impl Serialize) -> Result<()> {
    let line = serde_json::to_string(value).map_err(|e| unwritable(path, e))? + "\n";
    append(path)
        .and_then(|mut file| file.write_all(line.as_bytes()))
        .map_err(|e| unwritable(path, e))
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_has_one_master_at_a_time_and_generations_only_rise() {
        let dir = tempfile::tempdir().unwrap();
        let folder = JobFolder::new(&dir.path().join("job"));
        let lock = folder.claim().unwrap();
        assert_eq!(folder.claim_generation(), Ok(Generation(1)));
        assert!(folder.claim().unwrap_err().message.contains("running job"));
        drop(lock);
        folder.claim().unwrap();
        assert_eq!(folder.claim_generation(), Ok(Generation(2)));
    }

    #[test]
    fn a_users_own_job_file_is_not_overwritten() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(SETTINGS), "mine").unwrap();
        assert!(JobFolder::new(dir.path()).claim().unwrap_err().message.contains(SETTINGS));
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
        assert_eq!(fs::read_to_string(dir.path().join(SETTINGS)).unwrap(), "mine");
    }
}
