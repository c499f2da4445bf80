//! Shows how the job stands: to `gradhive status`, on the live page, and to Prometheus.

mod details;
mod metrics;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use details::details;
use gradhive_control::{Activity, Coordinator};
use gradhive_core::Role;
use gradhive_core::stream::Lag;
use gradhive_monitor::{Report, page};
use gradhive_process::HttpPort;
use gradhive_rpc::proto::progress_response::Phase;
use gradhive_rpc::proto::{Process, ProgressResponse, StreamProgress};

use crate::master::Master;

/// The longest that the page's request is held, and so the time between its updates.
const PAGE_HOLD: Duration = Duration::from_secs(1);

pub(crate) fn progress(master: &Master) -> ProgressResponse {
    master.read(|coordinator| {
        let mut processes = coordinator.processes();
        processes.insert(Role::Master, (master.addr.clone(), std::process::id()));
        let process = |(role, (addr, pid)): (Role, _)| {
            let (role, id) = role.parts();
            Process { role: role.to_owned(), id, addr, pid }
        };
        ProgressResponse {
            processes: processes.into_iter().map(process).collect(),
            notes: coordinator.notes(),
            ..figures(coordinator)
        }
    })
}

/// The job's progress without its processes and notes.
fn figures(coordinator: &Coordinator) -> ProgressResponse {
    let (own, (shard_copies, wanted_copies)) = (coordinator.progress(), coordinator.shard_copies());
    let (phase, activity) = match own.activity {
        Activity::ReadingData => (Phase::ReadingData, "reading the data"),
        Activity::WaitingForWorkers => (Phase::WaitingForWorkers, "waiting for workers"),
        Activity::WaitingForServers => (Phase::WaitingForServers, "waiting for servers"),
        Activity::LoadingServers => (Phase::LoadingServers, "loading the servers"),
        Activity::SharingModel => (Phase::SharingModel, "sharing the model"),
        Activity::Training => (Phase::Training, "training"),
        Activity::Evaluating => (Phase::Evaluating, "evaluating"),
        Activity::SavingCheckpoint => (Phase::SavingCheckpoint, "saving a checkpoint"),
        Activity::Exporting => (Phase::Exporting, "exporting"),
        Activity::WaitingForRecords => (Phase::WaitingForRecords, "waiting for records"),
    };
    ProgressResponse {
        activity: activity.to_owned(),
        phase: phase.into(),
        model_version: own.model_version,
        records_trained: own.records_trained,
        records_total: own.records_total,
        epoch: own.epoch,
        epochs: own.epochs,
        loss: own.loss,
        samples_per_s: own.samples_per_s,
        pause_s_per_record: own.pause_s_per_record,
        started: own.started,
        ending: coordinator.is_ending(),
        checkpoint_version: own.checkpoint_version,
        recoveries: coordinator.journal().recoveries.len() as u64,
        shard_copies,
        wanted_copies,
        stream: own.stream.clone().map(|stream| StreamProgress {
            lag_records: stream.lag.and_then(Lag::records),
            lag_files: stream.lag.and_then(Lag::files),
            published_version: stream.published_version,
            hold: stream.hold,
            outage: stream.outage,
        }),
        processes: Vec::new(),
        notes: Vec::new(),
    }
}

/// Serves the page on `port`, and `/metrics` if the job asks for it. Must be called inside a runtime.
pub(crate) fn serve(master: &Arc<Master>, port: Option<HttpPort>) {
    let shown = master.clone();
    let look = move |waits| report(shown.clone(), waits);
    port.into_iter().for_each(|port| port.serve(page::routes(master.token.clone(), look.clone())));
    metrics::serve(master);
}

async fn report(master: Arc<Master>, waits: bool) -> Report {
    if waits {
        let _ = tokio::time::timeout(PAGE_HOLD, master.ends()).await;
    }
    let summary = master.ending.borrow().clone();
    Report {
        is_running: summary.is_none(),
        lacks_token: false,
        summary,
        progress: progress(&master),
        details: details(&master, true),
        pods: BTreeMap::new(),
    }
}
