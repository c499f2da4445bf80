//! Runs a [`Model`] for the worker loop.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use gradhive_model::internal::{
    Engine, Inputs, LossValue, ModelSpec, Transform, Update, panic_message,
};
use tch::{Device, Tensor};

use crate::context::Gathered;
use crate::host::HostTensor;
use crate::{Context, Loss, Model, Result};

/// Turns a panic in a model's code, which is how `tch` reports a wrong shape, into an error.
pub(crate) fn guarded<T>(code: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(code)).unwrap_or_else(|panic| Err(panic_message(panic).into()))
}

pub(crate) struct TorchEngine {
    model: Box<dyn Model>,
    spec: ModelSpec,
    transform: Option<Transform>,
    /// Each with its place in the flat vector, of which it is a view.
    variables: Vec<(Tensor, Range<usize>)>,
    /// The flat vector that pulls fill.
    host: HostTensor,
    /// The one that the variables view: on the CPU, the same memory.
    flat: Tensor,
    device: Device,
    epochs_ended: u64,
}

impl TorchEngine {
    pub(crate) fn new(
        model: Box<dyn Model>,
        (spec, variables): (ModelSpec, Vec<Tensor>),
        transform: Option<Transform>,
        device: Device,
    ) -> Self {
        let mut variables: Vec<_> = variables.into_iter().zip(spec.tensor_ranges()).collect();
        let mut host = HostTensor::zeros(&[spec.dense_len() as i64]);
        for (variable, range) in &variables {
            host.values_mut()[range.clone()]
                .copy_from_slice(HostTensor::of(&variable.detach()).values());
        }
        let flat = host.tensor().to(device);
        for (variable, range) in &mut variables {
            variable.set_data(
                &flat.narrow(0, range.start as i64, range.len() as i64).view(&*variable.size()),
            );
        }
        Self { model, spec, transform, variables, host, flat, device, epochs_ended: 0 }
    }

    fn begin(&mut self, inputs: &Inputs) {
        if self.device != Device::Cpu {
            self.flat.copy_(self.host.tensor());
        }
        while self.epochs_ended < inputs.epoch {
            self.model.end_of_epoch(self.epochs_ended);
            self.epochs_ended += 1;
        }
        tch::manual_seed((inputs.seed >> 1) as i64);
    }

    fn try_train(&mut self, inputs: Inputs, update: &mut Update) -> Result<LossValue> {
        self.begin(&inputs);
        let mut cx = Context::new(inputs, &self.spec.tables, self.device, true);
        let loss = self.model.loss(&self.model.forward(inputs.batch, &mut cx)?, inputs.batch)?;
        let value = value_of(&loss)?;
        if !loss.mean.requires_grad() {
            return Err("the loss depends on no parameter or row, so nothing can be learnt".into());
        }
        let is_parameter = |index: usize| self.spec.tensors[index].optimizer.is_some();
        let parameters =
            self.variables.iter().enumerate().filter(|&(index, _)| is_parameter(index));
        let leaves = cx.gathered.iter().flat_map(Gathered::leaves);
        let sources: Vec<&Tensor> =
            parameters.map(|(_, (tensor, _))| tensor).chain(leaves).collect();
        let mut gradients = Tensor::run_backward(&[&loss.mean], &sources, false, false).into_iter();

        update.absent.clear();
        for (index, (variable, range)) in self.variables.iter().enumerate() {
            let source =
                if is_parameter(index) { gradients.next() } else { Some(variable.shallow_clone()) };
            let target = &mut update.dense[range.clone()];
            match source.filter(Tensor::defined) {
                Some(source) => target.copy_from_slice(HostTensor::of(&source).values()),
                None => {
                    target.fill(0.0);
                    update.absent.push(index as u32);
                }
            }
        }
        // Zeroed only now, so that the scattered sums below find them in the cache.
        for ((rows, lookup), table) in
            update.rows.iter_mut().zip(inputs.lookups).zip(&self.spec.tables)
        {
            rows.reset(lookup, table.width);
        }
        for gathered in &cx.gathered {
            gathered.backward(&mut gradients, &mut update.rows[gathered.table]);
        }
        Ok(value)
    }

    fn try_evaluate(
        &mut self,
        inputs: Inputs,
        predictions: Option<&mut Vec<f32>>,
    ) -> Result<LossValue> {
        self.begin(&inputs);
        let _no_gradients = tch::no_grad_guard();
        let mut cx = Context::new(inputs, &self.spec.tables, self.device, false);
        let outputs = self.model.forward(inputs.batch, &mut cx)?;
        if let Some(predictions) = predictions {
            predictions.extend_from_slice(
                HostTensor::of(&outputs.checked_prediction(inputs.batch)?).values(),
            );
        }
        value_of(&self.model.loss(&outputs, inputs.batch)?)
    }
}

fn value_of(loss: &Loss) -> Result<LossValue> {
    if loss.mean.numel() != 1 {
        return Err(format!("the loss has shape {:?}; take its mean", loss.mean.size()).into());
    }
    Ok(LossValue { mean: f64::try_from(&loss.mean)?, denominator: loss.denominator })
}

fn in_model(error: crate::Error) -> gradhive_core::Error {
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
        self.host.values_mut()
    }

    fn train(&mut self, inputs: Inputs, update: &mut Update) -> gradhive_core::Result<LossValue> {
        guarded(|| self.try_train(inputs, update)).map_err(in_model)
    }

    fn evaluate(
        &mut self,
        inputs: Inputs,
        predictions: Option<&mut Vec<f32>>,
    ) -> gradhive_core::Result<LossValue> {
        guarded(|| self.try_evaluate(inputs, predictions)).map_err(in_model)
    }
}
