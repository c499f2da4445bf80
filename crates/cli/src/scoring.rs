//! What `evaluate` and `predict` share: a job in a temporary folder, whose servers are loaded from saved weights.

use std::path::{Path, PathBuf};

use gradhive_core::paths::anchored;
use gradhive_core::settings::{Device, JobFlags, Launcher, NameList, PathList, Settings};
use gradhive_core::{Error, Result};
use gradhive_launch::{Order, working_dir};
use gradhive_storage::{Saved, Summary};
use tempfile::TempDir;

use crate::supervise::{self, Failure};

#[derive(Clone, Debug, clap::Args)]
pub struct ScoringArgs {
    /// The worker program that trained it [default: gradhive-worker]
    #[arg(long, value_name = "PROGRAM")]
    pub model_zoo: Option<PathBuf>,
    /// The columns of files that have no header; '' if they have one [default: as in training]
    #[arg(long, value_name = "NAMES")]
    column_names: Option<NameList>,
    /// Skip and report up to this many malformed records [default: 0]
    #[arg(long, value_name = "N")]
    pub max_bad_records: Option<u32>,
    /// Records in a minibatch [default: as in training]
    #[arg(long, value_name = "N")]
    minibatch_size: Option<u32>,
    /// Worker processes [default: 1]
    #[arg(long, value_name = "N")]
    num_workers: Option<u32>,
    /// Server processes [default: 1]
    #[arg(long, value_name = "N")]
    num_ps_pods: Option<u32>,
    /// auto, cpu, cuda or cuda:N [default: auto]
    #[arg(long)]
    device: Option<Device>,
    /// Compute threads in each worker [default: 1]
    #[arg(long, value_name = "N")]
    worker_threads: Option<u32>,
}

pub fn open_model(path: &Path) -> Result<Saved> {
    Saved::to_score(&anchored(&working_dir()?, path))
}

pub struct Scoring {
    pub order: Order,
    scratch: TempDir,
}

impl Scoring {
    pub fn new(
        weights: &Saved,
        data: PathList,
        metrics: Option<NameList>,
        args: ScoringArgs,
    ) -> Result<Self> {
        let scratch = tempfile::Builder::new().prefix("gradhive-evaluate-").tempdir();
        let scratch =
            scratch.map_err(|e| Error::failed(format!("can't make a folder in TMPDIR: {e}")))?;
        let saved = weights.model();
        let saved_metrics =
            || NameList(saved.spec.metrics.iter().map(ToString::to_string).collect());
        let flags = JobFlags {
            job_dir: Some(scratch.path().to_owned()),
            launcher: Some(Launcher::Local),
            seed: Some(saved.seed),
            model_def: Some(saved.plugin.model_def.clone()),
            model_params: vec![saved.plugin.model_params.clone()],
            column_names: args.column_names.or(Some(NameList(saved.column_names.clone()))),
            metrics: Some(metrics.unwrap_or_else(saved_metrics)),
            minibatch_size: args.minibatch_size.or(Some(saved.minibatch_size)),
            validation_data: Some(data),
            max_bad_records: args.max_bad_records,
            model_zoo: args.model_zoo,
            num_workers: args.num_workers,
            num_ps_pods: args.num_ps_pods,
            device: args.device,
            worker_threads: args.worker_threads,
            ..JobFlags::default()
        };
        let settings = Settings::resolve(None, flags, &working_dir()?)?;
        settings.check_ranges()?;
        Ok(Self {
            order: Order {
                evaluate_model: Some(weights.folder().to_owned()),
                ..Order::new(settings)
            },
            scratch,
        })
    }

    pub fn run(&mut self) -> Result<Summary, Failure> {
        let outcome = supervise::run(self.order.clone());
        // The error may point at the logs.
        self.scratch.disable_cleanup(matches!(outcome, Err(Failure::Told(1) | Failure::Own(_))));
        outcome
    }
}
