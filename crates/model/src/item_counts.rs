//! How often each item comes in the training data, and negatives drawn by that.

use gradhive_core::random::Rng;
use serde::{Deserialize, Serialize};

/// The items of the training data.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ItemCounts {
    /// Ascending.
    ids: Vec<u64>,
    counts: Vec<u64>,
    total: u64,
    /// The running sum of the counts' square roots. Negatives are drawn by those, so that popular items,
    /// which are the likeliest mistakes, come often, and rare ones still come.
    cumulative: Vec<f64>,
}

impl ItemCounts {
    /// From each distinct id with its count.
    pub fn new(items: impl Iterator<Item = (u64, u64)>) -> Self {
        let mut items = Vec::from_iter(items.filter(|&(_, count)| count > 0));
        items.sort_unstable();
        let (ids, counts): (Vec<_>, Vec<_>) = items.into_iter().unzip();
        let running = counts.iter().scan(0.0, |sum, &count| {
            *sum += (count as f64).sqrt();
            Some(*sum)
        });
        Self { cumulative: running.collect(), total: counts.iter().sum(), ids, counts }
    }

    /// The ids, and their counts.
    pub fn parts(&self) -> (&[u64], &[u64]) {
        (&self.ids, &self.counts)
    }

    /// How many events have this item.
    pub fn count(&self, id: u64) -> u64 {
        self.ids.binary_search(&id).map_or(0, |place| self.counts[place])
    }

    /// The share of the events that have this item.
    pub fn share(&self, id: u64) -> f64 {
        self.count(id) as f64 / self.total.max(1) as f64
    }

    /// The chance that `id` is the item of any of so many random `events`.
    pub(crate) fn chance_among(&self, id: u64, events: usize) -> f64 {
        // An item of the validation data may be new, and then counts as having come once.
        at_least_once(self.count(id).max(1) as f64 / self.total.max(1) as f64, events)
    }

    /// The distinct items of so many `draws`, each with the chance that it had to be among them.
    /// With no more items than draws, that is all of them.
    pub(crate) fn sample(&self, draws: usize, rng: &mut Rng) -> Vec<(u64, f64)> {
        let Some(&sum) = self.cumulative.last().filter(|_| self.ids.len() > draws) else {
            return self.ids.iter().map(|&id| (id, 1.0)).collect();
        };
        let draw = |_| {
            let point = (rng.bits() >> 11) as f64 / (1u64 << 53) as f64 * sum;
            self.cumulative.partition_point(|&end| end <= point).min(self.ids.len() - 1)
        };
        let mut places = Vec::from_iter((0..draws).map(draw));
        places.sort_unstable();
        places.dedup();
        let chance = |place: usize| at_least_once((self.counts[place] as f64).sqrt() / sum, draws);
        places.into_iter().map(|place| (self.ids[place], chance(place))).collect()
    }
}

fn at_least_once(chance: f64, tries: usize) -> f64 {
    -libm::expm1(tries as f64 * libm::log1p(-chance))
}

#[cfg(test)]
mod tests {
    use gradhive_core::random::Purpose;

    use super::*;

    #[test]
    fn each_item_is_drawn_as_often_as_its_stated_chance() {
        const ROUNDS: u64 = 20_000;
        let counts = ItemCounts::new((0..20).map(|id| (id, id * id * id)));
        // An item that counts as one over its chance should add up to the number of rounds.
        let mut totals = [0.0; 20];
        for seed in 0..ROUNDS {
            for (id, chance) in counts.sample(8, &mut Rng::new(seed, Purpose::Negatives, &[])) {
                totals[id as usize] += 1.0 / chance / ROUNDS as f64;
            }
        }
        assert_eq!(totals[0], 0.0);
        assert!(totals[3..].iter().all(|total| (total - 1.0).abs() < 0.08), "{totals:?}");
        assert_eq!(counts.sample(19, &mut Rng::new(0, Purpose::Negatives, &[])).len(), 19);
    }
}
