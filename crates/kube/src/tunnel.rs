//! A way to the master from outside the cluster: a port forwarded by the API server. TLS runs through it from end to end.

use std::net::Ipv4Addr;
use std::time::Duration;

use gradhive_core::{Error, Result};
use gradhive_rpc::{MasterClient, Peer};
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::Api;
use kube::api::Portforwarder;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::names::MASTER_PORT;
use crate::{ClusterJob, JobPod, api, secret};

/// One connection to one master's pod. It closes when dropped.
pub struct Tunnel {
    /// Makes one attempt at each call.
    pub master: Peer<MasterClient>,
    _relay: JoinSet<()>,
}

impl ClusterJob {
    /// Opens a tunnel to the master in `pod`.
    pub async fn tunnel(&self, pod: &JobPod) -> Result<Tunnel> {
        let found = api::call(self.api::<Secret>().get_opt(&self.name.secret())).await?;
        let token = secret::token(
            &found.ok_or_else(|| Error::failed("the master has yet to make the job's Secret"))?,
        )?;
        let forwarder = forward(&self.api(), &pod.name).await?;
        let unusable = |error| Error::failed(format!("can't listen on loopback: {error}"));
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.map_err(unusable)?;
        let (addr, mut relay) = (listener.local_addr().map_err(unusable)?, JoinSet::new());
        relay.spawn(async move {
            let mut forwarder = forwarder;
            if let (Ok((mut near, _)), Some(mut far)) =
                (listener.accept().await, forwarder.take_stream(MASTER_PORT))
            {
                drop(listener);
                let _ = tokio::io::copy_bidirectional(&mut near, &mut far).await;
            }
        });
        Ok(Tunnel {
            master: Peer::master(&addr.to_string(), &token, Duration::ZERO)?,
            _relay: relay,
        })
    }
}

async fn forward(pods: &Api<Pod>, name: &str) -> Result<Portforwarder> {
    // A refused upgrade comes with a status and no words.
    let explained = |error| match error {
        kube::Error::UpgradeConnection(kube::client::UpgradeConnectionError::ProtocolSwitch(
            status,
        )) if status == 403 => kube::Error::Api(
            kube::core::Status::failure("you cannot use pods/portforward", "Forbidden")
                .with_code(403)
                .boxed(),
        ),
        other => other,
    };
    Ok(api::call(async { pods.portforward(name, &[MASTER_PORT]).await.map_err(explained) }).await?)
}
