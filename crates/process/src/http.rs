//! Ports for people and for Prometheus. No job fails for want of one.

use std::io;
use std::net::{SocketAddr, TcpListener};

/// A bound port.
#[derive(Debug)]
pub struct HttpPort {
    listener: TcpListener,
    /// With its number filled in.
    pub addr: SocketAddr,
}

impl HttpPort {
    /// Binds `addr`, and nothing else.
    pub fn bind(addr: SocketAddr) -> io::Result<Self> {
        let listener = TcpListener::bind(addr)?;
        listener.set_nonblocking(true)?;
        Ok(Self { addr: listener.local_addr()?, listener })
    }

    /// Binds `addr`, or else a free port of its host. The warning names `--{flag}-port` or `--{flag}-host`.
    pub fn bind_near(addr: SocketAddr, flag: &str) -> (Option<Self>, Option<String>) {
        let error = match Self::bind(addr) {
            Ok(port) => return (Some(port), None),
            Err(error) => error,
        };
        let other = Self::bind(SocketAddr::new(addr.ip(), 0)).ok();
        let outcome = match &other {
            Some(port) => format!("port {} stands in for --{flag}-port", port.addr.port()),
            None => format!("check --{flag}-host. The job goes on without it"),
        };
        (other, Some(format!("warning: can't listen on {addr}: {error}; {outcome}")))
    }

    /// Answers with `routes` for as long as the runtime lives. Must be called inside one.
    pub fn serve(self, routes: axum::Router) {
        tokio::spawn(async {
            let served = async {
                axum::serve(tokio::net::TcpListener::from_std(self.listener)?, routes).await
            };
            served.await.unwrap_or_else(|error| tracing::warn!("HTTP has ended: {error}"));
        });
    }
}
