//! Who holds which task. No clock, lock or socket: time comes in, and changes go out.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use gradhive_core::{Lease, LeaseId, Task, WorkerId};

/// How the tasks between two cuts are dealt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dealing {
    /// All at once and evenly, since no synchronous step ends without every lane.
    Lanes,
    /// As workers come free.
    Queue,
}

/// One process with a worker's id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Identity {
    pub id: WorkerId,
    pub incarnation: u64,
}

/// Why a worker's call is not from a member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stranger {
    /// It never joined, or was given up on.
    Unknown,
    /// A later process joined with its id.
    Replaced,
}

/// Why a worker's leases were taken back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Loss {
    Silent,
    Stalled,
}

#[derive(Debug)]
struct Member {
    incarnation: u64,
    heard: Instant,
    progress: u64,
    /// When it last moved, waited, or was handed work.
    moved: Instant,
    /// It answers but doesn't compute, and gets nothing until it does.
    stalled: bool,
    leases: Vec<Lease>,
    revision: u64,
}

#[derive(Debug)]
pub(crate) struct Scheduler {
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
    pub(crate) fn new(silence: Duration, stall: Duration) -> Self {
        let (members, waiting, changed) = Default::default();
        Self { silence, stall, members, waiting, dealing: Dealing::Queue, counter: 0, changed }
    }

    /// Workers that can be given work.
    pub(crate) fn workers(&self) -> usize {
        self.members.values().filter(|member| !member.stalled).count()
    }

    /// Whether every task has been reported done.
    pub(crate) fn is_done(&self) -> bool {
        self.waiting.is_empty() && self.members.values().all(|member| member.leases.is_empty())
    }

    /// The workers whose leases changed since the last call.
    pub(crate) fn take_changed(&mut self) -> BTreeSet<WorkerId> {
        std::mem::take(&mut self.changed)
    }

    /// A worker's leases, with a number that changes whenever they do.
    pub(crate) fn leases(&self, worker: Identity) -> Result<(u64, &[Lease]), Stranger> {
        match self.members.get(&worker.id) {
            Some(member) if member.incarnation == worker.incarnation => {
                Ok((member.revision, &member.leases))
            }
            Some(_) => Err(Stranger::Replaced),
            None => Err(Stranger::Unknown),
        }
    }

    /// Replaces all tasks, leased or not.
    pub(crate) fn begin(
        &mut self,
        tasks: impl IntoIterator<Item = Task>,
        dealing: Dealing,
        now: Instant,
    ) {
        let ids: Vec<WorkerId> = self.members.keys().copied().collect();
        ids.into_iter().for_each(|id| self.take_back(id));
        (self.waiting, self.dealing) = (tasks.into_iter().collect(), dealing);
        self.deal(now);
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

    /// Removes a worker that is known to be dead.
    pub(crate) fn leave(&mut self, id: WorkerId, now: Instant) {
        self.take_back(id);
        self.members.remove(&id);
        self.deal(now);
    }

    /// A heartbeat. Progress keeps leases alive, and so does waiting on servers.
    pub(crate) fn hear(
        &mut self,
        worker: Identity,
        progress: u64,
        waiting: bool,
        now: Instant,
    ) -> Result<(), Stranger> {
        self.leases(worker)?;
        let member = self.members.get_mut(&worker.id).ok_or(Stranger::Unknown)?;
        member.heard = now;
        if std::mem::replace(&mut member.progress, progress) != progress || waiting {
            member.moved = now;
            if std::mem::take(&mut member.stalled) {
                self.deal(now);
                self.share_lanes(now);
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
        let position = self.leases(worker).ok()?.1.iter().position(|held| held.id == lease)?;
        let task = self.edit(worker.id, |member| member.leases.remove(position).task);
        self.deal(now);
        task
    }

    /// Takes back the leases of workers that have been silent or stuck for too long.
    pub(crate) fn expire(&mut self, now: Instant) -> Vec<(WorkerId, Loss)> {
        let verdict = |member: &Member| match () {
            () if now - member.heard >= self.silence => Some(Loss::Silent),
            () if now - member.moved >= self.stall && !member.leases.is_empty() => {
                Some(Loss::Stalled)
            }
            () => None,
        };
        let lost: Vec<_> =
            self.members.iter().filter_map(|(&id, member)| Some((id, verdict(member)?))).collect();
        for &(id, loss) in &lost {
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
    pub(crate) fn restart_timers(&mut self, now: Instant) {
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
        leases.into_iter().flatten().rev().for_each(|lease| self.waiting.push_front(lease.task));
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
