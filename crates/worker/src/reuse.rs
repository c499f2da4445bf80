//! `--get-model-steps`: computing on dense weights that were pulled some minibatches ago.

use gradhive_core::settings::Settings;
use gradhive_model::engine::{Engine, Update};
use gradhive_model::spec::ModelSpec;
use gradhive_params::{Contribution, DenseShard};

/// Decides when the dense weights must be pulled, and keeps them moving in between.
pub(crate) struct DenseReuse {
    period: u32,
    /// Minibatches that may still use the weights at hand.
    uses_left: u32,
    /// How far behind its step a synchronous minibatch's weights may be.
    tolerance: Option<u64>,
    /// An asynchronous worker applies its own gradients here, with optimizer state of its own.
    local: Option<DenseShard>,
}

impl DenseReuse {
    pub(crate) fn new(settings: &Settings, spec: &ModelSpec) -> Self {
        let updates_locally = settings.use_async && settings.get_model_steps > 1;
        Self {
            period: settings.get_model_steps,
            uses_left: 0,
            tolerance: (!settings.use_async).then_some(settings.sync_version_tolerance.into()),
            local: updates_locally.then(|| DenseShard::new(spec, 0..spec.dense_len())),
        }
    }

    /// Whether `step` needs a pull, given weights of `version`.
    pub(crate) fn is_due(&self, step: u64, version: u64) -> bool {
        self.uses_left == 0 || self.tolerance.is_some_and(|tolerance| version + tolerance < step)
    }

    /// The weights at hand are no longer those of training.
    pub(crate) fn invalidate(&mut self) {
        self.uses_left = 0;
    }

    pub(crate) fn pulled(&mut self, engine: &mut dyn Engine) {
        self.uses_left = self.period;
        if let Some(local) = &self.local {
            local.write(0, engine.dense_mut());
        }
    }

    /// A minibatch has begun on the weights at hand.
    pub(crate) fn used(&mut self) {
        self.uses_left -= 1;
    }

    /// Moves the weights at hand by the minibatch's own `update`, if they are to be used again.
    pub(crate) fn follow(&self, engine: &mut dyn Engine, update: &Update, rate_factor: f64) {
        let Some(local) = &self.local else { return };
        let (mut values, mut absent) = (vec![0.0; local.values()], Vec::new());
        for ((tensor, range), own) in (0..).zip(engine.spec().tensor_ranges()).zip(&update.dense) {
            match own {
                Some(own) => values[range].copy_from_slice(own),
                None => absent.push(tensor),
            }
        }
        local.apply(&[Contribution { values: &values, absent: &absent, weight: 1.0 }], rate_factor);
        values.clear();
        local.read(0..local.values(), &mut values);
        engine.dense_mut().copy_from_slice(&values);
    }
}
