//! `gradhive recommend`.

use std::path::PathBuf;
use std::sync::Arc;

use gradhive_core::paths::anchored;
use gradhive_core::settings::PathList;
use gradhive_core::{Error, Result, count};
use gradhive_data::Target;
use gradhive_score::{RecommendRequest, Written, ranking_files};

use crate::display::print;
use crate::model_args::open_model;
use crate::scoring::{MeasureArgs, Scoring, ScoringArgs};

#[derive(Debug, clap::Args)]
#[command(mut_arg("num_ps_pods", |arg| arg.hide(true)), mut_arg("minibatch_size", |arg| arg.hide(true)))]
pub struct Args {
    /// An export, a checkpoint, or a job's folder
    #[arg(long, value_name = "DIR")]
    model: PathBuf,
    /// Files, folders, globs or URLs with the users, or with a log of their events
    #[arg(long, value_name = "PATHS", required_unless_present = "item_vectors")]
    prediction_data: Option<PathList>,
    /// The number of items for each user
    #[arg(long, value_name = "K", default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..))]
    top: u32,
    /// A .csv or .parquet file, or its URL. It gets a row for each user and item
    #[arg(long, value_name = "FILE", requires = "prediction_data", required_unless_present_any = ["user_vectors", "item_vectors"])]
    output: Option<PathBuf>,
    /// Files with the items that may be recommended [default: the model's catalogue]
    #[arg(long, value_name = "PATHS")]
    candidates: Option<PathList>,
    /// Let items that a user has seen be recommended again [default: as in training]
    #[arg(long, value_name = "BOOL")]
    include_seen: Option<bool>,
    /// A file for each user's vector
    #[arg(long, value_name = "FILE", requires = "prediction_data")]
    user_vectors: Option<PathBuf>,
    /// A file for each item's vector
    #[arg(long, value_name = "FILE")]
    item_vectors: Option<PathBuf>,
    /// Print the result as a line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    scoring: ScoringArgs,
}

pub fn run(args: Args) -> Result<()> {
    if args.prediction_data.as_ref().is_some_and(|paths| paths.0.is_empty()) {
        return Err(Error::input("--prediction-data names no file"));
    }
    let (saved, here) = (Arc::new(open_model(&args.model)?), gradhive_process::working_dir()?);
    ranking_files(&saved)?;
    let given = [
        (&args.output, "--output"),
        (&args.user_vectors, "--user-vectors"),
        (&args.item_vectors, "--item-vectors"),
    ];
    let given = given.map(|(path, flag)| path.as_ref().map(|path| (anchored(&here, path), flag)));
    let paths = Vec::from_iter(given.iter().flatten().map(|(path, _)| path.display().to_string()));
    if let Some(path) =
        paths.iter().find(|path| paths.iter().filter(|other| other == path).count() > 1)
    {
        return Err(Error::input(format!(
            "{path} is named for two outputs; give each a file of its own"
        )));
    }
    let [recommendations, user_vectors, item_vectors] =
        given.map(|own| own.map(|(path, flag)| Target::new(&path, flag)).transpose());
    let as_trained =
        saved.model().inputs.retrieval.as_ref().is_some_and(|roles| roles.includes_seen);
    let request = RecommendRequest {
        top: args.top as usize,
        includes_seen: args.include_seen.unwrap_or(as_trained),
        recommendations: recommendations?,
        user_vectors: user_vectors?,
        item_vectors: item_vectors?,
    };
    let measures = MeasureArgs::with_candidates(args.candidates);
    let scoring =
        Scoring::new(saved, args.prediction_data.unwrap_or_default(), measures, args.scoring)?;
    let written @ Written { model_version, items, users, new_users, .. } =
        scoring.recommend(request)?;
    if args.json {
        return print(&format!("{}\n", serde_json::json!(written)));
    }
    let mut text = format!(
        "Wrote {} from the model of step {model_version}, for {} and {}\n",
        paths.join(" and "),
        count(users as u64, "user"),
        count(items as u64, "item")
    );
    if new_users > 0 {
        text += &format!(
            "{} had no history, and got the most popular items and no vector\n",
            count(new_users as u64, "user")
        );
    }
    print(&text)
}
