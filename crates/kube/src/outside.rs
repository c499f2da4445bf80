//! A job as commands see it from outside the cluster, with nothing but a kubeconfig.

use std::time::{Duration, Instant};

use futures_util::{AsyncBufReadExt, Stream, StreamExt};
use gradhive_core::{Error, ErrorKind, Member, Result, Role, Stage, printable};
use gradhive_storage::{JobStatus, Summary};
use k8s_openapi::api::batch::v1::{Job, JobCondition};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, ListParams, LogParams, Preconditions};
use kube::{Api, Client, ResourceExt};

use crate::names::{CONTAINER, SUBMITTING, is_pod_of, role_of};
use crate::{JobName, TerminationMessage, api, condition};

/// A pod may take its grace period to go.
const REMOVAL_WAIT: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(200);

/// A job's name in a namespace. There may be no such job.
#[derive(Clone)]
pub struct ClusterJob {
    pub(crate) client: Client,
    pub(crate) name: JobName,
}

/// One of a job's pods.
#[derive(Clone, Debug)]
pub struct JobPod {
    /// What it does.
    pub role: Role,
    /// Its name, which a later pod may have too.
    pub name: String,
    /// Its own.
    pub uid: String,
    /// How far it is.
    pub member: Member,
    /// Whether its role has ended.
    pub has_ended: bool,
}

impl JobPod {
    /// Whether its role is running now.
    pub fn is_running(&self) -> bool {
        !self.has_ended && self.member.stage == Stage::Running
    }
}

/// How a Job stands.
#[derive(Clone, Debug)]
pub enum Phase {
    /// No master runs, before the first or between two.
    Waiting(Member),
    /// A master runs in this pod.
    Running(JobPod),
    /// With the error that `gradhive train` ends with, unless it succeeded.
    Ended(Box<TerminationMessage>, Option<Error>),
}

/// A Job and its pods at one time.
#[derive(Clone, Debug)]
pub struct Snapshot {
    /// Of the Job.
    pub uid: String,
    /// How it stands.
    pub phase: Phase,
    /// The oldest first.
    pub pods: Vec<JobPod>,
    /// Whether it is being deleted, or its submission was never finished.
    pub(crate) is_abandoned: bool,
}

impl ClusterJob {
    /// Finds the kubeconfig, and asks nothing yet.
    pub async fn new(
        name: JobName,
        context: Option<&str>,
        namespace: Option<&str>,
    ) -> Result<Self> {
        Ok(Self { client: api::connect(context, namespace).await?, name })
    }

    /// Its namespace.
    pub fn namespace(&self) -> &str {
        self.client.default_namespace()
    }

    /// Its name.
    pub fn name(&self) -> &JobName {
        &self.name
    }

    pub(crate) fn api<K>(&self) -> Api<K>
    where
        K: kube::Resource<Scope = k8s_openapi::NamespaceResourceScope, DynamicType = ()>,
    {
        Api::default_namespaced(self.client.clone())
    }

    /// `None` if there is no such job.
    pub async fn look(&self) -> Result<Option<Snapshot>> {
        let name = self.name.of(Role::Master);
        let Some(job) = api::call(self.api::<Job>().get_opt(&name)).await? else { return Ok(None) };
        if !self.name.owns(&job.metadata) {
            return Err(Error::input(format!(
                "the Job {name} in {} is not gradhive's; choose another --job-name",
                self.namespace()
            )));
        }
        let (uid, mut pods) = (job.uid().unwrap_or_default(), self.pods().await?);
        pods.retain(|pod| is_pod_of(pod, &uid));
        pods.sort_by_key(|pod| pod.creation_timestamp());
        let master = pods.iter().rfind(|pod| role_of(pod) == Some(Role::Master));
        let phase = match (ending(&job, master), master.filter(|pod| !condition::has_ended(pod))) {
            (Some((word, error)), _) => Phase::Ended(word.into(), error),
            // As with a pull, no limit applies.
            (None, _) if job.spec.as_ref().is_some_and(|spec| spec.suspend == Some(true)) => {
                Phase::Waiting(Member {
                    stage: Stage::Pulling,
                    hindrance: Some("the Job is suspended".into()),
                    ..Member::default()
                })
            }
            (None, Some(pod)) if condition::is_overdue(pod, Timestamp::now()) => {
                let why = "the master's node doesn't answer, and Kubernetes starts no other master until that Node is deleted or tainted out-of-service";
                Phase::Waiting(Member { hindrance: Some(why.into()), ..Member::default() })
            }
            (None, Some(pod)) => match job_pod(pod).filter(JobPod::is_running) {
                Some(running) => Phase::Running(running),
                None => {
                    let event =
                        api::latest_event(&self.client, &pod.uid().unwrap_or_default()).await;
                    Phase::Waiting(condition::member(Role::Master, pod, event.as_ref()))
                }
            },
            (None, None) => {
                let hindrance = self
                    .refusal_to_create(&uid)
                    .await
                    .map(|why| format!("the master can't be created ({why})"));
                Phase::Waiting(Member { hindrance, ..Member::default() })
            }
        };
        let was_never_begun = job.annotations().contains_key(SUBMITTING);
        let is_abandoned = job.metadata.deletion_timestamp.is_some() || was_never_begun;
        Ok(Some(Snapshot {
            uid,
            phase,
            pods: pods.iter().filter_map(job_pod).collect(),
            is_abandoned,
        }))
    }

    /// Why the Job with `uid` gets no pod, if Kubernetes has said.
    pub(crate) async fn refusal_to_create(&self, uid: &str) -> Option<String> {
        let event = api::latest_event(&self.client, uid).await?;
        event
            .message
            .filter(|_| event.reason.as_deref() == Some("FailedCreate"))
            .map(|why| printable(&why))
    }

    pub(crate) async fn pods(&self) -> Result<Vec<Pod>> {
        Ok(api::call(self.api::<Pod>().list(&ListParams::default().labels(&self.name.selector())))
            .await?
            .items)
    }

    /// Deletes the Job with `uid`, and waits until its pods are gone. The job folder is not touched.
    pub async fn delete(&self, uid: &str) -> Result<()> {
        self.delete_named(&self.name.of(Role::Master), uid).await
    }

    pub(crate) async fn delete_named(&self, job: &str, uid: &str) -> Result<()> {
        let params = DeleteParams::background()
            .preconditions(Preconditions { uid: Some(uid.into()), resource_version: None });
        unless_gone(api::call(self.api::<Job>().delete(job, &params)).await)?;
        let start = Instant::now();
        while let Some(pod) = self.pods().await?.iter().find(|pod| is_pod_of(pod, uid)) {
            if condition::is_overdue(pod, Timestamp::now()) {
                self.remove_pod(&pod.name_any(), pod.uid()).await?;
            }
            if start.elapsed() > REMOVAL_WAIT {
                return Err(Error::failed(format!(
                    "the pod {} won't go; see `kubectl describe pod`",
                    pod.name_any()
                )));
            }
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }

    /// Removes the servers and workers that a dead master left.
    pub async fn sweep(&self, snapshot: &Snapshot) -> Result<()> {
        let left = snapshot.pods.iter().filter(|pod| pod.role != Role::Master);
        let removals = left.map(|pod| self.remove_pod(&pod.name, Some(pod.uid.clone())));
        futures_util::future::try_join_all(removals).await.map(drop)
    }

    async fn remove_pod(&self, name: &str, uid: Option<String>) -> Result<()> {
        let params = DeleteParams::default()
            .grace_period(0)
            .preconditions(Preconditions { uid, resource_version: None });
        unless_gone(api::call(self.api::<Pod>().delete(name, &params)).await)
    }

    /// The lines of a pod's log, each with its time. They end early if the connection does. `None` if
    /// the pod is gone, or never ran.
    pub async fn log(
        &self,
        pod: &str,
        follow: bool,
        tail: Option<usize>,
    ) -> Result<Option<impl Stream<Item = (String, String)> + use<>>> {
        let tail_lines = tail.map(|count| count.min(i64::MAX as usize) as i64);
        let params = LogParams {
            container: Some(CONTAINER.into()),
            follow,
            tail_lines,
            timestamps: true,
            ..Default::default()
        };
        let reader = match api::call(self.api::<Pod>().log_stream(pod, &params)).await {
            Err(refusal) if matches!(refusal.code(), Some(400 | 404)) => return Ok(None),
            opened => Box::pin(opened?),
        };
        let lines = futures_util::stream::unfold(reader, async |mut reader| {
            let mut bytes = Vec::new();
            reader.read_until(b'\n', &mut bytes).await.ok().filter(|&count| count > 0)?;
            Some((String::from_utf8_lossy(&bytes).trim_end().to_owned(), reader))
        });
        let timed = |line: String| {
            line.split_once(' ')
                .map_or((line.clone(), String::new()), |(time, text)| (time.into(), text.into()))
        };
        Ok(Some(lines.map(timed)))
    }
}

pub(crate) fn unless_gone<T>(outcome: Result<T, api::Refusal>) -> Result<()> {
    match outcome {
        Err(refusal) if !matches!(refusal.code(), Some(404 | 409)) => Err(refusal.into()),
        _ => Ok(()),
    }
}

fn job_pod(pod: &Pod) -> Option<JobPod> {
    let role = role_of(pod)?;
    let member = condition::member(role, pod, None);
    Some(JobPod {
        role,
        name: pod.name_any(),
        uid: pod.uid()?,
        member,
        has_ended: condition::has_ended(pod),
    })
}

/// The condition of a Job that has ended.
pub(crate) fn verdict(job: &Job) -> Option<&JobCondition> {
    let conditions = job.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions
        .filter(|condition| condition.status == "True")
        .find(|condition| ["Complete", "Failed"].contains(&condition.type_.as_str()))
}

/// How the job ended, if it has. `master` is its latest pod, which goes when its node does.
fn ending(job: &Job, master: Option<&Pod>) -> Option<(TerminationMessage, Option<Error>)> {
    let verdict = verdict(job);
    let end = master.and_then(condition::termination);
    let word: Option<TerminationMessage> = end
        .filter(|end| end.exit_code <= 3)
        .and_then(|end| serde_json::from_str(end.message.as_deref()?).ok());
    // A sidecar that a mesh has added keeps the pod running, and so the Job.
    let has_sidecar =
        master.and_then(|pod| pod.spec.as_ref()).is_some_and(|spec| spec.containers.len() > 1);
    let word = match (word, verdict) {
        (Some(word), _) if verdict.is_some() || has_sidecar => word,
        (_, None) => return None,
        (_, Some(verdict)) => {
            let why = master.map_or_else(
                || printable(verdict.message.as_deref().unwrap_or_default()),
                |pod| condition::exit(Role::Master, pod).description,
            );
            let (status, cause) = match (verdict.type_.as_str(), verdict.reason.as_deref()) {
                ("Complete", _) => (JobStatus::Succeeded, "succeeded".to_owned()),
                (_, Some("BackoffLimitExceeded")) => (
                    JobStatus::Failed,
                    format!("the master has used up --max-relaunches; the last time, {why}"),
                ),
                _ => (JobStatus::Failed, why),
            };
            TerminationMessage {
                summary: Summary { status, cause, ..Summary::default() },
                ..TerminationMessage::default()
            }
        }
    };
    let kind = match word.summary.status {
        JobStatus::Succeeded => None,
        JobStatus::Stopped => Some(ErrorKind::Stopped),
        JobStatus::Failed if end.is_some_and(|end| end.exit_code == 2) => Some(ErrorKind::Input),
        JobStatus::Failed => Some(ErrorKind::Failed),
    };
    let error = kind.map(|kind| Error { kind, message: printable(&word.summary.cause) });
    Some((word, error))
}
