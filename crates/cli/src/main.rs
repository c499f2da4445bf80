//! `gradhive`: starts a master, and shows what it does.

mod display;
mod evaluate;
mod master;
mod train;

use std::process::ExitCode;

use gradhive_launch::JobArgs;

/// Elastic parameter-server training.
#[derive(Debug, clap::Parser)]
#[command(name = "gradhive", version)]
enum Command {
    /// Train a model
    #[command(after_help = "Examples:
  gradhive train examples/census.toml --num-workers 4 --use-async
  gradhive train --model-def lr --training-data clicks.csv --label clicked")]
    Train(Box<JobArgs>),
    /// Score an exported model
    Evaluate(evaluate::Args),
}

fn main() -> ExitCode {
    let outcome = match gradhive_launch::parse_args() {
        Command::Train(args) => train::run(*args),
        Command::Evaluate(args) => evaluate::run(args),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(master::Failure::Own(error)) => gradhive_launch::exit_with(Err(error)),
        Err(master::Failure::Master(code)) => ExitCode::from(code),
    }
}
