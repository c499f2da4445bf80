//! A worker's replica of the model, in an all-reduce job.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use gradhive_core::{Error, Placement, Result};
use gradhive_process::ListenArgs;
use gradhive_ps::Replica;
use tokio::runtime::Runtime;

use crate::access::ServerAccess;
use crate::control::Master;

/// Where the other workers of an all-reduce job reach this one.
#[derive(Debug, clap::Args)]
pub(crate) struct HostArgs {
    /// With allreduce, where the others reach this worker [default: where it listens]
    #[arg(long, value_name = "IP:PORT")]
    advertise_addr: Option<SocketAddr>,
    #[command(flatten)]
    listen: ListenArgs,
}

/// The replica runs for as long as this lives.
pub(crate) struct Host {
    pub replica: Replica,
    pub addr: SocketAddr,
    runtime: Option<Runtime>,
}

impl Host {
    pub(crate) fn start(
        args: &HostArgs,
        role: &gradhive_process::RoleArgs,
        access: &ServerAccess,
        incarnation: u64,
    ) -> Result<Self> {
        if !access.addrs.is_empty() {
            return Err(Error::input(
                "the job uses allreduce, and has no servers; drop --ps-addrs",
            ));
        }
        let (listen, others) =
            (ListenArgs { tls_dir: role.tls_dir.clone(), ..args.listen.clone() }, access.clone());
        let reach = Arc::new(move |placement: &Placement| others.connect(placement));
        let (replica, addr, runtime) =
            Replica::start(listen.addr()?, incarnation, &access.token, reach)?;
        tracing::info!("its replica listens on {addr}");
        Ok(Self { replica, addr: args.advertise_addr.unwrap_or(addr), runtime: Some(runtime) })
    }
}

/// Returns once `replica` has been cut off from another worker for `timeout`, under a master that
/// sees nothing wrong. One of the two must then go.
pub(crate) async fn cut_off(replica: Option<Replica>, master: &Master, timeout: Duration) -> Error {
    let Some(replica) = replica else { return std::future::pending().await };
    let mut trouble = replica.trouble();
    loop {
        let found = trouble.wait_for(Option::is_some).await.ok().and_then(|error| error.clone());
        let error = found.expect("the replica is held here");
        if let Err(no_master) = master.settings().await {
            return no_master;
        }
        let passes = async { drop(trouble.wait_for(Option::is_none).await) };
        if gradhive_process::timeout_awake(timeout, passes).await.is_none() {
            return error;
        }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // It may be in the middle of a long step, and nothing there outlives the process.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
