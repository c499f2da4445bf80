//! What a job's objects are called and labelled.

use std::collections::BTreeMap;

use gradhive_core::{Error, Result, Role, quoted};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::ResourceExt;

pub(crate) const JOB_LABEL: &str = "gradhive/job";
const ROLE_LABEL: &str = "gradhive/role";
const INDEX_LABEL: &str = "gradhive/index";
/// Tells a Job's pods from those of an earlier one with its name.
pub(crate) const UID_LABEL: &str = "gradhive/job-uid";
/// Annotates a Job until all that it needs has been created.
pub(crate) const SUBMITTING: &str = "gradhive/submitting";
/// Tells the master its job's name, by which it finds its ConfigMap.
pub(crate) const NAME_VARIABLE: &str = "GRADHIVE_KUBERNETES_NAME";
/// The container that runs the role.
pub(crate) const CONTAINER: &str = "gradhive";
/// Kubernetes keeps this file in the pod's status when the container ends.
pub(crate) const TERMINATION_LOG: &str = "/dev/termination-log";
pub(crate) const MASTER_PORT: u16 = 7000;
pub(crate) const SERVER_PORT: u16 = 7001;
/// A pod's name is its host's, which may have 63 characters with `-worker-4095`.
const MAX_NAME_CHARS: usize = 50;

/// Selects the pods of the Job that has this UID.
pub(crate) fn uid_selector(job_uid: &str) -> String {
    format!("{UID_LABEL}={job_uid}")
}

/// A name that the names of a job's objects can begin with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JobName(String);

pub(crate) fn is_dns_label(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    (1..=63).contains(&text.len()) && text.chars().all(is_plain) && text.trim_matches('-') == text
}

impl JobName {
    /// Refuses what Kubernetes would.
    pub fn new(name: &str) -> Result<Self> {
        if is_dns_label(name) && name.len() <= MAX_NAME_CHARS {
            return Ok(Self(name.to_owned()));
        }
        Err(Error::input(format!(
            "{} can't name a Kubernetes job; give a --job-name of up to {MAX_NAME_CHARS} lower-case letters, digits and inner hyphens",
            quoted(name)
        )))
    }

    /// Of a pod. The master's is that of the Job, which adds a suffix, and of the objects that the Job needs.
    pub(crate) fn of(&self, role: Role) -> String {
        format!("{}-{}", self.0, role.name())
    }

    pub(crate) fn secret(&self) -> String {
        format!("{}-credentials", self.0)
    }

    pub(crate) fn labels(&self) -> BTreeMap<String, String> {
        [("app.kubernetes.io/name", "gradhive"), (JOB_LABEL, &self.0)]
            .map(|(key, value)| (key.into(), value.into()))
            .into()
    }

    pub(crate) fn pod_labels(&self, role: Role) -> BTreeMap<String, String> {
        let (kind, id) = role.parts();
        let own = [(ROLE_LABEL.into(), kind.into()), (INDEX_LABEL.into(), id.to_string())];
        self.labels().into_iter().chain(own).collect()
    }

    /// What the pods of all the job's servers have.
    pub(crate) fn server_labels(&self) -> BTreeMap<String, String> {
        let mut labels = self.pod_labels(Role::Server(0));
        labels.remove(INDEX_LABEL);
        labels
    }

    pub(crate) fn selector(&self) -> String {
        format!("{JOB_LABEL}={}", self.0)
    }

    /// Whether gradhive made the object, for a job of this name.
    pub(crate) fn owns(&self, object: &ObjectMeta) -> bool {
        object.labels.as_ref().is_some_and(|labels| labels.get(JOB_LABEL) == Some(&self.0))
    }

    pub(crate) fn owner(&self, job_uid: &str) -> OwnerReference {
        OwnerReference {
            api_version: "batch/v1".into(),
            kind: "Job".into(),
            name: self.of(Role::Master),
            uid: job_uid.into(),
            ..Default::default()
        }
    }
}

impl std::fmt::Display for JobName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

pub(crate) fn is_owned_by(object: &ObjectMeta, job_uid: &str) -> bool {
    object.owner_references.iter().flatten().any(|owner| owner.uid == job_uid)
}

/// Whether it is the master's, a server's or a worker's pod of the Job with this UID.
pub(crate) fn is_pod_of(pod: &Pod, job_uid: &str) -> bool {
    is_owned_by(&pod.metadata, job_uid)
        || pod.labels().get(UID_LABEL).is_some_and(|uid| uid == job_uid)
}

pub(crate) fn role_of(pod: &Pod) -> Option<Role> {
    match pod.labels().get(ROLE_LABEL)?.as_str() {
        "master" => Some(Role::Master),
        kind => Role::from_name(&format!("{kind}-{}", pod.labels().get(INDEX_LABEL)?)),
    }
}
