//! What `evaluate` and `predict` share: a job in a temporary folder, whose servers are loaded from saved weights.

use std::path::{Path, PathBuf};

use gradhive_core::paths::anchored;
use gradhive_core::settings::{Device, JobFlags, Launcher, NameList, PathList, Settings};
use gradhive_core::{Error, ErrorKind, Result};
use gradhive_launch::{Consent, JobSpec, change_on_disk, zoo_to_score};
use gradhive_model::metrics::Metric;
use gradhive_process::working_dir;
use gradhive_storage::{Manifest, Saved, Summary, other_code_to_score};
use tempfile::TempDir;

use crate::plugin::{apply_reader, scratch_folder};
use crate::supervise::{self, Failure};

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Scoring")]
pub struct ScoringArgs {
    /// The plugin that trained it, whose code is run [default: that of its job, if you trained it]
    #[arg(long, value_name = "DIR")]
    model_zoo: Option<PathBuf>,
    /// Run the code that the model's folder names, although you didn't train it
    #[arg(long, value_name = "BOOL")]
    trust_code: Option<bool>,
    /// Score it although its plugin's code has changed since it was trained
    #[arg(long, value_name = "BOOL")]
    allow_changed_code: Option<bool>,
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

impl ScoringArgs {
    /// The zoo to score `weights` with, if its code may run and is theirs.
    fn checked_zoo(&self, weights: &Saved) -> Result<Option<PathBuf>> {
        let consent = Consent {
            model_zoo: self.model_zoo.as_deref(),
            names_reader: self.data_reader.is_some(),
            trusts_code: self.trust_code == Some(true),
        };
        let (zoo, code) = (zoo_to_score(weights, consent)?, &weights.model().plugin.code);
        match change_on_disk(code, zoo.as_deref(), &Default::default())? {
            Some(change) if self.allow_changed_code != Some(true) => {
                Err(other_code_to_score(&change))
            }
            _ => Ok(zoo),
        }
    }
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
    pub job_spec: JobSpec,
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
        let (saved, model_zoo) = (weights.model(), args.checked_zoo(weights)?);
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
            model_zoo,
            allow_changed_code: args.allow_changed_code,
            num_workers: args.num_workers,
            num_ps_pods: args.num_ps_pods,
            device: args.device,
            worker_threads: args.worker_threads,
            ..args.spelling.into_flags()
        };
        let settings = Settings::resolve(None, flags, &working_dir()?)?;
        settings.check_ranges()?;
        let mut job_spec = JobSpec {
            evaluate_model: Some(weights.folder().to_owned()),
            inherits_metrics,
            ..JobSpec::new(settings)
        };
        job_spec.prepare_plugin()?;
        let _converted = apply_reader(&mut job_spec.settings, job_spec.plugin.as_ref())?;
        Ok(Self { job_spec, scratch, _converted })
    }

    pub fn run(&mut self) -> Result<Summary, Failure> {
        let outcome = supervise::run(self.job_spec.clone());
        let model = self.job_spec.evaluate_model.as_deref().expect("`new` has set it");
        if matches!(
            outcome,
            Err(Failure::Told(1 | 2) | Failure::Own(Error { kind: ErrorKind::Input, .. }))
        ) && Saved::to_score(model).is_err_and(|error| error.kind == ErrorKind::Input)
        {
            return Err(Failure::Own(Error::failed(format!(
                "{} was removed before it was loaded, as a running job does with its older checkpoints; \
                 try again, stop the job first, or train with a higher --keep-checkpoint-max",
                model.display()
            ))));
        }
        // The error may point at the logs.
        self.scratch.disable_cleanup(matches!(outcome, Err(Failure::Told(1) | Failure::Own(_))));
        outcome
    }
}
