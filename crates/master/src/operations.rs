//! What a person can ask of a running job: how it stands, and to scale it.

use std::collections::BTreeMap;

use gradhive_core::settings::Settings;
use gradhive_core::{Error, Result, Role};
use gradhive_rpc::proto::{Process, ProgressResponse, ScaleRequest};
use gradhive_storage::EventKind;

use crate::describe::{count, spares, team};
use crate::job::Job;

pub(crate) fn progress(job: &Job) -> ProgressResponse {
    let recoveries = job.journal(|journal| journal.recoveries.len() as u64);
    job.read(|state| {
        let servers = state
            .roster
            .all()
            .filter(|&(id, _)| state.roster.answers(id))
            .map(|(id, seat)| (Role::Server(id), (seat.addr.clone(), seat.pid)));
        let workers = state.callers.iter().map(|(id, caller)| (Role::Worker(id.0), caller.clone()));
        let mut all: BTreeMap<Role, (String, u32)> = servers.chain(workers).collect();
        all.insert(Role::Master, (job.addr.clone(), std::process::id()));
        for (&role, member) in &state.launched {
            all.entry(role).or_insert((String::new(), member.pid));
        }
        let process = |(role, (addr, pid)): (Role, _)| Process {
            role: role.parts().0.to_owned(),
            id: role.parts().1,
            addr,
            pid,
        };
        let (wanted, in_use) = (state.wanted.num_ps_pods, state.servers_in_use);
        let scaling = (in_use != 0 && wanted != in_use)
            .then(|| format!("moving from {} to {wanted}", count(in_use, "server")));
        let silent = (0..in_use)
            .filter(|&id| !state.roster.answers(id))
            .map(|id| format!("ps {id} isn't answering, and the job waits for it"));
        ProgressResponse {
            processes: all.into_iter().map(process).collect(),
            ending: state.ended || state.stop.is_some() || state.failure.is_some(),
            recoveries,
            notes: spares(job.settings(), state.scheduler.workers() as u32)
                .into_iter()
                .chain(scaling)
                .chain(silent)
                .chain(
                    state.launched.values().filter_map(|member| member.hindrance.clone()).take(10),
                )
                .collect(),
            ..state.progress.clone()
        }
    })
}

/// Changes the counts that the job wants, and says what will happen.
pub(crate) fn scale(
    job: &Job,
    ScaleRequest { workers, servers }: ScaleRequest,
) -> Result<Vec<String>> {
    if workers.is_some() && !job.launches() {
        return Err(Error::input(
            "this job's workers are started by hand; start another with its own --worker-id, or end one with SIGTERM",
        ));
    }
    if servers.is_some() && !job.order.ps_addrs.is_empty() {
        return Err(Error::input(
            "this job's servers are named by --ps-addrs; stop it, and resume it with another list",
        ));
    }
    let before = job.read(|state| state.wanted.clone());
    let (num_workers, num_ps_pods) =
        (workers.unwrap_or(before.num_workers), servers.unwrap_or(before.num_ps_pods));
    let wanted = Settings {
        num_workers,
        num_ps_pods,
        min_workers: before.min_workers.min(num_workers).max(1),
        ..before.clone()
    };
    wanted.check_ranges()?;
    // On disk first, for a master that takes over.
    job.check_tenure()?;
    job.folder.write_settings(&wanted)?;
    job.update(|state| {
        state.wanted = wanted;
        state.budget.refill(|role| workers.is_some() && matches!(role, Role::Worker(_)));
    });

    let mut notes = vec![format!("scaling to {}", team(num_workers, num_ps_pods))];
    notes.extend(spares(job.settings(), num_workers).filter(|_| workers.is_some()));
    if num_ps_pods > before.num_ps_pods && !job.launches() {
        notes.push(format!(
            "start servers up to --ps-id {}; the job moves once they are there",
            num_ps_pods - 1
        ));
    }
    job.tell_as(EventKind::Scaling, &notes[0]);
    notes[1..].iter().for_each(|note| job.tell(note));
    Ok(notes)
}
