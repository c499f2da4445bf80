//! Speculative execution: a slow worker's task is given to a second one too. Every task is safe to run twice.

use std::collections::HashMap;

use super::*;

/// How long a worker stands idle before it repeats another's task.
const IDLE: Duration = Duration::from_secs(1);
/// A heartbeat may be this late with nothing wrong.
const BEAT_SLACK: Duration = Duration::from_secs(1);
/// A lane is shared when its holder is this many times as slow as its helper would be with it,
/// and taken back at half that.
const SLOWNESS: u32 = 4;
/// Below this, a difference in pace is the scheduling of a busy machine.
const LEAST_PACE: Duration = Duration::from_millis(10);
/// Assumed until some worker has finished a minibatch.
const FIRST_PACE: Duration = Duration::from_secs(1);

impl Member {
    /// Its time for a minibatch, going by the one that it is on if that is overdue.
    fn behind(&self, now: Instant) -> Duration {
        self.pace.max(now.saturating_duration_since(self.moved).saturating_sub(BEAT_SLACK))
    }

    fn is_responsive(&self, now: Instant) -> bool {
        self.can_work() && now.saturating_duration_since(self.moved) <= BEAT_SLACK
    }
}

impl Scheduler {
    /// Shares the tasks that hold the job up, and stops sharing those that no longer do.
    pub(crate) fn speculate(&mut self, now: Instant) {
        match self.policy {
            Policy::Queue if self.waiting.is_empty() => self.speculate_on_queue(now),
            Policy::Queue => {}
            Policy::Lanes => self.speculate_on_lanes(now),
        }
    }

    fn speculate_on_queue(&mut self, now: Instant) {
        let is_idle = |member: &Member| {
            member.leases.is_empty()
                && member.is_responsive(now)
                && now.saturating_duration_since(member.assigned) >= IDLE
        };
        let idle: Vec<_> =
            self.members.iter().filter(|(_, member)| is_idle(member)).map(|(&id, _)| id).collect();
        if idle.is_empty() {
            return;
        }
        let mut unshared = self.unshared();
        unshared.sort_by_key(|(holder, _)| std::cmp::Reverse(self.members[holder].behind(now)));
        for (helper, (_, task)) in idle.into_iter().zip(unshared) {
            self.grant(helper, task, now);
        }
    }

    fn speculate_on_lanes(&mut self, now: Instant) {
        let paces = self.members.values().map(|member| member.pace).filter(|pace| !pace.is_zero());
        let fastest = paces.min().unwrap_or(FIRST_PACE).max(LEAST_PACE);
        let cost = |helper: &Member, lanes: usize| helper.pace.max(fastest) * lanes as u32;
        self.end_speculation(now, |holder, helper| {
            !helper.is_responsive(now)
                || holder.behind(now) < cost(helper, helper.leases.len()) * SLOWNESS / 2
        });
        for (holder, task) in self.unshared() {
            let behind = self.members[&holder].behind(now);
            if behind <= fastest * SLOWNESS {
                continue;
            }
            let others = self
                .members
                .iter()
                .filter(|&(&id, member)| id != holder && member.is_responsive(now));
            let best =
                others.map(|(&id, member)| (cost(member, member.leases.len() + 1), id)).min();
            if let Some((_, helper)) = best.filter(|&(cost, _)| behind > cost * SLOWNESS) {
                self.grant(helper, task, now);
            }
        }
    }

    /// Takes shared lanes from their second holder, where `is_needless` says so of the two.
    pub(super) fn end_speculation(
        &mut self,
        now: Instant,
        is_needless: impl Fn(&Member, &Member) -> bool,
    ) {
        if self.policy != Policy::Lanes {
            return;
        }
        for (task, lessees) in self.holdings() {
            if let [holder, helper] = lessees[..]
                && is_needless(&self.members[&holder], &self.members[&helper])
            {
                self.revoke(helper, &task, now);
            }
        }
    }

    fn unshared(&self) -> Vec<(WorkerId, Task)> {
        let alone = self.holdings().into_iter().filter(|(_, lessees)| lessees.len() == 1);
        alone.map(|(task, lessees)| (lessees[0], task)).collect()
    }

    /// Each leased task with its lessees, all in the order of their leases.
    fn holdings(&self) -> Vec<(Task, Vec<WorkerId>)> {
        let all = self
            .members
            .iter()
            .flat_map(|(&id, member)| member.leases.iter().map(move |lease| (id, lease)));
        let mut leases: Vec<_> = all.collect();
        leases.sort_by_key(|(_, lease)| lease.id);
        let (mut places, mut holdings) = (HashMap::new(), Vec::<(Task, Vec<WorkerId>)>::new());
        for (holder, lease) in leases {
            let place = *places.entry(&lease.task).or_insert_with(|| {
                holdings.push((lease.task.clone(), Vec::new()));
                holdings.len() - 1
            });
            holdings[place].1.push(holder);
        }
        holdings
    }
}
