//! Keeps as many processes running as the job wants: starts, relaunches and retires them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use gradhive_core::settings::Span;
use gradhive_core::{Error, Result, Role, WorkerId};
use gradhive_launch::{BROKEN_PATIENCE, Exit, Launcher, Member, Stage};
use gradhive_storage::EventKind;

use crate::job::{Departure, Job, State};
use crate::placement::defer;

const TICK: Duration = Duration::from_millis(50);
/// Between workers that are retired to make room for a server.
const SHEDDING_PAUSE: Duration = Duration::from_secs(5);

/// Returns only if the job can't go on.
pub(crate) async fn keep_staffed(job: &Job, processes: &mut dyn Launcher) -> Result<String> {
    let mut staffing = Staffing {
        job,
        processes,
        retiring: BTreeSet::new(),
        absent_ticks: BTreeMap::new(),
        hindered: BTreeMap::new(),
        shed_at: Instant::now(),
    };
    loop {
        job.check_tenure()?;
        staffing.reconcile()?;
        if let Ok(exit) = tokio::time::timeout(TICK, staffing.processes.next_exit()).await {
            staffing.note_exit(exit)?;
        }
    }
}

struct Staffing<'a> {
    job: &'a Job,
    processes: &'a mut dyn Launcher,
    /// Asked to end, since the job was scaled down or a server needs its room.
    retiring: BTreeSet<Role>,
    /// How long each that runs has been out of touch. Ticks, so that a pause of this process doesn't count.
    absent_ticks: BTreeMap<Role, u32>,
    /// Since when each that can't start has been known not to, and the stage that it is stuck in.
    hindered: BTreeMap<Role, (Instant, Stage)>,
    /// When a worker may next be retired for a server.
    shed_at: Instant,
}

fn is_surplus(state: &State, role: Role) -> bool {
    match role {
        Role::Worker(id) => id >= state.wanted.num_workers,
        Role::Server(id) => id >= state.server_places(),
        Role::Master => false,
    }
}

impl Staffing<'_> {
    fn reconcile(&mut self) -> Result<()> {
        let (job, running) = (self.job, self.processes.members());
        let patience = job.order.patience;
        let (missing, surplus) = job.read(|state| {
            let workers = (0..state.wanted.num_workers).map(Role::Worker);
            let wanted = (0..state.wanted.num_ps_pods).map(Role::Server).chain(workers);
            let may_start = |role: &Role| {
                state.stop.is_none() && !state.budget.is_spent(*role, state.wanted.max_relaunches)
            };
            let missing: Vec<Role> =
                wanted.filter(|role| !running.contains_key(role)).filter(may_start).collect();
            let is_absent = |role: &&Role| match **role {
                Role::Server(id) => state.roster.seat(id).is_none(),
                Role::Worker(id) => {
                    !state.scheduler.has(WorkerId(id)) && state.description.is_some()
                }
                Role::Master => false,
            };
            let ticked =
                |role: &Role| (*role, self.absent_ticks.get(role).map_or(0, |ticks| ticks + 1));
            self.absent_ticks = running
                .keys()
                .filter(|role| running[role].stage == Stage::Running)
                .filter(is_absent)
                .map(ticked)
                .collect();
            (
                missing,
                running.keys().copied().filter(|&role| is_surplus(state, role)).collect::<Vec<_>>(),
            )
        });
        for (&role, &ticks) in &self.absent_ticks {
            // A worker has a model to build. Half, so that its replacement has time too.
            let limit = if matches!(role, Role::Server(_)) {
                patience.silence_timeout
            } else {
                Span(patience.connect_timeout.0 / 2)
            };
            if TICK * ticks > limit.0 {
                let cause = format!(
                    "{role} didn't join in {limit} (see {}; --connect-timeout gives a worker longer)",
                    job.folder.logs().path(role).display()
                );
                let departure = Departure::unasked(cause.clone());
                if job.update(|state| state.mourned.insert(role, departure)).is_none() {
                    job.tell_as(EventKind::Lost, cause);
                }
                self.processes.kill(role);
            }
        }
        for role in surplus.into_iter().filter(|&role| self.retiring.insert(role)) {
            match role {
                Role::Worker(_) => self.processes.terminate(role),
                _ => self.processes.kill(role),
            }
        }
        if job.read(|state| !state.doomed.is_empty()) {
            job.update(|state| std::mem::take(&mut state.doomed))
                .into_iter()
                .for_each(|role| self.processes.kill(role));
        }
        let (workers, servers): (Vec<_>, Vec<_>) =
            missing.into_iter().partition(|role| matches!(role, Role::Worker(_)));
        servers.into_iter().try_for_each(|role| self.processes.start(role))?;
        if !self.make_room_for_servers() {
            workers.into_iter().try_for_each(|role| self.processes.start(role))?;
        }
        let members = self.processes.members();
        self.note_hindrances(&members);
        if job.read(|state| state.launched != members) {
            job.update(|state| state.launched = members);
        }
        Ok(())
    }

    /// True while a server waits for a machine.
    fn make_room_for_servers(&mut self) -> bool {
        let needed = self.job.read(|state| match state.servers_in_use {
            0 => state.wanted.num_ps_pods,
            in_use => in_use.min(state.wanted.num_ps_pods),
        });
        let (deference, now) = (defer(&self.processes.members(), needed), Instant::now());
        for role in deference.withdrawn.into_iter().filter(|&role| self.retiring.insert(role)) {
            self.processes.kill(role);
        }
        match deference.spare {
            Some(_) if now < self.shed_at => return true,
            Some(role) if self.retiring.insert(role) => {
                self.job.tell(format!("{role} makes room for a server"));
                self.processes.terminate(role);
            }
            _ => {}
        }
        self.shed_at = now + SHEDDING_PAUSE;
        deference.holds_back
    }

    /// Says what keeps processes from starting, and gives up on a job that can't begin.
    fn note_hindrances(&mut self, members: &BTreeMap<Role, Member>) {
        let (job, now) = (self.job, Instant::now());
        self.hindered.retain(|role, _| {
            members.get(role).is_some_and(|member| member.stage != Stage::Running)
        });
        for (&role, Member { stage, hindrance, .. }) in members {
            let Some(why) = hindrance else { continue };
            let is_alike = |other: &Role| other.parts().0 == role.parts().0;
            if self.hindered.get(&role).is_none_or(|(_, known)| known != stage) {
                // A hundred workers are mostly stuck for one reason.
                let is_news = !self
                    .hindered
                    .iter()
                    .any(|(other, (_, known))| is_alike(other) && known == stage);
                if is_news {
                    job.tell(why);
                }
                self.hindered.insert(role, (now, *stage));
            }
            let has_begun =
                job.order.predecessor.is_some() || job.read(|state| state.progress.started);
            if *stage == Stage::Broken
                && !has_begun
                && !members
                    .iter()
                    .any(|(other, member)| is_alike(other) && member.stage == Stage::Running)
                && now - self.hindered[&role].0 >= BROKEN_PATIENCE
            {
                job.fail(Error::input(why));
            }
        }
    }

    fn note_exit(&mut self, Exit { role, code, preempted, description }: Exit) -> Result<()> {
        let (job, allowed) = (self.job, self.job.settings().max_relaunches);
        let retired = self.retiring.remove(&role);
        self.absent_ticks.remove(&role);
        let own = Departure {
            cause: description,
            preempted: preempted || retired,
            is_external: code.is_none(),
        };
        // A loss that was reported before the exit has the truer cause.
        let earlier = job.read(|state| state.mourned.get(&role).cloned());
        let was_member = match role {
            Role::Worker(id) => job.lose_worker(WorkerId(id), own.clone()),
            Role::Server(id) => job.lose_server(id, own.clone()),
            Role::Master => false,
        };
        let (has_started, is_needless) = job.update(|state| {
            state.mourned.remove(&role);
            state.doomed.remove(&role);
            let is_needless = is_surplus(state, role) || state.stop.is_some();
            state.launched.remove(&role);
            (state.progress.started, is_needless)
        });
        let is_told = was_member || earlier.is_some();
        let Departure { cause, preempted, .. } = earlier.unwrap_or(own);
        if is_needless || preempted {
            return Ok(());
        }
        job.update(|state| state.last_crash = Some(cause.clone()));
        // It chose to exit before the job had begun, and would again.
        if !is_told && !has_started && code.is_some() && job.order.predecessor.is_none() {
            return Err(Error::failed(cause));
        }
        if !is_told {
            job.tell_as(EventKind::Lost, &cause);
        }
        if job.update(|state| state.budget.spend(role, allowed)) {
            return Ok(());
        }
        let spent = format!("{role} has used up --max-relaunches {allowed}");
        let others_remain = job.read(|state| {
            let mut workers = (0..state.wanted.num_workers).map(Role::Worker);
            state.scheduler.workers() > 0
                || workers.any(|role| !state.budget.is_spent(role, allowed))
        });
        let failure = Error::failed(format!("{spent}; the last time, {cause}"));
        match role {
            Role::Worker(_) if others_remain => {
                job.tell(format!("{spent}; the job goes on without it"))
            }
            Role::Worker(_) => job.stop(failure),
            _ => return Err(failure),
        }
        Ok(())
    }
}
