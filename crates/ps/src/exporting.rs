//! Writes the files of an export whose rows are all on this server.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use gradhive_params::SortedRows;
use gradhive_storage::store::Location;
use gradhive_storage::{WrittenFile, write_rows};
use parking_lot::Mutex;
use tonic::Status;

use crate::background::{BackgroundTask, Storage};
use crate::refusal::{Refusal, require};
use crate::shard::Shard;

/// For the file's buffers, and for another file that is written beside it.
const ROOM_FACTOR: u64 = 4;

/// The files that have been asked for. Each gives `None` if the master has to write it instead.
#[derive(Default)]
pub(crate) struct Exports(Mutex<Vec<BackgroundTask<Option<WrittenFile>>>>);

impl Exports {
    /// Begins to `write` `file`, unless that has begun.
    pub(crate) fn begin(
        &self,
        (storage, file): (&Arc<dyn Storage>, PathBuf),
        write: impl FnOnce(&Location) -> gradhive_core::Result<Option<WrittenFile>> + Send + 'static,
    ) -> BackgroundTask<Option<WrittenFile>> {
        let mut tasks = self.0.lock();
        if let Some(task) = tasks.iter().find(|task| task.path == file) {
            return task.clone();
        }
        let task = BackgroundTask::start((storage, file), move |file| {
            write(file).map_err(|error| Status::internal(error.message))
        });
        tasks.push(task.clone());
        task
    }
}

/// Refuses rows that `shard` doesn't hold.
pub(crate) fn check(
    shard: &Shard,
    (table, partitions): &(usize, Range<usize>),
) -> Result<(), Refusal> {
    let held = &shard.config().range.partitions;
    require(*table < shard.tables().len(), "no such table")?;
    require(
        held.start <= partitions.start && !partitions.is_empty() && partitions.end <= held.end,
        "the partitions are another server's",
    )
}

/// Gives up once the shard is `retired`, since the next one needs its memory.
pub(crate) fn write(
    shard: &Shard,
    (table, partitions): (usize, Range<usize>),
    file: &Location,
    retired: &AtomicBool,
) -> gradhive_core::Result<Option<WrittenFile>> {
    let (declared, table) = (&shard.config().spec.tables[table], &shard.tables()[table]);
    let rows =
        table.rows() * partitions.len() as u64 / shard.config().range.partitions.len() as u64;
    let needed = ROOM_FACTOR * rows * SortedRows::ROW_BYTES as u64;
    // A server that was killed here would take the job back to its last checkpoint, again and again.
    if gradhive_process::bytes_until_killed().is_some_and(|free| free < needed) {
        tracing::info!(
            "there is too little memory to sort {rows} rows, so the master exports them"
        );
        return Ok(None);
    }
    if file.store().has_folders() && !file.parent().exists()? {
        tracing::info!("{} is on another machine, so the master writes it", file.path().display());
        return Ok(None);
    }
    let sorted = table.sorted(partitions);
    let written =
        write_rows(file, declared, (sorted.ids(), sorted.rows()), || !retired.load(Relaxed))?;
    tracing::info!("exported {} rows to {}", sorted.ids().len(), file.path().display());
    Ok(Some(written))
}
