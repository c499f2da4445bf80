//! A worker's copy of the whole model in an all-reduce job, with the sockets and threads around it.
//!
//! To the master it is a lone server, so it is loaded, checkpointed and exported as one. Only the
//! steps differ: see [`allreduce`](crate::allreduce).

mod rounds;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use gradhive_core::{Error, Generation, Placement, Result, ServerId, ShardRange};
use gradhive_rpc::proto::exchange_request::Header;
use gradhive_rpc::proto::{Chunk, CopyRequest, RegroupRequest};
use gradhive_rpc::{CallError, Reply, ServerClient, Servers, Token, Wire};
use tokio::runtime::Runtime;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tonic::Status;

use crate::background::RealStorage;
use crate::copy::CopyReceiver;
use crate::exchange::exchange_locally;
use crate::presence::Presence;
use crate::server::Server;
use crate::service::{Regroup, Service};

/// One to apply a step, and one to answer calls meanwhile.
const THREADS: usize = 2;
/// A connection that breaks is found out by its keep-alives, long before this.
const COPY_DEADLINE: Duration = Duration::from_secs(3600);

/// Connects to the holders of a placement.
pub type Reach = Arc<dyn Fn(&Placement) -> Result<Servers> + Send + Sync>;

/// What holds up a replica's present step or copy, if it has been trying for a while.
type Trouble = watch::Sender<Option<Error>>;

/// Withdraws a copy's trouble however the copy ends, since the master may just drop its call.
struct Withdrawal<'a>(&'a Trouble);

impl Drop for Withdrawal<'_> {
    fn drop(&mut self) {
        self.0.send_replace(None);
    }
}

/// The model of the first of `peers`, whole or not at all. If that one can't be reached, this worker
/// must go, and not the job, so it keeps trying and shows its `trouble`.
async fn fetch_copy(
    (peers, whole): (&Servers, &ShardRange),
    trouble: &Trouble,
) -> Result<CopyReceiver, Status> {
    let request = CopyRequest {
        generation: peers.generation().0,
        range: whole.to_wire(),
        ..Default::default()
    };
    let attempt = |mut client: ServerClient| async move {
        let mut messages = client.copy(request).await?.into_inner();
        let mut copy = CopyReceiver::new(&messages.message().await?.unwrap_or_default())?;
        while let Some(message) = messages.message().await? {
            copy.add(message)?;
        }
        Ok(copy)
    };
    let (_, source) = peers.iter().next().expect("a group has a first rank");
    let _withdrawal = Withdrawal(trouble);
    loop {
        match source.call(COPY_DEADLINE, attempt).await {
            Err(error) if error.code().is_none() => trouble.send_replace(Some(Error::failed(format!(
                "can't copy the model: {error}; give every worker a --host or --advertise-addr that the others can reach"
            )))),
            copied => return copied.map_err(|error| Status::internal(error.to_string())),
        };
    }
}

/// A worker's own replica. Its threads end with the [`Runtime`] that [`Replica::start`] gives.
#[derive(Clone)]
pub struct Replica {
    server: Arc<Server>,
    reach: Reach,
    trouble: Trouble,
}

impl Replica {
    /// Listens on `addr`, and returns that with its port filled in. Pings get its worker's `incarnation`.
    pub fn start(
        addr: SocketAddr,
        incarnation: u64,
        token: &Token,
        reach: Reach,
    ) -> Result<(Self, SocketAddr, Runtime)> {
        let runtime = gradhive_process::runtime(THREADS)?;
        let context = runtime.enter();
        let (incoming, addr) = gradhive_rpc::listen(addr)?;
        let server = Arc::new(Server::replica(Arc::new(RealStorage)));
        let replica = Self { server: server.clone(), reach, trouble: Trouble::new(None) };
        let own = replica.clone();
        let regroup: Regroup = Box::new(move |request| Box::pin(own.clone().regroup(request)));
        let presence = Arc::new(Presence::new(incarnation));
        let service = Arc::new(Service { server, presence, regroup: Some(regroup), sources: None });
        runtime.spawn(service.serve(incoming, token)?);
        drop(context);
        Ok((replica, addr, runtime))
    }

    async fn regroup(self, request: RegroupRequest) -> Result<(), Status> {
        let placement = Placement::try_from(request.placement.unwrap_or_default())?;
        let (generation, rank) = (placement.generation, ServerId(request.rank));
        if self.server.slice(generation).is_ok() {
            return Ok(());
        }
        let peers =
            (self.reach)(&placement).map_err(|error| Status::invalid_argument(error.message))?;
        if request.copy {
            let copied = fetch_copy((&peers, &placement.shards[0].range), &self.trouble).await?;
            copied.install(&self.server, generation)?;
        }
        self.server.join_group((&placement, rank), |slice| {
            self.trouble.send_replace(None);
            JoinSet::from_iter([rounds::run(
                self.server.clone(),
                slice,
                peers,
                self.trouble.clone(),
            )])
        })
    }

    /// Its place among the workers of `generation`.
    pub fn rank(&self, generation: Generation) -> Option<ServerId> {
        self.server.slice(generation).ok().map(|slice| slice.config.server)
    }

    /// A push of its own slice, or a pull of the whole model, with no socket between.
    pub async fn exchange(self, header: Header, chunks: Vec<Chunk>) -> Result<Reply, CallError> {
        let refused = |status: Status| CallError::Refused {
            peer: "its own replica".into(),
            status: status.into(),
        };
        exchange_locally(&self.server, header, chunks).await.map_err(refused)
    }

    /// Shows why it can't get another worker's sum or model, until it gets it or joins another group.
    pub fn trouble(&self) -> watch::Receiver<Option<Error>> {
        self.trouble.subscribe()
    }
}

#[cfg(test)]
mod tests {
    use gradhive_core::{Holder, Role};

    use super::*;

    #[test]
    fn a_newcomer_that_cannot_reach_its_source_shows_its_trouble_until_the_master_moves_on() {
        let token = Token::new("a-token-for-this-test").unwrap();
        let own = token.clone();
        let reach = Arc::new(move |placement: &Placement| {
            Servers::new(placement, &own, Duration::from_millis(50))
        });
        let (replica, addr, runtime) =
            Replica::start("127.0.0.1:0".parse().unwrap(), 1, &token, reach).unwrap();
        let source = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let holder = |(id, addr): (u32, SocketAddr)| Holder {
            role: Role::Worker(id),
            addr: addr.to_string(),
        };
        let holders = (0..).zip([source.local_addr().unwrap(), addr]).map(holder).collect();
        let placement = Some((&Placement::new(Generation(1), 0, vec![holders])).into());
        std::thread::spawn(move || source.incoming().for_each(drop));

        let (request, mut trouble) =
            (RegroupRequest { placement, rank: 1, copy: true }, replica.trouble());
        // Cloned, since the dropped copy would wait for ever for the lock that a borrow holds.
        let shown = async { trouble.wait_for(Option::is_some).await.unwrap().clone() };
        let error = runtime.block_on(async {
            tokio::select! {
                answer = replica.clone().regroup(request) => panic!("the job would fail: {answer:?}"),
                error = shown => error.unwrap(),
            }
        });
        assert!(error.message.contains("--host"), "{error}");
        assert!(trouble.borrow().is_none());
    }
}
