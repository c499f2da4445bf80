//! A worker's leases, and what it does next.

use gradhive_core::{Lease, LeaseId, MinibatchId, Plan, Task};

/// One piece of a task: a minibatch, or the whole of a task that has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Work {
    Initialize { lease: LeaseId },
    Train { lease: LeaseId, step: u64, lane: u32, minibatch: MinibatchId },
    Evaluate { lease: LeaseId, version: u64, epochs: u64, minibatch: MinibatchId, first: bool },
    Conclude { lease: LeaseId },
    Compare { lease: LeaseId },
}

impl Work {
    /// The lease that it is part of.
    pub fn lease(self) -> LeaseId {
        match self {
            Self::Initialize { lease }
            | Self::Train { lease, .. }
            | Self::Evaluate { lease, .. }
            | Self::Conclude { lease }
            | Self::Compare { lease } => lease,
        }
    }

    pub(super) fn needs_weights(self) -> bool {
        matches!(self, Self::Train { .. } | Self::Evaluate { .. })
    }
}

#[derive(Clone, Debug)]
struct Entry {
    lease: Lease,
    /// The step, or the validation minibatch, to do next.
    next: u64,
    end: u64,
    reported: bool,
}

/// The leases that a worker holds, each with how far it has got.
#[derive(Clone, Debug)]
pub(super) struct Agenda {
    plan: Plan,
    entries: Vec<Entry>,
}

impl Agenda {
    /// No leases yet.
    pub(super) fn new(plan: Plan) -> Self {
        Self { plan, entries: Vec::new() }
    }

    /// Takes the master's list of what this worker holds, keeping its place in those it had.
    pub(super) fn assign(&mut self, leases: &[Lease]) {
        self.entries.retain(|entry| leases.contains(&entry.lease));
        for lease in leases {
            if self.entries.iter().all(|entry| entry.lease != *lease) {
                let (next, end) = match &lease.task {
                    Task::Initialize | Task::Conclude { .. } | Task::Compare { .. } => (0, 1),
                    Task::Train { steps: run, .. } | Task::Evaluate { minibatches: run, .. } => {
                        (run.start, run.end)
                    }
                };
                self.entries.push(Entry { lease: lease.clone(), next, end, reported: false });
            }
        }
    }

    /// What `lease` is for.
    pub(super) fn task(&self, lease: LeaseId) -> Option<&Task> {
        self.entries.iter().find(|entry| entry.lease.id == lease).map(|entry| &entry.lease.task)
    }

    /// How many leases have work left.
    pub(super) fn open_leases(&self) -> usize {
        self.entries.iter().filter(|entry| self.work(entry, entry.next).is_some()).count()
    }

    /// What is left, in the order to do it: the lowest step and lane first, since a later step
    /// may be waiting on the servers for an earlier one.
    pub(super) fn upcoming(&self) -> impl Iterator<Item = Work> {
        let mut places: Vec<u64> = self.entries.iter().map(|entry| entry.next).collect();
        std::iter::from_fn(move || {
            let open = self.entries.iter().zip(&mut places);
            let open = open.filter_map(|(entry, place)| Some((self.work(entry, *place)?, place)));
            let (work, place) = open.min_by_key(|(work, _)| match *work {
                Work::Train { minibatch, .. } | Work::Evaluate { minibatch, .. } => minibatch,
                Work::Initialize { .. } | Work::Conclude { .. } | Work::Compare { .. } => {
                    MinibatchId(0)
                }
            })?;
            *place += 1;
            Some(work)
        })
    }

    fn work(&self, entry: &Entry, place: u64) -> Option<Work> {
        let lease = entry.lease.id;
        match entry.lease.task {
            _ if place >= entry.end => None,
            Task::Initialize => Some(Work::Initialize { lease }),
            Task::Conclude { .. } => Some(Work::Conclude { lease }),
            Task::Compare { .. } => Some(Work::Compare { lease }),
            // Only an epoch's last step can lack a lane, and no lease goes past it.
            Task::Train { lane, .. } => Some(Work::Train {
                lease,
                step: place,
                lane,
                minibatch: self.plan.minibatch(place, lane)?,
            }),
            Task::Evaluate { version, epochs, ref minibatches } => {
                let (minibatch, first) = (MinibatchId(place), place == minibatches.start);
                Some(Work::Evaluate { lease, version, epochs, minibatch, first })
            }
        }
    }

    /// Moves past `lease`'s next piece of work. In a synchronous job this confirms its push,
    /// so every server must have acknowledged it.
    pub(super) fn advance(&mut self, lease: LeaseId) {
        self.entries
            .iter_mut()
            .filter(|entry| entry.lease.id == lease)
            .for_each(|entry| entry.next += 1);
    }

    /// Gives up a lease without reporting it.
    pub(super) fn abandon(&mut self, lease: LeaseId) {
        for entry in self.entries.iter_mut().filter(|entry| entry.lease.id == lease) {
            (entry.next, entry.reported) = (entry.end, true);
        }
    }

    /// Some server is at `version`, so every lane had confirmed every step before it.
    pub(super) fn skip_to(&mut self, version: u64) {
        for entry in &mut self.entries {
            if matches!(entry.lease.task, Task::Train { .. }) {
                entry.next = entry.next.max(version.min(entry.end));
            }
        }
    }

    /// Each lane, with the step below which all of its pushes are on every server.
    pub(super) fn confirmations(&self) -> impl Iterator<Item = (u32, u64)> {
        self.entries.iter().filter_map(|entry| match entry.lease.task {
            Task::Train { lane, .. } if !entry.reported => Some((lane, entry.next)),
            _ => None,
        })
    }

    /// Ends `lease` if it has just run out of work, and returns it then.
    pub(super) fn finish(&mut self, lease: LeaseId) -> Option<LeaseId> {
        let place = self.entries.iter().position(|entry| entry.lease.id == lease)?;
        let entry = &self.entries[place];
        let is_over = !entry.reported && self.work(entry, entry.next).is_none();
        self.entries[place].reported |= is_over;
        is_over.then_some(lease)
    }

    /// The leases that have just run out of work. Call it only when the servers have everything
    /// that was owed to them: the last push, and the confirmations.
    pub(super) fn take_finished(&mut self) -> Vec<LeaseId> {
        let finished = |entry: &&Entry| !entry.reported && self.work(entry, entry.next).is_none();
        let ids: Vec<LeaseId> =
            self.entries.iter().filter(finished).map(|entry| entry.lease.id).collect();
        self.entries.iter_mut().for_each(|entry| entry.reported |= ids.contains(&entry.lease.id));
        ids
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lane(lane: u32) -> Lease {
        Lease { id: LeaseId(lane.into()), task: Task::Train { lane, steps: 0..3 } }
    }

    /// Five minibatches in two lanes, so lane 1 has nothing in the last step.
    fn agenda(leases: &[Lease]) -> Agenda {
        let mut agenda = Agenda::new(Plan::new(5, 1, 2, 1));
        agenda.assign(leases);
        agenda
    }

    fn upcoming(agenda: &Agenda) -> Vec<(u64, u32)> {
        let place = |work| match work {
            Work::Train { step, lane, .. } => (step, lane),
            other => panic!("{other:?}"),
        };
        agenda.upcoming().map(place).collect()
    }

    #[test]
    fn one_worker_carries_all_lanes_lowest_step_first() {
        assert_eq!(
            upcoming(&agenda(&[lane(1), lane(0)])),
            [(0, 0), (0, 1), (1, 0), (1, 1), (2, 0)]
        );
    }

    #[test]
    fn a_lane_taken_over_goes_on_from_the_servers_version() {
        let mut agenda = agenda(&[lane(0)]);
        agenda.advance(LeaseId(0));
        agenda.advance(LeaseId(0));
        agenda.assign(&[lane(0), lane(1)]);
        assert_eq!(upcoming(&agenda)[0], (0, 1));
        agenda.skip_to(1);
        assert_eq!(upcoming(&agenda), [(1, 1), (2, 0)]);
        assert_eq!(agenda.confirmations().collect::<Vec<_>>(), [(0, 2), (1, 1)]);
    }

    #[test]
    fn a_finished_lane_is_confirmed_until_it_is_reported_once() {
        let mut agenda = agenda(&[lane(1)]);
        agenda.skip_to(2);
        assert_eq!(agenda.confirmations().collect::<Vec<_>>(), [(1, 2)]);
        assert_eq!(agenda.take_finished(), [LeaseId(1)]);
        agenda.assign(&[lane(1)]);
        assert_eq!((agenda.confirmations().count(), agenda.take_finished()), (0, vec![]));
    }
}
