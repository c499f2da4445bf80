//! Each process's state, and the checkup that follows from it and the measurements.

use std::time::Instant;

use gradhive_control::{Coordinator, wording};
use gradhive_core::Role;
use gradhive_core::settings::Settings;
use gradhive_monitor::{Details, Situation, Tracker, seconds_left};
use gradhive_rpc::proto::ProgressResponse;

use crate::master::Master;

pub(crate) fn details(master: &Master, with_history: bool) -> Details {
    let (now, settings, monitor) = (Instant::now(), master.settings(), &master.monitor);
    let usage = monitor.probe.usage();
    let details = master.read(|coordinator| {
        let (mut tracker, journal) = (monitor.tracker.lock(), coordinator.journal());
        tracker.hear(Role::Master, 0, Some(usage), now);
        Details {
            job_name: settings.job_name.clone(),
            model_def: settings.model_def.clone(),
            elapsed_s: Some(master.elapsed().as_secs_f64()),
            checkup: tracker.checkup(&situation(settings, coordinator, &tracker, now), now),
            checkpoints: coordinator.progress().checkpoints.clone(),
            best_version: coordinator.best_version(),
            monitor: coordinator.monitored_metric().map(str::to_owned),
            stall: coordinator.stall(|role| tracker.is_silent(role, now)),
            evaluation: journal.decisions.latest.clone(),
            recoveries: if with_history { journal.recoveries.clone() } else { Vec::new() },
            history: Default::default(),
        }
    });
    match with_history {
        true => Details { history: monitor.records.lock().history.clone(), ..details },
        false => details,
    }
}

fn situation(
    settings: &Settings,
    coordinator: &Coordinator,
    tracker: &Tracker,
    now: Instant,
) -> Situation {
    let hosts = coordinator.servers().filter_map(|(server, ..)| {
        let id = Some(server.role.parts().1).filter(|&id| id < coordinator.servers_in_use())?;
        Some((id, server.addr.rsplit_once(':')?.0.to_owned()))
    });
    Situation {
        states: coordinator
            .process_states(|role| tracker.is_silent(role, now))
            .into_iter()
            .collect(),
        hosts: hosts.collect(),
        lanes: (!settings.use_async).then(|| settings.lanes()),
        spares: wording::spares(settings, coordinator.working_workers()),
        minibatch_size: coordinator
            .minibatch_size()
            .map_or(settings.minibatch_size(), |size| size as u32),
        wire_precision: settings.wire_precision,
        growing_for_s: growing_for_s(&super::figures(coordinator)),
    }
}

/// Most tables have all their ids after one epoch. One that grows later may do so to the end.
fn growing_for_s(progress: &ProgressResponse) -> f64 {
    // A stream has no end, so the advice looks a day ahead.
    if progress.stream.is_some() {
        return 86_400.0;
    }
    let epochs = if progress.epoch <= 1 { progress.epochs.max(1) } else { 1 };
    let until =
        ProgressResponse { records_total: progress.records_total / epochs, ..progress.clone() };
    seconds_left(&until).unwrap_or(0.0)
}
