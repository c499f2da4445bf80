//! How a server goes from one generation to the next, and from one set of copies to another.

use std::collections::BTreeMap;
use std::sync::Arc;

use gradhive_core::{Generation, Role, ShardId};
use gradhive_model::spec::FillRound;
use gradhive_params::Tracker;
use gradhive_rpc::proto::AdoptResponse;
use tonic::Status;

use super::{Held, Server};
use crate::background::BackgroundTask;
use crate::filling::{Filling, Sources};
use crate::loaded::Loaded;

impl Server {
    /// Moves what it holds to `generation`, ends any pause, and says what it holds. If it finished making
    /// copies in generation `moved_in`, those take the place of the others.
    pub fn adopt(
        &self,
        (generation, moved_in): (Generation, Generation),
        keeps_checkpoint: bool,
    ) -> Result<AdoptResponse, Status> {
        let (mut filling, mut held) = (self.filling.lock(), self.held.write());
        held.check_not_past(generation)?;
        let mut held_lanes = Vec::new();
        if std::mem::replace(&mut held.generation, generation) < generation {
            tracing::info!(%generation, "adopted");
            match filling.take() {
                Some(made) if made.generation() == moved_in && made.is_complete() => {
                    self.switch_to(made, &mut held)
                }
                Some(unused) => self.storage.discard(Box::new(unused)),
                None => {}
            }
            for loaded in held.shards.values() {
                held_lanes = loaded.leave_group();
                loaded.shard.begin_generation();
                loaded.publishing.begin_generation(&loaded.shard);
                forget_readers(loaded, u64::MAX);
                if !keeps_checkpoint {
                    loaded.call_off_saving();
                }
            }
        }
        Ok(AdoptResponse {
            loaded_in: held.loaded_in.0,
            moved_in: held.moved_in.0,
            version: held.shards.values().map(|own| own.shard.version()).max().unwrap_or(0),
            held_lanes,
        })
    }

    fn switch_to(&self, made: Filling, held: &mut Held) {
        (held.loaded_in, held.moved_in) = (made.loaded_in(), made.generation());
        let mut old = std::mem::take(&mut held.shards);
        held.shards = made.finish(&mut old);
        tracing::info!(shards = ?Vec::from_iter(held.shards.keys().map(|id| id.0)), "moved");
        if !old.is_empty() {
            old.values().for_each(|loaded| loaded.retire());
            self.storage.discard(Box::new(old));
        }
    }

    /// Begins `round` of making the copies that it is to hold next, unless that has begun.
    pub fn fill(
        &self,
        round: FillRound,
        sources: &Arc<dyn Sources>,
    ) -> Result<BackgroundTask<()>, Status> {
        let (mut slot, attempt) = (self.filling.lock(), (round.from.generation, round.attempt));
        let own_copies = self.copies_in(&round)?;
        let known = slot.as_ref().map(|filling| (filling.generation(), filling.attempt()));
        if known > Some(attempt) {
            return Err(Status::aborted("a later move has begun"));
        }
        if known < Some(attempt) {
            own_copies.values().for_each(|loaded| forget_readers(loaded, round.attempt));
            slot.take().into_iter().for_each(|unused| self.storage.discard(Box::new(unused)));
            *slot = Some(Filling::new(self.id, &round)?);
        }
        let filling = slot.as_mut().expect("it has just been made, if there was none");
        filling.run(round, own_copies, (&self.storage, sources))
    }

    /// What it holds of the model that `round` moves. If it has no part in that, anything that it holds
    /// has missed steps, and is dropped.
    fn copies_in(&self, round: &FillRound) -> Result<BTreeMap<ShardId, Arc<Loaded>>, Status> {
        let generation = round.from.generation;
        if round.from.holders().any(|holder| holder.role == Role::Server(self.id.0)) {
            let held = self.held.read();
            return match held.generation == generation {
                true => Ok(held.shards.clone()),
                false => Err(held.other_generation(generation)),
            };
        }
        let mut held = self.held.write();
        held.check_not_past(generation)?;
        held.replace(Held::nothing(generation, Generation(0)));
        Ok(BTreeMap::new())
    }
}

/// Stops tracking changes for the servers that copied from `loaded` in attempts before `current`.
fn forget_readers(loaded: &Loaded, current: u64) {
    let is_done = |tracker| matches!(tracker, Tracker::Copy { attempt, .. } if attempt < current);
    for table in loaded.shard.tables() {
        table.untrack(loaded.shard.config().range.partitions.clone(), is_done);
    }
}
