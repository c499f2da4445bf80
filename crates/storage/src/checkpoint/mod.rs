//! A checkpoint: a file from each server, and `checkpoint.json`, which is written last.
//! See docs/formats.md.

mod folder;
mod shard;

use std::fmt::Display;
use std::path::Path;

pub use folder::{CheckpointId, CheckpointStore, Retention};
use gradhive_core::{Applied, Error, Result, quoted};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
pub use shard::{Block, Part, ShardFile, ShardReader, ShardWriter};

use crate::checksum::checksum;
use crate::export::{FORMAT_VERSION, Manifest};
use crate::records::Decisions;
use crate::store::{self, FolderChange, Location, unwritable};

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
    folder: Location,
    body: Body,
}

impl Checkpoint {
    /// Completes the checkpoint in `folder`, where the servers have written and synced `files`.
    pub fn commit(folder: &Location, contents: Contents, files: Vec<ShardFile>) -> Result<()> {
        let manifest = folder.join(MANIFEST);
        let sizes = folder.sizes(files.iter().map(|file| &file.name))?;
        if let Some((file, _)) = files.iter().zip(sizes).find(|(_, size)| size.is_none()) {
            return Err(Error::failed(format!(
                "a server wrote {}, but the master can't see it; put --job-dir on a file system that they share",
                folder.path().join(&file.name).display()
            )));
        }
        let text = serde_json::to_string_pretty(&Body {
            format_version: Some(FORMAT_VERSION),
            contents,
            files,
        });
        let checkpoint =
            text.and_then(RawValue::from_string).map_err(|e| unwritable(manifest.path(), e))?;
        let xxh3 = checksum(checkpoint.get().as_bytes());
        // The files' names reach the disk before the manifest that lists them.
        folder.change_folder(FolderChange::Sync)?;
        manifest.write_json(&Envelope { format_version: FORMAT_VERSION, xxh3, checkpoint })?;
        folder.parent().change_folder(FolderChange::Sync)
    }

    /// Reads and checks the manifest, and the size of each file. Blocks are checked as they are read.
    pub fn open(folder: impl Into<Location>) -> Result<Self, Unusable> {
        #[derive(Deserialize)]
        struct Version {
            format_version: u32,
        }
        let folder = folder.into();
        let path = folder.path().join(MANIFEST);
        let bytes = folder.store().read(&path).map_err(|e| unreadable(&path, &e))?;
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
        if let Some(file) = body.files.iter().find(|file| file.name.contains('/')) {
            return Err(damaged(&path, format!("{} is outside its folder", quoted(&file.name))));
        }
        let paths = Vec::from_iter(body.files.iter().map(|file| folder.path().join(&file.name)));
        for ((file, path), size) in body.files.iter().zip(&paths).zip(folder.store().sizes(&paths))
        {
            let size = size.map_err(|e| failed_read(path, &e))?;
            if size != file.bytes {
                return Err(damaged(path, format!("it has {size} bytes, not {}", file.bytes)));
            }
        }
        Ok(Self { folder, body })
    }

    /// Where it is.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// What the manifest says.
    pub fn contents(&self) -> &Contents {
        &self.body.contents
    }

    pub(crate) fn entries(&self) -> &[ShardFile] {
        &self.body.files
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
