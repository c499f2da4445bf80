//! Sends a worker's requests to the servers, and keeps track of how those calls fare.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{Either, join_all, try_join_all};
use gradhive_core::ServerId;
use gradhive_ps::Replica;
use gradhive_rpc::proto::PingRequest;
use gradhive_rpc::{CallError, Reply, ServerClient, Servers};
use parking_lot::Mutex;

use crate::router::{Destination, ServerRequest};

/// The master is told of a server once every call to it has failed for this long.
const UNREACHABLE_AFTER: Duration = Duration::from_secs(1);
const PING_INTERVAL: Duration = Duration::from_millis(250);
const PING_DEADLINE: Duration = Duration::from_secs(2);

/// What the heartbeat says of the calls to the servers.
#[derive(Clone, Default)]
pub(crate) struct LinkStatus {
    /// By server id: the seconds that all calls took, without their waits for other workers.
    seconds: Arc<Mutex<Vec<f64>>>,
    /// Those of the present generation, unless they are other workers.
    servers: Arc<Mutex<Option<Servers>>>,
}

impl LinkStatus {
    pub(crate) fn seconds(&self) -> Vec<f64> {
        self.seconds.lock().clone()
    }

    /// The ids of the servers that calls have been failing to reach.
    pub(crate) fn unreachable(&self) -> Vec<u32> {
        let servers = self.servers.lock();
        let peers = servers.iter().flat_map(Servers::iter);
        let lost = peers.filter(|(_, peer)| peer.failing_for() >= Some(UNREACHABLE_AFTER));
        lost.map(|(id, _)| id.0).collect()
    }

    /// Pings each server whose last call failed. The master gives no work to a worker that can't reach
    /// one, so nothing else would show that the link is back.
    pub(crate) async fn keep_testing(&self) -> Infallible {
        let request = PingRequest { from_worker: true, ..PingRequest::default() };
        let attempt = |mut client: ServerClient| async move { client.ping(request).await };
        loop {
            tokio::time::sleep(PING_INTERVAL).await;
            let failing = {
                let servers = self.servers.lock();
                let peers = servers.iter().flat_map(Servers::iter).map(|(_, peer)| peer);
                let failing = peers.filter(|peer| peer.failing_for().is_some());
                Vec::from_iter(failing.map(|peer| peer.retried_for(Duration::ZERO)))
            };
            join_all(failing.iter().map(|peer| peer.call(PING_DEADLINE, attempt))).await;
        }
    }

    async fn time(
        self,
        server: ServerId,
        call: impl Future<Output = Result<Reply, CallError>>,
    ) -> Result<Reply, CallError> {
        let (start, place) = (Instant::now(), server.0 as usize);
        let reply = call.await?;
        let own = start.elapsed().saturating_sub(Duration::from_micros(reply.header.wait_us));
        let mut all = self.seconds.lock();
        if all.len() <= place {
            all.resize(place + 1, 0.0);
        }
        all[place] += own.as_secs_f64();
        Ok(reply)
    }
}

/// The connections of one generation.
pub(crate) struct Link {
    pub servers: Servers,
    /// In an all-reduce job, the worker's own copy of the model, which is called with no socket.
    replica: Option<Replica>,
    status: LinkStatus,
}

impl Link {
    pub(crate) fn new(servers: Servers, replica: Option<Replica>, status: LinkStatus) -> Self {
        *status.servers.lock() = replica.is_none().then(|| servers.clone());
        Self { servers, replica, status }
    }

    /// Makes all of `requests` at once, and gives their replies in order.
    pub(crate) fn send(
        &self,
        requests: Vec<ServerRequest>,
    ) -> impl Future<Output = Result<Vec<Reply>, CallError>> + use<> {
        let own_rank = self.replica.as_ref().and_then(|own| own.rank(self.servers.generation()));
        try_join_all(requests.into_iter().map(
            |ServerRequest { to, header, chunks, reply_values }| {
                let server = ServerId(header.server);
                let is_own = to == Destination::OwnCopy || own_rank == Some(server);
                let call = match self.replica.as_ref().filter(|_| is_own) {
                    Some(replica) => Either::Left(replica.clone().exchange(header, chunks)),
                    None => {
                        Either::Right(self.servers.exchange(server, header, chunks, reply_values))
                    }
                };
                self.status.clone().time(server, call)
            },
        ))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        *self.status.servers.lock() = None;
    }
}
