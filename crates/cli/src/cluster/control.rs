//! `status`, `scale` and `stop`.

use std::time::{Duration, Instant};

use gradhive_core::{Error, Result, Role};
use gradhive_kube::{ClusterJob, JobPod, Phase, TerminationMessage};
use gradhive_monitor::{Details, Report};
use gradhive_rpc::proto::{Process, ProgressResponse, ScaleRequest, ScaleResponse, StopRequest};
use gradhive_rpc::{CallError, MasterClient};
use tokio::time::sleep;

use super::POLL;
use super::link::{Link, existing};
use crate::remote::ask_details;

/// Kubernetes takes 10 s to replace a master's pod the first time, then 20 s, and then 40 s.
const MASTER_WAIT: Duration = Duration::from_secs(60);

pub async fn report(job: &ClusterJob, link: &mut Link, with_history: bool) -> Result<Report> {
    let snapshot = existing(job).await?;
    let mut notes =
        Vec::from_iter(link.open(job, &snapshot).await.err().map(|error| error.message));
    let doing =
        |activity: &str| ProgressResponse { activity: activity.to_owned(), ..Default::default() };
    let (summary, mut progress) = match snapshot.phase {
        Phase::Ended(word, _) => {
            let TerminationMessage { summary, recoveries, records_total, checkpoint_version } =
                *word;
            (
                Some(summary),
                ProgressResponse {
                    recoveries,
                    records_total,
                    checkpoint_version,
                    ..Default::default()
                },
            )
        }
        Phase::Waiting(master) => {
            notes.extend(master.hindrance);
            (None, doing("waiting for its master's pod"))
        }
        Phase::Running(_) => {
            (None, link.progress().await.unwrap_or_else(|| doing("its master isn't answering")))
        }
    };
    progress.notes.extend(notes);
    let details = link.call(|client| ask_details(client, with_history)).await.and_then(Result::ok);
    let details = details.filter(|_| summary.is_none());
    let details = details
        .unwrap_or_else(|| Details { job_name: job.name().to_string(), ..Default::default() });

    let mut pods = Vec::from_iter(snapshot.pods.into_iter().filter(|pod| !pod.has_ended));
    pods.sort_by_key(|pod| pod.role);
    let key = |pod: &JobPod| (pod.role.parts().0.to_owned(), pod.role.parts().1);
    let process = |(role, id): (String, u32)| {
        let known = progress.processes.iter().find(|known| known.role == role && known.id == id);
        Process {
            addr: known.map(|known| known.addr.clone()).unwrap_or_default(),
            role,
            id,
            pid: 0,
        }
    };
    progress.processes = pods.iter().map(key).map(process).collect();
    let pods = pods.iter().map(|pod| (key(pod), pod.name.clone())).collect();
    Ok(Report {
        lacks_token: false,
        is_running: summary.is_none(),
        summary,
        progress,
        details,
        pods,
    })
}

fn no_answer(job: &ClusterJob) -> Error {
    let name = job.name();
    Error::failed(format!(
        "no master of {name} answered in {MASTER_WAIT:?}; see `gradhive status {name}` and `gradhive logs {name}`"
    ))
}

pub async fn scale(
    job: &ClusterJob,
    request: ScaleRequest,
) -> Result<Result<ScaleResponse, CallError>> {
    let (start, mut link) = (Instant::now(), Link::default());
    while start.elapsed() < MASTER_WAIT {
        let snapshot = existing(job).await?;
        if matches!(snapshot.phase, Phase::Ended(..)) {
            return Err(Error::input(format!(
                "the job {} isn't running; give the counts to `gradhive train`",
                job.name()
            )));
        }
        link.open(job, &snapshot).await?;
        let attempt = |mut client: MasterClient| async move { client.scale(request).await };
        if let Some(answer) = link.call_within(crate::remote::SCALE_DEADLINE, attempt).await {
            return Ok(answer);
        }
        sleep(POLL).await;
    }
    Err(no_answer(job))
}

/// How a job that was told to stop has ended.
pub enum Stopped {
    Already(Box<TerminationMessage>),
    Now(Box<TerminationMessage>),
    /// There was no master to tell.
    Deleted,
}

/// Returns once the job has ended, and its servers and workers are gone.
pub async fn stop(job: &ClusterJob) -> Result<Stopped> {
    let (mut snapshot, mut heard, mut link) =
        (existing(job).await?, Instant::now(), Link::default());
    let was_over = matches!(snapshot.phase, Phase::Ended(..));
    loop {
        let has_servers =
            snapshot.pods.iter().any(|pod| matches!(pod.role, Role::Server(_)) && pod.is_running());
        let has_run = snapshot.pods.iter().any(|pod| pod.role == Role::Master && pod.has_ended);
        match &snapshot.phase {
            Phase::Ended(word, _) => {
                job.sweep(&snapshot).await?;
                return Ok(if was_over {
                    Stopped::Already(word.clone())
                } else {
                    Stopped::Now(word.clone())
                });
            }
            // Servers hold steps that the next master can save. One that has just exited may have ended the job.
            Phase::Waiting(_) if !(has_servers || has_run) || heard.elapsed() >= MASTER_WAIT => {
                return job.delete(&snapshot.uid).await.map(|()| Stopped::Deleted);
            }
            Phase::Running(_) if heard.elapsed() >= 2 * MASTER_WAIT => return Err(no_answer(job)),
            _ => link.open(job, &snapshot).await?,
        }
        // Asked again and again, since a master that dies takes the request with it.
        if link.call(|mut client: MasterClient| async move { client.stop(StopRequest { signal: 0 }).await }).await.is_some() {
            heard = Instant::now();
        }
        sleep(POLL).await;
        match job.look().await?.filter(|now| now.uid == snapshot.uid) {
            Some(now) => snapshot = now,
            None => return Ok(Stopped::Deleted),
        }
    }
}
