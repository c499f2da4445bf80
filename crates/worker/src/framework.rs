//! What a framework gives the worker, and how the job's model is built with it.

use std::io::Write;
use std::path::Path;

use gradhive_core::settings::Settings;
use gradhive_core::{Error, Result, WorkerId, quoted, unknown_name};
use gradhive_data::JobData;
use gradhive_launch::LoadedCode;
use gradhive_model::engine::{Engine, ModelRequest};
use gradhive_model::spec::ModelSpec;

use crate::Processor;

/// Builds models: `tch`, or another.
pub trait Framework {
    /// Checks what needs no data, and gets the device ready, while the master is indexing.
    fn prepare(&mut self, settings: &Settings, worker: WorkerId) -> Result<Processor>;

    /// Builds the job's model, with its first weights drawn from the job's seed.
    fn build(&self, request: ModelRequest) -> Result<Box<dyn Engine>>;

    /// Adds the code that it has loaded so far, by which a model is tied to its plugin.
    fn add_code(&self, settings: &Settings, code: &mut LoadedCode) -> Result<()> {
        code.add_own_program(settings.model_zoo.as_deref())
    }

    /// What `--model-def` may be.
    fn models(&self, _settings: &Settings) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Runs the reader called `name` on a local `file`, and writes its records as JSON Lines.
    fn read(
        &self,
        (_, name): (&Settings, &str),
        _file: &Path,
        _out: &mut (dyn Write + Send),
    ) -> Result<()> {
        Err(unknown_name("reader", name, [""; 0]))
    }
}

/// Builds the job's model, and gives its spec with the job's settings laid over it.
pub(crate) fn build(
    framework: &dyn Framework,
    settings: &Settings,
    data: &JobData,
) -> Result<(Box<dyn Engine>, ModelSpec)> {
    data.schema.id_hash.set_for_worker();
    let mut engine = framework.build(ModelRequest { settings, schema: &data.schema })?;
    let mut spec = engine.spec().clone();
    spec.apply_settings(settings)?;
    spec.check()?;
    let is_loaded = |name| settings.tables.get(name).is_some_and(|own| own.init_from.is_some());
    let empty = spec.tables.iter().find(|table| table.is_frozen && !is_loaded(&table.name));
    if let Some(table) =
        empty.filter(|_| data.trains() && settings.checkpoint_dir_for_init.is_none())
    {
        return Err(Error::input(format!(
            "table {} is frozen and has no rows to start from; give it an `init_from` in [tables], or give --checkpoint-dir-for-init",
            quoted(&table.name)
        )));
    }
    spec.standard_units = crate::units::are_standard(&mut *engine, data);
    if spec.standard_units {
        engine.use_standard_units();
    }
    // A table with no feature never has a row.
    let used = spec.tables.iter().find(|table| !table.features.is_empty());
    if let Some(table) = used.filter(|_| settings.is_allreduce()) {
        return Err(Error::input(format!(
            "the model has the embedding table {}, and allreduce holds only dense tensors; \
             use --distribution-strategy parameter-server",
            quoted(&table.name)
        )));
    }
    tracing::info!(
        dense_values = spec.dense_len(),
        tables = spec.tables.len(),
        "built {}",
        settings.model_def
    );
    Ok((engine, spec))
}
