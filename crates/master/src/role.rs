//! The master's life: take the job folder, listen, launch, run the job, and leave nothing behind.

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gradhive_core::settings::Launcher;
use gradhive_core::{Error, Result};
use gradhive_launch::{JobArgs, LocalProcesses, ORDER_FLAG, Order, Signals};
use gradhive_rpc::proto::master_server::MasterServer;
use gradhive_rpc::{Guard, MAX_MESSAGE_BYTES, Token};
use gradhive_storage::{JobFolder, JobStatus, MasterContact, Summary};
use tonic::service::interceptor::InterceptedService;

use crate::job::Job;
use crate::service::Service;
use crate::{driver, supervise};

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
    let started = Instant::now();
    let order: Order = match args.order_on_stdin {
        true => serde_json::from_reader(std::io::stdin().lock()).map_err(|e| {
            Error::failed(format!("gradhive and gradhive-master differ in version: {e}"))
        })?,
        false => args.job.into_order(Launcher::None)?,
    };
    let runtime = gradhive_launch::runtime(1)?;
    let _context = runtime.enter();
    let mut signals = Signals::new()?;
    // First, so that a busy port leaves the folder untouched.
    let (incoming, addr) = gradhive_rpc::listen(order.listen.addr()?)?;

    let folder =
        JobFolder::new(order.settings.job_dir.as_deref().expect("an order has a job folder"));
    let _lock = folder.claim()?;
    // A master that was killed left its token, and roles that started before this one have read it.
    let secret = gradhive_launch::token_from_env().or_else(|| folder.token());
    let secret = secret.map_or_else(gradhive_storage::random_token, Ok)?;
    let token = Token::new(&secret)?;
    gradhive_launch::start_logging(order.settings.log_level, Some(folder.open_log("master")?));
    let generation = folder.claim_generation()?;
    folder.write_settings(&order.settings)?;
    folder.write_token(&secret)?;
    let contact = MasterContact { addr: addr.to_string(), pid: std::process::id() };
    folder.write_contact(&contact)?;
    tracing::info!(%generation, "the master listens on {addr}");
    let _ = match args.order_on_stdin {
        true => writeln!(std::io::stdout(), "{addr}"),
        false => writeln!(
            std::io::stdout(),
            "listening on {addr}; the job is in {}",
            folder.path().display()
        ),
    };

    let job = Arc::new(Job::new(order, folder, (token.clone(), generation), started));
    let service =
        MasterServer::new(Service(job.clone())).max_decoding_message_size(MAX_MESSAGE_BYTES);
    runtime.spawn(
        gradhive_rpc::server()
            .serve_with_incoming(InterceptedService::new(service, Guard(token)), incoming),
    );
    supervise::spawn_watchers(&job);
    runtime.block_on(async {
        let mut children = LocalProcesses::default();
        let outcome = attend(&job, &mut children, (&contact.addr, &secret), &mut signals).await;
        supervise::dismiss(&job).await;
        children.end(EXIT_GRACE).await;
        let written = write_summary(&job, &outcome);
        let cause = outcome?;
        if !args.order_on_stdin {
            let _ = writeln!(
                std::io::stdout(),
                "{cause}; the model is in {}",
                job.folder.model().display()
            );
        }
        written
    })
}

/// Runs the job until it ends by itself, or something ends it.
async fn attend(
    job: &Job,
    children: &mut LocalProcesses,
    contact: (&str, &str),
    signals: &mut Signals,
) -> Result<String> {
    if job.launches_locally() {
        children.launch(&job.order, &job.folder, contact)?;
    } else {
        job.tell(format!("waiting for servers and workers with --master-addr {}", contact.0))?;
    }
    let limit = job.settings().timeout;
    let timed_out = async {
        let Some(limit) = limit else { return std::future::pending().await };
        tokio::time::sleep_until((job.started + limit.0).into()).await;
        Error::failed(format!("the job ran past its --timeout of {limit}"))
    };
    // A worker's own account of its failure comes before the news of its exit.
    tokio::select! {
        biased;
        signal = signals.next() => Err(signal),
        error = job.until(|state| state.failure.clone()) => Err(error),
        outcome = supervise::watch_children(job, children) => outcome,
        error = timed_out => Err(error),
        outcome = driver::drive(job) => outcome,
    }
}

fn write_summary(job: &Job, outcome: &Result<String>) -> Result<()> {
    let (status, cause) = match outcome {
        Ok(cause) => (JobStatus::Succeeded, cause),
        Err(error) => (JobStatus::of(error), &error.message),
    };
    tracing::info!(?status, "the job has ended");
    let summary = job.read(|state| state.summary.clone());
    job.folder.finish(Summary {
        status,
        cause: cause.clone(),
        elapsed_s: job.elapsed_s(),
        ..summary
    })
}
