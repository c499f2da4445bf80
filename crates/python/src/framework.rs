//! The worker program of Python plugins. It holds the GIL only while their code runs.

use std::ffi::OsString;
use std::io::Write;
use std::path::Path;

use gradhive_core::settings::Settings;
use gradhive_core::{Error, Result, WorkerId};
use gradhive_model::engine::{Engine, ModelRequest};
use gradhive_worker::{Framework, LoadedCode, Processor};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use serde_json::json;

use crate::declaration::Declaration;
use crate::engine::PythonEngine;
use crate::errors::in_python;

/// Works for a job until it ends, and gives the exit status.
#[pyfunction]
pub(crate) fn run_worker(py: Python, args: Vec<OsString>) -> u8 {
    py.detach(|| gradhive_worker::main_with(PyTorch { gpu: None }, args))
}

struct PyTorch {
    gpu: Option<usize>,
}

/// Runs `code` on a module of the package. Whatever it raises is the plugin's fault.
fn in_module<T>(name: &str, code: impl FnOnce(Bound<PyModule>) -> PyResult<T>) -> Result<T> {
    in_python(|py| code(py.import(format!("gradhive.{name}"))?)).map_err(Error::input)
}

impl Framework for PyTorch {
    fn prepare(&mut self, settings: &Settings, worker: WorkerId) -> Result<Processor> {
        let arguments = (&settings.model_zoo, &settings.model_def, settings.worker_threads);
        in_module("_plugin", |plugin| plugin.call_method1("prepare", arguments).map(drop))?;
        let version: String =
            in_module("_engine", |own| own.getattr("torch")?.getattr("__version__")?.extract())?;
        let count_gpus = || {
            in_python(|py| py.import("gradhive._gpu_engine")?.call_method0("count_gpus")?.extract())
        };
        let processor =
            Processor::choose((settings.device, worker), &format!("torch {version}"), count_gpus)?;
        self.gpu = processor.gpu;
        Ok(processor)
    }

    fn build(&self, request: ModelRequest) -> Result<Box<dyn Engine>> {
        let ModelRequest { settings, schema } = request;
        let job = json!({
            "model_zoo": settings.model_zoo,
            "model_def": settings.model_def,
            "model_params": settings.model_params,
            "loss": settings.loss,
            "compute_precision": settings.compute_precision,
            "seed": request.weights_seed(),
            "schema": schema,
        });
        let built = in_module("_engine", |module| {
            let declaration = Bound::new(module.py(), Declaration::new(request))?;
            let engine = match self.gpu {
                None => module.call_method1("Engine", (job.to_string(), &declaration))?,
                Some(gpu) => {
                    let module = module.py().import("gradhive._gpu_engine")?;
                    module.call_method1("GpuEngine", (job.to_string(), &declaration, gpu))?
                }
            };
            let spec = declaration.borrow_mut().spec.take().expect("the engine finishes it");
            PythonEngine::new(engine, spec, self.gpu.is_some())
        });
        Ok(Box::new(built.map_err(|error| error.within(&settings.model_def))?))
    }

    fn add_code(&self, settings: &Settings, code: &mut LoadedCode) -> Result<()> {
        let names = [Some(settings.model_def.as_str()), settings.data_reader()];
        let arguments = (&settings.model_zoo, Vec::from_iter(names.into_iter().flatten()));
        let files =
            in_module("_code", |module| module.call_method1("files", arguments)?.extract())?;
        code.add_files(settings.model_zoo.as_deref(), files)
    }

    fn models(&self, settings: &Settings) -> Result<Vec<String>> {
        in_module("_plugin", |plugin| {
            plugin.call_method1("models", (&settings.model_zoo,))?.extract()
        })
    }

    fn read(
        &self,
        (settings, name): (&Settings, &str),
        file: &Path,
        out: &mut (dyn Write + Send),
    ) -> Result<()> {
        in_module("_reader", |reader| {
            for lines in
                reader.call_method1("read", (&settings.model_zoo, name, file))?.try_iter()?
            {
                out.write_all(lines?.cast::<PyBytes>()?.as_bytes())?;
            }
            Ok(())
        })
    }
}
