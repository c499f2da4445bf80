//! An exported model: `model.json` and `.safetensors` files. See docs/formats.md.

mod read;
mod rows;
mod write;

use gradhive_core::{Error, Params, Result, quoted};
use gradhive_model::spec::ModelSpec;
use gradhive_model::values::IdHash;
use gradhive_model::{LabelKind, Schema};
pub use read::{Export, TablePart};
pub(crate) use read::{damaged, unreadable};
pub use rows::{WrittenFile, write_rows};
use serde::{Deserialize, Serialize};
pub use write::ExportWriter;

use crate::assets;

pub(crate) const MANIFEST: &str = "model.json";
/// The latest, of exports and of checkpoints.
pub(crate) const FORMAT_VERSION: u32 = 3;

/// The model's code, by name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Plugin {
    /// Its `--model-def`.
    pub model_def: String,
    /// Its `--model-params`.
    pub model_params: Params,
    /// Its `--loss`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub loss: Option<String>,
    /// Its `--data-reader`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub data_reader: Option<String>,
    /// What those names led to when it was trained.
    #[serde(default, skip_serializing_if = "crate::code::Code::is_empty")]
    pub code: crate::code::Code,
}

/// What `model.json` says of the model. docs/formats.md describes each field.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Manifest {
    pub plugin: Plugin,
    pub model_version: u64,
    pub epochs: u64,
    pub seed: u64,
    pub minibatch_size: u32,
    pub column_names: Vec<String>,
    pub inputs: Schema,
    #[serde(flatten)]
    pub spec: ModelSpec,
}

impl Manifest {
    pub(crate) fn check(&self) -> Result<()> {
        let labels = &self.inputs.labels;
        if labels.is_empty() {
            return Err(Error::input("it has no label"));
        }
        if labels.iter().any(|label| label.kind != LabelKind::Regression && label.classes.len() < 2)
        {
            return Err(Error::input("its label lacks classes"));
        }
        if let Some(name) =
            self.inputs.assets.keys().find(|name| !assets::NAMES.contains(&name.as_str()))
        {
            return Err(Error::input(format!("it names the unknown file {}", quoted(name))));
        }
        if let Some(roles) = &self.inputs.retrieval {
            let is_id = |name: &String| {
                self.inputs
                    .sparse_place(name)
                    .is_some_and(|at| !self.inputs.sparse[at].multi_valued)
            };
            if !roles.user.iter().chain([&roles.item]).all(is_id)
                || roles.has_histories() != self.inputs.max_history().is_some()
            {
                return Err(Error::input("its `retrieval` doesn't fit its features"));
            }
        }
        self.spec.check()
    }
}

/// `model.json`.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct ManifestFile {
    format_version: u32,
    id_hash: IdHash,
    #[serde(flatten)]
    model: Manifest,
    outputs: Vec<Output>,
    files: Vec<FileEntry>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Output {
    name: String,
    shape: Vec<usize>,
    /// What turns the output into a probability, if anything.
    activation: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct FileEntry {
    pub name: String,
    /// The table whose rows it holds. Absent for dense tensors.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub table: Option<String>,
    /// Empty for one of the model's assets.
    pub tensors: Vec<String>,
    pub bytes: u64,
    xxh3: String,
}

#[cfg(test)]
mod tests;
