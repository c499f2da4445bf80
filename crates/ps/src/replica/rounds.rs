//! Drives a copy's [`Round`]s: waits for pushes, and fetches the other slices' sums.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join, join_all};
use gradhive_core::{Error, ServerId, ShardRef};
use gradhive_rpc::proto::exchange_request::Header;
use gradhive_rpc::proto::exchange_response::Outcome;
use gradhive_rpc::{Servers, Values};
use tokio::time::sleep;
use tonic::Code;

use super::Trouble;
use crate::allreduce::{Round, Slice};
use crate::exchange::INLINE_VALUES;
use crate::server::Server;

/// Between tries, while this copy is paused or another is in another generation.
const PAUSED: Duration = Duration::from_millis(2);
const OUT_OF_STEP: Duration = Duration::from_millis(50);

/// Takes step after step, until the plan or the generation ends.
pub(super) async fn run(server: Arc<Server>, slice: Arc<Slice>, peers: Servers, trouble: Trouble) {
    let generation = peers.generation();
    let Ok(loaded) = server.loaded(ShardRef::first(generation)) else { return };
    let (mut round, is_large) =
        (Round::new(&slice, &loaded.shard), loaded.shard.dense_values() > INLINE_VALUES);
    while round.step() < slice.config.plan.steps() {
        let (step, missing) = (round.step(), round.missing(&slice));
        let theirs = missing.iter().map(|&(rank, len)| gather((&peers, &trouble), rank, step, len));
        let own = async {
            while !heavy(is_large, || round.reduce(&slice, &loaded.shard)) {
                slice.pushed.notified().await;
            }
        };
        let ((), sums) = join(own, join_all(theirs)).await;
        trouble.send_if_modified(|known| known.take().is_some());
        missing.iter().zip(sums).for_each(|(&(rank, _), sum)| round.add(&slice, rank, sum));
        loop {
            match heavy(is_large, || server.apply_round(generation, &mut round)) {
                Ok(true) => break,
                Ok(false) => sleep(PAUSED).await,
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
        let answer = peers.exchange(rank, (header, Vec::new()), len, None).await;
        let error = match answer.map(|(reply, _)| reply) {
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
