//! When to stop trying again. No clock, lock or socket.

use std::collections::{BTreeMap, HashMap};

use gradhive_core::{Plan, Role, Task};

use crate::cluster::Reading;

/// Deaths on one minibatch, or rollbacks with no step between them, that fail a job.
pub(crate) const STRIKES: u32 = 3;

/// The relaunches that each process has used since the job last got further.
#[derive(Debug, Default)]
pub(crate) struct Budget(BTreeMap<Role, u32>);

impl Budget {
    /// Counts a death. False if it is one more than `allowed`.
    pub(crate) fn spend(&mut self, role: Role, allowed: u32) -> bool {
        *self.0.entry(role).or_default() += 1;
        !self.is_spent(role, allowed)
    }

    pub(crate) fn is_spent(&self, role: Role, allowed: u32) -> bool {
        self.0.get(&role).is_some_and(|&deaths| deaths > allowed)
    }

    pub(crate) fn refill(&mut self, deserves: impl Fn(Role) -> bool) {
        self.0.retain(|&role, _| !deserves(role));
    }
}

/// A worker that died unasked.
#[derive(Clone, Debug)]
pub(crate) struct Death {
    pub cause: String,
    pub tasks: Vec<Task>,
}

/// Counts deaths against the work that the dead were on.
///
/// A worker can't say what killed it, but the servers show the first work of its that they lack.
/// If others have got past that by then, a wrong minibatch is blamed, but only once: work that kills
/// every worker is never got past.
#[derive(Debug, Default)]
pub(crate) struct Blame(HashMap<Task, u32>);

impl Blame {
    /// Clears the minibatches that have been applied after all.
    pub(crate) fn acquit(&mut self, reading: &Reading) {
        self.0.retain(|task, _| matches!(task, Task::Train { steps, .. } if !reading.anywhere.contains(steps.start)));
    }

    /// The work that has now had its last strike, if any. A training task is cut to one minibatch.
    pub(crate) fn charge(&mut self, death: &Death, reading: &Reading, plan: &Plan) -> Option<Task> {
        let first_lacking = |task: &Task| match task {
            Task::Train { lane, steps } => {
                let step = reading.anywhere.gaps(steps.clone()).first()?.start;
                let is_pushed =
                    reading.held_lanes.contains(lane) || plan.minibatch(step, *lane).is_none();
                (!is_pushed)
                    .then_some(((step, *lane), Task::Train { lane: *lane, steps: step..step + 1 }))
            }
            Task::Evaluate { minibatches, .. } => Some(((minibatches.start, 0), task.clone())),
            Task::Initialize | Task::Conclude { .. } | Task::Compare { .. } => {
                Some(((0, 0), task.clone()))
            }
        };
        let (_, suspect) =
            death.tasks.iter().filter_map(first_lacking).min_by_key(|(place, _)| *place)?;
        let strikes = self.0.entry(suspect.clone()).or_default();
        *strikes += 1;
        (*strikes >= STRIKES).then_some(suspect)
    }
}

#[cfg(test)]
mod tests {
    use gradhive_core::StepSet;

    use super::*;

    #[test]
    fn the_third_death_on_one_minibatch_convicts_it_and_a_waiting_worker_blames_nothing() {
        let (plan, mut blame) = (Plan::new(30, 1, 3, 1), Blame::default());
        let mut charge = |lanes: &[u32], version| {
            let tasks = lanes.iter().map(|&lane| Task::Train { lane, steps: 0..10 }).collect();
            let reading = Reading {
                anywhere: StepSet::below(version),
                held_lanes: vec![0],
                ..Reading::default()
            };
            blame.charge(&Death { cause: String::new(), tasks }, &reading, &plan)
        };
        let innocent = [charge(&[0], 4), charge(&[0], 4), charge(&[0], 4), charge(&[1], 3)];
        assert!(innocent.iter().all(Option::is_none));
        let guilty = [charge(&[2, 1, 0], 4), charge(&[1], 4), charge(&[0, 1], 4)];
        assert_eq!(guilty, [None, None, Some(Task::Train { lane: 1, steps: 4..5 })]);
    }

    #[test]
    fn a_budget_runs_out_for_one_process_and_is_refilled() {
        let (mut budget, role) = (Budget::default(), Role::Worker(1));
        assert_eq!([(); 3].map(|()| budget.spend(role, 2)), [true, true, false]);
        assert!(budget.spend(Role::Worker(0), 2));
        budget.refill(|other| other == role);
        assert!(!budget.is_spent(role, 2));
    }
}
