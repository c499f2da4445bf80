//! What a test can see of a job.

use std::collections::BTreeMap;
use std::fs;

use gradhive_core::Role;
use gradhive_rpc::proto::ProgressResponse;
use gradhive_storage::{JobFolder, store};

use crate::Result;

/// How a running job stands, as its master says.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// What it is doing: `training`, `evaluating`, `exporting`, or other words that may change.
    pub activity: String,
    /// Steps applied. It falls when the job goes back to a checkpoint.
    pub model_version: u64,
    /// The records in those steps.
    pub records_trained: u64,
    /// The records in the whole job.
    pub records_total: u64,
    /// The step of the latest whole checkpoint.
    pub checkpoint_version: Option<u64>,
    /// Losses that the job has outlived.
    pub recoveries: u64,
    /// The processes that the master is in touch with.
    pub members: Vec<Role>,
    /// How many copies each shard has. Empty while the servers are being loaded, and with all-reduce.
    pub shard_copies: Vec<u32>,
}

impl Status {
    pub(crate) fn new(progress: ProgressResponse) -> Self {
        let members = progress.processes.iter().filter(|process| !process.addr.is_empty());
        let members = members.map(|process| {
            Role::from_name(&format!("{}-{}", process.role, process.id)).unwrap_or(Role::Master)
        });
        Self {
            members: members.collect(),
            activity: progress.activity,
            model_version: progress.model_version,
            records_trained: progress.records_trained,
            records_total: progress.records_total,
            checkpoint_version: progress.checkpoint_version,
            recoveries: progress.recoveries,
            shard_copies: progress.shard_copies,
        }
    }
}

/// How a job ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The exit status of the master or of `gradhive train`. `None` if a signal killed it.
    pub exit_code: Option<i32>,
    /// Why it ended, from the summary. Empty if there is none.
    pub cause: String,
    /// Steps applied.
    pub model_version: u64,
    /// The records in those steps.
    pub records_trained: u64,
    /// Of the exported model on the validation data.
    pub metrics: BTreeMap<String, f64>,
    /// The cause of each loss that the job outlived.
    pub recoveries: Vec<String>,
    /// Each file of the export, by name. Empty if there is none.
    pub export: BTreeMap<String, Vec<u8>>,
}

impl Outcome {
    pub(crate) fn read(folder: &JobFolder, exit_code: Option<i32>) -> Result<Self> {
        let (summary, mut export) = (folder.summary()?.unwrap_or_default(), BTreeMap::new());
        for file in store::found(fs::read_dir(folder.model()))?.into_iter().flatten() {
            let file = file?;
            export.insert(file.file_name().to_string_lossy().into_owned(), fs::read(file.path())?);
        }
        Ok(Self {
            exit_code,
            cause: summary.cause,
            model_version: summary.model_version,
            records_trained: summary.records_trained,
            metrics: summary.metrics,
            recoveries: summary.recoveries.into_iter().map(|recovery| recovery.cause).collect(),
            export,
        })
    }
}

/// The end of each log, under its name.
pub(crate) fn log_tails(folder: &JobFolder, command_log: &std::path::Path) -> String {
    const LINES: usize = 60;
    let roles = match folder.logs().roles() {
        Ok(roles) => roles,
        Err(error) => return format!("{error}\n"),
    };
    let logs = roles.into_iter().map(|role| (role.name(), folder.logs().path(role)));
    let tail = |(name, path)| {
        let text = String::from_utf8_lossy(&fs::read(path).ok()?).into_owned();
        let lines: Vec<&str> = text.lines().collect();
        Some(format!(
            "---- {name} ----\n{}\n",
            lines[lines.len().saturating_sub(LINES)..].join("\n")
        ))
    };
    logs.chain([("gradhive".to_owned(), command_log.to_owned())]).filter_map(tail).collect()
}
