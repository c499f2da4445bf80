//! Finds out how a job stands: from its master, or else from what it has left.

use gradhive_core::settings::Export;
use gradhive_core::{Applied, Result};
use gradhive_launch::records_total;
use gradhive_model::metrics::Metric;
use gradhive_monitor::{Checkup, Details, History, Report};
use gradhive_rpc::proto::{Process, ProgressResponse, StreamProgress};
use gradhive_storage::{Contents, JobFolder, Recovery};

use crate::cluster::{self, Link};
use crate::remote::{self, Remote, ask_details};
use crate::target::Target;

/// Looks at one job, again and again.
pub struct Observer {
    target: Target,
    /// Whether reports have the curves and the events.
    with_history: bool,
    link: Link,
}

impl Observer {
    pub fn new(target: Target, with_history: bool) -> Self {
        Self { target, with_history, link: Link::default() }
    }

    pub async fn look(&mut self) -> Result<Report> {
        match &self.target {
            Target::Folder(folder) => {
                remote::check_certificates(folder)?;
                of_folder(folder, ask(folder, self.with_history).await?, self.with_history)
            }
            Target::Cluster(job) => cluster::report(job, &mut self.link, self.with_history).await,
        }
    }
}

/// Stands for the activity of a job that another user runs.
const NO_TOKEN: &str = "you lack its token, so this is as of its last checkpoint";

/// What came of asking a folder's master.
enum Asked {
    Answered(Box<(ProgressResponse, Details)>),
    Refused,
    NoAnswer,
}

fn of_folder(folder: &JobFolder, asked: Asked, with_history: bool) -> Result<Report> {
    let summary = folder.summary()?;
    let is_running =
        summary.is_none() && (!matches!(asked, Asked::NoAnswer) || folder.is_running()?);
    let lacks_token = is_running && matches!(asked, Asked::Refused);
    let (mut progress, mut details) = match asked {
        Asked::Answered(live) if is_running => *live,
        _ => (from_folder(folder, is_running)?, details_from_folder(folder, with_history)?),
    };
    if lacks_token {
        progress.activity = NO_TOKEN.to_owned();
    }
    // A new master answers for a moment before it has read the index.
    if progress.records_total == 0 {
        progress.records_total = records_total(folder)?;
    }
    if let Some(summary) = &summary {
        progress.recoveries = summary.recoveries.len() as u64;
        details.recoveries.clone_from(&summary.recoveries);
        // A job that no master ended has no time.
        details.elapsed_s = Some(summary.elapsed_s).filter(|&seconds| seconds > 0.0);
        let is_of_this_end = |checkup: &Checkup| checkup.elapsed_s == details.elapsed_s;
        details.checkup = folder.checkup()?.filter(is_of_this_end).unwrap_or_default();
    }
    Ok(Report { summary, is_running, lacks_token, progress, details, ..Default::default() })
}

async fn ask(folder: &JobFolder, with_history: bool) -> Result<Asked> {
    // A new master holds the folder for a moment before it listens.
    for attempts_left in (0..3).rev() {
        if !remote::has_master(folder).await? {
            break;
        }
        let mut remote = Remote::new(folder);
        if let Some(progress) = remote.progress().await? {
            // The job may end between the two calls.
            let details = remote.call(|client| ask_details(client, with_history)).await?;
            let details = details.and_then(Result::ok).unwrap_or_default();
            return Ok(Asked::Answered((progress, details).into()));
        }
        if attempts_left == 0 && remote.was_refused() {
            return Ok(Asked::Refused);
        }
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    }
    Ok(Asked::NoAnswer)
}

/// How far the latest sound checkpoint is.
pub fn last_saved(folder: &JobFolder) -> Result<Applied> {
    let latest = folder.checkpoints().latest_sound()?;
    Ok(latest.map(|checkpoint| checkpoint.contents().applied.clone()).unwrap_or_default())
}

/// Those in the last master's journal.
pub fn recoveries(folder: &JobFolder) -> Result<Vec<Recovery>> {
    let journal = folder.generations().journal::<serde_json::Value>()?;
    Ok(journal
        .and_then(|mut journal| serde_json::from_value(journal.get_mut("recoveries")?.take()).ok())
        .unwrap_or_default())
}

/// What can be said with no master to ask.
fn from_folder(folder: &JobFolder, is_running: bool) -> Result<ProgressResponse> {
    let applied = last_saved(folder)?;
    let has_ended = !is_running && folder.summary()?.is_some();
    let mut marked = if has_ended { Vec::new() } else { gradhive_process::find_marked(folder)? };
    marked.sort_by_key(|process| process.role);
    let process = |process: gradhive_process::Marked| {
        let (role, id) = process.role.parts();
        Process { role: role.to_owned(), id, addr: String::new(), pid: process.pid }
    };
    Ok(ProgressResponse {
        activity: "its master isn't answering".to_owned(),
        model_version: applied.version(),
        records_trained: applied.records,
        recoveries: recoveries(folder)?.len() as u64,
        checkpoint_version: folder.checkpoints().latest_version()?,
        stream: stream_from_folder(folder)?,
        processes: marked.into_iter().map(process).collect(),
        ..ProgressResponse::default()
    })
}

fn stream_from_folder(folder: &JobFolder) -> Result<Option<StreamProgress>> {
    if !folder.settings()?.is_some_and(|job| job.is_stream()) {
        return Ok(None);
    }
    Ok(Some(StreamProgress {
        published_version: folder.published().to_serve()?.map(|own| own.version()),
        hold: folder.published().hold()?.map(|own| own.why),
        ..StreamProgress::default()
    }))
}

fn details_from_folder(folder: &JobFolder, with_history: bool) -> Result<Details> {
    if !with_history {
        return Ok(Details::default());
    }
    let (settings, checkpoints) = (folder.settings()?.unwrap_or_default(), folder.checkpoints());
    let latest = checkpoints.latest_sound()?;
    let saved = latest.as_ref().map(|latest| latest.contents());
    let best = saved.and_then(|saved| saved.decisions.best.as_ref());
    let best = best.filter(|_| settings.export != Some(Export::Last));
    let first_metric = saved.and_then(|Contents { model, .. }| {
        let reported = Metric::reported(&model.spec.metrics, &model.inputs);
        reported.into_iter().next().map(|(name, ..)| name)
    });
    Ok(Details {
        job_name: settings.job_name,
        model_def: settings.model_def,
        monitor: settings.monitor.or(first_metric),
        checkpoints: checkpoints.list()?.iter().map(|id| id.version).collect(),
        best_version: best.map(|best| best.model_version),
        recoveries: recoveries(folder)?,
        history: History::read(folder)?,
        ..Default::default()
    })
}
