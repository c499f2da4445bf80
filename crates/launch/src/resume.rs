//! What a job folder already holds, and whether a job may go on in it. Changes nothing.

use gradhive_core::settings::{self, Launcher, Settings};
use gradhive_core::{Error, ErrorKind, Result};
use gradhive_data::{JobData, Pinned, Split};
use gradhive_storage::{
    Checkpoint, Code, CodeRecord, Export, JobFolder, JobStatus, Summary, Unusable,
    other_code_to_train, store,
};

use crate::{JobSpec, change_on_disk};

/// What a job's folder holds of it from earlier runs.
#[derive(Clone, Debug, PartialEq)]
pub enum ResumeState {
    /// There is nothing in it to lose.
    New,
    /// It holds this job, which has more to do.
    Unfinished,
    /// It holds this job, with its model.
    Succeeded(Box<Summary>),
}

impl JobSpec {
    /// Refuses a folder that holds another job, and otherwise fixes the size of a step.
    pub fn examine(&mut self) -> Result<ResumeState> {
        let folder = self.folder();
        if !folder.is_job()? {
            self.pin_first_step()?;
            return Ok(ResumeState::New);
        }
        let mut earlier = folder.settings()?;
        // A retrieval job may have taken its epochs from its data, and only more than those make it longer.
        if let Some(earlier) = earlier.as_mut().filter(|own| own.num_epochs.is_none())
            && self.settings.num_epochs.is_some()
            && let Some((_, data)) = folder.index::<(String, JobData)>()?
        {
            earlier.num_epochs = Some(data.plan().epochs as u32);
        }
        // In this order, so that a job that ends meanwhile is seen as one or the other.
        let (is_running, has_progress) = (folder.is_running()?, folder.has_progress()?);
        let is_binding = is_running || has_progress || self.predecessor.is_some();
        let summary = folder.summary()?;
        let same = earlier.clone().filter(|_| is_binding || summary.is_none());
        let succeeded = match summary.filter(|summary| summary.status == JobStatus::Succeeded) {
            Some(summary) if Export::find_whole(&folder.model())?.is_some() => Some(summary),
            _ => None,
        };
        let same = same.map(|mut earlier| {
            // A job that has lost its best checkpoint can only end by settling for the last.
            let wants_last = self.settings.export == Some(settings::Export::Last);
            if wants_last && !is_running && succeeded.is_none() {
                earlier.export = self.settings.export;
            }
            self.as_continuation(&folder, &earlier)
        });
        match (same, earlier) {
            (Some(Ok(settings)), Some(earlier)) => {
                self.settings = settings;
                Ok(succeeded
                    .filter(|done| {
                        !self.settings.is_longer_than(&earlier) && !self.goes_on_after(done)
                    })
                    .map_or(ResumeState::Unfinished, |done| ResumeState::Succeeded(done.into())))
            }
            // A failed look doesn't show that the folder holds another job.
            (Some(Err(error)), _) if is_binding || error.kind == ErrorKind::Failed => Err(error),
            _ if has_progress => Err(Error::input(format!(
                "{} holds a model or checkpoints, but no job.toml; choose another --job-dir, \
                 and give this one as --checkpoint-dir-for-init",
                folder.path().display()
            ))),
            _ => {
                self.pin_first_step()?;
                Ok(ResumeState::New)
            }
        }
    }

    /// A replay's steps are those of the job that it replays, on any number of workers.
    fn pin_first_step(&mut self) -> Result<()> {
        let replayed = self.settings.replay.as_ref().map(|path| JobFolder::new(path).settings());
        self.settings.pin_step(replayed.transpose()?.flatten().as_ref());
        Ok(())
    }

    /// A stream that ran dry may have more by the time that its command is run again.
    fn goes_on_after(&self, done: &Summary) -> bool {
        let Settings { replay, max_steps, .. } = &self.settings;
        let has_steps_left = max_steps.is_none_or(|most| done.model_version < most);
        self.settings.is_stream()
            && replay.is_none()
            && has_steps_left
            && self.predecessor.is_none()
    }

    /// Workers are checked as they join, but a job that has succeeded starts none.
    fn check_code(&self, folder: &JobFolder) -> Result<()> {
        if self.settings.allow_changed_code || self.has_checked_code || self.predecessor.is_some() {
            return Ok(());
        }
        // The files here may then be others than the workers have at the same paths.
        if self.settings.worker_image_name.is_some() {
            return Ok(());
        }
        let Some(CodeRecord { run, places }) = folder.code()? else { return Ok(()) };
        let zoo = self.settings.model_zoo.as_deref();
        let is_local = self.settings.launcher == Some(Launcher::Local);
        let change = match zoo {
            None if run.model_zoo.is_some() && run.code.program.is_some() && is_local => {
                run.code.change_in(&Code::default())
            }
            Some(zoo) if is_local && store::is_dir(zoo)? => {
                let mut change = change_on_disk(&run.code, Some(zoo), &places)?;
                for name in run.code.files.keys().filter(|name| !places.contains_key(*name)) {
                    if change.is_none() && !store::exists(&zoo.join(name))? {
                        change = Some(format!("{name} is gone"));
                    }
                }
                change
            }
            _ => change_on_disk(&run.code, zoo, &places)?,
        };
        change.map_or(Ok(()), |change| Err(other_code_to_train(folder.path(), &change)))
    }

    fn as_continuation(&self, folder: &JobFolder, earlier: &Settings) -> Result<Settings> {
        let mut settings = self.settings.clone();
        settings.pin_step(Some(earlier));
        // `gradhive scale` may have changed these since the command began.
        if self.predecessor.is_some() {
            (settings.num_workers, settings.num_ps_pods) =
                (earlier.num_workers, earlier.num_ps_pods);
            settings.min_workers = 1;
        }
        settings.keep_optimizer_defaults_of(earlier);
        let differences = settings.differences_from(earlier);
        if !differences.is_empty() {
            return Err(Error::input(format!(
                "{} holds another job: {}; give the same settings to resume it, or choose another \
                 --job-dir, with --checkpoint-dir-for-init to start from its weights",
                folder.path().display(),
                differences.join("; ")
            )));
        }
        self.check_code(folder)?;
        let pinned = folder.pinned_data::<Pinned>()?.map(|pinned| match settings.data_reader() {
            Some(_) => pinned.moved_to(folder.path()),
            None => pinned,
        });
        pinned.map_or(Ok(()), |pinned| pinned.verify(&settings))?;
        let checkpoints = folder.checkpoints();
        // A running master may prune it at any time.
        let latest = if folder.is_running()? { None } else { checkpoints.list()?.pop() };
        match latest.map(|id| Checkpoint::open(&checkpoints.path(id))) {
            Some(Err(Unusable::Refused(error))) => Err(error),
            _ => Ok(settings),
        }
    }
}

/// A warning for each Delta table that has been written since the job of `job_spec` first read it.
pub fn outdated_tables(job_spec: &JobSpec) -> Result<Vec<String>> {
    let pinned = job_spec.folder().pinned_data::<Pinned>()?;
    pinned.unwrap_or_default().outdated_tables(&job_spec.settings)
}

/// The records in all epochs of the folder's job, or 0 if it has no index yet.
pub fn records_total(folder: &JobFolder) -> Result<u64> {
    let training = folder.index::<(String, JobData)>()?.and_then(|(_, data)| data.training);
    let Some(split) = training else { return Ok(0) };
    let settings = folder.settings()?;
    Ok(settings
        .map_or(0, |settings| Split::training(split.dataset, &settings).plan.total_records()))
}
