//! When to stop trying again. No clock, lock or socket.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use gradhive_core::{Plan, Role, Task, WorkerId};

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
    pub worker: WorkerId,
    pub cause: String,
    /// It was killed from outside, as for lack of memory, or it fell silent.
    pub is_external: bool,
    /// When the master learnt of it.
    pub noticed: Instant,
    pub tasks: Vec<Task>,
}

/// The deaths that count against one piece of work.
#[derive(Debug)]
struct Suspicion {
    /// When the servers were first seen to lack it.
    since: Instant,
    victims: Vec<WorkerId>,
}

/// Counts deaths against the work that the dead were on.
///
/// A worker can't say what killed it, but the servers show the first work of its that they lack.
/// If others have got past that by then, a wrong minibatch is blamed, but only once: a further death
/// counts only if it came after the job was seen to stand at that minibatch.
#[derive(Debug, Default)]
pub(crate) struct Blame(HashMap<Task, Suspicion>);

impl Blame {
    /// Clears the minibatches that have been applied after all.
    pub(crate) fn acquit(&mut self, reading: &Reading) {
        self.0.retain(|task, _| matches!(task, Task::Train { steps, .. } if !reading.anywhere.contains(steps.start)));
    }

    /// The work that has now had its last strike, if any. A training task is cut to one minibatch.
    /// The `reading` was taken between the death and `now`.
    pub(crate) fn charge(
        &mut self,
        death: &Death,
        (reading, now): (&Reading, Instant),
        plan: &Plan,
    ) -> Option<Task> {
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
        let Suspicion { since, victims } =
            self.0.entry(suspect.clone()).or_insert(Suspicion { since: now, victims: Vec::new() });
        let is_from_reading = matches!(suspect, Task::Train { .. });
        if is_from_reading && !victims.is_empty() && death.noticed <= *since {
            return None;
        }
        // Workers that share a machine or a leak are killed together, and each inherits the work of
        // the one before. Such deaths show nothing about the work until a replacement dies on it too.
        let is_telling = !death.is_external || victims.contains(&death.worker);
        victims.push(death.worker);
        (is_telling && victims.len() >= STRIKES as usize).then_some(suspect)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use gradhive_core::StepSet;

    use super::*;

    /// A job of three lanes, whose lane 0 has always pushed the next step.
    struct Trial {
        blame: Blame,
        now: Instant,
    }

    impl Trial {
        fn new() -> Self {
            Self { blame: Blame::default(), now: Instant::now() }
        }

        fn crash(&mut self, worker: u32, lanes: &[u32]) -> Death {
            self.now += Duration::from_secs(1);
            Death {
                worker: WorkerId(worker),
                cause: String::new(),
                is_external: false,
                noticed: self.now,
                tasks: lanes.iter().map(|&lane| Task::Train { lane, steps: 0..10 }).collect(),
            }
        }

        /// Judges `death` by servers that are at `version`.
        fn charge(&mut self, death: Death, version: u64) -> Option<Task> {
            let reading = Reading {
                anywhere: StepSet::below(version),
                held_lanes: vec![0],
                ..Reading::default()
            };
            self.blame.acquit(&reading);
            self.blame.charge(&death, (&reading, self.now), &Plan::new(30, 1, 3, 1))
        }
    }

    const CONVICTED: Option<Task> = Some(Task::Train { lane: 1, steps: 4..5 });

    #[test]
    fn the_third_death_on_one_minibatch_convicts_it_and_a_waiting_worker_blames_nothing() {
        let mut trial = Trial::new();
        let mut charge = |worker, lanes: &[u32], version| {
            let death = trial.crash(worker, lanes);
            trial.charge(death, version)
        };
        let innocent =
            [charge(0, &[1], 3), charge(0, &[0], 4), charge(0, &[0], 4), charge(0, &[0], 4)];
        assert!(innocent.iter().all(Option::is_none));
        let guilty = [charge(0, &[2, 1, 0], 4), charge(1, &[1], 4), charge(2, &[0, 1], 4)];
        assert_eq!(guilty, [None, None, CONVICTED]);
    }

    #[test]
    fn deaths_on_earlier_steps_that_are_judged_late_count_as_one() {
        let mut trial = Trial::new();
        let late = [(); 3].map(|()| trial.crash(0, &[1]));
        assert_eq!(late.map(|death| trial.charge(death, 4)), [None, None, None]);
        let timely = [(); 2].map(|()| {
            let death = trial.crash(0, &[1]);
            trial.charge(death, 4)
        });
        assert_eq!(timely, [None, CONVICTED]);
    }

    #[test]
    fn workers_that_are_killed_together_convict_nothing_until_a_replacement_dies() {
        let mut trial = Trial::new();
        let verdicts = [0, 1, 2, 3, 0].map(|worker| {
            let death = Death { is_external: true, ..trial.crash(worker, &[1]) };
            trial.charge(death, 4)
        });
        assert_eq!(verdicts, [None, None, None, None, CONVICTED]);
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
