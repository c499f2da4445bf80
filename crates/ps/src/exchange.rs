//! A worker's exchange, from its first message to its answer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gradhive_core::Generation;
use gradhive_model::spec::ShardConfig;
use gradhive_rpc::proto::exchange_response;
use gradhive_rpc::proto::{Chunk, ExchangeRequest, exchange_request};
use gradhive_rpc::{Inbound, Outbound};
use tonic::Status;

use crate::loaded::Loaded;
use crate::received::Received;
use crate::refusal::Refusal;
use crate::request::Pull;
use crate::server::Server;
use crate::shard::Readiness;

/// Well inside the caller's deadline.
pub(crate) const PULL_WAIT: Duration = Duration::from_secs(10);
/// Work on more values than this would keep other calls and keep-alives waiting.
pub(crate) const INLINE_VALUES: usize = 1 << 22;

pub(crate) async fn exchange(
    server: Arc<Server>,
    messages: &mut Inbound,
) -> Result<Outbound, Status> {
    let start = Instant::now();
    gradhive_process::advise_huge_pages();
    let (header, chunk) = begin(messages).await?;
    server.check_addressee(header.server)?;
    let loaded = server.loaded(Generation(header.generation))?;
    let shard = &loaded.shard;
    let received = receive(shard.config(), &header, chunk, messages).await?;

    header.push.iter().try_for_each(|push| loaded.headroom.admit(shard, &push.rows))?;
    let waited = timed(loaded.await_room()).await;
    // It may complete a step of all the lanes.
    let lanes = shard.config().plan.lanes as usize;
    let is_large = received.value_count().max(shard.dense_values()) * lanes > INLINE_VALUES;
    let accept = || loaded.accept(header, received);
    let pull = if is_large { tokio::task::block_in_place(accept) } else { accept() }?;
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
    let readiness = pull.as_ref().map(|pull| loaded.shard.readiness(pull, loaded.shard.version()));
    if let Some(Readiness::Needs(version)) = readiness {
        waited += timed(loaded.await_version(version, PULL_WAIT)).await;
    }
    let (header, chunks) = loaded.reply(pull);
    let [push_us, wait_us] = [pushed, waited].map(|time| time.as_micros() as u64);
    (exchange_response::Header { push_us, wait_us, ..header }, chunks)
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
) -> Result<Received, Status> {
    let mut received = Received::new(header, config)?;
    received.add(first.unwrap_or_default())?;
    while let Some(ExchangeRequest { chunk, .. }) = messages.next().await? {
        received.add(chunk.unwrap_or_default())?;
    }
    Ok(received)
}
