//! The asynchronous job's record of which minibatches were applied.

use std::collections::BTreeSet;

/// A set of steps that is small when it has few gaps.
#[derive(Debug, Default)]
pub(crate) struct Ledger {
    /// Every step below this is in the set.
    floor: u64,
    above: BTreeSet<u64>,
}

impl Ledger {
    /// Adds `step`. False if it was there already.
    pub(crate) fn record(&mut self, step: u64) -> bool {
        if step < self.floor || !self.above.insert(step) {
            return false;
        }
        while self.above.remove(&self.floor) {
            self.floor += 1;
        }
        true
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
        fn the_ledger_is_a_set_that_stores_only_its_gaps(steps in prop::collection::vec(0..30u64, 0..120)) {
            let (mut ledger, mut plain) = (Ledger::default(), BTreeSet::new());
            for step in steps {
                prop_assert_eq!(ledger.record(step), plain.insert(step));
            }
            let first_gap = (0..).find(|step| !plain.contains(step)).unwrap();
            prop_assert_eq!(ledger.above, plain.split_off(&first_gap));
        }
    }
}
