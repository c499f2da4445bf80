//! Calls whichever master a job folder has now.

use std::path::Path;
use std::time::Duration;

use gradhive_core::{Error, Result};
use gradhive_monitor::Details;
use gradhive_rpc::proto::{DetailsRequest, ProgressRequest, ProgressResponse, StopRequest};
use gradhive_rpc::{CallError, MasterClient, Peer, Tls, Token};
use gradhive_storage::JobFolder;

pub const DEADLINE: Duration = Duration::from_secs(1);
/// A master that has died may be missing for this long before another is started.
pub const RELAUNCH_WAIT: Duration = Duration::from_secs(2);

/// The job that a command's argument names.
pub fn job_folder(path: &Path) -> Result<JobFolder> {
    let folder =
        JobFolder::new(&gradhive_core::paths::anchored(&gradhive_launch::working_dir()?, path));
    match folder.is_job() {
        Ok(true) => Ok(folder),
        Err(error) if path.join(".gradhive").exists() || gradhive_core::paths::is_remote(path) => {
            Err(error)
        }
        _ => Err(Error::input(format!(
            "{} is not a job folder; name a job's --job-dir",
            path.display()
        ))),
    }
}

/// Fails if a running master's certificates can't be read, so that it doesn't pass for silent.
pub fn check_certificates(folder: &JobFolder) -> Result<()> {
    let tls_dir =
        folder.contact().and_then(|contact| contact.tls_dir).filter(|_| folder.is_running());
    tls_dir.map_or(Ok(()), |tls_dir| Tls::read(&tls_dir).map(drop))
}

/// Also refuses a folder whose master is in a pod, which only Kubernetes can reach or replace.
pub fn check_reach(folder: &JobFolder) -> Result<()> {
    check_certificates(folder)?;
    match folder.contact().and_then(|contact| contact.kubernetes).filter(|_| folder.is_running()) {
        Some(job) => Err(Error::input(format!(
            "{} is running on Kubernetes; with its cluster's kubeconfig, name it as `{} --namespace {}`",
            folder.path().display(),
            gradhive_core::printable(&job.name),
            gradhive_core::printable(&job.namespace)
        ))),
        None => Ok(()),
    }
}

/// The job's token, until it has succeeded.
pub fn secret(folder: &JobFolder) -> Option<String> {
    folder.token().or_else(gradhive_launch::token_from_env)
}

/// What opens the page of the folder's master.
pub fn page_address(folder: &JobFolder) -> Option<String> {
    let addr = folder.contact().filter(|contact| contact.kubernetes.is_none())?.dashboard?;
    Some(gradhive_monitor::page::address(addr, &Token::new(&secret(folder)?).ok()?))
}

/// Asks a master for its details.
pub async fn ask_details(
    mut client: MasterClient,
    history: bool,
) -> Result<tonic::Response<Details>, tonic::Status> {
    let answer = client.details(DetailsRequest { history }).await?.into_inner();
    gradhive_rpc::from_json(&answer.details_json).map(tonic::Response::new)
}

pub struct Remote {
    folder: JobFolder,
    /// Kept while it answers.
    master: Option<Peer<MasterClient>>,
}

impl Remote {
    pub fn new(folder: &JobFolder) -> Self {
        Self { folder: folder.clone(), master: None }
    }

    /// Makes one attempt. `None` if no master of this job answered.
    pub async fn call<T, F>(
        &mut self,
        attempt: impl FnMut(MasterClient) -> F,
    ) -> Option<Result<T, CallError>>
    where
        F: Future<Output = Result<tonic::Response<T>, tonic::Status>>,
    {
        let master = self.master.take().or_else(|| {
            let contact = self.folder.contact().filter(|contact| contact.kubernetes.is_none())?;
            let token =
                gradhive_launch::token_with_tls(&secret(&self.folder)?, contact.tls_dir.as_deref())
                    .ok()?;
            Peer::master(&contact.addr, &token, Duration::ZERO).ok()
        })?;
        let answer = master.call(DEADLINE, attempt).await.map(tonic::Response::into_inner);
        if answer
            .as_ref()
            .is_err_and(|error| matches!(error.code(), None | Some(tonic::Code::Unauthenticated)))
        {
            return None;
        }
        self.master = Some(master);
        Some(answer)
    }

    pub async fn progress(&mut self) -> Option<ProgressResponse> {
        self.call(|mut client| async move { client.progress(ProgressRequest {}).await }).await?.ok()
    }

    /// True if a master has taken the request.
    pub async fn stop(&mut self, signal: u8) -> bool {
        let request = StopRequest { signal: signal.into() };
        matches!(
            self.call(|mut client| async move { client.stop(request).await }).await,
            Some(Ok(_))
        )
    }
}

/// Whether the job has a master, or gets one in a moment.
pub async fn has_master(folder: &JobFolder) -> bool {
    let poll = folder.poll_interval(Duration::from_millis(20));
    for _ in 0..RELAUNCH_WAIT.as_millis() / poll.as_millis() {
        if folder.is_running() || folder.summary().is_some() {
            break;
        }
        tokio::time::sleep(poll).await;
    }
    folder.is_running()
}
