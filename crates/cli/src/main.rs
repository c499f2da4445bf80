//! `gradhive`: runs jobs, and shows and changes those that run.

mod caller;
mod child;
mod cluster;
mod control;
mod copies;
mod dashboard;
mod display;
mod evaluate;
mod follow;
mod help;
mod inspect;
mod log_view;
mod logs;
mod model_args;
mod observer;
mod plugin;
mod predict;
mod publish;
mod recommend;
mod remote;
mod scoring;
mod scratch;
mod serve;
mod spelling;
mod status;
mod supervise;
mod target;
mod tensorboard;
mod train;
mod zoo;

use std::process::ExitCode;

use gradhive_rpc::Tls;
use supervise::Failure;

/// Elastic parameter-server training.
#[derive(Debug, clap::Parser)]
#[command(name = "gradhive", version)]
enum Command {
    /// Train a model, or go on with the job in --job-dir
    Train(Box<train::Args>),
    /// Score an export, a checkpoint, or each one of a running job
    Evaluate(evaluate::Args),
    /// Write a model's prediction for each row of some data
    Predict(predict::Args),
    /// Write each user's best items, or vectors for an index
    Recommend(recommend::Args),
    /// Answer requests for predictions, over HTTP and gRPC
    Serve(serve::Args),
    /// Show how data would be read
    Inspect(Box<inspect::Args>),
    /// Show how far a job is, its processes, and what slows it
    Status(status::Args),
    /// Serve a job's page, with its charts and events
    Dashboard(dashboard::Args),
    /// Change the number of workers or servers of a running job
    Scale(control::ScaleArgs),
    /// Show what a stream serves, or send it back to a checkpoint
    Publish(publish::Args),
    /// Take a checkpoint and end a job
    Stop(control::StopArgs),
    /// Print the logs of a job's processes
    Logs(log_view::Args),
    /// Start copies of another framework's program, wired together
    Run(Box<copies::RunArgs>),
    /// The same for one copy that a scheduler started
    Join(Box<copies::JoinArgs>),
    /// Make, list and check models of your own
    #[command(subcommand)]
    Zoo(zoo::Command),
    /// Make the certificates that --tls-dir takes
    Certs {
        /// The folder to put them in
        dir: std::path::PathBuf,
        /// The host names or addresses by which clients reach `gradhive serve`
        #[arg(long, value_delimiter = ',', value_name = "HOSTS")]
        names: Vec<String>,
    },
    /// Print a shell's completion script
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// What `train --detach` leaves running. Its order comes on standard input
    #[command(hide = true)]
    Supervise,
    /// What kills the copies of a `run` or a `join` that is killed
    #[command(hide = true)]
    Reap,
    /// Tells the Python package how to start a model's scorer, if its code may run
    #[command(hide = true)]
    Scorer(predict::ScorerArgs),
}

fn main() -> ExitCode {
    let outcome = match gradhive_process::parse_args_as(help::command()) {
        Command::Train(args) => train::run(*args),
        Command::Evaluate(args) => match &args.model {
            Some(model) => evaluate::run(model, &args),
            None => follow::run(args),
        },
        Command::Predict(args) => predict::run(args),
        Command::Recommend(args) => recommend::run(args).map_err(Failure::Own),
        Command::Serve(args) => serve::run(args).map_err(Failure::Own),
        Command::Scorer(args) => predict::describe_scorer(&args).map_err(Failure::Own),
        Command::Inspect(args) => inspect::run(*args).map_err(Failure::Own),
        Command::Status(args) => status::run(args).map_err(Failure::Own),
        Command::Dashboard(args) => dashboard::run(args).map_err(Failure::Own),
        Command::Completions { shell } => {
            display::print(&help::completions(shell)).map_err(Failure::Own)
        }
        Command::Scale(args) => control::scale(args).map_err(Failure::Own),
        Command::Publish(args) => publish::run(args).map_err(Failure::Own),
        Command::Stop(args) => control::stop(args).map_err(Failure::Own),
        Command::Logs(args) => logs::run(args).map_err(Failure::Own),
        Command::Zoo(command) => zoo::run(command).map_err(Failure::Own),
        Command::Certs { dir, names } => Tls::generate_for(&names)
            .and_then(|tls| tls.write(&dir))
            .and_then(|()| {
                display::print(&format!("Give each process --tls-dir {}\n", dir.display()))
            })
            .map_err(Failure::Own),
        Command::Run(args) => copies::run(*args),
        Command::Join(args) => copies::join(*args),
        Command::Reap => {
            copies::reap_orphans();
            Ok(())
        }
        Command::Supervise => train::run_detached(),
    };
    ExitCode::from(outcome.map_or_else(Failure::tell, |()| 0))
}
