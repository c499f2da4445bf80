//! Lets in only workers that would compute the same thing: on the same data, with the same code and model.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use gradhive_core::Error;
use gradhive_model::spec::ModelSpec;
use gradhive_storage::{Code, CodeRecord, PluginRun, other_code_to_score, other_code_to_train};

use crate::config::JobConfig;
use crate::messages::{Applicant, Refusal};

#[derive(Debug, Default)]
pub(super) struct Admission {
    /// Of the data and the settings. `None` until the data has been read.
    digest: Option<u64>,
    /// What workers must run. While it is empty, any code is let in.
    code: Code,
    /// The model of the first worker to be let in, and where that worker found its code.
    first: Option<(Arc<ModelSpec>, BTreeMap<String, PathBuf>)>,
}

impl Admission {
    pub(super) fn open(&mut self, digest: u64, code: Code) {
        (self.digest, self.code) = (Some(digest), code);
    }

    pub(super) fn is_open(&self) -> bool {
        self.digest.is_some()
    }

    /// The job's model, once a worker has joined.
    pub(super) fn spec(&self) -> Option<&Arc<ModelSpec>> {
        self.first.as_ref().map(|(spec, _)| spec)
    }

    /// The job's code, once a worker has joined.
    pub(super) fn code(&self) -> &Code {
        &self.code
    }

    /// Refuses a worker that built its model from other data or settings.
    pub(super) fn check_data(&self, applicant: &Applicant) -> Result<(), Refusal> {
        if self.digest.ok_or(Refusal::NotReady)? == applicant.digest {
            return Ok(());
        }
        let why = "the job has changed since this worker started; start it again";
        Err(Refusal::Invalid(Error::input(why)))
    }

    /// Fails if a worker has other code than the job's.
    pub(super) fn check_code(
        &self,
        applicant: &Applicant,
        config: &JobConfig,
    ) -> Result<(), Error> {
        match (self.code.change_in(&applicant.code), config.model_to_score()) {
            (None, _) => Ok(()),
            (Some(change), Some(_)) => Err(other_code_to_score(&change)),
            (Some(change), None) => Err(other_code_to_train(config.folder().path(), &change)),
        }
    }

    /// Refuses a worker with another model than the first one's.
    pub(super) fn admit(&mut self, applicant: &Applicant) -> Result<(), Refusal> {
        match &self.first {
            Some((spec, _)) if **spec == applicant.spec => {}
            Some(_) => {
                let why = "this worker's model is not the others'; run one program on all";
                return Err(Refusal::Invalid(Error::input(why)));
            }
            None => {
                if self.code.is_empty() {
                    self.code.clone_from(&applicant.code);
                }
                self.first = Some((applicant.spec.clone().into(), applicant.code_places.clone()));
            }
        }
        Ok(())
    }

    /// What `code.json` should say, if the job trains a plugin's model.
    pub(super) fn record(&self, config: &JobConfig) -> Option<CodeRecord> {
        let (settings, (_, places)) = (&config.settings, self.first.as_ref()?);
        let run = PluginRun {
            model_zoo: settings.model_zoo.clone(),
            model_def: settings.model_def.clone(),
            data_reader: settings.data_reader().map(str::to_owned),
            code: self.code.clone(),
        };
        let is_needed = !self.code.is_empty() && config.model_to_score().is_none();
        is_needed.then(|| CodeRecord { run, places: places.clone() })
    }
}
