//! A checkpoint: a file for each shard, and `checkpoint.json`, which is written last.
//!
//! An *increment* has only the rows that changed since its parent. It needs the files of all the links of
//! its *chain*, which begins with a whole checkpoint. See docs/formats.md.

mod blocks;
mod folder;
mod shard;

use std::fmt::Display;
use std::ops::Range;
use std::path::Path;

pub use blocks::Blocks;
pub use folder::{CheckpointId, CheckpointStore, Retention};
use gradhive_core::paths::is_remote;
use gradhive_core::{Applied, Error, Result, quoted};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
pub use shard::{Part, ShardFile, ShardWriter};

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

impl Display for Unusable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Damaged(why) => why.fmt(f),
            Self::Refused(error) => error.fmt(f),
        }
    }
}

impl From<Unusable> for Error {
    fn from(unusable: Unusable) -> Self {
        match unusable {
            Unusable::Damaged(why) => Self::input(format!(
                "{why}; copy it again, or name an earlier one from the same checkpoints/ folder"
            )),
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
    /// The earlier links of its chain, the whole one first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    builds_on: Vec<Link>,
}

/// A checkpoint that a later one builds on. Only its files are needed, and not its manifest.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Link {
    /// Beside that of the later one.
    folder: String,
    files: Vec<ShardFile>,
}

/// What it takes to load a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChainSize {
    /// The links after the whole one.
    pub increments: u32,
    /// Of all links.
    pub files: usize,
    /// Of those files.
    pub bytes: u64,
}

/// `checkpoint.json`.
#[derive(Serialize, Deserialize)]
struct Envelope {
    format_version: u32,
    /// Of the text of `checkpoint`.
    xxh3: String,
    checkpoint: Box<RawValue>,
}

/// A complete checkpoint on disk.
#[derive(Debug)]
pub struct Checkpoint {
    folder: Location,
    body: Body,
}

impl Checkpoint {
    /// Completes the checkpoint in `folder`, where the servers have written and synced `files`. An
    /// increment has a `parent`, which is in the folder beside it.
    pub fn commit(
        folder: &Location,
        (contents, files): (Contents, Vec<ShardFile>),
        parent: Option<Self>,
    ) -> Result<()> {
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
            builds_on: parent.map(Self::into_links).unwrap_or_default(),
        });
        let checkpoint =
            text.and_then(RawValue::from_string).map_err(|e| unwritable(manifest.path(), e))?;
        let xxh3 = checksum(checkpoint.get().as_bytes());
        // The files' names reach the disk before the manifest that lists them.
        folder.change_folder(FolderChange::Sync)?;
        manifest.write_json(&Envelope { format_version: FORMAT_VERSION, xxh3, checkpoint })?;
        folder.parent().change_folder(FolderChange::Sync)
    }

    fn into_links(self) -> Vec<Link> {
        let name = self.folder.path().file_name().unwrap_or_default().to_string_lossy();
        let own = Link { folder: name.into_owned(), files: self.body.files };
        self.body.builds_on.into_iter().chain([own]).collect()
    }

    /// Reads and checks the manifest, and the size of each file of its chain. Blocks are checked as they
    /// are read.
    pub fn open(folder: impl Into<Location>) -> Result<Self, Unusable> {
        let checkpoint = Self::open_manifest(folder.into())?;
        let files = checkpoint.files();
        let paths = Vec::from_iter(files.iter().map(|(_, at, file)| at.path().join(&file.name)));
        let sizes = checkpoint.folder.store().sizes(&paths);
        for (((age, _, file), path), size) in files.iter().zip(&paths).zip(sizes) {
            let flaw = match size {
                Ok(size) if size == file.bytes => continue,
                Ok(size) => damaged(path, format!("it has {size} bytes, not {}", file.bytes)),
                Err(error) => failed_read(path, &error),
            };
            return Err(checkpoint.of_link(*age, flaw));
        }
        Ok(checkpoint)
    }

    /// Says what `flaw` has to do with this checkpoint, if it is in the link so many before it.
    fn of_link(&self, age: usize, flaw: Unusable) -> Unusable {
        match flaw {
            Unusable::Damaged(why) if age > 0 => Unusable::Damaged(format!(
                "{} holds only what changed, and needs the folders in `builds_on` of its {MANIFEST} beside it, but {why}",
                self.folder().display()
            )),
            other => other,
        }
    }

    /// Each file of its chain with its folder, and how many links before this one it is. The newest come first.
    fn files(&self) -> Vec<(usize, Location, &ShardFile)> {
        let name = self.folder().file_name().and_then(|name| name.to_str());
        // Another name may be `.` or a symbolic link, whose parent only the disk knows.
        let beside = match name.and_then(CheckpointId::parse).is_some() || is_remote(self.folder())
        {
            true => self.folder.parent(),
            false => self.folder.join(".."),
        };
        let mut all =
            Vec::from_iter(self.body.files.iter().map(|own| (0, self.folder.clone(), own)));
        for (age, link) in (1..).zip(self.body.builds_on.iter().rev()) {
            all.extend(link.files.iter().map(|file| (age, beside.join(&link.folder), file)));
        }
        all
    }

    /// The names of the folders that it builds on, the whole checkpoint's first.
    pub fn builds_on(&self) -> impl Iterator<Item = &str> {
        self.body.builds_on.iter().map(|link| link.folder.as_str())
    }

    /// Copies it and what it builds on to another job's `checkpoints`.
    fn copy_to(&self, checkpoints: &Location) -> Result<()> {
        let files = self.files().into_iter().map(|(_, at, file)| (at, file.name.as_str()));
        for (from, name) in files.chain([(self.folder.clone(), MANIFEST)]) {
            let to = checkpoints.join(from.path().file_name().unwrap_or_default());
            to.change_folder(FolderChange::Make)?;
            let (from, to) = (from.join(name), to.join(name));
            let source = store::Reader::open(from.clone());
            let mut source = source.map_err(|e| store::unreadable(from.path(), &e))?.stream();
            let copied = to.store().create(to.path()).and_then(|mut target| {
                std::io::copy(&mut source, &mut target).and_then(|_| target.finish())
            });
            copied.map_err(|error| unwritable(to.path(), error))?;
        }
        Ok(())
    }

    /// Of its whole chain.
    pub fn size(&self) -> ChainSize {
        let files = self.files();
        ChainSize {
            increments: self.body.builds_on.len() as u32,
            files: files.len(),
            bytes: files.iter().map(|(.., file)| file.bytes).sum(),
        }
    }

    fn open_manifest(folder: Location) -> Result<Self, Unusable> {
        #[derive(Deserialize)]
        struct Version {
            format_version: u32,
        }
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
        let links = body.builds_on.iter();
        let files = links.clone().flat_map(|link| &link.files).chain(&body.files);
        let mut names = files.map(|file| &file.name).chain(links.map(|link| &link.folder));
        if let Some(name) = names.find(|name| name.contains('/') || *name == "..") {
            return Err(damaged(&path, format!("{} is outside its folder", quoted(name))));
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

    /// Every file of its chain.
    pub(crate) fn entries(&self) -> Vec<&ShardFile> {
        self.files().into_iter().map(|(.., file)| file).collect()
    }

    /// Its dense weights, and the rows of some `partitions`.
    pub fn blocks(&self, partitions: Range<usize>) -> Result<Blocks<'_>, Unusable> {
        Blocks::open(self, partitions)
    }
}

#[cfg(test)]
mod tests;
