//! Gives a replica's weights and optimizer state to another worker.

use std::time::Duration;

use gradhive_core::settings::Precision;
use gradhive_core::{Error, Generation};
use gradhive_model::internal::Floats;
use gradhive_params::DensePiece;
use gradhive_rpc::proto::{Chunk, CopyRequest, CopyResponse};
use gradhive_rpc::{Payload, ServerClient, Servers, ShardConfig, from_json, to_json};
use tonic::Status;

use super::Trouble;
use crate::Shard;
use crate::loaded::Loaded;
use crate::request::require;

/// A connection that breaks is found out by its keep-alives, long before this.
const DEADLINE: Duration = Duration::from_secs(3600);

/// No step may be applied during this call. The pieces are encoded as the connection takes them.
pub(crate) fn send(loaded: &Loaded) -> impl Iterator<Item = CopyResponse> + use<> {
    let config = ShardConfig { start: loaded.shard.applied(), ..loaded.shard.config().clone() };
    let first = CopyResponse {
        config_json: to_json(&config),
        loaded_in: loaded.loaded_in.0,
        ..Default::default()
    };
    let message = |DensePiece { tensor, range, updates, cell }| CopyResponse {
        tensor: tensor as u32,
        start: range.start as u64,
        end: range.end as u64,
        updates,
        chunk: Some(Chunk::of_values(Floats::new(cell.to_vec()), Precision::Float32)),
        ..Default::default()
    };
    [first].into_iter().chain(loaded.shard.dense().snapshot().into_iter().map(message))
}

/// Withdraws a copy's trouble however the copy ends, since the master may just drop its call.
struct Withdrawal<'a>(&'a Trouble);

impl Drop for Withdrawal<'_> {
    fn drop(&mut self) {
        self.0.send_replace(None);
    }
}

/// The model of the first of `peers`, whole or not at all. If that one can't be reached, this worker
/// must go, and not the job, so it keeps trying and shows its `trouble`.
pub(super) async fn fetch(peers: &Servers, trouble: &Trouble) -> Result<Loaded, Status> {
    let request = CopyRequest { generation: peers.generation().0 };
    let attempt = |mut client: ServerClient| async move {
        let mut messages = client.copy(request).await?.into_inner();
        let first = messages.message().await?.unwrap_or_default();
        let shard = Shard::new(from_json(&first.config_json)?)?;
        let tensors = &shard.config().spec.tensors;
        let mut missing: usize = tensors.iter().map(|tensor| tensor.values()).sum();
        while let Some(CopyResponse { tensor, start, end, updates, chunk, .. }) =
            messages.message().await?
        {
            let (tensor, range, mut payload) =
                (tensor as usize, start as usize..end as usize, Payload::default());
            payload.add(&chunk.unwrap_or_default())?;
            let fits = tensors.get(tensor).is_some_and(|own| {
                let slots =
                    1 + own.optimizer.as_ref().map_or(0, |optimizer| optimizer.state_slots());
                !range.is_empty()
                    && range.end <= own.values()
                    && payload.values.len() == slots * range.len()
            });
            require(fits, "a piece of the copy fits no tensor")?;
            missing = missing.saturating_sub(range.len());
            shard.dense().restore(&DensePiece {
                tensor,
                range,
                updates,
                cell: payload.values.into(),
            });
        }
        if missing > 0 {
            return Err(Status::unavailable("the copy was cut short"));
        }
        Ok(Loaded::new(Generation(first.loaded_in), shard))
    };
    let (_, source) = peers.iter().next().expect("a group has a first rank");
    let _withdrawal = Withdrawal(trouble);
    loop {
        match source.call(DEADLINE, attempt).await {
            Err(error) if error.code().is_none() => trouble.send_replace(Some(Error::failed(format!(
                "can't copy the model: {error}; give every worker a --host or --advertise-addr that the others can reach"
            )))),
            copied => return copied.map_err(|error| Status::internal(error.to_string())),
        };
    }
}
