//! Gives one worker's copy of the model, with its optimizer state, to another worker.

use gradhive_core::Generation;
use gradhive_model::floats::Floats;
use gradhive_model::spec::ShardConfig;
use gradhive_params::DensePiece;
use gradhive_rpc::proto::{Chunk, CopyResponse};
use gradhive_rpc::{Payload, Wire};
use tonic::Status;

use crate::loaded::Loaded;
use crate::refusal::require;
use crate::server::Server;
use crate::shard::Shard;

/// The messages of a copy. The master lets no step be applied meanwhile, and they are encoded as the
/// connection takes them.
pub fn send_copy(
    server: &Server,
    generation: Generation,
) -> Result<impl Iterator<Item = CopyResponse> + use<>, Status> {
    server.within(generation, |loaded| Ok(messages(loaded)))
}

fn messages(loaded: &Loaded) -> impl Iterator<Item = CopyResponse> + use<> {
    let config = ShardConfig { start: loaded.shard.applied(), ..loaded.shard.config().clone() };
    let first = CopyResponse {
        config: config.to_wire(),
        loaded_in: loaded.loaded_in.0,
        ..Default::default()
    };
    let message = |DensePiece { tensor, range, updates, cell }| CopyResponse {
        tensor: tensor as u32,
        start: range.start as u64,
        end: range.end as u64,
        updates,
        chunk: Some(Chunk::of_values(Floats::new(cell.to_vec()))),
        ..Default::default()
    };
    [first].into_iter().chain(loaded.shard.dense().snapshot().into_iter().map(message))
}

/// Puts a model together from those messages.
pub struct CopyReceiver {
    loaded: Loaded,
    /// The weights that have yet to come.
    missing: usize,
}

impl CopyReceiver {
    /// Begins with the first message.
    pub fn new(first: &CopyResponse) -> Result<Self, Status> {
        let shard = Shard::new(Wire::from_wire(first.config.clone())?)?;
        let missing = shard.config().spec.tensors.iter().map(|tensor| tensor.values()).sum();
        Ok(Self { loaded: Loaded::new(Generation(first.loaded_in), shard), missing })
    }

    /// Takes a later one.
    pub fn add(&mut self, message: CopyResponse) -> Result<(), Status> {
        let CopyResponse { tensor, start, end, updates, chunk, .. } = message;
        let (tensor, range, shard) =
            (tensor as usize, start as usize..end as usize, &self.loaded.shard);
        let mut payload = Payload::default();
        payload.add(&chunk.unwrap_or_default())?;
        let fits = shard.config().spec.tensors.get(tensor).is_some_and(|own| {
            let slots = 1 + own.optimizer.as_ref().map_or(0, |optimizer| optimizer.state_slots());
            !range.is_empty()
                && range.end <= own.values()
                && payload.values.len() == slots * range.len()
        });
        require(fits, "a piece of the copy fits no tensor")?;
        self.missing = self.missing.saturating_sub(range.len());
        shard.dense().restore(&DensePiece { tensor, range, updates, cell: payload.values.into() });
        Ok(())
    }

    /// The model, if all of it came.
    pub fn finish(self) -> Result<Loaded, Status> {
        match self.missing {
            0 => Ok(self.loaded),
            _ => Err(Status::unavailable("the copy was cut short")),
        }
    }
}
