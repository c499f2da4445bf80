//! What a coordinator is told once, when its master starts.

use std::path::{Path, PathBuf};
use std::time::Duration;

use gradhive_core::settings::{Launcher, Settings, Span};
use gradhive_storage::{CheckpointId, JobFolder};

/// What a job is for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Trains a model, and exports it.
    Train,
    /// Scores the export or checkpoint at this path on the validation data.
    Evaluate(PathBuf),
    /// The same on data with no labels, keeping the model's outputs.
    Predict(PathBuf),
}

/// The parts of a job that don't change while one master runs it.
#[derive(Clone, Debug)]
pub struct JobConfig {
    /// Checked, with `job_dir` filled in. `gradhive scale` changes the counts of processes elsewhere.
    pub settings: Settings,
    /// What the job is for.
    pub purpose: Purpose,
    /// The metrics in the settings are a saved model's own, and not ones that the user named.
    pub inherits_metrics: bool,
    /// A callback is to see each evaluation before the job goes on.
    pub is_reviewed: bool,
    /// `--ps-addrs`: servers that were started by hand, and are known by these addresses.
    pub server_addrs: Vec<String>,
    /// How long a process may take to appear.
    pub connect_timeout: Span,
    /// How long one may be silent before it counts as lost.
    pub silence_timeout: Span,
    /// What became of the master that this one replaces, in words.
    pub predecessor: Option<String>,
    /// When the command began, in seconds since 1970.
    pub began_s: f64,
    /// How much of the command's time had passed when this master started.
    pub elapsed_at_start: Duration,
}

impl JobConfig {
    /// The saved model that the job scores, unless it trains.
    pub fn model_to_score(&self) -> Option<&Path> {
        match &self.purpose {
            Purpose::Train => None,
            Purpose::Evaluate(path) | Purpose::Predict(path) => Some(path),
        }
    }

    /// Whether the master starts the servers and workers itself.
    pub fn launches(&self) -> bool {
        self.settings.launcher != Some(Launcher::None)
    }

    /// Used only for the paths in it.
    pub(crate) fn folder(&self) -> JobFolder {
        JobFolder::new(self.settings.job_dir.as_deref().expect("a job has a folder"))
    }

    pub(crate) fn checkpoint_path(&self, id: CheckpointId) -> PathBuf {
        self.folder().checkpoints().path(id)
    }
}
