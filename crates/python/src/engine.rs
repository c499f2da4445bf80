//! Runs `gradhive._engine.Engine` for the worker loop.

use std::ops::Range;
use std::sync::Arc;

use gradhive_core::{Error, Result};
use gradhive_model::Table;
use gradhive_model::engine::{
    Engine, Inputs, NamedOutput, PendingUpdate, RowGradients, Scored, Transform, Update, Wanted,
};
use gradhive_model::floats::Floats;
use gradhive_model::metrics::LossValue;
use gradhive_model::spec::ModelSpec;
use numpy::{PyArray1, PyArrayMethods};
use pyo3::prelude::*;

use crate::errors::in_python;
use crate::minibatch::Minibatch;
use crate::shared::Shared;
use crate::staging::Staging;

type Array<'py> = Bound<'py, PyArray1<f32>>;
/// An output's name, its shape for one record, and all its values.
type NamedArray<'py> = (String, Vec<usize>, Array<'py>);

pub(crate) struct PythonEngine {
    engine: Py<PyAny>,
    spec: ModelSpec,
    tables: Arc<[Table]>,
    transform: Option<Transform>,
    /// The model's variables are views of it.
    dense: Shared,
    /// Copied only if the model has kept the last minibatch.
    rows: Arc<Vec<f32>>,
    /// On a GPU, it has the rows instead.
    staging: Option<Staging>,
    is_in_evaluation_mode: bool,
}

fn in_model<T>(code: impl FnOnce(Python) -> PyResult<T>) -> Result<T> {
    in_python(code).map_err(|why| Error::failed(why).within("the model"))
}

fn floats(arrays: Vec<Option<Array>>) -> PyResult<Vec<Option<Floats>>> {
    let floats = |array| Shared::new(array).map(Floats::new);
    arrays.into_iter().map(|array| array.map(floats).transpose()).collect()
}

fn update_of(
    (mean, denominator): (f64, f64),
    dense: Vec<Option<Array>>,
    rows: Vec<RowGradients>,
) -> PyResult<Update> {
    Ok(Update { loss: LossValue { mean, denominator }, dense: floats(dense)?, rows })
}

/// `pending` is what the engine's `launch` gave for `minibatch`.
fn await_gpu(pending: &Bound<PyAny>, minibatch: &Bound<Minibatch>) -> PyResult<Update> {
    let (loss, dense, tables, used): (_, _, _, Vec<usize>) = pending.call0()?.extract()?;
    let rows = floats(tables)?.into_iter().zip(minibatch.borrow().rows_in(&used));
    let rows =
        rows.map(|(values, present)| RowGradients { values: values.unwrap_or_default(), present });
    update_of(loss, dense, rows.collect())
}

impl PythonEngine {
    pub(crate) fn new(engine: Bound<PyAny>, spec: ModelSpec, is_on_gpu: bool) -> PyResult<Self> {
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
        let mut staging = is_on_gpu.then(Staging::default);
        staging.iter_mut().for_each(|own| own.written.add(0..spec.dense_len()));
        Ok(Self {
            staging,
            dense: Shared::new(engine.getattr("dense")?.extract()?)?,
            tables: spec.tables.clone().into(),
            rows: Arc::default(),
            is_in_evaluation_mode: false,
            engine: engine.unbind(),
            transform,
            spec,
        })
    }

    fn minibatch<'py>(
        &mut self,
        py: Python<'py>,
        inputs: Inputs,
    ) -> PyResult<Bound<'py, Minibatch>> {
        if let Some(staging) = &mut self.staging {
            staging.upload(self.engine.bind(py), (inputs, &self.tables), false)?;
        }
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
        self.dense_part_mut(0..self.dense.as_ref().len())
    }

    fn dense_part_mut(&mut self, part: Range<usize>) -> &mut [f32] {
        if let Some(staging) = &mut self.staging {
            staging.call_off_upload(&self.engine);
            staging.written.add(part.clone());
        }
        &mut self.dense.values_mut()[part]
    }

    fn rows_mut(&mut self, values: usize) -> Result<&mut [f32]> {
        if let Some(staging) = &mut self.staging {
            return staging
                .rows_mut(&self.engine, values)
                .or_else(|error| in_model(|_| Err(error)));
        }
        let rows = Arc::make_mut(&mut self.rows);
        rows.resize(rows.len().max(values), 0.0);
        Ok(&mut rows[..values])
    }

    fn upload_ahead(&mut self, next: Inputs) -> Result<()> {
        let Some(staging) = &mut self.staging else { return Ok(()) };
        in_model(|py| staging.upload(self.engine.bind(py), (next, &self.tables), true))
    }

    fn wait_for_device(&mut self) -> Result<()> {
        if !self.is_on_gpu() {
            return Ok(());
        }
        in_model(|py| self.engine.call_method0(py, "wait").map(drop))
    }

    fn is_on_gpu(&self) -> bool {
        self.staging.is_some()
    }

    fn has_sound_device(&self) -> bool {
        !self.is_on_gpu()
            || in_model(|py| self.engine.call_method0(py, "still_computes")?.extract(py))
                .unwrap_or(false)
    }

    fn train(&mut self, inputs: Inputs) -> Result<PendingUpdate> {
        in_model(|py| -> PyResult<PendingUpdate> {
            let minibatch = self.minibatch(py, inputs)?;
            let (units, training) = (self.spec.standard_units, !self.is_in_evaluation_mode);
            let arguments = (&minibatch, inputs.seed >> 1, inputs.epoch, units, training);
            if self.is_on_gpu() {
                let (pending, minibatch) =
                    (self.engine.call_method1(py, "launch", arguments)?, minibatch.unbind());
                return Ok(Box::new(move || {
                    in_model(|py| await_gpu(pending.bind(py), minibatch.bind(py)))
                }));
            }
            let (loss, dense, taken): (_, _, Vec<_>) =
                self.engine.bind(py).call_method1("train", arguments)?.extract()?;
            let update = update_of(loss, dense, minibatch.borrow().backward(&taken)?)?;
            Ok(Box::new(|| Ok(update)))
        })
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
