//! A server's answers to the master's calls. Nothing here waits or touches a socket: [`service`] adds
//! both.
//!
//! [`service`]: crate::service
//!
//! Every call carries a generation, and one of another generation than the server's is refused. That is
//! what keeps a process that was thought dead from changing the model.

mod moves;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gradhive_core::{Applied, Generation, Placement, ServerId, ShardId, ShardRef, StepSet};
use gradhive_model::spec::ShardConfig;
use gradhive_model::warm_start::Reshaping;
use gradhive_rpc::proto;
use gradhive_storage::{ShardFile, WrittenFile};
use parking_lot::{Mutex, RwLock};
use tokio::task::JoinSet;
use tonic::Status;

use crate::allreduce::{Round, Slice};
use crate::background::{BackgroundTask, Storage};
use crate::filling::Filling;
use crate::loaded::Loaded;
use crate::publishing::PublishRequest;
use crate::refusal::require;
use crate::shard::Shard;

/// A parameter server, or the copy of the model in an all-reduce job's worker.
pub struct Server {
    id: ServerId,
    is_replica: bool,
    /// The copies that it is making. Whoever needs both locks takes this one first.
    filling: Mutex<Option<Filling>>,
    held: RwLock<Held>,
    storage: Arc<dyn Storage>,
}

/// The copies that a server answers for.
struct Held {
    /// The one that calls must carry.
    generation: Generation,
    /// These two say which model it has, and which of the master's layouts.
    loaded_in: Generation,
    moved_in: Generation,
    shards: BTreeMap<ShardId, Arc<Loaded>>,
}

impl Held {
    fn nothing(generation: Generation, loaded_in: Generation) -> Self {
        Self { generation, loaded_in, moved_in: Generation(0), shards: BTreeMap::new() }
    }

    /// Refuses a call from before the present generation.
    fn check_not_past(&self, generation: Generation) -> Result<(), Status> {
        if generation < self.generation { Err(self.other_generation(generation)) } else { Ok(()) }
    }

    fn other_generation(&self, generation: Generation) -> Status {
        Status::aborted(format!("the call is of generation {generation}, not {}", self.generation))
    }

    /// Drops every copy, and goes on as `next`.
    fn replace(&mut self, next: Self) {
        std::mem::replace(self, next).shards.values().for_each(|old| old.retire());
    }
}

/// What a server is to do at the end of a pause.
#[derive(Clone, Debug)]
pub struct SaveOrder {
    /// That of the pause.
    pub serial: u64,
    /// Where to write the shard, if anywhere.
    pub folder: Option<PathBuf>,
    /// For an increment, the checkpoint that it builds on.
    pub parent: Option<PathBuf>,
    /// The shard is to train no more.
    pub stay_paused: bool,
}

impl Server {
    /// One that holds nothing yet.
    pub fn new(id: ServerId, storage: Arc<dyn Storage>) -> Self {
        let held = Held::nothing(Generation(0), Generation(0)).into();
        Self { id, is_replica: false, filling: Mutex::default(), held, storage }
    }

    /// The same, in a worker. To the master it is a lone server.
    pub fn replica(storage: Arc<dyn Storage>) -> Self {
        Self { is_replica: true, ..Self::new(ServerId(0), storage) }
    }

    pub(crate) fn is_replica(&self) -> bool {
        self.is_replica
    }

    /// Fails if the caller takes this for another server. Equal shares of the dense vector could be
    /// swapped without any other check noticing.
    pub fn check_addressee(&self, addressee: u32) -> Result<(), Status> {
        if addressee == self.id.0 {
            return Ok(());
        }
        Err(Status::out_of_range(format!(
            "it has --ps-id {}, not {addressee}; list --ps-addrs in order of id",
            self.id
        )))
    }

    /// Runs `act` on a shard if the server is in its generation, which can't end meanwhile.
    pub(crate) fn within<T>(
        &self,
        at: ShardRef,
        act: impl FnOnce(&Arc<Loaded>) -> Result<T, Status>,
    ) -> Result<T, Status> {
        let held = self.held.read();
        match held.shards.get(&at.shard) {
            _ if held.shards.is_empty() => {
                Err(Status::failed_precondition("it holds no model: it is new, or was restarted"))
            }
            _ if held.generation != at.generation => Err(held.other_generation(at.generation)),
            Some(loaded) => act(loaded),
            None => Err(Status::failed_precondition(format!("it has no shard {}", at.shard))),
        }
    }

    /// One of its copies, if it is in that generation.
    pub fn loaded(&self, at: ShardRef) -> Result<Arc<Loaded>, Status> {
        self.within(at, |loaded| Ok(loaded.clone()))
    }

    /// The generation that calls must carry, and the one in which its model was loaded.
    pub fn generations(&self) -> (Generation, Generation) {
        let held = self.held.read();
        (held.generation, held.loaded_in)
    }

    /// All its copies, or none while they are being replaced.
    pub(crate) fn copies(&self) -> Vec<Arc<Loaded>> {
        self.held.try_read().map_or(Vec::new(), |held| held.shards.values().cloned().collect())
    }

    /// Drops all that earlier generations loaded, and makes an empty shard. A repeat changes nothing.
    pub fn load(&self, at: ShardRef, config: ShardConfig) -> Result<(), Status> {
        self.check_addressee(config.server.0)?;
        let (mut filling, mut held) = (self.filling.lock(), self.held.write());
        let ShardRef { generation, shard } = at;
        held.check_not_past(generation)?;
        match held.shards.get(&shard).filter(|_| held.loaded_in == generation) {
            Some(known) if *known.shard.config() == config => return Ok(()),
            Some(_) => return Err(held.other_generation(generation)),
            None => {}
        }
        let loaded = Loaded::new(Shard::new(config)?);
        tracing::info!(%generation, dense_values = loaded.shard.dense_values(), "loaded");
        if held.loaded_in != generation {
            *filling = None;
            held.replace(Held::nothing(generation, generation));
        }
        held.shards.insert(shard, loaded.into());
        Ok(())
    }

    /// Puts a model that was copied from another worker in place of any other, unless `generation` has
    /// ended. If training has begun in it, this is a late repeat, and changes nothing.
    pub(crate) fn install(
        &self,
        (generation, loaded_in): (Generation, Generation),
        shard: Shard,
    ) -> Result<(), Status> {
        let mut held = self.held.write();
        held.check_not_past(generation)?;
        if held.generation < generation || held.shards.values().all(|old| old.slice().is_none()) {
            held.replace(Held::nothing(generation, loaded_in));
            held.shards.insert(ShardId(0), Loaded::new(shard).into());
        }
        Ok(())
    }

    /// Begins to write some partitions of a table to an export's `file`, unless that has begun.
    pub(crate) fn export_rows(
        &self,
        at: ShardRef,
        rows: (usize, std::ops::Range<usize>),
        file: PathBuf,
    ) -> Result<BackgroundTask<Option<WrittenFile>>, Status> {
        self.within(at, |loaded| Ok(loaded.export_rows(rows, (&self.storage, file))?))
    }

    /// Begins to read the checkpoint in `folder`, unless that has begun.
    pub fn restore(
        &self,
        at: ShardRef,
        folder: PathBuf,
        reshapings: Vec<Reshaping>,
    ) -> Result<BackgroundTask<()>, Status> {
        self.within(at, |loaded| loaded.restore((&self.storage, folder), reshapings))
    }

    /// Allows steps below `limit`.
    pub fn advance(&self, at: ShardRef, limit: u64, rate_scale: f64) -> Result<(), Status> {
        self.within(at, |loaded| Ok(loaded.shard.advance(limit, rate_scale)?))
    }

    /// Its counters.
    pub fn observe(&self, at: ShardRef) -> Result<proto::ObserveResponse, Status> {
        let shard = &self.loaded(at)?.shard;
        Ok(proto::ObserveResponse {
            applied: Some(shard.applied().into()),
            rows: shard.table_rows(),
            waiting_ids: shard.tables().iter().map(|table| table.waiting_ids()).collect(),
            held_lanes: shard.held_lanes(),
            staleness: Some(shard.staleness()),
        })
    }

    /// Applies no more steps, and says which it has.
    pub fn pause(&self, at: ShardRef, serial: u64) -> Result<Applied, Status> {
        self.within(at, |loaded| {
            if loaded.is_saving() {
                return Err(gradhive_rpc::busy("it is still writing the last checkpoint"));
            }
            loaded.shard.pause(serial);
            Ok(loaded.shard.applied())
        })
    }

    /// Lets a paused server apply the `steps` that the others have, and says which it has now.
    pub fn align(&self, at: ShardRef, serial: u64, steps: StepSet) -> Result<Applied, Status> {
        self.within(at, |loaded| {
            loaded.shard.align(serial, steps)?;
            loaded.announce();
            Ok(loaded.shard.applied())
        })
    }

    /// The size of a shard's file in a checkpoint, whole and as an increment of `parent`.
    pub fn measure(&self, at: ShardRef, parent: &Path) -> Result<proto::MeasureResponse, Status> {
        Ok(self.loaded(at)?.measure(parent))
    }

    /// Carries out `order`.
    pub fn save(&self, at: ShardRef, order: SaveOrder) -> Result<(), Status> {
        let SaveOrder { serial, folder, parent, stay_paused } = order;
        self.within(at, |loaded| {
            if let Some(folder) = folder {
                loaded.save((at.shard, serial), (&self.storage, folder), parent.as_deref())?;
            }
            if !stay_paused {
                loaded.shard.resume(serial);
                loaded.announce();
            }
            Ok(())
        })
    }

    /// The writing of its file in `folder`.
    pub fn saving(&self, at: ShardRef, folder: &Path) -> Result<BackgroundTask<ShardFile>, Status> {
        let task = self.loaded(at)?.saving(folder);
        task.ok_or_else(|| Status::not_found("it isn't writing that checkpoint"))
    }

    /// Carries out `order` and gives `None`, or for a repeat gives the writing of its file.
    pub fn publish(
        &self,
        at: ShardRef,
        order: PublishRequest,
    ) -> Result<Option<BackgroundTask<WrittenFile>>, Status> {
        self.within(at, |own| Ok(own.publishing.take_order((&own.shard, &self.storage), order)))
    }

    /// Its slice of an all-reduce, if it is in the group of `generation`.
    pub fn slice(&self, generation: Generation) -> Result<Arc<Slice>, Status> {
        let slice = self.loaded(ShardRef::first(generation))?.slice();
        slice.ok_or_else(|| Status::unavailable("it has yet to join the others"))
    }

    /// Becomes the copy of `rank` in `placement`, unless it is that already. `take_steps` starts the tasks
    /// that drive its rounds, which are dropped when the group ends.
    pub fn join_group(
        &self,
        (placement, rank): (&Placement, ServerId),
        take_steps: impl FnOnce(Arc<Slice>) -> JoinSet<()>,
    ) -> Result<(), Status> {
        self.within(ShardRef::first(placement.generation), |loaded| {
            let (ranges, own) = (placement.push_ranges(), &loaded.shard.config().range);
            let fits = placement.shards.iter().all(|shard| shard.range == *own);
            require(fits && (rank.0 as usize) < ranges.len(), "the placement has no such copy")?;
            loaded.group.lock().get_or_insert_with(|| {
                let slice = Arc::new(Slice::new(&loaded.shard, rank, ranges));
                (slice.clone(), take_steps(slice))
            });
            Ok(())
        })
    }

    /// Applies `round` if it is complete, and says whether it did. No step is applied once `generation`
    /// has ended, so the version that the next generation finds is the last.
    pub fn apply_round(&self, generation: Generation, round: &mut Round) -> Result<bool, Status> {
        self.within(ShardRef::first(generation), |loaded| {
            let is_applied = loaded.slice().is_some_and(|slice| round.apply(&slice, &loaded.shard));
            loaded.announce();
            Ok(is_applied)
        })
    }
}
