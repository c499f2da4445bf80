//! Groups files into what is read together: a folder of images, or arrays with their labels.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use gradhive_core::{Error, Result};

use super::{idx, images, numpy};
use crate::Notes;
use crate::tables::{self, DeltaFile, Detector, Live, TableVersions};

/// What is read as one run of records.
#[derive(Clone, Debug)]
pub(crate) enum Entry {
    /// A file that the user named.
    Named(PathBuf),
    /// One from a folder or a glob.
    Found(PathBuf),
    /// A folder or glob of images.
    Images(PathBuf),
    /// A live file of a Delta table.
    Delta(Box<DeltaFile>),
}

impl Entry {
    pub(crate) fn path(&self) -> &Path {
        match self {
            Self::Named(path) | Self::Found(path) | Self::Images(path) => path,
            Self::Delta(file) => &file.path,
        }
    }
}

/// What `paths` lead to. Of a table, that is only its live files.
pub(crate) fn list(
    paths: &[PathBuf],
    versions: &TableVersions,
    notes: &mut Notes,
) -> Result<Vec<Entry>> {
    let (mut entries, mut detector) = (Vec::new(), Detector::default());
    for path in paths {
        let Live { plain: files, delta } = tables::live(path, (&mut detector, versions), notes)?;
        let others: Vec<_> = files.iter().filter(|file| !images::is_image_name(file)).collect();
        if files.as_slice() == std::slice::from_ref(path) && !others.is_empty() {
            entries.push(Entry::Named(path.clone()));
        } else if 2 * others.len() < files.len() && delta.is_empty() {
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
            entries.extend(delta.into_iter().map(|file| Entry::Delta(file.into())));
            entries[before..].sort_by(|one, other| one.path().cmp(other.path()));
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
