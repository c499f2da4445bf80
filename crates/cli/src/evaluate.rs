//! `gradhive evaluate`.

use std::path::PathBuf;

use gradhive_core::Error;
use gradhive_core::settings::PathList;
use gradhive_storage::{Saved, Summary};
use indicatif::HumanCount;

use crate::display::{metrics_table, print, skew_lines};
use crate::follow::{self, FollowArgs};
use crate::scoring::{MeasureArgs, Scoring, ScoringArgs, open_model};
use crate::supervise::Failure;

#[derive(Clone, Debug, clap::Args)]
pub struct Args {
    /// An export, a checkpoint, or a job's folder
    #[arg(long, value_name = "DIR", required_unless_present = "follow", conflicts_with = "follow")]
    model: Option<PathBuf>,
    /// Files, folders, globs or s3:// URLs to score it on [default with --follow: the job's]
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

pub fn run(args: Args) -> Result<(), Failure> {
    match &args.model {
        Some(model) => score(&open_model(model)?, &args),
        None => follow::run(args),
    }
}

/// Scores `weights`, and prints the result.
pub fn score(weights: &Saved, args: &Args) -> Result<(), Failure> {
    let data = args.validation_data.clone().filter(|data| !data.0.is_empty());
    let data =
        data.ok_or_else(|| Error::input("there is no data to score on; give --validation-data"))?;
    let Summary {
        model_version: version,
        records_evaluated: records,
        metrics,
        skew,
        baselines,
        ..
    } = Scoring::new(weights, data, args.measures.clone(), args.scoring.clone())?.run()?;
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
