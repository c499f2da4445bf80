//! Memory that Python owns and Rust reads and writes.

use std::ptr::NonNull;

use numpy::{PyArray1, PyArrayMethods};
use pyo3::prelude::*;

/// A tensor's memory, which can be used without the GIL.
pub(crate) struct Shared {
    values: NonNull<[f32]>,
    _owner: Py<PyArray1<f32>>,
}

// SAFETY: the memory belongs to `_owner`, which may be dropped on any thread.
unsafe impl Send for Shared {}

impl Shared {
    /// Python must leave `array` alone whenever Rust has a slice of it.
    pub(crate) fn new(array: Bound<PyArray1<f32>>) -> PyResult<Self> {
        let values = NonNull::from(array.try_readwrite()?.as_slice_mut()?);
        Ok(Self { values, _owner: array.unbind() })
    }

    pub(crate) fn values_mut(&mut self) -> &mut [f32] {
        // SAFETY: Python uses it only in calls to the engine, which can't be made while this is held.
        unsafe { self.values.as_mut() }
    }
}

impl AsRef<[f32]> for Shared {
    fn as_ref(&self) -> &[f32] {
        // SAFETY: `_owner` keeps it alive, and the engine lets go of each array that it pushes.
        unsafe { self.values.as_ref() }
    }
}
