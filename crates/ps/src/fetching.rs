//! Reads from other servers over the network, for a new copy.

use std::time::{Duration, Instant};

use gradhive_core::Holder;
use gradhive_rpc::proto::{CopyRequest, CopyResponse};
use gradhive_rpc::{MasterClient, Peer, ServerClient, Token, reachable};
use tonic::Status;

use crate::filling::Sources;

/// The timer is no finer than about this.
const SHORTEST_REST: Duration = Duration::from_millis(2);

/// The other servers of a job.
pub(crate) struct OtherServers {
    pub token: Token,
    pub master: Option<Peer<MasterClient>>,
    /// How long one may be silent.
    pub silence: Duration,
}

impl Sources for OtherServers {
    fn fetch(
        &self,
        from: &Holder,
        (request, is_urgent): (CopyRequest, bool),
        take: &mut dyn FnMut(CopyResponse) -> Result<(), Status>,
    ) -> Result<(), Status> {
        // The master must not take this for a fault of its own connection, and try the call again.
        let failed = |why: &dyn std::fmt::Display| Status::internal(why.to_string());
        let master = self.master.as_ref().map(Peer::addr).unwrap_or_default();
        let from = Holder { addr: reachable(&from.addr, &master), ..from.clone() };
        gradhive_process::runtime(0).map_err(|e| failed(&e))?.block_on(async {
            let peer = Peer::holder(&from, &self.token, self.silence).map_err(|e| failed(&e))?;
            let attempt = |mut client: ServerClient| async move { client.copy(request).await };
            let once = peer.retried_for(Duration::ZERO);
            let call = once.call(self.silence, attempt).await;
            let mut messages = call.map_err(|e| failed(&e))?.into_inner();
            let broken = |status: Status| failed(&format!("{}: {}", from.role, status.message()));
            let mut owed = Duration::ZERO;
            while let Some(message) = messages.message().await.map_err(broken)? {
                let start = Instant::now();
                take(message)?;
                // It rests for as long as it works, which leaves training most of its speed.
                owed += start.elapsed();
                if !is_urgent && owed >= SHORTEST_REST {
                    tokio::time::sleep(std::mem::take(&mut owed)).await;
                }
            }
            Ok(())
        })
    }
}
