//! Runs a [`Model`] for the worker loop.

use std::panic::{AssertUnwindSafe, catch_unwind};

use gradhive_core::settings::Precision;
use gradhive_model::internal::{
    Engine, Inputs, LossValue, ModelSpec, Pending, Transform, panic_message,
};
use tch::{Device, Tensor};

use crate::autocast::Autocast;
use crate::host::HostTensor;
use crate::rows::Rows;
use crate::weights::Weights;
use crate::{Context, Loss, Model, Outputs, Result};

/// Turns a panic in a model's code, which is how `tch` reports a wrong shape, into an error.
pub(crate) fn guarded<T>(code: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(code)).unwrap_or_else(|panic| Err(panic_message(panic).into()))
}

pub(crate) struct TorchEngine {
    model: Box<dyn Model>,
    spec: ModelSpec,
    transform: Option<Transform>,
    /// In the spec's order. Each is a view of the flat vector.
    variables: Vec<Tensor>,
    weights: Weights,
    device: Device,
    precision: Precision,
    epochs_ended: u64,
}

impl TorchEngine {
    pub(crate) fn new(
        model: Box<dyn Model>,
        (spec, mut variables): (ModelSpec, Vec<Tensor>),
        transform: Option<Transform>,
        device: Device,
        precision: Precision,
    ) -> Result<Self> {
        let mut weights = Weights::new(spec.dense_len(), device)?;
        for (variable, range) in variables.iter_mut().zip(spec.tensor_ranges()) {
            let view = weights.flat().narrow(0, range.start as i64, range.len() as i64);
            weights.dense_mut()[range].copy_from_slice(HostTensor::of(&variable.detach()).values());
            variable.set_data(&view.view(&*variable.size()));
        }
        Ok(Self { model, spec, transform, variables, weights, device, precision, epochs_ended: 0 })
    }

    /// Runs the model as far as its loss, and hands that to `finish`.
    fn run<T>(
        &mut self,
        inputs: Inputs,
        training: bool,
        finish: impl FnOnce(Pass) -> Result<T>,
    ) -> gradhive_core::Result<T> {
        let run = || {
            let rows = self.weights.begin(inputs, &self.spec.tables, training)?;
            while self.epochs_ended < inputs.epoch {
                self.model.end_of_epoch(self.epochs_ended);
                self.epochs_ended += 1;
            }
            tch::manual_seed((inputs.seed >> 1) as i64);
            let _no_gradients = (!training).then(tch::no_grad_guard);
            let mut cx = Context::new(inputs, &self.spec.tables, self.device, training, rows);
            // Not in evaluation, so that a job's scores are those of its export.
            let autocast = training.then(|| Autocast::new(self.precision, self.device));
            let outputs = self.model.forward(inputs.batch, &mut cx)?;
            let loss = self.model.loss(&outputs, inputs.batch)?;
            drop(autocast);
            if loss.mean.numel() != 1 {
                return Err(
                    format!("the loss has shape {:?}; take its mean", loss.mean.size()).into()
                );
            }
            finish(Pass {
                spec: &self.spec,
                variables: &self.variables,
                rows: cx.rows,
                outputs,
                loss,
            })
        };
        guarded(run).map_err(in_model)
    }
}

/// A forward pass.
struct Pass<'a> {
    spec: &'a ModelSpec,
    variables: &'a [Tensor],
    rows: Rows<'a>,
    outputs: Outputs,
    loss: Loss,
}

impl Pass<'_> {
    fn backward(self) -> Result<Pending> {
        let Self { spec, variables, rows, loss, .. } = self;
        if !loss.mean.requires_grad() {
            return Err("the loss depends on no parameter or row, so nothing can be learnt".into());
        }
        let variables = spec.tensors.iter().map(|tensor| tensor.optimizer.is_some()).zip(variables);
        let parameters = variables.clone().filter_map(|(learns, tensor)| learns.then_some(tensor));
        let sources: Vec<&Tensor> = parameters.chain(rows.sources()).collect();
        let gradients = Tensor::run_backward(&[&loss.mean], &sources, false, false);
        let mut gradients =
            gradients.into_iter().map(|gradient| gradient.defined().then_some(gradient));
        // A buffer is copied, since the next pull writes over it.
        let pushed = |(learns, variable): (bool, &Tensor)| match learns {
            true => gradients.next().flatten(),
            false => Some(variable.detach().copy()),
        };
        let dense = variables.map(pushed).collect();
        rows.update(&loss, dense, gradients)
    }
}

pub(crate) fn in_model(error: crate::Error) -> gradhive_core::Error {
    gradhive_core::Error::failed(error).within("the model")
}

impl Engine for TorchEngine {
    fn spec(&self) -> &ModelSpec {
        &self.spec
    }

    fn transform(&self) -> Option<Transform> {
        self.transform.clone()
    }

    fn dense_mut(&mut self) -> &mut [f32] {
        self.weights.dense_mut()
    }

    fn rows_mut(&mut self, values: usize) -> gradhive_core::Result<&mut [f32]> {
        let weights = &mut self.weights;
        guarded(move || Ok({ weights }.rows_mut(values))).map_err(in_model)
    }

    fn upload(&mut self) -> gradhive_core::Result<()> {
        guarded(|| self.weights.upload()).map_err(in_model)
    }

    fn train(&mut self, inputs: Inputs) -> gradhive_core::Result<Pending> {
        self.run(inputs, true, |pass| pass.backward())
    }

    fn evaluate(
        &mut self,
        inputs: Inputs,
        predictions: Option<&mut Vec<f32>>,
    ) -> gradhive_core::Result<LossValue> {
        self.run(inputs, false, |Pass { outputs, loss, .. }| {
            if let Some(predictions) = predictions {
                let prediction = outputs.checked_prediction(inputs.batch)?;
                predictions.extend_from_slice(HostTensor::of(&prediction).values());
            }
            Ok(loss.valuer()(f64::try_from(&loss.mean)?))
        })
    }
}
