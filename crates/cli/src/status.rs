//! `gradhive status`.

use std::collections::BTreeMap;

use gradhive_core::{Applied, Result, printable};
use gradhive_launch::records_total;
use gradhive_rpc::proto::{Process, ProgressResponse};
use gradhive_storage::{JobFolder, Recovery, Summary};
use indicatif::HumanCount;
use serde_json::json;

use crate::display::{self, metrics_table, print};
use crate::remote::{self, Remote};
use crate::target::{Target, TargetArgs};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: TargetArgs,
    /// Print it as JSON
    #[arg(long)]
    json: bool,
}

/// What is known of a job.
#[derive(Debug, Default)]
pub struct Report {
    /// Once it has ended.
    pub summary: Option<Summary>,
    pub is_running: bool,
    pub progress: ProgressResponse,
    /// On Kubernetes, the pod of each role and id.
    pub pods: BTreeMap<(String, u32), String>,
}

pub fn run(args: Args) -> Result<()> {
    let report = match args.target.resolve()? {
        (Target::Folder(folder), runtime) => {
            remote::check_certificates(&folder)?;
            of_folder(&folder, runtime.block_on(ask(&folder)))
        }
        (Target::Cluster(job), runtime) => runtime.block_on(crate::cluster::report(&job))?,
    };
    show(report, args.json)
}

fn of_folder(folder: &JobFolder, live: Option<ProgressResponse>) -> Report {
    let summary = folder.summary();
    let is_running = summary.is_none() && (live.is_some() || folder.is_running());
    let mut progress =
        live.filter(|_| is_running).unwrap_or_else(|| from_folder(folder, is_running));
    // A new master answers for a moment before it has read the index.
    if progress.records_total == 0 {
        progress.records_total = records_total(folder);
    }
    if let Some(summary) = &summary {
        progress.recoveries = summary.recoveries.len() as u64;
    }
    Report { summary, is_running, progress, pods: BTreeMap::new() }
}

fn show(Report { summary, is_running, mut progress, pods }: Report, as_json: bool) -> Result<()> {
    let (status, cause) = match &summary {
        Some(summary) => {
            (progress.model_version, progress.records_trained) =
                (summary.model_version, summary.records_trained);
            (json!(summary.status), Some(summary.cause.as_str()))
        }
        None if is_running => (json!("running"), None),
        None => (
            json!("interrupted"),
            Some("its master ended without finishing it; the same `gradhive train` resumes it"),
        ),
    };
    if as_json {
        let process =
            |Process { role, id, addr, pid }: &Process| match pods.get(&(role.clone(), *id)) {
                Some(pod) => json!({"role": role, "id": id, "addr": addr, "pod": pod}),
                None => json!({"role": role, "id": id, "addr": addr, "pid": pid}),
            };
        let report = json!({
            "status": status,
            "cause": cause,
            "activity": is_running.then_some(&progress.activity),
            "model_version": progress.model_version,
            "records_trained": progress.records_trained,
            "records_total": progress.records_total,
            "samples_per_s": progress.samples_per_s,
            "checkpoint_version": progress.checkpoint_version,
            "recoveries": progress.recoveries,
            "notes": progress.notes,
            "processes": progress.processes.iter().map(process).collect::<Vec<_>>(),
        });
        return print(&format!("{report}\n"));
    }
    let headline = cause.map_or_else(|| display::status(&progress), printable);
    let metrics = summary.as_ref().map_or(String::new(), |summary| metrics_table(&summary.metrics));
    print(&format!(
        "{}: {headline}\n{}{metrics}",
        status.as_str().unwrap_or_default(),
        details(&progress, &pods)
    ))
}

async fn ask(folder: &JobFolder) -> Option<ProgressResponse> {
    // A new master holds the folder for a moment before it listens.
    for _ in 0..3 {
        if !remote::has_master(folder).await {
            break;
        }
        if let Some(progress) = Remote::new(folder).progress().await {
            return Some(progress);
        }
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    }
    None
}

/// How far the latest sound checkpoint is.
pub fn last_saved(folder: &JobFolder) -> Applied {
    let latest = folder.checkpoints().latest_sound();
    latest.map(|checkpoint| checkpoint.contents().applied.clone()).unwrap_or_default()
}

/// Those in the last master's notes.
pub fn recoveries(folder: &JobFolder) -> Vec<Recovery> {
    let notes = folder.generations().notes::<serde_json::Value>();
    notes
        .and_then(|mut notes| serde_json::from_value(notes.get_mut("recoveries")?.take()).ok())
        .unwrap_or_default()
}

/// What can be said with no master to ask.
fn from_folder(folder: &JobFolder, is_running: bool) -> ProgressResponse {
    let applied = last_saved(folder);
    let mut marked = gradhive_launch::find_marked(folder);
    marked.sort_by_key(|process| process.role);
    let process = |process: gradhive_launch::Marked| {
        let (role, id) = process.role.parts();
        Process { role: role.to_owned(), id, addr: String::new(), pid: process.pid }
    };
    ProgressResponse {
        activity: "its master isn't answering".to_owned(),
        model_version: applied.version(),
        records_trained: applied.records,
        recoveries: recoveries(folder).len() as u64,
        checkpoint_version: folder.checkpoints().list().pop().map(|id| id.version),
        processes: marked
            .into_iter()
            .filter(|_| is_running || folder.summary().is_none())
            .map(process)
            .collect(),
        ..ProgressResponse::default()
    }
}

fn details(progress: &ProgressResponse, pods: &BTreeMap<(String, u32), String>) -> String {
    let (trained, total) =
        (HumanCount(progress.records_trained), HumanCount(progress.records_total));
    let saved =
        progress.checkpoint_version.map_or("none".to_owned(), |version| format!("step {version}"));
    let mut text = format!(
        "step {}, {trained} of {total} records\nlatest checkpoint: {saved}\nrecoveries: {}\n",
        progress.model_version, progress.recoveries
    );
    // No master has said how far the job is, and its folder is out of reach or has no index yet.
    if progress.records_total == 0 && progress.model_version == 0 {
        text.clear();
    }
    text.extend(progress.notes.iter().map(|note| format!("note: {note}\n")));
    for Process { role, id, addr, pid } in &progress.processes {
        let place = pods
            .get(&(role.clone(), *id))
            .map_or(format!("pid {pid:<8}"), |pod| format!("pod {pod}"));
        text += format!("  {role:<6} {id:<3} {place} {addr}").trim_end();
        text.push('\n');
    }
    text
}
