//! A checkpoint: a file from each server, and `checkpoint.json`, which is written last.
//! See docs/formats.md.

mod shard;
mod shelf;

use std::fmt::Display;
use std::path::{Path, PathBuf};

use gradhive_core::{Applied, Error, Result, quoted};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
pub use shard::{Block, Part, ShardFile, ShardReader, ShardWriter};
pub use shelf::{CheckpointId, Shelf};

use crate::durable::{self, checksum, unwritable};
use crate::export::FORMAT_VERSION;
use crate::{Decisions, Manifest, store};

pub(crate) const MANIFEST: &str = "checkpoint.json";

/// Why a checkpoint can't be used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unusable {
    /// Its bytes are not those that were written. An earlier checkpoint may be used instead.
    Damaged(String),
    /// It may well be whole, so it must not be passed over.
    Refused(Error),
}

impl From<Unusable> for Error {
    fn from(unusable: Unusable) -> Self {
        match unusable {
            Unusable::Damaged(why) => {
                Self::input(format!("{why}; name an earlier one from the same checkpoints/ folder"))
            }
            Unusable::Refused(error) => error,
        }
    }
}

fn damaged(path: &Path, why: impl Display) -> Unusable {
    Unusable::Damaged(format!("{} is damaged: {why}", path.display()))
}

fn unreadable(path: &Path, error: &std::io::Error) -> Unusable {
    Unusable::Refused(Error::failed(store::unreadable(path, error)))
}

/// Missing bytes are damage. Any other error may pass, and says nothing of the checkpoint.
fn failed_read(path: &Path, error: &std::io::Error) -> Unusable {
    use std::io::ErrorKind::{NotFound, UnexpectedEof};
    if matches!(error.kind(), NotFound | UnexpectedEof) {
        damaged(path, error)
    } else {
        unreadable(path, error)
    }
}

/// All of a checkpoint but its weights. docs/formats.md describes each field.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Contents {
    pub model: Manifest,
    pub applied: Applied,
    pub prior_steps: u64,
    pub decisions: Decisions,
}

#[derive(Debug, Serialize, Deserialize)]
struct Body {
    /// Repeats that of the envelope, which the checksum doesn't cover. Absent before format 3.
    #[serde(default)]
    format_version: Option<u32>,
    #[serde(flatten)]
    contents: Contents,
    files: Vec<ShardFile>,
}

/// `checkpoint.json`.
#[derive(Serialize, Deserialize)]
struct Envelope {
    format_version: u32,
    /// Of the text of `checkpoint`.
    xxh3: String,
    checkpoint: Box<RawValue>,
}

/// A whole checkpoint on disk.
#[derive(Debug)]
pub struct Checkpoint {
    folder: PathBuf,
    body: Body,
}

impl Checkpoint {
    /// Completes the checkpoint in `folder`, where the servers have written and synced `files`.
    pub fn commit(folder: &Path, contents: Contents, files: Vec<ShardFile>) -> Result<()> {
        let path = folder.join(MANIFEST);
        for file in files.iter().map(|file| folder.join(&file.name)) {
            if !store::exists(&file)? {
                return Err(Error::failed(format!(
                    "a server wrote {}, but the master can't see it; put --job-dir on a file system that they share",
                    file.display()
                )));
            }
        }
        let text = serde_json::to_string_pretty(&Body {
            format_version: Some(FORMAT_VERSION),
            contents,
            files,
        });
        let checkpoint = text.and_then(RawValue::from_string).map_err(|e| unwritable(&path, e))?;
        let xxh3 = checksum(checkpoint.get().as_bytes());
        // The files' names reach the disk before the manifest that lists them.
        durable::sync_folder(folder).map_err(|e| unwritable(folder, e))?;
        durable::write_json(&path, &Envelope { format_version: FORMAT_VERSION, xxh3, checkpoint })?;
        let shelf = folder.parent().unwrap_or(folder);
        durable::sync_folder(shelf).map_err(|e| unwritable(shelf, e))
    }

    /// Reads and checks the manifest, and the size of each file. Blocks are checked as they are read.
    pub fn open(folder: &Path) -> Result<Self, Unusable> {
        #[derive(Deserialize)]
        struct Version {
            format_version: u32,
        }
        let path = folder.join(MANIFEST);
        let bytes = store::read(&path).map_err(|e| unreadable(&path, &e))?;
        let Version { format_version } =
            serde_json::from_slice(&bytes).map_err(|e| damaged(&path, e))?;
        if format_version > FORMAT_VERSION {
            return Err(Unusable::Refused(Error::input(format!(
                "{} has format version {format_version}, but this gradhive reads {FORMAT_VERSION}; upgrade it",
                path.display()
            ))));
        }
        let envelope: Envelope = serde_json::from_slice(&bytes).map_err(|e| damaged(&path, e))?;
        let text = envelope.checkpoint.get();
        if checksum(text.as_bytes()) != envelope.xxh3 {
            return Err(damaged(&path, "it doesn't match its checksum"));
        }
        let body: Body = serde_json::from_str(text).map_err(|e| damaged(&path, e))?;
        if body.format_version != Some(format_version).filter(|&version| version >= 3) {
            return Err(damaged(&path, "its format version is not that of its contents"));
        }
        body.contents.model.check().map_err(|e| damaged(&path, e))?;
        for file in &body.files {
            if file.name.contains('/') {
                return Err(damaged(
                    &path,
                    format!("{} is outside its folder", quoted(&file.name)),
                ));
            }
            let path = folder.join(&file.name);
            let found = store::size(&path).map_err(|e| failed_read(&path, &e))?;
            if found != file.bytes {
                return Err(damaged(&path, format!("it has {found} bytes, not {}", file.bytes)));
            }
        }
        Ok(Self { folder: folder.to_owned(), body })
    }

    /// Where it is.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// What the manifest says.
    pub fn contents(&self) -> &Contents {
        &self.body.contents
    }

    /// Each server's file.
    pub fn shards(&self) -> impl Iterator<Item = Result<ShardReader, Unusable>> {
        self.body
            .files
            .iter()
            .map(|file| ShardReader::open(&self.folder, file, &self.contents().model.spec))
    }
}

#[cfg(test)]
mod tests;
