//! The master's life: take the job folder, listen, launch, run the job, and leave nothing behind.

use std::io::Write;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use gradhive_core::settings::{Launcher, Settings};
use gradhive_core::{Error, ErrorKind, Generation, Result, Role};
use gradhive_launch::{JobArgs, LocalProcesses, ORDER_FLAG, Order, Signals, Standing};
use gradhive_rpc::proto::master_server::MasterServer;
use gradhive_rpc::{Guard, MAX_MESSAGE_BYTES, MasterClient, Peer, Token, proto};
use gradhive_storage::{JobFolder, JobStatus, MasterContact, Summary, Tenure};
use tonic::service::interceptor::InterceptedService;
use tonic::transport::server::TcpIncoming;

use crate::job::Job;
use crate::service::Service;
use crate::{driver, staffing, watch};

/// For children that were told of the end to exit by themselves.
const EXIT_GRACE: Duration = Duration::from_millis(500);

/// Runs a job. It takes the flags of `gradhive train`, but starts no other process unless
/// given --launcher local.
#[derive(Debug, clap::Parser)]
#[command(name = "gradhive-master", version)]
pub struct Args {
    #[command(flatten)]
    job: JobArgs,
    /// How `gradhive` starts a master: the order comes on standard input, and the master's
    /// address goes to standard output.
    #[arg(long = ORDER_FLAG, hide = true)]
    order_on_stdin: bool,
}

/// Runs a master until its job ends.
pub fn run(args: Args) -> Result<()> {
    let supervisor = args.order_on_stdin.then(std::os::unix::process::parent_id);
    let mut order: Order = match args.order_on_stdin {
        true => serde_json::from_reader(std::io::stdin().lock()).map_err(|e| {
            Error::failed(format!("gradhive and gradhive-master differ in version: {e}"))
        })?,
        false => Order { is_by_hand: true, ..args.job.into_order(Launcher::None)? },
    };
    let say =
        |line: String| drop(supervisor.is_none().then(|| writeln!(std::io::stdout(), "{line}")));
    let runtime = gradhive_launch::runtime(1)?;
    let _context = runtime.enter();
    let folder = order.folder();
    if folder.is_running() && supervisor.is_none() {
        order.examine()?;
        order.supersedes = runtime.block_on(silent_master(&folder, &order));
    }
    let latest = folder.generations().latest();
    let standing = order.examine()?;
    if let Standing::Succeeded(summary) = standing {
        say(format!("{}; the model is in {}", summary.cause, folder.model().display()));
        return Ok(());
    }
    let earlier =
        folder.summary().zip(folder.settings()?).filter(|_| standing == Standing::Unfinished);
    // `gradhive stop` came between the last master and this one.
    if order.predecessor.is_some()
        && earlier.as_ref().is_some_and(|(summary, _)| summary.status == JobStatus::Stopped)
    {
        return Err(Error::stopped(None));
    }
    let mut signals = Signals::new()?;
    // Before the folder is claimed, so that a busy port leaves it untouched.
    let (incoming, addr) = listen(&order, &folder)?;
    let tenure = claim(&order, &folder, latest, &standing)?;
    // A master that was killed left its token, and roles that started before this one have read it.
    let secret = gradhive_launch::token_from_env().or_else(|| folder.token());
    let secret = secret.map_or_else(gradhive_storage::random_token, Ok)?;
    let token = Token::new(&secret)?;
    gradhive_launch::start_logging(
        order.settings.log_level,
        Some(folder.logs().open(Role::Master)?),
    );
    folder.write_settings(&order.settings)?;
    gradhive_launch::keep_shipping(&folder);
    // A bucket may have many readers, and a token in the environment needs no copy.
    if !gradhive_core::paths::is_remote(folder.path())
        || gradhive_launch::token_from_env().is_none()
    {
        folder.write_token(&secret)?;
    }
    folder.write_contact(&MasterContact { addr: addr.to_string(), pid: std::process::id() })?;
    tracing::info!(generation = %tenure.generation(), "the master listens on {addr}");
    say(format!("listening on {addr}; the job is in {}", folder.path().display()));
    let _ = supervisor.map(|_| writeln!(std::io::stdout(), "{}", folder.events_end()));

    let job = Arc::new(Job::new(order, tenure, token.clone(), addr.to_string()));
    let service =
        MasterServer::new(Service(job.clone())).max_decoding_message_size(MAX_MESSAGE_BYTES);
    runtime.spawn(
        gradhive_rpc::server()
            .serve_with_incoming(InterceptedService::new(service, Guard(token)), incoming),
    );
    runtime.spawn(watch::keep_watch(job.clone()));
    let outcome = runtime.block_on(async {
        let mut processes =
            job.launches_locally().then(|| LocalProcesses::adopt(&job.order, &secret));
        let (outcome, was_signalled) = attend(&job, processes.as_mut(), &mut signals).await;
        job.check_tenure()?;
        // A signal meant for this process alone: `gradhive` starts another, which adopts the rest.
        if was_signalled && supervisor == Some(std::os::unix::process::parent_id()) {
            return outcome;
        }
        let written = conclude(&job, &outcome, earlier);
        watch::dismiss(&job).await;
        if let Some(processes) = processes {
            processes.end(EXIT_GRACE).await;
        }
        job.folder.logs().close();
        outcome.and_then(|cause| written.map(|()| cause))
    });
    outcome.map(|cause| say(format!("{cause}; the model is in {}", folder.model().display())))
}

/// The generation of the folder's living master, if it doesn't answer in time.
async fn silent_master(folder: &JobFolder, order: &Order) -> Option<Generation> {
    let held = folder.generations().held()?;
    let (token, contact) = (
        Token::new(&folder.token().or_else(gradhive_launch::token_from_env)?).ok()?,
        folder.contact()?,
    );
    let master = Peer::master(&contact.addr, &token, order.patience.silence_timeout.0).ok()?;
    let attempt =
        |mut client: MasterClient| async move { client.progress(proto::ProgressRequest {}).await };
    let dies = async {
        while folder.is_running() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::select! {
        answer = master.call(Duration::from_secs(1), attempt) => answer.is_err().then_some(held),
        () = dies => None,
    }
}

/// Takes the last master's port if it can, so that roles that were given its address find this one.
fn listen(order: &Order, folder: &JobFolder) -> Result<(TcpIncoming, SocketAddr)> {
    let addr = order.listen.addr()?;
    let last = folder.contact().and_then(|contact| contact.addr.parse::<SocketAddr>().ok());
    let reused =
        last.filter(|_| addr.port() == 0).map(|last| SocketAddr::new(addr.ip(), last.port()));
    reused
        .and_then(|addr| gradhive_rpc::listen(addr).ok())
        .map_or_else(|| gradhive_rpc::listen(addr), Ok)
}

/// Makes the folder this master's, unless another has had it since generation `latest`.
fn claim(
    order: &Order,
    folder: &JobFolder,
    latest: Generation,
    standing: &Standing,
) -> Result<Tenure> {
    let running = || {
        let folder = folder.path().display();
        Error::input(format!(
            "{folder} holds a running job; follow it with `gradhive train`, or end it with `gradhive stop`"
        ))
    };
    if folder.generations().held().is_some_and(|held| Some(held) != order.supersedes) {
        return Err(running());
    }
    folder.create()?;
    let tenure = folder.generations().claim_after(latest)?.ok_or_else(running)?;
    if *standing == Standing::New {
        folder.reset(&tenure)?;
    }
    folder.reopen().map(|()| tenure)
}

/// Runs the job until it ends by itself, or something ends it. True if that was a signal.
async fn attend(
    job: &Job,
    processes: Option<&mut LocalProcesses>,
    signals: &mut Signals,
) -> (Result<String>, bool) {
    if let Some(cause) = &job.order.predecessor {
        job.tell(format!("{cause}. A new master takes over"));
    }
    let staffed = async {
        match processes {
            Some(processes) => staffing::keep_staffed(job, processes).await,
            None => {
                let [servers, workers] = [
                    (job.settings().num_ps_pods, "server"),
                    (job.settings().min_workers, "worker"),
                ]
                .map(|(number, noun)| crate::describe::count(number, noun));
                job.tell(format!(
                    "waiting for {servers} and at least {workers}, with --master-addr {}",
                    job.addr
                ));
                std::future::pending().await
            }
        }
    };
    let mut is_own_signal = false;
    let signalled = async {
        let first = signals.next().await;
        is_own_signal = job.read(|state| state.stop.is_none());
        job.stop(first);
        signals.next().await
    };
    // A worker's own account of its failure comes before the news of its exit.
    let outcome = tokio::select! {
        biased;
        error = job.until(|state| state.failure.clone()) => Err(error),
        second = signalled => Err(second),
        outcome = staffed => outcome,
        outcome = driver::drive(job) => outcome,
    };
    let by_signal = outcome.as_ref().is_err_and(|error| matches!(error.kind, ErrorKind::Signal(_)));
    (outcome, is_own_signal && by_signal)
}

/// Writes the summary. From then on the job has ended, whatever becomes of this process.
/// A command that is refused before it has trained leaves the job as it had ended `earlier`.
fn conclude(
    job: &Job,
    outcome: &Result<String>,
    earlier: Option<(Summary, Settings)>,
) -> Result<()> {
    let is_refused = outcome.as_ref().is_err_and(|error| error.kind == ErrorKind::Input)
        && !job.read(|state| state.progress.started);
    if let Some((summary, settings)) = earlier.filter(|_| is_refused) {
        job.update(|state| state.ended = true);
        return job.folder.write_settings(&settings).and(job.folder.finish(summary));
    }
    let (status, cause) = match outcome {
        Ok(cause) => (JobStatus::Succeeded, cause.clone()),
        Err(error) => (JobStatus::of(error), error.message.clone()),
    };
    tracing::info!(?status, "the job has ended");
    let summary = job.update(|state| {
        state.ended = true;
        Summary { step_ms: state.timesheet.breakdown(), ..state.summary.clone() }
    });
    let (recoveries, startup_s) = job.journal(|journal| {
        (journal.holders, journal.pending) = (None, None);
        (journal.recoveries.clone(), journal.startup_s)
    });
    // First, since on a full disk it makes room for the rest.
    job.folder.checkpoints().sweep(job.generation(), None);
    let elapsed_s = job.elapsed().as_secs_f64();
    let written =
        job.folder.finish(Summary { status, cause, elapsed_s, recoveries, startup_s, ..summary });
    written.and(job.persist())
}
