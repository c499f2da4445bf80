//! `gradhive scale` and `gradhive stop`.

use std::time::{Duration, Instant};

use gradhive_core::{Error, Result, Role};
use gradhive_process::TimeoutArgs;
use gradhive_rpc::proto::{ScaleRequest, ScaleResponse};
use gradhive_rpc::{CallError, MasterClient};
use gradhive_storage::{JobFolder, JobStatus, Summary};
use tokio::time::sleep;

use crate::cluster::{self, Stopped};
use crate::display::print;
use crate::remote::{self, Remote};
use crate::target::{Target, TargetArgs};

const POLL: Duration = Duration::from_millis(50);

#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("counts").required(true).multiple(true))]
pub struct ScaleArgs {
    #[command(flatten)]
    target: TargetArgs,
    /// Worker processes
    #[arg(long, value_name = "N", group = "counts")]
    num_workers: Option<u32>,
    /// Server processes
    #[arg(long, value_name = "N", group = "counts")]
    num_ps_pods: Option<u32>,
}

#[derive(Debug, clap::Args)]
pub struct StopArgs {
    #[command(flatten)]
    target: TargetArgs,
}

/// Fails once a master has been silent for longer than it takes `gradhive train` to replace one.
fn check_silence(folder: &JobFolder, heard: Instant) -> Result<()> {
    let longest = TimeoutArgs::default().silence_timeout.0 + 5 * remote::RELAUNCH_WAIT;
    if heard.elapsed() < longest {
        return Ok(());
    }
    let master = folder
        .contact()?
        .map_or(String::new(), |contact| format!(" (pid {} at {})", contact.pid, contact.addr));
    Err(Error::failed(format!(
        "the master{master} didn't answer for {longest:?}; see {}",
        folder.logs().path(Role::Master).display()
    )))
}

pub fn scale(args: ScaleArgs) -> Result<()> {
    let request = ScaleRequest { workers: args.num_workers, servers: args.num_ps_pods };
    let (folder, runtime) = match args.target.resolve()? {
        (Target::Cluster(job), runtime) => {
            return report_scaling(runtime.block_on(cluster::scale(&job, request))?);
        }
        (Target::Folder(folder), runtime) => (folder, runtime),
    };
    remote::check_reach(&folder)?;
    runtime.block_on(async {
        let (mut remote, start) = (Remote::new(&folder), Instant::now());
        while remote::has_master(&folder).await? && folder.summary()?.is_none() {
            let attempt = |mut client: MasterClient| async move { client.scale(request).await };
            match remote.call_within(remote::SCALE_DEADLINE, attempt).await? {
                Some(answer) => return report_scaling(answer),
                None => check_silence(&folder, start)?,
            }
            sleep(POLL).await;
        }
        Err(Error::input(format!(
            "the job in {} isn't running; give the counts to `gradhive train`",
            args.target.job.display()
        )))
    })
}

fn report_scaling(answer: Result<ScaleResponse, CallError>) -> Result<()> {
    let answer = answer.map_err(|refusal| Error {
        message: refusal.message().unwrap_or_default().to_owned(),
        ..refusal.into()
    })?;
    print(&(answer.notes.join("\n") + "\n"))
}

/// Returns once the job has ended.
pub fn stop(args: StopArgs) -> Result<()> {
    let (folder, runtime) = match args.target.resolve()? {
        (Target::Cluster(job), runtime) => {
            return match runtime.block_on(cluster::stop(&job))? {
                Stopped::Already(word) => report_stop(word.summary, 0, true),
                Stopped::Now(word) => {
                    report_stop(word.summary, word.checkpoint_version.unwrap_or(0), false)
                }
                Stopped::Deleted => print(
                    "The job had no master to take a checkpoint, and was deleted. Its folder is kept.\n",
                ),
            };
        }
        (Target::Folder(folder), runtime) => (folder, runtime),
    };
    remote::check_reach(&folder)?;
    let was_over = !folder.is_running()? && folder.summary()?.is_some();
    let summary = runtime.block_on(async {
        let (mut remote, mut heard) = (Remote::new(&folder), Instant::now());
        // Asked again and again, since a master that dies takes the request with it.
        while remote::has_master(&folder).await? {
            if let Some(summary) = folder.summary()? {
                // A master that comes after this one is resuming the job, and is left alone.
                let ending = folder.generations().held()?;
                while ending.is_some()
                    && folder.generations().held()? == ending
                    && folder.summary()?.is_some()
                {
                    check_silence(&folder, heard)?;
                    sleep(POLL).await;
                }
                return Ok(summary);
            }
            if remote.stop(0).await? {
                heard = Instant::now();
            }
            check_silence(&folder, heard)?;
            sleep(POLL).await;
        }
        crate::supervise::end_without_master(&folder, &Error::stopped(None))?;
        Ok::<_, Error>(folder.summary()?.unwrap_or_default())
    })?;
    report_stop(summary, folder.checkpoints().latest_version()?.unwrap_or(0), was_over)
}

/// `version` is that of the latest checkpoint.
fn report_stop(summary: Summary, version: u64, was_over: bool) -> Result<()> {
    let saved = match summary.model_version.saturating_sub(version) {
        0 => format!("step {version}"),
        lost => format!(
            "step {version}: no later checkpoint could be taken, so {lost} or more steps will be redone"
        ),
    };
    match summary.status {
        _ if was_over => print(&format!(
            "The job had already ended: {}\n",
            gradhive_core::printable(&summary.cause)
        )),
        JobStatus::Stopped => print(&format!(
            "The job has stopped{}. The same `gradhive train` resumes it from {saved}.\n",
            summary.exported_version.map_or("", |_| ", and has exported its model")
        )),
        JobStatus::Succeeded => print("The job succeeded before it could be stopped.\n"),
        JobStatus::Failed => Err(Error::failed(summary.cause).within("the job failed")),
    }
}
