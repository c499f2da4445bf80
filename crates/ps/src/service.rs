//! The gRPC face of a [`Shard`]: generations, chunks and waiting.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream;
use gradhive_core::{Generation, ServerId};
use gradhive_rpc::proto::exchange_response::{Header, Outcome};
use gradhive_rpc::proto::parameter_server_server::ParameterServer;
use gradhive_rpc::proto::{self, read_request, write_request};
use gradhive_rpc::{Payload, ShardConfig, from_json};
use parking_lot::RwLock;
use tokio::sync::watch;
use tonic::{Request, Response, Status, Streaming};

use crate::request::require;
use crate::role::Contact;
use crate::{Exchange, Pull, Readiness, Refusal, Shard};

/// Well inside the caller's deadline.
const PULL_WAIT: Duration = Duration::from_secs(10);
const OBSERVE_WAIT: Duration = Duration::from_millis(200);
/// Work on more values than this would keep other calls and keep-alives waiting.
const INLINE_VALUES: usize = 1 << 22;

type Answer<T> = Result<Response<T>, Status>;
type Items<T> = stream::Iter<std::vec::IntoIter<Result<T, Status>>>;

struct Loaded {
    generation: Generation,
    shard: Shard,
    /// Follows the shard's, for those who wait.
    version: watch::Sender<u64>,
}

impl Loaded {
    async fn await_version(&self, wanted: u64, longest: Duration) {
        let mut versions = self.version.subscribe();
        let _ =
            tokio::time::timeout(longest, versions.wait_for(|&version| version >= wanted)).await;
    }

    async fn answer(&self, pull: Option<Pull>) -> (Header, Vec<f32>) {
        let readiness = |version| pull.as_ref().map(|pull| self.shard.readiness(pull, version));
        if let Some(Readiness::Needs(version)) = readiness(self.shard.totals().version) {
            self.await_version(version, PULL_WAIT).await;
        }
        let version = self.shard.totals().version;
        let (outcome, values) = match readiness(version).zip(pull.as_ref()) {
            None => (Outcome::Done, Vec::new()),
            Some((Readiness::Past, _)) => (Outcome::Past, Vec::new()),
            Some((Readiness::Needs(_), _)) => (Outcome::NotYet, Vec::new()),
            Some((Readiness::Ready, pull)) => {
                let size = self.shard.dense_values() + pull.ids.len();
                (Outcome::Done, work(size, || self.shard.pull(pull)))
            }
        };
        (Header { outcome: outcome.into(), version, rate_scale: self.shard.rate_scale() }, values)
    }
}

fn work<T>(values: usize, task: impl FnOnce() -> T) -> T {
    if values > INLINE_VALUES { tokio::task::block_in_place(task) } else { task() }
}

pub(crate) struct Service {
    id: ServerId,
    loaded: RwLock<Option<Arc<Loaded>>>,
    contact: watch::Sender<Contact>,
}

impl Service {
    pub(crate) fn new(id: ServerId, contact: watch::Sender<Contact>) -> Self {
        Self { id, loaded: RwLock::new(None), contact }
    }

    /// Equal shares of the dense vector could be swapped without any other check noticing.
    fn check_addressee(&self, addressee: u32) -> Result<(), Status> {
        if addressee == self.id.0 {
            return Ok(());
        }
        Err(Status::out_of_range(format!(
            "it has --ps-id {}, not {addressee}; list --ps-addrs in order of id",
            self.id
        )))
    }

    fn loaded(&self, generation: u64) -> Result<Arc<Loaded>, Status> {
        match self.loaded.read().as_ref() {
            Some(loaded) if loaded.generation.0 == generation => Ok(loaded.clone()),
            Some(loaded) => Err(other_generation(generation, loaded)),
            None => {
                Err(Status::failed_precondition("it holds no model: it is new, or was restarted"))
            }
        }
    }
}

fn other_generation(generation: u64, loaded: &Loaded) -> Status {
    Status::aborted(format!("the call is of generation {generation}, not {}", loaded.generation))
}

fn items<T>(items: impl Iterator<Item = T>) -> Answer<Items<T>> {
    Ok(Response::new(stream::iter(items.map(Ok).collect::<Vec<_>>())))
}

#[tonic::async_trait]
impl ParameterServer for Service {
    type ExchangeStream = Items<proto::ExchangeResponse>;
    type ReadStream = Items<proto::Chunk>;

    async fn exchange(
        &self,
        request: Request<Streaming<proto::ExchangeRequest>>,
    ) -> Answer<Self::ExchangeStream> {
        let mut messages = request.into_inner();
        let mut next = messages.message().await?;
        let header = next.as_mut().and_then(|first| first.header.take());
        let header = header.ok_or(Refusal::Malformed("the first message has no header"))?;
        self.check_addressee(header.server)?;
        let loaded = self.loaded(header.generation)?;
        let shard = &loaded.shard;

        // Memory grows with what arrives, not with what the header claims.
        let (ids, values) = Exchange::payload_size(&header, shard.config())?;
        let mut payload =
            Payload { ids: Vec::new(), values: Vec::with_capacity(values.min(INLINE_VALUES)) };
        while let Some(message) = next {
            payload.add(&message.chunk.unwrap_or_default())?;
            require(
                payload.ids.len() <= ids && payload.values.len() <= values,
                "the payload is too long",
            )?;
            next = messages.message().await?;
        }
        let pull = work(values.max(shard.dense_values()), || {
            let Exchange { push, confirmations, pull } =
                Exchange::new(header, payload, shard.config())?;
            shard.accept(push, &confirmations).map(|()| pull)
        })?;
        loaded.version.send_if_modified(|told| {
            let version = shard.totals().version;
            std::mem::replace(told, version) != version
        });

        let (header, values) = loaded.answer(pull).await;
        let mut header = Some(header);
        let chunks = Payload { ids: Vec::new(), values }.into_chunks().into_iter();
        items(
            chunks
                .map(|chunk| proto::ExchangeResponse { header: header.take(), chunk: Some(chunk) }),
        )
    }

    async fn load(&self, request: Request<proto::LoadRequest>) -> Answer<proto::LoadResponse> {
        let request = request.into_inner();
        let config: ShardConfig = from_json(&request.config_json)?;
        self.check_addressee(config.server.0)?;
        let mut slot = self.loaded.write();
        match slot.as_deref() {
            Some(old)
                if old.generation.0 == request.generation && *old.shard.config() == config => {}
            Some(old) if old.generation.0 >= request.generation => {
                return Err(other_generation(request.generation, old));
            }
            _ => {
                let (generation, shard) = (Generation(request.generation), Shard::new(config)?);
                tracing::info!(%generation, dense_values = shard.dense_values(), "loaded");
                *slot =
                    Some(Arc::new(Loaded { generation, shard, version: watch::Sender::new(0) }));
            }
        }
        Ok(Response::new(proto::LoadResponse {}))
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
        self.loaded(generation)?.shard.advance(limit, rate_scale)?;
        tracing::debug!(limit, rate_scale, "advanced");
        Ok(Response::new(proto::AdvanceResponse {}))
    }

    async fn observe(
        &self,
        request: Request<proto::ObserveRequest>,
    ) -> Answer<proto::ObserveResponse> {
        let request = request.into_inner();
        let loaded = self.loaded(request.generation)?;
        loaded.await_version(request.await_version, OBSERVE_WAIT).await;
        let totals = loaded.shard.totals();
        Ok(Response::new(proto::ObserveResponse {
            version: totals.version,
            records: totals.records,
            loss_sum: totals.loss,
            denominator_sum: totals.denominator,
            rows: loaded.shard.table_rows(),
        }))
    }

    async fn ping(&self, request: Request<proto::PingRequest>) -> Answer<proto::PingResponse> {
        Contact::note(&self.contact, request.into_inner().job_ended);
        Ok(Response::new(proto::PingResponse {}))
    }
}
