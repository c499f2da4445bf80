//! The master's `/metrics`, and `/targets`, from which Prometheus learns of every process.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use axum::http::HeaderMap;
use axum::http::header::{CONTENT_TYPE, HOST};
use axum::http::uri::Authority;
use axum::routing::get;
use gradhive_core::Role;
use gradhive_monitor::{AdviceKind, Details, Report, Vitals, seconds_left};
use gradhive_process::MetricsSnapshot;
use gradhive_rpc::proto::Process;
use serde_json::{Value, json};

use super::{details, progress};
use crate::master::Master;

pub(super) fn serve(master: &Arc<Master>) {
    let (listed, measured, settings) = (master.clone(), master.clone(), master.settings());
    let list = move |headers: HeaderMap| {
        let host = headers.get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
        let found = targets(&listed, host.as_ref().map_or("127.0.0.1", Authority::host));
        std::future::ready(([(CONTENT_TYPE, "application/json")], found.to_string()))
    };
    let place = (Role::Master, settings.metrics_host, settings.metrics_port);
    let routes = Router::new().route("/targets", get(list));
    let warning =
        master.monitor.probe.serve(place, routes, move |snapshot| fill(snapshot, &measured));
    warning.into_iter().for_each(|warning| master.tell(warning));
}

/// Processes on this machine are where the caller found the master: at `own_host`.
fn targets(master: &Master, own_host: &str) -> Value {
    let report = Report {
        progress: progress(master),
        details: details(master, false),
        ..Default::default()
    };
    let own_ip = master.addr.parse::<SocketAddr>().ok().map(|addr| addr.ip());
    let target = |(Process { role, id, addr, .. }, vitals): (&Process, Option<&Vitals>)| {
        let (port, ip) = (vitals?.metrics_port?, addr.parse::<SocketAddr>().map(|addr| addr.ip()));
        let target = match ip {
            Ok(ip) if ip.is_loopback() || ip.is_unspecified() || Some(ip) == own_ip => {
                format!("{own_host}:{port}")
            }
            Ok(ip) => SocketAddr::new(ip, port).to_string(),
            // A name from --ps-addrs.
            Err(_) => format!("{}:{port}", addr.rsplit_once(':')?.0),
        };
        let labels =
            json!({"gradhive_job": master.settings().job_name, "role": role, "id": id.to_string()});
        Some(json!({"targets": [target], "labels": labels}))
    };
    report.processes().filter_map(target).collect()
}

fn fill(snapshot: &mut MetricsSnapshot, master: &Master) {
    let (progress, Details { checkup, evaluation, .. }) =
        (progress(master), details(master, false));
    let recoveries = master.read(|coordinator| coordinator.progress().recoveries_by_role.clone());
    let latest = master.monitor.records.lock().latest.clone().unwrap_or_default();
    let count = |number: u64| Some(number as f64);
    for (name, help, value) in [
        ("gradhive_steps", "Steps applied. A rollback lowers it.", count(progress.model_version)),
        ("gradhive_records_trained", "Records in those steps.", count(progress.records_trained)),
        ("gradhive_records_planned", "Records in all epochs.", count(progress.records_total)),
        ("gradhive_epoch", "The epoch under way, from 1.", count(progress.epoch)),
        ("gradhive_remaining_seconds", "Time left, with evaluations.", seconds_left(&progress)),
        ("gradhive_loss", "The training loss, just now.", progress.loss),
        ("gradhive_samples_per_second", "Speed at the last report.", latest.recent_samples_per_s),
        ("gradhive_learning_rate", "The rate at the last report.", latest.learning_rate),
        ("gradhive_staleness_steps", "Mean staleness at the last report.", latest.staleness),
        (
            "gradhive_checkpoint_step",
            "Of the latest checkpoint.",
            progress.checkpoint_version.and_then(count),
        ),
    ] {
        snapshot.put(name, help, value);
    }
    if let Some(stream) = &progress.stream {
        let flag = |holds: bool| Some(f64::from(holds));
        for (name, help, value) in [
            (
                "gradhive_stream_lag_records",
                "A topic's records that have yet to be trained on.",
                stream.lag_records.and_then(count),
            ),
            (
                "gradhive_stream_lag_files",
                "Watched files that have yet to be trained on.",
                stream.lag_files.and_then(count),
            ),
            (
                "gradhive_stream_outage",
                "1 while the stream can't be read.",
                flag(stream.outage.is_some()),
            ),
            (
                "gradhive_published_step",
                "The step that can be served.",
                stream.published_version.and_then(count),
            ),
            (
                "gradhive_publishing_held",
                "1 while the guard or a user has stopped it.",
                flag(stream.hold.is_some()),
            ),
        ] {
            snapshot.put(name, help, value);
        }
    }
    for (shard, &copies) in progress.shard_copies.iter().enumerate() {
        let (shard, missing) = (shard.to_string(), progress.wanted_copies.saturating_sub(copies));
        let help = "The copies that a shard lacks of --ps-replicas.";
        snapshot.put_with(
            "gradhive_shard_missing_copies",
            help,
            &[("shard", &shard)],
            missing.into(),
        );
    }
    for (metric, &value) in &evaluation.unwrap_or_default().metrics {
        snapshot.put_with(
            "gradhive_validation",
            "The last evaluation.",
            &[("metric", metric)],
            value,
        );
    }
    for (table, &rows) in &latest.table_rows {
        let help = "A table's rows at the last report.";
        snapshot.put_with("gradhive_table_rows", help, &[("table", table)], rows as f64);
    }
    for role in ["master", "ps", "worker"] {
        let (help, lost) =
            ("Losses that the job has outlived under this master.", recoveries.get(role));
        snapshot.put_with(
            "gradhive_recoveries_total",
            help,
            &[("lost", role)],
            lost.map_or(0.0, |&lost| lost as f64),
        );
    }
    let mut states = BTreeMap::<_, f64>::new();
    checkup
        .processes
        .iter()
        .for_each(|one| *states.entry((&one.role, &one.state)).or_default() += 1.0);
    for ((role, state), number) in states {
        snapshot.put_with(
            "gradhive_processes",
            "How many are in a state.",
            &[("kind", role), ("state", state)],
            number,
        );
    }
    for kind in AdviceKind::ALL {
        let (name, holds) = (
            format!("{kind:?}").to_lowercase(),
            checkup.advice.iter().any(|advice| advice.kind == kind),
        );
        snapshot.put_with(
            "gradhive_advice",
            "1 while advice of this kind is given.",
            &[("kind", &name)],
            holds.into(),
        );
    }
}
