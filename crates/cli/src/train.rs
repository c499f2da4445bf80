//! `gradhive train`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use gradhive_core::settings::Launcher;
use gradhive_core::{Error, Result, sanitize};
use gradhive_launch::{Caller, JobArgs, JobSpec, ResumeState};
use gradhive_monitor::{AdviceKind, Checkup};
use gradhive_process::say;
use gradhive_storage::{Breakdown, JobFolder, JobStatus, Summary};
use indicatif::HumanCount;

use crate::child::spawn_with;
use crate::display::{metrics_table, print, skew_lines};
use crate::remote::{Remote, START_WAIT};
use crate::scratch::Scratch;
use crate::supervise::{self, Failure};
use crate::tensorboard::TensorBoard;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Return once the job has started, and print its folder, or on Kubernetes its name
    #[arg(long)]
    detach: bool,
    /// Print the job's summary, with its `job_dir`, as JSON
    #[arg(long, conflicts_with_all = ["detach", "yaml"])]
    json: bool,
    /// Write the manifests to FILE or to standard output, and submit nothing
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "-", help_heading = "Kubernetes")]
    yaml: Option<PathBuf>,
    /// How the Python package runs this command: see `caller.rs`.
    #[arg(long, hide = true, requires = "json")]
    caller: Option<Caller>,
    #[command(flatten)]
    job: JobArgs,
}

pub fn run(mut args: Args) -> Result<(), Failure> {
    // `--yaml job.toml` must not overwrite the job file.
    if let Some(file) = args.yaml.as_mut().filter(|file| {
        file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml"))
    }) {
        args.job.file.get_or_insert(std::mem::replace(file, "-".into()));
    }
    let mut job_spec = args.job.into_job_spec(if args.yaml.is_some() {
        Launcher::Kubernetes
    } else {
        Launcher::Local
    })?;
    job_spec.caller = args.caller;
    check_callback(&job_spec)?;
    match (job_spec.settings.launcher, &args.yaml) {
        (Some(Launcher::Kubernetes), Some(file)) => Ok(write_manifests(&job_spec, file)?),
        (Some(Launcher::Kubernetes), None) if args.detach => {
            if job_spec.settings.tensorboard {
                say(
                    "warning: the job runs without TensorBoard, since --detach leaves nothing on this machine",
                );
            }
            gradhive_process::runtime(0)?.block_on(crate::cluster::train(&job_spec, true))?;
            Ok(print(&format!("{}\n", job_spec.settings.job_name))?)
        }
        (Some(Launcher::Kubernetes), None) => beside_tensorboard(job_spec, |job_spec| {
            let summary =
                gradhive_process::runtime(0)?.block_on(crate::cluster::train(&job_spec, false))?;
            Ok(summary.map_or(Ok(()), |summary| report(&summary, &job_spec.folder(), args.json))?)
        }),
        (_, Some(_)) => Err(Error::input("--yaml needs --launcher kubernetes").into()),
        (_, None) if args.detach => gradhive_process::runtime(0)?.block_on(detach(job_spec)),
        (_, None) => beside_tensorboard(job_spec, |job_spec| train_here(job_spec, args.json)),
    }
}

fn check_callback(JobSpec { settings, caller, .. }: &JobSpec) -> Result<()> {
    match caller {
        Some(Caller::Reviews) if !settings.has_validation() => Err(Error::input(
            "a callback is called at each evaluation; give `validation_data` or `validation_split`",
        )),
        Some(Caller::Reviews) if settings.launcher == Some(Launcher::Kubernetes) => {
            Err(Error::input(
                "a callback needs a master on this machine; on Kubernetes, use `early_stop_patience`",
            ))
        }
        _ => Ok(()),
    }
}

fn train_here(job_spec: JobSpec, as_json: bool) -> Result<(), Failure> {
    let (folder, timeout) = (job_spec.folder(), job_spec.settings.timeout);
    let can_go_on = |end: &Summary| {
        end.status == JobStatus::Stopped
            || timeout.is_some_and(|limit| end.elapsed_s >= limit.0.as_secs_f64())
    };
    let summary = supervise::run(job_spec).inspect_err(|_| {
        let Some(end) = folder.summary().ok().flatten().filter(can_go_on) else { return };
        let exported = match end.exported_version {
            Some(version) => {
                format!("The model of step {version} is in {}", folder.model().display())
            }
            None => "The job is unfinished, and has exported nothing new".to_owned(),
        };
        if folder.has_progress() == Ok(true) {
            say(&format!(
                "{exported}. To resume it, run this again with --job-dir {}",
                folder.path().display()
            ));
        }
    })?;
    Ok(report(&summary, &folder, as_json)?)
}

/// Runs `job`, with TensorBoard if the job asks for it. That lingers, unless the job never trained or a signal came.
fn beside_tensorboard(
    job_spec: JobSpec,
    job: impl FnOnce(JobSpec) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let (board, folder) = (TensorBoard::start(&job_spec), job_spec.folder());
    let scratch = Scratch::of(&job_spec)?;
    let code = job(job_spec).map_or_else(Failure::tell, |()| 0);
    scratch.into_iter().filter(|_| code == 2).for_each(Scratch::remove_if_refused);
    let has_trained = || matches!(folder.summary(), Ok(Some(Summary { startup_s: Some(_), .. })));
    board
        .into_iter()
        .filter(|_| code == 0 || (matches!(code, 1 | 3) && has_trained()))
        .for_each(TensorBoard::linger);
    if code == 0 { Ok(()) } else { Err(Failure::Told(code)) }
}

fn write_manifests(job_spec: &JobSpec, file: &Path) -> Result<()> {
    let yaml = gradhive_kube::Manifests::new(job_spec)?.to_yaml()?;
    if file == Path::new("-") {
        return print(&yaml);
    }
    let attempt = || {
        let mut writer = gradhive_storage::store::Writer::new(file)?;
        std::io::Write::write_all(&mut writer, yaml.as_bytes()).and_then(|()| writer.finish())
    };
    attempt()
        .map_err(|e| Error::input(format!("can't write {}: {e}; check --yaml", file.display())))
}

fn report(summary: &Summary, folder: &JobFolder, as_json: bool) -> Result<()> {
    if as_json {
        let mut json = serde_json::json!(summary);
        json["job_dir"] = folder.path().to_string_lossy().into();
        return print(&format!("{json}\n"));
    }
    let speed = summary
        .samples_per_s
        .map_or(String::new(), |rate| format!(" at {} samples/s", HumanCount(rate as u64)));
    let (cause, records) = (&summary.cause, HumanCount(summary.records_trained));
    let mut text = format!(
        "\nThe job {cause}: {records} records{speed}, {:.1} s in all.\n",
        summary.elapsed_s
    );
    if let Some(Breakdown { read, pull, compute, push, wait }) = summary.step_ms {
        text += &format!(
            "A minibatch took, in ms: read {read:.2}, pull {pull:.2}, compute {compute:.2}, push {push:.2}, wait {wait:.2}.\n"
        );
        text += &advice_on_speed(summary, folder);
    }
    if let Some(version) = summary.exported_version.filter(|_| !summary.metrics.is_empty()) {
        let scored = match folder.settings()?.is_some_and(|job| job.is_stream()) {
            true => format!(
                "On the last {} records, each before it was trained on",
                HumanCount(summary.records_evaluated)
            ),
            false => format!("On the validation data, at step {version}"),
        };
        text +=
            &format!("{scored}:\n{}{}", metrics_table(&summary.metrics), skew_lines(&summary.skew));
    }
    print(&sanitize(&format!("{text}The model is in {}\n", folder.model().display())))
}

/// The lines of advice that stood when the job ended. It has succeeded, so a fault in reading them is none of its own.
fn advice_on_speed(summary: &Summary, folder: &JobFolder) -> String {
    let checkup = folder.checkup::<Checkup>().ok().flatten();
    let own = checkup.filter(|checkup| checkup.elapsed_s == Some(summary.elapsed_s));
    own.into_iter()
        .flat_map(|checkup| checkup.advice)
        .filter(|advice| matches!(advice.kind, AdviceKind::Data | AdviceKind::Servers))
        .map(|advice| format!("advice: {}\n", advice.message))
        .collect()
}

/// The process that `--detach` leaves behind.
pub fn run_detached() -> Result<(), Failure> {
    let _ = rustix::process::setsid();
    let job_spec: JobSpec =
        serde_json::from_reader(std::io::stdin().lock()).map_err(Error::input)?;
    gradhive_process::set_log_format(job_spec.settings.log_format);
    // Nobody may be there to read an error, so the folder must keep it.
    let job_spec = JobSpec { has_default_folder: false, ..job_spec };
    beside_tensorboard(job_spec, |job_spec| supervise::run(job_spec).map(drop))
}

async fn detach(mut job_spec: JobSpec) -> Result<(), Failure> {
    supervise::prepare_plugin(&mut job_spec)?;
    let folder = job_spec.folder();
    let done = || Ok(print(&format!("{}\n", folder.path().display()))?);
    // A running job is followed all the same: it may be about to stop, or have lost its own command.
    if matches!(job_spec.clone().examine()?, ResumeState::Succeeded(_)) {
        return done();
    }
    let mut command = Command::new(gradhive_launch::sibling_program("gradhive")?);
    command.arg("supervise");
    let (earlier, scratch) = (folder.summary()?, Scratch::of(&job_spec)?);
    let mut child = spawn_with(command, &job_spec).await?;
    let mut stderr = child.stderr.take().expect("it is piped");
    let relay = async {
        let mut buffer = [0; 4096];
        while let Ok(count @ 1..) = tokio::io::AsyncReadExt::read(&mut stderr, &mut buffer).await {
            let _ = std::io::Write::write_all(&mut std::io::stderr(), &buffer[..count]);
        }
        child.wait().await
    };
    let started = async {
        let (mut remote, mut answered) = (Remote::new(&folder), None::<Instant>);
        loop {
            tokio::time::sleep(Duration::from_millis(50)).await;
            let Some(progress) = remote.progress().await?.filter(|progress| !progress.ending)
            else {
                // It was quick, and only TensorBoard lingers.
                let is_new =
                    |end: &Summary| end.startup_s.is_some() && Some(end) != earlier.as_ref();
                if job_spec.settings.tensorboard
                    && let Some(end) = folder.summary()?.filter(is_new)
                {
                    return end.outcome().map(drop);
                }
                continue;
            };
            let waits_for_user = job_spec.settings.launcher == Some(Launcher::None);
            if progress.started
                || waits_for_user
                || answered.get_or_insert_with(Instant::now).elapsed() > START_WAIT
            {
                return Ok(());
            }
        }
    };
    tokio::select! {
        status = relay => match status.ok().and_then(|status| status.code()) {
            Some(0) => done(),
            Some(code) => {
                scratch.into_iter().filter(|_| code == 2).for_each(Scratch::remove_if_refused);
                Err(Failure::Told(code as u8))
            }
            None => Err(Error::failed("the detached gradhive was killed; run the same command again").into()),
        },
        outcome = started => outcome.map_err(Failure::Own).and_then(|()| done()),
    }
}
