//! `gradhive zoo`: for plugin authors.

mod check;
mod init;
mod sample;

use std::path::PathBuf;

use gradhive_core::paths::anchored;
use gradhive_core::settings::{JobFlags, Settings};
use gradhive_core::{Result, printable};
use gradhive_launch::{Plugin, PluginCommand};
use gradhive_process::working_dir;

use crate::display::print;
use crate::plugin::to_terminal;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Name the built-in models, or a plugin's
    List {
        /// A plugin's folder or program
        #[arg(long, value_name = "DIR")]
        model_zoo: Option<PathBuf>,
    },
    /// Make a plugin with a working model, a job file, sample data and a test
    Init {
        /// A new or empty folder
        dir: PathBuf,
        /// The plugin's language
        #[arg(long, default_value = "python")]
        lang: init::Language,
    },
    /// Try a model on a few minibatches of a job's data, twice, with no cluster
    Check {
        /// A job file, or a folder that holds job.toml [default: ./job.toml, if there is one]
        #[arg(value_name = "JOB.toml")]
        file: Option<PathBuf>,
        #[command(flatten)]
        flags: Box<JobFlags>,
    },
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::List { model_zoo } => list(model_zoo),
        Command::Init { dir, lang } => init::run(&dir, lang),
        Command::Check { file, flags } => check::run(file, *flags),
    }
}

fn list(zoo: Option<PathBuf>) -> Result<()> {
    let here = working_dir()?;
    let settings =
        Settings { model_zoo: zoo.map(|zoo| anchored(&here, &zoo)), ..Settings::default() };
    let plugin = Plugin::prepare(settings.model_zoo.as_deref(), "")?;
    let names: Vec<String> = PluginCommand::List.run((&plugin, &settings), to_terminal)?;
    print(&names.iter().map(|name| printable(name) + "\n").collect::<String>())
}
