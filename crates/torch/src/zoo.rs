//! A set of models, as a worker program.

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use gradhive_core::settings::Settings;
use gradhive_core::{Error, WorkerId, unknown_name, unknown_name_with_hint};
use gradhive_model::engine::{Engine, ModelRequest, guarded};
use gradhive_worker::{Framework, Processor};
use tch::{Device, Tensor, nn};

use crate::engine::TorchEngine;
use crate::{Model, Records, Result, Setup, device};

type Constructor = Box<dyn Fn(&mut Setup) -> Result<Box<dyn Model>>>;
type Reader = Box<dyn Fn(&Path, &mut Records) -> Result<()>>;

/// The models of a plugin, by the names that `--model-def` takes.
#[derive(Default)]
pub struct Zoo {
    models: Vec<(String, Constructor)>,
    readers: Vec<(String, Reader)>,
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

    /// Adds a reader for `--data-reader`, or replaces one. It is run once on each file, before
    /// training, and the job keeps what it gave.
    ///
    /// ```no_run
    /// # use std::collections::BTreeMap;
    /// let zoo = gradhive_torch::Zoo::new().reader("pairs", |file, records| {
    ///     for line in std::fs::read_to_string(file)?.lines() {
    ///         let pairs = line.split(' ').filter_map(|pair| pair.split_once('='));
    ///         records.push(&BTreeMap::from_iter(pairs))?;
    ///     }
    ///     Ok(())
    /// });
    /// ```
    #[must_use]
    pub fn reader(
        mut self,
        name: &str,
        read: impl Fn(&Path, &mut Records) -> Result<()> + 'static,
    ) -> Self {
        self.readers.retain(|(known, _)| known != name);
        self.readers.push((name.to_owned(), Box::new(read)));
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
            let known = self.models.iter().map(|(name, _)| name);
            unknown_name_with_hint("model", name, known, ", or give the --model-zoo that has it")
        })
    }
}

struct Torch {
    zoo: Zoo,
    device: Device,
}

impl Framework for Torch {
    fn prepare(
        &mut self,
        settings: &Settings,
        worker: WorkerId,
    ) -> gradhive_core::Result<Processor> {
        self.zoo.constructor(&settings.model_def).map(drop)?;
        let processor =
            Processor::choose((settings.device, worker), "libtorch", device::count_gpus)?;
        self.device = processor.gpu.map_or(Device::Cpu, Device::Cuda);
        device::set_up(self.device, settings.worker_threads);
        tracing::info!(device = ?self.device, threads = settings.worker_threads, "libtorch is ready");
        Ok(processor)
    }

    fn build(&self, request: ModelRequest) -> gradhive_core::Result<Box<dyn Engine>> {
        let ModelRequest { settings, schema } = request;
        let constructor = self.zoo.constructor(&settings.model_def)?;
        let construct_on = |device| -> Result<_> {
            tch::manual_seed(request.weights_seed() as i64);
            let store = nn::VarStore::new(device);
            let mut setup = Setup::new(schema, &store, settings.model_params.clone());
            Ok((constructor(&mut setup)?, setup.finish(settings)?))
        };
        let built = guarded(|| {
            let (mut model, mut declared) = construct_on(Device::Cpu)?;
            let first = Vec::from_iter(declared.1.iter().map(Tensor::shallow_clone));
            // A GPU draws other random numbers, so the first weights are the CPU's. The model is built
            // again, since it may keep other tensors too, which must be on its device.
            if self.device != Device::Cpu {
                (model, declared) = construct_on(self.device)?;
            }
            TorchEngine::new(model, declared, self.device, settings.compute_precision, &first)
        });
        Ok(Box::new(built.map_err(|error| Error::input(error).within(&settings.model_def))?))
    }

    fn models(&self, _: &Settings) -> gradhive_core::Result<Vec<String>> {
        Ok(self.zoo.models.iter().map(|(name, _)| name.clone()).collect())
    }

    fn read(
        &self,
        (_, name): (&Settings, &str),
        file: &Path,
        out: &mut (dyn Write + Send),
    ) -> gradhive_core::Result<()> {
        let readers = &self.zoo.readers;
        let Some((_, read)) = readers.iter().find(|(known, _)| known == name) else {
            return Err(unknown_name("reader", name, readers.iter().map(|(name, _)| name)));
        };
        guarded(|| read(file, &mut Records(out))).map_err(Error::input)
    }
}
