//! `gradhive evaluate`: a job in a temporary folder, whose servers are loaded from saved weights.

use std::path::{Path, PathBuf};

use gradhive_core::Error;
use gradhive_core::settings::{Device, JobFlags, Launcher, NameList, PathList, Settings};
use gradhive_launch::Order;
use gradhive_storage::Saved;
use indicatif::HumanCount;

use crate::display::{metrics_table, print};
use crate::supervise::{self, Failure};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// An export, a checkpoint, or a job's folder
    #[arg(long, value_name = "DIR")]
    model: PathBuf,
    /// Files or folders to score it on
    #[arg(long, value_name = "PATHS")]
    validation_data: PathList,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// The worker program that trained it [default: gradhive-worker]
    #[arg(long, value_name = "PROGRAM")]
    model_zoo: Option<PathBuf>,
    /// The columns of files that have no header; '' if they have one [default: as in training]
    #[arg(long, value_name = "NAMES")]
    column_names: Option<NameList>,
    /// The metrics to report [default: as in training]
    #[arg(long, value_name = "NAMES")]
    metrics: Option<NameList>,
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

pub fn run(args: Args) -> Result<(), Failure> {
    let scratch = tempfile::Builder::new().prefix("gradhive-evaluate-").tempdir();
    let mut scratch =
        scratch.map_err(|e| Error::failed(format!("can't make a folder in TMPDIR: {e}")))?;
    let (json, order) = (args.json, order(args, scratch.path())?);
    let outcome = supervise::run(order);
    // The error may point at the logs.
    scratch.disable_cleanup(matches!(outcome, Err(Failure::Told(1) | Failure::Own(_))));
    let summary = outcome?;
    let (version, records, metrics) =
        (summary.model_version, summary.records_evaluated, summary.metrics);
    Ok(print(&match json {
        true => format!(
            "{}\n",
            serde_json::json!({"model_version": version, "records": records, "metrics": metrics})
        ),
        false => format!(
            "The model of step {version}, on {} records:\n{}",
            HumanCount(records),
            metrics_table(&metrics)
        ),
    })?)
}

fn order(args: Args, job_dir: &Path) -> gradhive_core::Result<Order> {
    if args.validation_data.0.is_empty() {
        return Err(Error::input("--validation-data names no file"));
    }
    let weights = Saved::to_score(&args.model)?;
    let saved = weights.model();
    let saved_metrics = saved.spec.metrics.iter().map(|metric| metric.name().to_owned());
    let flags = JobFlags {
        job_dir: Some(job_dir.to_owned()),
        launcher: Some(Launcher::Local),
        seed: Some(saved.seed),
        model_def: Some(saved.plugin.model_def.clone()),
        model_params: vec![saved.plugin.model_params.clone()],
        column_names: args.column_names.or(Some(NameList(saved.column_names.clone()))),
        metrics: args.metrics.or(Some(NameList(saved_metrics.collect()))),
        minibatch_size: args.minibatch_size.or(Some(saved.minibatch_size)),
        validation_data: Some(args.validation_data),
        model_zoo: args.model_zoo,
        num_workers: args.num_workers,
        num_ps_pods: args.num_ps_pods,
        device: args.device,
        worker_threads: args.worker_threads,
        ..JobFlags::default()
    };
    let here = gradhive_launch::working_dir()?;
    let settings = Settings::resolve(None, flags, &here)?;
    settings.check_ranges()?;
    Ok(Order { evaluate_model: Some(here.join(weights.folder())), ..Order::new(settings) })
}
