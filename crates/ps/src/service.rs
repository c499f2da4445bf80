//! The gRPC service around a [`Server`]. It decodes calls, and does their waiting.
//!
//! What may take as long as a step runs in `block_in_place`, so that its thread's pings are answered.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream, Stream};
use futures_util::{StreamExt, TryStreamExt};
use gradhive_core::{Applied, Generation, ShardRef};
use gradhive_rpc::proto::parameter_server_server::{ParameterServer, ParameterServerServer};
use gradhive_rpc::proto::{self, read_request, write_request};
use gradhive_rpc::{
    Guard, MAX_MESSAGE_BYTES, Payload, Socket, Token, Wire, route_exchanges, steps_from_wire,
};
use tokio::net::TcpStream;
use tokio::task::block_in_place;
use tonic::service::interceptor::InterceptedService;
use tonic::{Request, Response, Status, Streaming};

use crate::copy::send_copy;
use crate::exchange::exchange;
use crate::filling::Sources;
use crate::presence::Presence;
use crate::publishing::PublishRequest;
use crate::refusal::Refusal;
use crate::server::{SaveOrder, Server};

/// The longest that a call of the master's is held.
const MOMENT: Duration = Duration::from_millis(200);
const ALIGN_WAIT: Duration = Duration::from_millis(50);

type Answer<T> = Result<Response<T>, Status>;
type Items<T> = stream::Iter<std::vec::IntoIter<Result<T, Status>>>;

/// Carries out a `Regroup` call.
pub(crate) type Regroup =
    Box<dyn Fn(proto::RegroupRequest) -> BoxFuture<'static, Result<(), Status>> + Send + Sync>;

pub(crate) struct Service {
    pub server: Arc<Server>,
    pub presence: Arc<Presence>,
    /// Only a worker's service has one.
    pub regroup: Option<Regroup>,
    /// Only a server's has them.
    pub sources: Option<Arc<dyn Sources>>,
}

impl Service {
    /// Answers on `incoming`.
    pub(crate) fn serve<I: Stream<Item = std::io::Result<TcpStream>>>(
        self: &Arc<Self>,
        incoming: I,
        token: &Token,
    ) -> gradhive_core::Result<impl Future<Output = Result<(), tonic::transport::Error>> + use<I>>
    {
        let generated = ParameterServerServer::from_arc(self.clone())
            .max_decoding_message_size(MAX_MESSAGE_BYTES);
        let server = self.server.clone();
        let routed = route_exchanges(
            move |messages| Box::pin(exchange(server.clone(), messages)),
            generated,
        );
        let guarded = InterceptedService::new(routed, Guard(token.clone()));
        let own = token.clone();
        let sockets = incoming.map_ok(move |stream| Socket::new(stream, &own));
        Ok(gradhive_rpc::server(token)?.serve_with_incoming(guarded, sockets))
    }
}

fn paused(applied: Applied) -> Answer<proto::PauseResponse> {
    Ok(Response::new(proto::PauseResponse { applied: Some(applied.into()) }))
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
        let proto::LoadRequest { generation, shard, config } = request.into_inner();
        let config = Wire::from_wire(config)?;
        block_in_place(|| self.server.load(ShardRef::new(generation, shard), config))?;
        self.presence.note_loaded();
        Ok(Response::new(proto::LoadResponse {}))
    }

    async fn adopt(&self, request: Request<proto::AdoptRequest>) -> Answer<proto::AdoptResponse> {
        let proto::AdoptRequest { generation, moved_in, keeps_checkpoint } = request.into_inner();
        let generations = (Generation(generation), Generation(moved_in));
        block_in_place(|| self.server.adopt(generations, keeps_checkpoint)).map(Response::new)
    }

    async fn fill(&self, request: Request<proto::FillRequest>) -> Answer<proto::FillResponse> {
        let sources = self.sources.as_ref().ok_or(Refusal::Malformed("it is a worker"))?;
        let round = Wire::from_wire(request.into_inner())?;
        let task = block_in_place(|| self.server.fill(round, sources))?;
        self.presence.note_loaded();
        Ok(Response::new(proto::FillResponse { done: task.await_outcome(MOMENT).await?.is_some() }))
    }

    async fn measure(
        &self,
        request: Request<proto::MeasureRequest>,
    ) -> Answer<proto::MeasureResponse> {
        let proto::MeasureRequest { generation, shard, parent } = request.into_inner();
        let at = ShardRef::new(generation, shard);
        block_in_place(|| self.server.measure(at, parent.as_ref())).map(Response::new)
    }

    async fn restore(
        &self,
        request: Request<proto::RestoreRequest>,
    ) -> Answer<proto::RestoreResponse> {
        let proto::RestoreRequest { generation, shard, folder, reshapings } = request.into_inner();
        let reshapings = Wire::from_wire(reshapings)?;
        let task =
            self.server.restore(ShardRef::new(generation, shard), folder.into(), reshapings)?;
        Ok(Response::new(proto::RestoreResponse {
            done: task.await_outcome(MOMENT).await?.is_some(),
        }))
    }

    async fn pause(&self, request: Request<proto::PauseRequest>) -> Answer<proto::PauseResponse> {
        let proto::PauseRequest { generation, shard, serial } = request.into_inner();
        paused(block_in_place(|| self.server.pause(ShardRef::new(generation, shard), serial))?)
    }

    async fn align(&self, request: Request<proto::AlignRequest>) -> Answer<proto::PauseResponse> {
        let proto::AlignRequest { generation, shard, serial, steps } = request.into_inner();
        let (at, steps) = (ShardRef::new(generation, shard), steps_from_wire(&steps));
        let version = steps.count();
        block_in_place(|| self.server.align(at, serial, steps))?;
        let loaded = self.server.loaded(at)?;
        loaded.await_version(version, ALIGN_WAIT).await;
        paused(loaded.shard.applied())
    }

    async fn save(&self, request: Request<proto::SaveRequest>) -> Answer<proto::SaveResponse> {
        let proto::SaveRequest { generation, shard, serial, folder, parent, stay_paused } =
            request.into_inner();
        let [folder, parent] = [folder, parent].map(|path| (!path.is_empty()).then(|| path.into()));
        let order = SaveOrder { serial, folder, parent, stay_paused };
        block_in_place(|| self.server.save(ShardRef::new(generation, shard), order))?;
        Ok(Response::new(proto::SaveResponse {}))
    }

    async fn saved(&self, request: Request<proto::SavedRequest>) -> Answer<proto::SavedResponse> {
        let proto::SavedRequest { generation, shard, folder } = request.into_inner();
        let task = self.server.saving(ShardRef::new(generation, shard), folder.as_ref())?;
        let file = task.await_outcome(MOMENT).await?.to_wire();
        Ok(Response::new(proto::SavedResponse { file }))
    }

    async fn publish(
        &self,
        request: Request<proto::PublishRequest>,
    ) -> Answer<proto::PublishResponse> {
        let proto::PublishRequest { generation, shard, serial, tracks, file } =
            request.into_inner();
        let order =
            PublishRequest { serial, tracks, file: (!file.is_empty()).then(|| file.into()) };
        let file = match block_in_place(|| {
            self.server.publish(ShardRef::new(generation, shard), order)
        })? {
            Some(task) => task.await_outcome(MOMENT).await?.to_wire(),
            None => None,
        };
        Ok(Response::new(proto::PublishResponse { file }))
    }

    async fn write(&self, request: Request<proto::WriteRequest>) -> Answer<proto::WriteResponse> {
        let request = request.into_inner();
        self.server.check_addressee(request.server)?;
        let (loaded, mut payload) = (
            self.server.loaded(ShardRef::new(request.generation, request.shard))?,
            Payload::default(),
        );
        payload.add(&request.chunk.unwrap_or_default())?;
        match request.target.ok_or(Refusal::Malformed("the write has no target"))? {
            write_request::Target::DenseOffset(at) => {
                loaded.shard.write_dense(at as usize, &payload.values)?
            }
            write_request::Target::Table(table) => {
                loaded.headroom.check(&loaded.shard)?;
                loaded.shard.write_rows(table as usize, &payload)?
            }
        }
        Ok(Response::new(proto::WriteResponse {}))
    }

    async fn read(&self, request: Request<proto::ReadRequest>) -> Answer<Self::ReadStream> {
        let request = request.into_inner();
        let shard = &self.server.loaded(ShardRef::new(request.generation, request.shard))?.shard;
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

    async fn export_rows(
        &self,
        request: Request<proto::ExportRowsRequest>,
    ) -> Answer<proto::ExportRowsResponse> {
        let proto::ExportRowsRequest { generation, shard, table, partitions, file } =
            request.into_inner();
        let rows = (table as usize, Wire::from_wire(partitions)?);
        let task = self.server.export_rows(ShardRef::new(generation, shard), rows, file.into())?;
        let outcome = task.await_outcome(MOMENT).await?;
        let done = outcome.is_some();
        Ok(Response::new(proto::ExportRowsResponse { done, file: outcome.flatten().to_wire() }))
    }

    async fn advance(
        &self,
        request: Request<proto::AdvanceRequest>,
    ) -> Answer<proto::AdvanceResponse> {
        let proto::AdvanceRequest { generation, shard, limit, rate_scale } = request.into_inner();
        block_in_place(|| {
            self.server.advance(ShardRef::new(generation, shard), limit, rate_scale)
        })?;
        tracing::debug!(limit, rate_scale, "advanced");
        // The master advances only the copies that are in use, so this one is filled.
        gradhive_process::pod::note_holding();
        Ok(Response::new(proto::AdvanceResponse {}))
    }

    async fn observe(
        &self,
        request: Request<proto::ObserveRequest>,
    ) -> Answer<proto::ObserveResponse> {
        let request = request.into_inner();
        let loaded = self.server.loaded(ShardRef::new(request.generation, request.shard))?;
        loaded.await_version(request.await_version, MOMENT).await;
        block_in_place(|| self.server.observe(ShardRef::new(request.generation, request.shard)))
            .map(Response::new)
    }

    async fn regroup(
        &self,
        request: Request<proto::RegroupRequest>,
    ) -> Answer<proto::RegroupResponse> {
        let regroup =
            self.regroup.as_ref().ok_or(Refusal::Malformed("it is a server, not a worker"))?;
        regroup(request.into_inner()).await.map(|()| Response::new(proto::RegroupResponse {}))
    }

    async fn copy(&self, request: Request<proto::CopyRequest>) -> Answer<Self::CopyStream> {
        let mut messages = send_copy(self.server.clone(), request.into_inner())?;
        // A whole partition is read at once.
        let messages = std::iter::from_fn(move || block_in_place(|| messages.next()));
        Ok(Response::new(stream::iter(messages).boxed()))
    }

    async fn ping(&self, request: Request<proto::PingRequest>) -> Answer<proto::ServerState> {
        let (ping, state) = (request.into_inner(), self.presence.state());
        if !ping.from_worker {
            self.presence.hear(ping.job_ended || ping.dismissed == state.incarnation);
        }
        let rows = self.server.copies().iter().flat_map(|own| own.shard.table_rows()).sum();
        Ok(Response::new(proto::ServerState { rows, ..state }))
    }
}
