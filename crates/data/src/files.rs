//! From the paths that a user gave to a list of files.

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};
use gradhive_core::paths::{CONVERTED, is_in_s3, is_remote};
use gradhive_core::{Error, Result};
use gradhive_storage::store;

use crate::source::unreadable;
use crate::table_markers::{DELTA_LOG, is_marker};

/// Also ends a loop of symbolic links.
const MAX_DEPTH: usize = 32;
const HIVE_NULL: &str = "__HIVE_DEFAULT_PARTITION__";

/// The files that one path leads to, in name order, with their lengths.
#[derive(Debug, Default)]
pub(crate) struct Listing {
    /// The folder that they are under.
    pub root: PathBuf,
    pub files: Vec<(PathBuf, u64)>,
    /// The folders on the way that may be [tables](crate::tables).
    pub marked: BTreeSet<PathBuf>,
}

/// Markers, checksums and unfinished copies that Spark and Hadoop leave. A partition's column may begin with `_`.
pub(crate) fn is_hidden(name: &str) -> bool {
    name.starts_with('.')
        || (name.starts_with('_') && !name.contains('='))
        || name.ends_with("._COPYING_")
}

/// Lists a file, a folder or a glob, and reads no table's log.
pub(crate) fn expand(path: &Path) -> Result<Listing> {
    Selection::new(path)?.list()
}

/// A path that a user gave: a file, a folder or a glob.
pub(crate) struct Selection {
    /// The part before any glob.
    pub root: PathBuf,
    /// One for each name after that.
    patterns: Vec<Pattern>,
}

/// A path that exists is no glob, whatever is in its name.
fn is_glob(path: &Path) -> Result<bool> {
    use ErrorKind::{InvalidFilename, NotADirectory, NotFound};
    let has_pattern = path.to_string_lossy().contains(['*', '?', '[']);
    if !has_pattern || is_remote(path) {
        return Ok(has_pattern);
    }
    match fs::metadata(path) {
        Ok(_) => Ok(false),
        Err(error) if matches!(error.kind(), NotFound | NotADirectory | InvalidFilename) => {
            Ok(true)
        }
        Err(error) => Err(unreadable(path, &error)),
    }
}

impl Selection {
    pub(crate) fn new(path: &Path) -> Result<Self> {
        let mut root = path;
        while is_glob(root)? {
            root = root.parent().unwrap_or(Path::new(""));
        }
        let pattern = |name: &std::ffi::OsStr| {
            Pattern::new(&name.to_string_lossy())
                .map_err(|e| Error::input(format!("{} is no glob: {}", path.display(), e.msg)))
        };
        let patterns = path.strip_prefix(root).unwrap_or(path).iter().map(pattern);
        Ok(Self { root: root.to_owned(), patterns: patterns.collect::<Result<_>>()? })
    }

    /// Whether it asks for the file `path`, or for everything in the folder `path`.
    pub(crate) fn takes(&self, path: &Path) -> bool {
        let (mut states, patterns) = (vec![0], &self.patterns);
        path.strip_prefix(&self.root).is_ok_and(|below| {
            below.iter().all(|name| advance(&mut states, patterns, &name.to_string_lossy()))
                && states.contains(&patterns.len())
        })
    }

    pub(crate) fn list(&self) -> Result<Listing> {
        let mut listing = Listing { root: self.root.clone(), ..Listing::default() };
        if is_remote(&self.root) {
            self.list_objects(&mut listing)?;
        } else {
            walk(&self.root, (&self.patterns, vec![0]), 0, &mut listing)?;
        }
        if matches!(&listing.files[..], [(only, _)] if *only == self.root) {
            listing.root.pop();
        }
        Ok(listing)
    }

    fn list_objects(&self, listing: &mut Listing) -> Result<()> {
        let Self { root, patterns } = self;
        let is_wanted = |folder: &Path| {
            let (mut states, below) = (vec![0], folder.strip_prefix(root).unwrap_or(folder));
            let mut names = below.iter().map(|name| name.to_string_lossy());
            names.all(|name| !is_hidden(&name) && advance(&mut states, patterns, &name))
        };
        let objects = match store::files_under(root, &is_wanted) {
            // One object can be read with no right to list its bucket.
            Err(error)
                if error.kind() == std::io::ErrorKind::PermissionDenied
                    && is_in_s3(root)
                    && patterns.is_empty()
                    && store::size(root).is_ok() =>
            {
                Vec::new()
            }
            listed => listed.map_err(|e| unreadable(root, &e))?,
        };
        for (file, size) in objects {
            let (mut folder, mut states) = (root.clone(), vec![0]);
            let is_reached = file.strip_prefix(root).unwrap_or(&file).iter().all(|name| {
                let name = name.to_string_lossy();
                if is_marker(&name) {
                    listing.marked.insert(folder.clone());
                }
                folder.push(&*name);
                !is_hidden(&name) && advance(&mut states, patterns, &name)
            });
            // An empty object may stand for a folder.
            if is_reached && size > 0 && states.contains(&patterns.len()) {
                listing.files.push((file, size));
            }
        }
        listing.files.sort();
        if listing.files.is_empty() && listing.marked.is_empty() && patterns.is_empty() {
            match store::Reader::open(root) {
                Err(error) if error.kind() == ErrorKind::IsADirectory => {}
                opened => {
                    let size = opened.map_err(|e| unreadable(root, &e))?.size();
                    listing.files.push((root.clone(), size));
                }
            }
        }
        Ok(())
    }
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
    listing: &mut Listing,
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
        listing.files.push((path.to_owned(), metadata.len()));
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
    let names = || entries.iter().map(|entry| entry.file_name().unwrap_or_default());
    if names().any(|name| is_marker(&name.to_string_lossy())) {
        listing.marked.insert(path.to_owned());
    }
    // Its log names its files. Others come and go while it is written.
    if names().any(|name| name == DELTA_LOG) {
        return Ok(());
    }
    for entry in entries {
        let (name, mut states) =
            (entry.file_name().unwrap_or_default().to_string_lossy(), states.clone());
        if !is_hidden(&name) && advance(&mut states, patterns, &name) {
            walk(&entry, (patterns, states), depth + 1, listing)?;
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
