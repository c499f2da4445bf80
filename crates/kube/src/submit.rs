//! Submits a job, so that it either starts whole or leaves nothing.

use std::fmt::Debug;

use gradhive_core::{Error, Result, Role};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams};
use kube::{Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::manifests::Brief;
use crate::names::SUBMITTING;
use crate::outside::unless_gone;
use crate::{ClusterJob, Manifests, Phase, api, spec};

/// The Job that a command follows.
#[derive(Clone, Debug)]
pub struct Submission {
    /// Of the Job.
    pub uid: String,
    /// Whether it was running already.
    pub was_running: bool,
}

impl ClusterJob {
    /// Starts the job, unless it runs. A Job of this name that has ended is replaced: the new master
    /// sees in the folder what is left to do.
    pub async fn submit(&self, manifests: &Manifests) -> Result<Submission> {
        match self.look().await? {
            Some(found) if found.is_abandoned || matches!(found.phase, Phase::Ended(..)) => {
                self.delete(&found.uid).await?
            }
            Some(found) => {
                return self
                    .check_same(manifests)
                    .await
                    .map(|()| Submission { uid: found.uid, was_running: true });
            }
            None => {}
        }
        let uid = self.create_suspended(&manifests.job).await?;
        if let Err(error) = self.complete(manifests, &uid).await {
            // The first error is the one to report.
            let _ = self.delete(&uid).await;
            return Err(error);
        }
        Ok(Submission { uid, was_running: false })
    }

    /// Suspended, since the rest needs its UID and its pods need the rest. Returns the UID.
    pub(crate) async fn create_suspended(&self, job: &Job) -> Result<String> {
        let mut job = job.clone();
        job.spec.get_or_insert_default().suspend = Some(true);
        job.annotations_mut().insert(SUBMITTING.into(), "true".into());
        Ok(api::create(&self.api(), &PostParams::default(), &job).await?.uid().unwrap_or_default())
    }

    pub(crate) async fn resume(&self, job: &str) -> Result<()> {
        let resume = Patch::Merge(
            json!({"metadata": {"annotations": {SUBMITTING: null}}, "spec": {"suspend": false}}),
        );
        api::call(self.api::<Job>().patch(job, &PatchParams::default(), &resume)).await?;
        Ok(())
    }

    async fn complete(&self, manifests: &Manifests, uid: &str) -> Result<()> {
        let name = self.name.of(Role::Master);
        if let Some(account) = &manifests.account {
            self.create_owned(account, (&name, uid)).await?;
        }
        self.create_owned(&manifests.role, (&name, uid)).await?;
        self.create_owned(&manifests.binding, (&name, uid)).await?;
        self.create_owned(&manifests.config, (&name, uid)).await?;
        if let Some(budget) = &manifests.budget {
            self.create_owned(budget, (&name, uid)).await?;
        }
        self.rehearse(manifests, uid).await?;
        self.resume(&name).await
    }

    pub(crate) async fn create_owned<K>(
        &self,
        object: &K,
        (job, job_uid): (&str, &str),
    ) -> Result<()>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>
            + Clone
            + Debug
            + Serialize
            + DeserializeOwned,
    {
        let (all, mut object, name) = (self.api::<K>(), object.clone(), object.name_any());
        object.meta_mut().owner_references =
            Some(vec![OwnerReference { name: job.to_owned(), ..self.name.owner(job_uid) }]);
        // An earlier Job's may not have been collected yet.
        if let Some(found) = api::call(all.get_opt(&name)).await? {
            if !self.name.owns(found.meta()) {
                return Err(Error::input(format!(
                    "the {} {name} is not gradhive's; choose another --job-name",
                    K::kind(&())
                )));
            }
            unless_gone(api::call(all.delete(&name, &DeleteParams::default())).await)?;
        }
        api::create(&all, &PostParams::default(), &object).await?;
        Ok(())
    }

    /// Has Kubernetes judge each role's pod without creating it, for quotas, policies and templates.
    async fn rehearse(&self, manifests: &Manifests, uid: &str) -> Result<()> {
        let (brief, master) =
            (&manifests.brief, manifests.job.spec.clone().unwrap_or_default().template);
        for (role, template) in [
            (Role::Master, &master),
            (Role::Server(0), &brief.ps),
            (Role::Worker(0), &brief.worker),
        ] {
            if matches!(role, Role::Server(_)) && brief.job_spec.settings.is_allreduce() {
                continue;
            }
            let mut pod = spec::pod(template, (&brief.job_spec, &self.name, uid), role);
            pod.metadata.generate_name = pod.metadata.name.take().map(|name| name + "-");
            let dry_run = PostParams { dry_run: true, ..Default::default() };
            api::create(&self.api(), &dry_run, &pod)
                .await
                .map_err(|refusal| Error::from(refusal).within(format!("the pod of {role}")))?;
        }
        Ok(())
    }

    /// Refuses to follow a running job that is another.
    async fn check_same(&self, manifests: &Manifests) -> Result<()> {
        let config = api::call(self.api::<ConfigMap>().get(&self.name.of(Role::Master))).await?;
        let mut running = Brief::of(&config)?.job_spec.settings;
        let mut given = manifests.brief.job_spec.settings.clone();
        // Its master may have taken the lanes from the folder, so only those that both name are compared.
        if running.grads_to_wait.is_none() || given.grads_to_wait.is_none() {
            (running.grads_to_wait, given.grads_to_wait) = (None, None);
        }
        let mut differences = given.differences_from(&running);
        differences.extend(
            given.is_longer_than(&running).then(|| "it has fewer epochs or steps".to_owned()),
        );
        let folder = running.job_dir.as_ref().filter(|_| running.job_dir != given.job_dir);
        differences.extend(folder.map(|folder| format!("its job_dir is {}", folder.display())));
        if differences.is_empty() {
            return Ok(());
        }
        Err(Error::input(format!(
            "another job called {} is running in {}: {}; choose another --job-name, or end it with `gradhive stop`",
            self.name,
            self.namespace(),
            differences.join("; ")
        )))
    }
}
