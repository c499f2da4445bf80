//! A [`Shard`] with those who wait on it, and with its work on checkpoints.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use gradhive_core::Generation;
use gradhive_model::internal::Reshaping;
use gradhive_params::TableShard;
use gradhive_storage::{ShardFile, Unusable};
use parking_lot::Mutex;
use tokio::sync::watch;
use tonic::Status;

use crate::chore::Chore;
use crate::replica::Group;
use crate::saving::{self, Snapshot};
use crate::{Refusal, Shard};

/// Rows kept for a checkpoint may take this part of the tables' memory, or this many bytes.
const KEPT_SHARE: usize = 8;
const KEPT_BYTES: usize = 32 << 20;

pub(crate) struct Loaded {
    pub loaded_in: Generation,
    pub shard: Shard,
    /// Follows the shard's, for those who wait.
    version: watch::Sender<u64>,
    restoring: Mutex<Option<Chore<()>>>,
    saving: Mutex<Option<Chore<ShardFile>>>,
    /// The most that rows kept for a checkpoint may take.
    room_bytes: AtomicUsize,
    retired: AtomicBool,
    /// A replica's, in the present generation.
    pub group: Mutex<Option<Group>>,
}

impl Loaded {
    pub(crate) fn new(loaded_in: Generation, shard: Shard) -> Self {
        let (restoring, saving, room_bytes, retired, group) = Default::default();
        Self {
            loaded_in,
            version: watch::Sender::new(shard.version()),
            shard,
            restoring,
            saving,
            room_bytes,
            retired,
            group,
        }
    }

    /// Wakes those who wait for the steps that were just applied.
    pub(crate) fn announce(&self) {
        self.version.send_if_modified(|told| {
            let version = self.shard.version();
            version > *told && std::mem::replace(told, version) != version
        });
    }

    /// Makes all that hold it let go, so that its memory is free for the next.
    pub(crate) fn retire(&self) {
        self.retired.store(true, Relaxed);
        self.version.send_replace(u64::MAX);
        self.leave_group();
    }

    /// Returns the lanes that had pushed its next step.
    pub(crate) fn leave_group(&self) -> Vec<u32> {
        self.group.lock().take().map(|group| group.held_lanes()).unwrap_or_default()
    }

    pub(crate) async fn await_version(&self, wanted: u64, longest: Duration) {
        let mut versions = self.version.subscribe();
        let _ =
            tokio::time::timeout(longest, versions.wait_for(|&version| version >= wanted)).await;
    }

    /// Slows training to the pace of the disk, when a checkpoint would otherwise outgrow memory.
    pub(crate) async fn await_room(&self) {
        let kept = || self.shard.tables().iter().map(TableShard::kept_bytes).sum::<usize>();
        while kept() > self.room_bytes.load(Relaxed) {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    /// Begins to read the checkpoint in `folder`, unless that has begun.
    pub(crate) fn restore(
        self: &Arc<Self>,
        folder: PathBuf,
        reshapings: Vec<Reshaping>,
    ) -> Result<Chore<()>, Status> {
        let mut slot = self.restoring.lock();
        match &*slot {
            Some(chore) if chore.folder == folder => return Ok(chore.clone()),
            Some(_) => return Err(Refusal::Malformed("it has read another checkpoint").into()),
            None => self.shard.before_training(&[], || ())?,
        }
        let (loaded, source) = (self.clone(), folder.clone());
        let chore = Chore::start(folder, move || {
            let restored = saving::restore(&loaded.shard, (&source, &reshapings), &loaded.retired);
            restored.inspect(|()| tracing::info!("read {}", source.display())).map_err(|unusable| {
                match unusable {
                    Unusable::Damaged(why) => Status::data_loss(why),
                    Unusable::Refused(error) => Status::internal(format!(
                        "{error}; servers need that folder at the master's path, and a running job may have pruned it"
                    )),
                }
            })
        });
        Ok(slot.insert(chore).clone())
    }

    /// Begins to write the model as it stands in pause `serial`, unless that has begun.
    pub(crate) fn save(self: &Arc<Self>, serial: u64, folder: PathBuf) -> Result<(), Refusal> {
        let mut slot = self.saving.lock();
        match &*slot {
            Some(chore) if chore.folder == folder => return Ok(()),
            Some(chore) if chore.is_running() => return Err(Refusal::OtherPause),
            _ => {}
        }
        let bytes = |table: &TableShard| table.rows() as usize * table.stride() * size_of::<f32>();
        let in_tables: usize = self.shard.tables().iter().map(bytes).sum();
        self.room_bytes.store(KEPT_BYTES.max(in_tables / KEPT_SHARE), Relaxed);
        let snapshot = self.shard.while_paused(serial, || Snapshot::take(&self.shard))?;
        let (loaded, target) = (self.clone(), folder.clone());
        *slot = Some(Chore::start(folder, move || {
            let written = snapshot.write(&loaded.shard, &target, &loaded.retired);
            written
                .inspect(|_| tracing::debug!("wrote to {}", target.display()))
                .map_err(|error| Status::internal(error.message))
        }));
        Ok(())
    }

    pub(crate) fn is_saving(&self) -> bool {
        self.saving.lock().as_ref().is_some_and(Chore::is_running)
    }

    pub(crate) fn saving(&self, folder: &Path) -> Option<Chore<ShardFile>> {
        self.saving.lock().clone().filter(|chore| chore.folder == folder)
    }
}
