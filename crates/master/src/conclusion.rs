//! What a master does last: it writes the summary and dismisses the others, or hands them to a successor.

use std::time::Duration;

use futures_util::future::join_all;
use gradhive_core::settings::Settings;
use gradhive_core::{Error, ErrorKind, Result};
use gradhive_launch::Launcher;
use gradhive_monitor::Checkup;
use gradhive_storage::{JobStatus, Summary};
use tokio::task::JoinHandle;

use crate::master::Master;
use crate::service::Service;
use crate::{calls, launching, status};

/// The longest that workers are given to hear that the job has ended.
const NOTIFY_TIMEOUT: Duration = Duration::from_secs(1);
/// A short `--connect-timeout` must not cut off an end that is only slow.
const LEAST_TIME_TO_END: Duration = Duration::from_secs(30);

/// Ends this process unless the task is aborted in time. A write to a disk that hangs can't be cancelled,
/// and the master would go on answering calls, so nothing else would end a job that has its `outcome`.
pub(crate) fn exit_if_it_hangs(master: &Master, outcome: &Result<String>) -> JoinHandle<()> {
    let limit = master.job_spec.timeouts.connect_timeout.0.max(LEAST_TIME_TO_END);
    let error = Error::failed(format!(
        "{}, but the job's last writes to {} didn't end in {limit:?}; check that storage, and run the same command again",
        outcome.as_ref().unwrap_or_else(|error| &error.message),
        master.folder.path().display()
    ));
    tokio::spawn(async move {
        gradhive_process::timeout_awake(limit, std::future::pending::<()>()).await;
        let _ = gradhive_process::exit_with(Err(error.clone()));
        std::process::exit(error.exit_code().into());
    })
}

/// Writes the summary. From then on the job has ended, whatever becomes of this process.
/// A command that is refused before it has trained leaves the job as it had ended `earlier`.
pub(crate) fn write_summary(
    master: &Master,
    (outcome, kubernetes_uid): (&Result<String>, Option<String>),
    earlier: Option<(Summary, Settings)>,
) -> Result<()> {
    let (status, cause) = match outcome {
        Ok(cause) => (JobStatus::Succeeded, cause.clone()),
        Err(error) => (JobStatus::of(error), error.message.clone()),
    };
    let had_bad_input = outcome.as_ref().is_err_and(|error| error.kind == ErrorKind::Input);
    let step_ms = master.step_times.lock().breakdown();
    let (summary, journal, has_started) = master.read(|coordinator| {
        (coordinator.summary(), coordinator.journal().clone(), coordinator.progress().started)
    });
    let summary = Summary { status, cause, step_ms, had_bad_input, kubernetes_uid, ..summary };
    master.ending.send_replace(Some(summary.clone()));
    let (folder, monitor) = (&master.folder, &master.monitor);
    if let Some((summary, settings)) = earlier.filter(|_| had_bad_input && !has_started) {
        return folder.write_settings(&settings).and(folder.finish(summary));
    }

    let elapsed_s = master.elapsed().as_secs_f64();
    let clean = || {
        if let Err(error) = folder.checkpoints().clean(master.lease.generation(), None, None) {
            tracing::warn!("unfinished checkpoints stay: {error}");
        }
        Ok(())
    };
    let write = || {
        monitor.event_files.flush();
        monitor.event_files.take_warning().into_iter().for_each(|warning| master.tell(warning));
        master.events.flush().unwrap_or_else(|error| tracing::warn!("{error}"));
        tracing::info!(?status, "the job has ended");
        let written = folder.finish(Summary { elapsed_s, ..summary });
        let close_journal = || master.lease.write_journal(&journal.closed());
        let closed = folder.both(close_journal, || {
            if has_started {
                write_checkup(master, elapsed_s);
            }
            Ok(())
        });
        written.and(closed)
    };
    // On a disk the cleaning goes first, so on a full one it makes room for the summary.
    folder.both(clean, write).map(drop)
}

/// It shows how the processes fared. No job fails for want of it.
fn write_checkup(master: &Master, elapsed_s: f64) {
    let mut checkup =
        Checkup { elapsed_s: Some(elapsed_s), ..status::details(master, false).checkup };
    checkup.processes.iter_mut().for_each(|vitals| vitals.metrics_port = None);
    master.folder.write_checkup(&checkup).unwrap_or_else(|error| tracing::warn!("{error}"));
}

/// Tells every process that can be reached in a moment that the job has ended.
pub(crate) async fn dismiss_all(master: &Master, service: &Service) {
    // Workers first, so that none takes the servers' going for a failure.
    let _ = tokio::time::timeout(NOTIFY_TIMEOUT, service.all_workers_know_of_end()).await;
    dismiss_servers(master, true).await;
}

/// Leaves the job's processes running for the next master, except those that are in its way.
pub(crate) async fn hand_over(master: &Master, launcher: Option<Box<dyn Launcher>>) {
    dismiss_servers(master, false).await;
    if let Some(mut launcher) = launcher {
        launching::withdraw_waiting_workers(launcher.as_mut()).await;
        gradhive_process::flush_log();
        master.folder.logs().ship();
    }
}

/// Dismisses all servers if the job has ended, and else those that wait for a checkpoint before they go.
async fn dismiss_servers(master: &Master, job_ended: bool) {
    let servers = master.read(|coordinator| Vec::from_iter(coordinator.servers()));
    let going = servers.into_iter().filter(|(.., is_leaving)| job_ended || *is_leaving);
    let dismiss = |(server, incarnation, _)| {
        calls::dismiss((server, incarnation), master.token.clone(), job_ended)
    };
    join_all(going.map(dismiss)).await;
}
