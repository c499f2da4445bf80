//! Area under the ROC curve, from mergeable state of bounded size.

/// Up to this many distinct scores the area is exact. Beyond it, neighbours are treated as ties.
const MAX_BINS: usize = 1 << 20;

/// The weight of each class at one score.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bin(pub u32, pub [f64; 2]);

/// The scores of a binary label.
#[derive(Clone, Debug, Default, PartialEq)]
#[allow(missing_docs)]
pub struct Auc {
    pub bins: Vec<Bin>,
    /// Low bits of every score's key that are ignored.
    pub dropped_bits: u32,
}

impl Auc {
    pub(super) fn add(&mut self, score: f32, positive: bool, weight: f64) {
        // Adding zero turns -0 into 0. Then map the bits to an integer with the same order.
        let bits = (score + 0.0).to_bits();
        let key = if bits >> 31 == 1 { !bits } else { bits | 1 << 31 };
        self.bins.push(Bin(key, if positive { [0.0, weight] } else { [weight, 0.0] }));
        self.bound();
    }

    pub(super) fn merge(&mut self, other: &Self) {
        self.bins.extend(&other.bins);
        self.dropped_bits = self.dropped_bits.max(other.dropped_bits);
        self.bound();
    }

    /// `None` unless both classes were seen.
    pub(super) fn value(&self) -> Option<f64> {
        let mut sorted = self.clone();
        sorted.compact();
        let (mut negatives, mut positives, mut area) = (0.0, 0.0, 0.0);
        for Bin(_, [negative, positive]) in sorted.bins {
            area += positive * (negatives + negative / 2.0);
            negatives += negative;
            positives += positive;
        }
        (negatives > 0.0 && positives > 0.0).then(|| area / (negatives * positives))
    }

    fn bound(&mut self) {
        if self.bins.len() > 2 * MAX_BINS {
            self.compact();
        }
    }

    fn compact(&mut self) {
        self.bins.sort_by_key(|bin| bin.0);
        loop {
            let dropped = self.dropped_bits.min(31);
            self.bins.dedup_by(|next, kept| {
                let tied = next.0 >> dropped == kept.0 >> dropped;
                if tied {
                    kept.1 = [kept.1[0] + next.1[0], kept.1[1] + next.1[1]];
                }
                tied
            });
            if self.bins.len() <= MAX_BINS {
                return;
            }
            self.dropped_bits += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use gradhive_core::random::{Purpose, Rng};

    use super::*;

    #[test]
    fn millions_of_scores_take_bounded_memory_and_keep_the_area() {
        let (mut auc, mut rng) = (Auc::default(), Rng::new(0, Purpose::Minibatch, &[]));
        for _ in 0..5_000_000 {
            // A score that is the true probability, uniform in [0, 1), has an area of 5/6.
            let score = rng.unit();
            auc.add(score, rng.unit() < score, 1.0);
        }
        assert!(auc.bins.len() <= 2 * MAX_BINS && auc.dropped_bits > 0);
        assert!((auc.value().unwrap() - 5.0 / 6.0).abs() < 1e-3);
    }
}
