//! What the JSON files of a job folder hold.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::SystemTime;

use gradhive_core::stream::StreamState;
use gradhive_core::{Error, ErrorKind};
use gradhive_model::metrics::{Baseline, Skew};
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
        match error.kind {
            ErrorKind::Signal(_) | ErrorKind::Stopped => Self::Stopped,
            ErrorKind::Input | ErrorKind::Failed => Self::Failed,
        }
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
    pub step_ms: Option<Breakdown>,
    pub startup_s: Option<f64>,
    pub elapsed_s: f64,
    pub metrics: BTreeMap<String, f64>,
    #[serde(default)]
    pub skew: Skew,
    #[serde(default)]
    pub baselines: BTreeMap<String, Baseline>,
    pub recoveries: Vec<Recovery>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub processors: Vec<String>,
    #[serde(default)]
    pub records_skipped: u64,
    #[serde(default)]
    pub table_rows: BTreeMap<String, u64>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub table_waiting_ids: BTreeMap<String, u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kubernetes_uid: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub had_bad_input: bool,
}

impl Summary {
    /// Itself if the job succeeded, and else the error that it ended with.
    pub fn outcome(self) -> Result<Self, Error> {
        match self.status {
            JobStatus::Succeeded => Ok(self),
            JobStatus::Failed => Err(Error::failed(self.cause)),
            JobStatus::Stopped => Err(Error { kind: ErrorKind::Stopped, message: self.cause }),
        }
    }
}

/// A worker's mean milliseconds for one minibatch. docs/performance.md describes each field.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Breakdown {
    pub read: f64,
    pub pull: f64,
    pub compute: f64,
    pub push: f64,
    pub wait: f64,
}

/// A loss that the job outlived. docs/formats.md describes each field.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Recovery {
    pub role: String,
    pub id: u32,
    pub cause: String,
    pub model_version: u64,
    pub steps_redone: u64,
    pub elapsed_s: f64,
}

/// One scheduled evaluation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Evaluation {
    pub model_version: u64,
    pub records: u64,
    pub metrics: BTreeMap<String, f64>,
    #[serde(default)]
    pub skew: Skew,
    #[serde(default)]
    pub baselines: BTreeMap<String, Baseline>,
}

/// What the master has decided so far, and a rollback takes back: by evaluations, and of a stream's steps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Decisions {
    /// The last that was judged.
    pub latest: Option<Evaluation>,
    /// By the monitored metric.
    pub best: Option<Evaluation>,
    /// Evaluations since the best.
    pub since_best: u32,
    /// Evaluations since the best, or since the rate was last lowered.
    pub since_best_or_lowering: u32,
    /// All reductions of the rate on a plateau, multiplied.
    pub rate_scale: f64,
    /// Which of a stream's records make which steps.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stream: Option<StreamState>,
}

impl Default for Decisions {
    fn default() -> Self {
        Self {
            latest: None,
            best: None,
            since_best: 0,
            since_best_or_lowering: 0,
            rate_scale: 1.0,
            stream: None,
        }
    }
}

impl Decisions {
    /// The version of the last evaluation, or 0.
    pub fn judged_version(&self) -> u64 {
        self.latest.as_ref().map_or(0, |latest| latest.model_version)
    }
}

/// A line of `metrics.jsonl`. docs/formats.md describes each field.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum MetricsLine {
    Train(TrainLine),
    Evaluation {
        elapsed_s: f64,
        time: Option<f64>,
        model_version: u64,
        epochs: u64,
        records: u64,
        metrics: BTreeMap<String, f64>,
    },
}

/// How training has gone since the line before.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct TrainLine {
    pub elapsed_s: f64,
    pub time: Option<f64>,
    pub model_version: u64,
    pub records_trained: u64,
    pub loss: f64,
    pub samples_per_s: Option<f64>,
    pub recent_samples_per_s: Option<f64>,
    pub learning_rate_factor: f64,
    pub learning_rate: Option<f64>,
    pub staleness: Option<f64>,
    #[serde(default)]
    pub table_rows: BTreeMap<String, u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lag_records: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lag_files: Option<u64>,
}

/// Seconds since 1970, as `time` holds them.
pub fn time_now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as f64 / 1e3
}

/// A line of `events.jsonl`: something that the person running the job should read.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// Since the command that runs the job started.
    pub elapsed_s: f64,
    /// Plain words.
    pub message: String,
    /// Seconds since 1970.
    pub time: Option<f64>,
    /// The steps applied by then.
    pub model_version: Option<u64>,
    /// What it is about.
    #[serde(default)]
    pub kind: EventKind,
}

/// What an event is about.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum EventKind {
    Evaluation,
    Lost,
    Scaling,
    #[default]
    #[serde(other)]
    Other,
}

/// `master.json`, present while a master listens.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MasterContact {
    /// `host:port`.
    pub addr: String,
    /// Its process id.
    pub pid: u32,
    /// Its `--tls-dir`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tls_dir: Option<PathBuf>,
    /// The Job that its pod belongs to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kubernetes: Option<KubernetesJob>,
    /// Where it serves the job's page.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dashboard: Option<SocketAddr>,
}

/// One submission of a job to Kubernetes, over any number of masters.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct KubernetesJob {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// When its first master started.
    pub began: SystemTime,
}
