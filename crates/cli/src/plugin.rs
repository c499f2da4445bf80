//! What the commands that run a plugin by themselves share.

use std::process::Stdio;

use gradhive_core::settings::Settings;
use gradhive_core::{Error, Result};
use gradhive_launch::Plugin;
use tempfile::TempDir;

/// Standard error, since standard output is for a command's result.
pub fn to_terminal() -> Result<Stdio> {
    Ok(std::io::stderr().into())
}

/// If `settings` name a data reader, runs it, and makes them name what it gave. That lasts as long
/// as the folder.
pub fn apply_reader(settings: &mut Settings, plugin: Option<&Plugin>) -> Result<Option<TempDir>> {
    if settings.data_reader().is_none() {
        return Ok(None);
    }
    let prepare = || Plugin::prepare(settings.model_zoo.as_deref(), &settings.model_def);
    let plugin = plugin.cloned().map_or_else(prepare, Ok)?;
    let scratch = scratch_folder("gradhive-read-")?;
    *settings = gradhive_launch::convert((&plugin, settings), scratch.path(), to_terminal)?.0;
    Ok(Some(scratch))
}

pub fn scratch_folder(prefix: &str) -> Result<TempDir> {
    let made = tempfile::Builder::new().prefix(prefix).tempdir();
    made.map_err(|e| Error::failed(format!("can't make a folder in TMPDIR: {e}")))
}
