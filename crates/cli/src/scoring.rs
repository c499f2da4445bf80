//! What `evaluate` and `predict` share: a job in a temporary folder, whose servers are loaded from saved weights.

use std::path::{Path, PathBuf};

use gradhive_core::Result;
use gradhive_core::paths::anchored;
use gradhive_core::settings::{Device, JobFlags, Launcher, NameList, PathList, Settings};
use gradhive_launch::{Order, working_dir};
use gradhive_model::internal::Metric;
use gradhive_storage::{JobFolder, Manifest, Saved, Summary};
use tempfile::TempDir;

use crate::plugin::{apply_reader, scratch_folder};
use crate::supervise::{self, Failure};

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Scoring")]
pub struct ScoringArgs {
    /// The plugin that trained it, whose code is run [default: that of the job.toml beside it, or none]
    #[arg(long, value_name = "DIR")]
    pub model_zoo: Option<PathBuf>,
    /// The plugin's reader for the data; '' for none [default: as in training]
    #[arg(long, value_name = "NAME")]
    data_reader: Option<String>,
    /// The columns of files that have no header; '' if they have one [default: as in training]
    #[arg(long, value_name = "NAMES")]
    column_names: Option<NameList>,
    #[command(flatten)]
    spelling: crate::spelling::SpellingArgs,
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

/// What a model is judged by.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Metrics")]
pub struct MeasureArgs {
    /// The metrics to report [default: as in training]
    #[arg(long, value_name = "NAMES")]
    metrics: Option<NameList>,
    /// The column whose values make the groups of gauc and recall@K; it adds gauc to the default metrics [default: as in training]
    #[arg(long, value_name = "COLUMN")]
    group: Option<String>,
    /// One of the model's named sets of metrics; --metrics adds to it
    #[arg(long, value_name = "NAME")]
    eval_metrics_fn: Option<String>,
    /// One of the model's named losses [default: as in training]
    #[arg(long, value_name = "NAME")]
    loss: Option<String>,
}

/// The `--model-zoo` of the job whose folder holds `weights`, if it is still there.
fn zoo_of(weights: &Saved) -> Result<Option<PathBuf>> {
    for folder in weights.folder().ancestors().skip(1).take(2).map(JobFolder::new) {
        let job = match folder.is_job() {
            Ok(true) => folder.settings()?.unwrap_or_default(),
            Err(error) if error.kind == gradhive_core::ErrorKind::Failed => return Err(error),
            // The folders above a model may hold anything, or be closed to this user.
            Ok(false) | Err(_) => continue,
        };
        return match job.model_zoo.filter(|_| job.model_def == weights.model().plugin.model_def) {
            Some(zoo) if gradhive_storage::store::exists(&zoo)? => Ok(Some(zoo)),
            _ => Ok(None),
        };
    }
    Ok(None)
}

/// The metrics of training, and `gauc` if it suits a `group` that is given.
fn saved_metrics(saved: &Manifest, group: &Option<String>) -> NameList {
    let (mut metrics, mut schema) = (saved.spec.metrics.clone(), saved.inputs.clone());
    schema.group.clone_from(group);
    if !metrics.contains(&Metric::GroupAuc) {
        metrics.extend(Metric::named("gauc", &schema).ok());
    }
    NameList(metrics.iter().map(ToString::to_string).collect())
}

pub fn open_model(path: &Path) -> Result<Saved> {
    Saved::to_score(&anchored(&working_dir()?, path))
}

pub struct Scoring {
    pub order: Order,
    scratch: TempDir,
    _converted: Option<TempDir>,
}

impl Scoring {
    pub fn new(
        weights: &Saved,
        data: PathList,
        MeasureArgs { metrics, group, eval_metrics_fn, loss }: MeasureArgs,
        args: ScoringArgs,
    ) -> Result<Self> {
        let scratch = scratch_folder("gradhive-evaluate-")?;
        let saved = weights.model();
        let inherits_metrics = metrics.is_none() && eval_metrics_fn.is_none();
        let flags = JobFlags {
            job_dir: Some(scratch.path().to_owned()),
            launcher: Some(Launcher::Local),
            seed: Some(saved.seed),
            model_def: Some(saved.plugin.model_def.clone()),
            model_params: vec![saved.plugin.model_params.clone()],
            column_names: args.column_names.or(Some(NameList(saved.column_names.clone()))),
            metrics: metrics.or_else(|| inherits_metrics.then(|| saved_metrics(saved, &group))),
            group,
            eval_metrics_fn,
            loss: loss.or(saved.plugin.loss.clone()),
            data_reader: args.data_reader.or(saved.plugin.data_reader.clone()),
            minibatch_size: args.minibatch_size.or(Some(saved.minibatch_size)),
            validation_data: Some(data),
            max_bad_records: args.max_bad_records,
            model_zoo: args.model_zoo.map_or_else(|| zoo_of(weights), |given| Ok(Some(given)))?,
            num_workers: args.num_workers,
            num_ps_pods: args.num_ps_pods,
            device: args.device,
            worker_threads: args.worker_threads,
            ..args.spelling.into_flags()
        };
        let settings = Settings::resolve(None, flags, &working_dir()?)?;
        settings.check_ranges()?;
        let mut order = Order {
            evaluate_model: Some(weights.folder().to_owned()),
            inherits_metrics,
            ..Order::new(settings)
        };
        order.prepare_plugin()?;
        let _converted = apply_reader(&mut order.settings, order.plugin.as_ref())?;
        Ok(Self { order, scratch, _converted })
    }

    pub fn run(&mut self) -> Result<Summary, Failure> {
        let outcome = supervise::run(self.order.clone());
        // The error may point at the logs.
        self.scratch.disable_cleanup(matches!(outcome, Err(Failure::Told(1) | Failure::Own(_))));
        outcome
    }
}
