//! The listening side of a role.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::Duration;

use gradhive_core::{Error, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic_health::ServingStatus;

use crate::Token;

/// With HTTP/2's defaults of 64 KiB and 16 KiB, tensors move at a third of the speed.
pub(crate) const STREAM_WINDOW_BYTES: u32 = 16 << 20;
pub(crate) const CONNECTION_WINDOW_BYTES: u32 = 64 << 20;
pub(crate) const FRAME_BYTES: u32 = 4 << 20;

/// Raises this process's limit on open files as far as it may. The usual 1,024 is too few for a
/// connection from each of a thousand workers.
pub fn allow_many_connections() {
    let limit = getrlimit(Resource::Nofile);
    // Without it, smaller jobs still run.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

/// Binds `addr`, and returns the address with its port filled in.
pub fn listen(addr: SocketAddr) -> Result<(TcpIncoming, SocketAddr)> {
    allow_many_connections();
    let bound = TcpIncoming::bind(addr).and_then(|incoming| Ok((incoming.local_addr()?, incoming)));
    let (addr, incoming) = bound.map_err(|error| cannot_listen(addr, &error))?;
    Ok((incoming.with_nodelay(Some(true)), addr))
}

/// The error for an `addr` that can't be bound.
pub fn cannot_listen(addr: SocketAddr, error: &std::io::Error) -> Error {
    match error.kind() {
        ErrorKind::AddrInUse => Error::input(format!(
            "port {} is in use on {}; give another --port, or 0 for any free one",
            addr.port(),
            addr.ip()
        )),
        _ => Error::input(format!("can't listen on {addr}: {error}; check --host and --port")),
    }
}

/// The name of a health check that passes only once a server has copies of shards in use.
pub const HOLDING: &str = "holding";

/// Answers `grpc.health.v1` on `addr`, for as long as the process lives. It has a port of its own
/// because Kubernetes' probes can't speak TLS, and a thread because a busy role is not a dead one.
/// [`HOLDING`] passes once `holds` has ended.
pub fn serve_health(
    addr: SocketAddr,
    holds: impl Future<Output = ()> + Send + 'static,
) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|e| Error::failed(format!("can't start a runtime: {e}")))?;
    let context = runtime.enter();
    let incoming = TcpIncoming::bind(addr)
        .map_err(|e| Error::input(format!("can't answer health checks on {addr}: {e}")))?;
    drop(context);
    std::thread::spawn(move || {
        let (reporter, health) = tonic_health::server::health_reporter();
        runtime.spawn(async move {
            reporter.set_service_status(HOLDING, ServingStatus::NotServing).await;
            holds.await;
            reporter.set_service_status(HOLDING, ServingStatus::Serving).await;
        });
        runtime.block_on(Server::builder().serve_with_incoming(health, incoming))
    });
    Ok(())
}

/// A gRPC server tuned for tensors.
pub fn server(token: &Token) -> Result<Server> {
    let server = Server::builder()
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .http2_keepalive_interval(Some(Duration::from_secs(60)))
        // A worker doesn't answer pings while it computes.
        .http2_keepalive_timeout(Some(Duration::from_secs(600)));
    match &token.tls {
        Some(tls) => tls.secure_server(server),
        None => Ok(server),
    }
}
