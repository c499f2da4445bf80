//! The pods of `gradhive run`: an indexed Job of `gradhive join`s, which meet at the first pod's name.

use std::time::Duration;

use gradhive_core::settings::Settings;
use gradhive_core::{Error, Exit, Result, Role, Stage};
use gradhive_process::TOKEN_VARIABLE;
use k8s_openapi::DeepMerge;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Pod, Service};
use kube::ResourceExt;
use kube::api::PostParams;
use serde_json::json;

use crate::names::{CONTAINER, JobName, MASTER_PORT, is_owned_by};
use crate::spec::{self, MOUNT, literal, typed};
use crate::{ClusterJob, JobPod, api, condition, secret};

const INDEX: &str = "batch.kubernetes.io/job-completion-index";
const SHARED_MEMORY: &str = "gradhive-shm";
/// A Job whose command was killed is kept so long, for its logs.
const KEPT_S: u32 = 86_400;

/// A run's objects, but for its Secret.
#[derive(Clone, Debug)]
pub struct Copies {
    job: Job,
    service: Service,
    has_tls: bool,
}

/// One of a run's pods. Its role is that of the worker with its index.
#[derive(Clone, Debug)]
pub struct CopyPod {
    /// How far it is.
    pub pod: JobPod,
    /// How it ended, or that it is being deleted.
    pub exit: Option<Exit>,
}

/// A run's Job and pods at one time.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct CopiesState {
    pub pods: Vec<CopyPod>,
    /// Why some pods have not been created.
    pub hindrance: Option<String>,
    pub has_ended: bool,
    pub has_succeeded: bool,
}

/// Of the Job, the Service and the Secret.
fn object_name(name: &JobName) -> String {
    format!("{name}-copies")
}

impl Copies {
    /// `count` pods with the worker's Kubernetes flags in `settings`. `words` end each one's `gradhive join`.
    pub fn new(
        settings: &Settings,
        count: u32,
        words: &[String],
        has_tls: bool,
        grace: Duration,
    ) -> Result<Self> {
        let name = JobName::new(&settings.job_name)?;
        let own = object_name(&name);
        let field = |variable, path: &str| json!({"name": variable, "valueFrom": {"fieldRef": {"fieldPath": path}}});
        let flags = [
            format!("--master-addr={own}-0.{own}:{MASTER_PORT}"),
            "--rank=$(GRADHIVE_POD_INDEX)".to_owned(),
            "--advertise-addr=$(GRADHIVE_POD_IP)".to_owned(),
            if has_tls { format!("--tls-dir={MOUNT}") } else { "--allow-plaintext".to_owned() },
        ];
        let mut pod = spec::restricted();
        // A container has only 64 MB of shared memory of its own, which a DataLoader or NCCL soon fills.
        pod.merge_from(typed(json!({"spec": {
            "terminationGracePeriodSeconds": grace.as_secs(),
            "volumes": [{"name": SHARED_MEMORY, "emptyDir": {"medium": "Memory"}}],
            "containers": [{
                "name": CONTAINER,
                "volumeMounts": [{"name": SHARED_MEMORY, "mountPath": "/dev/shm"}],
            }],
        }})));
        let mut pod = spec::customised(pod, settings, Role::Worker(0))?;
        pod.merge_from(typed(json!({
            "metadata": {"labels": name.labels()},
            "spec": {
                "restartPolicy": "Never",
                "subdomain": own,
                "volumes": [{"name": CONTAINER, "secret": {"secretName": own}}],
                "containers": [{
                    "name": CONTAINER,
                    "command": ["gradhive", "join"],
                    "args": Vec::from_iter(flags.into_iter().chain(words.iter().map(|word| literal(word)))),
                    "env": [
                        field("GRADHIVE_POD_INDEX", &format!("metadata.annotations['{INDEX}']")),
                        field("GRADHIVE_POD_IP", "status.podIP"),
                        {"name": TOKEN_VARIABLE, "valueFrom": {"secretKeyRef": {"name": own, "key": secret::TOKEN_KEY}}},
                    ],
                    "volumeMounts": [{"name": CONTAINER, "mountPath": MOUNT, "readOnly": true}],
                }],
            },
        })));
        spec::check(&pod, settings.job_dir.as_deref(), Role::Worker(0))?;
        let metadata = json!({"name": own, "labels": name.labels()});
        Ok(Self {
            job: typed(json!({"metadata": metadata, "spec": {
                "completionMode": "Indexed",
                "completions": count,
                "parallelism": count,
                // With a limit for the whole Job, the first failure would delete the pods that can say why.
                "backoffLimitPerIndex": 0,
                "ttlSecondsAfterFinished": KEPT_S,
                "template": pod,
            }})),
            service: typed(json!({"metadata": metadata, "spec": {
                "clusterIP": "None",
                "publishNotReadyAddresses": true,
                "selector": {"batch.kubernetes.io/job-name": own},
            }})),
            has_tls,
        })
    }
}

impl ClusterJob {
    /// Starts the pods, or leaves nothing. Returns the Job's UID.
    pub async fn submit_copies(&self, copies: &Copies) -> Result<String> {
        let name = object_name(&self.name);
        if let Some(found) = api::call(self.api::<Job>().get_opt(&name)).await? {
            if !self.name.owns(&found.metadata) || verdict(&found).is_none() {
                return Err(Error::input(format!(
                    "the namespace {} has a Job called {name}; choose another --job-name, or end it with `kubectl delete job {name}`",
                    self.namespace()
                )));
            }
            self.delete_copies(&found.uid().unwrap_or_default()).await?;
        }
        let uid = self.create_suspended(&copies.job).await?;
        let rest = async {
            let mut secret = secret::generate(&self.name, &uid, copies.has_tls)?;
            secret.metadata.name = Some(name.clone());
            self.create_owned(&secret, (&name, &uid)).await?;
            self.create_owned(&copies.service, (&name, &uid)).await?;
            let template = copies.job.spec.clone().unwrap_or_default().template;
            let mut pod = Pod {
                metadata: template.metadata.unwrap_or_default(),
                spec: template.spec,
                status: None,
            };
            pod.metadata.generate_name = Some(format!("{name}-"));
            let dry_run = PostParams { dry_run: true, ..Default::default() };
            api::create(&self.api(), &dry_run, &pod).await?;
            self.resume(&name).await
        };
        if let Err(error) = rest.await {
            // The first error is the one to report.
            let _ = self.delete_copies(&uid).await;
            return Err(error);
        }
        Ok(uid)
    }

    /// `None` if the Job with `uid` is gone.
    pub async fn look_at_copies(&self, uid: &str) -> Result<Option<CopiesState>> {
        let job = api::call(self.api::<Job>().get_opt(&object_name(&self.name))).await?;
        let Some(job) = job.filter(|job| job.uid().as_deref() == Some(uid)) else {
            return Ok(None);
        };
        let (mut pods, mut has_asked) = (Vec::new(), false);
        for pod in self.pods().await?.iter().filter(|pod| is_owned_by(&pod.metadata, uid)) {
            let role = Role::Worker(
                pod.annotations().get(INDEX).and_then(|index| index.parse().ok()).unwrap_or(0),
            );
            let (has_ended, uid, mut member) = (
                condition::has_ended(pod),
                pod.uid().unwrap_or_default(),
                condition::member(role, pod, None),
            );
            // Only events say why a pod that has a node doesn't start. One pod speaks for all.
            if member.stage == Stage::Starting
                && !has_ended
                && !std::mem::replace(&mut has_asked, true)
            {
                member = condition::member(
                    role,
                    pod,
                    api::latest_event(&self.client, &uid).await.as_ref(),
                );
            }
            let exit = (has_ended || pod.metadata.deletion_timestamp.is_some())
                .then(|| condition::exit(role, pod));
            pods.push(CopyPod {
                pod: JobPod { role, name: pod.name_any(), uid, member, has_ended },
                exit,
            });
        }
        let wanted = job.spec.as_ref().and_then(|spec| spec.completions).unwrap_or(0);
        let refusal =
            if pods.len() < wanted as usize { self.refusal_to_create(uid).await } else { None };
        Ok(Some(CopiesState {
            pods,
            hindrance: refusal.map(|why| format!("a pod can't be created ({why})")),
            has_ended: verdict(&job).is_some(),
            has_succeeded: verdict(&job) == Some("Complete"),
        }))
    }

    /// Deletes the Job with `uid` and all that it owns, and waits until its pods are gone.
    pub async fn delete_copies(&self, uid: &str) -> Result<()> {
        self.delete_named(&object_name(&self.name), uid).await
    }
}

fn verdict(job: &Job) -> Option<&str> {
    crate::outside::verdict(job).map(|condition| condition.type_.as_str())
}
