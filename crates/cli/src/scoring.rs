//! What `evaluate`, `predict` and `recommend` share: they score files, in workers that map the model or on servers that load it.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use gradhive_core::settings::{BadRecordLimit, JobFlags, Launcher, NameList, PathList};
use gradhive_core::{Error, ErrorKind, Result};
use gradhive_data::JobData;
use gradhive_launch::JobSpec;
use gradhive_model::metrics::Metric;
use gradhive_process::Signals;
use gradhive_score::{
    Outcome, Program, Purpose, RecommendRequest, Watcher, Written, recommend, score_files,
};
use gradhive_storage::{Evaluation, Manifest, Saved, Summary};
use tempfile::TempDir;

use crate::display::Display;
use crate::model_args::ModelArgs;
use crate::plugin::{apply_reader, scratch_folder};
use crate::supervise::{self, Failure};

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Scoring")]
pub struct ScoringArgs {
    #[command(flatten)]
    model: ModelArgs,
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
    /// Load the model into this many servers' memory [default: none; workers read its files]
    #[arg(long, value_name = "N")]
    num_ps_pods: Option<u32>,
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
    /// Files with the items that ndcg@K and hit@K rank [default: the model's catalogue]
    #[arg(long, value_name = "PATHS")]
    candidates: Option<PathList>,
    /// Of a log, score only each user's last N events
    #[arg(long, value_name = "N")]
    hold_out_last: Option<u32>,
}

impl MeasureArgs {
    pub fn with_candidates(candidates: Option<PathList>) -> Self {
        Self { candidates, ..Self::default() }
    }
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

pub struct Scoring {
    /// With servers, this job is run. Its folder holds the raw predictions either way.
    pub job_spec: JobSpec,
    saved: Arc<Saved>,
    has_servers: bool,
    scratch: TempDir,
    _converted: Option<TempDir>,
}

impl Scoring {
    pub fn new(
        saved: Arc<Saved>,
        data: PathList,
        MeasureArgs { metrics, group, eval_metrics_fn, loss, candidates, hold_out_last }: MeasureArgs,
        args: ScoringArgs,
    ) -> Result<Self> {
        let (scratch, model) = (scratch_folder("gradhive-evaluate-")?, saved.model());
        let inherits_metrics = metrics.is_none() && eval_metrics_fn.is_none();
        let flags = JobFlags {
            job_dir: Some(scratch.path().to_owned()),
            launcher: Some(Launcher::Local),
            column_names: args.column_names.or(Some(NameList(model.column_names.clone()))),
            metrics: metrics.or_else(|| inherits_metrics.then(|| saved_metrics(model, &group))),
            group,
            eval_metrics_fn,
            loss,
            candidates,
            hold_out_last,
            data_reader: args.data_reader,
            minibatch_size: args.minibatch_size,
            validation_data: Some(data),
            max_bad_records: args.max_bad_records.map(BadRecordLimit::Count),
            num_workers: args.num_workers,
            num_ps_pods: args.num_ps_pods,
            ..args.spelling.into_flags()
        };
        let mut job_spec = JobSpec {
            evaluate_model: Some(saved.folder().to_owned()),
            inherits_metrics,
            ..JobSpec::new(args.model.settings(&saved, flags)?)
        };
        job_spec.prepare_plugin()?;
        let _converted = apply_reader(&mut job_spec.settings, job_spec.plugin.as_ref())?;
        Ok(Self { job_spec, saved, has_servers: args.num_ps_pods.is_some(), scratch, _converted })
    }

    pub fn evaluate(&mut self) -> Result<Evaluation, Failure> {
        Ok(self.run(Vec::new())?.evaluation)
    }

    /// Also gives the raw predictions, each followed by its record's values of the named `outputs`.
    pub fn predict(&mut self, outputs: Vec<String>) -> Result<(Outcome, File), Failure> {
        self.job_spec.predicts = true;
        let outcome = self.run(outputs)?;
        Ok((outcome, File::open(self.job_spec.folder().predictions()).map_err(|_| self.lost())?))
    }

    fn lost(&self) -> Error {
        Error::failed(format!("{} has lost its files; set TMPDIR", self.scratch.path().display()))
    }

    fn run(&mut self, outputs: Vec<String>) -> Result<Outcome, Failure> {
        let outcome = match self.has_servers {
            true => self.run_on_servers(),
            false => self.run_without_servers(outputs).map_err(Failure::Own),
        };
        let model = self.saved.folder();
        if matches!(
            outcome,
            Err(Failure::Told(1 | 2)
                | Failure::Own(Error { kind: ErrorKind::Input | ErrorKind::Failed, .. }))
        ) && Saved::to_score(model).is_err_and(|error| error.kind == ErrorKind::Input)
        {
            return Err(Failure::Own(Error::failed(format!(
                "{} was removed before it was loaded, as a running job does with its older checkpoints; \
                 try again, stop the job first, or train with a higher --keep-checkpoint-max",
                model.display()
            ))));
        }
        outcome
    }

    fn run_on_servers(&mut self) -> Result<Outcome, Failure> {
        let outcome = supervise::run(self.job_spec.clone());
        // The error may point at the logs.
        self.scratch.disable_cleanup(matches!(outcome, Err(Failure::Told(1) | Failure::Own(_))));
        let Summary { model_version, records_evaluated: records, metrics, skew, baselines, .. } =
            outcome?;
        let index = self.job_spec.folder().index::<(String, JobData)>()?;
        Ok(Outcome {
            evaluation: Evaluation { model_version, records, metrics, skew, baselines },
            dataset: index
                .and_then(|(_, data)| data.validation)
                .ok_or_else(|| self.lost())?
                .dataset,
            outputs: Vec::new(),
        })
    }

    fn run_without_servers(&self, outputs: Vec<String>) -> Result<Outcome> {
        let JobSpec { predicts, inherits_metrics, .. } = self.job_spec;
        let no_room = |error| Error::failed(format!("can't write in TMPDIR: {error}"));
        let mut raw =
            BufWriter::new(File::create(self.job_spec.folder().predictions()).map_err(no_room)?);
        self.until_signal(Duration::ZERO, move |program, saved, scratch, watcher| {
            let purpose = match predicts {
                true => Purpose::Predict { outputs: &outputs, raw: &mut raw },
                false => Purpose::Evaluate { inherits_metrics },
            };
            let outcome = score_files(program, saved, (purpose, scratch), watcher)?;
            raw.flush().map(|()| outcome).map_err(no_room)
        })
    }

    pub fn recommend(&self, request: RecommendRequest) -> Result<Written> {
        /// In that time it removes its unfinished files.
        const GRACE: Duration = Duration::from_secs(2);
        if self.has_servers {
            return Err(Error::input(
                "`recommend` reads the model's files itself; drop --num-ps-pods",
            ));
        }
        self.until_signal(GRACE, move |program, saved, scratch, watcher| {
            recommend(program, saved, (&request, scratch), watcher)
        })
    }

    /// Does `work` on another thread, so that a signal needn't wait for a long read or a stuck model.
    /// After one, the work has so much `grace` to end by itself.
    fn until_signal<T: Send + 'static>(
        &self,
        grace: Duration,
        work: impl FnOnce(&Program, &Saved, &Path, &dyn Watcher) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let program =
            Program::new(&self.job_spec.plugin()?, self.job_spec.settings.clone(), &self.saved)?;
        let (saved, scratch) = (self.saved.clone(), self.scratch.path().to_owned());
        let (sender, mut outcome) = tokio::sync::oneshot::channel();
        let shown = Arc::new(Shown { display: Display::new(), signal: OnceLock::new() });
        gradhive_process::runtime(0)?.block_on(async {
            let (mut signals, watcher) = (Signals::new()?, shown.clone());
            std::thread::spawn(move || {
                sender.send(work(&program, &saved, &scratch, &*watcher)).is_ok()
            });
            let outcome = tokio::select! {
                outcome = &mut outcome => outcome.map_err(Error::failed)?,
                signal = signals.next() => {
                    let signal = shown.signal.get_or_init(|| signal).clone();
                    let _ = tokio::time::timeout(grace, outcome).await;
                    Err(signal)
                }
            };
            shown.display.clear();
            outcome
        })
    }
}

/// Shows how far the work is, and ends it once there has been a signal.
struct Shown {
    display: Display,
    signal: OnceLock<Error>,
}

impl Watcher for Shown {
    fn tell(&self, line: &str) {
        self.display.line(line);
    }

    fn progress(&self, records: u64, total: u64) -> Result<()> {
        self.display.scored(records, total);
        self.signal.get().cloned().map_or(Ok(()), Err)
    }
}
