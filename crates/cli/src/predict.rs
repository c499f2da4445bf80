//! `gradhive predict`.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use gradhive_core::Error;
use gradhive_core::paths::anchored;
use gradhive_core::settings::{NameList, PathList};
use gradhive_data::{JobData, Output};
use gradhive_process::Signals;
use gradhive_storage::Summary;
use indicatif::HumanCount;

use crate::display::{print, skew_lines};
use crate::scoring::{Scoring, ScoringArgs, open_model};
use crate::supervise::Failure;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// An export, a checkpoint, or a job's folder
    #[arg(long, value_name = "DIR")]
    model: PathBuf,
    /// Files, folders, globs or s3:// URLs to predict; they need no label
    #[arg(long, value_name = "PATHS")]
    prediction_data: PathList,
    /// A .csv or .parquet file, or its s3:// URL. It gets a row for each input row, in order
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
    /// Columns of the input to put before the predictions
    #[arg(long, value_name = "NAMES")]
    keep_columns: Option<NameList>,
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
    let (weights, kept) = (open_model(&args.model)?, args.keep_columns.unwrap_or_default().0);
    let mut scoring =
        Scoring::new(&weights, args.prediction_data, Default::default(), args.scoring)?;
    scoring.job_spec.predicts = true;
    let path = anchored(&gradhive_process::working_dir()?, &args.output);
    let output = Output::new(&path, &weights.model().inputs, &scoring.job_spec.settings, &kept)?;
    let Summary { model_version: version, skew, .. } = scoring.run()?;

    let folder = scoring.job_spec.folder();
    let lost =
        || Error::failed(format!("{} has lost its files; set TMPDIR", folder.path().display()));
    let split = folder
        .index::<(String, JobData)>()?
        .and_then(|(_, data)| data.validation)
        .ok_or_else(lost)?;
    let (runtime, signal) = (gradhive_process::runtime(1)?, Arc::new(OnceLock::new()));
    let (mut signals, slot) = (runtime.block_on(async { Signals::new() })?, signal.clone());
    runtime.spawn(async move { slot.set(signals.next().await) });
    let raw = Interruptible(
        gradhive_storage::store::named(&folder.predictions(), File::open(folder.predictions()))?
            .ok_or_else(lost)?,
        &signal,
    );
    let rows = output
        .write(&split.dataset, BufReader::new(raw))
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

/// Fails once there has been a signal, so that the unfinished output is removed.
struct Interruptible<'a>(File, &'a OnceLock<Error>);

impl Read for Interruptible<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.1
            .get()
            .map_or_else(|| self.0.read(out), |signal| Err(io::Error::other(signal.clone())))
    }
}
