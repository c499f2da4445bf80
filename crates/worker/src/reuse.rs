//! `--get-model-steps`: computing on dense weights that were pulled some minibatches ago.

use gradhive_core::settings::Settings;
use gradhive_model::internal::{ModelSpec, Update};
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

    pub(crate) fn pulled(&mut self, dense: &[f32]) {
        self.uses_left = self.period;
        if let Some(local) = &self.local {
            local.write(0, dense);
        }
    }

    /// A minibatch was computed on `dense`.
    pub(crate) fn used(&mut self, dense: &mut [f32], update: &Update, rate_factor: f64) {
        self.uses_left -= 1;
        if let Some(local) = &self.local {
            local.apply(
                &[Contribution { values: &update.dense, absent: &update.absent, weight: 1.0 }],
                rate_factor,
            );
            let mut moved = Vec::with_capacity(dense.len());
            local.read(0..dense.len(), &mut moved);
            dense.copy_from_slice(&moved);
        }
    }
}
