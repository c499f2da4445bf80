//! The job that `status`, `scale`, `stop` and `logs` are given: a folder, or a name on Kubernetes.

use std::path::PathBuf;

use gradhive_core::{Error, ErrorKind, Result};
use gradhive_kube::{ClusterJob, JobName};
use gradhive_storage::{JobFolder, MasterContact};
use tokio::runtime::Runtime;

#[derive(Debug, clap::Args)]
pub struct TargetArgs {
    /// The job's folder, or its name on Kubernetes
    pub job: PathBuf,
    /// The Kubernetes namespace [default: the context's]
    #[arg(long, short, value_name = "NAME")]
    namespace: Option<String>,
    /// The kubeconfig's context [default: its current one]
    #[arg(long, value_name = "NAME")]
    kube_context: Option<String>,
}

pub enum Target {
    Folder(JobFolder),
    Cluster(ClusterJob),
}

impl TargetArgs {
    /// Finds the job, and returns a runtime to work with it in.
    pub fn resolve(&self) -> Result<(Target, Runtime)> {
        let runtime = gradhive_process::runtime(0)?;
        Ok((runtime.block_on(self.find())?, runtime))
    }

    async fn find(&self) -> Result<Target> {
        let (name, context) = (self.job.to_string_lossy(), self.kube_context.as_deref());
        if self.namespace.is_some() || context.is_some() {
            let job =
                ClusterJob::new(JobName::new(&name)?, context, self.namespace.as_deref()).await?;
            return Ok(Target::Cluster(job));
        }
        let not_a_folder = match crate::remote::job_folder(&self.job) {
            Ok(folder) => {
                return Ok(running_on_cluster(folder.contact()?)
                    .await
                    .map_or(Target::Folder(folder), Target::Cluster));
            }
            // It may be a job's folder, so a Kubernetes job of the same name must not stand in for it.
            Err(error) if error.kind == ErrorKind::Failed => return Err(error),
            Err(error) => error,
        };
        let Ok(job) = async { ClusterJob::new(JobName::new(&name)?, None, None).await }.await
        else {
            return Err(not_a_folder);
        };
        match job.look().await {
            Ok(Some(_)) => Ok(Target::Cluster(job)),
            Ok(None) => Err(Error::input(format!(
                "{not_a_folder}. Nor has the namespace {} such a job; give its --namespace",
                job.namespace()
            ))),
            Err(error) => {
                Err(Error::input(format!("{not_a_folder}. As for a Kubernetes job: {error}")))
            }
        }
    }
}

/// The Job whose master left `contact`, if this kubeconfig leads to it.
async fn running_on_cluster(contact: Option<MasterContact>) -> Option<ClusterJob> {
    let held = contact?.kubernetes?;
    let job =
        ClusterJob::new(JobName::new(&held.name).ok()?, None, Some(&held.namespace)).await.ok()?;
    (job.look().await.ok()??.uid == held.uid).then_some(job)
}
