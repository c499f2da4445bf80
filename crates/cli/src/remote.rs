//! Calls whichever master a job folder has now.

use std::path::Path;
use std::time::{Duration, Instant};

use gradhive_core::{Error, ErrorKind, Result};
use gradhive_monitor::Details;
use gradhive_rpc::proto::{
    DetailsRequest, Evaluation, ProgressRequest, ProgressResponse, ReviewRequest, StopRequest,
};
use gradhive_rpc::{CallError, MasterClient, Peer, Tls, Token, Wire};
use gradhive_storage::{JobFolder, MasterContact, store};
use tonic::Code;

pub const DEADLINE: Duration = Duration::from_secs(1);
/// A master answers `scale` only once the new counts are in the job's folder, which may be slow.
pub const SCALE_DEADLINE: Duration = Duration::from_secs(30);
/// `--detach` waits this long for a job to get through its start, where most mistakes show.
pub const START_WAIT: Duration = Duration::from_secs(15);
/// A master that has died may be missing for this long before another is started.
pub const RELAUNCH_WAIT: Duration = Duration::from_secs(2);

/// The job that a command's argument names.
pub fn job_folder(path: &Path) -> Result<JobFolder> {
    let folder =
        JobFolder::new(&gradhive_core::paths::anchored(&gradhive_process::working_dir()?, path));
    match folder.is_job() {
        Ok(true) => Ok(folder),
        Err(error)
            if error.kind == ErrorKind::Failed
                || gradhive_core::paths::is_remote(path)
                || store::exists(&path.join(".gradhive"))? =>
        {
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
    check_certificates_of(folder, folder.contact()?)
}

fn check_certificates_of(folder: &JobFolder, contact: Option<MasterContact>) -> Result<()> {
    match contact.and_then(|contact| contact.tls_dir) {
        Some(tls_dir) if folder.is_running()? => Tls::read(&tls_dir).map(drop),
        _ => Ok(()),
    }
}

/// Also refuses a folder whose master is in a pod, which only Kubernetes can reach or replace.
pub fn check_reach(folder: &JobFolder) -> Result<()> {
    let contact = folder.contact()?;
    check_certificates_of(folder, contact.clone())?;
    match contact.and_then(|contact| contact.kubernetes) {
        Some(job) if folder.is_running()? => Err(Error::input(format!(
            "{} is running on Kubernetes; with its cluster's kubeconfig, name it as `{} --namespace {}`",
            folder.path().display(),
            gradhive_core::printable(&job.name),
            gradhive_core::printable(&job.namespace)
        ))),
        _ => Ok(()),
    }
}

/// The job's token, until it has succeeded.
pub fn secret(folder: &JobFolder) -> Result<Option<String>> {
    Ok(folder.token()?.or_else(gradhive_process::token_from_env))
}

/// Where the folder's master listens, and its token, unless it is in a pod.
fn way_in(folder: &JobFolder) -> Result<Option<(MasterContact, String)>> {
    let contact = folder.contact()?.filter(|contact| contact.kubernetes.is_none());
    Ok(contact.zip(secret(folder)?))
}

/// What opens the page of the folder's master.
pub fn page_address(folder: &JobFolder) -> Result<Option<String>> {
    Ok(way_in(folder)?.and_then(|(contact, secret)| {
        Some(gradhive_monitor::page::address(contact.dashboard?, &Token::new(&secret).ok()?))
    }))
}

/// Asks a master for its details.
pub async fn ask_details(
    mut client: MasterClient,
    history: bool,
) -> Result<tonic::Response<Details>, tonic::Status> {
    let answer = client.details(DetailsRequest { history }).await?.into_inner();
    Details::from_wire(answer.details).map(tonic::Response::new)
}

pub struct Remote {
    folder: JobFolder,
    /// Kept while it answers.
    master: Option<Peer<MasterClient>>,
    /// Since when the token has been missing or wrong.
    refused_since: Option<Instant>,
}

impl Remote {
    pub fn new(folder: &JobFolder) -> Self {
        Self { folder: folder.clone(), master: None, refused_since: None }
    }

    /// Makes one attempt. `None` if no master of this job answered. A folder that can't be read is
    /// an error, and so is a lasting lack of the token, so that a healthy master doesn't pass for silent.
    pub async fn call<T, F>(
        &mut self,
        attempt: impl FnMut(MasterClient) -> F,
    ) -> Result<Option<Result<T, CallError>>>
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
    ) -> Result<Option<Result<T, CallError>>>
    where
        F: Future<Output = Result<tonic::Response<T>, tonic::Status>>,
    {
        let master = match self.master.take() {
            Some(master) => master,
            None => match self.connect()? {
                Some(master) => master,
                None => {
                    let is_local =
                        self.folder.contact()?.is_some_and(|own| own.kubernetes.is_none());
                    let lacks_token = is_local && secret(&self.folder)?.is_none();
                    return self.note_refusal(lacks_token).map(|()| None);
                }
            },
        };
        let answer = master.call(deadline, attempt).await.map(tonic::Response::into_inner);
        let code = answer.as_ref().err().map(CallError::code);
        self.note_refusal(code == Some(Some(Code::Unauthenticated)))?;
        if matches!(code, Some(None | Some(Code::Unauthenticated))) {
            return Ok(None);
        }
        self.master = Some(master);
        Ok(Some(answer))
    }

    /// Whether the last call failed for want of the token.
    pub fn was_refused(&self) -> bool {
        self.refused_since.is_some()
    }

    /// While one master follows another, the folder's address and token may not match for a moment.
    fn note_refusal(&mut self, is_refused: bool) -> Result<()> {
        let is_refused = is_refused && self.folder.is_running()?;
        self.refused_since = is_refused.then(|| self.refused_since.unwrap_or_else(Instant::now));
        if self.refused_since.is_some_and(|since| since.elapsed() >= RELAUNCH_WAIT) {
            return Err(Error::input(format!(
                "you can read {}, but lack the token to control its running job; \
                 run this as the job's user, with its GRADHIVE_TOKEN or its S3 keys if it had any",
                self.folder.path().display()
            )));
        }
        Ok(())
    }

    fn connect(&self) -> Result<Option<Peer<MasterClient>>> {
        let Some((contact, secret)) = way_in(&self.folder)? else { return Ok(None) };
        let token = match gradhive_process::token_with_tls(&secret, contact.tls_dir.as_deref()) {
            Ok(token) => token,
            // A master that has ended may have left the name of certificates that are gone.
            Err(_) => return check_certificates(&self.folder).map(|()| None),
        };
        Ok(Peer::master(&contact.addr, &token, Duration::ZERO).ok())
    }

    pub async fn progress(&mut self) -> Result<Option<ProgressResponse>> {
        let answer =
            self.call(|mut client| async move { client.progress(ProgressRequest {}).await });
        Ok(answer.await?.and_then(Result::ok))
    }

    /// Gives the evaluation that the job is held at, if there is one.
    pub async fn review(&mut self, request: ReviewRequest) -> Result<Option<Evaluation>> {
        let answer = self.call(|mut client| async move { client.review(request).await });
        Ok(answer.await?.and_then(|answer| answer.ok()?.awaited))
    }

    /// True if a master has taken the request.
    pub async fn stop(&mut self, signal: u8) -> Result<bool> {
        let request = StopRequest { signal: signal.into() };
        let answer = self.call(|mut client| async move { client.stop(request).await });
        Ok(matches!(answer.await?, Some(Ok(_))))
    }
}

/// Whether the job has a master, or gets one in a moment.
pub async fn has_master(folder: &JobFolder) -> Result<bool> {
    let poll = folder.poll_interval(Duration::from_millis(20));
    for _ in 0..RELAUNCH_WAIT.as_millis() / poll.as_millis() {
        if folder.is_running()? || folder.summary()?.is_some() {
            break;
        }
        tokio::time::sleep(poll).await;
    }
    folder.is_running()
}
