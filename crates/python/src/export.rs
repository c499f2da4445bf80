//! What is behind `gradhive.Model`.

use std::path::PathBuf;
use std::sync::Arc;

use gradhive_core::settings::Settings;
use gradhive_core::{Error, MinibatchId, Result, unknown_name};
use gradhive_data::{BadRecords, Notes, Split};
use gradhive_model::Schema;
use gradhive_storage::assets::{self, KeptValues};
use gradhive_storage::{JobFolder, Saved};
use numpy::{IntoPyArray, PyArray1};
use pyo3::prelude::*;

use crate::errors::raised;

type Vector<'py, T> = Bound<'py, PyArray1<T>>;

#[pyclass(frozen)]
pub(crate) struct Export(gradhive_storage::Export);

#[pymethods]
impl Export {
    #[new]
    fn open(py: Python, path: PathBuf) -> PyResult<Self> {
        let open = || {
            if JobFolder::new(&path).held_checkpoint()?.is_some() {
                let path = path.display();
                return Err(Error::input(format!(
                    "{path} is held back, and its export has learnt from what it is held back for; \
                     `gradhive predict --model {path}` scores with the version that is served"
                )));
            }
            gradhive_storage::Export::open(&path)
        };
        py.detach(open).map(Self).map_err(raised)
    }

    fn folder(&self) -> &std::ffi::OsStr {
        self.0.folder().as_os_str()
    }

    fn manifest(&self) -> String {
        serde_json::json!(self.0.manifest()).to_string()
    }

    /// Each tensor, with its place in the manifest.
    fn dense<'py>(&self, py: Python<'py>) -> PyResult<Vec<(usize, Vector<'py, f32>)>> {
        let files = py.detach(|| self.0.dense().collect::<Result<Vec<_>>>()).map_err(raised)?;
        Ok(files.into_iter().flatten().map(|(at, values)| (at, values.into_pyarray(py))).collect())
    }

    /// The ids and the rows of the manifest's `table`th table.
    fn table<'py>(
        &self,
        py: Python<'py>,
        table: usize,
    ) -> PyResult<(Vector<'py, i64>, Vector<'py, f32>)> {
        let (mut ids, mut rows) = (Vec::new(), Vec::new());
        let read = || {
            self.0.rows(table).try_for_each(|part| {
                part.map(|mut part| {
                    ids.extend(part.ids.into_iter().map(u64::cast_signed));
                    rows.append(&mut part.rows);
                })
            })
        };
        py.detach(read).map_err(raised)?;
        Ok((ids.into_pyarray(py), rows.into_pyarray(py)))
    }

    /// The ids of a `namespace` whose values were kept, those values, and whether all are whole numbers.
    fn values<'py>(
        &self,
        py: Python<'py>,
        namespace: &str,
    ) -> PyResult<(Vector<'py, i64>, Vec<String>, bool)> {
        let read = || {
            let asset = Saved::to_score(self.0.folder())?.asset(assets::VALUES);
            asset.as_ref().map(KeptValues::read).transpose()
        };
        let kept = py.detach(read).map_err(raised)?;
        let values = kept.and_then(|mut kept| kept.0.remove(namespace)).unwrap_or_default();
        let text = |place| String::from_utf8_lossy(values.text(place)).into_owned();
        Ok((
            PyArray1::from_iter(py, values.ids().iter().map(|id| id.cast_signed())),
            (0..values.ids().len()).map(text).collect(),
            values.are_integers(),
        ))
    }

    /// The id of `feature` in each record of `file`, by the code that makes them in training.
    fn ids<'py>(
        &self,
        py: Python<'py>,
        feature: &str,
        file: PathBuf,
    ) -> PyResult<Vector<'py, i64>> {
        let read = || {
            let schema = Arc::new(single_values_of(&self.0.manifest().inputs, feature)?);
            let (settings, mut bad) = (Settings::default(), BadRecords::new(0));
            let notes = &mut Notes::default();
            let dataset =
                gradhive_data::index(&[file], (&schema, true), (&settings, &mut bad), notes)?;
            let split = Split::validation(dataset, &settings);
            let (mut reader, mut ids) = (split.reader(&schema), Vec::new());
            for minibatch in (0..split.plan.epoch_minibatches()).map(MinibatchId) {
                let batch = reader.read(minibatch, 1)?;
                ids.extend(batch.ids(feature)?.values().iter().map(|id| id.cast_signed()));
            }
            Ok::<_, gradhive_model::Error>(ids)
        };
        Ok(py.detach(read).map_err(raised)?.into_pyarray(py))
    }
}

/// A schema that reads only what `name` is made of, and one item where a list would be.
fn single_values_of(whole: &Schema, name: &str) -> Result<Schema> {
    let found = whole.sparse.iter().find(|feature| feature.name == name);
    let feature =
        found.ok_or_else(|| unknown_name("sparse feature", name, whole.sparse_names()))?;
    let parts = feature.recipe.cross.as_deref().unwrap_or_default();
    let is_part = |other: &gradhive_model::SparseFeature| {
        other.recipe.cross.is_none() && parts.contains(&other.name)
    };
    let mut sparse = whole.sparse.clone();
    sparse.retain(|other| other.name == name || is_part(other));
    for kept in &mut sparse {
        let recipe = &mut kept.recipe;
        (recipe.separator, recipe.pooling, recipe.max_length, recipe.weights) = Default::default();
        // Each value is asked for by name, so none stands in for another.
        recipe.constant = None;
        kept.multi_valued = false;
    }
    let mut schema = Schema::new(Vec::new(), sparse, whole.label().clone());
    (schema.id_hash, schema.date_order) = (whole.id_hash, whole.date_order);
    Ok(schema)
}
