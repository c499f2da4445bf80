//! What the JSON files of a job folder hold.

use std::collections::BTreeMap;

use gradhive_core::{Error, ErrorKind};
use serde::{Deserialize, Serialize};

/// How a job ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum JobStatus {
    Succeeded,
    #[default]
    Failed,
    Stopped,
}

impl JobStatus {
    /// The status of a job that ended with `error`.
    pub fn of(error: &Error) -> Self {
        if matches!(error.kind, ErrorKind::Signal(_)) { Self::Stopped } else { Self::Failed }
    }
}

/// `summary.json`. docs/formats.md describes each field.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Summary {
    pub format_version: u32,
    pub status: JobStatus,
    pub cause: String,
    pub model_version: u64,
    pub exported_version: Option<u64>,
    pub records_trained: u64,
    pub records_evaluated: u64,
    pub samples_per_s: Option<f64>,
    pub startup_s: Option<f64>,
    pub elapsed_s: f64,
    pub metrics: BTreeMap<String, f64>,
    pub recoveries: Vec<serde_json::Value>,
}

/// A line of `metrics.jsonl`. docs/formats.md describes each field.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum MetricsLine {
    Train {
        elapsed_s: f64,
        model_version: u64,
        records_trained: u64,
        loss: f64,
        samples_per_s: Option<f64>,
        learning_rate_factor: f64,
    },
    Evaluation {
        elapsed_s: f64,
        model_version: u64,
        epochs: u64,
        records: u64,
        metrics: BTreeMap<String, f64>,
    },
}

/// A line of `events.jsonl`: something that the person running the job should read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// Since the master started.
    pub elapsed_s: f64,
    /// Plain words.
    pub message: String,
}

/// `master.json`, present while a master listens.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MasterContact {
    /// `host:port`.
    pub addr: String,
    /// Its process id.
    pub pid: u32,
}
