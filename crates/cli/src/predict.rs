//! `gradhive predict`.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use gradhive_core::Error;
use gradhive_core::paths::anchored;
use gradhive_core::settings::{NameList, PathList};
use gradhive_data::Output;
use gradhive_process::Signals;
use gradhive_score::Outcome;
use gradhive_storage::Evaluation;
use indicatif::HumanCount;

use crate::display::{print, skew_lines};
use crate::model_args::{ModelArgs, open_model};
use crate::scoring::{Scoring, ScoringArgs};
use crate::supervise::Failure;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// An export, a checkpoint, or a job's folder
    #[arg(long, value_name = "DIR")]
    model: PathBuf,
    /// Files, folders, globs or URLs; they need no label
    #[arg(long, value_name = "PATHS")]
    prediction_data: PathList,
    /// A .csv or .parquet file, or its URL. It gets a row for each input row, in order
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
    /// Columns of the input to put before the predictions
    #[arg(long, value_name = "NAMES")]
    keep_columns: Option<NameList>,
    /// Other outputs of the model to put after them, such as a tower's vectors
    #[arg(long, value_name = "NAMES", conflicts_with = "num_ps_pods")]
    outputs: Option<NameList>,
    /// Print the result as a line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    scoring: ScoringArgs,
}

pub fn run(args: Args) -> Result<(), Failure> {
    if args.prediction_data.0.is_empty() {
        return Err(Error::input("--prediction-data names no file").into());
    }
    let saved = Arc::new(open_model(&args.model)?);
    let [kept, named] = [args.keep_columns, args.outputs].map(|names| names.unwrap_or_default().0);
    let mut scoring =
        Scoring::new(saved.clone(), args.prediction_data, Default::default(), args.scoring)?;
    let path = anchored(&gradhive_process::working_dir()?, &args.output);
    let output =
        Output::new(&path, &saved.model().inputs, &scoring.job_spec.settings, (&kept, &named))?;
    let (Outcome { evaluation, dataset, outputs }, raw) = scoring.predict(named)?;
    let Evaluation { model_version: version, skew, .. } = evaluation;

    let (runtime, signal) = (gradhive_process::runtime(1)?, Arc::new(OnceLock::new()));
    let (mut signals, slot) = (runtime.block_on(async { Signals::new() })?, signal.clone());
    runtime.spawn(async move { slot.set(signals.next().await) });
    let rows = output
        .write(&dataset, &outputs, BufReader::new(Interruptible(raw, &signal)))
        .map_err(|error| signal.get().cloned().unwrap_or(error))?;
    if args.json {
        let output = path.to_string_lossy();
        let result = serde_json::json!({"model_version": version, "rows": rows, "output": output, "skew": skew});
        return Ok(print(&format!("{result}\n"))?);
    }
    Ok(print(&format!(
        "Wrote {} rows from the model of step {version} to {}\n{}",
        HumanCount(rows),
        path.display(),
        skew_lines(&skew)
    ))?)
}

#[derive(Debug, clap::Args)]
pub struct ScorerArgs {
    #[arg(long)]
    model: PathBuf,
    #[command(flatten)]
    code: ModelArgs,
}

/// Prints a [`gradhive_score::Program`] as JSON.
pub fn describe_scorer(args: &ScorerArgs) -> Result<(), Error> {
    let program = args.code.program(&open_model(&args.model)?, Default::default())?;
    print(&serde_json::to_string(&program).map_err(Error::input)?)
}

/// Fails once there has been a signal, so that the unfinished output is removed.
struct Interruptible<'a>(File, &'a OnceLock<Error>);

impl Read for Interruptible<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.1
            .get()
            .map_or_else(|| self.0.read(out), |signal| Err(io::Error::other(signal.clone())))
    }
}
