//! A master in its pod: what it is given, and what it leaves for commands outside.

use std::net::SocketAddr;
use std::time::{Duration, Instant, SystemTime};

use gradhive_core::{Error, Result, Role, printable};
use gradhive_launch::JobSpec;
use gradhive_process::pod::OwnPod;
use gradhive_process::{JsonLine, TimeoutArgs, say};
use gradhive_rpc::Token;
use gradhive_storage::{JobFolder, JobStatus, KubernetesJob, Summary};
use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{ListParams, Patch, PatchParams, PostParams};
use kube::{Api, Client, Resource, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tonic::transport::server::TcpIncoming;

use crate::api::{self, Refusal};
use crate::manifests::{Brief, another_version, least_servers};
use crate::names::{
    JobName, MASTER_PORT, NAME_VARIABLE, TERMINATION_LOG, is_owned_by, uid_selector,
};
use crate::{secret, spec};

/// Kubernetes keeps only so many bytes of [`TERMINATION_LOG`].
const LAST_WORD_BYTES: usize = 4096;
const EVENT_PREFIX: &str = "event: ";
/// Rights take a moment to reach every API server, and an earlier Job's Secret to be collected.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(10);

/// The pod that this master is in.
#[derive(Clone)]
pub struct MasterPod {
    pub(crate) own: OwnPod,
    pub(crate) client: Client,
    name: JobName,
    brief: Brief,
    token: Token,
    /// Of the servers' and workers' pods. `kubectl drain` refuses a pod that has no controller, and the
    /// Job's own would disown pods that it didn't make. So it is the Secret, which goes when the Job does.
    controller: Option<OwnerReference>,
    /// An earlier master's pods.
    pub(crate) found: Vec<Pod>,
}

/// Repeats `attempt` for as long as it may come to work.
async fn persist<T>(timeout: Duration, attempt: impl AsyncFn() -> Result<T, Refusal>) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt().await {
            Err(refusal)
                if start.elapsed()
                    < if refusal.is_transient() { timeout } else { REFUSAL_TIMEOUT } =>
            {
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
            outcome => return outcome.map_err(|refusal| Error::from(refusal).within("the master")),
        }
    }
}

/// Asks the API server, since a volume comes from the node's cache, which may still hold the ConfigMap of
/// an earlier job with this name. The master would then train with that job's settings.
async fn read_brief(client: &Client, name: &JobName) -> Result<Brief> {
    let (all, name) = (Api::<ConfigMap>::default_namespaced(client.clone()), name.of(Role::Master));
    let timeout = TimeoutArgs::default().connect_timeout.0;
    Brief::of(&persist(timeout, async || api::call(all.get(&name)).await).await?)
}

impl MasterPod {
    /// Reads the job spec, gets or makes the job's Secret, and finds the pods that there are.
    pub async fn enter(own: OwnPod) -> Result<(Self, JobSpec)> {
        let name = JobName::new(&std::env::var(NAME_VARIABLE).map_err(|_| another_version())?)?;
        let client = api::connect_from_pod()?;
        let brief = read_brief(&client, &name).await?;
        let job_spec = JobSpec { began: SystemTime::now(), ..brief.job_spec.clone() };
        let (secrets, timeout) = (
            Api::<Secret>::default_namespaced(client.clone()),
            job_spec.timeouts.connect_timeout.0,
        );
        let fresh = secret::generate(&name, &own.job_uid, !job_spec.listen.allow_plaintext)?;
        let kept =
            persist(timeout, async || match api::call(secrets.get_opt(&name.secret())).await? {
                Some(found) if is_owned_by(&found.metadata, &own.job_uid) => Ok(found),
                _ => api::call(secrets.create(&PostParams::default(), &fresh)).await,
            });
        let kept = kept.await?;
        let (token, controller) = (secret::token(&kept)?, kept.controller_owner_ref(&()));
        let (all, own_pods) = (
            Api::<Pod>::default_namespaced(client.clone()),
            ListParams::default().labels(&uid_selector(&own.job_uid)),
        );
        let found = persist(timeout, async || api::call(all.list(&own_pods)).await).await?.items;
        Ok((Self { own, client, name, brief, token, controller, found }, job_spec))
    }

    /// Makes `job_spec` a successor's, if the folder's last master was this Job's. Kubernetes has given
    /// that one up, so it isn't waited for.
    pub fn succeed(&self, job_spec: &mut JobSpec) -> Result<()> {
        let folder = job_spec.folder();
        let last = folder.contact()?.and_then(|contact| contact.kubernetes);
        if let Some(job) = last.as_ref().filter(|job| job.uid == self.own.job_uid) {
            (job_spec.began, job_spec.predecessor) =
                (job.began, Some("the master's pod was lost".to_owned()));
        }
        // The same goes for the master of a Job that this one has replaced.
        if last.is_some_and(|job| {
            job.name == self.name.to_string() && job.namespace == self.client.default_namespace()
        }) {
            job_spec.supersedes = folder.generations().held()?;
        }
        Ok(())
    }

    /// Of its Job.
    pub fn job_uid(&self) -> &str {
        &self.own.job_uid
    }

    /// Binds the master's port, and returns the address at which other pods reach it.
    pub fn listen(&self) -> Result<(TcpIncoming, SocketAddr)> {
        let (incoming, _) =
            gradhive_rpc::listen(SocketAddr::new(self.own.any_address(), MASTER_PORT))?;
        Ok((incoming, SocketAddr::new(self.own.ip, MASTER_PORT)))
    }

    /// For `master.json`.
    pub fn job(&self, began: SystemTime) -> KubernetesJob {
        let namespace = self.client.default_namespace().to_owned();
        KubernetesJob {
            namespace,
            name: self.name.to_string(),
            uid: self.own.job_uid.clone(),
            began,
        }
    }

    /// The job's token and certificates.
    pub fn token(&self) -> Token {
        self.token.clone()
    }

    pub(crate) fn silence(&self) -> Duration {
        self.brief.job_spec.timeouts.silence_timeout.0
    }

    /// Fits the job's disruption budget, if it has one, to so many `servers`. It tries until that works.
    pub(crate) async fn fit_budget(self, servers: u32) {
        let (replicas, name) =
            (self.brief.job_spec.settings.ps_replicas, self.name.of(Role::Master));
        let patch = Patch::Merge(json!({"spec": least_servers(servers, replicas)}));
        let all = Api::<PodDisruptionBudget>::default_namespaced(self.client);
        while replicas > 1
            && let Err(refusal) = api::call(all.patch(&name, &PatchParams::default(), &patch)).await
            && refusal.code() != Some(404)
        {
            tracing::warn!("can't change the disruption budget {name}. {refusal}");
            tokio::time::sleep(REFUSAL_TIMEOUT).await;
        }
    }

    pub(crate) fn pod_of(&self, role: Role) -> Pod {
        let template =
            if matches!(role, Role::Server(_)) { &self.brief.ps } else { &self.brief.worker };
        let mut pod =
            spec::pod(template, (&self.brief.job_spec, &self.name, &self.own.job_uid), role);
        pod.owner_references_mut().extend(self.controller.clone());
        pod
    }
}

/// Puts an event in the pod's log, where `gradhive train` finds it.
pub fn print_event(message: &str) {
    match gradhive_process::logs_json() {
        true => say(message),
        false => message.lines().for_each(|line| say(&format!("{EVENT_PREFIX}{line}"))),
    }
}

/// The event in a line of the master's log, if it has one.
pub fn event_of(line: &str) -> Option<String> {
    match JsonLine::parse(line) {
        Some(json) => json.event.then(|| printable(&json.message)),
        None => line.strip_prefix(EVENT_PREFIX).map(printable),
    }
}

/// How a job ended, for those who can't read its folder.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TerminationMessage {
    /// Without its recoveries.
    pub summary: Summary,
    /// How many there were.
    pub recoveries: u64,
    /// Over all epochs.
    pub records_total: u64,
    /// Of the latest checkpoint.
    pub checkpoint_version: Option<u64>,
}

impl TerminationMessage {
    fn to_json(&self) -> Vec<u8> {
        let mut word = self.clone();
        if serde_json::to_vec(&word).unwrap_or_default().len() > LAST_WORD_BYTES {
            (word.summary.skew, word.summary.baselines) = Default::default();
        }
        loop {
            let json = serde_json::to_vec(&word).unwrap_or_default();
            let Summary { metrics, cause, .. } = &mut word.summary;
            if json.len() <= LAST_WORD_BYTES
                || (metrics.pop_last().is_none() && cause.pop().is_none())
            {
                return json;
            }
        }
    }
}

/// Leaves the [`TerminationMessage`] of a master that ends with `error`, or with none. If the folder can't
/// be read, the word has only the status and the cause, and that error is returned.
pub fn write_termination_message(error: Option<&Error>, folder: Option<&JobFolder>) -> Result<()> {
    let read = |folder: &JobFolder| {
        let (summary, total) = (folder.summary()?, gradhive_launch::records_total(folder)?);
        Ok((summary.unwrap_or_default(), total, folder.checkpoints().latest_version()?))
    };
    let found: Result<_> = folder.map_or_else(|| Ok(Default::default()), read);
    let (mut summary, records_total, checkpoint_version) = found.clone().unwrap_or_default();
    // The folder's may be that of a job which this one was refused for.
    if let Some(error) = error.filter(|error| error.message != summary.cause) {
        summary = Summary { cause: printable(&error.message), ..Summary::default() };
    }
    summary.status = error.map_or(JobStatus::Succeeded, JobStatus::of);
    summary.table_rows.clear();
    summary.table_waiting_ids.clear();
    let word = TerminationMessage {
        recoveries: std::mem::take(&mut summary.recoveries).len() as u64,
        records_total,
        checkpoint_version,
        summary,
    };
    // Without it, the exit status and the end of the log remain.
    let _ = std::fs::write(TERMINATION_LOG, word.to_json());
    found.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_last_word_is_cut_to_fit_and_stays_json() {
        let metrics = (0..300).map(|n| (format!("label{n}/auc"), 0.5)).collect();
        let summary = Summary { cause: "é".repeat(2000), metrics, ..Summary::default() };
        let json = TerminationMessage { summary, ..TerminationMessage::default() }.to_json();
        assert!(json.len() <= LAST_WORD_BYTES);
        assert!(
            serde_json::from_slice::<TerminationMessage>(&json).unwrap().summary.cause.len() > 3000
        );
    }
}
