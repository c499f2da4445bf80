//! A worker's replica of the model, in an all-reduce job.

use std::net::SocketAddr;

use gradhive_core::{Error, Result};
use gradhive_launch::ListenArgs;
use gradhive_ps::Replica;
use tokio::runtime::Runtime;

use crate::access::ServerAccess;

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
        role: &gradhive_launch::RoleArgs,
        access: &ServerAccess,
    ) -> Result<Self> {
        if !access.addrs.is_empty() {
            return Err(Error::input(
                "the job uses allreduce, and has no servers; drop --ps-addrs",
            ));
        }
        let (listen, others) =
            (ListenArgs { tls_dir: role.tls_dir.clone(), ..args.listen.clone() }, access.clone());
        let reach = Box::new(move |addrs: &[String], generation| others.connect(addrs, generation));
        let (replica, addr, runtime) = Replica::start(listen.addr()?, &access.token, reach)?;
        tracing::info!("its replica listens on {addr}");
        Ok(Self { replica, addr: args.advertise_addr.unwrap_or(addr), runtime: Some(runtime) })
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // It may be in the middle of a long step, and nothing there outlives the process.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
