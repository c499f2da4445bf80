//! Each process's state, and the checkup that follows from it and the measurements.

use std::collections::BTreeSet;
use std::time::Instant;

use gradhive_core::{Role, WorkerId};
use gradhive_launch::Stage;
use gradhive_monitor::{Details, Situation, Tracker, seconds_left};
use gradhive_rpc::proto::ProgressResponse;

use crate::job::{Job, State};

pub(crate) fn details(job: &Job, with_history: bool) -> Details {
    let (now, settings, monitor) = (Instant::now(), job.settings(), &job.monitor);
    let usage = monitor.probe.usage();
    let checkup = job.read(|state| {
        let mut tracker = monitor.tracker.lock();
        tracker.hear(Role::Master, 0, Some(usage), now);
        tracker.checkup(&situation(job, state, &tracker, now), now)
    });
    let (recoveries, best_version, evaluation) = job.journal(|journal| {
        let best = journal.decisions.best.as_ref().map(|best| best.model_version);
        (with_history.then(|| journal.recoveries.clone()), best, journal.decisions.latest.clone())
    });
    let records = monitor.records.lock();
    Details {
        job_name: settings.job_name.clone(),
        model_def: settings.model_def.clone(),
        elapsed_s: Some(job.elapsed().as_secs_f64()),
        checkup,
        checkpoints: records.checkpoints.clone(),
        best_version,
        evaluation,
        recoveries: recoveries.unwrap_or_default(),
        history: if with_history { records.history.clone() } else { Default::default() },
    }
}

fn situation(job: &Job, state: &State, tracker: &Tracker, now: Instant) -> Situation {
    let (settings, workers) = (job.settings(), state.scheduler.workers() as u32);
    let lanes = (!settings.use_async).then(|| settings.lanes());
    let wanted = (0..state.wanted.num_workers).filter(|_| job.launches());
    let ids = wanted.chain(state.callers.keys().map(|id| id.0));
    let roles: BTreeSet<Role> = (0..state.server_places())
        .map(Role::Server)
        .chain(ids.map(Role::Worker))
        .chain([Role::Master])
        .collect();
    let has_spares = state.is_training() && lanes.is_some_and(|lanes| workers > lanes);
    let word = |role: Role| match role {
        _ if state.ended => "ended",
        Role::Master => "leading",
        Role::Server(id) if state.roster.seat(id).is_some() => match () {
            () if !state.roster.answers(id) => "silent",
            () if state.roster.leaving().any(|other| other == id) => "leaving",
            () if state.serving.is_none() || id >= state.servers_in_use => "loading",
            () => "serving",
        },
        Role::Worker(id) if state.scheduler.has(WorkerId(id)) => {
            match state.scheduler.is_busy(WorkerId(id)) {
                _ if tracker.is_silent(role, now) => "silent",
                true if state.progress.activity == "evaluating" => "evaluating",
                true => "training",
                false if has_spares => "spare",
                false => "idle",
            }
        }
        _ => match state.launched.get(&role) {
            Some(member) if member.stage == Stage::Running => "starting",
            Some(_) => "pending",
            None => "missing",
        },
    };
    let host = |id| Some((id, state.roster.seat(id)?.addr.rsplit_once(':')?.0.to_owned()));
    Situation {
        states: roles.into_iter().map(|role| (role, word(role))).collect(),
        hosts: (0..state.servers_in_use).filter_map(host).collect(),
        lanes,
        spares: crate::describe::spares(settings, workers),
        minibatch_size: settings.minibatch_size(),
        growing_for_s: growing_for_s(&state.progress),
    }
}

/// Most tables have all their ids after one epoch. One that grows later may do so to the end.
fn growing_for_s(progress: &ProgressResponse) -> f64 {
    let epochs = if progress.epoch <= 1 { progress.epochs.max(1) } else { 1 };
    let until =
        ProgressResponse { records_total: progress.records_total / epochs, ..progress.clone() };
    seconds_left(&until).unwrap_or(0.0)
}
