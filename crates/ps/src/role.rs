//! A server's life: listen, register, serve, and end with the job, on notice, or without a master.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gradhive_core::{Error, Result, Role, ServerId};
use gradhive_process::{ListenArgs, RoleArgs, Signals, TimeoutArgs};
use gradhive_rpc::proto::RegisterServerRequest;
use gradhive_rpc::{MasterClient, Peer};
use tokio::time::{sleep, timeout};
use tonic::Code;

use crate::background::RealStorage;
use crate::fetching::OtherServers;
use crate::presence::{Contact, Presence};
use crate::server::Server;
use crate::service::Service;

const REGISTER_INTERVAL: Duration = Duration::from_millis(500);
/// While the master has yet to notice that the server before this one is gone.
const STANDBY_INTERVAL: Duration = Duration::from_millis(50);

/// Holds a share of a job's parameters.
#[derive(Debug, clap::Parser)]
#[command(name = "gradhive-ps", version)]
pub struct Args {
    /// Which server this is, from 0
    #[arg(long, value_name = "N")]
    ps_id: u32,
    /// Where the others reach this server [default: where it listens]
    #[arg(long, value_name = "IP:PORT")]
    advertise_addr: Option<std::net::SocketAddr>,
    #[command(flatten)]
    listen: ListenArgs,
    #[command(flatten)]
    role: RoleArgs,
}

/// Runs a server until its job ends.
pub fn run(args: Args) -> Result<()> {
    let role = args.role.clone();
    let outcome = run_role(args);
    role.leave();
    outcome
}

fn run_role(mut args: Args) -> Result<()> {
    gradhive_process::tune_process();
    gradhive_process::pod::begin_role()?;
    args.listen.tls_dir.clone_from(&args.role.tls_dir);
    if !args.role.can_find_master() && args.listen.port == 0 {
        return Err(Error::input(
            "no master could find this server; give --master-addr, --job-dir or --port",
        ));
    }
    let runtime = gradhive_process::runtime(1)?;
    let _context = runtime.enter();
    // Before the wait for a token, so that a busy port is reported at once.
    let (incoming, addr) = gradhive_rpc::listen(args.listen.addr()?)?;
    let id = ServerId(args.ps_id);
    let Some((token, master)) = args.role.enter(Role::Server(id.0))? else { return Ok(()) };
    tracing::info!("ps {id} listens on {addr}");

    let (presence, timeouts) =
        (Arc::new(Presence::new(gradhive_process::incarnation())), args.role.timeouts);
    let server = Arc::new(Server::new(id, Arc::new(RealStorage)));
    let sources = OtherServers {
        token: token.clone(),
        master: master.clone(),
        silence: timeouts.silence_timeout.0,
    };
    let service = Arc::new(Service {
        server: server.clone(),
        presence: presence.clone(),
        regroup: None,
        sources: Some(Arc::new(sources)),
    });
    args.role.serve_metrics((Role::Server(id.0), &presence.probe), move |snapshot| {
        crate::metrics::fill(snapshot, &server.copies());
    });
    let serving =
        crate::threads::spread(incoming, |connections| service.serve(connections, &token));
    let (mut signals, mut signalled) = (Signals::new()?, None);
    let request = RegisterServerRequest {
        id: id.0,
        addr: args.advertise_addr.unwrap_or(addr).to_string(),
        state: None,
    };
    let outcome = runtime.block_on(async {
        tokio::select! {
            Err(error) = serving => Err(error.within(format!("serving on {addr}"))),
            outcome = register(master.as_ref(), request, &presence, timeouts) => outcome,
            outcome = await_dismissal(&presence, args.role.master_timeouts(), master.as_ref()) => outcome,
            () = args.role.job_ends_unseen() => Ok(()),
            () = serve_notice(&mut signals, &mut signalled, &presence, timeouts) => Ok(()),
        }
    });
    // Nothing here outlives the process.
    drop(_context);
    runtime.shutdown_background();
    signalled.map_or(outcome, Err)
}

/// After a signal, gives the master time for a checkpoint. A second signal ends the wait.
async fn serve_notice(
    signals: &mut Signals,
    signalled: &mut Option<Error>,
    presence: &Presence,
    timeouts: TimeoutArgs,
) {
    *signalled = Some(signals.next().await);
    if presence.give_notice() {
        tracing::info!("asked to end; waiting for a checkpoint");
        let _ = timeout(timeouts.silence_timeout.0, signals.next()).await;
    }
}

/// Returns only if the master has no place for this server. Silence is for [`await_dismissal`] to judge.
async fn register(
    master: Option<&Peer<MasterClient>>,
    request: RegisterServerRequest,
    presence: &Presence,
    timeouts: TimeoutArgs,
) -> Result<()> {
    let Some(master) = master else { return std::future::pending().await };
    let (mut was_accepted, mut waiting_since) = (false, None);
    loop {
        let attempt = |mut client: MasterClient| {
            let request =
                RegisterServerRequest { state: Some(presence.state()), ..request.clone() };
            async move { client.register_server(request).await }
        };
        let answer = match master.call(Duration::from_secs(5), attempt).await {
            Ok(answer) => answer.into_inner(),
            Err(refusal) if was_accepted && refusal.code() == Some(Code::OutOfRange) => break,
            Err(refusal) if refusal.code().is_some() => return Err(refusal.into()),
            Err(silence) => {
                tracing::warn!("{silence}");
                continue;
            }
        };
        presence.hear(answer.job_ended);
        if answer.taken && !was_accepted && waiting_since.is_none() {
            tracing::info!("another server with this --ps-id still answers; waiting for it to go");
        }
        if !answer.taken {
            was_accepted = true;
            let _ = timeout(REGISTER_INTERVAL, presence.news.notified()).await;
        } else if was_accepted {
            break;
        } else if waiting_since.get_or_insert_with(Instant::now).elapsed()
            > timeouts.silence_timeout.0
        {
            return Err(Error::input(format!(
                "the job already has a server with --ps-id {}; end that one first",
                request.id
            )));
        } else {
            sleep(STANDBY_INTERVAL).await;
        }
    }
    tracing::info!("the job goes on without this server");
    Ok(())
}

async fn await_dismissal(
    presence: &Presence,
    timeouts: TimeoutArgs,
    master: Option<&Peer<MasterClient>>,
) -> Result<()> {
    let mut contact = presence.contact.subscribe();
    loop {
        let longest = match *contact.borrow_and_update() {
            Contact::None => timeouts.connect_timeout,
            Contact::Alive => timeouts.silence_timeout,
            Contact::Dismissed => break,
        };
        if gradhive_process::timeout_awake(longest.0, contact.changed()).await.is_none() {
            let place = master.map_or(String::new(), |master| format!(" at {}", master.addr()));
            let remedy = "check that it runs, its address, and any --tls-dir";
            return Err(Error::failed(format!(
                "gave up on the master{place} after {longest}; {remedy}"
            )));
        }
    }
    tracing::info!("the master has no more work for this server");
    // Lets the answer to the master's last call leave.
    sleep(Duration::from_millis(20)).await;
    Ok(())
}
