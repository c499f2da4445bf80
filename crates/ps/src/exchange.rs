//! A worker's exchange, from its first message to its answer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gradhive_rpc::proto::exchange_response::{self, Outcome};
use gradhive_rpc::proto::{Chunk, ExchangeRequest, exchange_request};
use gradhive_rpc::{Inbound, Outbound, ShardConfig};
use tonic::Status;

use crate::loaded::Loaded;
use crate::service::Service;
use crate::{Exchange, Pull, Readiness, Reading, Received, Refusal, Shard};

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
    let received = receive(shard.config(), &header, chunk, messages).await?;

    let waited = timed(loaded.await_room()).await;
    // It may complete a step of all the lanes.
    let lanes = shard.config().plan.lanes as usize;
    let is_large = received.value_count().max(shard.dense_values()) * lanes > INLINE_VALUES;
    let accept = || {
        let Exchange { push, confirmations, pull } =
            Exchange::new(header, received, shard.config())?;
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
    let scored = pull.as_ref().filter(|pull| pull.evaluation && outcome == Outcome::Done);
    let header = exchange_response::Header {
        outcome: outcome.into(),
        version,
        rate_scale: shard.rate_scale(),
        applied: pull.as_ref().is_some_and(|pull| !pull.evaluation && shard.has_applied(pull.step)),
        push_us: pushed.as_micros() as u64,
        wait_us: waited.as_micros() as u64,
        stored: scored.map(|pull| stored(shard, pull)).unwrap_or_default(),
    };
    let pull = pull.filter(|_| outcome == Outcome::Done);
    (header, pull.map(|pull| chunks(loaded, pull)).into_iter().flatten())
}

/// Whether each id of `pull` has a row.
fn stored(shard: &Shard, pull: &Pull) -> Vec<bool> {
    let mut all = Vec::with_capacity(pull.ids.len());
    for (table, &rows) in shard.tables().iter().zip(&pull.rows) {
        let start = all.len();
        all.extend(table.stored(&pull.ids[start..start + rows as usize]));
    }
    all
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

/// A worker that has stopped reading doesn't keep a replaced model in memory.
fn chunks(loaded: &Arc<Loaded>, pull: Pull) -> impl Iterator<Item = Result<Chunk, Status>> + use<> {
    let (mut reading, loaded) = (Reading::new(pull, &loaded.shard), Arc::downgrade(loaded));
    std::iter::from_fn(move || match loaded.upgrade() {
        Some(loaded) => reading.next(&loaded.shard).map(Ok),
        None => Some(Err(Status::aborted("another model was loaded during the pull"))),
    })
}
