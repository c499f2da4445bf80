//! `gradhive._native`. The package beside this crate holds all that touches PyTorch, so nothing here
//! links to libtorch: tensors cross as NumPy arrays over the same memory.
//!
//! Internal to gradhive: nothing here is a stable API.

mod declaration;
mod engine;
mod errors;
mod export;
mod framework;
mod harness;
mod linear;
mod minibatch;
mod predictor;
mod rendezvous;
mod shared;
mod staging;

#[pyo3::pymodule]
mod _native {
    use numpy::{PyArray1, PyReadonlyArray1};
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        declaration::Declaration, errors::Error, export::Export, framework::run_worker,
        harness::Cluster, linear::LinearLoops, minibatch::Minibatch, predictor::Predictor,
        rendezvous::Link,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn value_id(namespace: &str, value: Option<&str>) -> i64 {
        gradhive_model::value_id(namespace, value).cast_signed()
    }

    #[pyfunction]
    fn cross_ids<'py>(
        first: PyReadonlyArray1<'py, i64>,
        second: PyReadonlyArray1<'py, i64>,
    ) -> PyResult<Bound<'py, PyArray1<i64>>> {
        let cross = |(a, b): (&i64, &i64)| {
            gradhive_model::cross_id(a.cast_unsigned(), b.cast_unsigned()).cast_signed()
        };
        let pairs = first.as_slice()?.iter().zip(second.as_slice()?);
        Ok(PyArray1::from_iter(first.py(), pairs.map(cross)))
    }

    #[pyfunction]
    fn unknown_name(what: &str, name: &str, known: Vec<String>) -> String {
        gradhive_core::unknown_name(what, name, known).message
    }

    /// Raises for an unknown key in a JSON object of a job file's keys, or for a value of the wrong kind.
    #[pyfunction]
    fn check_keys(json: &str) -> PyResult<()> {
        let mut settings = gradhive_core::settings::Settings::default();
        settings.overlay_json(json, "/".as_ref()).map_err(crate::errors::raised)
    }

    /// The lines of a job's `metrics.jsonl`, as one JSON array.
    #[pyfunction]
    fn job_metrics(py: Python<'_>, job_dir: std::path::PathBuf) -> PyResult<String> {
        let lines = py.detach(|| gradhive_storage::JobFolder::new(&job_dir).metrics());
        Ok(serde_json::json!(lines.map_err(crate::errors::raised)?).to_string())
    }

    /// Hadoop's, unless that is the local disk.
    #[pyfunction]
    fn default_file_system() -> PyResult<Option<String>> {
        let found = gradhive_storage::store::default_file_system();
        found.map_err(|error| crate::errors::raised(gradhive_core::Error::input(error)))
    }

    /// Whether anything has this path or URL.
    #[pyfunction]
    fn exists(py: Python<'_>, path: std::path::PathBuf) -> PyResult<bool> {
        use gradhive_storage::store::Location;
        // In S3 a folder is only the start of some names.
        let look = |place: Location| -> gradhive_core::Result<bool> {
            Ok(place.exists()? || !place.names()?.is_empty())
        };
        py.detach(|| look(Location::from(&path))).map_err(crate::errors::raised)
    }

    /// Where gradhive keeps what it knows of this user, if they have a home.
    #[pyfunction]
    fn state_folder() -> Option<std::path::PathBuf> {
        gradhive_storage::state_folder()
    }

    /// The libtorch for Rust workers, given the environment's torch and the package's.
    #[pyfunction]
    fn choose_libtorch(
        own: Option<std::path::PathBuf>,
        packaged: std::path::PathBuf,
    ) -> PyResult<Option<std::path::PathBuf>> {
        gradhive_launch::libtorch::choose(own, packaged).map_err(crate::errors::raised)
    }
}
