//! Removes the folder that was made for a job which is then refused, so that mistakes leave no litter.

use gradhive_core::Result;
use gradhive_core::paths::is_remote;
use gradhive_launch::JobSpec;
use gradhive_storage::{JobFolder, Summary, store};

/// A job's new folder in `jobs/`. One that was named elsewhere stays, since a scheduler may look there.
pub struct Scratch {
    folder: JobFolder,
    /// Whether `jobs/` is made for this job too.
    is_first: bool,
    /// The process that started this command.
    parent: u32,
}

impl Scratch {
    /// Must be called before the job starts.
    pub fn of(job_spec: &JobSpec) -> Result<Option<Self>> {
        let folder = job_spec.folder();
        let Some(jobs) = folder.path().parent() else { return Ok(None) };
        let is_in_jobs = jobs.ends_with("jobs") && !is_remote(jobs);
        let is_new = job_spec.has_default_folder || (is_in_jobs && !store::exists(folder.path())?);
        if !is_new {
            return Ok(None);
        }
        let (is_first, parent) = (!store::exists(jobs)?, std::os::unix::process::parent_id());
        Ok(Some(Self { folder, is_first, parent }))
    }

    /// Call it once the error has been shown. If whoever started the command has gone, nobody saw that
    /// error, so the folder stays as its only record.
    pub fn remove_if_refused(self) {
        let was_refused = |end: Summary| end.had_bad_input && end.startup_s.is_none();
        if std::os::unix::process::parent_id() == self.parent
            && self.folder.summary().is_ok_and(|end| end.is_some_and(was_refused))
            && self.folder.has_progress() == Ok(false)
            && std::fs::remove_dir_all(self.folder.path()).is_ok()
            && self.is_first
        {
            // It stays if it has come to hold other jobs.
            let _ = self.folder.path().parent().map(std::fs::remove_dir);
        }
    }
}
