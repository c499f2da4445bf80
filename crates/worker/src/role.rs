//! A worker's life: learn the job, build the model, work, and end with the job.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::mpsc;
use std::time::Duration;

use gradhive_core::settings::normalize_args;
use gradhive_core::{Error, Generation, Result, Role, WorkerId};
use gradhive_launch::LoadedCode;
use gradhive_process::{RoleArgs, Signals};
use gradhive_ps::Replica;
use gradhive_rpc::proto;
use tokio::runtime::Runtime;

use crate::access::{Halt, ServerAccess};
use crate::control::{self, Description, Master};
use crate::framework::{Framework, build};
use crate::host::{Host, HostArgs, cut_off};
use crate::stream::StreamReader;
use crate::trainer::Trainer;

/// How long the compute thread gets to notice that the job has ended.
const END_GRACE: Duration = Duration::from_secs(2);

/// Computes gradients for a job.
#[derive(Debug, clap::Parser)]
#[command(name = "gradhive-worker", version)]
struct Args {
    /// Which worker this is, from 0. It also picks the GPU
    #[arg(long, value_name = "N", required_unless_present_any = ["chore", "scorer"])]
    worker_id: Option<u32>,
    /// Do what the file asks, with no job
    #[arg(long, hide = true)]
    chore: Option<PathBuf>,
    /// Score what comes on standard input, with no job
    #[arg(long = gradhive_score::protocol::FLAG, hide = true)]
    scorer: bool,
    /// The servers, in order of --ps-id [default: the master's list]
    #[arg(long, value_delimiter = ',', value_name = "HOST:PORT,…")]
    ps_addrs: Vec<String>,
    #[command(flatten)]
    host: HostArgs,
    #[command(flatten)]
    role: RoleArgs,
}

/// The whole of a worker program.
pub fn main(framework: impl Framework) -> ExitCode {
    gradhive_process::skip_library_destructors();
    ExitCode::from(main_with(framework, std::env::args_os()))
}

/// The same, on `args`, which begin with the program's name. Gives the exit status.
pub fn main_with(mut framework: impl Framework, args: impl IntoIterator<Item = OsString>) -> u8 {
    let args: Args = clap::Parser::parse_from(normalize_args(args));
    // A scorer must get a core as soon as a request wakes it, so it keeps the usual scheduling.
    if args.scorer {
        gradhive_process::tune_allocator()
    } else {
        gradhive_process::tune_process()
    }
    let outcome = match &args.chore {
        Some(request) => crate::plugin_commands::run(request, &mut framework),
        None if args.scorer => crate::scorer::run(&mut framework),
        None => run(&args, &mut framework),
    };
    let status = outcome.as_ref().map_or_else(Error::exit_code, |()| 0);
    let _ = gradhive_process::exit_with(outcome);
    args.role.leave();
    status
}

fn run(args: &Args, framework: &mut dyn Framework) -> Result<()> {
    gradhive_process::pod::begin_role()?;
    if !args.role.can_find_master() {
        return Err(Error::input("no master is named; give --master-addr or --job-dir"));
    }
    let (id, timeouts) = (WorkerId(args.worker_id.unwrap_or(0)), args.role.timeouts);
    // The master's calls are made by the heartbeat, so its channel needs a thread that is never busy.
    let control_runtime = gradhive_process::runtime(1)?;
    let entered = control_runtime.block_on(async { args.role.enter(Role::Worker(id.0)) })?;
    let Some((token, Some(peer))) = entered else { return Ok(()) };
    let (control, heartbeat) = control::channel();
    control_runtime.block_on(async { heartbeat.serve_metrics(&args.role, Role::Worker(id.0)) });
    let role = args.role.clone();
    control_runtime.spawn(async move {
        role.job_ends_unseen().await;
        std::process::exit(0);
    });
    let worker = proto::Worker { id: id.0, incarnation: gradhive_process::incarnation() };
    let early =
        Master { peer: peer.retried_for(args.role.master_timeouts().connect_timeout.0), worker };
    let Some(settings) = control_runtime.block_on(early.settings())? else { return Ok(()) };

    let master = Master { peer, worker };
    let report =
        |generation, error: &_| control_runtime.block_on(master.report_failure(generation, error));
    let processor =
        framework.prepare(&settings, id).inspect_err(|error| report(Generation(0), error))?;
    // At once, since the files may be edited while the master reads the data.
    let mut code = LoadedCode::default();
    framework.add_code(&settings, &mut code).inspect_err(|error| report(Generation(0), error))?;
    let Some(Description { settings, data, digest }) =
        control_runtime.block_on(master.description())?
    else {
        return Ok(());
    };
    let (engine, spec) =
        build(framework, &settings, &data).inspect_err(|error| report(Generation(0), error))?;
    // Building may have loaded more.
    framework.add_code(&settings, &mut code).inspect_err(|error| report(Generation(0), error))?;

    let access = ServerAccess {
        addrs: args.ps_addrs.clone(),
        master: master.peer.clone(),
        token,
        silence: timeouts.silence_timeout.0,
    };
    let host = settings
        .is_allreduce()
        .then(|| Host::start(&args.host, &args.role, &access, worker.incarnation));
    let host = host.transpose().inspect_err(|error| report(Generation(0), error))?;
    let replica = host.as_ref().map(|host| host.replica.clone());
    let join = master.join_request(
        (&spec, &code, &processor),
        digest,
        host.as_ref().map(|host| host.addr),
    );
    let outcome = attend(
        &control_runtime,
        master.clone(),
        (join, replica.clone(), access.silence),
        heartbeat,
    )?;
    let runtime = gradhive_process::runtime(settings.prefetch.into())?;
    let worked = {
        let _context = runtime.enter();
        let stream = data.stream.map(|_| StreamReader {
            master: master.peer.clone(),
            runtime: control_runtime.handle().clone(),
            schema: data.schema.clone(),
        });
        Trainer::new((&settings, &data, &spec), (engine, &*framework), (&runtime, &control), stream)
            .run(&access, replica.as_ref())
    };
    // A call that failed because the job was ending is no failure.
    if let Ok(attended) =
        outcome.recv_timeout(Duration::from_millis(if worked.is_ok() { 1000 } else { 0 }))
    {
        return attended;
    }
    match worked {
        Ok(()) | Err(Halt::Superseded) => Ok(()),
        Err(Halt::Fault(error)) => {
            Err(error).inspect_err(|error| report(control.generation(), error))
        }
        Err(Halt::Device(error)) => {
            Err(error).inspect_err(|error| control_runtime.block_on(master.take_leave(error)))
        }
        Err(Halt::Call(error)) => Err(error.into())
            .inspect_err(|error| control_runtime.block_on(master.take_leave(error))),
    }
}

/// Starts the heartbeat. When it ends, the process does too, even if the compute thread is stuck.
fn attend(
    runtime: &Runtime,
    master: Master,
    (join, replica, silence): (proto::JoinRequest, Option<Replica>, Duration),
    mut heartbeat: control::Heartbeat,
) -> Result<mpsc::Receiver<Result<()>>> {
    let (sender, outcome) = mpsc::sync_channel(1);
    let mut signals = runtime.block_on(async { Signals::new() })?;
    runtime.spawn(async move {
        let ending = tokio::select! {
            attended = master.attend(&join, &mut heartbeat) => Ok(attended),
            signal = signals.next() => Err(signal),
            failure = cut_off(replica, &master, 2 * silence) => Err(failure),
        };
        if let Err(why) = &ending {
            master.take_leave(why).await;
        }
        let attended = ending.unwrap_or_else(Err);
        let _ = sender.send(attended.clone());
        drop(heartbeat);
        tokio::time::sleep(END_GRACE).await;
        let code = attended.as_ref().map_or_else(Error::exit_code, |()| 0);
        let _ = gradhive_process::exit_with(attended);
        std::process::exit(code.into());
    });
    Ok(outcome)
}
