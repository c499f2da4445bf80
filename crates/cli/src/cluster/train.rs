//! `gradhive train`: submits the Job, and follows it. Kubernetes replaces a lost master.

use gradhive_core::{BROKEN_TIMEOUT, Error, ErrorKind, Member, Result, Role, Stage};
use gradhive_kube::{ClusterJob, JobName, MASTER_TIMEOUT, Manifests, Phase, Snapshot, event_of};
use gradhive_launch::JobSpec;
use gradhive_process::Signals;
use gradhive_rpc::proto::progress_response;
use gradhive_storage::{JobStatus, Summary};
use tokio::time::{Instant, sleep_until};

use super::link::Link;
use super::logs::Logs;
use super::{POLL, Stopped};
use crate::display::Display;
use crate::remote::START_WAIT;

/// Returns the summary of a job that succeeded, or `None` if it is `detach`ed.
pub async fn train(job_spec: &JobSpec, detach: bool) -> Result<Option<Summary>> {
    let (manifests, settings) = (Manifests::new(job_spec)?, &job_spec.settings);
    let job = ClusterJob::new(
        JobName::new(&settings.job_name)?,
        settings.kube_context.as_deref(),
        settings.namespace.as_deref(),
    )
    .await?;
    // Before, so that a signal can't cut a submission in half.
    let mut signals = Signals::new()?;
    let submission = job.submit(&manifests).await?;
    let mut follower = Follower {
        job: &job,
        job_spec,
        uid: submission.uid,
        display: Display::of(job_spec),
        link: Some(Link::default()),
        logs: Logs::default(),
        // One line, whose time says where to go on from if the log is opened again.
        tail: submission.was_running.then_some(1),
        has_run: submission.was_running,
        waiting: None,
    };
    follower.display.line(&match submission.was_running {
        true => format!("{} is running in the namespace {}; following it. It keeps its own counts of pods and Kubernetes flags", job.name(), job.namespace()),
        false => format!("submitted {} to the namespace {}", job.name(), job.namespace()),
    });
    let context = settings.kube_context.iter().map(|context| format!(" --kube-context {context}"));
    follower.display.line(&format!(
        "live page: run `gradhive dashboard {} --namespace {}{}`",
        job.name(),
        job.namespace(),
        String::from_iter(context)
    ));
    let signal = tokio::select! {
        outcome = follower.follow(detach) => return outcome.map(|summary| summary.filter(|_| !detach)),
        signal = signals.next() => signal,
    };
    follower.display.line("stopping after a checkpoint; another signal deletes the Job at once");
    let stopped = tokio::select! {
        stopped = super::stop(&job) => stopped?,
        _ = signals.next() => job.delete(&follower.uid).await.map(|()| Stopped::Deleted)?,
    };
    follower.show_last_events().await;
    match stopped {
        Stopped::Already(word) | Stopped::Now(word)
            if word.summary.status == JobStatus::Succeeded =>
        {
            Ok(Some(word.summary))
        }
        _ => Err(signal),
    }
}

struct Follower<'a> {
    job: &'a ClusterJob,
    job_spec: &'a JobSpec,
    uid: String,
    display: Display,
    /// Absent if this user may not forward a port.
    link: Option<Link>,
    logs: Logs,
    tail: Option<usize>,
    /// Whether any master has.
    has_run: bool,
    /// How the master's pod is stuck, and since when.
    waiting: Option<(Stage, bool, Instant)>,
}

impl Follower<'_> {
    async fn follow(&mut self, detach: bool) -> Result<Option<Summary>> {
        let (mut heard, mut running_since) = (Instant::now(), None);
        loop {
            let next = Instant::now() + POLL;
            // While the master answers, Kubernetes is left in peace.
            let progress = async { self.link.as_mut()?.progress().await }.await;
            if let Some(progress) = &progress {
                self.display.progress(progress);
            }
            if progress.is_none() || self.logs.is_idle() {
                match self.job.look().await {
                    Err(error) if heard.elapsed() >= self.job_spec.timeouts.connect_timeout.0 => {
                        return Err(error.within(
                            "the job may be going on, and the same command follows it again",
                        ));
                    }
                    Err(_) => {
                        sleep_until(next).await;
                        continue;
                    }
                    Ok(found) => {
                        let deleted = || Error {
                            kind: ErrorKind::Stopped,
                            message: "the Job was deleted".into(),
                        };
                        if let Some(summary) = self
                            .note(found.filter(|found| found.uid == self.uid).ok_or_else(deleted)?)
                            .await?
                        {
                            return Ok(Some(summary));
                        }
                    }
                }
            }
            heard = Instant::now();
            running_since = running_since.or(self.has_run.then_some(heard));
            let lines = self.logs.take(next).await;
            self.show(lines);
            // Most mistakes show by then, and one that keeps a pod from starting is waited out.
            let is_slow = running_since.is_some_and(|since| since.elapsed() > START_WAIT)
                && progress.as_ref().map_or(self.link.is_none(), |progress| {
                    progress.phase() == progress_response::Phase::ReadingData
                });
            if detach
                && (is_slow
                    || progress.is_some_and(|progress| progress.started && !progress.ending))
            {
                return Ok(None);
            }
            sleep_until(next).await;
        }
    }

    /// The summary, if the job has succeeded.
    async fn note(&mut self, snapshot: Snapshot) -> Result<Option<Summary>> {
        let masters = snapshot.pods.iter().filter(|pod| pod.role == Role::Master);
        self.has_run |= masters.clone().any(|pod| pod.has_ended);
        // The job doesn't depend on it.
        self.logs.open(self.job, masters, true, self.tail.take()).await;
        match &snapshot.phase {
            Phase::Ended(word, error) => {
                let lines = self.logs.rest().await;
                self.show(lines);
                if let Err(error) = self.job.sweep(&snapshot).await {
                    self.display.line(&format!("warning: some pods may be left. {error}"));
                }
                match error.clone() {
                    Some(error) if error.kind == ErrorKind::Input => {
                        self.display.line("note: any paths are those inside the pods, whose user is 65532 unless a template names another");
                        Err(error)
                    }
                    Some(error) => Err(error),
                    None => Ok(Some(word.summary.clone())),
                }
            }
            Phase::Waiting(master) => self.wait_for(master).await.map(|()| None),
            Phase::Running(_) => {
                (self.has_run, self.waiting) = (true, None);
                if let Some(Err(error)) =
                    async { Some(self.link.as_mut()?.open(self.job, &snapshot).await) }.await
                {
                    self.display.line(&format!("warning: progress can't be shown. {error}"));
                    self.link = None;
                }
                Ok(None)
            }
        }
    }

    /// Gives up on a master that doesn't come, since no master is there to do that.
    async fn wait_for(&mut self, Member { stage, hindrance, .. }: &Member) -> Result<()> {
        if self.waiting.is_none_or(|(known, was_hindered, _)| {
            (known, was_hindered) != (*stage, hindrance.is_some())
        }) {
            // A pull that is tried again and again is one hindrance.
            let since =
                self.waiting.filter(|(_, was_hindered, _)| *was_hindered && hindrance.is_some());
            self.waiting = Some((
                *stage,
                hindrance.is_some(),
                since.map_or(Instant::now(), |(.., since)| since),
            ));
            hindrance.iter().for_each(|why| self.display.line(why));
        }
        let timeout = self.job_spec.timeouts.connect_timeout.0;
        let limit = match (stage, hindrance) {
            (Stage::Pulling, _) => return Ok(()),
            // The servers wait so long, with steps that no checkpoint has.
            _ if self.has_run => timeout.max(MASTER_TIMEOUT),
            (Stage::Broken, _) => timeout.min(BROKEN_TIMEOUT),
            _ => timeout,
        };
        if self.waiting.is_none_or(|(.., since)| since.elapsed() < limit) {
            return Ok(());
        }
        let why = hindrance.as_deref().unwrap_or("see `kubectl get events`");
        let error = Error::failed(format!(
            "gave up on the master's pod after {limit:?}, and deleted the Job: {why}"
        ));
        self.job.delete(&self.uid).await?;
        Err(if *stage == Stage::Broken { Error { kind: ErrorKind::Input, ..error } } else { error })
    }

    async fn show_last_events(&mut self) {
        let lines = self.logs.take(Instant::now() + POLL).await;
        self.show(lines);
    }

    fn show(&self, lines: Vec<(Role, String)>) {
        lines
            .iter()
            .filter_map(|(_, line)| event_of(line))
            .for_each(|event| self.display.line(&event));
    }
}
