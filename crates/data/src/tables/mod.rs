//! Tables: folders in which a log says which files count. The others have been replaced, or were
//! never committed, and reading them would train on deleted or repeated rows.

mod columns;
mod databricks;
mod deletions;
mod delta;
mod detect;
mod spark_stream;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub(crate) use deletions::DeletedRows;
pub(crate) use delta::{DeltaFile, TablePart};
pub(crate) use detect::Detector;
use detect::Table;
use gradhive_core::settings::Settings;
use gradhive_core::{Error, Result};

use crate::Notes;
use crate::files::{Listing, Selection};

/// The version to read of each Delta table, by the table's folder. Others are read at their latest.
pub type TableVersions = BTreeMap<PathBuf, u64>;

/// The files that count, among those that a path leads to.
#[derive(Default)]
pub(crate) struct Live {
    /// Those that are read as they stand, in name order.
    pub plain: Vec<PathBuf>,
    pub delta: Vec<DeltaFile>,
}

/// What a path leads to, before any log is read.
struct Located {
    selection: Selection,
    /// Empty if the path is inside a Delta table, whose folders a writer may be changing.
    listing: Listing,
    /// The table that the path is inside, if any, and those below it.
    tables: BTreeMap<PathBuf, Table>,
}

fn locate(path: &Path, detector: &mut Detector) -> Result<Located> {
    let (mut selection, mut tables) = (Selection::new(path)?, BTreeMap::new());
    tables.extend(detector.enclosing(&mut selection.root)?);
    let listing = match tables.values().next() {
        Some(Table::Delta { .. }) => Listing::default(),
        _ => selection.list()?,
    };
    for folder in &listing.marked {
        tables.extend(detector.table_at(folder)?.map(|table| (folder.clone(), table)));
    }
    Ok(Located { selection, listing, tables })
}

/// A line for each of the versions that [`pin_tables`] has chosen.
pub fn describe_versions(versions: &BTreeMap<PathBuf, u64>) -> impl Iterator<Item = String> {
    versions.iter().map(|(table, version)| {
        format!("reading version {version} of the Delta table {}", table.display())
    })
}

/// Adds the latest version of each Delta table in the job's data that has none in `settings` yet.
/// All that is read with them afterwards is of one moment, though the tables are being written.
pub fn pin_tables(settings: &mut Settings) -> Result<()> {
    let mut detector = Detector::default();
    for path in settings.training_data.0.iter().chain(&settings.validation_data.0) {
        for (folder, table) in locate(path, &mut detector)?.tables {
            if let Table::Delta { latest: Some(latest) } = table {
                settings.table_versions.entry(folder).or_insert(latest);
            }
        }
    }
    Ok(())
}

/// Lists `path`, whether it is inside a table, above some, or has nothing to do with any.
pub(crate) fn live(
    path: &Path,
    (detector, versions): (&mut Detector, &TableVersions),
    notes: &mut Notes,
) -> Result<Live> {
    let Located { selection, listing, tables } = locate(path, detector)?;
    let plain = listing.files.into_iter().map(|(file, _)| file).collect();
    let (mut live, mut uncommitted) = (Live { plain, delta: Vec::new() }, Vec::new());
    for (folder, table) in &tables {
        let mut inside = live.plain.iter().filter(|file| file.starts_with(folder));
        match table {
            Table::Delta { latest } => {
                let version = versions.get(folder).copied().or(*latest);
                let chosen = choose(&selection, delta::files(folder, version)?)?;
                live.plain.retain(|file| !file.starts_with(folder));
                if chosen.is_empty() && selection.root.starts_with(folder) {
                    live.plain = files_beside_a_table(path, &selection, folder)?;
                }
                live.delta.extend(chosen);
            }
            Table::Unread(kind) if inside.any(|file| may_hold_rows(file)) => {
                return Err(Error::input(format!(
                    "{} is {kind} table, which gradhive can't read, and its folders may hold \
                     deleted rows; write its rows to plain Parquet or a Delta table, and name that",
                    folder.display()
                )));
            }
            Table::Unread(_) => {}
            Table::SparkStream(log) => {
                let committed = spark_stream::committed(folder, log)?;
                let is_left_out = |file: &mut PathBuf| {
                    file.starts_with(folder) && !committed.contains(&*name_of(file))
                };
                uncommitted.extend(live.plain.extract_if(.., is_left_out));
            }
        }
    }
    uncommitted.extend(databricks::take_uncommitted(&mut live.plain, &listing.marked)?);
    if let Some(first) = uncommitted.first() {
        if live.plain.is_empty() && live.delta.is_empty() {
            return Err(Error::input(format!(
                "{} was never committed, or has been replaced, and {} has no file that counts; \
                 name the table's folder once its write has ended, or copy the file out of it",
                first.display(),
                path.display()
            )));
        }
        notes.add(format!(
            "passed over {} of the files, which were never committed or have been replaced, such as {}",
            uncommitted.len(),
            first.display()
        ));
    }
    Ok(live)
}

/// Those of a Delta table's live `files` that the user's path asks for.
fn choose(selection: &Selection, files: Vec<DeltaFile>) -> Result<Vec<DeltaFile>> {
    let (chosen, others): (Vec<_>, Vec<_>) = files
        .into_iter()
        .partition(|file| selection.takes(&file.part.table) || selection.takes(&file.path));
    let is_named = matches!(&chosen[..], [only] if only.path == selection.root);
    // With column mapping, and in a clone, a file's folder says nothing of its partition.
    let is_missed = |file: &&DeltaFile| {
        let in_table = file.part.table.join(&*name_of(&file.path));
        !file.is_in_its_partitions_folder() && (!chosen.is_empty() || selection.takes(&in_table))
    };
    match others.iter().find(is_missed).filter(|_| !is_named) {
        Some(missed) => Err(Error::input(format!(
            "the Delta table {} doesn't keep its files by partition, so a path to a part of it \
             would miss some, such as {}; name the table's folder",
            missed.part.table.display(),
            missed.path.display()
        ))),
        None => Ok(chosen),
    }
}

/// The files of a path inside a Delta `table` that leads to none of its live ones. They are read
/// only if they can't ever have been the table's.
fn files_beside_a_table(path: &Path, selection: &Selection, table: &Path) -> Result<Vec<PathBuf>> {
    let files = Vec::from_iter(selection.list()?.files.into_iter().map(|(file, _)| file));
    if files.is_empty() || files.iter().any(|file| may_hold_rows(file)) {
        return Err(Error::input(format!(
            "{} has no live rows of the Delta table {}: any files there were removed from it, or \
             never committed. Name the table's folder, or copy the files out of it",
            path.display(),
            table.display()
        )));
    }
    Ok(files)
}

/// Whether a table format could have written `file`. Trino gives its files no ending.
fn may_hold_rows(file: &Path) -> bool {
    file.extension().is_none_or(|end| ["parquet", "orc", "avro", "hfile"].iter().any(|e| end == *e))
}

fn name_of(file: &Path) -> std::borrow::Cow<'_, str> {
    file.file_name().unwrap_or_default().to_string_lossy()
}
