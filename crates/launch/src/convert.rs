//! `--data-reader`: a plugin reads each file once, and the job runs on what it gave.
//!
//! So the reader needs no seeking and may even vary, and every promise about the data still holds.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use gradhive_core::paths::CONVERTED;
use gradhive_core::settings::{PathList, Settings};
use gradhive_core::{Error, ErrorKind, Result};
use gradhive_data::Pinned;
use gradhive_storage::store;

use crate::{Plugin, PluginCommand};

/// Each process holds a libtorch.
const MOST_PROCESSES: usize = 8;
const DEATHS_ON_ONE_FILE: u32 = 3;

/// Converts the data of `settings` into `folder`, but for files that are there already. Returns
/// settings that name the results, and the sources as they were.
pub fn convert(
    (plugin, settings): (&Plugin, &Settings),
    folder: &Path,
    output: impl Fn() -> Result<Stdio> + Sync,
) -> Result<(Settings, Pinned)> {
    let folder = folder.join(CONVERTED);
    let made = store::make_folder(&folder);
    made.map_err(|e| Error::failed(format!("can't make {}: {e}", folder.display())))?;
    let mut sources = Pinned::of_sources(&settings.training_data.0, &settings.table_versions)?;
    let validation = Pinned::of_sources(&settings.validation_data.0, &settings.table_versions)?;
    let splits = [&sources, &validation].map(|split| {
        Vec::from_iter(split.digests().map(|(path, digest)| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let name: String = name.chars().take(50).collect();
            (path.to_owned(), folder.join(format!("{digest}-{name}.jsonl")))
        }))
    });
    sources.add(validation);

    let mut due = unconverted(&splits.concat())?;
    due.sort();
    due.dedup();
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let share = due.len().div_ceil(cores.min(MOST_PROCESSES)).max(1);
    std::thread::scope(|scope| {
        let read = |files| read_files((plugin, settings), files, &output);
        let reading =
            Vec::from_iter(due.chunks(share).map(|files| scope.spawn(move || read(files))));
        reading
            .into_iter()
            .try_for_each(|thread| thread.join().expect("a plugin command doesn't panic"))
    })?;

    let [training_data, validation_data] = splits.map(|files| {
        let mut results = Vec::new();
        for (_, result) in &files {
            let size = store::size(result).map_err(|e| store::unreadable(result, &e))?;
            results.extend((size > 0).then(|| result.clone()));
        }
        match files.first().filter(|_| results.is_empty()) {
            Some((first, _)) => Err(Error::input(format!(
                "--data-reader gave no record for {}; check the reader and the path",
                first.display()
            ))),
            None => Ok(PathList(results)),
        }
    });
    let (training_data, validation_data) = (training_data?, validation_data?);
    Ok((
        Settings { training_data, validation_data, data_reader: None, ..settings.clone() },
        sources,
    ))
}

/// Those of `files` whose result has not been written.
fn unconverted(files: &[(PathBuf, PathBuf)]) -> Result<Vec<(PathBuf, PathBuf)>> {
    let mut due = Vec::new();
    for (source, result) in files {
        if !store::exists(result)? {
            due.push((source.clone(), result.clone()));
        }
    }
    Ok(due)
}

/// Runs the reader on each of `files`, and again on the rest if its process dies.
fn read_files(
    plugin: (&Plugin, &Settings),
    files: &[(PathBuf, PathBuf)],
    output: impl Fn() -> Result<Stdio>,
) -> Result<()> {
    let (mut files, mut deaths) = (files.to_vec(), 0);
    loop {
        let error = match PluginCommand::Read(files.clone()).run::<()>(plugin, &output) {
            Err(error) if error.kind != ErrorKind::Input => error,
            outcome => return outcome,
        };
        let left = unconverted(&files)?;
        if left.is_empty() {
            return Ok(());
        }
        deaths = if left[0] == files[0] { deaths + 1 } else { 1 };
        files = left;
        if deaths == DEATHS_ON_ONE_FILE {
            let file = files[0].0.display();
            return Err(error.within(format!("--data-reader failed {deaths} times on {file}")));
        }
    }
}
