//! A server's life: listen, register, serve, and end with the job or without a master.

use std::net::SocketAddr;
use std::time::Duration;

use gradhive_core::{Error, Result, ServerId};
use gradhive_launch::{ListenArgs, PatienceArgs, RoleArgs, Signals};
use gradhive_rpc::proto::RegisterServerRequest;
use gradhive_rpc::proto::parameter_server_server::ParameterServerServer;
use gradhive_rpc::{Guard, MAX_MESSAGE_BYTES, MasterClient, Peer, Token};
use tokio::sync::watch;
use tonic::service::interceptor::InterceptedService;

use crate::service::Service;

const REGISTER_INTERVAL: Duration = Duration::from_secs(1);

/// Holds a share of a job's parameters.
#[derive(Debug, clap::Parser)]
#[command(name = "gradhive-ps", version)]
pub struct Args {
    /// Which server this is, from 0
    #[arg(long, value_name = "N")]
    ps_id: u32,
    /// The master to register with [default: wait for one that has this server in --ps-addrs]
    #[arg(long, value_name = "HOST:PORT")]
    master_addr: Option<String>,
    #[command(flatten)]
    listen: ListenArgs,
    #[command(flatten)]
    role: RoleArgs,
}

/// The last word from the master.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Contact {
    None,
    Alive,
    JobEnded,
}

impl Contact {
    pub(crate) fn note(contact: &watch::Sender<Self>, job_ended: bool) {
        contact.send_modify(|last| {
            *last = if job_ended || *last == Self::JobEnded { Self::JobEnded } else { Self::Alive };
        });
    }
}

/// Runs a server until its job ends.
pub fn run(args: Args) -> Result<()> {
    gradhive_launch::tune_process();
    if args.master_addr.is_none() && args.listen.port == 0 {
        return Err(Error::input("no master could find this server; give --master-addr or --port"));
    }
    let runtime =
        gradhive_launch::runtime(std::thread::available_parallelism().map_or(1, usize::from))?;
    let _context = runtime.enter();
    // Before the wait for a token, so that a busy port is reported at once.
    let (incoming, addr) = gradhive_rpc::listen(args.listen.addr()?)?;
    let id = ServerId(args.ps_id);
    let token = Token::new(&args.role.enter(&format!("ps-{id}"))?)?;
    tracing::info!("ps {id} listens on {addr}");

    let (contact, patience) = (watch::Sender::new(Contact::None), args.role.patience);
    let master = args
        .master_addr
        .as_deref()
        .map(|addr| Peer::master(addr, &token, patience.connect_timeout.0));
    let master = master.transpose()?;
    let service = ParameterServerServer::new(Service::new(id, contact.clone()));
    let service =
        InterceptedService::new(service.max_decoding_message_size(MAX_MESSAGE_BYTES), Guard(token));
    let serving = gradhive_rpc::server().serve_with_incoming(service, incoming);
    let mut signals = Signals::new()?;
    runtime.block_on(async {
        tokio::select! {
            ended = serving => Err(Error::failed(format!("the listener on {addr} ended: {ended:?}"))),
            error = register(master, id, addr, &contact) => Err(error),
            outcome = await_end(contact.subscribe(), patience, args.master_addr.as_deref()) => outcome,
            signal = signals.next() => Err(signal),
        }
    })
}

/// Returns only if the master refuses this server. Silence is for [`await_end`] to judge.
async fn register(
    master: Option<Peer<MasterClient>>,
    id: ServerId,
    addr: SocketAddr,
    contact: &watch::Sender<Contact>,
) -> Error {
    let Some(master) = master else { return std::future::pending().await };
    let request = &RegisterServerRequest { id: id.0, addr: addr.to_string() };
    loop {
        let attempt =
            |mut client: MasterClient| async move { client.register_server(request.clone()).await };
        match master.call(Duration::from_secs(5), attempt).await {
            Ok(answer) => Contact::note(contact, answer.into_inner().job_ended),
            Err(refusal) if refusal.code().is_some() => return refusal.into(),
            Err(silence) => tracing::warn!("{silence}"),
        }
        tokio::time::sleep(REGISTER_INTERVAL).await;
    }
}

async fn await_end(
    mut contact: watch::Receiver<Contact>,
    patience: PatienceArgs,
    master: Option<&str>,
) -> Result<()> {
    loop {
        let longest = match *contact.borrow_and_update() {
            Contact::None => patience.connect_timeout,
            Contact::Alive => patience.silence_timeout,
            Contact::JobEnded => break,
        };
        if tokio::time::timeout(longest.0, contact.changed()).await.is_err() {
            let place = master.map_or(String::new(), |addr| format!(" at {addr}"));
            let remedy = "check that it runs, and its address";
            return Err(Error::failed(format!(
                "gave up on the master{place} after {longest}; {remedy}"
            )));
        }
    }
    tracing::info!("the job has ended");
    // Lets the answer to the master's last call leave.
    tokio::time::sleep(Duration::from_millis(20)).await;
    Ok(())
}
