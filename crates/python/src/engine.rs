//! Runs `gradhive._engine.Engine` for the worker loop.

use std::ptr::NonNull;
use std::sync::Arc;

use gradhive_core::{Error, Result};
use gradhive_model::Table;
use gradhive_model::engine::{
    Engine, Inputs, NamedOutput, PendingUpdate, Scored, Transform, Update, Wanted,
};
use gradhive_model::floats::Floats;
use gradhive_model::metrics::LossValue;
use gradhive_model::spec::ModelSpec;
use numpy::{PyArray1, PyArrayMethods};
use pyo3::prelude::*;

use crate::errors::in_python;
use crate::minibatch::Minibatch;

type Array<'py> = Bound<'py, PyArray1<f32>>;
/// An output's name, its shape for one record, and all its values.
type NamedArray<'py> = (String, Vec<usize>, Array<'py>);

/// A tensor's memory, which can be used without the GIL.
struct Shared {
    values: NonNull<[f32]>,
    _owner: Py<PyArray1<f32>>,
}

// SAFETY: the memory belongs to `_owner`, which may be dropped on any thread.
unsafe impl Send for Shared {}

impl Shared {
    /// Python must leave `array` alone whenever Rust has a slice of it.
    fn new(array: Array) -> PyResult<Self> {
        let values = NonNull::from(array.try_readwrite()?.as_slice_mut()?);
        Ok(Self { values, _owner: array.unbind() })
    }
}

impl AsRef<[f32]> for Shared {
    fn as_ref(&self) -> &[f32] {
        // SAFETY: `_owner` keeps it alive, and the engine lets go of each array that it pushes.
        unsafe { self.values.as_ref() }
    }
}

pub(crate) struct PythonEngine {
    engine: Py<PyAny>,
    spec: ModelSpec,
    tables: Arc<[Table]>,
    transform: Option<Transform>,
    /// The model's variables are views of it.
    dense: Shared,
    /// Copied only if the model has kept the last minibatch.
    rows: Arc<Vec<f32>>,
    is_in_evaluation_mode: bool,
}

fn in_model<T>(code: impl FnOnce(Python) -> PyResult<T>) -> Result<T> {
    in_python(code).map_err(|why| Error::failed(why).within("the model"))
}

impl PythonEngine {
    pub(crate) fn new(engine: Bound<PyAny>, spec: ModelSpec) -> PyResult<Self> {
        let hook: Option<Py<PyAny>> = engine.getattr("transform")?.extract()?;
        let transform = hook.map(|hook| -> Transform {
            Arc::new(move |batch, seed, epoch| {
                Ok(in_python(|py| {
                    let minibatch = Bound::new(py, Minibatch::before_pull(batch.clone()))?;
                    hook.call1(py, (&minibatch, seed >> 1, epoch))?;
                    *batch = minibatch.borrow().batch.clone();
                    Ok(())
                })?)
            })
        });
        Ok(Self {
            dense: Shared::new(engine.getattr("dense")?.extract()?)?,
            tables: spec.tables.clone().into(),
            rows: Arc::default(),
            is_in_evaluation_mode: false,
            engine: engine.unbind(),
            transform,
            spec,
        })
    }

    fn minibatch<'py>(&self, py: Python<'py>, inputs: Inputs) -> PyResult<Bound<'py, Minibatch>> {
        Bound::new(py, Minibatch::pulled(inputs, self.tables.clone(), self.rows.clone()))
    }
}

impl Engine for PythonEngine {
    fn spec(&self) -> &ModelSpec {
        &self.spec
    }

    fn transform(&self) -> Option<Transform> {
        self.transform.clone()
    }

    fn use_standard_units(&mut self) {
        self.spec.standard_units = true;
    }

    fn set_evaluation_mode(&mut self, is_on: bool) {
        self.is_in_evaluation_mode = is_on;
    }

    fn dense_mut(&mut self) -> &mut [f32] {
        // SAFETY: the model computes with it only in the calls below, which need `self` too.
        unsafe { self.dense.values.as_mut() }
    }

    fn rows_mut(&mut self, values: usize) -> Result<&mut [f32]> {
        let rows = Arc::make_mut(&mut self.rows);
        rows.resize(rows.len().max(values), 0.0);
        Ok(&mut rows[..values])
    }

    fn upload(&mut self) -> Result<()> {
        Ok(())
    }

    fn train(&mut self, inputs: Inputs) -> Result<PendingUpdate> {
        let update = in_model(|py| {
            let minibatch = self.minibatch(py, inputs)?;
            let (units, training) = (self.spec.standard_units, !self.is_in_evaluation_mode);
            let arguments = (&minibatch, inputs.seed >> 1, inputs.epoch, units, training);
            let ((mean, denominator), dense, taken): (_, Vec<Option<Array>>, Vec<_>) =
                self.engine.bind(py).call_method1("train", arguments)?.extract()?;
            let floats = |array| Shared::new(array).map(Floats::new);
            let dense = dense.into_iter().map(|array| array.map(floats).transpose());
            let rows = minibatch.borrow().backward(&taken)?;
            let loss = LossValue { mean, denominator };
            Ok(Update { loss, dense: dense.collect::<PyResult<_>>()?, rows })
        })?;
        Ok(Box::new(|| Ok(update)))
    }

    fn evaluate(&mut self, inputs: Inputs, wanted: Wanted) -> Result<Scored> {
        in_model(|py| {
            let minibatch = self.minibatch(py, inputs)?;
            let wanted = (wanted.predictions, wanted.outputs, wanted.scores);
            let arguments =
                (minibatch, inputs.seed >> 1, inputs.epoch, self.spec.standard_units, wanted);
            let answer = self.engine.bind(py).call_method1("evaluate", arguments)?;
            let (
                (mean, denominator),
                (predictions, outputs),
                sums,
                (has_prediction, has_label_loss),
            ): (_, (Array, Vec<NamedArray>), _, _) = answer.extract()?;
            let named = |(name, shape, values): NamedArray| {
                Ok(NamedOutput { name, shape, values: values.to_vec()? })
            };
            Ok(Scored {
                loss: LossValue { mean, denominator },
                predictions: predictions.to_vec()?,
                outputs: outputs.into_iter().map(named).collect::<PyResult<_>>()?,
                sums,
                has_prediction,
                has_label_loss,
            })
        })
    }

    fn conclude(&mut self, sums: &[Vec<f64>]) -> Result<Vec<f64>> {
        in_model(|py| self.engine.bind(py).call_method1("conclude", (sums,))?.extract())
    }
}
