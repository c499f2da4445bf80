//! Which worker holds which task. A task in a worker's hands is a *lease*, which the scheduler can take back.

mod speculation;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use gradhive_core::{Lease, LeaseId, Task, WorkerId};

use crate::messages::{Heartbeat, Identity, Refusal};

/// How tasks are assigned to workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Policy {
    /// All at once and evenly, since no synchronous step ends without every lane.
    Lanes,
    /// As workers come free.
    Queue,
}

/// Why a worker's leases were taken back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Expiry {
    /// No heartbeat came.
    Silent,
    /// It answers, but is stuck on one minibatch.
    Stalled,
}

#[derive(Debug)]
struct Member {
    incarnation: u64,
    heard: Instant,
    progress: u64,
    pace: Duration,
    /// When its leases last changed.
    assigned: Instant,
    /// When it last moved, waited, or was handed work.
    moved: Instant,
    /// It answers but doesn't compute. It is kept here only so that it doesn't join again while it is stuck.
    stalled: bool,
    /// It can't reach some server, and gets nothing until it can.
    cut_off: bool,
    leases: Vec<Lease>,
    revision: u64,
}

impl Member {
    fn can_work(&self) -> bool {
        !self.stalled && !self.cut_off
    }
}

/// The workers, and the tasks between two cuts.
#[derive(Debug)]
pub(crate) struct Scheduler {
    silence: Duration,
    stall: Duration,
    members: BTreeMap<WorkerId, Member>,
    waiting: VecDeque<Task>,
    policy: Policy,
    /// Numbers both leases and revisions.
    counter: u64,
    changed: BTreeSet<WorkerId>,
}

impl Scheduler {
    /// A worker loses its leases after `silence` with no heartbeat, or `stall` with no progress.
    pub(crate) fn new(silence: Duration, stall: Duration) -> Self {
        let (members, waiting, changed) = Default::default();
        Self { silence, stall, members, waiting, policy: Policy::Queue, counter: 0, changed }
    }

    /// Workers that can be given work.
    pub(crate) fn workers(&self) -> usize {
        self.members.values().filter(|member| member.can_work()).count()
    }

    /// Whether some process with this id has joined, and has not been given up on.
    pub(crate) fn has(&self, id: WorkerId) -> bool {
        self.members.contains_key(&id)
    }

    /// Whether it holds any task.
    pub(crate) fn is_busy(&self, id: WorkerId) -> bool {
        self.members.get(&id).is_some_and(|member| !member.leases.is_empty())
    }

    /// Whether every task has been reported done.
    pub(crate) fn is_done(&self) -> bool {
        self.waiting.is_empty() && self.members.values().all(|member| member.leases.is_empty())
    }

    /// The workers whose leases changed since the last call.
    pub(crate) fn take_changed(&mut self) -> BTreeSet<WorkerId> {
        std::mem::take(&mut self.changed)
    }

    /// Which process has joined under this id, if any.
    pub(crate) fn incarnation(&self, id: WorkerId) -> Option<u64> {
        self.members.get(&id).map(|member| member.incarnation)
    }

    /// A worker's leases, with a number that changes whenever they do.
    pub(crate) fn leases(&self, worker: Identity) -> Result<(u64, &[Lease]), Refusal> {
        match self.members.get(&worker.id) {
            Some(member) if member.incarnation == worker.incarnation => {
                Ok((member.revision, &member.leases))
            }
            Some(_) => Err(Refusal::ReplacedWorker),
            None => Err(Refusal::UnknownWorker),
        }
    }

    /// Replaces all tasks, leased or not.
    pub(crate) fn begin(
        &mut self,
        tasks: impl IntoIterator<Item = Task>,
        policy: Policy,
        now: Instant,
    ) {
        for id in self.members.keys().copied().collect::<Vec<_>>() {
            self.edit(id, |member| (member.leases, member.assigned) = (Vec::new(), now));
        }
        (self.waiting, self.policy) = (tasks.into_iter().collect(), policy);
        self.assign_waiting(now);
    }

    /// Adds a worker, in place of any other process with its id.
    pub(crate) fn join(&mut self, worker: Identity, now: Instant) {
        if self.leases(worker).is_ok() {
            return;
        }
        self.take_back(worker.id);
        let Identity { id, incarnation } = worker;
        let member = Member {
            incarnation,
            heard: now,
            progress: 0,
            pace: Duration::ZERO,
            assigned: now,
            moved: now,
            stalled: false,
            cut_off: false,
            leases: vec![],
            revision: 0,
        };
        self.members.insert(id, member);
        self.edit(id, |_| ());
        self.assign_waiting(now);
        self.share_lanes(now);
    }

    /// Removes a worker that is gone. Returns the tasks that it held, unless it was no member.
    pub(crate) fn leave(&mut self, id: WorkerId, now: Instant) -> Option<Vec<Task>> {
        let held = self.members.get(&id)?.leases.iter().map(|lease| lease.task.clone()).collect();
        self.take_back(id);
        self.members.remove(&id);
        self.assign_waiting(now);
        Some(held)
    }

    /// A heartbeat. Progress keeps leases alive, and so does waiting on servers. A stalled worker that
    /// moves again is told to join anew.
    pub(crate) fn hear(
        &mut self,
        worker: Identity,
        beat: &Heartbeat,
        now: Instant,
    ) -> Result<(), Refusal> {
        self.leases(worker)?;
        let member = self.members.get_mut(&worker.id).ok_or(Refusal::UnknownWorker)?;
        (member.heard, member.pace) = (now, beat.pace);
        if std::mem::replace(&mut member.progress, beat.progress) != beat.progress || beat.waiting {
            member.moved = now;
            if member.stalled {
                self.members.remove(&worker.id);
                return Err(Refusal::UnknownWorker);
            }
        }
        Ok(())
    }

    /// Ends a lease and returns its task, unless the lease was taken back or has ended already.
    pub(crate) fn complete(
        &mut self,
        worker: Identity,
        lease: LeaseId,
        now: Instant,
    ) -> Option<Task> {
        let task = self.leases(worker).ok()?.1.iter().find(|held| held.id == lease)?.task.clone();
        for holder in self.lessees(&task) {
            self.revoke(holder, &task, now);
        }
        self.assign_waiting(now);
        Some(task)
    }

    /// Takes back the leases of workers that have been silent or stuck for too long.
    pub(crate) fn expire(&mut self, now: Instant) -> Vec<(WorkerId, Expiry, Vec<Task>)> {
        let verdict = |member: &Member| match () {
            () if now - member.heard >= self.silence => Some(Expiry::Silent),
            () if now - member.moved >= self.stall && !member.leases.is_empty() => {
                Some(Expiry::Stalled)
            }
            () => None,
        };
        let tasks =
            |member: &Member| member.leases.iter().map(|lease| lease.task.clone()).collect();
        let lost: Vec<_> = self
            .members
            .iter()
            .filter_map(|(&id, member)| Some((id, verdict(member)?, tasks(member))))
            .collect();
        for &(id, expiry, _) in &lost {
            self.take_back(id);
            match expiry {
                Expiry::Silent => drop(self.members.remove(&id)),
                Expiry::Stalled => drop(self.edit(id, |member| member.stalled = true)),
            }
        }
        self.assign_waiting(now);
        lost
    }

    /// Moves a worker's tasks to the others while it is cut off from a server. True if that is a change.
    pub(crate) fn set_cut_off(&mut self, id: WorkerId, cut_off: bool, now: Instant) -> bool {
        let Some(member) = self.members.get_mut(&id).filter(|own| own.cut_off != cut_off) else {
            return false;
        };
        member.cut_off = cut_off;
        self.take_back(id);
        self.assign_waiting(now);
        self.share_lanes(now);
        true
    }

    /// How long ago a worker's last heartbeat was.
    pub(crate) fn silence_of(&self, id: WorkerId, now: Instant) -> Option<Duration> {
        Some(now.saturating_duration_since(self.members.get(&id)?.heard))
    }

    fn assign_waiting(&mut self, now: Instant) {
        while let Some((held, id)) = self.loads().min() {
            // A second task lets a worker read ahead, but not while another might go without.
            let room = match self.policy {
                Policy::Lanes => true,
                Policy::Queue => {
                    held == 0 || (held == 1 && self.waiting.len() > self.members.len())
                }
            };
            let Some(task) = room.then(|| self.waiting.pop_front()).flatten() else { return };
            self.grant(id, task, now);
        }
    }

    /// Moves lanes from the busiest workers to a newcomer.
    fn share_lanes(&mut self, now: Instant) {
        self.end_speculation(now, |_, _| true);
        while let Some(((fewest, idlest), (most, busiest))) =
            self.loads().min().zip(self.loads().max())
        {
            if self.policy != Policy::Lanes || most <= fewest + 1 {
                return;
            }
            if let Some(lease) = self.edit(busiest, |member| member.leases.pop()).flatten() {
                self.grant(idlest, lease.task, now);
            }
        }
    }

    fn loads(&self) -> impl Iterator<Item = (usize, WorkerId)> {
        self.members
            .iter()
            .filter(|(_, member)| member.can_work())
            .map(|(&id, member)| (member.leases.len(), id))
    }

    fn grant(&mut self, id: WorkerId, task: Task, now: Instant) {
        let lease = Lease { id: LeaseId(self.counter + 1), task };
        self.edit(id, |member| {
            if member.leases.is_empty() {
                member.moved = now;
            }
            member.leases.push(lease);
        });
    }

    fn take_back(&mut self, id: WorkerId) {
        let leases = self.edit(id, |member| std::mem::take(&mut member.leases));
        // To the front, so that a lost task doesn't hold up the next cut.
        for Lease { task, .. } in leases.into_iter().flatten().rev() {
            if self.lessees(&task).is_empty() {
                self.waiting.push_front(task);
            }
        }
    }

    fn revoke(&mut self, id: WorkerId, task: &Task, now: Instant) {
        self.edit(id, |member| {
            member.leases.retain(|lease| lease.task != *task);
            member.assigned = now;
        });
    }

    /// One worker, or two if the task is being run speculatively.
    fn lessees(&self, task: &Task) -> Vec<WorkerId> {
        let holds = |member: &Member| member.leases.iter().any(|lease| lease.task == *task);
        self.members.iter().filter(|(_, member)| holds(member)).map(|(&id, _)| id).collect()
    }

    /// Changes a member under a new revision.
    fn edit<T>(&mut self, id: WorkerId, change: impl FnOnce(&mut Member) -> T) -> Option<T> {
        let member = self.members.get_mut(&id)?;
        self.counter += 1;
        member.revision = self.counter;
        self.changed.insert(id);
        Some(change(member))
    }
}

#[cfg(test)]
mod tests;
