//! From the paths that a user gave to a list of files.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};
use gradhive_core::paths::{CONVERTED, is_remote};
use gradhive_core::{Error, Result};
use gradhive_storage::store;

use crate::Notes;
use crate::format::{idx, images, numpy};
use crate::source::unreadable;

/// Also ends a loop of symbolic links.
const MAX_DEPTH: usize = 32;
const HIVE_NULL: &str = "__HIVE_DEFAULT_PARTITION__";

/// What is read as one run of records.
#[derive(Clone, Debug)]
pub(crate) enum Entry {
    /// A file that the user named.
    Named(PathBuf),
    /// One from a folder or a glob.
    Found(PathBuf),
    /// A folder or glob of images.
    Images(PathBuf),
}

impl Entry {
    pub(crate) fn path(&self) -> &Path {
        let (Self::Named(path) | Self::Found(path) | Self::Images(path)) = self;
        path
    }
}

/// The files that one path leads to, in name order, with their lengths.
#[derive(Debug)]
pub(crate) struct Listing {
    /// The folder that they are under.
    pub root: PathBuf,
    pub files: Vec<(PathBuf, u64)>,
}

pub(crate) fn list(paths: &[PathBuf], notes: &mut Notes) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for path in paths {
        let listing = expand(path)?;
        let files: Vec<PathBuf> = listing.files.into_iter().map(|(file, _)| file).collect();
        if let Some(table) = managed_table(&listing.root).filter(|_| files.len() > 1) {
            notes.add(format!(
                "warning: {} is a Delta or Hudi table, whose log is not read: files that it has removed are read too. Write a plain copy",
                table.display()
            ));
        }
        let others: Vec<_> = files.iter().filter(|file| !images::is_image_name(file)).collect();
        if files.as_slice() == std::slice::from_ref(path) && !others.is_empty() {
            entries.push(Entry::Named(path.clone()));
        } else if 2 * others.len() < files.len() {
            others.iter().for_each(|file| {
                notes.add(format!("passed over {}, which is not PNG or JPEG", file.display()))
            });
            entries.push(Entry::Images(path.clone()));
        } else {
            // These are read with their images or features.
            let labels: HashSet<PathBuf> =
                files.iter().flat_map(|file| numpy::partners(file)).collect();
            let is_labels = |file: &PathBuf| {
                labels.contains(file)
                    || idx::is_labels_name(&file.file_name().unwrap_or_default().to_string_lossy())
            };
            let before = entries.len();
            entries.extend(files.into_iter().filter(|file| !is_labels(file)).map(Entry::Found));
            if entries.len() == before {
                return Err(Error::input(format!(
                    "{} holds no data files; check the path",
                    path.display()
                )));
            }
        }
    }
    Ok(entries)
}

/// The table that `folder` is, or is a partition of, if a log says which of its files count.
fn managed_table(folder: &Path) -> Option<&Path> {
    let table = folder
        .ancestors()
        .find(|part| !part.file_name().unwrap_or_default().to_string_lossy().contains('='))?;
    let has = |log: &&str| store::names(&table.join(log)).is_ok_and(|names| !names.is_empty());
    ["_delta_log", ".hoodie"].iter().any(has).then_some(table)
}

/// Markers and checksums that Spark and Hadoop leave. A partition's column may begin with `_`.
fn is_hidden(name: &str) -> bool {
    name.starts_with('.') || (name.starts_with('_') && !name.contains('='))
}

/// Lists a file, a folder or a glob. A path that exists is no glob, whatever is in its name.
pub(crate) fn expand(path: &Path) -> Result<Listing> {
    let is_glob = |part: &Path| part.to_string_lossy().contains(['*', '?', '[']) && !part.exists();
    let root = path.ancestors().find(|part| !is_glob(part)).unwrap_or(path);
    let mut patterns = Vec::new();
    for part in path.strip_prefix(root).unwrap_or(path).iter().map(|part| part.to_string_lossy()) {
        let pattern = Pattern::new(&part)
            .map_err(|e| Error::input(format!("{} is no glob: {}", path.display(), e.msg)))?;
        patterns.push(pattern);
    }
    let mut files = Vec::new();
    if is_remote(root) {
        files = store::objects_under(root).map_err(|e| unreadable(root, &e))?;
        // An empty object may stand for a folder.
        files.retain(|(file, size)| {
            let below =
                file.strip_prefix(root).unwrap_or(file).iter().map(|name| name.to_string_lossy());
            let mut names = below.map(|name| (!is_hidden(&name)).then_some(name));
            let mut states = vec![0];
            *size > 0
                && names.all(|name| name.is_some_and(|name| advance(&mut states, &patterns, &name)))
                && states.contains(&patterns.len())
        });
        files.sort();
        if files.is_empty() && patterns.is_empty() {
            files.push((path.to_owned(), store::size(path).map_err(|e| unreadable(path, &e))?));
        }
    } else {
        walk(root, (&patterns, vec![0]), 0, &mut files)?;
    }
    let is_single = matches!(&files[..], [(only, _)] if only == root);
    Ok(Listing { root: root.parent().filter(|_| is_single).unwrap_or(root).to_owned(), files })
}

/// Moves on by one `name` of a path. Each state is a number of `patterns` matched. False if none is left.
fn advance(states: &mut Vec<usize>, patterns: &[Pattern], name: &str) -> bool {
    let mut next = Vec::new();
    while let Some(state) = states.pop() {
        match patterns.get(state) {
            // All that is below a match is taken.
            None => next.push(state),
            Some(pattern) if pattern.as_str() == "**" => {
                next.push(state);
                states.push(state + 1);
            }
            Some(pattern) => {
                next.extend(pattern.matches_with(name, MatchOptions::new()).then_some(state + 1))
            }
        }
    }
    next.sort_unstable();
    next.dedup();
    *states = next;
    !states.is_empty()
}

fn walk(
    path: &Path,
    (patterns, states): (&[Pattern], Vec<usize>),
    depth: usize,
    files: &mut Vec<(PathBuf, u64)>,
) -> Result<()> {
    let refuse = |why: &str| Err(Error::input(format!("{} {why}", path.display())));
    let metadata = fs::metadata(path).map_err(|e| unreadable(path, &e))?;
    if !metadata.is_dir() && !states.contains(&patterns.len()) {
        return Ok(());
    }
    if path.to_str().is_none() {
        return refuse("has a name that isn't UTF-8; rename it");
    }
    if metadata.is_file() {
        files.push((path.to_owned(), metadata.len()));
        return Ok(());
    }
    if !metadata.is_dir() {
        return refuse("is a pipe or a device, but data is read more than once; save it to a file");
    }
    if depth == MAX_DEPTH {
        return refuse("is nested too deeply; look for a loop of links");
    }
    let entries = fs::read_dir(path).and_then(|dir| dir.map(|entry| Ok(entry?.path())).collect());
    let mut entries: Vec<PathBuf> = entries.map_err(|e| unreadable(path, &e))?;
    entries.sort();
    for entry in entries {
        let (name, mut states) =
            (entry.file_name().unwrap_or_default().to_string_lossy(), states.clone());
        if !is_hidden(&name) && advance(&mut states, patterns, &name) {
            walk(&entry, (patterns, states), depth + 1, files)?;
        }
    }
    Ok(())
}

/// The `name=value` folders that `file` is under, the nearest first.
pub(crate) fn partitions(file: &Path) -> Vec<(String, String)> {
    let decoded = |text: &str| {
        percent_encoding::percent_decode_str(text).decode_utf8_lossy().trim().to_owned()
    };
    // Those above a job's folder say nothing of what its data reader gave.
    let folders = file.iter().rev().skip(1).take_while(|part| *part != CONVERTED);
    let pairs = folders.filter_map(|part| part.to_str()?.split_once('='));
    pairs
        .map(|(name, value)| {
            (decoded(name), if value == HIVE_NULL { String::new() } else { decoded(value) })
        })
        .collect()
}
