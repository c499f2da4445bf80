//! The listening side of a role.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::Duration;

use gradhive_core::{Error, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;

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
    let (addr, incoming) = bound.map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => Error::input(format!(
            "port {} is in use on {}; give another --port, or 0 for any free one",
            addr.port(),
            addr.ip()
        )),
        _ => Error::input(format!("can't listen on {addr}: {error}; check --host and --port")),
    })?;
    Ok((incoming.with_nodelay(Some(true)), addr))
}

/// A gRPC server tuned for tensors.
pub fn server() -> Server {
    Server::builder()
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .http2_keepalive_interval(Some(Duration::from_secs(60)))
        // A worker doesn't answer pings while it computes.
        .http2_keepalive_timeout(Some(Duration::from_secs(600)))
}
