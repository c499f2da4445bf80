//! The objects that start a job: the master's Job, its rights and its job spec. None holds a secret.

use gradhive_core::{Error, Result, Role, quoted};
use gradhive_launch::JobSpec;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{ConfigMap, PodTemplateSpec, ServiceAccount};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::rbac::v1::{self as rbac, RoleBinding};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::names::{JobName, is_dns_label};
use crate::spec::{pod_template, typed};

/// The ConfigMap's key.
const BRIEF: &str = "brief.json";
pub(crate) const BRIEF_VERSION: u32 = 1;

/// All that the master's pod is told.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Brief {
    pub format_version: u32,
    #[serde(rename = "order")]
    pub job_spec: JobSpec,
    pub ps: PodTemplateSpec,
    pub worker: PodTemplateSpec,
}

impl Brief {
    pub(crate) fn of(config: &ConfigMap) -> Result<Self> {
        let json = config.data.as_ref().and_then(|data| data.get(BRIEF));
        json.and_then(|json| serde_json::from_str::<Self>(json).ok())
            .filter(|brief| brief.format_version == BRIEF_VERSION)
            .ok_or_else(another_version)
    }
}

pub(crate) fn another_version() -> Error {
    Error::input(
        "the job was submitted by another version of gradhive; use one version for the command and the images",
    )
}

/// A job's objects, checked as far as they can be without a cluster.
#[derive(Clone, Debug)]
pub struct Manifests {
    pub(crate) brief: Brief,
    /// Absent if the master's template names an account of its own.
    pub(crate) account: Option<ServiceAccount>,
    pub(crate) role: rbac::Role,
    pub(crate) binding: RoleBinding,
    pub(crate) config: ConfigMap,
    /// Only with `--ps-replicas`.
    pub(crate) budget: Option<PodDisruptionBudget>,
    pub(crate) job: Job,
}

/// A disruption budget that lets all but one copy of a shard go. Kubernetes can't count the pods that no
/// workload of its own controls, so this must follow the number of `servers`.
pub(crate) fn least_servers(servers: u32, replicas: u32) -> serde_json::Value {
    json!({"minAvailable": (servers + 1).saturating_sub(replicas)})
}

impl Manifests {
    /// Reads the job spec's templates.
    pub fn new(job_spec: &JobSpec) -> Result<Self> {
        let (settings, name) = (&job_spec.settings, JobName::new(&job_spec.settings.job_name)?);
        if let Some(namespace) =
            settings.namespace.as_ref().filter(|namespace| !is_dns_label(namespace))
        {
            return Err(Error::input(format!(
                "--namespace {} is no namespace's name",
                quoted(namespace)
            )));
        }
        if job_spec.listen.tls_dir.is_some()
            || job_spec.listen.port != 0
            || !job_spec.listen.host.is_loopback()
        {
            return Err(Error::input(
                "on Kubernetes a job has its own certificates and addresses; drop --tls-dir, --host and --port",
            ));
        }
        settings.to_toml()?;
        let [master, ps, worker] = [Role::Master, Role::Server(0), Role::Worker(0)]
            .map(|role| pod_template(job_spec, &name, role));
        let (master, own) = (master?, name.of(Role::Master));
        let brief = Brief {
            format_version: BRIEF_VERSION,
            job_spec: job_spec.clone(),
            ps: ps?,
            worker: worker?,
        };
        let account = master
            .spec
            .as_ref()
            .and_then(|spec| spec.service_account_name.clone())
            .unwrap_or_default();
        let metadata =
            json!({"name": own, "namespace": settings.namespace, "labels": name.labels()});
        let rule = |resource: &str, verbs: &[&str]| json!({"apiGroups": [""], "resources": [resource], "verbs": verbs});
        let exits = |action: &str, codes: &[u8]| json!({"action": action, "onExitCodes": {"containerName": crate::names::CONTAINER, "operator": "In", "values": codes}});
        let mut rules = vec![
            rule("pods", &["create", "delete", "list", "watch"]),
            // Only they say why a volume isn't mounted.
            rule("events", &["list"]),
            rule("secrets", &["create"]),
            json!({"apiGroups": [""], "resources": ["secrets"], "verbs": ["get"], "resourceNames": [name.secret()]}),
            json!({"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get"], "resourceNames": [own]}),
        ];
        let budget = (settings.ps_replicas > 1).then(|| {
            rules.push(json!({"apiGroups": ["policy"], "resources": ["poddisruptionbudgets"], "verbs": ["patch"], "resourceNames": [own]}));
            let mut spec = least_servers(settings.num_ps_pods, settings.ps_replicas);
            spec["selector"] = json!({"matchLabels": name.server_labels()});
            typed(json!({"metadata": metadata, "spec": spec}))
        });
        Ok(Self {
            budget,
            account: (account == own).then(|| typed(json!({"metadata": metadata}))),
            role: typed(json!({"metadata": metadata, "rules": rules})),
            binding: typed(json!({
                "metadata": metadata,
                "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": own},
                "subjects": [{"kind": "ServiceAccount", "name": account}],
            })),
            config: typed(
                json!({"metadata": metadata, "immutable": true, "data": {BRIEF: json!(brief).to_string()}}),
            ),
            job: typed(json!({"metadata": metadata, "spec": {
                "backoffLimit": settings.max_relaunches.min(i32::MAX as u32),
                // Preemption uses up no attempt, and a master that has ended the job is not tried again.
                "podFailurePolicy": {"rules": [
                    exits("FailJob", &[2, 3]),
                    {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
                    exits("Ignore", &[130, 143]),
                    exits("FailJob", &[1]),
                ]},
                "template": master,
            }})),
            brief,
        })
    }

    /// For `kubectl apply`.
    pub fn to_yaml(&self) -> Result<String> {
        let account = self.account.iter().map(|account| json!(account));
        let budget = self.budget.iter().map(|budget| json!(budget));
        let all = account.chain(budget).chain([
            json!(self.role),
            json!(self.binding),
            json!(self.config),
            json!(self.job),
        ]);
        serde_saphyr::to_string_multiple(&Vec::from_iter(all))
            .map_err(|e| Error::failed(format!("can't write the manifests: {e}")))
    }
}
