//! `--data-reader`: a plugin reads each file once, and the job runs on what it gave.
//!
//! So the reader needs no seeking and may even vary, and every promise about the data still holds.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use gradhive_core::paths::{CONVERTED, is_remote};
use gradhive_core::settings::{PathList, Settings};
use gradhive_core::{Error, ErrorKind, Result};
use gradhive_data::Pinned;
use gradhive_storage::store;

use crate::{Chore, Plugin};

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
    if !is_remote(&folder) {
        let made = std::fs::create_dir_all(&folder);
        made.map_err(|e| Error::failed(format!("can't make {}: {e}", folder.display())))?;
    }
    let mut sources = Pinned::of_sources(&settings.training_data.0)?;
    let validation = Pinned::of_sources(&settings.validation_data.0)?;
    let splits = [&sources, &validation].map(|split| {
        Vec::from_iter(split.digests().map(|(path, digest)| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let name: String = name.chars().take(50).collect();
            (path.to_owned(), folder.join(format!("{digest}-{name}.jsonl")))
        }))
    });
    sources.add(validation);

    let mut due: Vec<(PathBuf, PathBuf)> = splits.concat();
    due.retain(|(_, result)| store::size(result).is_err());
    due.sort();
    due.dedup();
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let share = due.len().div_ceil(cores.min(MOST_PROCESSES)).max(1);
    std::thread::scope(|scope| {
        let read = |files| read_files((plugin, settings), files, &output);
        let reading =
            Vec::from_iter(due.chunks(share).map(|files| scope.spawn(move || read(files))));
        reading.into_iter().try_for_each(|thread| thread.join().expect("a chore doesn't panic"))
    })?;

    let [training_data, validation_data] = splits.map(|files| {
        let results = files.iter().map(|(_, result)| result.clone());
        let results =
            Vec::from_iter(results.filter(|result| !matches!(store::size(result), Ok(0))));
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

/// Runs the reader on each of `files`, and again on the rest if its process dies.
fn read_files(
    plugin: (&Plugin, &Settings),
    mut files: &[(PathBuf, PathBuf)],
    output: impl Fn() -> Result<Stdio>,
) -> Result<()> {
    let mut deaths = 0;
    loop {
        let error = match Chore::Read(files.to_vec()).run::<()>(plugin, &output) {
            Err(error) if error.kind != ErrorKind::Input => error,
            outcome => return outcome,
        };
        let Some(done) = files.iter().position(|(_, result)| store::size(result).is_err()) else {
            return Ok(());
        };
        (files, deaths) = (&files[done..], if done == 0 { deaths + 1 } else { 1 });
        if deaths == DEATHS_ON_ONE_FILE {
            let file = files[0].0.display();
            return Err(error.within(format!("--data-reader failed {deaths} times on {file}")));
        }
    }
}
