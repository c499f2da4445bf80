//! Calls whichever master a Job has now.

use std::time::Duration;

use gradhive_core::{Error, ErrorKind, Result};
use gradhive_kube::{ClusterJob, Phase, Snapshot, Tunnel};
use gradhive_rpc::proto::{ProgressRequest, ProgressResponse};
use gradhive_rpc::{CallError, MasterClient};

/// The cluster may be on another continent.
const DEADLINE: Duration = Duration::from_secs(5);

pub async fn existing(job: &ClusterJob) -> Result<Snapshot> {
    job.look().await?.ok_or_else(|| {
        Error::input(format!(
            "the namespace {} has no job called {}; check --namespace, and leave out the `-master` of its Job",
            job.namespace(),
            job.name()
        ))
    })
}

/// Kept while it answers.
#[derive(Default)]
pub struct Link(Option<Tunnel>);

impl Link {
    /// Opens it, if a master runs. Fails only if trying again won't help.
    pub async fn open(&mut self, job: &ClusterJob, snapshot: &Snapshot) -> Result<()> {
        if let (None, Phase::Running(pod)) = (&self.0, &snapshot.phase) {
            match job.tunnel(pod).await {
                Err(error) if error.kind == ErrorKind::Input => return Err(error),
                opened => self.0 = opened.ok(),
            }
        }
        Ok(())
    }

    /// Makes one attempt. `None` if no master answered.
    pub async fn call<T, F>(
        &mut self,
        attempt: impl FnMut(MasterClient) -> F,
    ) -> Option<Result<T, CallError>>
    where
        F: Future<Output = Result<tonic::Response<T>, tonic::Status>>,
    {
        self.call_within(DEADLINE, attempt).await
    }

    /// The same, for a call that may take until `deadline`.
    pub async fn call_within<T, F>(
        &mut self,
        deadline: Duration,
        attempt: impl FnMut(MasterClient) -> F,
    ) -> Option<Result<T, CallError>>
    where
        F: Future<Output = Result<tonic::Response<T>, tonic::Status>>,
    {
        let tunnel = self.0.take()?;
        let answer = tunnel.master.call(deadline, attempt).await.map(tonic::Response::into_inner);
        answer.as_ref().map_or_else(CallError::code, |_| Some(tonic::Code::Ok))?;
        self.0 = Some(tunnel);
        Some(answer)
    }

    pub async fn progress(&mut self) -> Option<ProgressResponse> {
        self.call(|mut client| async move { client.progress(ProgressRequest {}).await }).await?.ok()
    }
}
