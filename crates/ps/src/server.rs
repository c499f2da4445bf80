//! A server's answers to the master's calls. Nothing here waits or touches a socket: [`service`] adds
//! both.
//!
//! [`service`]: crate::service
//!
//! Every call carries a generation, and one of another generation than the server's is refused. That is
//! what keeps a process that was thought dead from changing the model.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use gradhive_core::{Applied, Generation, Placement, ServerId, StepSet};
use gradhive_model::spec::ShardConfig;
use gradhive_model::warm_start::Reshaping;
use gradhive_rpc::proto;
use gradhive_storage::{ShardFile, WrittenFile};
use parking_lot::RwLock;
use tokio::task::JoinSet;
use tonic::Status;

use crate::allreduce::{Round, Slice};
use crate::background::{BackgroundTask, Storage};
use crate::loaded::Loaded;
use crate::refusal::require;
use crate::shard::Shard;

/// A parameter server, or the copy of the model in an all-reduce job's worker.
pub struct Server {
    id: ServerId,
    is_replica: bool,
    /// With the generation that calls must carry.
    loaded: RwLock<Option<(Generation, Arc<Loaded>)>>,
    storage: Arc<dyn Storage>,
}

fn other_generation(generation: Generation, current: Generation) -> Status {
    Status::aborted(format!("the call is of generation {generation}, not {current}"))
}

impl Server {
    /// One that holds nothing yet.
    pub fn new(id: ServerId, storage: Arc<dyn Storage>) -> Self {
        Self { id, is_replica: false, loaded: RwLock::new(None), storage }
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

    /// Runs `act` if the server is in `generation`, which can't end meanwhile.
    pub(crate) fn within<T>(
        &self,
        generation: Generation,
        act: impl FnOnce(&Arc<Loaded>) -> Result<T, Status>,
    ) -> Result<T, Status> {
        match self.loaded.read().as_ref() {
            Some((current, loaded)) if *current == generation => act(loaded),
            Some((current, _)) => Err(other_generation(generation, *current)),
            None => {
                Err(Status::failed_precondition("it holds no model: it is new, or was restarted"))
            }
        }
    }

    /// Its model, if it is in `generation`.
    pub fn loaded(&self, generation: Generation) -> Result<Arc<Loaded>, Status> {
        self.within(generation, |loaded| Ok(loaded.clone()))
    }

    /// Its generation and its model, unless it has none or one is being loaded just now.
    pub fn held(&self) -> Option<(Generation, Arc<Loaded>)> {
        self.loaded.try_read()?.clone()
    }

    /// Drops everything, and starts `generation` with an empty shard. A repeat changes nothing.
    pub fn load(&self, generation: Generation, config: ShardConfig) -> Result<(), Status> {
        self.check_addressee(config.server.0)?;
        let mut slot = self.loaded.write();
        if let Some((current, old)) = slot.as_ref() {
            let was_loaded_in_it = old.loaded_in == generation;
            if *current == generation && was_loaded_in_it && *old.shard.config() == config {
                return Ok(());
            }
            if *current > generation || was_loaded_in_it {
                return Err(other_generation(generation, *current));
            }
        }
        let loaded = Loaded::new(generation, Shard::new(config)?);
        tracing::info!(%generation, dense_values = loaded.shard.dense_values(), "loaded");
        slot.replace((generation, loaded.into())).inspect(|(_, old)| old.retire());
        Ok(())
    }

    /// Puts a model that was copied from another worker in place of any other, unless `generation` has
    /// ended. If training has begun in it, this is a late repeat, and changes nothing.
    pub fn install(&self, generation: Generation, loaded: Loaded) -> Result<(), Status> {
        let mut slot = self.loaded.write();
        match slot.as_ref() {
            Some((current, _)) if *current > generation => {
                Err(other_generation(generation, *current))
            }
            Some((current, old)) if *current == generation && old.slice().is_some() => Ok(()),
            _ => {
                slot.replace((generation, loaded.into())).inspect(|(_, old)| old.retire());
                Ok(())
            }
        }
    }

    /// Moves what it holds to `generation`, ends any pause, and says what it holds.
    pub fn adopt(&self, generation: Generation) -> Result<proto::AdoptResponse, Status> {
        let mut slot = self.loaded.write();
        let Some((current, loaded)) = slot.as_mut() else { return Ok(Default::default()) };
        if *current > generation {
            return Err(other_generation(generation, *current));
        }
        let mut held_lanes = Vec::new();
        if std::mem::replace(current, generation) < generation {
            tracing::info!(%generation, "adopted");
            held_lanes = loaded.leave_group();
            loaded.shard.forget_pauses();
            loaded.announce();
        }
        let (loaded_in, version) = (loaded.loaded_in.0, loaded.shard.version());
        Ok(proto::AdoptResponse { loaded_in, version, held_lanes })
    }

    /// Begins to write some partitions of a table to an export's `file`, unless that has begun.
    pub(crate) fn export_rows(
        &self,
        generation: Generation,
        rows: (usize, std::ops::Range<usize>),
        file: PathBuf,
    ) -> Result<BackgroundTask<Option<WrittenFile>>, Status> {
        self.within(generation, |loaded| Ok(loaded.export_rows(rows, (&self.storage, file))?))
    }

    /// Begins to read the checkpoint in `folder`, unless that has begun.
    pub fn restore(
        &self,
        generation: Generation,
        folder: PathBuf,
        reshapings: Vec<Reshaping>,
    ) -> Result<BackgroundTask<()>, Status> {
        self.within(generation, |loaded| loaded.restore((&self.storage, folder), reshapings))
    }

    /// Allows steps below `limit`.
    pub fn advance(
        &self,
        generation: Generation,
        limit: u64,
        rate_scale: f64,
    ) -> Result<(), Status> {
        self.within(generation, |loaded| Ok(loaded.shard.advance(limit, rate_scale)?))
    }

    /// Its counters.
    pub fn observe(&self, generation: Generation) -> Result<proto::ObserveResponse, Status> {
        let shard = &self.loaded(generation)?.shard;
        Ok(proto::ObserveResponse {
            applied: Some(shard.applied().into()),
            rows: shard.table_rows(),
            waiting_ids: shard.tables().iter().map(|table| table.waiting_ids()).collect(),
            held_lanes: shard.held_lanes(),
            staleness: Some(shard.staleness()),
        })
    }

    /// Applies no more steps, and says which it has.
    pub fn pause(&self, generation: Generation, serial: u64) -> Result<Applied, Status> {
        self.within(generation, |loaded| {
            if loaded.is_saving() {
                return Err(gradhive_rpc::busy("it is still writing the last checkpoint"));
            }
            loaded.shard.pause(serial);
            Ok(loaded.shard.applied())
        })
    }

    /// Lets a paused server apply the `steps` that the others have, and says which it has now.
    pub fn align(
        &self,
        generation: Generation,
        serial: u64,
        steps: StepSet,
    ) -> Result<Applied, Status> {
        self.within(generation, |loaded| {
            loaded.shard.align(serial, steps)?;
            loaded.announce();
            Ok(loaded.shard.applied())
        })
    }

    /// Begins to write the model to `folder`, if there is one, and ends the pause unless told to stay in it.
    pub fn save(
        &self,
        (generation, serial): (Generation, u64),
        folder: Option<PathBuf>,
        stay_paused: bool,
    ) -> Result<(), Status> {
        self.within(generation, |loaded| {
            if let Some(folder) = folder {
                loaded.save(serial, (&self.storage, folder))?;
            }
            if !stay_paused {
                loaded.shard.resume(serial);
                loaded.announce();
            }
            Ok(())
        })
    }

    /// The writing of its file in `folder`.
    pub fn saving(
        &self,
        generation: Generation,
        folder: &Path,
    ) -> Result<BackgroundTask<ShardFile>, Status> {
        let task = self.loaded(generation)?.saving(folder);
        task.ok_or_else(|| Status::not_found("it isn't writing that checkpoint"))
    }

    /// Its slice of an all-reduce, if it is in the group of `generation`.
    pub fn slice(&self, generation: Generation) -> Result<Arc<Slice>, Status> {
        let slice = self.loaded(generation)?.slice();
        slice.ok_or_else(|| Status::unavailable("it has yet to join the others"))
    }

    /// Becomes the copy of `rank` in `placement`, unless it is that already. `take_steps` starts the tasks
    /// that drive its rounds, which are dropped when the group ends.
    pub fn join_group(
        &self,
        (placement, rank): (&Placement, ServerId),
        take_steps: impl FnOnce(Arc<Slice>) -> JoinSet<()>,
    ) -> Result<(), Status> {
        self.within(placement.generation, |loaded| {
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
        self.within(generation, |loaded| {
            let is_applied = loaded.slice().is_some_and(|slice| round.apply(&slice, &loaded.shard));
            loaded.announce();
            Ok(is_applied)
        })
    }
}
