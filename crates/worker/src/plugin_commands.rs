//! What a worker program does with no job: it lists its models, checks one, or runs a data reader.

use std::io::Write;
use std::path::Path;

use gradhive_core::paths::is_remote;
use gradhive_core::settings::Settings;
use gradhive_core::{Error, Result};
use gradhive_launch::PluginCommand;
use gradhive_storage::store::{Reader, Writer};
use serde_json::json;

use crate::check::check;
use crate::framework::Framework;

pub(crate) fn run(request: &Path, framework: &mut dyn Framework) -> Result<()> {
    PluginCommand::answer(request, |command, settings| {
        Ok(match command {
            PluginCommand::List => json!(framework.models(settings)?),
            PluginCommand::Check { data, is_reversed } => {
                json!(check(framework, (settings, &data), is_reversed)?)
            }
            PluginCommand::Read(files) => {
                json!(files.iter().try_for_each(|(from, to)| read(framework, settings, from, to))?)
            }
        })
    })
}

fn read(framework: &dyn Framework, settings: &Settings, from: &Path, to: &Path) -> Result<()> {
    let unreadable = |error| Error::input(format!("can't read {}: {error}", from.display()));
    let unwritable = |error| Error::failed(format!("can't write {}: {error}", to.display()));
    // A reader opens its file as any program would, and may go by its name.
    let scratch = is_remote(from).then(tempfile::tempdir).transpose().map_err(unreadable)?;
    let copy = scratch.as_ref().map(|own| own.path().join(from.file_name().unwrap_or_default()));
    if let Some(copy) = &copy {
        let fetch = || {
            let mut file = std::fs::File::create(copy)?;
            std::io::copy(&mut Reader::open(from)?.stream(), &mut file).and_then(|_| file.flush())
        };
        fetch().map_err(unreadable)?;
    }
    let mut writer = Writer::new(to).map_err(unwritable)?;
    let reader = (settings, settings.data_reader().unwrap_or_default());
    framework
        .read(reader, copy.as_deref().unwrap_or(from), &mut writer)
        .map_err(|error| error.within(format!("--data-reader, on {}", from.display())))?;
    writer.finish().map_err(unwritable)
}
