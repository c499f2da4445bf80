//! The time limits that hold in every phase.

use std::time::{Duration, Instant};

use gradhive_core::{Error, Result};

use super::job::Job;

/// For the last checkpoint, of any size. A server may answer pings while its disk has hung.
const STOP_LIMIT: Duration = Duration::from_secs(1800);

#[derive(Debug)]
pub(super) struct Watchdog {
    /// When the job last had a worker, or no need of one.
    had_workers_at: Instant,
    /// When it was last seen not to be stopping.
    running_at: Instant,
}

impl Watchdog {
    pub(super) fn new(now: Instant) -> Self {
        Self { had_workers_at: now, running_at: now }
    }

    /// Asks for a stop if the job has run out of time or of workers. Fails if a stop takes too long.
    pub(super) fn tick(&mut self, job: &mut Job) -> Result<()> {
        let now = job.now();
        let needs_workers = job.members.serving().is_some() && !job.reconciler.is_pulling();
        if !needs_workers || job.members.scheduler.workers() > 0 {
            self.had_workers_at = now;
        } else if now - self.had_workers_at >= job.config.connect_timeout.0 {
            job.request_stop(no_worker(job));
        }
        if let Some(limit) = job.config.settings.timeout.filter(|limit| job.elapsed() >= limit.0) {
            job.request_stop(Error::failed(format!("the job ran past its --timeout of {limit}")));
        }
        match &job.stop {
            None => self.running_at = now,
            Some(why) if now - self.running_at >= STOP_LIMIT => {
                return Err(Error::failed(format!(
                    "{why}, but its checkpoint wasn't written in {STOP_LIMIT:?}; check the disk"
                )));
            }
            Some(_) => {}
        }
        Ok(())
    }
}

/// The error for a job that has waited `--connect-timeout` for a worker.
pub(super) fn no_worker(job: &Job) -> Error {
    let why = match job.members.workers().next() {
        Some(_) => "none can reach all the servers, so check the network between them".to_owned(),
        None => job.reconciler.cause_of_absence().unwrap_or("see their logs".to_owned()),
    };
    Error::failed(format!("the job had no worker for {}; {why}", job.config.connect_timeout))
}

/// A wait of `--connect-timeout` for processes to appear.
#[derive(Debug)]
pub(super) struct ConnectTimer(Instant);

impl ConnectTimer {
    pub(super) fn start(job: &Job) -> Self {
        Self(job.now())
    }

    /// The wait starts again while an image is being pulled, which may rightly take long.
    pub(super) fn has_run_out(&mut self, job: &Job) -> bool {
        if job.reconciler.is_pulling() {
            self.0 = job.now();
        }
        job.now() - self.0 >= job.config.connect_timeout.0
    }
}
