//! The logs of a job's pods, merged by time.

use std::collections::BTreeMap;

use futures_util::StreamExt;
use futures_util::stream::{self, LocalBoxStream, SelectAll};
use gradhive_core::{Error, Result, Role};
use gradhive_kube::{ClusterJob, JobPod, Phase, Snapshot};
use tokio::time::{Instant, timeout_at};

use super::POLL;
use super::link::existing;
use crate::display::Display;
use crate::log_view::{Args, labelled, write_last};

const OPENED_AT_ONCE: usize = 16;

/// A pod, and a line of its log with the time, or `None` at the end.
type Piece = (JobPod, Option<(String, String)>);

/// Gives each line once, however often a log has to be opened again.
#[derive(Default)]
pub struct Logs {
    /// By the pod's UID: the time of the last line given, and whether its log needs no opening.
    read: BTreeMap<String, (String, bool)>,
    open: SelectAll<LocalBoxStream<'static, Piece>>,
}

impl Logs {
    /// Opens the logs of `pods` that are not open, from their last `tail` lines. Returns why any couldn't be.
    pub async fn open(
        &mut self,
        job: &ClusterJob,
        pods: impl Iterator<Item = &JobPod>,
        follow: bool,
        tail: Option<usize>,
    ) -> Vec<Error> {
        let is_closed = |pod: &&JobPod| {
            (pod.has_ended || pod.is_running())
                && self.read.get(&pod.uid).is_none_or(|(_, is_open)| !is_open)
        };
        let openings = pods
            .filter(is_closed)
            .map(async |pod| (pod.clone(), job.log(&pod.name, follow, tail).await));
        let (opened, mut errors): (Vec<_>, _) =
            (stream::iter(openings).buffered(OPENED_AT_ONCE).collect().await, Vec::new());
        for (pod, log) in opened {
            match log {
                Ok(Some(lines)) => {
                    self.read.entry(pod.uid.clone()).or_default().1 = true;
                    self.open.push(
                        lines
                            .map(Some)
                            .chain(stream::iter([None]))
                            .map(move |line| (pod.clone(), line))
                            .boxed_local(),
                    );
                }
                Ok(None) => {}
                Err(error) => errors.push(error.within(format!("the log of {}", pod.role))),
            }
        }
        errors
    }

    /// Whether no log is open.
    pub fn is_idle(&self) -> bool {
        self.open.is_empty()
    }

    /// The lines that come by `deadline`, or by the end of every open log, in order of time.
    pub async fn take(&mut self, deadline: Instant) -> Vec<(Role, String)> {
        let (mut lines, before) = (Vec::new(), self.read.clone());
        while let Ok(Some((pod, line))) = timeout_at(deadline, self.open.next()).await {
            let (last, is_open) = self.read.entry(pod.uid.clone()).or_default();
            match line {
                Some((time, text)) if time > before[&pod.uid].0 => {
                    last.clone_from(&time);
                    lines.push((time, pod.role, text));
                }
                Some(_) => {}
                None => *is_open = pod.has_ended,
            }
        }
        lines.sort_by(|a, b| a.0.cmp(&b.0));
        lines.into_iter().map(|(_, role, text)| (role, text)).collect()
    }

    /// The lines up to the end of every open log.
    pub async fn rest(&mut self) -> Vec<(Role, String)> {
        self.take(Instant::now() + 120 * POLL).await
    }
}

pub async fn logs(job: &ClusterJob, args: &Args) -> Result<()> {
    let print = |lines: Vec<(Role, String)>, tail| {
        write_last(lines.iter().map(|(role, text)| labelled(*role, text)), tail)
    };
    let wanted = |snapshot: &Snapshot| {
        Vec::from_iter(snapshot.pods.iter().filter(|pod| args.wants(pod.role)).cloned())
    };
    let (mut snapshot, mut logs) = (existing(job).await?, Logs::default());
    if wanted(&snapshot).is_empty() && !args.follow {
        return Err(Error::input(format!(
            "{} has no such pod now; the logs of those that are gone are in its --job-dir",
            job.name()
        )));
    }
    // A lost node must not hide the logs of the others.
    let mut errors = logs.open(job, wanted(&snapshot).iter(), false, args.tail).await;
    if let Some(error) = errors.pop_if(|_| logs.is_idle()) {
        return Err(error);
    }
    errors.iter().for_each(|error| Display::new().line(&format!("warning: {error}")));
    let mut goes_on = print(logs.rest().await, args.tail)? && args.follow;
    // Lines that --tail left out stay out, but a pod that comes later is read from its start.
    let earlier = wanted(&snapshot);
    while goes_on && !matches!(snapshot.phase, Phase::Ended(..)) {
        let deadline = Instant::now() + 2 * POLL;
        let Some(now) = job.look().await?.filter(|now| now.uid == snapshot.uid) else { break };
        snapshot = now;
        let (old, new): (Vec<_>, Vec<_>) = wanted(&snapshot)
            .into_iter()
            .partition(|pod| earlier.iter().any(|old| old.uid == pod.uid));
        logs.open(job, old.iter(), true, args.tail.filter(|&count| count == 0)).await;
        logs.open(job, new.iter(), true, None).await;
        goes_on = print(logs.take(deadline).await, None)?;
        tokio::time::sleep_until(deadline).await;
    }
    Ok(())
}
