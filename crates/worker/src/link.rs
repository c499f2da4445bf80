//! Sends a worker's requests to the servers, and keeps track of how those calls fare.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{join_all, try_join_all};
use gradhive_core::ServerId;
use gradhive_core::settings::Settings;
use gradhive_ps::Replica;
use gradhive_rpc::proto::PingRequest;
use gradhive_rpc::proto::exchange_response::Outcome;
use gradhive_rpc::{CallError, Reply, ServerClient, Servers, UnreadReply};
use parking_lot::Mutex;

use crate::request::{Destination, ServerRequest};

/// The master is told of a server once every call to it has failed for this long.
const UNREACHABLE_AFTER: Duration = Duration::from_secs(1);
const PING_INTERVAL: Duration = Duration::from_millis(250);
const PING_DEADLINE: Duration = Duration::from_secs(2);

/// A request's reply, and that of any early pull which followed it.
pub(crate) type Answer = (Reply, Option<UnreadReply>);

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
        BTreeSet::from_iter(lost.map(|(id, _)| id.0)).into_iter().collect()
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
        &self,
        server: ServerId,
        call: impl Future<Output = Result<Answer, CallError>>,
    ) -> Result<Answer, CallError> {
        let (start, place) = (Instant::now(), server.0 as usize);
        let answer = call.await?;
        let own = start.elapsed().saturating_sub(Duration::from_micros(answer.0.header.wait_us));
        let mut all = self.seconds.lock();
        if all.len() <= place {
            all.resize(place + 1, 0.0);
        }
        all[place] += own.as_secs_f64();
        Ok(answer)
    }
}

/// The connections of one generation.
pub(crate) struct Link {
    pub servers: Servers,
    /// In an all-reduce job, the worker's own copy of the model, which is called with no socket.
    replica: Option<Replica>,
    status: LinkStatus,
    /// Whether a push is scaled by its staleness when it arrives, which each copy would find to be another.
    scales_on_arrival: bool,
}

impl Link {
    pub(crate) fn new(
        (servers, replica): (Servers, Option<Replica>),
        settings: &Settings,
        status: LinkStatus,
    ) -> Self {
        *status.servers.lock() = replica.is_none().then(|| servers.clone());
        let scales_on_arrival = settings.use_async && settings.lr_staleness_modulation;
        Self { servers, replica, status, scales_on_arrival }
    }

    /// Makes all of `requests` at once, and gives their replies in order. Each is followed by the `early`
    /// one in its place, if there is one.
    pub(crate) async fn send(
        &self,
        mut requests: Vec<ServerRequest>,
        early: Vec<ServerRequest>,
    ) -> Result<Vec<Answer>, CallError> {
        if !self.scales_on_arrival {
            return self.send_at_once(requests, early).await;
        }
        // The backups go second, and are told what their primaries found.
        let mut backups = requests.split_off(self.servers.primaries());
        let mut answers = self.send_at_once(requests, early).await?;
        for request in &mut backups {
            let primary = self.servers.shard_at(ServerId(request.header.server));
            let found = answers[primary as usize].0.header.staleness;
            request.header.push.iter_mut().for_each(|push| push.staleness = found);
        }
        answers.extend(self.send_at_once(backups, Vec::new()).await?);
        Ok(answers)
    }

    async fn send_at_once(
        &self,
        requests: Vec<ServerRequest>,
        early: Vec<ServerRequest>,
    ) -> Result<Vec<Answer>, CallError> {
        let mut early = early.into_iter();
        let timed = |request: ServerRequest| {
            let server = self.servers.id_at(ServerId(request.header.server));
            self.status.time(server, self.exchange(request, early.next()))
        };
        try_join_all(Vec::from_iter(requests.into_iter().map(timed))).await
    }

    async fn exchange(
        &self,
        request: ServerRequest,
        early: Option<ServerRequest>,
    ) -> Result<Answer, CallError> {
        let (server, values) = (ServerId(request.header.server), request.reply_values);
        let is_own = |own: &&Replica| {
            request.to == Destination::OwnCopy
                || own.rank(self.servers.generation()) == Some(server)
        };
        if let Some(replica) = self.replica.as_ref().filter(is_own) {
            let (header, chunks) = request.message();
            return Ok((replica.clone().exchange(header, chunks).await?, None));
        }
        let early = early.map(|own| own.message());
        let answer = self.servers.exchange(server, request.message(), values, early).await?;
        if answer.0.header.outcome() != Outcome::UnknownTicket {
            return Ok(answer);
        }
        self.servers.exchange(server, request.with_ids().message(), values, None).await
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        *self.status.servers.lock() = None;
    }
}
