//! The master's life: take the job folder, listen, launch, run the job, and leave nothing behind.

use std::io::Write;

use gradhive_core::settings::{self, Settings};
use gradhive_core::{Error, ErrorKind, Generation, Result, Role, quoted, tamed};
use gradhive_kube::MasterPod;
use gradhive_launch::pod::OwnPod;
use gradhive_launch::{
    JobArgs, Launcher, LocalProcesses, ORDER_FLAG, Order, Signals, Stage, Standing,
};
use gradhive_rpc::proto::master_server::MasterServer;
use gradhive_rpc::{Guard, MAX_MESSAGE_BYTES};
use gradhive_storage::{EventKind, JobFolder, JobStatus, MasterContact, Summary, Tenure};
use tokio::runtime::Runtime;
use tonic::service::interceptor::InterceptedService;

use crate::access::{self, Door};
use crate::job::Job;
use crate::service::Service;
use crate::{driver, monitor, staffing, watch};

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
    gradhive_launch::pod::begin_role()?;
    let runtime = gradhive_launch::runtime(1)?;
    let _context = runtime.enter();
    if let Some(own) = OwnPod::find() {
        return run_in_pod(own, &runtime);
    }
    if args.order_on_stdin {
        let parent = std::os::unix::process::parent_id();
        let order = serde_json::from_reader(std::io::stdin().lock()).map_err(|e| {
            Error::failed(format!("gradhive and gradhive-master differ in version: {e}"))
        })?;
        return lead(order, (Overseer::Command(parent), &mut false), &runtime);
    }
    let mut order = Order { is_by_hand: true, ..args.job.into_order(settings::Launcher::None)? };
    if order.settings.launcher == Some(settings::Launcher::Kubernetes) {
        return Err(Error::input(
            "--launcher kubernetes starts a master of its own; give it to `gradhive train`",
        ));
    }
    if order.settings.tensorboard {
        gradhive_launch::say(
            "warning: only `gradhive train` runs TensorBoard; point one at this job's event files",
        );
    }
    order.prepare_plugin()?;
    lead(order, (Overseer::Nobody, &mut false), &runtime)
}

fn run_in_pod(own: OwnPod, runtime: &Runtime) -> Result<()> {
    /// Not among the statuses that end a Job, so Kubernetes starts another master.
    const TRY_AGAIN: i32 = 75;
    let mut has_concluded = false;
    let (outcome, folder) = match runtime.block_on(MasterPod::enter(own)) {
        Ok((pod, order)) => {
            let folder = order.folder();
            let is_own =
                |summary: &Summary| summary.kubernetes_uid.as_deref() == Some(pod.job_uid());
            let outcome = folder.summary().and_then(|summary| match summary.filter(is_own) {
                // The last master ended the job, and was lost before it had said so.
                Some(summary) => {
                    has_concluded = true;
                    runtime.block_on(pod.adopt().end());
                    summary.outcome().map(drop)
                }
                None => lead(order, (Overseer::Kubernetes(&pod), &mut has_concluded), runtime),
            });
            (outcome, Some(folder))
        }
        Err(error) => (Err(error), None),
    };
    if !has_concluded && outcome.as_ref().is_err_and(|error| error.kind == ErrorKind::Failed) {
        let _ = gradhive_launch::exit_with(outcome);
        std::process::exit(TRY_AGAIN);
    }
    if let Err(unread) = gradhive_kube::leave_word(outcome.as_ref().err(), folder.as_ref()) {
        // The next master finds the job's summary, and leaves the word that this one couldn't.
        tracing::warn!("{unread}");
        if outcome.is_ok() {
            std::process::exit(TRY_AGAIN);
        }
    }
    outcome
}

/// Who starts another master if this one is lost.
#[derive(Clone, Copy)]
enum Overseer<'a> {
    Nobody,
    /// The `gradhive` with this process id.
    Command(u32),
    Kubernetes(&'a MasterPod),
}

impl<'a> Overseer<'a> {
    fn is_there(self) -> bool {
        match self {
            Self::Nobody => false,
            Self::Command(pid) => pid == std::os::unix::process::parent_id(),
            Self::Kubernetes(_) => true,
        }
    }

    fn pod(self) -> Option<&'a MasterPod> {
        if let Self::Kubernetes(pod) = self { Some(pod) } else { None }
    }
}

fn lead(
    mut order: Order,
    (overseer, has_concluded): (Overseer, &mut bool),
    runtime: &Runtime,
) -> Result<()> {
    gradhive_launch::set_log_format(order.settings.log_format);
    let (folder, is_supervised) = (order.folder(), matches!(overseer, Overseer::Command(_)));
    let say = |line: String| match () {
        () if is_supervised => {}
        () if gradhive_launch::logs_json() => gradhive_launch::say(&line),
        () => drop(writeln!(std::io::stdout(), "{}", tamed(&line))),
    };
    match overseer {
        Overseer::Nobody if folder.is_running()? => {
            order.examine()?;
            order.supersedes = runtime.block_on(access::silent_master(&folder, &order))?;
        }
        Overseer::Kubernetes(pod) => pod.succeed(&mut order)?,
        _ => {}
    }
    let latest = folder.generations().latest()?;
    let standing = order.examine()?;
    if let Standing::Succeeded(summary) = standing {
        say(format!("{}; the model is in {}", summary.cause, folder.model().display()));
        return Ok(());
    }
    let earlier =
        folder.summary()?.zip(folder.settings()?).filter(|_| standing == Standing::Unfinished);
    // `gradhive stop` came between the last master and this one.
    if order.predecessor.is_some()
        && earlier.as_ref().is_some_and(|(summary, _)| summary.status == JobStatus::Stopped)
    {
        return Err(Error::stopped(None));
    }
    let mut signals = Signals::new()?;
    // Before the folder is claimed, so that a busy port leaves it untouched.
    let Door { incoming, contact, dashboard, warning } =
        access::listen(&order, &folder, overseer.pod())?;
    let tenure = claim(&order, &folder, latest, &standing)?;
    let (token, secret) = match overseer.pod() {
        Some(pod) => (pod.token(), String::new()),
        None => access::share_token(&order, &folder)?,
    };
    gradhive_launch::start_logging(
        order.settings.log_level,
        Some(folder.logs().open(Role::Master)?),
    );
    folder.write_settings(&order.settings)?;
    gradhive_launch::keep_shipping(&folder);
    folder.write_contact(&contact)?;
    tracing::info!(generation = %tenure.generation(), "the master listens on {}", contact.addr);
    say(format!("listening on {}; the job is in {}", contact.addr, folder.path().display()));
    // A pod's output is a log, which holds no secret.
    if let Some(addr) = contact.dashboard.filter(|_| overseer.pod().is_none()) {
        say(format!("live page: {}", gradhive_monitor::page::address(addr, &token)));
    }
    if is_supervised {
        let _ = writeln!(std::io::stdout(), "{}", folder.events_end()?);
    }

    let job = Job::new(order, tenure, token.clone(), contact.addr)?;
    let service =
        MasterServer::new(Service(job.clone())).max_decoding_message_size(MAX_MESSAGE_BYTES);
    runtime.spawn(
        gradhive_rpc::server(&token)?
            .serve_with_incoming(InterceptedService::new(service, Guard(token)), incoming),
    );
    warning.into_iter().for_each(|warning| job.tell(warning));
    monitor::serve(&job, dashboard);
    runtime.spawn(watch::keep_watch(job.clone()));
    let outcome = runtime.block_on(async {
        let mut processes: Option<Box<dyn Launcher>> = match overseer.pod() {
            Some(pod) => Some(Box::new(pod.adopt())),
            None if job.launches() => Some(Box::new(LocalProcesses::adopt(&job.order, &secret)?)),
            None => None,
        };
        let (outcome, was_signalled) = attend(&job, processes.as_mut(), &mut signals).await;
        job.check_tenure()?;
        // A signal meant for this process alone: another is started, which adopts the rest.
        if was_signalled && overseer.is_there() {
            hand_over(&job, processes).await;
            return outcome;
        }
        *has_concluded = true;
        job.update(|state| {
            state.summary.kubernetes_uid = overseer.pod().map(|pod| pod.job_uid().into())
        });
        let written = conclude(&job, &outcome, earlier);
        watch::dismiss(&job).await;
        if let Some(mut processes) = processes {
            processes.end().await;
        }
        job.folder.logs().close();
        outcome.and_then(|cause| written.map(|()| cause))
    });
    outcome.map(|cause| say(format!("{cause}; the model is in {}", folder.model().display())))
}

/// Lets go of servers that wait for a checkpoint, and of workers that would take the next master's room.
async fn hand_over(job: &Job, processes: Option<Box<dyn Launcher>>) {
    let farewells: Vec<_> = job.read(|state| {
        let farewell = |id| Some(watch::dismissal(job, id, state.roster.seat(id)?, false));
        state.roster.leaving().filter_map(farewell).collect()
    });
    futures_util::future::join_all(farewells).await;
    let Some(mut processes) = processes else { return };
    let waiting = |processes: &dyn Launcher| {
        let members = processes.members().into_iter();
        Vec::from_iter(
            members
                .filter(|(role, member)| {
                    matches!(role, Role::Worker(_)) && member.stage == Stage::Unplaced
                })
                .map(|(role, _)| role),
        )
    };
    waiting(processes.as_ref()).into_iter().for_each(|role| processes.kill(role));
    let withdrawn = async {
        while !waiting(processes.as_ref()).is_empty() {
            processes.next_exit().await;
        }
    };
    let _ = tokio::time::timeout(std::time::Duration::from_secs(2), withdrawn).await;
    job.folder.logs().ship();
}

/// Makes the folder this master's, unless another has had it since generation `latest`.
fn claim(
    order: &Order,
    folder: &JobFolder,
    latest: Generation,
    standing: &Standing,
) -> Result<Tenure> {
    let running = || {
        if let Ok(Some(MasterContact { kubernetes: Some(job), .. })) = folder.contact() {
            let (name, namespace) = (quoted(&job.name), quoted(&job.namespace));
            return Error::input(format!(
                "the job {name} of the namespace {namespace} is running in that --job-dir; choose another, or stop that job"
            ));
        }
        let folder = folder.path().display();
        Error::input(format!(
            "{folder} holds a running job; follow it with `gradhive train`, or end it with `gradhive stop`"
        ))
    };
    if folder.generations().held()?.is_some_and(|held| Some(held) != order.supersedes) {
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
    processes: Option<&mut Box<dyn Launcher>>,
    signals: &mut Signals,
) -> (Result<String>, bool) {
    if let Some(cause) = &job.order.predecessor {
        job.tell_as(EventKind::Lost, format!("{cause}. A new master takes over"));
    }
    let staffed = async {
        match processes {
            Some(processes) => staffing::keep_staffed(job, processes.as_mut()).await,
            None => {
                let [servers, workers] = [
                    (job.settings().num_ps_pods, "server"),
                    (job.settings().min_workers, "worker"),
                ]
                .map(|(number, noun)| crate::describe::count(number, noun));
                let servers =
                    if job.settings().is_allreduce() { String::new() } else { servers + " and " };
                job.tell(format!(
                    "waiting for {servers}at least {workers}, with --master-addr {}",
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
    let (status, cause) = match outcome {
        Ok(cause) => (JobStatus::Succeeded, cause.clone()),
        Err(error) => (JobStatus::of(error), error.message.clone()),
    };
    let (summary, has_started) = job.update(|state| {
        let step_ms = state.timesheet.breakdown();
        state.ended = true;
        let had_bad_input =
            matches!(outcome, Err(error) if error.kind == gradhive_core::ErrorKind::Input);
        state.summary = Summary { status, cause, step_ms, had_bad_input, ..state.summary.clone() };
        (state.summary.clone(), state.progress.started)
    });
    let is_refused =
        outcome.as_ref().is_err_and(|error| error.kind == ErrorKind::Input) && !has_started;
    if let Some((summary, settings)) = earlier.filter(|_| is_refused) {
        return job.folder.write_settings(&settings).and(job.folder.finish(summary));
    }
    job.flush_event_files();
    tracing::info!(?status, "the job has ended");
    let (recoveries, startup_s) = job.journal(|journal| {
        (journal.holders, journal.pending) = (None, None);
        (journal.recoveries.clone(), journal.startup_s)
    });
    // First, since on a full disk it makes room for the rest.
    let swept = job.folder.checkpoints().sweep(job.generation(), None);
    swept.unwrap_or_else(|error| tracing::warn!("unfinished checkpoints stay: {error}"));
    let elapsed_s = job.elapsed().as_secs_f64();
    let written = job.folder.finish(Summary { elapsed_s, recoveries, startup_s, ..summary });
    let persisted = job.persist();
    if has_started {
        job.leave_checkup(elapsed_s);
    }
    written.and(persisted)
}
