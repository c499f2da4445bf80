//! One step of an all-reduce, as each replica takes it.
//!
//! Of N replicas, each takes every lane's push for one Nth of the model, and adds them in lane order.
//! Each then gathers the other sums, and applies the whole. So a worker sends under two models a step.
//!
//! A replica changes only by whole steps, so a death needs no confirmations to be safe: the group
//! goes on from whichever is furthest. And it adds up a step only once it has applied the last, so
//! none is more than one step behind, and only the last two sums can be asked for.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{join, join_all};
use gradhive_core::settings::Precision;
use gradhive_core::{Error, ServerId};
use gradhive_model::internal::{Floats, dense_share};
use gradhive_rpc::proto::Chunk;
use gradhive_rpc::proto::exchange_request::Header;
use gradhive_rpc::proto::exchange_response::{self, Outcome};
use gradhive_rpc::{Servers, ShardConfig, Values};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use tonic::Code;

use super::Trouble;
use crate::exchange::{INLINE_VALUES, PULL_WAIT};
use crate::lanes::Lanes;
use crate::service::Service;
use crate::{Confirmation, Exchange, Push, Received, Refusal, Shard};

/// Between tries, while this replica is paused or another is in another generation.
const PAUSED: Duration = Duration::from_millis(2);
const OUT_OF_STEP: Duration = Duration::from_millis(50);

/// The part of each gradient that one replica adds up.
pub(super) struct Slice {
    /// As if each replica were a server with that share.
    pub config: ShardConfig,
    lanes: Mutex<Lanes<Push>>,
    pushed: Notify,
    /// Of an even step and an odd one.
    sums: watch::Sender<[Option<(u64, Chunk)>; 2]>,
}

impl Slice {
    pub(super) fn new(shard: &Shard, rank: ServerId, replicas: u32) -> Self {
        let config = ShardConfig { server: rank, servers: replicas, ..shard.config().clone() };
        let lanes = Lanes::new(config.plan, 0, shard.version()).into();
        Self { config, lanes, pushed: Notify::new(), sums: Default::default() }
    }

    /// Holds a push that began to arrive at `start`.
    pub(super) fn accept(
        &self,
        header: Header,
        received: Received,
        start: Instant,
    ) -> Result<exchange_response::Header, Refusal> {
        let push = Exchange::new(header, received, &self.config)?.push;
        let push = push.ok_or(Refusal::Malformed("a replica takes only pushes and gathers"))?;
        let confirmation = Confirmation { lane: push.lane, until: push.step + 1 };
        self.lanes.lock().accept(Some((push.step, push.lane, push)), &[confirmation])?;
        self.pushed.notify_one();
        let push_us = start.elapsed().as_micros() as u64;
        Ok(exchange_response::Header {
            outcome: Outcome::Done.into(),
            push_us,
            ..Default::default()
        })
    }

    /// Waits for the sum of `step`, for as long as one call may.
    pub(super) async fn await_sum(&self, step: u64) -> (exchange_response::Header, Option<Chunk>) {
        let find = |sums: &[Option<(u64, Chunk)>; 2]| {
            sums[step as usize % 2]
                .as_ref()
                .filter(|(own, _)| *own == step)
                .map(|(_, sum)| sum.clone())
        };
        let mut sums = self.sums.subscribe();
        let _ = timeout(PULL_WAIT, sums.wait_for(|sums| find(sums).is_some())).await;
        let sum = find(&sums.borrow());
        let outcome = if sum.is_some() { Outcome::Done } else { Outcome::NotYet };
        (exchange_response::Header { outcome: outcome.into(), ..Default::default() }, sum)
    }

    pub(super) fn held_lanes(&self) -> Vec<u32> {
        self.lanes.lock().pushed()
    }

    async fn await_pushes(&self) -> Vec<Push> {
        loop {
            if let Some(pushes) = self.lanes.lock().take_step() {
                return pushes;
            }
            self.pushed.notified().await;
        }
    }
}

/// Takes step after step, until the plan or the generation ends.
pub(super) async fn run(
    service: Arc<Service>,
    slice: Arc<Slice>,
    peers: Servers,
    trouble: Trouble,
) {
    let (generation, rank, replicas) =
        (peers.generation().0, slice.config.server, slice.config.servers);
    let Ok(loaded) = service.loaded(generation) else { return };
    let mut gradient = vec![0.0; loaded.shard.dense_values()];
    let (len, is_large) = (gradient.len(), gradient.len() > INLINE_VALUES);
    let share = move |rank| dense_share(len, rank, replicas);
    let others = Vec::from_iter((0..replicas).map(ServerId).filter(|&other| other != rank));
    for step in loaded.shard.version()..slice.config.plan.steps() {
        let own = async {
            let pushes = slice.await_pushes().await;
            let sum = Floats::new(heavy(is_large, || loaded.shard.reduce(&pushes, share(rank))));
            let chunk = Chunk::of_values(sum.clone(), Precision::Float32);
            slice.sums.send_modify(|sums| sums[step as usize % 2] = Some((step, chunk)));
            (pushes, sum)
        };
        let theirs = join_all(
            others.iter().map(|&other| gather((&peers, &trouble), other, step, share(other).len())),
        );
        let ((pushes, own), theirs) = join(own, theirs).await;
        trouble.send_if_modified(|known| known.take().is_some());
        gradient[share(rank)].copy_from_slice(&own);
        others
            .iter()
            .zip(theirs)
            .for_each(|(&other, mut sum)| sum.take(&mut gradient[share(other)]));
        loop {
            // Within the generation, so that the version that the next one finds is the last.
            let apply = || {
                service
                    .within(generation, |loaded| Ok(loaded.shard.apply_reduced(&pushes, &gradient)))
            };
            match heavy(is_large, apply) {
                Ok(Ok(())) => break loaded.announce(),
                Ok(Err(_)) => sleep(PAUSED).await,
                Err(_) => return,
            }
        }
    }
}

/// Lets another thread answer calls during `work`, if that is long.
fn heavy<T>(is_large: bool, work: impl FnOnce() -> T) -> T {
    if is_large { tokio::task::block_in_place(work) } else { work() }
}

/// Never gives up: only the master can end a group, and it may be away for minutes.
async fn gather(
    (peers, trouble): (&Servers, &Trouble),
    rank: ServerId,
    step: u64,
    len: usize,
) -> Values {
    loop {
        let header = Header { gather: Some(step), ..Header::default() };
        let error = match peers.exchange(rank, header, Vec::new(), len).await {
            Ok(reply) if reply.header.outcome() != Outcome::Done => continue,
            Ok(reply) if reply.values.count() == len => return reply.values,
            Ok(reply) => Some(Error::failed(format!(
                "a worker sent {} values, not {len}",
                reply.values.count()
            ))),
            // It has yet to be given this generation, or this replica will be given the next.
            Err(error)
                if matches!(error.code(), Some(Code::Aborted | Code::FailedPrecondition)) =>
            {
                None
            }
            Err(error) => Some(Error::failed(error)),
        };
        if error.is_some() {
            trouble.send_replace(error);
        }
        sleep(OUT_OF_STEP).await;
    }
}
