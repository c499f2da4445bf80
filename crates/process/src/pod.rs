//! What a role does differently in a pod that gradhive made.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use gradhive_core::Result;
use tokio::sync::Notify;

/// Holds the UID of the pod's Job.
pub const JOB_VARIABLE: &str = "GRADHIVE_KUBERNETES_JOB";
/// Holds the pod's address.
pub const IP_VARIABLE: &str = "GRADHIVE_POD_IP";
/// Where every role answers health checks.
pub const HEALTH_PORT: u16 = 7002;

static HOLDS_SHARDS: Notify = Notify::const_new();

/// The pod that this process is in.
#[derive(Clone, Debug)]
pub struct OwnPod {
    /// Of its Job.
    pub job_uid: String,
    /// Where other pods reach it.
    pub ip: IpAddr,
}

impl OwnPod {
    /// `None` outside such a pod.
    pub fn find() -> Option<Self> {
        let variable = |name| std::env::var(name).ok();
        Some(Self { job_uid: variable(JOB_VARIABLE)?, ip: variable(IP_VARIABLE)?.parse().ok()? })
    }

    /// Every address of the pod. A forwarded port arrives on loopback.
    pub fn any_address(&self) -> IpAddr {
        if self.ip.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
    }
}

/// The first thing that a role does, in a pod or not.
pub fn begin_role() -> Result<()> {
    crate::signals::obey_signals_as_init();
    OwnPod::find().map_or(Ok(()), |pod| {
        gradhive_rpc::serve_health(SocketAddr::new(pod.ip, HEALTH_PORT), HOLDS_SHARDS.notified())
    })
}

/// Lets a server's pod count as ready. Until then, a disruption budget keeps the other copies in place.
pub fn note_holding() {
    HOLDS_SHARDS.notify_one();
}
