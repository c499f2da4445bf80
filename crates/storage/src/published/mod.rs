//! A job's `published/`: what a stream has learnt, for `gradhive serve --follow`.
//!
//! A *publication* is a checkpoint and the change sets that follow it. Each recovery begins a new *series*
//! of them, since the model may then be another than the last change set gave. See docs/formats.md.

mod changes;

use std::path::PathBuf;

pub use changes::{ShardChanges, TableChanges};
use gradhive_core::{Error, Generation, Result, ShardId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::checkpoint::CheckpointId;
use crate::checksum::checksum;
use crate::export::WrittenFile;
use crate::store::{FolderChange, Location, TEMPORARY};

const FORMAT_VERSION: u32 = 1;
const LATEST: &str = "latest.json";
const HOLD: &str = "hold.json";

/// What takes the model from one version to a later one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublishedChanges {
    /// It has whole rows, so it can be laid over this version or any up to its own.
    pub from: u64,
    /// Its own.
    pub version: u64,
    /// One for each shard.
    pub files: Vec<WrittenFile>,
}

/// Names a run of versions of one model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Series {
    /// That in which its change sets are written.
    pub generation: Generation,
    /// Milliseconds since 1970. It tells this job from an earlier one that had the same folder.
    pub began_ms: u64,
}

impl Series {
    /// Differs between any two sets of weights, and is the same for every reader of these.
    pub fn digest(self, version: u64) -> String {
        checksum(format!("{} {} {version}", self.generation, self.began_ms).as_bytes())
    }
}

/// `latest.json`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Publication {
    /// What it is the latest of.
    pub series: Series,
    /// For a reader that begins now.
    pub checkpoint: CheckpointId,
    /// In order, with no gap. Those before the checkpoint are for readers that lag a little.
    pub changes: Vec<PublishedChanges>,
}

impl Publication {
    /// Its latest version.
    pub fn version(&self) -> u64 {
        self.changes.last().map_or(0, |last| last.version).max(self.checkpoint.version)
    }

    /// The change sets that a reader at `version` of its series lacks.
    pub fn changes_after(&self, version: u64) -> &[PublishedChanges] {
        &self.changes[self.changes.partition_point(|own| own.version <= version)..]
    }

    /// Whether a reader at `version` of `series` can go on with the change sets, and needs no checkpoint.
    pub fn continues(&self, series: Series, version: u64) -> bool {
        let next = self.changes_after(version).first();
        series == self.series
            && version <= self.version()
            && next.is_none_or(|next| next.from <= version)
            && (version >= self.checkpoint.version || !self.changes.is_empty())
    }
}

/// `hold.json`. While it is there, the job publishes nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    /// In words.
    pub why: String,
    /// What to serve meanwhile, in place of the last publication.
    pub checkpoint: Option<CheckpointId>,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format_version: u32,
    #[serde(flatten)]
    contents: T,
}

/// Writes a JSON file of a stream's, with its format version.
pub(crate) fn write_versioned(file: &Location, contents: impl Serialize) -> Result<()> {
    let json = serde_json::to_vec(&Versioned { format_version: FORMAT_VERSION, contents });
    file.write(&json.map_err(Error::failed)?, crate::store::Readers::Anyone)
}

/// Reads one, if it is there. One that is damaged or of a later format is an error.
pub(crate) fn read_versioned<T: DeserializeOwned>(file: &Location) -> Result<Option<T>> {
    #[derive(Deserialize)]
    struct Nothing {}
    let (Some(bytes), path) = (file.read()?, file.path().display()) else { return Ok(None) };
    let damaged = |error| Error::input(format!("{path} is damaged: {error}; copy it again"));
    let Versioned { format_version, contents: Nothing {} } =
        serde_json::from_slice(&bytes).map_err(damaged)?;
    if format_version > FORMAT_VERSION {
        return Err(Error::input(format!(
            "{path} has format version {format_version}, but this gradhive reads {FORMAT_VERSION}; upgrade it"
        )));
    }
    serde_json::from_slice(&bytes).map(Some).map_err(damaged)
}

/// What one job has published.
#[derive(Clone, Debug)]
pub struct Published(Location);

fn file_name(generation: Generation, version: u64, shard: ShardId) -> String {
    format!("changes-{generation}-{version:09}-{shard:05}.safetensors")
}

/// The generation and the version in such a name.
fn parse_name(name: &str) -> Option<(Generation, u64)> {
    let mut numbers = name.strip_prefix("changes-")?.strip_suffix(".safetensors")?.split('-');
    Some((Generation(numbers.next()?.parse().ok()?), numbers.next()?.parse().ok()?))
}

impl Published {
    pub(crate) fn new(folder: Location) -> Self {
        Self(folder)
    }

    /// Where a server writes its file of a change set.
    pub fn file(&self, generation: Generation, version: u64, shard: ShardId) -> PathBuf {
        self.0.path().join(file_name(generation, version, shard))
    }

    /// Makes the folder, and clears it of files that servers were killed in the middle of.
    pub fn prepare(&self) -> Result<()> {
        self.0.change_folder(FolderChange::Make)?;
        self.0.remove_all(self.0.names()?.into_iter().filter(|name| name.starts_with(TEMPORARY)))
    }

    /// The last publication.
    pub fn latest(&self) -> Result<Option<Publication>> {
        read_versioned(&self.0.join(LATEST))
    }

    /// What is to be served: the checkpoint that a user has chosen, or else the last publication.
    pub fn to_serve(&self) -> Result<Option<Publication>> {
        let (hold, latest) = self.0.both(|| self.hold(), || self.latest());
        let alone = |checkpoint: CheckpointId| {
            let series = Series { generation: checkpoint.generation, began_ms: 0 };
            Publication { series, checkpoint, changes: Vec::new() }
        };
        hold?.and_then(|hold| hold.checkpoint).map_or(latest, |id| Ok(Some(alone(id))))
    }

    /// The checkpoints that must stay for that, whether or not the hold is lifted.
    pub fn checkpoints_in_use(&self) -> Result<Vec<CheckpointId>> {
        let (hold, latest) = self.0.both(|| self.hold(), || self.latest());
        let (chosen, base) =
            (hold?.and_then(|own| own.checkpoint), latest?.map(|own| own.checkpoint));
        Ok(chosen.into_iter().chain(base).collect())
    }

    /// Makes `publication` the latest. With `prunes`, it removes the change sets before its first.
    pub fn publish(&self, publication: &Publication, prunes: bool) -> Result<()> {
        write_versioned(&self.0.join(LATEST), publication)?;
        let Publication { series, changes, .. } = publication;
        // One that is being written is later than the series' start, and than all that are listed.
        let first = (series.generation, changes.first().map_or(0, |own| own.version));
        let is_old = |name: &String| parse_name(name).is_some_and(|own| own < first);
        let names = if prunes { self.0.names()? } else { Vec::new() };
        self.0.remove_all(names.into_iter().filter(is_old))
    }

    /// Why the job may not publish, if it may not.
    pub fn hold(&self) -> Result<Option<Hold>> {
        read_versioned(&self.0.join(HOLD))
    }

    /// Stops the job from publishing, or with `None` lets it go on.
    pub fn set_hold(&self, hold: Option<&Hold>) -> Result<()> {
        let Some(hold) = hold else { return self.0.join(HOLD).remove() };
        self.0.change_folder(FolderChange::Make)?;
        write_versioned(&self.0.join(HOLD), hold)
    }

    /// Reads and checks every file of one of the change sets of `publication`.
    pub fn read_changes(
        &self,
        publication: &Publication,
        changes: &PublishedChanges,
        spec: &gradhive_model::spec::ModelSpec,
    ) -> Result<Vec<ShardChanges>> {
        let shards = Vec::from_iter((0..).map(ShardId).zip(&changes.files));
        let read = |&(shard, entry): &(ShardId, &WrittenFile)| {
            let file =
                self.0.join(file_name(publication.series.generation, changes.version, shard));
            ShardChanges::read(&file, entry, spec)
        };
        self.0.each(&shards, &read).into_iter().collect()
    }

    /// Removes all that a job has put in it.
    pub(crate) fn clear(&self) -> Result<()> {
        let is_ours = |name: &String| parse_name(name).is_some() || name == LATEST || name == HOLD;
        self.0.remove_all(self.0.names()?.into_iter().filter(is_ours))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_needs_the_checkpoint_after_a_gap_a_rollback_or_a_step_back() {
        let id = |version| CheckpointId { version, generation: Generation(2), serial: 0 };
        let series = |began_ms| Series { generation: Generation(2), began_ms };
        let set = |from, version| PublishedChanges { from, version, files: Vec::new() };
        let changes = vec![set(10, 20), set(20, 30), set(30, 40)];
        let publication = Publication { series: series(1), checkpoint: id(25), changes };
        let goes_on = [9, 10, 25, 40, 41].map(|version| publication.continues(series(1), version));
        assert_eq!(goes_on, [false, true, true, true, false]);
        assert!(!publication.continues(series(2), 30));
        assert_eq!(publication.changes_after(25), &publication.changes[1..]);
    }
}
