//! Opens an export, and checks each file as it is read.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use gradhive_core::{Error, Result, quoted};
use safetensors::{Dtype, SafeTensors};

use super::*;
use crate::checksum::checksum;
use crate::store::{self, Location};

/// An export on disk.
#[derive(Debug)]
pub struct Export {
    folder: PathBuf,
    manifest: ManifestFile,
}

/// The rows in one file of a table.
#[derive(Debug)]
pub struct TablePart {
    /// Ascending, as signed numbers.
    pub ids: Vec<u64>,
    /// `[ids, width]`.
    pub rows: Vec<f32>,
}

const REMEDY: &str = "copy the model again, or remove it and run the job's `gradhive train` again";

pub(crate) fn damaged(path: &Path, why: impl Display) -> Error {
    Error::input(format!("{} is damaged: {why}; {REMEDY}", path.display()))
}

pub(crate) fn unreadable(path: &Path, error: std::io::Error) -> Error {
    match error.kind() {
        std::io::ErrorKind::NotFound => {
            Error::input(format!("{} is missing; {REMEDY}", path.display()))
        }
        _ => store::unreadable(path, &error),
    }
}

impl FileEntry {
    pub(crate) fn check_size(&self, path: &Path, found: u64) -> Result<()> {
        if found == self.bytes {
            return Ok(());
        }
        Err(damaged(path, format!("it has {found} bytes, not {}", self.bytes)))
    }

    pub(crate) fn check_checksum(&self, path: &Path, found: &str) -> Result<()> {
        if found == self.xxh3 {
            return Ok(());
        }
        Err(damaged(path, format!("its checksum is not the one in {MANIFEST}")))
    }
}

impl Export {
    /// Opens a model folder, or the one inside a job folder.
    pub fn open(path: &Path) -> Result<Self> {
        for folder in [path.to_owned(), path.join("model")] {
            if let Some(bytes) = Location::from(&folder).join(MANIFEST).read()? {
                return Self::parse(folder, bytes);
            }
        }
        Err(Error::input(format!(
            "{} has no {MANIFEST}; name a finished job's folder, or its model/",
            path.display()
        )))
    }

    /// The export in `folder`, if its manifest is sound and each file is there at its full size.
    /// A file that can't be looked at is an error, since the export may well be whole.
    pub fn find_whole(folder: &Path) -> Result<Option<Self>> {
        let bytes = Location::from(folder).join(MANIFEST).read()?;
        let Some(Ok(export)) = bytes.map(|bytes| Self::parse(folder.to_owned(), bytes)) else {
            return Ok(None);
        };
        for file in &export.manifest.files {
            let path = folder.join(&file.name);
            if store::named(&path, store::size(&path))? != Some(file.bytes) {
                return Ok(None);
            }
        }
        Ok(Some(export))
    }

    /// Checks the `bytes` of a manifest. It reads nothing itself.
    fn parse(folder: PathBuf, bytes: Vec<u8>) -> Result<Self> {
        let path = folder.join(MANIFEST);

        #[derive(serde::Deserialize)]
        struct Version {
            format_version: u32,
        }
        let Version { format_version } =
            serde_json::from_slice(&bytes).map_err(|e| damaged(&path, e))?;
        if !(1..=FORMAT_VERSION).contains(&format_version) {
            return Err(Error::input(format!(
                "{} has format version {format_version}, but this gradhive reads {FORMAT_VERSION}; upgrade it",
                path.display()
            )));
        }
        let manifest: ManifestFile =
            serde_json::from_slice(&bytes).map_err(|e| damaged(&path, e))?;
        check(&manifest).map_err(|e| damaged(&path, e))?;
        Ok(Self { folder, manifest })
    }

    /// Reads every file, and fails unless each matches its checksum.
    pub fn verify(&self) -> Result<()> {
        self.manifest.files.iter().try_for_each(|file| self.read(file, |_| Ok(())))
    }

    /// Where it is.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// What `model.json` says.
    pub fn manifest(&self) -> &Manifest {
        &self.manifest.model
    }

    /// The dense tensors, one file at a time, each with its index in the spec.
    pub fn dense(&self) -> impl Iterator<Item = Result<Vec<(usize, Vec<f32>)>>> {
        self.files(None).map(|file| {
            self.read(file, |stored| {
                let tensors = self.manifest().spec.tensors.iter().enumerate();
                let here = tensors.filter(|(_, tensor)| file.tensors.contains(&tensor.name));
                here.map(|(index, t)| Ok((index, values(stored, &t.name, Dtype::F32, &t.shape)?)))
                    .collect()
            })
        })
    }

    /// The rows of the spec's `table`th table, one file at a time.
    pub fn rows(&self, table: usize) -> impl Iterator<Item = Result<TablePart>> {
        let table = &self.manifest().spec.tables[table];
        self.files(Some(&table.name)).map(move |file| {
            self.read(file, |stored| {
                let (ids, rows) = (format!("{}.ids", table.name), format!("{}.rows", table.name));
                let count = stored.tensor(&ids).map_err(Error::input)?.shape().iter().product();
                Ok(TablePart {
                    ids: values(stored, &ids, Dtype::I64, &[count])?,
                    rows: values(stored, &rows, Dtype::F32, &[count, table.width])?,
                })
            })
        })
    }

    /// The files of weights.
    pub(crate) fn entries(&self) -> Vec<FileEntry> {
        self.manifest.files.iter().filter(|file| !file.tensors.is_empty()).cloned().collect()
    }

    /// Where it has the asset called `name`. That has a prefix while it replaces another in an object store.
    pub(crate) fn asset_path(&self, name: &str) -> PathBuf {
        let listed = self
            .manifest
            .files
            .iter()
            .find(|file| file.tensors.is_empty() && file.name.ends_with(name));
        self.folder.join(listed.map_or(name, |file| &file.name))
    }

    fn files(&self, table: Option<&str>) -> impl Iterator<Item = &FileEntry> {
        let is_wanted =
            move |file: &&FileEntry| file.table.as_deref() == table && !file.tensors.is_empty();
        self.manifest.files.iter().filter(is_wanted)
    }

    fn read<T>(&self, file: &FileEntry, take: impl FnOnce(&SafeTensors) -> Result<T>) -> Result<T> {
        let path = self.folder.join(&file.name);
        let bytes = store::read(&path).map_err(|e| unreadable(&path, e))?;
        file.check_size(&path, bytes.len() as u64)?;
        file.check_checksum(&path, &checksum(&bytes))?;
        let stored = SafeTensors::deserialize(&bytes).map_err(|e| damaged(&path, e))?;
        take(&stored).map_err(|e| damaged(&path, e))
    }
}

fn check(manifest: &ManifestFile) -> Result<()> {
    let ManifestFile { model, files, id_hash, .. } = manifest;
    let refuse_if = |wrong: bool, why: String| if wrong { Err(Error::input(why)) } else { Ok(()) };
    refuse_if(*id_hash != model.inputs.id_hash, "it names two id hashes".to_owned())?;
    for file in files {
        refuse_if(
            file.name.contains('/'),
            format!("{} is outside its folder", quoted(&file.name)),
        )?;
    }
    for tensor in &model.spec.tensors {
        let stored = files.iter().any(|f| f.table.is_none() && f.tensors.contains(&tensor.name));
        refuse_if(!stored, format!("no file holds {}", quoted(&tensor.name)))?;
    }
    for table in &model.spec.tables {
        let stored = files.iter().any(|file| file.table.as_ref() == Some(&table.name));
        refuse_if(!stored, format!("no file holds {}", quoted(&table.name)))?;
    }
    model.check()
}

fn values<T: bytemuck::Pod>(
    stored: &SafeTensors,
    name: &str,
    dtype: Dtype,
    shape: &[usize],
) -> Result<Vec<T>> {
    let view = stored.tensor(name).map_err(Error::input)?;
    if (view.dtype(), view.shape()) != (dtype, shape) {
        let (name, found) = (quoted(name), (view.dtype(), view.shape()));
        return Err(Error::input(format!("{name} is {found:?}, not {:?}", (dtype, shape))));
    }
    Ok(bytemuck::pod_collect_to_vec(view.data()))
}
