//! What a meeting keeps in its `--job-dir`. docs/formats.md describes the files.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gradhive_core::{Error, Result};
use gradhive_storage::store::{self, Writer};
use gradhive_storage::{JobFolder, JobStatus};
use serde::Serialize;

use crate::offer::address;
use crate::session::Session;

const FORMAT_VERSION: u32 = 1;
const SUMMARY: &str = "summary.json";

/// Holds the format's version, the token, and who hosts.
pub(crate) fn meeting_folder(job_dir: &Path) -> JobFolder {
    JobFolder::new(&job_dir.join("meeting"))
}

/// Readies `job_dir` for a meeting, unless that would overwrite what is another's.
pub(crate) fn prepare(job_dir: &Path) -> Result<JobFolder> {
    let (folder, is_there) = (meeting_folder(job_dir), |name| store::exists(&job_dir.join(name)));
    // First, since it takes a wrong bucket or key for bad input.
    folder.is_job()?;
    let why = match () {
        () if is_there(".gradhive")? => "holds a job of `gradhive train`",
        () if is_there(SUMMARY)? && !folder.is_job()? => {
            "has a summary.json that a run would overwrite"
        }
        () => return folder.create().map(|_| folder),
    };
    Err(Error::input(format!("{} {why}; choose another --job-dir", job_dir.display())))
}

#[derive(Serialize)]
struct Rank {
    role: String,
    index: u32,
    rank: Option<u32>,
    addr: String,
    exit_code: Option<i32>,
    outcome: String,
}

#[derive(Serialize)]
pub(crate) struct Summary {
    format_version: u32,
    status: JobStatus,
    cause: String,
    attempts: u32,
    restarts: Vec<String>,
    elapsed_s: f64,
    ranks: Vec<Rank>,
}

impl Summary {
    pub(crate) fn of(session: &Session, elapsed: Duration) -> Self {
        let (attempt, verdict) =
            (&session.attempt, session.attempt.verdict.clone().unwrap_or_default());
        let ranks =
            attempt.copies.iter().zip(attempt.endings.values()).map(|(copy, ending)| Rank {
                role: copy.role.clone(),
                index: copy.index,
                rank: copy.rank,
                addr: address(&copy.host, copy.port),
                exit_code: ending.exit_code,
                outcome: ending.outcome.clone(),
            });
        Self {
            format_version: FORMAT_VERSION,
            status: crate::verdict::outcome(&verdict)
                .map_or_else(|error| JobStatus::of(&error), |()| JobStatus::Succeeded),
            cause: verdict.cause,
            attempts: attempt.number + 1,
            restarts: session.restarts.clone(),
            elapsed_s: elapsed.as_secs_f64(),
            ranks: ranks.collect(),
        }
    }

    /// That of a meeting whose host was lost.
    pub(crate) fn without_host(error: &Error, attempt: u32, elapsed: Duration) -> Self {
        Self {
            format_version: FORMAT_VERSION,
            status: JobStatus::of(error),
            cause: error.message.clone(),
            attempts: attempt + 1,
            restarts: Vec::new(),
            elapsed_s: elapsed.as_secs_f64(),
            ranks: Vec::new(),
        }
    }

    pub(crate) fn path(job_dir: &Path) -> PathBuf {
        job_dir.join(SUMMARY)
    }

    pub(crate) fn write(&self, job_dir: &Path) -> Result<()> {
        let path = Self::path(job_dir);
        let attempt = || {
            let mut file = Writer::new(&path)?;
            writeln!(file, "{}", serde_json::to_string_pretty(self)?).and_then(|()| file.finish())
        };
        attempt().map_err(|e| Error::failed(format!("can't write {}: {e}", path.display())))
    }
}
