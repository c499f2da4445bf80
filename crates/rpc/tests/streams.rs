//! A worker's open calls to a server, over a real socket.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use gradhive_core::{Generation, Holder, Placement, Role, ServerId};
use gradhive_rpc::proto::{Chunk, ExchangeRequest, exchange_request, exchange_response};
use gradhive_rpc::{Answering, Inbound, Message, Outbound, Servers, Token, route_exchanges};
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tonic::body::Body;
use tonic::{Code, Status};
use tower::ServiceExt;

const REFUSED: u64 = 100;
const HELD: u64 = 101;
const TIMEOUT: Duration = Duration::from_secs(60);

/// Answers a request to gather a step with that step as its version.
struct Echo {
    /// The method of each call.
    calls: Mutex<Vec<String>>,
    held: Semaphore,
    abandoned: Semaphore,
}

struct PermitOnDrop<'a>(&'a Semaphore);

impl Drop for PermitOnDrop<'_> {
    fn drop(&mut self) {
        self.0.add_permits(1);
    }
}

impl Echo {
    fn answer(self: Arc<Self>, messages: &mut Inbound) -> Answering<'_> {
        Box::pin(async move {
            let request: ExchangeRequest = messages.next().await?.unwrap();
            match request.header.unwrap().gather.unwrap() {
                REFUSED => Err(Status::aborted("not this one")),
                HELD => {
                    let _guard = PermitOnDrop(&self.abandoned);
                    self.held.add_permits(1);
                    std::future::pending().await
                }
                version => {
                    let header = exchange_response::Header { version, ..Default::default() };
                    Ok(Outbound::new(&header, std::iter::empty()))
                }
            }
        })
    }

    fn start() -> (Arc<Self>, SocketAddr) {
        let (held, abandoned) = (Semaphore::new(0), Semaphore::new(0));
        let echo = Arc::new(Self { calls: Mutex::default(), held, abandoned });
        let unknown = tower::service_fn(|_| async { Ok(Status::unimplemented("").into_http()) });
        let (answerer, recorder) = (echo.clone(), echo.clone());
        let routed = route_exchanges(move |messages| answerer.clone().answer(messages), unknown);
        let service = routed.map_request(move |request: http::Request<Body>| {
            let method = request.uri().path().rsplit('/').next().unwrap().to_owned();
            recorder.calls.lock().push(method);
            request
        });
        let (incoming, addr) = gradhive_rpc::listen("127.0.0.1:0".parse().unwrap()).unwrap();
        tokio::spawn(
            gradhive_rpc::server(&token()).unwrap().serve_with_incoming(service, incoming),
        );
        (echo, addr)
    }
}

fn token() -> Token {
    Token::new("a-token-for-this-test").unwrap()
}

fn connect(addr: SocketAddr) -> Servers {
    let server = Holder { role: Role::Server(0), addr: addr.to_string() };
    Servers::new(&Placement::new(Generation(1), 0, vec![vec![server]]), &token(), TIMEOUT).unwrap()
}

fn gather(step: u64) -> Message {
    let header = exchange_request::Header { gather: Some(step), ..Default::default() };
    // The server leaves the ids unread.
    (header, vec![Chunk::of_ids(vec![step])])
}

async fn ask(servers: &Servers, step: u64) -> Result<u64, Option<Code>> {
    let reply = servers.exchange(ServerId(0), gather(step), 0, None).await;
    reply.map(|(reply, _)| reply.header.version).map_err(|error| error.code())
}

#[tokio::test]
async fn an_answer_that_is_left_for_later_is_read_by_no_other_exchange() {
    let servers = connect(Echo::start().1);
    for (follower, expected) in [(2, Some(2)), (REFUSED, None)] {
        let both = servers.exchange(ServerId(0), gather(1), 0, Some(gather(follower)));
        let (first, unread) = both.await.unwrap();
        assert_eq!((first.header.version, ask(&servers, 3).await), (1, Ok(3)));
        assert_eq!(unread.unwrap().read().await.map(|reply| reply.header.version), expected);
    }
    drop(servers.exchange(ServerId(0), gather(4), 0, Some(gather(5))).await);
    assert_eq!(ask(&servers, 6).await, Ok(6));
}

#[tokio::test]
async fn exchanges_share_one_call_until_one_is_refused() {
    let (echo, addr) = Echo::start();
    let servers = connect(addr);
    for step in 0..5 {
        assert_eq!(ask(&servers, step).await, Ok(step));
    }
    assert_eq!(ask(&servers, REFUSED).await, Err(Some(Code::Aborted)));
    assert_eq!(*echo.calls.lock(), ["Exchanges"]);
    assert_eq!(ask(&servers, 7).await, Ok(7));
    assert_eq!(*echo.calls.lock(), ["Exchanges"; 2]);
}

#[tokio::test]
async fn an_exchange_that_waits_holds_up_no_other_and_ends_at_the_server_when_dropped() {
    let (echo, addr) = Echo::start();
    let servers = connect(addr);
    assert_eq!(ask(&servers, 1).await, Ok(1));
    let meanwhile = async {
        echo.held.acquire().await.unwrap().forget();
        ask(&servers, 2).await
    };
    tokio::select! {
        answer = ask(&servers, HELD) => panic!("{answer:?}"),
        answer = meanwhile => assert_eq!(answer, Ok(2)),
    }
    tokio::time::timeout(TIMEOUT, echo.abandoned.acquire()).await.unwrap().unwrap().forget();
    assert_eq!(ask(&servers, 3).await, Ok(3));
    assert_eq!(*echo.calls.lock(), ["Exchanges"; 2]);
}

#[tokio::test]
async fn a_connection_that_is_lost_between_exchanges_is_replaced() {
    let (echo, addr) = Echo::start();
    let relay = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let servers = connect(relay.local_addr().unwrap());
    for step in 0..3 {
        let one_connection = async {
            let (mut near, mut far) = (relay.accept().await?.0, TcpStream::connect(addr).await?);
            tokio::io::copy_bidirectional(&mut near, &mut far).await
        };
        tokio::select! {
            answer = ask(&servers, step) => assert_eq!(answer, Ok(step)),
            ended = one_connection => panic!("{ended:?}"),
        }
    }
    assert_eq!(*echo.calls.lock(), ["Exchanges"; 3]);
}
