//! The master of a meeting, on a thread of whichever process came first.

use std::net::{SocketAddr, TcpListener};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use gradhive_core::{Error, Result};
use gradhive_rpc::proto::rendezvous_server::RendezvousServer;
use gradhive_rpc::{Guard, MAX_MESSAGE_BYTES, Token};
use gradhive_storage::LeaderLease;
use tokio::sync::oneshot;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::server::TcpIncoming;

use crate::record::Summary;
use crate::request::Request;
use crate::service::Service;
use crate::session::{Session, Timeouts};

const TICK: Duration = Duration::from_millis(20);

/// Ends when dropped.
#[derive(Debug)]
pub struct Host {
    thread: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
    deserted: oneshot::Receiver<()>,
}

impl Host {
    /// Serves a meeting of `request`'s terms, as `slot`. It keeps `lease` for as long as it listens.
    pub(crate) fn start(
        request: &Request,
        slot: u64,
        listener: TcpListener,
        token: Token,
        lease: Option<LeaderLease>,
    ) -> Result<Self> {
        let unable = |e: std::io::Error| Error::failed(format!("can't host the meeting: {e}"));
        gradhive_rpc::allow_many_connections();
        let gloo =
            TcpListener::bind(SocketAddr::new(listener.local_addr().map_err(unable)?.ip(), 0))
                .map_err(unable)?;
        let (began, gloo_port) = (Instant::now(), gloo.local_addr().map_err(unable)?.port());
        let timeouts =
            Timeouts { arrival: request.connect_timeout, silence: request.silence_timeout };
        let service = Service::new(Session::new(
            crate::random_id(),
            request.terms.clone(),
            timeouts,
            (slot, gloo_port.into()),
            began,
        ));

        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(unable)?;
        let (job_dir, server) = (request.job_dir.clone(), gradhive_rpc::server(&token)?);
        let ((end, ended), (desert, deserted)) = (oneshot::channel::<()>(), oneshot::channel());
        let serve = async move {
            let adopt = |listener: TcpListener| {
                listener
                    .set_nonblocking(true)
                    .and_then(|()| tokio::net::TcpListener::from_std(listener))
            };
            let (incoming, gloo) =
                (TcpIncoming::from(adopt(listener)?).with_nodelay(Some(true)), adopt(gloo)?);
            let calls =
                RendezvousServer::new(service.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
            tokio::spawn(
                server.serve_with_incoming(InterceptedService::new(calls, Guard(token)), incoming),
            );
            tokio::spawn(axum::serve(gloo, crate::gloo::routes(service.clone())).into_future());
            loop {
                tokio::time::sleep(TICK).await;
                let summary = service.with(|session, now| {
                    session.tick(now);
                    session.has_wound_down(now).then(|| Summary::of(session, began.elapsed()))
                });
                if let Some(summary) = summary {
                    let written = job_dir.iter().try_for_each(|folder| summary.write(folder));
                    service.with(|session, now| session.adjourn(written, now));
                }
                if service.with(|session, now| session.is_deserted(now)) {
                    return std::io::Result::Ok(());
                }
            }
        };
        let thread = std::thread::spawn(move || {
            runtime.block_on(async {
                tokio::select! {
                    _ = ended => {}
                    _ = serve => {}
                }
            });
            drop((runtime, lease, desert));
        });
        Ok(Self { thread: Some((end, thread)), deserted })
    }

    /// Waits until every slot has heard the verdict.
    pub async fn close(mut self) {
        let _ = (&mut self.deserted).await;
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        if let Some((end, thread)) = self.thread.take() {
            drop(end);
            let _ = thread.join();
        }
    }
}
