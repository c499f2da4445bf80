//! What is behind `gradhive.Model.predict`, for a table in memory.

use arrow_array::ffi_stream::{FFI_ArrowArrayStream, RecordBatchStreamReader};
use gradhive_core::Error;
use gradhive_data::Predicted;
use gradhive_score::{TablePredictions, TablePredictor};
use numpy::{IntoPyArray, PyArrayMethods};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::errors::raised;

/// A column's name, and its values as an array or a list.
type Column<'py> = (String, Bound<'py, PyAny>);

/// One thread at a time may use it.
#[pyclass]
pub(crate) struct Predictor(TablePredictor);

#[pymethods]
impl Predictor {
    /// Takes what `gradhive scorer` has printed.
    #[new]
    fn start(py: Python, program: &str) -> PyResult<Self> {
        let program = serde_json::from_str(program).map_err(raised)?;
        py.detach(|| TablePredictor::start(program, check_signals))
            .map(Self)
            .map_err(|error| raised_or_interrupted(py, error))
    }

    /// Takes the capsule of an Arrow stream. Gives the columns, the skew as JSON, and any warnings.
    fn predict<'py>(
        &mut self,
        stream: &Bound<'py, PyCapsule>,
        outputs: Vec<String>,
    ) -> PyResult<(Vec<Column<'py>>, String, Vec<String>)> {
        let (py, pointer) = (stream.py(), stream.pointer_checked(Some(c"arrow_array_stream"))?);
        // SAFETY: a capsule of that name holds such a stream, which this takes and marks as released.
        let stream = unsafe { FFI_ArrowArrayStream::from_raw(pointer.as_ptr().cast()) };
        let batches = RecordBatchStreamReader::try_new(stream)
            .and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let batches = batches.map_err(|error| {
            raised(format!("the table can't be read ({error}); drop that column"))
        })?;

        let found = py.detach(|| self.0.predict(&batches, &outputs));
        let TablePredictions { raw, outputs, skew, warnings } =
            found.map_err(|error| raised_or_interrupted(py, error))?;

        let (schema, mut columns) = (self.0.schema(), Vec::new());
        for (name, values) in gradhive_data::predictions(schema, &raw) {
            columns.push(match values {
                Predicted::Numbers(numbers) => (name, numbers.into_pyarray(py).into_any()),
                Predicted::Classes(classes) => (name, classes.into_bound_py_any(py)?),
            });
        }
        for output in outputs {
            let records = raw.len() / schema.outputs();
            let shape =
                if output.shape.is_empty() { vec![records] } else { vec![records, output.width()] };
            columns.push((output.name, output.values.into_pyarray(py).reshape(shape)?.into_any()));
        }
        Ok((columns, serde_json::to_string(&skew).map_err(raised)?, warnings))
    }
}

/// Runs Python's signal handlers. What one raises, such as `KeyboardInterrupt`, is left with the thread.
fn check_signals() -> Result<(), Error> {
    Python::attach(|py| {
        py.check_signals().map_err(|exception| {
            exception.restore(py);
            Error::stopped(None)
        })
    })
}

fn raised_or_interrupted(py: Python, error: Error) -> PyErr {
    PyErr::take(py).unwrap_or_else(|| raised(error))
}
