//! The flags of every command that runs a saved model: which code may do that, and where.

use std::path::{Path, PathBuf};

use gradhive_core::Result;
use gradhive_core::paths::anchored;
use gradhive_core::settings::{Device, JobFlags, Settings};
use gradhive_launch::{Consent, Plugin, change_on_disk, zoo_to_score};
use gradhive_process::working_dir;
use gradhive_score::Program;
use gradhive_storage::{Saved, other_code_to_score};

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Scoring")]
pub struct ModelArgs {
    /// The plugin that trained it, whose code is run [default: that of its job, if you trained it]
    #[arg(long, value_name = "DIR")]
    model_zoo: Option<PathBuf>,
    /// Run the code that the model's folder names, although you didn't train it
    #[arg(long, value_name = "BOOL")]
    trust_code: Option<bool>,
    /// Score it although its plugin's code has changed since it was trained
    #[arg(long, value_name = "BOOL")]
    allow_changed_code: Option<bool>,
    /// auto, cpu, cuda or cuda:N [default: auto]
    #[arg(long)]
    device: Option<Device>,
    /// Compute threads in each worker [default: 1]
    #[arg(long, value_name = "N")]
    worker_threads: Option<u32>,
}

impl ModelArgs {
    /// The settings that build the `saved` model, over some `other` flags. Fails unless its code may run and is its own.
    pub fn settings(&self, saved: &Saved, other: JobFlags) -> Result<Settings> {
        let consent = Consent {
            model_zoo: self.model_zoo.as_deref(),
            names_reader: other.data_reader.is_some(),
            trusts_code: self.trust_code == Some(true),
        };
        let (model_zoo, model) = (zoo_to_score(saved, consent)?, saved.model());
        if let Some(change) =
            change_on_disk(&model.plugin.code, model_zoo.as_deref(), &Default::default())?
            && self.allow_changed_code != Some(true)
        {
            return Err(other_code_to_score(&change));
        }
        let flags = JobFlags {
            seed: Some(model.seed),
            model_def: Some(model.plugin.model_def.clone()),
            model_params: vec![model.plugin.model_params.clone()],
            loss: other.loss.or(model.plugin.loss.clone()),
            data_reader: other.data_reader.or(model.plugin.data_reader.clone()),
            minibatch_size: other.minibatch_size.or(Some(model.minibatch_size)),
            model_zoo,
            allow_changed_code: self.allow_changed_code,
            device: self.device,
            worker_threads: self.worker_threads,
            ..other
        };
        let settings = Settings::resolve(None, flags, &working_dir()?)?;
        settings.check_ranges().map(|()| settings)
    }

    /// What scores records that come in memory, and so need no data reader.
    pub fn program(&self, saved: &Saved, other: JobFlags) -> Result<Program> {
        let settings =
            self.settings(saved, JobFlags { data_reader: Some(String::new()), ..other })?;
        let plugin = Plugin::prepare(settings.model_zoo.as_deref(), &settings.model_def)?;
        Ok(Program::new(&plugin, settings, saved)?.for_any_batch_size())
    }
}

pub fn open_model(path: &Path) -> Result<Saved> {
    Saved::to_score(&anchored(&working_dir()?, path))
}
