//! Finds a task that kills every worker that it is given to, so that the job can stop and name it.

use std::collections::HashMap;
use std::time::Instant;

use gradhive_core::{Plan, Task, WorkerId};

use super::position::Position;

/// A job fails after this many deaths on one minibatch, or rollbacks with no step between them.
pub(crate) const MAX_ATTEMPTS: u32 = 3;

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
/// A dead worker can't say what killed it. The suspect is the first of its minibatches that the servers
/// lack. Other workers may have trained past the true one by the time the master looks, and then a
/// harmless minibatch is suspected. So a further death counts against a minibatch only if it came
/// after the job was seen to stand at that minibatch.
#[derive(Debug, Default)]
pub(crate) struct Blame(HashMap<Task, Suspicion>);

impl Blame {
    /// Clears the minibatches that have been applied after all.
    pub(crate) fn clear_applied(&mut self, position: &Position) {
        self.0.retain(|task, _| matches!(task, Task::Train { steps, .. } if !position.anywhere.contains(steps.start)));
    }

    /// The work that has now used up its attempts, if any. A training task is cut to one minibatch.
    /// The `position` was taken between the death and `now`.
    pub(crate) fn charge(
        &mut self,
        death: &Death,
        (position, now): (&Position, Instant),
        plan: &Plan,
    ) -> Option<Task> {
        let first_lacking = |task: &Task| match task {
            Task::Train { lane, steps } => {
                let step = position.anywhere.gaps(steps.clone()).first()?.start;
                let is_pushed =
                    position.held_lanes.contains(lane) || plan.minibatch(step, *lane).is_none();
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
        let is_inferred = matches!(suspect, Task::Train { .. });
        if is_inferred && !victims.is_empty() && death.noticed <= *since {
            return None;
        }
        // Workers that share a machine or a leak are killed together, and each inherits the work of
        // the one before. Such deaths show nothing about the work until a replacement dies on it too.
        let is_telling = !death.is_external || victims.contains(&death.worker);
        victims.push(death.worker);
        (is_telling && victims.len() >= MAX_ATTEMPTS as usize).then_some(suspect)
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
            let position = Position {
                anywhere: StepSet::below(version),
                held_lanes: vec![0],
                ..Position::default()
            };
            self.blame.clear_applied(&position);
            self.blame.charge(&death, (&position, self.now), &Plan::new(30, 1, 3, 1))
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
}
