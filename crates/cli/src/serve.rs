//! `gradhive serve`.

use std::path::PathBuf;

use gradhive_core::Result;
use gradhive_core::paths::anchored;

use crate::model_args::ModelArgs;
use crate::spelling::ValueSpellingArgs;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// An export, a checkpoint, or a job's folder
    #[arg(long, value_name = "DIR")]
    model: PathBuf,
    #[command(flatten)]
    options: gradhive_serve::Options,
    #[command(flatten)]
    code: ModelArgs,
    #[command(flatten)]
    spelling: ValueSpellingArgs,
}

pub fn run(Args { model, options, code, spelling }: Args) -> Result<()> {
    let folder = anchored(&gradhive_process::working_dir()?, &model);
    gradhive_serve::run(folder, options, move |saved| code.program(saved, spelling.into_flags()))
}
