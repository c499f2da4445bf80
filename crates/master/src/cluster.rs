//! The master's calls to all servers at once.

use std::time::Duration;

use futures_util::future::try_join_all;
use gradhive_core::{Plan, Result};
use gradhive_model::internal::ModelSpec;
use gradhive_rpc::{ServerClient, Servers, ShardConfig, proto, to_json};

use crate::job::Job;

const DEADLINE: Duration = Duration::from_secs(10);
/// Loading allocates the whole dense share.
const LOAD_DEADLINE: Duration = Duration::from_secs(120);

/// Gives the servers at `addrs` an empty model under the job's generation.
pub(crate) async fn load(
    job: &Job,
    addrs: &[String],
    spec: &ModelSpec,
    plan: Plan,
) -> Result<Servers> {
    let (settings, patience) = (job.settings(), job.order.patience);
    let servers = Servers::new(addrs, job.generation, &job.token, patience.silence_timeout.0)?;
    let loads = servers.iter().map(|(server, peer)| {
        let config = ShardConfig {
            server,
            servers: servers.count(),
            spec: spec.clone(),
            plan,
            seed: settings.seed,
            sync_tolerance: (!settings.use_async).then_some(settings.sync_version_tolerance),
            staleness_modulation: settings.lr_staleness_modulation,
        };
        let request =
            proto::LoadRequest { generation: job.generation.0, config_json: to_json(&config) };
        async move {
            let request = &request;
            let attempt =
                |mut client: ServerClient| async move { client.load(request.clone()).await };
            // One that is named by --ps-addrs may not have been started yet.
            peer.with_patience(patience.connect_timeout.0).call(LOAD_DEADLINE, attempt).await
        }
    });
    try_join_all(loads).await?;
    Ok(servers)
}

/// Lets steps below `limit` be pushed.
pub(crate) async fn advance(servers: &Servers, limit: u64, rate_scale: f64) -> Result<()> {
    let request = proto::AdvanceRequest { generation: servers.generation().0, limit, rate_scale };
    let attempt = |mut client: ServerClient| async move { client.advance(request).await };
    try_join_all(servers.iter().map(|(_, peer)| peer.call(DEADLINE, attempt))).await?;
    Ok(())
}

/// The counters of the server that is furthest behind, with rows counted over all of them.
/// Returns when all have reached `await_version`, or after a moment.
pub(crate) async fn observe(
    servers: &Servers,
    await_version: u64,
) -> Result<proto::ObserveResponse> {
    let request = proto::ObserveRequest { generation: servers.generation().0, await_version };
    let attempt = |mut client: ServerClient| async move { client.observe(request).await };
    let answers =
        try_join_all(servers.iter().map(|(_, peer)| peer.call(DEADLINE, attempt))).await?;
    let joined = answers.into_iter().map(tonic::Response::into_inner).reduce(|a, b| {
        let rows = a.rows.iter().zip(&b.rows).map(|(a, b)| a + b).collect();
        proto::ObserveResponse { rows, ..std::cmp::min_by_key(a, b, |reading| reading.version) }
    });
    Ok(joined.unwrap_or_default())
}
