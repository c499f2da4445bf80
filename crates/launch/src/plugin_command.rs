//! What a worker program does alone, with no job. The request and the answer are files, since a
//! plugin may print anything.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use gradhive_core::settings::Settings;
use gradhive_core::{Error, ErrorKind, Result, printable};
use gradhive_data::JobData;
use gradhive_rpc::{PROTOCOL_VERSION, check_protocol};
use gradhive_storage::store;
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use crate::{Plugin, describe_exit};

/// A request to a plugin.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum PluginCommand {
    /// Gives the names of its models.
    List,
    /// Runs a few minibatches, and gives [`Findings`].
    Check {
        /// To take them from.
        data: Box<JobData>,
        /// Takes them in the opposite order.
        is_reversed: bool,
    },
    /// Runs the data reader on each first file, and writes JSON Lines to the second.
    Read(Vec<(PathBuf, PathBuf)>),
}

/// What a check of a model found.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Findings {
    /// What was run, in words.
    pub summary: String,
    /// Each with its remedy.
    pub problems: Vec<String>,
    /// Each result's name and digest, in the order in which one may follow from another.
    pub results: Vec<(String, u64)>,
}

/// A message, and whether the input is to blame.
type Answer<T> = Result<T, (String, bool)>;

fn answer_path(request: &Path) -> PathBuf {
    request.with_extension("answer")
}

impl PluginCommand {
    /// Has `plugin` do it. What that prints goes to the streams that `output` gives.
    pub fn run<T: DeserializeOwned>(
        &self,
        (plugin, settings): (&Plugin, &Settings),
        output: impl Fn() -> Result<Stdio>,
    ) -> Result<T> {
        let no_room = |e| Error::failed(format!("can't write in TMPDIR: {e}"));
        let scratch = tempfile::Builder::new().prefix("gradhive-").tempdir().map_err(no_room)?;
        let (request, mut command) = (scratch.path().join("chore.json"), plugin.command()?);
        let json = serde_json::to_vec(&(PROTOCOL_VERSION, self, settings)).map_err(Error::input)?;
        std::fs::write(&request, json).map_err(no_room)?;
        command.arg("--chore").arg(&request);
        command.stdin(Stdio::null()).stdout(output()?).stderr(output()?);
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let status = command.status().map_err(|error| {
            Error::input(format!("can't start {}: {error}", command.get_program().display()))
        })?;
        let path = answer_path(&request);
        let Some(answer) = store::named(&path, store::read(&path))? else {
            let remedy = match status.code() {
                Some(1 | 2) => "; if it was built with another release of gradhive, rebuild it",
                _ => "",
            };
            return Err(Error::failed(format!("the plugin {}{remedy}", describe_exit(status))));
        };
        let answer: Answer<T> = serde_json::from_slice(&answer).map_err(|error| {
            Error::failed(format!("the plugin's answer is garbled ({error}); build it again"))
        })?;
        answer.map_err(|(message, is_input)| match is_input {
            true => Error::input(printable(&message)),
            false => Error::failed(printable(&message)),
        })
    }

    /// The plugin's side of [`Self::run`].
    pub fn answer(
        request: &Path,
        work: impl FnOnce(Self, &Settings) -> Result<serde_json::Value>,
    ) -> Result<()> {
        let failed = |error: std::io::Error| Error::failed(error).within(request.display());
        let garbled = |error: serde_json::Error| failed(error.into());
        let json = std::fs::read(request).map_err(failed)?;
        // The version comes first, since another release may lay out the rest differently.
        let (version, ..): (String, IgnoredAny, IgnoredAny) =
            serde_json::from_slice(&json).map_err(garbled)?;
        check_protocol(version.as_bytes())?;
        let (_, command, settings): (IgnoredAny, Self, Settings) =
            serde_json::from_slice(&json).map_err(garbled)?;
        let answer: Answer<_> = work(command, &settings)
            .map_err(|error| (error.message, error.kind == ErrorKind::Input));
        std::fs::write(answer_path(request), gradhive_rpc::to_json(&answer)).map_err(failed)
    }
}
