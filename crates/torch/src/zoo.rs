//! A set of models, as a worker program.

use std::process::ExitCode;

use gradhive_core::random::{Purpose, Rng};
use gradhive_core::settings::Settings;
use gradhive_core::{Error, WorkerId, unknown_name};
use gradhive_model::internal::{Engine, ModelRequest};
use gradhive_worker::Framework;
use tch::{Device, nn};

use crate::engine::{TorchEngine, guarded};
use crate::{Model, Result, Setup, device};

type Constructor = Box<dyn Fn(&mut Setup) -> Result<Box<dyn Model>>>;

/// The models of a plugin, by the names that `--model-def` takes.
#[derive(Default)]
pub struct Zoo {
    models: Vec<(String, Constructor)>,
}

impl Zoo {
    /// No models yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a model, or replaces one.
    #[must_use]
    pub fn with<M: Model + 'static>(
        mut self,
        name: &str,
        constructor: impl Fn(&mut Setup) -> Result<M> + 'static,
    ) -> Self {
        self.models.retain(|(known, _)| known != name);
        self.models
            .push((name.to_owned(), Box::new(move |setup| Ok(Box::new(constructor(setup)?)))));
        self
    }

    /// Reads the command line, and works for a job until it ends. Return this from `main`.
    pub fn main(self) -> ExitCode {
        gradhive_worker::main(Torch { zoo: self, device: Device::Cpu })
    }

    fn constructor(&self, name: &str) -> gradhive_core::Result<&Constructor> {
        let found =
            self.models.iter().find(|(known, _)| known == name).map(|(_, constructor)| constructor);
        found.ok_or_else(|| {
            let mut error = unknown_name("model", name, self.models.iter().map(|(name, _)| name));
            if !error.message.ends_with('?') {
                error.message += ", or give the --model-zoo that has it";
            }
            error
        })
    }
}

struct Torch {
    zoo: Zoo,
    device: Device,
}

impl Framework for Torch {
    fn prepare(&mut self, settings: &Settings, worker: WorkerId) -> gradhive_core::Result<()> {
        self.zoo.constructor(&settings.model_def).map(drop)?;
        self.device = device::choose(settings.device, worker)?;
        tch::set_num_threads(settings.worker_threads as i32);
        tracing::info!(device = ?self.device, threads = settings.worker_threads, "libtorch is ready");
        Ok(())
    }

    fn build(
        &self,
        ModelRequest { settings, schema }: ModelRequest,
    ) -> gradhive_core::Result<Box<dyn Engine>> {
        let constructor = self.zoo.constructor(&settings.model_def)?;
        let built = guarded(|| {
            tch::manual_seed((Rng::new(settings.seed, Purpose::Weights, &[]).bits() >> 1) as i64);
            let store = nn::VarStore::new(self.device);
            let mut setup = Setup::new(schema, &store, settings.model_params.clone());
            let model = constructor(&mut setup)?;
            setup.params.finish().map_err(|error| error.within("model_params"))?;
            let transform = setup.transform.take();
            TorchEngine::new(
                model,
                setup.finish()?,
                transform,
                self.device,
                settings.compute_precision,
            )
        });
        Ok(Box::new(built.map_err(|error| Error::input(error).within(&settings.model_def))?))
    }
}
