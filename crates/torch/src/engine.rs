//! Runs a [`Model`] for the worker loop.

use std::ops::Range;

use gradhive_core::settings::Precision;
use gradhive_model::engine::{Engine, Inputs, PendingUpdate, Scored, Transform, Wanted, guarded};
use gradhive_model::spec::ModelSpec;
use tch::{Device, Tensor};

use crate::autocast::Autocast;
use crate::buffers::{Before, Buffers};
use crate::error::in_model;
use crate::host::HostTensor;
use crate::rows::Rows;
use crate::setup::Hooks;
use crate::weights::Weights;
use crate::{Context, Loss, Metric, Model, Outputs, Result, transfer, units};

pub(crate) struct TorchEngine {
    model: Box<dyn Model>,
    spec: ModelSpec,
    hooks: Hooks,
    /// In the spec's order. Each is a view of the flat vector.
    variables: Vec<Tensor>,
    weights: Weights,
    buffers: Buffers,
    device: Device,
    precision: Precision,
    epochs_ended: u64,
    is_in_evaluation_mode: bool,
}

impl TorchEngine {
    /// `first` has the first value of each variable.
    pub(crate) fn new(
        model: Box<dyn Model>,
        (spec, mut variables, hooks): (ModelSpec, Vec<Tensor>, Hooks),
        device: Device,
        precision: Precision,
        first: &[Tensor],
    ) -> Result<Self> {
        if !first.iter().map(Tensor::size).eq(variables.iter().map(Tensor::size)) {
            return Err("its variables must be the same on every device".into());
        }
        let mut weights = Weights::new(spec.dense_len(), device)?;
        for ((variable, first), range) in variables.iter_mut().zip(first).zip(spec.tensor_ranges())
        {
            let view = weights.flat().narrow(0, range.start as i64, range.len() as i64);
            weights.dense_mut(range).copy_from_slice(HostTensor::of(&first.detach()).values());
            variable.set_data(&view.view(&*variable.size()));
        }
        Ok(Self {
            model,
            buffers: Buffers::new(&spec, device),
            spec,
            hooks,
            variables,
            weights,
            device,
            precision,
            epochs_ended: 0,
            is_in_evaluation_mode: false,
        })
    }

    /// Runs the model forward, and hands that to `finish`.
    fn run<T>(
        &mut self,
        inputs: Inputs,
        training: bool,
        finish: impl FnOnce(Pass) -> Result<T>,
    ) -> gradhive_core::Result<T> {
        let run = || {
            let flat = self.weights.flat().shallow_clone();
            let rows = self.weights.begin(inputs, &self.spec.tables, training)?;
            let buffers = training.then(|| self.buffers.before(&flat));
            let writes = Vec::from_iter(self.variables.iter().map(Tensor::internal_version));
            while self.epochs_ended < inputs.epoch {
                self.model.end_of_epoch(self.epochs_ended);
                self.epochs_ended += 1;
            }
            tch::manual_seed((inputs.seed >> 1) as i64);
            let _no_gradients = (!training).then(tch::no_grad_guard);
            let has_dropout = training && !self.is_in_evaluation_mode;
            let mut cx = Context::new(inputs, &self.spec.tables, self.device, has_dropout, rows);
            // Not in evaluation, so that a job's scores are those of its export.
            let autocast = training.then(|| Autocast::new(self.precision, self.device)).flatten();
            let outputs = self.model.forward(inputs.batch, &mut cx)?;
            let outputs = units::convert(outputs, inputs.batch, self.spec.standard_units)?;
            let finished = finish(Pass {
                model: &*self.model,
                hooks: &self.hooks,
                spec: &self.spec,
                variables: &self.variables,
                batch: inputs.batch,
                rows: cx.rows,
                buffers,
                outputs,
                autocast,
            })?;
            // libtorch counts the writes to each tensor. The next pull would undo one to a parameter.
            for ((tensor, variable), before) in
                self.spec.tensors.iter().zip(&self.variables).zip(writes)
            {
                if tensor.optimizer.is_some() && variable.internal_version() != before {
                    return Err(tensor.changed_in_place().into());
                }
            }
            Ok(finished)
        };
        guarded(run).map_err(in_model)
    }
}

/// A forward pass.
struct Pass<'a> {
    model: &'a dyn Model,
    hooks: &'a Hooks,
    batch: &'a crate::Batch,
    spec: &'a ModelSpec,
    variables: &'a [Tensor],
    rows: Rows<'a>,
    /// Only in training.
    buffers: Option<Before>,
    outputs: Outputs,
    autocast: Option<Autocast>,
}

impl Pass<'_> {
    fn loss(&self) -> Result<Loss> {
        let loss = match &self.hooks.loss {
            Some(picked) => picked(&self.outputs, self.batch)?,
            None => self.model.loss(&self.outputs, self.batch)?,
        };
        if loss.mean.numel() != 1 {
            return Err(format!("the loss has shape {:?}; take its mean", loss.mean.size()).into());
        }
        Ok(loss)
    }

    fn score(self, wanted: Wanted) -> Result<Scored> {
        let mut scored =
            Scored { has_prediction: self.outputs.has_prediction(), ..Scored::default() };
        if wanted.scores {
            let loss = self.loss()?;
            scored.loss = loss.valuer()(f64::try_from(&loss.mean)?);
            scored.has_label_loss = units::has_label_loss();
            for metric in own_metrics(self.spec, self.hooks) {
                scored.sums.push((metric.sums)(&self.outputs, self.batch)?);
            }
        }
        if wanted.predictions {
            let prediction = self.outputs.checked_prediction(self.batch)?;
            scored.predictions = HostTensor::of(&prediction).values().to_vec();
        }
        if wanted.outputs {
            scored.outputs = self.outputs.others(self.batch);
        }
        Ok(scored)
    }

    fn backward(self) -> Result<PendingUpdate> {
        let loss = self.loss()?;
        let Self { spec, variables, rows, buffers, autocast, .. } = self;
        drop(autocast);
        if !loss.mean.requires_grad() {
            return Err("the loss depends on no parameter or row, so nothing can be learnt".into());
        }
        let variables = spec.tensors.iter().map(|tensor| tensor.optimizer.is_some()).zip(variables);
        let parameters = variables.clone().filter_map(|(learns, tensor)| learns.then_some(tensor));
        let sources: Vec<&Tensor> = parameters.chain(rows.sources()).collect();
        let gradients = Tensor::run_backward(&[&loss.mean], &sources, false, false);
        let mut gradients =
            gradients.into_iter().map(|gradient| gradient.defined().then_some(gradient));
        let dense =
            variables.map(|(learns, _)| learns.then(|| gradients.next()?).flatten()).collect();
        rows.update(&loss, (dense, buffers.expect("it is training")), gradients)
    }
}

/// Those that the job picked, in the spec's order.
fn own_metrics<'a>(spec: &'a ModelSpec, hooks: &'a Hooks) -> impl Iterator<Item = &'a Metric> {
    let names = spec.metrics.iter().map(ToString::to_string);
    names.filter_map(|name| hooks.metrics.iter().find(|metric| metric.name == name))
}

impl Engine for TorchEngine {
    fn spec(&self) -> &ModelSpec {
        &self.spec
    }

    fn transform(&self) -> Option<Transform> {
        self.hooks.transform.clone()
    }

    fn use_standard_units(&mut self) {
        self.spec.standard_units = true;
    }

    fn set_evaluation_mode(&mut self, is_on: bool) {
        self.is_in_evaluation_mode = is_on;
    }

    fn dense_mut(&mut self) -> &mut [f32] {
        self.weights.dense_mut(0..self.spec.dense_len())
    }

    fn dense_part_mut(&mut self, part: Range<usize>) -> &mut [f32] {
        self.weights.dense_mut(part)
    }

    fn rows_mut(&mut self, values: usize) -> gradhive_core::Result<&mut [f32]> {
        let weights = &mut self.weights;
        guarded(move || Ok({ weights }.rows_mut(values))).map_err(in_model)
    }

    fn upload_ahead(&mut self, next: Inputs) -> gradhive_core::Result<()> {
        guarded(|| self.weights.upload_ahead(next, &self.spec.tables)).map_err(in_model)
    }

    fn wait_for_device(&mut self) -> gradhive_core::Result<()> {
        let wait = || {
            transfer::wait(self.device);
            Ok(())
        };
        guarded(wait).map_err(in_model)
    }

    fn is_on_gpu(&self) -> bool {
        self.device != Device::Cpu
    }

    fn has_sound_device(&self) -> bool {
        crate::device::still_computes(self.device)
    }

    fn train(&mut self, inputs: Inputs) -> gradhive_core::Result<PendingUpdate> {
        self.run(inputs, true, |pass| pass.backward())
    }

    fn evaluate(&mut self, inputs: Inputs, wanted: Wanted) -> gradhive_core::Result<Scored> {
        self.run(inputs, false, |pass| pass.score(wanted))
    }

    fn conclude(&mut self, sums: &[Vec<f64>]) -> gradhive_core::Result<Vec<f64>> {
        let metrics = own_metrics(&self.spec, &self.hooks).zip(sums);
        guarded(|| Ok(metrics.map(|(metric, sums)| (metric.value)(sums)).collect()))
            .map_err(in_model)
    }
}
