//! The plan: how minibatches make steps and epochs, and where the cuts are.
//!
//! It depends on the data's size and the job's settings, never on who is alive.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::MinibatchId;

/// Enough to tell a model from a constant, and quick to score.
const LATE_RECORDS: u64 = 1 << 14;

/// More than any stream will have, and few enough for the arithmetic not to overflow.
const ENDLESS_RECORDS: u64 = 1 << 62;

/// The steps of a job. An asynchronous job has one lane, so a step is a minibatch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    /// Records in one epoch.
    pub records: u64,
    /// Records in every minibatch of an epoch but one.
    pub minibatch_size: u64,
    /// Minibatches in every step of an epoch but its last.
    pub lanes: u32,
    /// Passes over the data.
    pub epochs: u64,
    /// Ends the job before its epochs do.
    pub max_steps: Option<u64>,
    /// Steps between evaluations; each epoch if absent.
    pub evaluation_steps: Option<u64>,
}

/// A position with every step before it applied, and none after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cut {
    /// The number of steps before it: the model version there.
    pub step: u64,
    /// Whether an evaluation is scheduled here.
    pub evaluates: bool,
}

impl Plan {
    /// A plan with no step limit that evaluates each epoch.
    pub fn new(records: u64, minibatch_size: u64, lanes: u32, epochs: u64) -> Self {
        Self { records, minibatch_size, lanes, epochs, max_steps: None, evaluation_steps: None }
    }

    /// A stream's plan: one epoch that never ends. Its segments say which records make each step.
    pub fn endless(minibatch_size: u64, lanes: u32) -> Self {
        let records = ENDLESS_RECORDS.next_multiple_of(minibatch_size * u64::from(lanes));
        Self::new(records, minibatch_size, lanes, 1)
    }

    /// Whether it is a stream's.
    pub fn is_endless(&self) -> bool {
        self.records >= ENDLESS_RECORDS
    }

    /// Records in a full step.
    pub fn step_records(&self) -> u64 {
        self.minibatch_size.saturating_mul(self.lanes.into())
    }

    /// Whether the other methods can be called: a plan from the wire may hold zeros.
    pub fn is_valid(&self) -> bool {
        self.records > 0
            && self.minibatch_size > 0
            && self.lanes > 0
            && self.evaluation_steps != Some(0)
    }

    /// Minibatches in one epoch.
    pub fn epoch_minibatches(&self) -> u64 {
        self.records.div_ceil(self.minibatch_size)
    }

    /// Steps in one epoch.
    pub fn epoch_steps(&self) -> u64 {
        self.epoch_minibatches().div_ceil(self.lanes.into())
    }

    /// Steps in the job.
    pub fn steps(&self) -> u64 {
        self.epoch_steps().saturating_mul(self.epochs).min(self.max_steps.unwrap_or(u64::MAX))
    }

    /// The epoch of `step`, which is also the number of epochs finished before it.
    pub fn epoch_of(&self, step: u64) -> u64 {
        step / self.epoch_steps()
    }

    /// How many lanes, from lane 0 up, have a minibatch in `step`.
    pub fn lanes_in(&self, step: u64) -> u32 {
        let before = step % self.epoch_steps() * u64::from(self.lanes);
        (self.epoch_minibatches() - before).min(self.lanes.into()) as u32
    }

    /// The minibatch of `lane` in `step`, unless the step is too short to have one.
    pub fn minibatch(&self, step: u64, lane: u32) -> Option<MinibatchId> {
        let in_epoch = step % self.epoch_steps() * u64::from(self.lanes) + u64::from(lane);
        let id = self.epoch_of(step) * self.epoch_minibatches() + in_epoch;
        (lane < self.lanes_in(step)).then_some(MinibatchId(id))
    }

    /// Records in the job. If it ends inside an epoch, up to one minibatch too many.
    pub fn total_records(&self) -> u64 {
        let partial = self.steps() % self.epoch_steps() * self.step_records();
        self.epoch_of(self.steps()).saturating_mul(self.records).saturating_add(partial)
    }

    /// The job's last steps, whose records stand in for validation data where there is none.
    pub fn late_steps(&self) -> Range<u64> {
        let enough = LATE_RECORDS.div_ceil(self.step_records());
        // At least two, since an epoch's last may have a single record.
        let len = (self.steps() / 4).min(enough).max(2).min(self.epoch_steps());
        self.steps().saturating_sub(len)..self.steps()
    }

    /// The minibatches of [`Self::late_steps`], lane by lane, which is the cheapest order to read.
    pub fn late_minibatches(&self) -> Vec<MinibatchId> {
        let of_lane = |lane| self.late_steps().filter_map(move |step| self.minibatch(step, lane));
        (0..self.lanes).flat_map(of_lane).collect()
    }

    /// The first scheduled cut after `step`: an epoch's end, an evaluation, or the job's end.
    pub fn cut_after(&self, step: u64) -> Option<Cut> {
        let next_multiple = |period: u64| (step / period + 1).saturating_mul(period);
        let period = self.evaluation_steps.unwrap_or(self.epoch_steps());
        let evaluation = next_multiple(period).min(self.steps());
        let cut = evaluation.min(next_multiple(self.epoch_steps()));
        (cut > step).then_some(Cut { step: cut, evaluates: cut == evaluation })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn steps_and_lanes_name_every_minibatch_once_in_order(
            records in 1..200u64, size in 1..20u64, lanes in 1..7u32, epochs in 1..4u64,
        ) {
            let plan = Plan::new(records, size, lanes, epochs);
            let ids: Vec<u64> = (0..plan.steps())
                .flat_map(|step| (0..lanes).filter_map(move |lane| plan.minibatch(step, lane)))
                .map(|id| id.0)
                .collect();
            prop_assert_eq!(ids, (0..records.div_ceil(size) * epochs).collect::<Vec<_>>());
            prop_assert_eq!(plan.total_records(), records * epochs);
        }
    }

    #[test]
    fn the_late_steps_are_a_bounded_last_quarter_with_no_record_twice() {
        let late = |records, epochs| Plan::new(records, 8, 2, epochs).late_steps();
        assert_eq!([late(1, 1), late(320, 1), late(32, 100)], [0..1, 15..20, 198..200]);
        assert_eq!(late(1 << 30, 1).count(), 1024);
        assert_eq!(Plan::new(7, 1, 2, 1).late_minibatches(), [4, 6, 5].map(MinibatchId));
    }

    #[test]
    fn cuts_fall_at_epochs_evaluations_and_the_end() {
        let plan = Plan { evaluation_steps: Some(4), max_steps: Some(11), ..Plan::new(5, 1, 1, 3) };
        let cuts = std::iter::successors(plan.cut_after(0), |cut| plan.cut_after(cut.step));
        let cuts: Vec<_> = cuts.map(|cut| (cut.step, cut.evaluates)).collect();
        assert_eq!(cuts, [(4, true), (5, false), (8, true), (10, false), (11, true)]);
    }
}
