//! A worker's exchange with a server or a replica, from its first message to its answer.
//!
//! It takes three steps, none of which waits: [`Recipient::of`], [`Recipient::accept`] and
//! [`Accepted::reply`]. The functions at the end of this file add the socket and the waiting.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gradhive_core::{Generation, ShardRef};
use gradhive_model::spec::ShardConfig;
use gradhive_rpc::proto::exchange_request::Header;
use gradhive_rpc::proto::exchange_response::{self, Outcome};
use gradhive_rpc::proto::{Chunk, ExchangeRequest};
use gradhive_rpc::{Inbound, Outbound, Reply, Values};
use tonic::Status;

use crate::allreduce::Slice;
use crate::loaded::Loaded;
use crate::received::Received;
use crate::refusal::{Refusal, require};
use crate::request::{Pull, Timing};
use crate::server::Server;
use crate::shard::Readiness;

/// Well inside the caller's deadline.
const PULL_WAIT: Duration = Duration::from_secs(10);
/// Work on more values than this would keep other calls and keep-alives waiting.
pub(crate) const INLINE_VALUES: usize = 1 << 22;

/// The part of a holder that an exchange is for.
enum Recipient {
    /// A server's shard, or the whole model in a replica, which answers its own worker's pulls.
    Shard(Arc<Loaded>),
    /// A replica's slice, which takes the pushes and gathers of an all-reduce.
    Slice(Arc<Slice>),
}

impl Recipient {
    /// Refuses an exchange of another generation, or one that is meant for another holder.
    fn of(server: &Server, header: &Header) -> Result<Self, Status> {
        let generation = Generation(header.generation);
        if server.is_replica() && (header.push.is_some() || header.gather.is_some()) {
            let slice = server.slice(generation)?;
            require(header.server == slice.config.server.0, "it has another rank")?;
            return Ok(Self::Slice(slice));
        }
        server.check_addressee(header.server)?;
        let loaded = server.loaded(ShardRef::new(header.generation, header.shard))?;
        header.push.iter().try_for_each(|push| loaded.headroom.admit(&loaded.shard, &push.rows))?;
        Ok(Self::Shard(loaded))
    }

    /// What the exchange's values must fit.
    fn config(&self) -> &ShardConfig {
        match self {
            Self::Shard(loaded) => loaded.shard.config(),
            Self::Slice(slice) => &slice.config,
        }
    }

    /// Takes the push and the confirmations, unless their generation has ended while they arrived.
    fn accept(
        self,
        server: &Server,
        header: Header,
        mut received: Received,
    ) -> Result<Accepted, Status> {
        let (at, mut staleness) = (ShardRef::new(header.generation, header.shard), None);
        let asked = match (self, header.gather) {
            (Self::Shard(found), _) => server.within(at, |loaded| {
                if !Arc::ptr_eq(loaded, &found) {
                    return Err(Status::aborted("another model was loaded during the call"));
                }
                if !loaded.recall_ids(&header, &mut received)? {
                    return Ok(Asked::WithUnknownTicket);
                }
                let pull;
                (pull, staleness) = loaded.accept(header, received)?;
                Ok(Asked::Pull(found, pull))
            })?,
            (Self::Slice(slice), Some(step)) => Asked::Gather(slice, step),
            (Self::Slice(slice), None) => {
                slice.accept(header, received).map(|()| Asked::Nothing)?
            }
        };
        Ok(Accepted { asked, staleness })
    }
}

/// An exchange that has only to be answered.
pub struct Accepted {
    asked: Asked,
    /// Of the asynchronous push that it applied.
    staleness: Option<u64>,
}

/// What is left of it to answer.
enum Asked {
    Pull(Arc<Loaded>, Option<Pull>),
    /// The slice's sum of this step.
    Gather(Arc<Slice>, u64),
    Nothing,
    /// None of it was taken, since the server lacks its ids.
    WithUnknownTicket,
}

impl Accepted {
    /// Takes an exchange whose `chunks` are all at hand.
    pub fn whole(server: &Server, header: Header, chunks: Vec<Chunk>) -> Result<Self, Status> {
        let recipient = Recipient::of(server, &header)?;
        let received = Received::of_chunks(&header, recipient.config(), chunks)?;
        recipient.accept(server, header, received)
    }

    /// Its reply in one piece.
    pub fn whole_reply(self) -> Result<Reply, Status> {
        let ((header, mut chunks), mut values) = (self.reply(), Values::default());
        chunks.try_for_each(|chunk| values.add(chunk?))?;
        Ok(Reply { header, values, transfer: Duration::ZERO })
    }

    /// Its reply as things stand, which may be that what it asks for isn't there yet.
    fn reply(
        self,
    ) -> (exchange_response::Header, Box<dyn Iterator<Item = Result<Chunk, Status>> + Send>) {
        let (outcome, sum) = match self.asked {
            Asked::Pull(loaded, pull) => {
                let (header, chunks) = loaded.reply(pull);
                let header = exchange_response::Header { staleness: self.staleness, ..header };
                return (header, Box::new(chunks));
            }
            Asked::Gather(slice, step) => match slice.sum(step) {
                None => (Outcome::NotYet, None),
                sum => (Outcome::Done, sum),
            },
            Asked::Nothing => (Outcome::Done, None),
            Asked::WithUnknownTicket => (Outcome::UnknownTicket, None),
        };
        let header = exchange_response::Header { outcome: outcome.into(), ..Default::default() };
        (header, Box::new(sum.into_iter().map(Ok)))
    }

    /// Waits a while for what it asks for, and returns how long that took.
    async fn wait(&self) -> Duration {
        match &self.asked {
            // An early pull is of no use later. It lets the answer before it leave first, which a
            // worker is waiting for.
            Asked::Pull(_, Some(Pull { timing: Timing::Early, .. })) => {
                timed(tokio::task::yield_now()).await
            }
            Asked::Pull(loaded, Some(pull)) => {
                match loaded.shard.readiness(pull, loaded.shard.version()) {
                    Readiness::Needs(version) => {
                        timed(loaded.await_version(version, PULL_WAIT)).await
                    }
                    Readiness::Ready | Readiness::Past => Duration::ZERO,
                }
            }
            Asked::Gather(slice, step) => timed(slice.await_sum(*step, PULL_WAIT)).await,
            Asked::Pull(_, None) | Asked::Nothing | Asked::WithUnknownTicket => Duration::ZERO,
        }
    }
}

/// Answers an exchange that comes over a socket.
pub(crate) async fn exchange(
    server: Arc<Server>,
    messages: &mut Inbound,
) -> Result<Outbound, Status> {
    let start = Instant::now();
    gradhive_process::advise_huge_pages();
    let ExchangeRequest { header, chunk, .. } = messages.next().await?.unwrap_or_default();
    let header = header.ok_or(Refusal::Malformed("the first message has no header"))?;
    let recipient = Recipient::of(&server, &header)?;
    let mut received = Received::new(&header, recipient.config())?;
    received.add(chunk.unwrap_or_default())?;
    while let Some(ExchangeRequest { chunk, .. }) = messages.next().await? {
        received.add(chunk.unwrap_or_default())?;
    }

    let (mut waited, mut is_large) = (Duration::ZERO, false);
    if let Recipient::Shard(loaded) = &recipient {
        waited = timed(loaded.await_room()).await;
        // It may complete a step of all the lanes.
        let lanes = recipient.config().plan.lanes as usize;
        is_large = received.value_count().max(loaded.shard.dense_values()) * lanes > INLINE_VALUES;
    }
    let accept = || recipient.accept(&server, header, received);
    let accepted = if is_large { tokio::task::block_in_place(accept) } else { accept() }?;
    let pushed = start.elapsed() - waited;
    waited += accepted.wait().await;
    let (header, chunks) = accepted.reply();
    Ok(Outbound::new(&with_times(header, pushed, waited), chunks))
}

/// Answers a worker's exchange with its own replica, with no socket between.
pub(crate) async fn exchange_locally(
    server: &Server,
    header: Header,
    chunks: Vec<Chunk>,
) -> Result<Reply, Status> {
    let start = Instant::now();
    let accepted = Accepted::whole(server, header, chunks)?;
    let (pushed, waited) = (start.elapsed(), accepted.wait().await);
    let reply = accepted.whole_reply()?;
    Ok(Reply { header: with_times(reply.header, pushed, waited), ..reply })
}

fn with_times(
    header: exchange_response::Header,
    pushed: Duration,
    waited: Duration,
) -> exchange_response::Header {
    let [push_us, wait_us] = [pushed, waited].map(|time| time.as_micros() as u64);
    exchange_response::Header { push_us, wait_us, ..header }
}

async fn timed(wait: impl Future<Output = ()>) -> Duration {
    let start = Instant::now();
    wait.await;
    start.elapsed()
}
