//! Sees a job to its end: starts a master or follows the one that runs, and replaces any that is lost.

use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use gradhive_core::settings::Span;
use gradhive_core::{Error, ErrorKind, Result, Role, printable};
use gradhive_launch::{Caller, JobSpec, ResumeState, describe_exit};
use gradhive_process::{Signals, find_marked, kill_orphans, say};
use gradhive_storage::{JobFolder, JobStatus, Summary};
use tokio::time::sleep;

use crate::caller::Reviews;
use crate::child::{MasterChild, Start};
use crate::display::Display;
use crate::remote::{self, Remote};

const POLL: Duration = Duration::from_millis(100);

pub enum Failure {
    /// Not yet printed.
    Own(Error),
    /// Another process has said why, and exited with this status.
    Told(u8),
}

impl Failure {
    /// Prints it, unless that has been done, and gives the exit status.
    pub fn tell(self) -> u8 {
        match self {
            // Whoever sent the signal wants an end, even if nobody is reading the output.
            Self::Own(error) if matches!(error.kind, gradhive_core::ErrorKind::Signal(_)) => {
                let (code, (said, has_said)) = (error.exit_code(), std::sync::mpsc::channel());
                std::thread::spawn(move || {
                    say(&format!("error: {error}"));
                    said.send(())
                });
                let _ = has_said.recv_timeout(Duration::from_secs(2));
                code
            }
            Self::Own(error) => {
                say(&format!("error: {error}"));
                error.exit_code()
            }
            Self::Told(code) => code,
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Own(error)
    }
}

/// Carries out `job_spec`, and returns the summary of a job that succeeded.
pub fn run(mut job_spec: JobSpec) -> Result<Summary, Failure> {
    prepare_plugin(&mut job_spec)?;
    gradhive_process::runtime(0)?.block_on(async {
        let folder = job_spec.folder();
        let mut supervisor = Supervisor {
            remote: Remote::new(&folder),
            signals: Signals::new()?,
            display: Display::of(&job_spec),
            reviews: (job_spec.caller == Some(Caller::Reviews)).then(Reviews::start),
            stopping: None,
            events: None,
            page: None,
            warned_of: None,
            last_words: String::new(),
            deaths: (0, None),
            folder,
            job_spec,
        };
        loop {
            if let Some(outcome) = supervisor.turn().await.transpose() {
                return outcome.inspect_err(|failure| supervisor.leave_nothing(failure));
            }
        }
    })
}

/// A job that has succeeded needs none, and a running one must not have its program built anew.
pub fn prepare_plugin(job_spec: &mut JobSpec) -> Result<()> {
    let folder = job_spec.folder();
    let is_done =
        || Ok::<_, Error>(matches!(job_spec.clone().examine()?, ResumeState::Succeeded(_)));
    if folder.is_job()? && (folder.is_running()? || (folder.summary()?.is_some() && is_done()?)) {
        return Ok(());
    }
    job_spec.prepare_plugin()
}

/// Why a master was not followed to its end.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Interruption {
    Silent,
    /// A second signal came.
    Insisted,
}

struct Supervisor {
    job_spec: JobSpec,
    folder: JobFolder,
    remote: Remote,
    signals: Signals,
    display: Display,
    reviews: Option<Reviews>,
    /// The first signal.
    stopping: Option<Error>,
    /// How much of `events.jsonl` has been shown, once it is this job's.
    events: Option<u64>,
    /// The page's address, as last shown.
    page: Option<String>,
    /// The last failed look that was shown, since the next may fail in the same way.
    warned_of: Option<Error>,
    /// What a master that failed wrote to standard error. It is the cause, if that master couldn't write a summary.
    last_words: String,
    /// Masters lost since the checkpoint of this version.
    deaths: (u32, Option<u64>),
}

impl Supervisor {
    /// Follows one master. `None` if another is needed.
    async fn turn(&mut self) -> Result<Option<Summary>, Failure> {
        let (folder, mut job_spec) = (&self.folder, self.job_spec.clone());
        let look_for_master = || {
            let reach = || folder.both(|| remote::check_reach(folder), || folder.summary());
            folder.both(reach, || folder.generations().held())
        };
        let (resume_state, (((), summary), held)) =
            folder.both(|| job_spec.examine(), look_for_master)?;
        // `gradhive stop` came while there was no master, or the stream that was followed has run dry.
        let has_ended = |summary: &Summary| match summary.status {
            JobStatus::Succeeded => self.job_spec.settings.is_stream(),
            status => status == JobStatus::Stopped,
        };
        if let Some(summary) = summary.filter(|summary| has_ended(summary) && self.events.is_some())
        {
            return Ok(Some(self.outcome(summary)?));
        }
        match (held, resume_state) {
            (_, ResumeState::Succeeded(summary)) => {
                if self.events.is_none() {
                    self.display.line("this job has already succeeded");
                    for warning in gradhive_launch::outdated_tables(&self.job_spec)? {
                        self.display.line(&warning);
                    }
                }
                Ok(Some(*summary))
            }
            (held @ Some(_), _) if held != self.job_spec.supersedes => {
                self.job_spec.has_checked_code = true;
                self.attach().await.map(|()| None)
            }
            _ => self.launch().await,
        }
    }

    async fn launch(&mut self) -> Result<Option<Summary>, Failure> {
        let timeout = self.job_spec.timeouts.silence_timeout.0;
        self.job_spec.prepare_plugin()?;
        let mut child = MasterChild::spawn(&self.job_spec).await?;
        self.job_spec.has_checked_code = true;
        let start = tokio::select! {
            start = child.started(timeout) => start,
            signal = self.signals.next() => {
                self.stopping = Some(signal);
                Start::Silent
            }
        };
        let interruption = match start {
            Start::Silent => Ok(Some(Interruption::Silent)),
            Start::Ending => self.follow(child.ended(), timeout).await,
            Start::Serving(offset) => {
                self.events.get_or_insert(offset);
                self.show_page();
                self.follow(child.ended(), self.master_timeout().0).await
            }
        };
        let (status, complaints) = child.reap().await?;
        self.show_events();
        let interruption = interruption?;
        let folder = &self.folder;
        let (held, summary) = folder.both(|| folder.generations().held(), || folder.summary())?;
        if held.is_some_and(|held| Some(held) != self.job_spec.supersedes)
            && self.stopping.is_none()
        {
            return Ok(None);
        }
        let summary = summary.filter(|_| self.events.is_some());
        match (status.code(), summary) {
            (Some(0), _) if self.job_spec.evaluate_model.is_none() && self.events.is_none() => {
                Ok(None)
            }
            (Some(code @ (1..=3)), _) | (Some(code @ (130 | 143)), Some(_)) => {
                self.display.clear();
                let _ = std::io::stderr().write_all(&complaints);
                self.last_words = printable(String::from_utf8_lossy(&complaints).trim());
                Err(Failure::Told(code as u8))
            }
            (_, Some(summary)) => {
                self.sweep()?;
                Ok(Some(self.outcome(summary)?))
            }
            (code, None) => {
                let log = self.folder.logs().path(Role::Master);
                let preempted =
                    matches!(status.signal().or(code.map(|code| code - 128)), Some(2 | 15));
                let cause = match interruption {
                    Some(_) => {
                        format!("the master was silent for {}", self.master_timeout())
                    }
                    None if preempted => "the master was asked to end".to_owned(),
                    None => format!("the master {} (see {})", describe_exit(status), log.display()),
                };
                let _ = (code == Some(101)).then(|| std::io::stderr().write_all(&complaints));
                Ok(self.replace(cause, preempted).map(|()| None)?)
            }
        }
    }

    /// Follows a master that another command started.
    async fn attach(&mut self) -> Result<(), Failure> {
        // A job that was already ending has nothing to do with this command, which resumes it.
        let was_ending = self.events.is_none()
            && self.remote.progress().await?.is_some_and(|progress| progress.ending);
        if self.events.is_none() {
            self.display.line(match was_ending {
                true => "this job is ending; it will be resumed if it is unfinished",
                false => "this job is running; following it. It keeps its own counts of processes, --timeout and \
                          checkpoint flags, and any more epochs are trained after it ends",
            });
        }
        let (folder, held) = (self.folder.clone(), self.folder.generations().held()?);
        self.events.get_or_insert(folder.events_end()?);
        self.show_page();
        let gone = async {
            while remote::has_master(&folder).await? {
                sleep(folder.poll_interval(POLL)).await;
            }
            Ok(())
        };
        // Longer, so that the command that started it acts first.
        let silence = Span(self.master_timeout().0 * 3 / 2);
        let interruption = self.follow(gone, silence.0).await?;
        self.show_events();
        if interruption.is_some() {
            self.job_spec.supersedes = folder.generations().held()?.or(held);
            find_marked(&folder)?
                .into_iter()
                .filter(|process| process.role == Role::Master)
                .for_each(|master| master.kill());
            sleep(POLL).await;
            return Ok(self.replace(format!("the master was silent for {silence}"), false)?);
        }
        match folder.summary()? {
            Some(_) if was_ending && self.stopping.is_none() => self.events = None,
            Some(summary) => drop(self.outcome(summary)?),
            None => self.replace("the master ended without finishing the job".to_owned(), false)?,
        }
        Ok(())
    }

    /// Half of what servers and workers give a silent master, so that the next finds them alive.
    fn master_timeout(&self) -> Span {
        Span(self.job_spec.timeouts.silence_timeout.0 / 2)
    }

    /// Shows progress until `ended`, and passes a signal on.
    async fn follow(
        &mut self,
        ended: impl Future<Output = Result<()>>,
        timeout: Duration,
    ) -> Result<Option<Interruption>> {
        // Counted in polls, so that time for which this process was suspended isn't held against it.
        let (mut ended, mut silence) = (std::pin::pin!(ended), Duration::ZERO);
        while silence < timeout {
            self.show_events();
            let (asked, kind) = (Instant::now(), self.stopping.as_ref().map(|signal| signal.kind));
            let poll = async {
                if let Some(ErrorKind::Signal(number)) = kind {
                    self.remote.stop(number).await?;
                }
                let progress = self.remote.progress().await;
                if let (Some(reviews), Ok(Some(_))) = (&mut self.reviews, &progress)
                    && let Some(request) = reviews.request()
                {
                    let awaited = self.remote.review(request).await?;
                    awaited.into_iter().for_each(|evaluation| reviews.show(evaluation));
                }
                sleep(self.folder.poll_interval(POLL)).await;
                progress
            };
            tokio::select! {
                ended = &mut ended => return ended.map(|()| None),
                signal = self.signals.next() => {
                    if self.stopping.is_some() {
                        return Ok(Some(Interruption::Insisted));
                    }
                    self.display.line("stopping after a checkpoint; another signal stops at once");
                    self.stopping = Some(signal);
                }
                progress = poll => match progress? {
                    Some(progress) => {
                        self.display.progress(&progress);
                        silence = Duration::ZERO;
                    }
                    None if self.remote.was_refused() => {}
                    None => silence += asked.elapsed().min(2 * remote::DEADLINE + POLL),
                },
            }
        }
        Ok(Some(Interruption::Silent))
    }

    /// Readies the job spec for another master, or else ends the job for the one that was lost.
    fn replace(&mut self, cause: String, preempted: bool) -> Result<()> {
        let saved = self.folder.checkpoints().latest_version()?;
        if saved > self.deaths.1 {
            self.deaths = (0, saved);
        }
        self.deaths.0 += u32::from(!preempted);
        let allowed = self.job_spec.settings.max_relaunches;
        let spent = || {
            Error::failed(format!(
                "the master has used up --max-relaunches {allowed}; the last time, {cause}"
            ))
        };
        let Some(error) = self.stopping.clone().or_else(|| (self.deaths.0 > allowed).then(spent))
        else {
            self.job_spec.predecessor = self.events.map(|_| cause);
            return Ok(());
        };
        Err(error)
    }

    /// Ends a job that this command ran, and that no master has ended.
    fn leave_nothing(&self, failure: &Failure) {
        let error = match failure {
            Failure::Own(error) => error.clone(),
            Failure::Told(code) => {
                Error::failed(format!("the master exited with status {code}: {}", self.last_words))
            }
        };
        if self.events.is_some() && self.folder.is_running() == Ok(false) {
            // The first error is the one to report.
            let _ = end_without_master(&self.folder, &error);
        }
    }

    fn outcome(&self, summary: Summary) -> Result<Summary> {
        summary.outcome().map_err(|error| {
            self.stopping.clone().filter(|_| error.kind == ErrorKind::Stopped).unwrap_or(error)
        })
    }

    /// Only once the folder has been this command's: the processes may be another's.
    fn sweep(&self) -> Result<()> {
        if self.events.is_some() { kill_orphans(&self.folder) } else { Ok(()) }
    }

    fn show_page(&mut self) {
        match remote::page_address(&self.folder) {
            Ok(Some(address)) if Some(&address) != self.page.as_ref() => {
                self.display.line(&format!("live page: {address}"));
                self.page = Some(address);
            }
            Ok(_) => {}
            Err(error) => self.warn(error),
        }
    }

    fn show_events(&mut self) {
        let Some(offset) = &mut self.events else { return };
        match self.folder.events_after(offset) {
            Ok(events) => events.iter().for_each(|event| self.display.line(&event.message)),
            Err(error) => self.warn(error),
        }
    }

    /// A job doesn't fail for want of something to show.
    fn warn(&mut self, error: Error) {
        if self.warned_of.as_ref() != Some(&error) {
            self.display.line(&format!("warning: {error}"));
            self.warned_of = Some(error);
        }
    }
}

/// Kills what a lost master left, and writes the summary that it didn't.
pub fn end_without_master(folder: &JobFolder, error: &Error) -> Result<()> {
    kill_orphans(folder)?;
    folder.logs().close();
    if folder.summary()?.is_some() {
        return Ok(());
    }
    let applied = crate::observer::last_saved(folder)?;
    let recoveries = crate::observer::recoveries(folder)?;
    let (status, cause) = (JobStatus::of(error), error.message.clone());
    folder.finish(Summary {
        status,
        cause,
        model_version: applied.version(),
        records_trained: applied.records,
        recoveries,
        had_bad_input: error.kind == gradhive_core::ErrorKind::Input,
        ..Summary::default()
    })
}
