//! Makes the copies that a server is to hold next, while the job trains.
//!
//! The first round fetches every row from the primaries, and each later one the rows that changed
//! meanwhile. The master pauses the job for the last, which also fetches the dense weights. Rows that this
//! server has already are not fetched: they change hands when the new copies come into use.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use gradhive_core::{Generation, Holder, PlacedShard, Role, ServerId, ShardId, ShardRange};
use gradhive_model::spec::{FillRound, ShardConfig};
use gradhive_rpc::Wire;
use gradhive_rpc::proto::{CopyRequest, CopyResponse};
use tonic::Status;

use crate::background::{BackgroundTask, Storage};
use crate::copy_messages::receive;
use crate::headroom::Headroom;
use crate::loaded::Loaded;
use crate::refusal::{Refusal, require};
use crate::shard::Shard;

type Copies = BTreeMap<ShardId, Arc<Loaded>>;

/// How a server reads from the others.
pub trait Sources: Send + Sync {
    /// Makes one `Copy` call, and gives each message to `take`. It blocks, and tries only once, since the
    /// source forgets the changes that it has sent. Unless it `is_urgent`, it leaves time for training.
    fn fetch(
        &self,
        from: &Holder,
        request: (CopyRequest, bool),
        take: &mut dyn FnMut(CopyResponse) -> Result<(), Status>,
    ) -> Result<(), Status>;
}

/// A part of a new copy, and the present shard that has it.
struct Source {
    shard: ShardId,
    range: ShardRange,
    /// `None` if this server has a copy of that shard.
    holder: Option<Holder>,
}

struct NewCopy {
    id: ShardId,
    shard: Shard,
    sources: Vec<Source>,
    headroom: Headroom,
}

/// Ends a round's work when it is dropped.
#[derive(Default)]
struct CallOff(Arc<AtomicBool>);

impl Drop for CallOff {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

/// One attempt at a move, on one server.
pub(crate) struct Filling {
    server: ServerId,
    /// The copies that stay as they are.
    kept: Vec<ShardId>,
    new: Arc<Vec<NewCopy>>,
    /// The latest round, and its work once that has begun.
    round: FillRound,
    task: Option<BackgroundTask<()>>,
    call_off: CallOff,
}

impl Filling {
    /// Empty copies of what `server` is to hold after the move that begins with `round`.
    pub(crate) fn new(server: ServerId, round: &FillRound) -> Result<Self, Refusal> {
        let is_here =
            |shard: &PlacedShard| shard.copies.iter().any(|own| own.role == Role::Server(server.0));
        let (from, to) = (&round.from.shards, round.to.as_ref().map_or(&[][..], |to| &to.shards));
        let (mut kept, mut new) = (Vec::new(), Vec::new());
        for (id, wanted) in (0..).map(ShardId).zip(to).filter(|(_, shard)| is_here(shard)) {
            if from.len() == to.len() && is_here(&from[id.0 as usize]) {
                kept.push(id);
                continue;
            }
            let source = |(shard, old): (ShardId, &PlacedShard)| {
                let holder = (!is_here(old)).then(|| old.copies[0].clone());
                Some(Source { shard, range: old.range.overlap(&wanted.range)?, holder })
            };
            let config =
                ShardConfig { server, range: wanted.range.clone(), ..round.config.clone() };
            new.push(NewCopy {
                id,
                shard: Shard::new(config)?,
                sources: (0..).map(ShardId).zip(from).filter_map(source).collect(),
                headroom: Headroom::of_new_copy(),
            });
        }
        let (round, call_off) = (round.clone(), CallOff::default());
        Ok(Self { server, kept, new: new.into(), round, task: None, call_off })
    }

    pub(crate) fn generation(&self) -> Generation {
        self.round.from.generation
    }

    pub(crate) fn attempt(&self) -> u64 {
        self.round.attempt
    }

    pub(crate) fn loaded_in(&self) -> Generation {
        self.round.loaded_in
    }

    fn is_round_done(&self) -> bool {
        self.task.as_ref().is_some_and(|task| matches!(task.outcome(), Ok(Some(()))))
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.round.is_last && self.is_round_done()
    }

    /// Begins `round`, unless that or a later one has begun. `own` is what the server holds now.
    pub(crate) fn run(
        &mut self,
        round: FillRound,
        own: Copies,
        (storage, sources): (&Arc<dyn Storage>, &Arc<dyn Sources>),
    ) -> Result<BackgroundTask<()>, Status> {
        if let Some(task) = &self.task {
            if round.round <= self.round.round {
                return Ok(task.clone());
            }
            require(
                self.is_round_done() && !self.round.is_last,
                "the round before is still under way, or was the last",
            )?;
        }
        self.round = round.clone();
        let (new, sources, called_off) =
            (self.new.clone(), sources.clone(), self.call_off.0.clone());
        let server = self.server;
        let task = BackgroundTask::spawn(storage, move || {
            new.iter()
                .try_for_each(|copy| copy.fetch((server, &round), (&own, &*sources), &called_off))
        });
        Ok(self.task.insert(task).clone())
    }

    /// The server's next copies. What they need of the `old` ones is taken from those.
    pub(crate) fn finish(self, old: &mut Copies) -> Copies {
        let new = Arc::into_inner(self.new).expect("the last round's work has let go of them");
        let mut copies = Copies::new();
        for NewCopy { id, shard, sources, .. } in new {
            for source in sources.iter().filter(|source| source.holder.is_none()) {
                for (table, theirs) in shard.tables().iter().zip(old[&source.shard].shard.tables())
                {
                    table.take_partitions(theirs, source.range.partitions.clone());
                }
            }
            let shard = shard.standing_at(self.round.config.start.clone());
            copies.insert(id, Loaded::new(shard).into());
        }
        copies.extend(self.kept.iter().filter_map(|id| old.remove_entry(id)));
        copies
    }
}

impl NewCopy {
    /// Does its part of `round`.
    fn fetch(
        &self,
        (server, round): (ServerId, &FillRound),
        (own, sources): (&Copies, &dyn Sources),
        called_off: &AtomicBool,
    ) -> Result<(), Status> {
        for Source { shard, range, holder } in &self.sources {
            let Some(holder) = holder else {
                let here =
                    own.get(shard).ok_or(Refusal::Malformed("it lacks a copy of its own"))?;
                if round.is_last {
                    here.shard
                        .dense()
                        .snapshot()
                        .iter()
                        .for_each(|own| self.shard.dense().restore(own));
                }
                continue;
            };
            // Every step changes all the dense weights, so there is no use in having them earlier.
            let dense = if round.is_last { range.dense.clone() } else { 0..0 };
            let request = CopyRequest {
                generation: round.from.generation.0,
                shard: shard.0,
                range: ShardRange { dense, partitions: range.partitions.clone() }.to_wire(),
                attempt: round.attempt,
                reader: server.0,
            };
            sources.fetch(holder, (request, round.is_last), &mut |message| {
                if called_off.load(Relaxed) {
                    return Err(Status::aborted("the move was given up"));
                }
                gradhive_process::advise_huge_pages();
                let rows = receive(&self.shard, message)?;
                self.headroom.admit(&self.shard, &rows)
            })?;
        }
        Ok(())
    }
}
