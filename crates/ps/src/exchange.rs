//! A worker's exchange, from its first message to its answer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gradhive_model::internal::dense_share;
use gradhive_rpc::proto::exchange_response::{self, Outcome};
use gradhive_rpc::proto::{Chunk, ExchangeRequest, exchange_request};
use gradhive_rpc::{Inbound, Outbound, Payload, ShardConfig};
use tonic::Status;

use crate::loaded::Loaded;
use crate::request::require;
use crate::service::Service;
use crate::{Exchange, Pull, Readiness, Reading, Refusal};

/// Well inside the caller's deadline.
pub(crate) const PULL_WAIT: Duration = Duration::from_secs(10);
/// Work on more values than this would keep other calls and keep-alives waiting.
pub(crate) const INLINE_VALUES: usize = 1 << 22;

pub(crate) async fn exchange(
    service: Arc<Service>,
    messages: &mut Inbound,
) -> Result<Outbound, Status> {
    let start = Instant::now();
    gradhive_launch::advise_huge_pages();
    let (header, chunk) = begin(messages).await?;
    service.check_addressee(header.server)?;
    let loaded = service.loaded(header.generation)?;
    let shard = &loaded.shard;
    let payload = receive(shard.config(), &header, chunk, messages).await?;

    let waited = timed(loaded.await_room()).await;
    let is_large = payload.values.len().max(shard.dense_values()) > INLINE_VALUES;
    let accept = || {
        let Exchange { push, confirmations, pull } =
            Exchange::new(header, payload, shard.config())?;
        shard.accept(push, &confirmations).map(|()| pull)
    };
    let pull = if is_large { tokio::task::block_in_place(accept) } else { accept() }?;
    loaded.announce();
    let (header, chunks) = answer(&loaded, pull, (start.elapsed() - waited, waited)).await;
    Ok(Outbound::new(&header, chunks))
}

pub(crate) async fn begin(
    messages: &mut Inbound,
) -> Result<(exchange_request::Header, Option<Chunk>), Status> {
    let ExchangeRequest { header, chunk, .. } = messages.next().await?.unwrap_or_default();
    Ok((header.ok_or(Refusal::Malformed("the first message has no header"))?, chunk))
}

/// Waits for what `pull` needs. The call has `pushed` and `waited` for so long already.
pub(crate) async fn answer(
    loaded: &Arc<Loaded>,
    pull: Option<Pull>,
    (pushed, mut waited): (Duration, Duration),
) -> (exchange_response::Header, impl Iterator<Item = Result<Chunk, Status>> + use<>) {
    let shard = &loaded.shard;
    let readiness = |version| pull.as_ref().map(|pull| shard.readiness(pull, version));
    if let Some(Readiness::Needs(version)) = readiness(shard.version()) {
        waited += timed(loaded.await_version(version, PULL_WAIT)).await;
    }
    let version = shard.version();
    let outcome = match readiness(version) {
        None | Some(Readiness::Ready) => Outcome::Done,
        Some(Readiness::Past) => Outcome::Past,
        Some(Readiness::Needs(_)) => Outcome::NotYet,
    };
    let header = exchange_response::Header {
        outcome: outcome.into(),
        version,
        rate_scale: shard.rate_scale(),
        applied: pull.as_ref().is_some_and(|pull| !pull.evaluation && shard.has_applied(pull.step)),
        push_us: pushed.as_micros() as u64,
        wait_us: waited.as_micros() as u64,
    };
    let pull = pull.filter(|_| outcome == Outcome::Done);
    (header, pull.map(|pull| chunks(loaded, pull)).into_iter().flatten())
}

async fn timed(wait: impl Future<Output = ()>) -> Duration {
    let start = Instant::now();
    wait.await;
    start.elapsed()
}

pub(crate) async fn receive(
    config: &ShardConfig,
    header: &exchange_request::Header,
    first: Option<Chunk>,
    messages: &mut Inbound,
) -> Result<Payload, Status> {
    // Beyond the dense share, memory grows with what arrives, not with what the header claims.
    let (ids, values) = Exchange::payload_size(header, config)?;
    let dense = dense_share(config.spec.dense_len(), config.server, config.servers).len();
    let mut payload = Payload {
        ids: Vec::with_capacity(ids.min(INLINE_VALUES)),
        values: Vec::with_capacity(values.min(dense + INLINE_VALUES)),
    };
    let mut next = Some(first.unwrap_or_default());
    while let Some(chunk) = next {
        payload.add(&chunk)?;
        drop(chunk);
        require(
            payload.ids.len() <= ids && payload.values.len() <= values,
            "the payload is too long",
        )?;
        next = messages.next().await?.map(|more: ExchangeRequest| more.chunk.unwrap_or_default());
    }
    Ok(payload)
}

/// A worker that has stopped reading doesn't keep a replaced model in memory.
fn chunks(loaded: &Arc<Loaded>, pull: Pull) -> impl Iterator<Item = Result<Chunk, Status>> + use<> {
    let (mut reading, loaded) = (Reading::new(pull, &loaded.shard), Arc::downgrade(loaded));
    std::iter::from_fn(move || match loaded.upgrade() {
        Some(loaded) => reading.next(&loaded.shard).map(Ok),
        None => Some(Err(Status::aborted("another model was loaded during the pull"))),
    })
}
