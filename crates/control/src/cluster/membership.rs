//! Which servers and workers are part of the job, and when one counts as lost.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use gradhive_core::settings::Span;
use gradhive_core::{Holder, Placement, Role, Task, WorkerId};

use super::scheduler::{Expiry, Policy, Scheduler};
use super::servers::{Registration, Servers};
use crate::journal::Instance;
use crate::messages::{Heartbeat, Identity, Refusal};

/// A worker that answers, but is this long on one minibatch, loses its leases.
const STALL: Duration = Duration::from_secs(600);
/// A worker's word that it can't reach a server counts once the server has answered the master for
/// this long. Before that, the server may have been the one at fault.
const SOUND_SERVER_AFTER: Duration = Duration::from_secs(2);

/// How many processes of each kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Counts {
    pub workers: u32,
    pub servers: u32,
}

/// Why a process left, which decides whether its tasks are suspected of killing it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Departure {
    /// It was asked to end.
    Preempted,
    /// It was killed from outside, as for lack of memory, or it fell silent.
    Vanished,
    /// It ended or got stuck by itself.
    Crashed,
}

/// A process that is no longer part of the job.
#[derive(Clone, Debug)]
pub(crate) struct Loss {
    pub role: Role,
    pub departure: Departure,
    pub cause: String,
    /// The tasks that a worker may have died of.
    pub tasks: Vec<Task>,
    /// It may still be running, so the launcher should kill it.
    pub may_linger: bool,
}

impl Loss {
    pub(crate) fn new(role: Role, departure: Departure, cause: String) -> Self {
        Self { role, departure, cause, tasks: Vec::new(), may_linger: false }
    }
}

/// A worker that has joined.
#[derive(Clone, Debug)]
pub(crate) struct WorkerInfo {
    pub addr: String,
    pub pid: u32,
    /// In an all-reduce job, its copy of the model.
    pub replica: Option<Instance>,
}

#[derive(Debug)]
pub(crate) struct Membership {
    pub scheduler: Scheduler,
    pub servers: Servers,
    /// What the settings, or `gradhive scale`, ask for.
    pub wanted: Counts,
    /// How many servers hold the model, or are being given it.
    pub servers_in_use: u32,
    workers: BTreeMap<WorkerId, WorkerInfo>,
    /// The workers that have ended, or have said that they are ending, with their incarnations. A call of
    /// theirs may still be on its way, and must not bring them back.
    departed: BTreeSet<(WorkerId, u64)>,
    /// The placement that workers may call. `None` while the servers are being loaded.
    serving: Option<Placement>,
    silence: Span,
    losses: Vec<Loss>,
}

impl Membership {
    pub(crate) fn new(wanted: Counts, inherited: &[Instance], silence: Span, now: Instant) -> Self {
        let (workers, departed, serving, losses) = Default::default();
        Self {
            scheduler: Scheduler::new(silence.0, STALL),
            servers: Servers::new(inherited, now),
            wanted,
            servers_in_use: inherited.len() as u32,
            workers,
            departed,
            serving,
            silence,
            losses,
        }
    }

    /// Servers with lower ids have a place in the job.
    pub(crate) fn server_places(&self) -> u32 {
        self.wanted.servers.max(self.servers_in_use)
    }

    pub(crate) fn workers(&self) -> impl Iterator<Item = (WorkerId, &WorkerInfo)> {
        self.workers.iter().map(|(&id, info)| (id, info))
    }

    /// The workers' copies of the model.
    pub(crate) fn replicas(&self) -> impl Iterator<Item = (Role, &Instance)> {
        self.workers().filter_map(|(id, info)| Some((Role::Worker(id.0), info.replica.as_ref()?)))
    }

    /// The process in `role` that can hold a shard.
    pub(crate) fn instance(&self, role: Role) -> Option<&Instance> {
        match role {
            Role::Server(id) => self.servers.get(id),
            Role::Worker(id) => self.workers.get(&WorkerId(id))?.replica.as_ref(),
            Role::Master => None,
        }
    }

    /// Whether `instance` is still part of the job, in any role.
    pub(crate) fn has(&self, instance: &Instance) -> bool {
        let servers = self.servers.all().map(|(_, own)| own);
        servers.chain(self.replicas().map(|(_, own)| own)).any(|own| own == instance)
    }

    pub(crate) fn serving(&self) -> Option<&Placement> {
        self.serving.as_ref()
    }

    /// Lets workers call `placement`, from their next leases on.
    pub(crate) fn serve(&mut self, placement: Placement) {
        self.serving = Some(placement);
    }

    /// Has the workers drop all their work.
    pub(crate) fn suspend(&mut self, now: Instant) {
        self.serving = None;
        self.scheduler.begin([], Policy::Queue, now);
    }

    /// The losses since the last call.
    pub(crate) fn take_losses(&mut self) -> Vec<Loss> {
        std::mem::take(&mut self.losses)
    }

    /// Takes a process as server `id`. If it replaces another, that one is lost, as `cause` says.
    pub(crate) fn register_server(
        &mut self,
        (id, instance, leaving): (u32, Instance, bool),
        cause: &str,
        now: Instant,
    ) -> Result<(), Refusal> {
        match self.servers.register(id, instance, leaving, now) {
            Registration::Accepted => {}
            Registration::Replaced => {
                let role = Role::Server(id);
                self.losses.push(Loss::new(role, Departure::Crashed, format!("{role} {cause}")));
            }
            Registration::Taken => return Err(Refusal::Taken),
            Registration::Dismissed => return Err(Refusal::Dismissed),
        }
        Ok(())
    }

    /// Adds a worker, in place of any other process with its id. That one counts as having gone by `departure`.
    pub(crate) fn join(
        &mut self,
        worker: Identity,
        info: WorkerInfo,
        departure: Departure,
        now: Instant,
    ) -> Result<(), Refusal> {
        if self.departed.contains(&(worker.id, worker.incarnation)) {
            return Err(Refusal::Dismissed);
        }
        if self.scheduler.leases(worker) == Err(Refusal::ReplacedWorker) {
            let role = Role::Worker(worker.id.0);
            self.lose(Loss::new(role, departure, format!("{role} was restarted")), now);
        }
        self.scheduler.join(worker, now);
        self.workers.insert(worker.id, info);
        Ok(())
    }

    /// Takes a heartbeat. Returns a server that the worker has just been found to be cut off from.
    pub(crate) fn hear(
        &mut self,
        worker: Identity,
        beat: &Heartbeat,
        now: Instant,
    ) -> Result<Option<Holder>, Refusal> {
        self.scheduler.hear(worker, beat, now)?;
        let is_sound = |id: &u32| {
            let since = self.servers.answering_since(*id);
            since.is_some_and(|since| now.saturating_duration_since(since) >= SOUND_SERVER_AFTER)
        };
        let beyond_reach = beat.unreachable.iter().copied().find(is_sound).and_then(|id| {
            Some(Holder { role: Role::Server(id), addr: self.servers.get(id)?.addr.clone() })
        });
        let is_news = match &beyond_reach {
            Some(_) => self.scheduler.set_cut_off(worker.id, true, now),
            None if beat.unreachable.is_empty() => {
                self.scheduler.set_cut_off(worker.id, false, now)
            }
            None => false,
        };
        Ok(beyond_reach.filter(|_| is_news))
    }

    /// Removes a worker that has said why it is ending, so none of its tasks is under suspicion.
    /// False if it was no member.
    pub(crate) fn withdraw(&mut self, worker: Identity, now: Instant) -> bool {
        if self.scheduler.leases(worker).is_err() {
            return false;
        }
        self.scheduler.leave(worker.id, now);
        self.departed.insert((worker.id, worker.incarnation));
        self.workers.remove(&worker.id).is_some()
    }

    /// As [`Self::lose`], for a process that is known to have ended.
    pub(crate) fn lose_for_good(&mut self, loss: Loss, now: Instant) -> bool {
        if let Role::Worker(id) = loss.role {
            let id = WorkerId(id);
            self.departed.extend(self.scheduler.incarnation(id).map(|own| (id, own)));
        }
        self.lose(loss, now)
    }

    /// Removes a process, and gives its tasks to others. False if this master didn't know it, or had
    /// given up on it already.
    pub(crate) fn lose(&mut self, mut loss: Loss, now: Instant) -> bool {
        let was_member = match loss.role {
            Role::Server(id) => self.servers.remove(id),
            Role::Worker(id) => {
                loss.tasks = self.scheduler.leave(WorkerId(id), now).unwrap_or_default();
                self.workers.remove(&WorkerId(id)).is_some()
            }
            Role::Master => false,
        };
        self.losses.extend(was_member.then_some(loss));
        was_member
    }

    /// Gives up on processes that have been silent or stuck for too long. Returns the servers among
    /// them that only an earlier master knew.
    pub(crate) fn expire(&mut self, now: Instant) -> Vec<Role> {
        let silence = self.silence;
        for (id, expiry, tasks) in self.scheduler.expire(now) {
            let role = Role::Worker(id.0);
            let (departure, cause) = match expiry {
                Expiry::Silent => (Departure::Vanished, format!("{role} was silent for {silence}")),
                Expiry::Stalled => {
                    (Departure::Crashed, format!("{role} spent {STALL:?} on one minibatch"))
                }
            };
            // One that stalled and then fell silent has been counted already.
            if self.workers.remove(&id).is_some() {
                self.losses.push(Loss { role, departure, cause, tasks, may_linger: true });
            }
        }
        self.scheduler.speculate(now);
        self.servers.truncate(self.server_places());
        let mut unknown = Vec::new();
        for role in self.servers.silent(silence.0, now).into_iter().map(Role::Server) {
            let loss =
                Loss::new(role, Departure::Vanished, format!("{role} was silent for {silence}"));
            if !self.lose(Loss { may_linger: true, ..loss }, now) {
                unknown.push(role);
            }
        }
        unknown
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_stalled_worker_is_lost_once_however_it_ends() {
        const WORKER: Identity = Identity { id: WorkerId(0), incarnation: 1 };
        let endings: [fn(&mut Membership, Instant) -> bool; 3] = [
            |members, now| {
                let kill = Loss::new(Role::Worker(0), Departure::Vanished, "killed".into());
                members.lose_for_good(kill, now)
            },
            |members, now| members.withdraw(WORKER, now),
            |members, now| members.expire(now + STALL).contains(&Role::Worker(0)),
        ];
        for end in endings {
            let (start, wanted) = (Instant::now(), Counts { workers: 1, servers: 1 });
            let mut members = Membership::new(wanted, &[], Span(Duration::from_secs(25)), start);
            let info = WorkerInfo { addr: String::new(), pid: 0, replica: None };
            members.join(WORKER, info, Departure::Crashed, start).unwrap();
            members.scheduler.begin([Task::Initialize], Policy::Queue, start);
            let stuck =
                Heartbeat { progress: 0, waiting: false, pace: STALL, unreachable: Vec::new() };
            members.hear(WORKER, &stuck, start + STALL).unwrap();
            members.expire(start + STALL);

            assert!(!end(&mut members, start + STALL));
            let causes = Vec::from_iter(members.take_losses().into_iter().map(|loss| loss.cause));
            assert_eq!(causes, ["worker 0 spent 600s on one minibatch"]);
        }
    }

    #[test]
    fn a_late_call_of_a_worker_that_has_ended_neither_joins_nor_displaces_its_successor() {
        let (now, wanted) = (Instant::now(), Counts { workers: 1, servers: 1 });
        let mut members = Membership::new(wanted, &[], Span(Duration::from_secs(25)), now);
        let join = |members: &mut Membership, incarnation| {
            let info = WorkerInfo { addr: String::new(), pid: 0, replica: None };
            members.join(Identity { id: WorkerId(0), incarnation }, info, Departure::Crashed, now)
        };
        for incarnation in [1, 2] {
            join(&mut members, incarnation).unwrap();
            members.lose_for_good(
                Loss::new(Role::Worker(0), Departure::Vanished, "killed".into()),
                now,
            );
        }
        join(&mut members, 3).unwrap();
        assert_eq!(
            [1, 2].map(|ended| join(&mut members, ended)),
            [(); 2].map(|()| Err(Refusal::Dismissed))
        );
        assert_eq!(
            (members.take_losses().len(), members.scheduler.incarnation(WorkerId(0))),
            (2, Some(3))
        );
    }
}
