//! The gRPC face of a [`Shard`](crate::Shard): generations and chunks.
//!
//! What may take as long as a step runs in `block_in_place`, so that its thread's pings are answered.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream, Stream};
use gradhive_core::{Generation, ServerId, StepSet};
use gradhive_rpc::proto::parameter_server_server::{ParameterServer, ParameterServerServer};
use gradhive_rpc::proto::{self, read_request, write_request};
use gradhive_rpc::{
    Answering, Guard, Inbound, MAX_MESSAGE_BYTES, Payload, ShardConfig, Token, from_json,
    route_exchanges, to_json,
};
use parking_lot::RwLock;
use tokio::net::TcpStream;
use tokio::task::block_in_place;
use tonic::service::interceptor::InterceptedService;
use tonic::{Request, Response, Status, Streaming};

use crate::loaded::Loaded;
use crate::presence::Presence;
use crate::replica::{Membership, copy};
use crate::{Refusal, Shard};

/// The longest that a call of the master's is held.
const MOMENT: Duration = Duration::from_millis(200);
const ALIGN_WAIT: Duration = Duration::from_millis(50);

type Answer<T> = Result<Response<T>, Status>;
type Items<T> = stream::Iter<std::vec::IntoIter<Result<T, Status>>>;

pub(crate) struct Service {
    id: ServerId,
    /// With the generation that calls must carry.
    loaded: RwLock<Option<(Generation, Arc<Loaded>)>>,
    presence: Arc<Presence>,
    /// Only a worker's service has one.
    membership: Option<Arc<Membership>>,
}

impl Service {
    pub(crate) fn new(
        id: ServerId,
        presence: Arc<Presence>,
        membership: Option<Arc<Membership>>,
    ) -> Self {
        Self { id, loaded: RwLock::new(None), presence, membership }
    }

    /// Answers on `incoming`, and gives each exchange to `exchange`.
    pub(crate) fn serve<I: Stream<Item = std::io::Result<TcpStream>>>(
        self: &Arc<Self>,
        (incoming, token): (I, &Token),
        exchange: fn(Arc<Self>, &mut Inbound) -> Answering,
    ) -> gradhive_core::Result<impl Future<Output = Result<(), tonic::transport::Error>> + use<I>>
    {
        let generated = ParameterServerServer::from_arc(self.clone())
            .max_decoding_message_size(MAX_MESSAGE_BYTES);
        let service = self.clone();
        let routed =
            route_exchanges(move |messages| exchange(service.clone(), messages), generated);
        let guarded = InterceptedService::new(routed, Guard(token.clone()));
        Ok(gradhive_rpc::server(token)?.serve_with_incoming(guarded, incoming))
    }

    /// Puts a whole model in place of any other, unless `generation` has ended.
    pub(crate) fn install(&self, generation: Generation, loaded: Loaded) -> Result<(), Status> {
        let mut slot = self.loaded.write();
        if let Some((current, _)) = slot.as_ref().filter(|(current, _)| *current > generation) {
            return Err(other_generation(generation.0, *current));
        }
        slot.replace((generation, loaded.into())).inspect(|(_, old)| old.retire());
        Ok(())
    }

    /// Equal shares of the dense vector could be swapped without any other check noticing.
    pub(crate) fn check_addressee(&self, addressee: u32) -> Result<(), Status> {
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
        generation: u64,
        act: impl FnOnce(&Arc<Loaded>) -> Result<T, Status>,
    ) -> Result<T, Status> {
        match self.loaded.read().as_ref() {
            Some((current, loaded)) if current.0 == generation => act(loaded),
            Some((current, _)) => Err(other_generation(generation, *current)),
            None => {
                Err(Status::failed_precondition("it holds no model: it is new, or was restarted"))
            }
        }
    }

    pub(crate) fn loaded(&self, generation: u64) -> Result<Arc<Loaded>, Status> {
        self.within(generation, |loaded| Ok(loaded.clone()))
    }

    /// The model of any generation. A ping doesn't wait for one that is being loaded.
    pub(crate) fn held(&self) -> Option<Arc<Loaded>> {
        self.loaded.try_read()?.as_ref().map(|(_, loaded)| loaded.clone())
    }
}

fn other_generation(generation: u64, current: Generation) -> Status {
    Status::aborted(format!("the call is of generation {generation}, not {current}"))
}

fn applied(loaded: &Loaded) -> Answer<proto::PauseResponse> {
    Ok(Response::new(proto::PauseResponse { applied_json: to_json(&loaded.shard.applied()) }))
}

fn items<T>(items: impl Iterator<Item = T>) -> Answer<Items<T>> {
    Ok(Response::new(stream::iter(items.map(Ok).collect::<Vec<_>>())))
}

#[tonic::async_trait]
impl ParameterServer for Service {
    type ExchangesStream = Items<proto::ExchangeResponse>;
    type ReadStream = Items<proto::Chunk>;
    type CopyStream = BoxStream<'static, Result<proto::CopyResponse, Status>>;

    async fn exchanges(
        &self,
        _: Request<Streaming<proto::ExchangeRequest>>,
    ) -> Answer<Self::ExchangesStream> {
        unreachable!("`route_exchanges` gives these calls to `exchange::exchange`")
    }

    async fn load(&self, request: Request<proto::LoadRequest>) -> Answer<proto::LoadResponse> {
        let request = request.into_inner();
        let config: ShardConfig = from_json(&request.config_json)?;
        self.check_addressee(config.server.0)?;
        let (generation, mut slot) = (Generation(request.generation), self.loaded.write());
        match slot.as_ref() {
            Some((current, old))
                if *current == generation
                    && old.loaded_in == generation
                    && *old.shard.config() == config => {}
            Some((current, old)) if *current > generation || old.loaded_in == generation => {
                return Err(other_generation(generation.0, *current));
            }
            _ => {
                let loaded = Loaded::new(generation, block_in_place(|| Shard::new(config))?);
                tracing::info!(%generation, dense_values = loaded.shard.dense_values(), "loaded");
                if let Some((_, old)) = slot.replace((generation, loaded.into())) {
                    old.retire();
                }
                self.presence.note_loaded();
            }
        }
        Ok(Response::new(proto::LoadResponse {}))
    }

    async fn adopt(&self, request: Request<proto::AdoptRequest>) -> Answer<proto::AdoptResponse> {
        let (generation, mut slot) =
            (Generation(request.into_inner().generation), self.loaded.write());
        let Some((current, loaded)) = slot.as_mut() else {
            return Ok(Response::new(Default::default()));
        };
        if *current > generation {
            return Err(other_generation(generation.0, *current));
        }
        let mut held_lanes = Vec::new();
        if std::mem::replace(current, generation) < generation {
            tracing::info!(%generation, "adopted");
            held_lanes = loaded.leave_group();
            block_in_place(|| loaded.shard.forget_pauses());
            loaded.announce();
        }
        Ok(Response::new(proto::AdoptResponse {
            loaded_in: loaded.loaded_in.0,
            version: loaded.shard.version(),
            held_lanes,
        }))
    }

    async fn restore(
        &self,
        request: Request<proto::RestoreRequest>,
    ) -> Answer<proto::RestoreResponse> {
        let proto::RestoreRequest { generation, folder, reshapings_json } = request.into_inner();
        let reshapings = from_json(&reshapings_json)?;
        let chore = self.within(generation, |loaded| loaded.restore(folder.into(), reshapings))?;
        Ok(Response::new(proto::RestoreResponse { done: chore.outcome(MOMENT).await?.is_some() }))
    }

    async fn pause(&self, request: Request<proto::PauseRequest>) -> Answer<proto::PauseResponse> {
        let proto::PauseRequest { generation, serial } = request.into_inner();
        self.within(generation, |loaded| {
            if loaded.is_saving() {
                return Err(Status::unavailable("it is still writing the last checkpoint"));
            }
            block_in_place(|| loaded.shard.pause(serial));
            applied(loaded)
        })
    }

    async fn align(&self, request: Request<proto::AlignRequest>) -> Answer<proto::PauseResponse> {
        let proto::AlignRequest { generation, serial, steps_json } = request.into_inner();
        let steps: StepSet = from_json(&steps_json)?;
        let version = steps.count();
        let loaded = self.within(generation, |loaded| {
            block_in_place(|| loaded.shard.align(serial, steps))?;
            loaded.announce();
            Ok(loaded.clone())
        })?;
        loaded.await_version(version, ALIGN_WAIT).await;
        applied(&loaded)
    }

    async fn save(&self, request: Request<proto::SaveRequest>) -> Answer<proto::SaveResponse> {
        let proto::SaveRequest { generation, serial, folder, stay_paused } = request.into_inner();
        self.within(generation, |loaded| {
            if !folder.is_empty() {
                loaded.save(serial, folder.into())?;
            }
            if !stay_paused {
                block_in_place(|| loaded.shard.resume(serial));
                loaded.announce();
            }
            Ok(Response::new(proto::SaveResponse {}))
        })
    }

    async fn saved(&self, request: Request<proto::SavedRequest>) -> Answer<proto::SavedResponse> {
        let proto::SavedRequest { generation, folder, wait } = request.into_inner();
        let chore = self.loaded(generation)?.saving(&PathBuf::from(folder));
        let chore = chore.ok_or_else(|| Status::not_found("it isn't writing that checkpoint"))?;
        let file = chore.outcome(if wait { MOMENT } else { Duration::ZERO }).await?;
        Ok(Response::new(proto::SavedResponse {
            file_json: file.as_ref().map(to_json).unwrap_or_default(),
        }))
    }

    async fn write(&self, request: Request<proto::WriteRequest>) -> Answer<proto::WriteResponse> {
        let request = request.into_inner();
        self.check_addressee(request.server)?;
        let (loaded, mut payload) = (self.loaded(request.generation)?, Payload::default());
        payload.add(&request.chunk.unwrap_or_default())?;
        match request.target.ok_or(Refusal::Malformed("the write has no target"))? {
            write_request::Target::DenseOffset(at) => {
                loaded.shard.write_dense(at as usize, &payload.values)?
            }
            write_request::Target::Table(table) => {
                loaded.shard.write_rows(table as usize, &payload)?
            }
        }
        Ok(Response::new(proto::WriteResponse {}))
    }

    async fn read(&self, request: Request<proto::ReadRequest>) -> Answer<Self::ReadStream> {
        let request = request.into_inner();
        let shard = &self.loaded(request.generation)?.shard;
        let payload = match request.source.ok_or(Refusal::Malformed("the read has no source"))? {
            read_request::Source::Dense(at) => {
                shard.read_dense(at.start as usize..at.end as usize)?
            }
            read_request::Source::Partition(at) => {
                shard.read_partition(at.table as usize, at.partition as usize)?
            }
        };
        items(payload.into_chunks().into_iter())
    }

    async fn advance(
        &self,
        request: Request<proto::AdvanceRequest>,
    ) -> Answer<proto::AdvanceResponse> {
        let proto::AdvanceRequest { generation, limit, rate_scale } = request.into_inner();
        let loaded = self.loaded(generation)?;
        block_in_place(|| loaded.shard.advance(limit, rate_scale))?;
        tracing::debug!(limit, rate_scale, "advanced");
        Ok(Response::new(proto::AdvanceResponse {}))
    }

    async fn observe(
        &self,
        request: Request<proto::ObserveRequest>,
    ) -> Answer<proto::ObserveResponse> {
        let request = request.into_inner();
        let loaded = self.loaded(request.generation)?;
        loaded.await_version(request.await_version, MOMENT).await;
        Ok(Response::new(proto::ObserveResponse {
            applied_json: to_json(&loaded.shard.applied()),
            rows: loaded.shard.table_rows(),
            held_lanes: block_in_place(|| loaded.shard.held_lanes()),
            staleness: Some(loaded.shard.staleness()),
        }))
    }

    async fn regroup(
        &self,
        request: Request<proto::RegroupRequest>,
    ) -> Answer<proto::RegroupResponse> {
        let membership =
            self.membership.as_ref().ok_or(Refusal::Malformed("it is a server, not a worker"))?;
        membership
            .regroup(request.into_inner())
            .await
            .map(|()| Response::new(proto::RegroupResponse {}))
    }

    async fn copy(&self, request: Request<proto::CopyRequest>) -> Answer<Self::CopyStream> {
        let messages =
            self.within(request.into_inner().generation, |loaded| Ok(copy::send(loaded)))?;
        Ok(Response::new(stream::iter(messages.map(Ok)).boxed()))
    }

    async fn ping(&self, request: Request<proto::PingRequest>) -> Answer<proto::ServerState> {
        let (ping, state) = (request.into_inner(), self.presence.state());
        self.presence.hear(ping.job_ended || ping.dismissed == state.incarnation);
        let rows = self.held().map_or(0, |loaded| loaded.shard.table_rows().iter().sum());
        Ok(Response::new(proto::ServerState { rows, ..state }))
    }
}
