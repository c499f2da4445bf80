//! Deals a server's connections to threads that each watch their own sockets.
//!
//! In one tokio runtime, the thread that watches all sockets also runs the call that it finds. Until
//! that ends, no other is noticed, however many cores are idle.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use futures_util::stream::{self, BoxStream, Stream, StreamExt};
use gradhive_core::{Error, Result};
use tokio::net::TcpStream;
use tokio::runtime::Runtime;
use tokio::sync::mpsc;

/// Several, so that the kernel can even out threads whose connections differ in load.
const THREADS_PER_CORE: usize = 4;
/// After a failure to accept, as when no more files can be opened.
const ACCEPT_PAUSE: Duration = Duration::from_millis(10);

type Connections = BoxStream<'static, io::Result<TcpStream>>;

struct Thread {
    /// Taken only when it is dropped.
    runtime: Option<Runtime>,
    connections: mpsc::UnboundedSender<std::net::TcpStream>,
}

impl Thread {
    fn start<F>(serve: impl Fn(Connections) -> Result<F>) -> Result<Self>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let (connections, mut inbox) = mpsc::unbounded_channel();
        let serving =
            serve(stream::poll_fn(move |cx| inbox.poll_recv(cx)).map(TcpStream::from_std).boxed())?;
        let runtime = gradhive_launch::runtime(1)?;
        runtime.spawn(serving);
        Ok(Self { runtime: Some(runtime), connections })
    }
}

impl Drop for Thread {
    /// A call may be in the middle of a long update, which is not worth waiting for.
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

/// Gives each of `incoming` to the next thread in turn. A thread starts when it is first needed, and
/// runs what `serve` makes of its connections.
pub(crate) async fn deal<F>(
    mut incoming: impl Stream<Item = io::Result<TcpStream>> + Unpin,
    serve: impl Fn(Connections) -> Result<F>,
) -> Result<Infallible>
where
    F: Future<Output: Send> + Send + 'static,
{
    let most = THREADS_PER_CORE * std::thread::available_parallelism().map_or(1, usize::from);
    let (mut threads, mut turn) = (vec![Thread::start(&serve)?], 0);
    while let Some(accepted) = incoming.next().await {
        let Ok(connection) = accepted.and_then(TcpStream::into_std) else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        if turn == threads.len() {
            match Thread::start(&serve) {
                Ok(thread) => threads.push(thread),
                Err(error) => tracing::warn!("{error}; a connection will share a thread"),
            }
        }
        turn %= threads.len();
        if threads[turn].connections.send(connection).is_err() {
            break;
        }
        turn = (turn + 1) % most;
    }
    Err(Error::failed("the listener ended"))
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::io::{Read, Write};

    use super::*;

    #[test]
    fn a_blocked_thread_holds_up_no_other_and_threads_are_shared_evenly_beyond_their_limit() {
        let runtime = gradhive_launch::runtime(1).unwrap();
        let (incoming, addr) = runtime
            .block_on(async { gradhive_rpc::listen("127.0.0.1:0".parse().unwrap()) })
            .unwrap();
        let serve = |connections: Connections| {
            Ok(connections.for_each(|connection| async {
                let mut connection = connection.unwrap().into_std().unwrap();
                connection.set_nonblocking(false).unwrap();
                connection.read_exact(&mut [0]).unwrap();
                write!(connection, "{:?}", std::thread::current().id()).unwrap();
            }))
        };
        runtime.spawn(deal(incoming, serve));
        let connect = || std::net::TcpStream::connect(addr).unwrap();
        let thread_of = |mut connection: std::net::TcpStream| {
            connection.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
            connection.write_all(&[0]).unwrap();
            io::read_to_string(connection).unwrap()
        };
        let blocked = connect();
        assert_ne!(thread_of(connect()), thread_of(blocked));

        let most = THREADS_PER_CORE * std::thread::available_parallelism().unwrap().get();
        let mut counts = HashMap::new();
        (0..3 * most).for_each(|_| *counts.entry(thread_of(connect())).or_insert(0) += 1);
        assert_eq!(Vec::from_iter(counts.into_values()), vec![3; most]);
    }
}
