//! Job settings: flags laid over a TOML file laid over defaults.

mod argv;
mod check;
mod compare;
mod events;
mod keys;
mod sections;
mod step;
mod stream;
mod values;

use std::collections::BTreeMap;
use std::path::Path;

pub use argv::normalize_args;
pub use events::EventColumns;
pub use keys::{JobFlags, Settings};
pub use sections::*;
pub use stream::{BadRecordLimit, StartFrom, TopicUrl};
pub use values::*;

use crate::{Error, Result, quoted};

/// Flags that say where and how a process runs, and so are no part of a job.
const ROLE_FLAGS: [&str; 9] = [
    "tls_dir",
    "yaml",
    "port",
    "host",
    "allow_plaintext",
    "ps_addrs",
    "connect_timeout",
    "silence_timeout",
    "detach",
];

/// A job file that the caller has read.
#[derive(Clone, Copy, Debug)]
pub struct JobFile<'a> {
    /// As the user gave it.
    pub path: &'a Path,
    /// Its contents.
    pub text: &'a str,
}

impl Settings {
    /// Lays `flags` over `file`, and makes paths absolute. [`Settings::check`] comes next.
    pub fn resolve(file: Option<JobFile>, flags: JobFlags, working_dir: &Path) -> Result<Self> {
        let mut settings = Self::default();
        if let Some(file) = file {
            if let Some(stem) = file.path.file_stem() {
                settings.job_name = stem.to_string_lossy().into_owned();
            }
            settings.read(file)?;
            settings.anchor_paths(
                crate::paths::anchored(working_dir, file.path).parent().unwrap_or(working_dir),
            );
        }
        settings.overlay(flags);
        settings.settle(working_dir);
        Ok(settings)
    }

    /// Lays a JSON object of job-file keys over these, as flags would be. Tables are merged by name.
    pub fn overlay_json(&mut self, json: &str, working_dir: &Path) -> Result<()> {
        let keys: toml::Table = serde_json::from_str(json).map_err(Error::input)?;
        let Self { mut model_params, mut features, mut labels, mut tables, .. } = self.clone();
        keys.into_iter().try_for_each(|(key, value)| self.set(&key, value))?;
        model_params.merge(std::mem::take(&mut self.model_params));
        features.append(&mut self.features);
        labels.append(&mut self.labels);
        tables.append(&mut self.tables);
        *self = Self { model_params, features, labels, tables, ..self.clone() };
        self.settle(working_dir);
        Ok(())
    }

    fn settle(&mut self, working_dir: &Path) {
        self.anchor_paths(working_dir);
        if !self.has_given_servers {
            self.num_ps_pods = (!self.is_allreduce()).into();
        }
    }

    /// Whether the workers hold the model themselves, with no servers.
    pub fn is_allreduce(&self) -> bool {
        self.distribution_strategy == Strategy::Allreduce
    }

    /// `--data-reader`, which `''` turns off.
    pub fn data_reader(&self) -> Option<&str> {
        self.data_reader.as_deref().filter(|name| !name.is_empty())
    }

    /// The text of `job.toml`, which is itself a job file.
    pub fn to_toml(&self) -> Result<String> {
        toml::to_string(self).map_err(|e| Error::input(format!("the settings can't be saved: {e}")))
    }

    fn read(&mut self, file: JobFile) -> Result<()> {
        let text = file.text.trim_start_matches('\u{feff}');
        let place = |offset: usize| {
            let line = text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1;
            format!("{}:{line}", file.path.display())
        };
        let entries: BTreeMap<toml::Spanned<String>, toml::Value> =
            toml::from_str(text).map_err(|e| {
                let is_toml = file.path.extension().is_some_and(|extension| extension == "toml");
                let hint = if is_toml {
                    ""
                } else {
                    "; it was read as the job file, and data goes in --training-data a.csv,b.csv"
                };
                Error::input(format!("{}{hint}", e.message()))
                    .within(place(e.span().map_or(0, |s| s.start)))
            })?;
        let mut seen = Vec::new();
        for (key, value) in entries {
            let (name, place) = (key.get_ref().replace('-', "_"), place(key.span().start));
            if seen.contains(&name) {
                return Err(Error::input(format!("{} is given twice", quoted(&name))).within(place));
            }
            if ROLE_FLAGS.contains(&name.as_str()) {
                let flag = name.replace('_', "-");
                return Err(Error::input(format!("`{name}` is not a key; give it as --{flag}"))
                    .within(place));
            }
            self.set(&name, value).map_err(|e| e.within(place))?;
            seen.push(name);
        }
        Ok(())
    }

    fn anchor_paths(&mut self, base: &Path) {
        let lists = self.training_data.0.iter_mut().chain(&mut self.validation_data.0);
        let vectors = self.tables.values_mut().filter_map(|table| table.init_from.as_mut());
        let lists = lists.chain(&mut self.candidates.0).chain(vectors);
        let singles = [
            &mut self.job_dir,
            &mut self.model_zoo,
            &mut self.tensorboard_dir,
            &mut self.checkpoint_dir_for_init,
            &mut self.kafka_config,
            &mut self.replay,
            &mut self.master_pod_template,
            &mut self.ps_pod_template,
            &mut self.worker_pod_template,
        ];
        for path in lists.chain(singles.into_iter().flatten()) {
            *path = crate::paths::anchored(base, path);
        }
    }
}

#[cfg(test)]
mod tests;
