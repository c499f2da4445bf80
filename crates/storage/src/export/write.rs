//! Writes an export so that any earlier one stays whole until the new one is.
//!
//! On a disk or in HDFS it is written beside its destination, and the two folders are swapped. An object store
//! can't rename a folder, so there the files get names that the earlier export doesn't use, and
//! writing `model.json` makes the switch.

use std::fs::File;
use std::io;
use std::path::Path;

use gradhive_core::paths::is_remote;
use gradhive_core::{Error, Result, quoted};
use gradhive_model::floats::all_finite;
use gradhive_model::spec::TensorSpec;
use gradhive_model::values::AssetStamp;
use gradhive_model::{LabelKind, Table};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensorError};

use super::*;
use crate::assets::{self, Asset};
use crate::checksum::copy_with_checksum;
use crate::store::{FolderChange, Location, TEMPORARY, UNFINISHED_EXPORT, unwritable};

/// Begins the names that an export's files have in an object store while they replace an earlier one's.
const REPLACING: &str = "next-";

/// An export in progress. Dropping it leaves any earlier export as it was.
#[derive(Debug)]
pub struct ExportWriter {
    destination: Location,
    /// The folder that files are written to. In an object store it is the destination.
    staging: Location,
    /// Random, and so this export's own.
    attempt: String,
    /// Goes before the name of each file.
    prefix: String,
    files: Vec<FileEntry>,
}

impl ExportWriter {
    /// Begins an export that will be the folder `destination`.
    pub fn new(destination: Location) -> Result<Self> {
        // A name of its own, so that a master that wakes up can't disturb its successor's export.
        let own = format!("{:08x}", getrandom::u32().map_err(Error::failed)?);
        let (mut staging, mut prefix) = (destination.clone(), String::new());
        if destination.store().has_folders() {
            let parent = destination.parent();
            for leftover in
                parent.names()?.iter().filter(|name| name.starts_with(UNFINISHED_EXPORT))
            {
                clear(&parent.join(leftover), &destination);
            }
            staging = parent.join(format!("{UNFINISHED_EXPORT}{own}"));
            staging.change_folder(FolderChange::Make)?;
        } else if destination.join(MANIFEST).exists()? {
            prefix = format!("{REPLACING}{own}-");
        }
        Ok(Self { destination, staging, attempt: own, prefix, files: Vec::new() })
    }

    /// For an export that other processes write files of. In an object store its files then get names of
    /// their own at first, so that a server which was thought dead can't write over a later export's.
    #[must_use]
    pub fn shared(mut self) -> Self {
        if !self.destination.store().has_folders() {
            self.prefix = format!("{REPLACING}{}-", self.attempt);
        }
        self
    }

    /// Writes one file of dense tensors.
    pub fn add_dense(&mut self, tensors: &[(&TensorSpec, &[f32])]) -> Result<()> {
        let mut views = Vec::new();
        for (tensor, values) in tensors {
            let view = floats(&tensor.name, tensor.shape.clone(), values)?;
            views.extend(tensor.names().map(|name| (name.clone(), view.clone())));
        }
        self.add_dense_file(views)
    }

    /// Where file `number` of `table` goes. Whoever writes it with [`write_rows`] must then call
    /// [`Self::note_rows`].
    pub fn place_of_rows(&self, table: &Table, number: usize) -> Location {
        self.staging.join(self.rows_name(table, number))
    }

    fn rows_name(&self, table: &Table, number: usize) -> String {
        format!("{}table-{}-{number:05}.safetensors", self.prefix, table.name)
    }

    /// Lists the next file of `table`, which has been `written`.
    pub fn note_rows(&mut self, table: &Table, WrittenFile { bytes, xxh3 }: WrittenFile) {
        let name = self.rows_name(table, self.count_files(Some(&table.name)));
        let (table, tensors) = (Some(table.name.clone()), rows::tensor_names(table).into());
        self.files.push(FileEntry { name, table, tensors, bytes, xxh3 });
    }

    /// Writes the next file of `table`, whose rows may come in any order.
    pub fn add_rows(&mut self, table: &Table, ids: Vec<u64>, rows: Vec<f32>) -> Result<()> {
        // Signed, since that is how other frameworks will read and search them.
        let mut order: Vec<(i64, usize)> = ids.into_iter().map(u64::cast_signed).zip(0..).collect();
        order.sort_unstable();
        let file = self.place_of_rows(table, self.count_files(Some(&table.name)));
        let rows = order.iter().map(|&(_, row)| &rows[row * table.width..][..table.width]);
        let written = write_rows(&file, table, (order.iter().map(|&(id, _)| id), rows), || true)?;
        self.note_rows(table, written);
        Ok(())
    }

    fn count_files(&self, table: Option<&str>) -> usize {
        self.files.iter().filter(|file| file.table.as_deref() == table).count()
    }

    fn add_dense_file(&mut self, tensors: Vec<(String, TensorView)>) -> Result<()> {
        let name = format!("{}dense-{:05}.safetensors", self.prefix, self.count_files(None));
        let (file, held) = (self.staging.join(&name), tensors.iter().map(|(name, _)| name.clone()));
        let (held, is_on_disk) = (held.collect(), !is_remote(file.path()));
        let scratch = (!is_on_disk).then(tempfile::tempdir).transpose();
        let scratch = scratch.map_err(|e| unwritable(&std::env::temp_dir(), e))?;
        let local = scratch.as_ref().map_or(file.path().into(), |folder| folder.path().join(&name));
        // Straight to a file, since its bytes in memory would be a second copy of the weights.
        safetensors::serialize_to_file(tensors, None, &local).map_err(|error| match error {
            SafeTensorError::IoError(error) => unwritable(&local, error),
            other => Error::failed(other),
        })?;
        let stored = store_for_good(&local, (!is_on_disk).then_some(&file));
        let (bytes, xxh3) = stored.map_err(|e| unwritable(file.path(), e))?;
        self.files.push(FileEntry { name, table: None, tensors: held, bytes, xxh3 });
        Ok(())
    }

    /// Copies in the assets that `schema` names, from the job's `folder` of them.
    pub fn add_assets(&mut self, schema: &Schema, folder: &Path) -> Result<()> {
        for (name, stamp) in &schema.assets {
            let asset = Asset { path: folder.join(name), stamp: stamp.clone() };
            let (name, AssetStamp { bytes, xxh3 }) =
                (format!("{}{name}", self.prefix), stamp.clone());
            asset.copy_to(&self.staging.join(&name))?;
            self.files.push(FileEntry { name, table: None, tensors: Vec::new(), bytes, xxh3 });
        }
        Ok(())
    }

    /// Writes `model.json`, and replaces any earlier export.
    pub fn finish(mut self, model: Manifest) -> Result<()> {
        let output = |label: &gradhive_model::Label| {
            let activation = match label.kind {
                LabelKind::Binary => "sigmoid",
                LabelKind::Multiclass => "softmax",
                _ => "none",
            };
            let name = model.inputs.headed(label, "prediction");
            Output { name, shape: vec![label.outputs()], activation: activation.to_owned() }
        };
        let manifest = ManifestFile {
            format_version: FORMAT_VERSION,
            id_hash: model.inputs.id_hash,
            outputs: model.inputs.labels.iter().map(output).collect(),
            files: std::mem::take(&mut self.files),
            model,
        };
        self.staging.join(MANIFEST).write_json(&manifest)?;
        if !self.destination.store().has_folders() {
            // The new export is whole either way. The next one removes what this leaves.
            if let Err(error) = self.take_usual_names(manifest) {
                tracing::warn!("the export is whole, but some files of the last one stay: {error}");
            }
            return Ok(());
        }
        self.staging.change_folder(FolderChange::Swap(self.destination.path()))?;
        self.destination.parent().change_folder(FolderChange::Sync)
    }

    /// In an object store, gives the files of the published `manifest` the names that they would have
    /// on a disk, and removes all other weights.
    fn take_usual_names(&self, mut manifest: ManifestFile) -> Result<()> {
        let folder = &self.destination;
        if !self.prefix.is_empty() {
            for file in &mut manifest.files {
                let from = folder.path().join(&file.name);
                file.name.drain(..self.prefix.len());
                let to = folder.path().join(&file.name);
                folder.store().copy(&from, &to).map_err(|e| unwritable(&to, e))?;
            }
            folder.join(MANIFEST).write_json(&manifest)?;
        }
        let is_stale = |name: &String| {
            is_of_an_export(name) && manifest.files.iter().all(|own| own.name != *name)
        };
        folder.names()?.into_iter().filter(is_stale).try_for_each(|name| folder.join(name).remove())
    }
}

impl Drop for ExportWriter {
    fn drop(&mut self) {
        // What is left is a failed export or the replaced one. The next export removes any leftover.
        if self.staging.store().has_folders() {
            clear(&self.staging, &self.destination);
        } else {
            self.files.iter().for_each(|file| _ = self.staging.join(&file.name).remove());
        }
    }
}

/// Syncs the file that was `written`, or else copies it to `upload`. Returns its length and checksum.
fn store_for_good(written: &Path, upload: Option<&Location>) -> io::Result<(u64, String)> {
    let file = File::open(written)?;
    let Some(object) = upload else {
        return file.sync_all().and_then(|()| copy_with_checksum(file, &mut io::sink()));
    };
    let mut upload = object.store().create(object.path())?;
    let copied = copy_with_checksum(file, &mut upload)?;
    upload.finish().map(|()| copied)
}

fn is_of_an_export(name: &str) -> bool {
    let replacing = name.strip_prefix(REPLACING).and_then(|rest| rest.split_once('-'));
    let name = replacing.map_or(name, |(_, usual)| usual);
    let numbered = name.strip_suffix(".safetensors").and_then(|stem| stem.rsplit_once('-'));
    assets::NAMES.contains(&name)
        || numbered.is_some_and(|(stem, number)| {
            (stem == "dense" || stem.starts_with("table-")) && number.parse::<u32>().is_ok()
        })
}

/// Removes a failed or replaced export's folder. Whatever someone added to it moves to `destination`.
fn clear(folder: &Location, destination: &Location) {
    // What can't be listed, removed or moved stays, and so does the folder.
    let Ok(names) = folder.names() else { return };
    for name in names {
        let file = folder.join(&name);
        let _ = if is_of_an_export(&name) || name == MANIFEST || name.starts_with(TEMPORARY) {
            file.remove()
        } else {
            file.change_folder(FolderChange::Rename(&destination.path().join(name)))
        };
    }
    let _ = folder.change_folder(FolderChange::Remove);
}

fn floats<'a>(name: &str, shape: Vec<usize>, values: &'a [f32]) -> Result<TensorView<'a>> {
    if !all_finite(values) {
        return Err(not_finite(name));
    }
    TensorView::new(Dtype::F32, shape, bytemuck::cast_slice(values)).map_err(Error::failed)
}

pub(super) fn not_finite(tensor: &str) -> Error {
    let name = quoted(tensor);
    Error::failed(format!(
        "{name} holds NaN or infinity, so it is not exported; lower --learning-rate"
    ))
}
