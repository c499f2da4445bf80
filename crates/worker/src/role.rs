//! A worker's life: learn the job, build the model, work, and end with the job.

use std::process::ExitCode;
use std::sync::mpsc;
use std::time::{Duration, SystemTime};

use gradhive_core::settings::Settings;
use gradhive_core::{Generation, Result, WorkerId};
use gradhive_data::JobData;
use gradhive_launch::RoleArgs;
use gradhive_model::internal::{Engine, ModelRequest, ModelSpec};
use gradhive_rpc::{Peer, Token, proto};
use tokio::runtime::Runtime;

use crate::control::{self, Master};
use crate::trainer::{ServerAccess, Trainer};

/// How long the compute thread gets to notice that the job has ended.
const END_GRACE: Duration = Duration::from_secs(2);

/// Builds models: `tch`, or another.
pub trait Framework {
    /// Checks what needs no data, and gets the device ready, while the master is indexing.
    fn prepare(&mut self, settings: &Settings, worker: WorkerId) -> Result<()>;

    /// Builds the job's model, with its first weights drawn from the job's seed.
    fn build(&self, request: ModelRequest) -> Result<Box<dyn Engine>>;
}

/// Computes gradients for a job.
#[derive(Debug, clap::Parser)]
#[command(name = "gradhive-worker", version)]
struct Args {
    /// Which worker this is, from 0. It also picks the GPU
    #[arg(long, value_name = "N")]
    worker_id: u32,
    /// The job's master
    #[arg(long, value_name = "HOST:PORT")]
    master_addr: String,
    /// The servers, in order of --ps-id [default: the master's list]
    #[arg(long, value_delimiter = ',', value_name = "HOST:PORT,…")]
    ps_addrs: Vec<String>,
    #[command(flatten)]
    role: RoleArgs,
}

/// The whole of a worker program.
pub fn main(mut framework: impl Framework) -> ExitCode {
    gradhive_launch::tune_process();
    gradhive_launch::exit_with(run(&gradhive_launch::parse_args(), &mut framework))
}

fn run(args: &Args, framework: &mut dyn Framework) -> Result<()> {
    let id = WorkerId(args.worker_id);
    let token = Token::new(&args.role.enter(&format!("worker-{id}"))?)?;
    // The master's calls are made by the heartbeat, so its channel needs a thread that is never busy.
    let control_runtime = gradhive_launch::runtime(1)?;
    let patience = args.role.patience;
    let peer = control_runtime
        .block_on(async { Peer::master(&args.master_addr, &token, patience.connect_timeout.0) })?;
    let started = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let mut master =
        Master { peer, worker: proto::Worker { id: id.0, incarnation: started.as_nanos() as u64 } };

    let Some(settings) = control_runtime.block_on(master.settings())? else { return Ok(()) };
    master.peer = master.peer.with_patience(patience.silence_timeout.0);
    let report =
        |generation, error: &_| control_runtime.block_on(master.report_failure(generation, error));
    framework.prepare(&settings, id).inspect_err(|error| report(Generation(0), error))?;
    let Some(data) = control_runtime.block_on(master.data())? else { return Ok(()) };
    let (engine, spec) =
        build(framework, &settings, &data).inspect_err(|error| report(Generation(0), error))?;

    let (control, heartbeat) = control::channel();
    let outcome = attend(&control_runtime, master.clone(), spec.clone(), heartbeat);
    let runtime = gradhive_launch::runtime(0)?;
    let worked = {
        let _context = runtime.enter();
        // Twice the master's patience, so that a lost server is reported by the master.
        let access = ServerAccess {
            addrs: args.ps_addrs.clone(),
            master_addr: args.master_addr.clone(),
            token,
            patience: 2 * patience.silence_timeout.0,
        };
        Trainer::new((&settings, &data, &spec), engine, &runtime, &control).run(&access)
    };
    // A call that failed because the job was ending is no failure.
    if let Ok(attended) =
        outcome.recv_timeout(Duration::from_millis(if worked.is_ok() { 1000 } else { 0 }))
    {
        return attended;
    }
    worked.inspect_err(|error| report(control.generation(), error))
}

fn build(
    framework: &dyn Framework,
    settings: &Settings,
    data: &JobData,
) -> Result<(Box<dyn Engine>, ModelSpec)> {
    let engine = framework.build(ModelRequest { settings, schema: &data.schema })?;
    let mut spec = engine.spec().clone();
    spec.apply_settings(settings, &data.schema)?;
    spec.check()?;
    tracing::info!(
        dense_values = spec.dense_len(),
        tables = spec.tables.len(),
        "built {}",
        settings.model_def
    );
    Ok((engine, spec))
}

/// Starts the heartbeat. When it ends, the process does too, even if the compute thread is stuck.
fn attend(
    runtime: &Runtime,
    master: Master,
    spec: ModelSpec,
    heartbeat: control::Heartbeat,
) -> mpsc::Receiver<Result<()>> {
    let (sender, outcome) = mpsc::sync_channel(1);
    runtime.spawn(async move {
        let attended = master.attend(&spec, heartbeat).await;
        let _ = sender.send(attended.clone());
        tokio::time::sleep(END_GRACE).await;
        let code = attended.as_ref().map_or_else(gradhive_core::Error::exit_code, |()| 0);
        let _ = gradhive_launch::exit_with(attended);
        std::process::exit(code.into());
    });
    outcome
}
