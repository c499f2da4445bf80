//! How far training has got.

use std::ops::Range;

use rangemap::RangeSet;
use serde::{Deserialize, Serialize};

/// A set of steps, kept as runs. A synchronous job's has one run; an asynchronous job's has gaps.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<(u64, u64)>", into = "Vec<(u64, u64)>")]
pub struct StepSet(RangeSet<u64>);

impl StepSet {
    /// Every step below `end`.
    pub fn below(end: u64) -> Self {
        vec![(0, end)].into()
    }

    /// Adds `step`. False if it was there already.
    pub fn insert(&mut self, step: u64) -> bool {
        let is_new = !self.contains(step);
        self.0.insert(step..step + 1);
        is_new
    }

    /// Adds all of `other`.
    pub fn merge(&mut self, other: &Self) {
        self.0.extend(other.0.iter().cloned());
    }

    /// Whether `step` is in the set.
    pub fn contains(&self, step: u64) -> bool {
        self.0.contains(&step)
    }

    /// How many steps it has, which is the model's version.
    pub fn count(&self) -> u64 {
        self.0.iter().map(|run| run.end - run.start).sum()
    }

    /// The runs of `range` that it lacks.
    pub fn gaps(&self, range: Range<u64>) -> Vec<Range<u64>> {
        self.0.gaps(&range).collect()
    }

    /// The lowest step that it lacks.
    pub fn floor(&self) -> u64 {
        self.0.get(&0).map_or(0, |run| run.end)
    }

    /// One past its highest step.
    pub fn end(&self) -> u64 {
        self.0.last().map_or(0, |run| run.end)
    }
}

impl From<Vec<(u64, u64)>> for StepSet {
    fn from(runs: Vec<(u64, u64)>) -> Self {
        Self(
            runs.into_iter().map(|(start, end)| start..end).filter(|run| !run.is_empty()).collect(),
        )
    }
}

impl From<StepSet> for Vec<(u64, u64)> {
    fn from(set: StepSet) -> Self {
        set.0.into_iter().map(|run| (run.start, run.end)).collect()
    }
}

/// The steps that have been applied in full, and sums over their minibatches.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Applied {
    /// The steps.
    pub steps: StepSet,
    /// Their records.
    pub records: u64,
    /// Each minibatch's loss times its denominator.
    pub loss_sum: f64,
    /// The denominators.
    pub denominator_sum: f64,
    /// The same two sums over the plan's [late steps](crate::Plan::late_steps) alone.
    #[serde(default)]
    pub late_sums: (f64, f64),
}

impl Applied {
    /// The model's version.
    pub fn version(&self) -> u64 {
        self.steps.count()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn runs_behave_as_a_plain_set_and_survive_being_written(steps in prop::collection::vec(0..30u64, 0..120)) {
            let (mut set, mut plain) = (StepSet::default(), BTreeSet::new());
            for step in steps {
                prop_assert_eq!(set.insert(step), plain.insert(step));
            }
            let missing: Vec<u64> = (0..31).filter(|step| !plain.contains(step)).collect();
            prop_assert_eq!((set.floor(), set.count()), (missing[0], plain.len() as u64));
            prop_assert_eq!(set.gaps(0..31).into_iter().flatten().collect::<Vec<_>>(), missing);
            let written = serde_json::to_string(&set).unwrap();
            prop_assert_eq!(serde_json::from_str::<StepSet>(&written).unwrap(), set);
        }
    }
}
