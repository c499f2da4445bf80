//! A whole model inside a worker, kept equal to those of the other workers.
//!
//! To the master it is a lone server, so it is loaded, checkpointed and exported as one. Only the
//! steps differ: see [`round`].

pub(crate) mod copy;
mod round;

use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use gradhive_core::{Error, Generation, Result, ServerId};
use gradhive_rpc::proto::exchange_request::Header;
use gradhive_rpc::proto::{Chunk, RegroupRequest, exchange_response};
use gradhive_rpc::{CallError, Inbound, Outbound, Reply, Servers, Token, Values};
use round::Slice;
use tokio::runtime::Runtime;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tonic::Status;

use crate::exchange::{answer, begin, receive};
use crate::presence::Presence;
use crate::request::require;
use crate::service::Service;
use crate::{Exchange, Received};

/// One to apply a step, and one to answer calls meanwhile.
const THREADS: usize = 2;

/// Connects to the replicas at these addresses.
pub type Reach = Box<dyn Fn(&[String], Generation) -> Result<Servers> + Send + Sync>;

/// A replica's part in one generation's steps. Dropping it ends that.
pub(crate) struct Group {
    slice: Arc<Slice>,
    _rounds: JoinSet<()>,
}

impl Group {
    pub(crate) fn held_lanes(&self) -> Vec<u32> {
        self.slice.held_lanes()
    }
}

/// What holds up a replica's present step or copy, if it has been trying for a while.
type Trouble = watch::Sender<Option<Error>>;

/// How a replica joins one group after another.
pub(crate) struct Membership {
    service: Weak<Service>,
    reach: Reach,
    trouble: Trouble,
}

impl Membership {
    pub(crate) async fn regroup(&self, request: RegroupRequest) -> Result<(), Status> {
        let (generation, rank) = (Generation(request.generation), ServerId(request.rank));
        require((rank.0 as usize) < request.addrs.len(), "no such rank")?;
        let service = self.service.upgrade().ok_or_else(|| Status::unavailable("it is ending"))?;
        if slice_of(&service, generation.0).is_ok() {
            return Ok(());
        }
        let peers = (self.reach)(&request.addrs, generation)
            .map_err(|error| Status::invalid_argument(error.message))?;
        if request.copy {
            let copied = copy::fetch(&peers, &self.trouble).await?;
            // An earlier attempt may have got there first, and training begun.
            if slice_of(&service, generation.0).is_err() {
                tracing::info!(%generation, version = copied.shard.version(), "copied the model from another worker");
                service.install(generation, copied)?;
            }
        }
        service.within(generation.0, |loaded| {
            loaded.group.lock().get_or_insert_with(|| {
                let slice = Arc::new(Slice::new(&loaded.shard, rank, peers.count()));
                let mut tasks = JoinSet::new();
                self.trouble.send_replace(None);
                tasks.spawn(round::run(
                    service.clone(),
                    slice.clone(),
                    peers,
                    self.trouble.clone(),
                ));
                Group { slice, _rounds: tasks }
            });
            Ok(())
        })
    }
}

fn slice_of(service: &Service, generation: u64) -> Result<Arc<Slice>, Status> {
    service.within(generation, |loaded| {
        let slice = loaded.group.lock().as_ref().map(|group| group.slice.clone());
        slice.ok_or_else(|| Status::unavailable("it has yet to join the others"))
    })
}

/// Another worker's push or gather.
async fn exchange(service: Arc<Service>, messages: &mut Inbound) -> Result<Outbound, Status> {
    let start = Instant::now();
    let (header, chunk) = begin(messages).await?;
    let slice = slice_of(&service, header.generation)?;
    require(header.server == slice.config.server.0, "it has another rank")?;
    if let Some(step) = header.gather {
        let (header, sum) = slice.await_sum(step).await;
        return Ok(Outbound::new(&header, sum.into_iter().map(Ok)));
    }
    let received = receive(&slice.config, &header, chunk, messages).await?;
    Ok(Outbound::new(&slice.accept(header, received, start)?, std::iter::empty()))
}

/// A worker's own replica. Its threads end with the [`Runtime`] that [`Replica::start`] gives.
#[derive(Clone)]
pub struct Replica {
    service: Arc<Service>,
    membership: Arc<Membership>,
}

impl Replica {
    /// Listens on `addr`, and returns that with its port filled in. Pings get its worker's `incarnation`.
    pub fn start(
        addr: SocketAddr,
        incarnation: u64,
        token: &Token,
        reach: Reach,
    ) -> Result<(Self, SocketAddr, Runtime)> {
        let runtime = gradhive_launch::runtime(THREADS)?;
        let context = runtime.enter();
        let (incoming, addr) = gradhive_rpc::listen(addr)?;
        let mut membership = None;
        let service = Arc::new_cyclic(|service| {
            let trouble = Trouble::new(None);
            membership = Some(Arc::new(Membership { service: service.clone(), reach, trouble }));
            Service::new(ServerId(0), Arc::new(Presence::new(incarnation)), membership.clone())
        });
        runtime.spawn(
            service.serve((incoming, token), |service, messages| {
                Box::pin(exchange(service, messages))
            })?,
        );
        drop(context);
        Ok((Self { service, membership: membership.expect("it was just made") }, addr, runtime))
    }

    /// Its place among the workers of `generation`.
    pub fn rank(&self, generation: Generation) -> Option<ServerId> {
        slice_of(&self.service, generation.0).ok().map(|slice| slice.config.server)
    }

    /// A push of its own slice, or a pull of the whole model, with no socket between.
    pub async fn exchange(self, header: Header, chunks: Vec<Chunk>) -> Result<Reply, CallError> {
        let attempt = async {
            let (start, mut values) = (Instant::now(), Values::default());
            if header.push.is_some() {
                let slice = slice_of(&self.service, header.generation)?;
                let received = Received::of_chunks(&header, &slice.config, chunks)?;
                return Ok(Reply { header: slice.accept(header, received, start)?, values });
            }
            let loaded = self.service.loaded(header.generation)?;
            let received = Received::new(&header, loaded.shard.config())?;
            let pull = Exchange::new(header, received, loaded.shard.config())?.pull;
            let (header, mut chunks): (exchange_response::Header, _) =
                answer(&loaded, pull, (Duration::ZERO, Duration::ZERO)).await;
            chunks.try_for_each(|chunk| values.add(chunk?))?;
            Ok(Reply { header, values })
        };
        let refused = |status: Status| CallError::Refused {
            peer: "its own replica".into(),
            status: status.into(),
        };
        attempt.await.map_err(refused)
    }

    /// Shows why it can't get another worker's sum or model, until it gets it or joins another group.
    pub fn trouble(&self) -> watch::Receiver<Option<Error>> {
        self.membership.trouble.subscribe()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newcomer_that_cannot_reach_its_source_shows_its_trouble_until_the_master_moves_on() {
        let token = Token::new("a-token-for-this-test").unwrap();
        let own = token.clone();
        let reach = Box::new(move |addrs: &[String], generation| {
            Servers::replicas(addrs, generation, &own, Duration::from_millis(50))
        });
        let (replica, addr, runtime) =
            Replica::start("127.0.0.1:0".parse().unwrap(), 1, &token, reach).unwrap();
        let source = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let addrs = vec![source.local_addr().unwrap().to_string(), addr.to_string()];
        std::thread::spawn(move || source.incoming().for_each(drop));

        let (request, mut trouble) =
            (RegroupRequest { generation: 1, addrs, rank: 1, copy: true }, replica.trouble());
        // Cloned, since the dropped copy would wait for ever for the lock that a borrow holds.
        let shown = async { trouble.wait_for(Option::is_some).await.unwrap().clone() };
        let error = runtime.block_on(async {
            tokio::select! {
                answer = replica.membership.regroup(request) => panic!("the job would fail: {answer:?}"),
                error = shown => error.unwrap(),
            }
        });
        assert!(error.message.contains("--host"), "{error}");
        assert!(trouble.borrow().is_none());
    }
}
