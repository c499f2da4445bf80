//! How the others reach a master: its address, token and certificates.

use std::net::SocketAddr;
use std::time::Duration;

use gradhive_core::settings::Settings;
use gradhive_core::{Error, Generation, Result};
use gradhive_kube::MasterPod;
use gradhive_launch::JobSpec;
use gradhive_process::{HttpPort, token_from_env, token_with_tls};
use gradhive_rpc::{MasterClient, Peer, Token, proto};
use gradhive_storage::{JobFolder, MasterContact};
use tonic::transport::server::TcpIncoming;

/// The ports that are bound, and what goes in `master.json`.
pub(crate) struct Listeners {
    pub incoming: TcpIncoming,
    pub contact: MasterContact,
    pub dashboard: Option<HttpPort>,
    /// Why the page is not where it was asked to be.
    pub warning: Option<String>,
}

/// Takes the last master's port if it can, so that roles that were given its address find this one.
pub(crate) fn listen(
    job_spec: &JobSpec,
    folder: &JobFolder,
    pod: Option<&MasterPod>,
) -> Result<Listeners> {
    let last = folder.contact()?;
    let (incoming, addr) = match pod {
        Some(pod) => pod.listen()?,
        None => {
            let addr = job_spec.listen.addr()?;
            let last = last.as_ref().and_then(|contact| contact.addr.parse::<SocketAddr>().ok());
            let reused = last
                .filter(|_| addr.port() == 0)
                .map(|last| SocketAddr::new(addr.ip(), last.port()));
            reused
                .and_then(|addr| gradhive_rpc::listen(addr).ok())
                .map_or_else(|| gradhive_rpc::listen(addr), Ok)?
        }
    };
    let addr = gradhive_rpc::reachable_address(addr).map_err(|e| {
        Error::failed(format!("can't find this machine's address: {e}; give it as --host"))
    })?;
    let (dashboard, warning) = listen_for_browsers(job_spec, last.and_then(|last| last.dashboard));
    let contact = MasterContact {
        dashboard: dashboard.as_ref().map(|port| port.addr),
        addr: addr.to_string(),
        pid: std::process::id(),
        tls_dir: job_spec.listen.tls_dir.clone(),
        kubernetes: pod.map(|pod| pod.job(job_spec.began)),
    };
    Ok(Listeners { incoming, contact, dashboard, warning })
}

/// Likewise takes the last master's port, so that a page that is open goes on.
fn listen_for_browsers(
    job_spec: &JobSpec,
    last: Option<SocketAddr>,
) -> (Option<HttpPort>, Option<String>) {
    let Settings { dashboard, dashboard_host: host, dashboard_port: port, .. } = job_spec.settings;
    if !dashboard || job_spec.evaluate_model.is_some() {
        return (None, None);
    }
    let last = last.filter(|_| port == 0);
    match last.and_then(|last| HttpPort::bind(SocketAddr::new(host, last.port())).ok()) {
        Some(same) => (Some(same), None),
        None => HttpPort::bind_near(SocketAddr::new(host, port), "dashboard"),
    }
}

/// The token of a job that has no Secret, as text too. It is left in the folder for the others.
pub(crate) fn share_token(job_spec: &JobSpec, folder: &JobFolder) -> Result<(Token, String)> {
    let secret = match token_from_env() {
        Some(given) => folder.share_token(&given).map(|()| given)?,
        // A master that was killed left its token, and roles that started before this one have read it.
        None => folder.token()?.map_or_else(|| folder.new_token(), Ok)?,
    };
    Ok((token_with_tls(&secret, job_spec.listen.tls_dir.as_deref())?, secret))
}

/// The generation of the folder's living master, if it doesn't answer in time.
pub(crate) async fn silent_master(
    folder: &JobFolder,
    job_spec: &JobSpec,
) -> Result<Option<Generation>> {
    let Some((held, contact)) = folder.generations().held()?.zip(folder.contact()?) else {
        return Ok(None);
    };
    // One in a pod is out of reach, however well it is.
    let secret = folder.token()?.or_else(token_from_env).filter(|_| contact.kubernetes.is_none());
    let master = secret.and_then(|secret| {
        let token = token_with_tls(&secret, contact.tls_dir.as_deref()).ok()?;
        Peer::master(&contact.addr, &token, job_spec.timeouts.silence_timeout.0).ok()
    });
    let Some(master) = master else { return Ok(None) };
    let attempt =
        |mut client: MasterClient| async move { client.progress(proto::ProgressRequest {}).await };
    let dies = async {
        while folder.is_running()? {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(None)
    };
    tokio::select! {
        // A master that rejects this token is alive, so it must not be superseded.
        answer = master.call(Duration::from_secs(1), attempt) => {
            Ok(answer.is_err_and(|error| error.code().is_none()).then_some(held))
        }
        ended = dies => ended,
    }
}
