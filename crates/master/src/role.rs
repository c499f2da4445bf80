//! The master's life: take the job folder, listen, launch, run the job, and leave nothing behind.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use gradhive_control::Event;
use gradhive_core::settings;
use gradhive_core::{Error, ErrorKind, Generation, Result, Role, count, quoted, sanitize};
use gradhive_kube::MasterPod;
use gradhive_launch::{JOB_SPEC_FLAG, JobArgs, JobSpec, Launcher, LocalProcesses, ResumeState};
use gradhive_process::Signals;
use gradhive_process::pod::OwnPod;
use gradhive_rpc::proto::master_server::MasterServer;
use gradhive_rpc::{Guard, MAX_MESSAGE_BYTES};
use gradhive_storage::store::Fence;
use gradhive_storage::{EventKind, JobFolder, JobStatus, LeaderLease, MasterContact, Summary};
use tokio::runtime::Runtime;
use tonic::service::interceptor::InterceptedService;

use crate::listeners::{self, Listeners};
use crate::master::Master;
use crate::service::Service;
use crate::{actions, conclusion, launching, status};

/// Between the empty lines by which a master that is starting shows `gradhive` that it lives.
const SIGN_OF_LIFE: Duration = Duration::from_millis(250);

/// Runs a job. It takes the flags of `gradhive train`, but starts no other process unless
/// given --launcher local.
#[derive(Debug, clap::Parser)]
#[command(name = "gradhive-master", version)]
pub struct Args {
    #[command(flatten)]
    job: JobArgs,
    /// How `gradhive` starts a master: the job spec comes on standard input, and the offset of the
    /// master's first event goes to standard output.
    #[arg(long = JOB_SPEC_FLAG, hide = true)]
    job_spec_on_stdin: bool,
}

/// Runs a master until its job ends.
pub fn run(args: Args) -> Result<()> {
    gradhive_process::pod::begin_role()?;
    let runtime = gradhive_process::runtime(1)?;
    let _context = runtime.enter();
    if let Some(own) = OwnPod::find() {
        return run_in_pod(own, &runtime);
    }
    if args.job_spec_on_stdin {
        let parent = std::os::unix::process::parent_id();
        let job_spec = serde_json::from_reader(std::io::stdin().lock()).map_err(|e| {
            Error::failed(format!("gradhive and gradhive-master differ in version: {e}"))
        })?;
        return lead(job_spec, (Supervisor::Command(parent), &mut false), &runtime);
    }
    let mut job_spec =
        JobSpec { is_by_hand: true, ..args.job.into_job_spec(settings::Launcher::None)? };
    if job_spec.settings.launcher == Some(settings::Launcher::Kubernetes) {
        return Err(Error::input(
            "--launcher kubernetes starts a master of its own; give it to `gradhive train`",
        ));
    }
    if job_spec.settings.tensorboard {
        gradhive_process::say(
            "warning: only `gradhive train` runs TensorBoard; point one at this job's event files",
        );
    }
    job_spec.prepare_plugin()?;
    lead(job_spec, (Supervisor::Nobody, &mut false), &runtime)
}

fn run_in_pod(own: OwnPod, runtime: &Runtime) -> Result<()> {
    /// Not among the statuses that end a Job, so Kubernetes starts another master.
    const TRY_AGAIN: i32 = 75;
    let mut has_concluded = false;
    let (outcome, folder) = match runtime.block_on(MasterPod::enter(own)) {
        Ok((pod, job_spec)) => {
            let folder = job_spec.folder();
            let is_own =
                |summary: &Summary| summary.kubernetes_uid.as_deref() == Some(pod.job_uid());
            let outcome = folder.summary().and_then(|summary| match summary.filter(is_own) {
                // The last master ended the job, and was lost before it had said so.
                Some(summary) => {
                    has_concluded = true;
                    runtime.block_on(pod.adopt().end());
                    summary.outcome().map(drop)
                }
                None => lead(job_spec, (Supervisor::Kubernetes(&pod), &mut has_concluded), runtime),
            });
            (outcome, Some(folder))
        }
        Err(error) => (Err(error), None),
    };
    if !has_concluded && outcome.as_ref().is_err_and(|error| error.kind == ErrorKind::Failed) {
        let _ = gradhive_process::exit_with(outcome);
        std::process::exit(TRY_AGAIN);
    }
    if let Err(unread) =
        gradhive_kube::write_termination_message(outcome.as_ref().err(), folder.as_ref())
    {
        // The next master finds the job's summary, and writes the termination message that this one couldn't.
        tracing::warn!("{unread}");
        if outcome.is_ok() {
            std::process::exit(TRY_AGAIN);
        }
    }
    outcome
}

/// Who starts another master if this one is lost.
#[derive(Clone, Copy)]
enum Supervisor<'a> {
    Nobody,
    /// The `gradhive` with this process id.
    Command(u32),
    Kubernetes(&'a MasterPod),
}

impl<'a> Supervisor<'a> {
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
    mut job_spec: JobSpec,
    (supervisor, has_concluded): (Supervisor, &mut bool),
    runtime: &Runtime,
) -> Result<()> {
    gradhive_process::set_log_format(job_spec.settings.log_format);
    let (folder, has_command) = (job_spec.folder(), matches!(supervisor, Supervisor::Command(_)));
    let say = |line: String| match () {
        () if has_command => {}
        () if gradhive_process::logs_json() => gradhive_process::say(&line),
        () => drop(writeln!(std::io::stdout(), "{}", sanitize(&line))),
    };
    let signs_of_life = has_command.then(|| runtime.spawn(show_signs_of_life()));
    match supervisor {
        Supervisor::Nobody if folder.is_running()? => {
            job_spec.examine()?;
            job_spec.supersedes = runtime.block_on(listeners::silent_master(&folder, &job_spec))?;
        }
        Supervisor::Kubernetes(pod) => pod.succeed(&mut job_spec)?,
        _ => {}
    }
    let latest = folder.generations().latest()?;
    let resume_state = job_spec.examine()?;
    if let ResumeState::Succeeded(summary) = resume_state {
        say(format!("{}; the model is in {}", summary.cause, folder.model().display()));
        return Ok(());
    }
    let earlier = match resume_state {
        ResumeState::Unfinished => folder.summary()?.zip(folder.settings()?),
        _ => None,
    };
    // `gradhive stop` came between the last master and this one.
    if job_spec.predecessor.is_some()
        && earlier.as_ref().is_some_and(|(summary, _)| summary.status == JobStatus::Stopped)
    {
        return Err(Error::stopped(None));
    }
    let mut signals = Signals::new()?;
    // Before the folder is claimed, so that a busy port leaves it untouched.
    let Listeners { incoming, contact, dashboard, warning } =
        listeners::listen(&job_spec, &folder, supervisor.pod())?;
    let lease = claim(&job_spec, &folder, latest, &resume_state)?;
    let folder = folder.fenced(lease.clone());
    let start_log = || {
        let log = folder.logs().open(Role::Master)?;
        gradhive_process::start_logging(job_spec.settings.log_level, Some(log));
        folder.write_settings(&job_spec.settings)
    };
    let find_token = || match supervisor.pod() {
        Some(pod) => Ok((pod.token(), String::new())),
        None => listeners::share_token(&job_spec, &folder),
    };
    let ((), (token, secret)) = folder.both(start_log, find_token)?;
    gradhive_process::look_after_logs(&folder, Role::Master);
    // It listens already, so calls that come before it serves only wait.
    let announce = || folder.both(|| folder.write_contact(&contact), || folder.events_end());
    let (((), first_event), (master, queue)) = folder
        .both(announce, || Master::new(job_spec, lease, (token.clone(), contact.addr.clone())))?;
    let generation = master.lease.generation();
    tracing::info!(%generation, "the master listens on {}", contact.addr);
    say(format!("listening on {}; the job is in {}", contact.addr, folder.path().display()));
    // A pod's output is a log, which holds no secret.
    if let Some(addr) = contact.dashboard.filter(|_| supervisor.pod().is_none()) {
        say(format!("live page: {}", gradhive_monitor::page::address(addr, &token)));
    }

    let service = Arc::new(Service::new(master.clone()));
    let routes =
        MasterServer::from_arc(service.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let server = gradhive_rpc::server(&token)?;
    runtime
        .spawn(server.serve_with_incoming(InterceptedService::new(routes, Guard(token)), incoming));
    if let Some(signs_of_life) = signs_of_life {
        signs_of_life.abort();
        let _ = writeln!(std::io::stdout(), "{first_event}");
    }
    warning.into_iter().for_each(|warning| master.tell(warning));
    status::serve(&master, dashboard);
    if let Some(cause) = &master.job_spec.predecessor {
        master.tell_as(EventKind::Lost, format!("{cause}. A new master takes over"));
    }
    runtime.spawn(actions::carry_out(master.clone(), queue));
    runtime.spawn(actions::keep_ticking(master.clone()));
    actions::keep_checking_lease(master.clone());
    let outcome = runtime.block_on(async {
        let mut launcher: Option<Box<dyn Launcher>> = match supervisor.pod() {
            Some(pod) => Some(Box::new(pod.adopt())),
            None if master.settings().launcher == Some(settings::Launcher::None) => None,
            None => Some(Box::new(LocalProcesses::adopt(&master.job_spec, &secret)?)),
        };
        let (outcome, was_signalled) = run_job(&master, launcher.as_mut(), &mut signals).await;
        let watchdog = conclusion::exit_if_it_hangs(&master, &outcome);
        let written = master.flush_store().await.and(master.events.flush());
        master.committer().into_iter().for_each(|committer| committer.flush());
        let outcome = outcome.and_then(|cause| written.map(|()| cause));
        master.lease.check()?;
        // A signal meant for this process alone: another is started, which adopts the rest.
        if was_signalled && supervisor.is_there() {
            conclusion::hand_over(&master, launcher).await;
            return outcome;
        }
        *has_concluded = true;
        let uid = supervisor.pod().map(|pod| pod.job_uid().into());
        let written = conclusion::write_summary(&master, (&outcome, uid), earlier);
        watchdog.abort();
        conclusion::dismiss_all(&master, &service).await;
        if let Some(mut launcher) = launcher {
            launcher.end().await;
        }
        gradhive_process::flush_log();
        folder.logs().close();
        outcome.and_then(|cause| written.map(|()| cause))
    });
    master.lease.release();
    outcome.map(|cause| say(format!("{cause}; the model is in {}", folder.model().display())))
}

async fn show_signs_of_life() {
    while writeln!(std::io::stdout()).is_ok() {
        tokio::time::sleep(SIGN_OF_LIFE).await;
    }
}

/// Makes the folder this master's, unless another has had it since generation `latest`.
fn claim(
    job_spec: &JobSpec,
    folder: &JobFolder,
    latest: Generation,
    resume_state: &ResumeState,
) -> Result<Arc<LeaderLease>> {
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
    // If there was no claim at all, one that has been made since makes the claim below fail.
    let held = if latest == Generation(0) { None } else { folder.generations().held()? };
    if held.is_some_and(|held| Some(held) != job_spec.supersedes) {
        return Err(running());
    }
    let is_made = folder.create()?;
    let lease = Arc::new(folder.generations().claim_after(latest)?.ok_or_else(running)?);
    // No master has had it before, so it holds nothing to clear away.
    if is_made && latest == Generation(0) {
        return Ok(lease);
    }
    let folder = folder.fenced(lease.clone());
    if *resume_state == ResumeState::New {
        folder.reset(lease.generation())?;
    }
    folder.reopen().map(|()| lease)
}

/// Runs the job until the coordinator ends it. True if the cause was a signal to this process.
async fn run_job(
    master: &Master,
    launcher: Option<&mut Box<dyn Launcher>>,
    signals: &mut Signals,
) -> (Result<String>, bool) {
    let launching = async {
        match launcher {
            Some(launcher) => {
                let Err(error) = launching::keep_launching(master, launcher.as_mut()).await;
                master.fail(error);
            }
            None => master.tell(waiting_for_roles(master)),
        }
        std::future::pending::<()>().await;
    };
    let mut is_own_signal = false;
    // The first signal asks for a checkpoint, and a second doesn't wait for it.
    let signalled = async {
        let first = signals.next().await;
        is_own_signal = !master.read(|coordinator| coordinator.is_ending());
        master.notify(Event::Stop(first));
        master.fail(signals.next().await);
        std::future::pending::<()>().await;
    };
    let outcome = tokio::select! {
        biased;
        outcome = master.outcome() => outcome,
        _ = async { tokio::join!(signalled, launching) } => unreachable!("neither ends"),
    };
    let by_signal = outcome.as_ref().is_err_and(|error| matches!(error.kind, ErrorKind::Signal(_)));
    (outcome, is_own_signal && by_signal)
}

fn waiting_for_roles(master: &Master) -> String {
    let settings = master.settings();
    let servers = match settings.num_ps_pods {
        0 => String::new(),
        servers => count(servers, "server") + " and ",
    };
    let workers = count(settings.min_workers, "worker");
    format!("waiting for {servers}at least {workers}, with --master-addr {}", master.addr)
}
