//! Writes an export beside its destination, then swaps it in.

use std::fs;
use std::path::{Path, PathBuf};

use gradhive_core::paths::is_remote;
use gradhive_core::{Error, Result, quoted};
use gradhive_model::internal::TensorSpec;
use gradhive_model::{LabelKind, Table};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensorError};

use super::*;
use crate::durable::{self, TEMPORARY, names, removed, unwritable};
use crate::store;

/// An export in progress. Dropping it leaves any earlier export as it was.
#[derive(Debug)]
pub struct ExportWriter {
    destination: PathBuf,
    staging: PathBuf,
    files: Vec<FileEntry>,
}

impl ExportWriter {
    /// Begins an export that will be the folder `destination`.
    pub fn new(destination: &Path) -> Result<Self> {
        let (parent, prefix) =
            (destination.parent().unwrap_or(Path::new(".")), format!("{TEMPORARY}model-"));
        for leftover in names(parent)?.iter().filter(|name| name.starts_with(&prefix)) {
            clear(&parent.join(leftover), destination);
        }
        // A name of its own, so that a master that wakes up can't disturb its successor's export.
        let staging = parent.join(prefix + &crate::random_token()?[..8]);
        store::on_disk(&staging, fs::create_dir).map_err(|e| unwritable(&staging, e))?;
        Ok(Self { destination: destination.to_owned(), staging, files: Vec::new() })
    }

    /// Writes one file of dense tensors.
    pub fn add_dense(&mut self, tensors: &[(&TensorSpec, &[f32])]) -> Result<()> {
        let mut views = Vec::new();
        for (tensor, values) in tensors {
            let view = floats(&tensor.name, tensor.shape.clone(), values)?;
            views.extend(tensor.names().map(|name| (name.clone(), view.clone())));
        }
        self.add_file(None, views)
    }

    /// Writes one file of a table's rows, which may come in any order.
    pub fn add_rows(&mut self, table: &Table, ids: Vec<u64>, mut rows: Vec<f32>) -> Result<()> {
        // Signed, since that is how other frameworks will read and search them.
        let mut order: Vec<(i64, usize)> = ids.into_iter().map(u64::cast_signed).zip(0..).collect();
        order.sort_unstable();
        let sorted_ids: Vec<i64> = order.iter().map(|&(id, _)| id).collect();
        rearrange(&mut rows, table.width, order.into_iter().map(|(_, row)| row).collect());
        let (ids_name, rows_name) = (format!("{}.ids", table.name), format!("{}.rows", table.name));
        let ids =
            TensorView::new(Dtype::I64, vec![sorted_ids.len()], bytemuck::cast_slice(&sorted_ids));
        let rows = floats(&rows_name, vec![sorted_ids.len(), table.width], &rows)?;
        self.add_file(
            Some(&table.name),
            vec![(ids_name, ids.map_err(Error::failed)?), (rows_name, rows)],
        )
    }

    fn add_file(&mut self, table: Option<&str>, tensors: Vec<(String, TensorView)>) -> Result<()> {
        let number = self.files.iter().filter(|file| file.table.as_deref() == table).count();
        let stem = table.map_or("dense".to_owned(), |table| format!("table-{table}"));
        let name = format!("{stem}-{number:05}.safetensors");
        let path = self.staging.join(&name);
        let held = tensors.iter().map(|(name, _)| name.clone()).collect();
        let scratch = is_remote(&path).then(tempfile::tempdir).transpose();
        let scratch = scratch.map_err(|e| unwritable(&std::env::temp_dir(), e))?;
        let local = scratch.as_ref().map_or(path.clone(), |folder| folder.path().join(&name));
        // Straight to the file, since its bytes in memory would be a second copy of the weights.
        safetensors::serialize_to_file(tensors, None, &local).map_err(|error| match error {
            SafeTensorError::IoError(error) => unwritable(&local, error),
            other => Error::failed(other),
        })?;
        let (bytes, xxh3) = durable::seal(&local, &path).map_err(|e| unwritable(&path, e))?;
        self.files.push(FileEntry {
            name,
            table: table.map(str::to_owned),
            tensors: held,
            bytes,
            xxh3,
        });
        Ok(())
    }

    /// Writes `model.json`, and replaces any earlier export. `may_go_on` is asked before each change there.
    pub fn finish(mut self, model: Manifest, may_go_on: impl Fn() -> Result<()>) -> Result<()> {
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
        durable::write_json(&self.staging.join(MANIFEST), &manifest)?;
        let (staging, destination) = (&self.staging, &self.destination);
        if is_remote(destination) {
            return publish(staging, destination, &manifest, may_go_on);
        }
        may_go_on()?;
        // The swap needs an earlier export, and a file system that can do it: NFS can't.
        if renameat_with(CWD, staging, CWD, destination, RenameFlags::EXCHANGE).is_err() {
            let aside = staging.with_extension("old");
            removed(destination, fs::rename(destination, &aside))?;
            if let Err(error) = fs::rename(staging, destination) {
                // Any earlier export goes back, so that the job isn't left without a model.
                let _ = fs::rename(&aside, destination);
                return Err(unwritable(destination, error));
            }
            clear(&aside, destination);
        }
        durable::sync_folder(destination.parent().unwrap_or(Path::new(".")))
            .map_err(|e| unwritable(destination, e))
    }
}

impl Drop for ExportWriter {
    fn drop(&mut self) {
        // It holds a failed export or the replaced one. The next export removes any leftover.
        clear(&self.staging, &self.destination);
    }
}

/// S3 can't rename a folder. `model.json` goes first and comes last, so that a mixture never passes for a model.
fn publish(
    staging: &Path,
    destination: &Path,
    manifest: &ManifestFile,
    may_go_on: impl Fn() -> Result<()>,
) -> Result<()> {
    let shift = |from: &Path, to: &Path| {
        may_go_on().and_then(|()| store::rename(from, to).map_err(|e| unwritable(to, e)))
    };
    let remove = |path: &Path| may_go_on().and_then(|()| removed(path, store::remove(path)));
    // A store that can't copy shows it here, while the earlier export is whole.
    let tried = staging.join(format!("{TEMPORARY}{MANIFEST}"));
    shift(&staging.join(MANIFEST), &tried)?;
    remove(&destination.join(MANIFEST))?;
    manifest
        .files
        .iter()
        .try_for_each(|file| shift(&staging.join(&file.name), &destination.join(&file.name)))?;
    let is_stale =
        |name: &String| is_weights(name) && manifest.files.iter().all(|file| file.name != *name);
    let mut stale = names(destination)?.into_iter().filter(is_stale);
    stale.try_for_each(|name| remove(&destination.join(name)))?;
    shift(&tried, &destination.join(MANIFEST))
}

fn is_weights(name: &str) -> bool {
    let numbered = name.strip_suffix(".safetensors").and_then(|stem| stem.rsplit_once('-'));
    numbered.is_some_and(|(stem, number)| {
        (stem == "dense" || stem.starts_with("table-")) && number.parse::<u32>().is_ok()
    })
}

/// Removes a failed or replaced export. Whatever someone added to it moves to `destination`.
fn clear(folder: &Path, destination: &Path) {
    // What can't be listed, removed or moved stays, and so does the folder.
    let Ok(names) = names(folder) else { return };
    for name in names {
        let path = folder.join(&name);
        let _ = if is_weights(&name) || name == MANIFEST || name.starts_with(TEMPORARY) {
            store::remove(&path)
        } else {
            store::rename(&path, &destination.join(name))
        };
    }
    let _ = store::on_disk(folder, fs::remove_dir);
}

/// Puts row `sources[n]` in place `n`, with no second copy of `rows`.
fn rearrange(rows: &mut [f32], width: usize, mut sources: Vec<usize>) {
    let mut displaced = vec![0.0; width];
    for start in 0..sources.len() {
        if sources[start] == start {
            continue;
        }
        displaced.copy_from_slice(&rows[start * width..][..width]);
        let mut place = start;
        loop {
            let source = std::mem::replace(&mut sources[place], place);
            if source == start {
                break;
            }
            rows.copy_within(source * width..(source + 1) * width, place * width);
            place = source;
        }
        rows[place * width..][..width].copy_from_slice(&displaced);
    }
}

fn floats<'a>(name: &str, shape: Vec<usize>, values: &'a [f32]) -> Result<TensorView<'a>> {
    if !values.iter().all(|value| value.is_finite()) {
        return Err(Error::failed(format!(
            "{} holds NaN or infinity, so it is not exported; lower --learning-rate",
            quoted(name)
        )));
    }
    TensorView::new(Dtype::F32, shape, bytemuck::cast_slice(values)).map_err(Error::failed)
}

#[cfg(test)]
mod tests {
    use gradhive_core::random::{Purpose, Rng};

    #[test]
    fn rows_are_rearranged_by_any_permutation() {
        for len in 0..200 {
            let sources = Rng::new(1, Purpose::BlockOrder, &[len as u64]).permutation(len);
            let row = |number: u32| [number as f32, -(number as f32)];
            let mut rows = Vec::from_iter((0..len as u32).flat_map(row));
            super::rearrange(&mut rows, 2, sources.iter().map(|&at| at as usize).collect());
            assert_eq!(rows, Vec::from_iter(sources.into_iter().flat_map(row)));
        }
    }
}
