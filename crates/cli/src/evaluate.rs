//! `gradhive evaluate`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use gradhive_core::settings::{PathList, Span};
use gradhive_core::{Error, Result};
use gradhive_storage::{Evaluation, Saved};
use indicatif::HumanCount;

use crate::display::{metrics_table, print, skew_lines};
use crate::model_args::open_model;
use crate::scoring::{MeasureArgs, Scoring, ScoringArgs};
use crate::supervise::Failure;

#[derive(Clone, Debug, clap::Args)]
pub struct Args {
    /// An export, a checkpoint, or a job's folder
    #[arg(long, value_name = "DIR", required_unless_present = "follow", conflicts_with = "follow")]
    pub model: Option<PathBuf>,
    /// Files, folders, globs or URLs to score it on [default with --follow: the job's]
    #[arg(long, value_name = "PATHS", required_unless_present = "follow")]
    pub validation_data: Option<PathList>,
    /// Print each result as a line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    measures: MeasureArgs,
    #[command(flatten)]
    pub scoring: ScoringArgs,
    #[command(flatten)]
    pub following: FollowArgs,
}

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Following a job")]
pub struct FollowArgs {
    /// Score each checkpoint of this job once, until the job ends
    #[arg(long, value_name = "JOB", help_heading = None::<&str>)]
    pub follow: Option<PathBuf>,
    /// Wait this long before the first, unless the job ends
    #[arg(long, value_name = "TIME", conflicts_with = "model", value_parser = parse_wait)]
    pub start_delay: Option<Duration>,
    /// Leave this long from the start of one to the start of the next, while the job runs
    #[arg(long, value_name = "TIME", conflicts_with = "model", value_parser = parse_wait)]
    pub throttle: Option<Duration>,
    /// How long to wait for a job that has no master [default: 2m]
    #[arg(long, value_name = "TIME", conflicts_with = "model")]
    pub connect_timeout: Option<Span>,
}

fn parse_wait(text: &str) -> Result<Duration> {
    if text.trim_end_matches('s') == "0" { Ok(Duration::ZERO) } else { Ok(text.parse::<Span>()?.0) }
}

/// Scores the one model in the folder `model`.
pub fn run(model: &Path, args: &Args) -> Result<(), Failure> {
    score(open_model(model)?, args)
}

/// Scores `weights`, and prints the result.
pub fn score(weights: Saved, args: &Args) -> Result<(), Failure> {
    let data = args.validation_data.clone().filter(|data| !data.0.is_empty());
    let data =
        data.ok_or_else(|| Error::input("there is no data to score on; give --validation-data"))?;
    let Evaluation { model_version: version, records, metrics, skew, baselines } =
        Scoring::new(weights.into(), data, args.measures.clone(), args.scoring.clone())?
            .evaluate()?;
    Ok(print(&match args.json {
        true => format!(
            "{}\n",
            serde_json::json!({
                "model_version": version,
                "records": records,
                "metrics": metrics,
                "skew": skew,
                "baselines": baselines,
            })
        ),
        false => format!(
            "The model of step {version}, on {} records:\n{}{}",
            HumanCount(records),
            metrics_table(&metrics),
            skew_lines(&skew)
        ),
    })?)
}
