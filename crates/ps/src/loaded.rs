//! A [`Shard`] in a server's memory, with the calls that wait on it and its work on checkpoints.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use gradhive_core::ShardId;
use gradhive_model::warm_start::Reshaping;
use gradhive_params::{Scope, TableShard};
use gradhive_rpc::Selection;
use gradhive_rpc::proto::exchange_response::{self, Outcome};
use gradhive_rpc::proto::{Chunk, MeasureResponse, exchange_request};
use gradhive_storage::{ShardFile, Unusable, WrittenFile};
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tonic::Status;

use crate::allreduce::Slice;
use crate::background::{BackgroundTask, Storage};
use crate::exporting::{self, Exports};
use crate::headroom::Headroom;
use crate::publishing::Publishing;
use crate::pulls::Pulls;
use crate::received::Received;
use crate::refusal::{Refusal, require};
use crate::reply::ReplyChunks;
use crate::request::{Exchange, Pull};
use crate::saving::{self, Snapshot};
use crate::shard::{Readiness, Shard};
use crate::waiters::Waiters;

/// Rows kept for a checkpoint may take this part of the tables' memory, or this many bytes.
const KEPT_SHARE: usize = 8;
const KEPT_BYTES: usize = 32 << 20;

/// One of the copies that a server holds.
pub struct Loaded {
    /// Its part of the model.
    pub shard: Shard,
    waiters: Waiters,
    pulls: Pulls,
    exports: Exports,
    pub(crate) publishing: Publishing,
    restoring: Mutex<Option<BackgroundTask<()>>>,
    saving: Mutex<Option<BackgroundTask<ShardFile>>>,
    /// Tells the writer of that checkpoint to give up.
    saving_called_off: AtomicBool,
    /// The last checkpoint that it wrote or read. Its tables know what has changed since.
    tracked_since: Mutex<Option<PathBuf>>,
    /// The most that rows kept for a checkpoint may take.
    room_bytes: AtomicUsize,
    pub(crate) headroom: Headroom,
    retired: AtomicBool,
    /// In an all-reduce job, its part in this generation's steps, and whatever task is taking them.
    pub(crate) group: Mutex<Option<(Arc<Slice>, JoinSet<()>)>>,
}

impl Loaded {
    pub(crate) fn new(shard: Shard) -> Self {
        let (restoring, saving, room_bytes, headroom, retired, group) = Default::default();
        Self {
            waiters: Waiters::new(shard.version()),
            pulls: Pulls::default(),
            exports: Exports::default(),
            publishing: Publishing::default(),
            shard,
            restoring,
            saving,
            saving_called_off: AtomicBool::default(),
            tracked_since: Mutex::default(),
            room_bytes,
            headroom,
            retired,
            group,
        }
    }

    /// In an all-reduce job, its part in this generation's steps.
    pub fn slice(&self) -> Option<Arc<Slice>> {
        self.group.lock().as_ref().map(|(slice, _)| slice.clone())
    }

    /// Gives `received` the ids that the tickets of `header` stand for. False if one is forgotten.
    pub(crate) fn recall_ids(
        &self,
        header: &exchange_request::Header,
        received: &mut Received,
    ) -> Result<bool, Refusal> {
        self.pulls.recall(header, received)
    }

    /// Takes an exchange's push and confirmations, and gives what is left to answer, with the staleness
    /// of an asynchronous push.
    pub(crate) fn accept(
        &self,
        header: exchange_request::Header,
        received: Received,
    ) -> Result<(Option<Pull>, Option<u64>), Refusal> {
        let (ticket, omits_ids) =
            header.push.as_ref().map_or((0, false), |push| (push.ticket, push.omits_ids));
        let Exchange { push, confirmations, pull } =
            Exchange::new(header, received, self.shard.config())?;
        if let Some(push) = push.as_ref().filter(|_| !omits_ids) {
            self.pulls.note_push(&self.shard, push);
        }
        let staleness = self.shard.accept(push, &confirmations)?;
        self.pulls.forget(ticket);
        self.announce();
        Ok((pull, staleness))
    }

    /// The reply to an exchange with `pull`, as the shard stands now.
    pub(crate) fn reply(
        self: &Arc<Self>,
        pull: Option<Pull>,
    ) -> (exchange_response::Header, impl Iterator<Item = Result<Chunk, Status>> + use<>) {
        let (shard, version) = (&self.shard, self.shard.version());
        let outcome = match pull.as_ref().map(|pull| shard.readiness(pull, version)) {
            None | Some(Readiness::Ready) => Outcome::Done,
            Some(Readiness::Past) => Outcome::Past,
            Some(Readiness::Needs(_)) => Outcome::NotYet,
        };
        let applied =
            pull.as_ref().is_some_and(|own| !own.evaluation && shard.has_applied(own.step));
        let mut pull = pull.filter(|_| outcome == Outcome::Done);
        pull.iter_mut()
            .for_each(|pull| pull.kept.retain(|&tensor| !shard.dense().has_changed(tensor)));
        let scored = pull.as_ref().filter(|pull| pull.evaluation);
        let (ticket, sent) = pull.as_ref().map_or((0, None), |pull| self.pulls.answer(shard, pull));
        let sent = sent.as_deref().map(Selection::of);
        let header = exchange_response::Header {
            ticket,
            unchanged: pull.as_ref().map(|pull| pull.kept.clone()).unwrap_or_default(),
            sent_rows: sent.clone().unwrap_or_default().0,
            outcome: outcome.into(),
            version,
            rate_scale: shard.rate_scale(),
            applied,
            stored: scored.map(|pull| stored(shard, pull)).unwrap_or_default(),
            ..Default::default()
        };
        // A worker that has stopped reading must not keep a replaced model in memory.
        let (mut chunks, loaded) =
            (pull.map(|pull| ReplyChunks::new(pull, sent, shard)), Arc::downgrade(self));
        let chunks = std::iter::from_fn(move || match (chunks.as_mut()?, loaded.upgrade()) {
            (chunks, Some(loaded)) => chunks.next(&loaded.shard).map(Ok),
            (_, None) => Some(Err(Status::aborted("another model was loaded during the pull"))),
        });
        (header, chunks)
    }

    /// Wakes those who wait for the steps that were just applied.
    pub(crate) fn announce(&self) {
        self.waiters.reach(self.shard.version());
    }

    /// Begins to write some partitions of a table to an export's `file`, unless that has begun.
    pub(crate) fn export_rows(
        self: &Arc<Self>,
        rows: (usize, std::ops::Range<usize>),
        (storage, file): (&Arc<dyn Storage>, PathBuf),
    ) -> Result<BackgroundTask<Option<WrittenFile>>, Refusal> {
        exporting::check(&self.shard, &rows)?;
        let own = self.clone();
        Ok(self.exports.begin((storage, file), move |file| {
            exporting::write(&own.shard, rows, file, &own.retired)
        }))
    }

    /// Makes all that hold it let go, so that its memory is free for the next.
    pub(crate) fn retire(&self) {
        self.retired.store(true, Relaxed);
        self.call_off_saving();
        self.waiters.reach(u64::MAX);
        self.leave_group();
    }

    /// Returns the lanes that had pushed its next step.
    pub(crate) fn leave_group(&self) -> Vec<u32> {
        self.group.lock().take().map(|(slice, _)| slice.held_lanes()).unwrap_or_default()
    }

    pub(crate) async fn await_version(&self, wanted: u64, longest: Duration) {
        let _ = tokio::time::timeout(longest, self.waiters.wait_for(wanted)).await;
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
        (storage, folder): (&Arc<dyn Storage>, PathBuf),
        reshapings: Vec<Reshaping>,
    ) -> Result<BackgroundTask<()>, Status> {
        let mut slot = self.restoring.lock();
        match &*slot {
            Some(task) if task.path == folder => return Ok(task.clone()),
            Some(_) => return Err(Refusal::Malformed("it has read another checkpoint").into()),
            None => self.shard.before_training(&[], || ())?,
        }
        let loaded = self.clone();
        let task = BackgroundTask::start((storage, folder), move |source| {
            let mut no_room = None;
            let may_go_on = || {
                no_room = loaded.headroom.check(&loaded.shard).err();
                no_room.is_none() && !loaded.retired.load(Relaxed)
            };
            let restored = saving::restore(&loaded.shard, (source, &reshapings), may_go_on);
            if restored.is_ok() {
                tracing::info!("read {}", source.path().display());
                *loaded.tracked_since.lock() = Some(source.path().to_owned());
            }
            restored.map_err(|unusable| {
                no_room.unwrap_or_else(|| match unusable {
                    Unusable::Damaged(why) => Status::data_loss(why),
                    Unusable::Refused(error) => Status::internal(format!(
                        "{error}; servers need that folder at the master's path, and a running job may have pruned it"
                    )),
                })
            })
        });
        Ok(slot.insert(task).clone())
    }

    /// The size of its file in a checkpoint, whole and as an increment of `parent`.
    pub(crate) fn measure(&self, parent: &Path) -> MeasureResponse {
        let (whole_bytes, changed) = Snapshot::bytes(&self.shard);
        MeasureResponse { whole_bytes, increment_bytes: self.tracks(parent).then_some(changed) }
    }

    fn tracks(&self, checkpoint: &Path) -> bool {
        self.tracked_since.lock().as_deref() == Some(checkpoint)
    }

    /// Begins to write shard `id` as it stands in pause `serial`, unless that has begun. With a `parent`,
    /// it writes only the rows that have changed since that checkpoint.
    pub(crate) fn save(
        self: &Arc<Self>,
        (id, serial): (ShardId, u64),
        (storage, folder): (&Arc<dyn Storage>, PathBuf),
        parent: Option<&Path>,
    ) -> Result<(), Refusal> {
        let mut slot = self.saving.lock();
        match &*slot {
            Some(task) if task.path == folder => return Ok(()),
            Some(task) if task.is_running() => return Err(Refusal::OtherPause),
            _ => {}
        }
        let bytes = |table: &TableShard| table.rows() as usize * table.stride() * size_of::<f32>();
        let in_tables: usize = self.shard.tables().iter().map(bytes).sum();
        self.room_bytes.store(KEPT_BYTES.max(in_tables / KEPT_SHARE), Relaxed);
        require(
            parent.is_none_or(|own| self.tracks(own)),
            "it has other changes than the parent's",
        )?;
        let scope = if parent.is_some() { Scope::Changed } else { Scope::Whole };
        let snapshot = self.shard.while_paused(serial, || Snapshot::take(&self.shard, scope))?;
        *self.tracked_since.lock() = Some(folder.clone());
        self.saving_called_off.store(false, Relaxed);
        let loaded = self.clone();
        *slot = Some(BackgroundTask::start((storage, folder), move |target| {
            let written = snapshot.write((&loaded.shard, id), target, &loaded.saving_called_off);
            written
                .inspect(|_| tracing::debug!("wrote to {}", target.path().display()))
                .map_err(|error| Status::internal(error.message))
        }));
        Ok(())
    }

    pub(crate) fn call_off_saving(&self) {
        self.saving_called_off.store(true, Relaxed);
    }

    pub(crate) fn is_saving(&self) -> bool {
        self.saving.lock().as_ref().is_some_and(BackgroundTask::is_running)
    }

    pub(crate) fn saving(&self, folder: &Path) -> Option<BackgroundTask<ShardFile>> {
        self.saving.lock().clone().filter(|task| task.path == folder)
    }
}

/// Whether each id of `pull` has a row.
fn stored(shard: &Shard, pull: &Pull) -> Vec<bool> {
    let mut all = Vec::with_capacity(pull.ids.len());
    for (table, &rows) in shard.tables().iter().zip(&pull.rows) {
        let start = all.len();
        all.extend(table.stored(&pull.ids[start..start + rows as usize]));
    }
    all
}
