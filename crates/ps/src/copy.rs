//! The two ends of a `Copy` call.

use std::sync::Arc;

use gradhive_core::{Generation, ShardRange, ShardRef};
use gradhive_model::spec::ShardConfig;
use gradhive_params::Tracker;
use gradhive_rpc::Wire;
use gradhive_rpc::proto::{CopyRequest, CopyResponse};
use tonic::Status;

use crate::copy_messages::{dense_message, dense_pieces, receive, row_messages};
use crate::refusal::require;
use crate::server::Server;
use crate::shard::Shard;

/// The messages that `request` asks for. Each partition is read only when the connection takes it.
pub fn send_copy(
    server: Arc<Server>,
    request: CopyRequest,
) -> Result<impl Iterator<Item = Result<CopyResponse, Status>>, Status> {
    let at = ShardRef::new(request.generation, request.shard);
    let range: ShardRange = Wire::from_wire(request.range)?;
    let loaded_in = server.generations().1.0;
    let (config, dense) = server.within(at, |loaded| {
        let config = ShardConfig { start: loaded.shard.applied(), ..loaded.shard.config().clone() };
        let held = &config.range.partitions;
        let is_held = held.start <= range.partitions.start && range.partitions.end <= held.end;
        require(is_held || range.partitions.is_empty(), "the partitions are another shard's")?;
        Ok((config, dense_pieces(&loaded.shard, &range.dense)))
    })?;
    let tracker = Tracker::Copy { attempt: request.attempt, server: request.reader };
    let tables = config.spec.tables.len();
    let places = range.partitions.flat_map(move |own| (0..tables).map(move |table| (table, own)));
    let rows = places.flat_map(move |(table, partition)| {
        let changes =
            server.within(at, |own| Ok(own.shard.tables()[table].take_changes(tracker, partition)));
        match changes {
            Ok(changes) => row_messages((table, partition), changes).into_iter().map(Ok).collect(),
            Err(refusal) => vec![Err(refusal)],
        }
    });
    let first = CopyResponse { config: config.to_wire(), loaded_in, ..Default::default() };
    Ok([first].into_iter().chain(dense.into_iter().map(dense_message)).map(Ok).chain(rows))
}

/// Puts a worker's whole model together from those messages.
pub struct CopyReceiver {
    shard: Shard,
    loaded_in: Generation,
    /// The weights that have yet to come.
    missing: usize,
}

impl CopyReceiver {
    /// Begins with the first message.
    pub fn new(first: &CopyResponse) -> Result<Self, Status> {
        let shard = Shard::new(Wire::from_wire(first.config.clone())?)?;
        let missing = shard.config().spec.tensors.iter().map(|tensor| tensor.values()).sum();
        Ok(Self { shard, loaded_in: Generation(first.loaded_in), missing })
    }

    /// Takes a later one.
    pub fn add(&mut self, message: CopyResponse) -> Result<(), Status> {
        let values = message.end.saturating_sub(message.start) as usize;
        receive(&self.shard, message)?;
        self.missing = self.missing.saturating_sub(values);
        Ok(())
    }

    /// Makes it the model of `server` in `generation`, if all of it came.
    pub fn install(self, server: &Server, generation: Generation) -> Result<(), Status> {
        if self.missing > 0 {
            return Err(Status::unavailable("the copy was cut short"));
        }
        tracing::info!(%generation, version = self.shard.version(), "copied the model from another worker");
        server.install((generation, self.loaded_in), self.shard)
    }
}
