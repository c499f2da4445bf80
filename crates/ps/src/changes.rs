//! Which rows a synchronous step may change, known before it is applied.
//!
//! All other rows are the same after the step as before it. So a worker can have those of its next
//! minibatch early, while it still computes this one, and gets the same bits as if it had waited.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

/// With so many bits for each id, at most one row in 16 is wrongly taken for changed.
const BITS_PER_ID: usize = 16;
const MOST_BITS: usize = 1 << 28;
/// 2^64 over the golden ratio. The top bits of an id's product with it depend on all of the id.
const SCATTER: u64 = 0x9e37_79b9_7f4a_7c15;

/// A Bloom filter with one hash. It may name a row that doesn't change, which is then only sent late.
#[derive(Debug)]
pub(crate) struct Changes(Mutex<Vec<u64>>);

impl Changes {
    fn new(expected_ids: usize) -> Self {
        let bits = (BITS_PER_ID * expected_ids).clamp(64, MOST_BITS).next_power_of_two();
        Self(vec![0; bits / 64].into())
    }

    /// Adds `ids`, of whichever tables.
    pub(crate) fn add(&self, ids: &[u64]) {
        let words = &mut self.0.lock()[..];
        for &id in ids {
            let (word, bit) = place(id, words.len());
            words[word] |= bit;
        }
    }

    /// For each of `ids`, whether its row may change.
    pub(crate) fn includes(&self, ids: &[u64]) -> Vec<bool> {
        let words = &self.0.lock()[..];
        ids.iter()
            .map(|&id| place(id, words.len()))
            .map(|(word, bit)| words[word] & bit != 0)
            .collect()
    }
}

fn place(id: u64, words: usize) -> (usize, u64) {
    let bit = id.wrapping_mul(SCATTER) >> (u64::BITS - (64 * words).ilog2());
    (bit as usize / 64, 1 << (bit % 64))
}

/// The changes of the steps that are under way, each under the version that it leads to.
#[derive(Debug, Default)]
pub(crate) struct ComingChanges(Mutex<BTreeMap<u64, Arc<Changes>>>);

impl ComingChanges {
    /// Those that lead to version `next`, in a shard that is at `version`.
    pub(crate) fn leading_to(&self, next: u64, version: u64, expected_ids: usize) -> Arc<Changes> {
        let mut all = self.0.lock();
        all.retain(|&own, _| own >= version);
        all.entry(next).or_insert_with(|| Changes::new(expected_ids).into()).clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_added_id_is_included_and_few_others_are() {
        let (changes, ids) = (Changes::new(1000), Vec::from_iter((0..11_000).map(|id| id * 256)));
        changes.add(&ids[..1000]);
        let included = changes.includes(&ids);
        assert!(!included[..1000].contains(&false));
        assert!(included[1000..].iter().filter(|&&is_in| is_in).count() < 1000);
    }
}
