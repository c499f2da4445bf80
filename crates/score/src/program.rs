//! How to start a model's scorers.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use gradhive_core::settings::Settings;
use gradhive_core::{Error, Result};
use gradhive_launch::Plugin;
use gradhive_storage::{Manifest, Saved};
use serde::{Deserialize, Serialize};

use crate::child::ScorerChild;
use crate::protocol::{FLAG, Start};
use crate::scorer::Starting;

/// A model's worker program, which the user has agreed to run, and what it is to build.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Program {
    program: OsString,
    args: Vec<OsString>,
    variables: Vec<(OsString, OsString)>,
    /// Of a job that scores the model.
    pub settings: Settings,
    /// What was saved, with the settings' group column.
    pub model: Manifest,
    /// Where that is.
    pub folder: PathBuf,
}

impl Program {
    /// That of `plugin`, for the model that is `saved`.
    pub fn new(plugin: &Plugin, settings: Settings, saved: &Saved) -> Result<Self> {
        let (command, mut model) = (plugin.command()?, saved.model().clone());
        model.inputs.group = settings.group.clone().or(model.inputs.group);
        let variables =
            command.get_envs().filter_map(|(name, value)| Some((name.into(), value?.into())));
        Ok(Self {
            program: command.get_program().into(),
            args: command.get_args().map(OsString::from).collect(),
            variables: variables.collect(),
            settings,
            model,
            folder: saved.folder().into(),
        })
    }

    /// Turns `torch.compile` off, since it would take seconds over each new size of minibatch.
    #[must_use]
    pub fn for_any_batch_size(mut self) -> Self {
        self.variables.push(("TORCH_COMPILE_DISABLE".into(), "1".into()));
        self
    }

    /// Whether its scorers can take the weights of `other`, which they can if only training has gone on.
    pub fn fits(&self, other: &Manifest) -> bool {
        let own = &self.model;
        let code = |model: &Manifest| serde_json::to_string(&model.plugin).ok();
        own.inputs == other.inputs && own.spec == other.spec && code(own) == code(other)
    }

    /// Starts the `number`th scorer, and doesn't wait for it. It ends when its socket is closed.
    pub fn start(&self, number: u32) -> Result<Starting> {
        let mut command = Command::new(&self.program);
        command.args(&self.args).arg(format!("--{FLAG}")).envs(self.variables.iter().cloned());
        let child = ScorerChild::spawn(command);
        let child = child
            .map_err(|e| Error::failed(format!("can't start {}: {e}", self.program.display())))?;
        let Self { settings, model, folder, .. } = self.clone();
        Ok(Starting::new(child, &Start { settings, model, folder, number }))
    }
}
