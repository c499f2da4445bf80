//! Who holds which task. No clock, lock or socket: time comes in, and changes go out.

mod relief;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use gradhive_core::{Lease, LeaseId, Task, WorkerId};

/// How the tasks between two cuts are dealt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dealing {
    /// All at once and evenly, since no synchronous step ends without every lane.
    Lanes,
    /// As workers come free.
    Queue,
}

/// One process with a worker's id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    /// Its `--worker-id`.
    pub id: WorkerId,
    /// Differs for each process.
    pub incarnation: u64,
}

/// Why a worker's call is not from a member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stranger {
    /// It never joined, or was given up on.
    Unknown,
    /// A later process joined with its id.
    Replaced,
}

/// Why a worker's leases were taken back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// No heartbeat came.
    Silent,
    /// It answers, but is stuck on one minibatch.
    Stalled,
}

/// What a heartbeat says.
#[derive(Clone, Copy, Debug, Default)]
pub struct Beat {
    /// Rises with each minibatch.
    pub progress: u64,
    /// Whether it is idle, or waiting on servers.
    pub waiting: bool,
    /// Its own time on a recent minibatch; zero before the first.
    pub pace: Duration,
}

#[derive(Debug)]
struct Member {
    incarnation: u64,
    heard: Instant,
    progress: u64,
    pace: Duration,
    /// When its leases last changed.
    dealt: Instant,
    /// When it last moved, waited, or was handed work.
    moved: Instant,
    /// It answers but doesn't compute, and gets nothing until it does.
    stalled: bool,
    leases: Vec<Lease>,
    revision: u64,
}

/// The workers, and the tasks between two cuts.
#[derive(Debug)]
pub struct Scheduler {
    silence: Duration,
    stall: Duration,
    members: BTreeMap<WorkerId, Member>,
    waiting: VecDeque<Task>,
    dealing: Dealing,
    /// Numbers both leases and revisions.
    counter: u64,
    changed: BTreeSet<WorkerId>,
}

impl Scheduler {
    /// A worker loses its leases after `silence` with no heartbeat, or `stall` with no progress.
    pub fn new(silence: Duration, stall: Duration) -> Self {
        let (members, waiting, changed) = Default::default();
        Self { silence, stall, members, waiting, dealing: Dealing::Queue, counter: 0, changed }
    }

    /// Workers that can be given work.
    pub fn workers(&self) -> usize {
        self.members.values().filter(|member| !member.stalled).count()
    }

    /// Whether some process with this id has joined, and has not been given up on.
    pub fn has(&self, id: WorkerId) -> bool {
        self.members.contains_key(&id)
    }

    /// Whether it holds any task.
    pub fn is_busy(&self, id: WorkerId) -> bool {
        self.members.get(&id).is_some_and(|member| !member.leases.is_empty())
    }

    /// Whether every task has been reported done.
    pub fn is_done(&self) -> bool {
        self.waiting.is_empty() && self.members.values().all(|member| member.leases.is_empty())
    }

    /// The workers whose leases changed since the last call.
    pub fn take_changed(&mut self) -> BTreeSet<WorkerId> {
        std::mem::take(&mut self.changed)
    }

    /// A worker's leases, with a number that changes whenever they do.
    pub fn leases(&self, worker: Identity) -> Result<(u64, &[Lease]), Stranger> {
        match self.members.get(&worker.id) {
            Some(member) if member.incarnation == worker.incarnation => {
                Ok((member.revision, &member.leases))
            }
            Some(_) => Err(Stranger::Replaced),
            None => Err(Stranger::Unknown),
        }
    }

    /// Replaces all tasks, leased or not.
    pub fn begin(&mut self, tasks: impl IntoIterator<Item = Task>, dealing: Dealing, now: Instant) {
        for id in self.members.keys().copied().collect::<Vec<_>>() {
            self.edit(id, |member| (member.leases, member.dealt) = (Vec::new(), now));
        }
        (self.waiting, self.dealing) = (tasks.into_iter().collect(), dealing);
        self.deal(now);
    }

    /// Adds a worker, in place of any other process with its id.
    pub fn join(&mut self, worker: Identity, now: Instant) {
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
            dealt: now,
            moved: now,
            stalled: false,
            leases: vec![],
            revision: 0,
        };
        self.members.insert(id, member);
        self.edit(id, |_| ());
        self.deal(now);
        self.share_lanes(now);
    }

    /// Removes a worker that is gone. Returns the tasks that it held, unless it was no member.
    pub fn leave(&mut self, id: WorkerId, now: Instant) -> Option<Vec<Task>> {
        let held = self.members.get(&id)?.leases.iter().map(|lease| lease.task.clone()).collect();
        self.take_back(id);
        self.members.remove(&id);
        self.deal(now);
        Some(held)
    }

    /// A heartbeat. Progress keeps leases alive, and so does waiting on servers.
    pub fn hear(&mut self, worker: Identity, beat: Beat, now: Instant) -> Result<(), Stranger> {
        self.leases(worker)?;
        let member = self.members.get_mut(&worker.id).ok_or(Stranger::Unknown)?;
        (member.heard, member.pace) = (now, beat.pace);
        if std::mem::replace(&mut member.progress, beat.progress) != beat.progress || beat.waiting {
            member.moved = now;
            if std::mem::take(&mut member.stalled) {
                self.deal(now);
                self.share_lanes(now);
            }
        }
        Ok(())
    }

    /// Ends a lease and returns its task, unless the lease was taken back or has ended already.
    pub fn complete(&mut self, worker: Identity, lease: LeaseId, now: Instant) -> Option<Task> {
        let task = self.leases(worker).ok()?.1.iter().find(|held| held.id == lease)?.task.clone();
        for holder in self.holders(&task) {
            self.revoke(holder, &task, now);
        }
        self.deal(now);
        Some(task)
    }

    /// Takes back the leases of workers that have been silent or stuck for too long.
    pub fn expire(&mut self, now: Instant) -> Vec<(WorkerId, Loss, Vec<Task>)> {
        let verdict = |member: &Member| match () {
            () if now - member.heard >= self.silence => Some(Loss::Silent),
            () if now - member.moved >= self.stall && !member.leases.is_empty() => {
                Some(Loss::Stalled)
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
        for &(id, loss, _) in &lost {
            self.take_back(id);
            match loss {
                Loss::Silent => drop(self.members.remove(&id)),
                Loss::Stalled => drop(self.edit(id, |member| member.stalled = true)),
            }
        }
        self.deal(now);
        lost
    }

    /// For a master that was itself paused, and so heard nobody.
    pub fn restart_timers(&mut self, now: Instant) {
        self.members.values_mut().for_each(|member| (member.heard, member.moved) = (now, now));
    }

    fn deal(&mut self, now: Instant) {
        while let Some((held, id)) = self.loads().min() {
            // A second task lets a worker read ahead, but not while another might go without.
            let room = match self.dealing {
                Dealing::Lanes => true,
                Dealing::Queue => {
                    held == 0 || (held == 1 && self.waiting.len() > self.members.len())
                }
            };
            let Some(task) = room.then(|| self.waiting.pop_front()).flatten() else { return };
            self.grant(id, task, now);
        }
    }

    /// Moves lanes from the busiest workers to a newcomer.
    fn share_lanes(&mut self, now: Instant) {
        self.withdraw_help(now, |_, _| true);
        while let Some(((fewest, idlest), (most, busiest))) =
            self.loads().min().zip(self.loads().max())
        {
            if self.dealing != Dealing::Lanes || most <= fewest + 1 {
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
            .filter(|(_, member)| !member.stalled)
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
            if self.holders(&task).is_empty() {
                self.waiting.push_front(task);
            }
        }
    }

    fn revoke(&mut self, id: WorkerId, task: &Task, now: Instant) {
        self.edit(id, |member| {
            member.leases.retain(|lease| lease.task != *task);
            member.dealt = now;
        });
    }

    /// One worker, or two if the first is being helped.
    fn holders(&self, task: &Task) -> Vec<WorkerId> {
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
