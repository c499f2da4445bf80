//! Writes a shard's file of a change set, which a stream publishes for serving.

use std::path::PathBuf;
use std::sync::Arc;

use gradhive_params::{ChangeSet, Tracker};
use gradhive_storage::{ShardChanges, TableChanges, WrittenFile};
use parking_lot::Mutex;
use tonic::Status;

use crate::background::{BackgroundTask, Storage};
use crate::shard::Shard;

/// What a server is to do about publishing, while no step is under way.
#[derive(Clone, Debug)]
pub struct PublishRequest {
    /// Rises with each request in a generation.
    pub serial: u64,
    /// Whether to count the changes from now on.
    pub tracks: bool,
    /// Where to write those so far.
    pub file: Option<PathBuf>,
}

/// The serial of the last request, and the writing of its file.
#[derive(Default)]
pub(crate) struct Publishing(Mutex<(u64, Option<BackgroundTask<WrittenFile>>)>);

impl Publishing {
    /// Carries out `request` and gives `None`, or for a repeat gives the writing of its file.
    pub(crate) fn take_order(
        &self,
        (shard, storage): (&Shard, &Arc<dyn Storage>),
        PublishRequest { serial, tracks, file }: PublishRequest,
    ) -> Option<BackgroundTask<WrittenFile>> {
        let mut last = self.0.lock();
        if serial <= last.0 {
            return last.1.clone().filter(|_| serial == last.0);
        }
        if file.is_none() {
            untrack(shard);
        }
        // The weights are copied here, so that training can go on while they are written.
        let changes = tracks.then(|| take_changes(shard));
        let write = |(file, changes): (PathBuf, ShardChanges)| {
            let spec = shard.config().spec.clone();
            BackgroundTask::start((storage, file), move |file| {
                changes.write(file, &spec).map_err(|error| Status::internal(error.message))
            })
        };
        *last = (serial, file.zip(changes).map(write));
        None
    }

    /// Stops counting changes, since the next generation begins another series.
    pub(crate) fn begin_generation(&self, shard: &Shard) {
        *self.0.lock() = (0, None);
        untrack(shard);
    }
}

fn untrack(shard: &Shard) {
    for table in shard.tables() {
        table.untrack(shard.config().range.partitions.clone(), |own| own == Tracker::Publication);
    }
}

fn take_changes(shard: &Shard) -> ShardChanges {
    let (range, mut dense) = (&shard.config().range, Vec::new());
    shard.dense().read(0..shard.dense_values(), &mut dense);
    let tables = shard.tables().iter().map(|table| {
        let ChangeSet { removed, ids, rows } =
            table.take_weights_to_publish(range.partitions.clone());
        TableChanges { ids, rows, removed }
    });
    ShardChanges { dense_start: range.dense.start as u64, dense, tables: tables.collect() }
}
