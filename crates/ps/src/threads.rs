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

/// Beyond one for each core, for the master's connections, which are mostly idle.
const SPARE_THREADS: usize = 2;
/// Connections that a busy thread has yet to take up.
const WAITING_CONNECTIONS: usize = 4096;
/// After a failure to accept, as when no more files can be opened.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

type Connections = BoxStream<'static, io::Result<TcpStream>>;

struct Thread {
    /// Taken only when it is dropped.
    runtime: Option<Runtime>,
    connections: mpsc::Sender<std::net::TcpStream>,
}

impl Thread {
    fn start<F>(serve: impl Fn(Connections) -> Result<F>) -> Result<Self>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let (connections, mut inbox) = mpsc::channel(WAITING_CONNECTIONS);
        let serving =
            serve(stream::poll_fn(move |cx| inbox.poll_recv(cx)).map(TcpStream::from_std).boxed())?;
        let runtime = gradhive_process::runtime(1)?;
        runtime.spawn(serving);
        Ok(Self { runtime: Some(runtime), connections })
    }

    /// Each open connection has a task, and so has each of its calls.
    fn load(&self) -> usize {
        let tasks = self.runtime.as_ref().map_or(0, |runtime| runtime.metrics().num_alive_tasks());
        tasks + WAITING_CONNECTIONS - self.connections.capacity()
    }
}

impl Drop for Thread {
    /// A call may be in the middle of a long update, which is not worth waiting for.
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

/// Gives each of `incoming` to the thread with the least load. Each thread runs what `serve` makes
/// of its connections.
pub(crate) async fn spread<F>(
    mut incoming: impl Stream<Item = io::Result<TcpStream>> + Unpin,
    serve: impl Fn(Connections) -> Result<F>,
) -> Result<Infallible>
where
    F: Future<Output: Send> + Send + 'static,
{
    let count = SPARE_THREADS + std::thread::available_parallelism().map_or(1, usize::from);
    let threads = (0..count).map(|_| Thread::start(&serve)).collect::<Result<Vec<_>>>()?;
    let (mut last, mut is_failing) = (0, false);
    while let Some(accepted) = incoming.next().await {
        let was_failing = std::mem::replace(&mut is_failing, accepted.is_err());
        match accepted.and_then(TcpStream::into_std) {
            Ok(connection) => {
                // A tie goes to the next in turn, since the last may not yet show its new connection.
                let turn = (1..=count).map(|step| (last + step) % count);
                last = turn.min_by_key(|&thread| threads[thread].load()).unwrap_or(0);
                if threads[last].connections.send(connection).await.is_err() {
                    break;
                }
            }
            Err(error) => {
                if !was_failing {
                    tracing::warn!("can't accept a connection: {error}; check `ulimit -n`");
                }
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
    Err(Error::failed("the listener ended"))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::io::{BufRead, BufReader, Read, Write};

    use super::*;

    /// Names its thread, and then blocks that until the caller hangs up.
    async fn hold(connection: TcpStream) {
        let mut connection = connection.into_std().unwrap();
        connection.set_nonblocking(false).unwrap();
        writeln!(connection, "{:?}", std::thread::current().id()).unwrap();
        let _ = connection.read(&mut [0]);
    }

    #[test]
    fn a_connection_goes_to_a_free_thread_while_all_the_others_are_blocked() {
        let runtime = gradhive_process::runtime(1).unwrap();
        let listening = async { gradhive_rpc::listen("127.0.0.1:0".parse().unwrap()) };
        let (incoming, addr) = runtime.block_on(listening).unwrap();
        runtime.spawn(spread(incoming, |connections| {
            Ok(connections
                .for_each(|connection| async { _ = tokio::spawn(hold(connection.unwrap())) }))
        }));
        let connect = |_| {
            let (connection, mut thread) =
                (std::net::TcpStream::connect(addr).unwrap(), String::new());
            connection.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
            BufReader::new(&connection).read_line(&mut thread).unwrap();
            (thread, connection)
        };
        let count = SPARE_THREADS + std::thread::available_parallelism().unwrap().get();
        let held = Vec::from_iter((0..count).map(connect));
        assert_eq!(
            HashSet::<&String>::from_iter(held.iter().map(|(thread, _)| thread)).len(),
            count
        );
    }
}
