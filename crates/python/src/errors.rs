//! Errors on their way between the two languages.

use std::fmt::Display;

use pyo3::prelude::*;

pyo3::create_exception!(
    gradhive,
    Error,
    pyo3::exceptions::PyException,
    "What gradhive refused or failed at, with the remedy."
);

pub(crate) fn raised(error: impl Display) -> PyErr {
    Error::new_err(error.to_string())
}

/// Runs Python code. An exception becomes its message and traceback.
pub(crate) fn in_python<T>(code: impl FnOnce(Python) -> PyResult<T>) -> Result<T, String> {
    Python::attach(|py| {
        code(py).map_err(|error| {
            let describe = || {
                let arguments = (error.value(py), error.traceback(py));
                py.import("gradhive._failure")?.call_method1("describe", arguments)?.extract()
            };
            describe().unwrap_or_else(|_: PyErr| error.to_string())
        })
    })
}
