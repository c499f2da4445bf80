//! Accepts connections, and closes each when its client is too slow or the server stops.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use gradhive_core::Result;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_rustls::TlsAcceptor;

use crate::front::Front;

/// Any more wait in the kernel's backlog.
const MOST_CONNECTIONS: usize = 10_000;
const BACKLOG: u32 = 4096;
/// Of a request's headers, and so of what an open connection may hold.
const MOST_HEADER_BYTES: usize = 128 << 10;
/// Longer than load balancers keep an idle connection, so that it is they who close it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(75);
/// After a signal, an open connection may still bring requests for this long. Closing it at once would
/// drop one that is on its way, since an HTTP/1 client learns of the end only from a reply.
const LINGER: Duration = Duration::from_secs(1);

/// Binds `addr`, and returns the address with its port filled in.
pub(crate) fn listen(addr: SocketAddr) -> Result<(TcpListener, SocketAddr)> {
    gradhive_rpc::allow_many_connections();
    let bind = || {
        let socket = if addr.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(addr)?;
        let addr = socket.local_addr()?;
        Ok((socket.listen(BACKLOG)?, addr))
    };
    bind().map_err(|error| gradhive_rpc::cannot_listen(addr, &error))
}

/// The connections that are still open.
pub(crate) struct Open {
    /// Each connection holds a receiver.
    closing: watch::Sender<bool>,
}

impl Open {
    /// Waits until each has finished its requests and closed.
    pub(crate) async fn close(self, lingers: bool) {
        if lingers {
            let _ = timeout(LINGER, self.closing.closed()).await;
        }
        self.closing.send_replace(true);
        self.closing.closed().await;
    }
}

/// Takes connections `until` that ends.
pub(crate) async fn accept(
    listener: TcpListener,
    (front, tls): (Arc<Front>, Option<TlsAcceptor>),
    until: impl Future<Output = ()>,
) -> Open {
    let (closing, places) = (watch::Sender::new(false), Arc::new(Semaphore::new(MOST_CONNECTIONS)));
    let spawn = |stream, place| {
        let served = secure_and_serve(stream, tls.clone(), front.clone(), closing.subscribe());
        tokio::spawn(async move {
            served.await;
            drop(place);
        });
    };
    let accepting = async {
        while let Ok(place) = places.clone().acquire_owned().await {
            match listener.accept().await {
                Ok((stream, _)) => spawn(stream, Some(place)),
                // There may be no file descriptor left just now.
                Err(_) => sleep(Duration::from_millis(50)).await,
            }
        }
    };
    tokio::select! { () = accepting => {}, () = until => {} }
    // These clients have connected already, and closing the listener would reset them.
    let backlog = listener.into_std().into_iter();
    for (stream, _) in
        backlog.flat_map(|own| std::iter::from_fn(move || own.accept().ok())).take(BACKLOG as usize)
    {
        if let Ok(stream) = stream.set_nonblocking(true).and_then(|()| TcpStream::from_std(stream))
        {
            spawn(stream, None);
        }
    }
    Open { closing }
}

async fn secure_and_serve(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    front: Arc<Front>,
    closing: watch::Receiver<bool>,
) {
    // Without it, replies are only slower.
    let _ = stream.set_nodelay(true);
    let Some(tls) = tls else { return serve(stream, front, closing).await };
    if let Ok(Ok(stream)) = timeout(front.client_timeout(), tls.accept(stream)).await {
        serve(stream, front, closing).await;
    }
}

/// What a connection is doing.
#[derive(Clone, Copy)]
struct Activity {
    requests: usize,
    last_reply: Option<Instant>,
}

/// Counts a request for as long as it lives.
struct Busy(Arc<Mutex<Activity>>);

impl Busy {
    fn new(activity: &Arc<Mutex<Activity>>) -> Self {
        activity.lock().requests += 1;
        Self(activity.clone())
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let mut activity = self.0.lock();
        *activity = Activity { requests: activity.requests - 1, last_reply: Some(Instant::now()) };
    }
}

/// Returns once a connection has no request and its last reply is `after_reply` ago. One that has had
/// no request gets `before_first` from now.
async fn quiet(activity: &Mutex<Activity>, before_first: Duration, after_reply: Duration) {
    let first_deadline = Instant::now() + before_first;
    loop {
        let Activity { requests, last_reply } = *activity.lock();
        match last_reply.map_or(first_deadline, |last| last + after_reply) {
            deadline if Instant::now() < deadline => sleep_until(deadline).await,
            _ if requests > 0 => sleep(LINGER).await,
            _ => return,
        }
    }
}

async fn serve(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    front: Arc<Front>,
    mut closing: watch::Receiver<bool>,
) {
    let activity = Arc::new(Mutex::new(Activity { requests: 0, last_reply: None }));
    let service = service_fn(|request| {
        let (front, busy) = (front.clone(), Busy::new(&activity));
        async move {
            let response = front.answer(request).await;
            drop(busy);
            Ok::<_, Infallible>(response)
        }
    });
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().max_buf_size(MOST_HEADER_BYTES);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    // A connection's own errors are its client's to deal with.
    tokio::select! {
        _ = &mut connection => return,
        () = quiet(&activity, front.client_timeout(), IDLE_TIMEOUT) => {}
        _ = closing.wait_for(|&is_closing| is_closing) => {}
    }
    connection.as_mut().graceful_shutdown();
    // An HTTP/2 request may have crossed that on its way. The client then has a while to take its replies.
    let given_up = async {
        sleep(LINGER).await;
        quiet(&activity, Duration::ZERO, front.client_timeout()).await;
    };
    tokio::select! { _ = connection => {}, () = given_up => {} }
}
