//! Counts for a sample of a column's distinct values, in bounded memory.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::ops::AddAssign;

/// The keys are hashes already.
#[derive(Debug, Default)]
struct Unchanged(u64);

impl Hasher for Unchanged {
    fn write(&mut self, _: &[u8]) {
        unreachable!("the keys are u64");
    }

    fn write_u64(&mut self, key: u64) {
        self.0 = key;
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

/// A value's hash decides whether it is in the sample, so one that is has all its rows counted,
/// and the order of the rows doesn't change which are.
#[derive(Debug)]
pub(crate) struct Distinct<T> {
    most_values: usize,
    /// One value in two to this power is taken.
    level: u32,
    totals: HashMap<u64, T, BuildHasherDefault<Unchanged>>,
    /// All that were added, in the sample or not.
    pub rows: u64,
}

/// It goes by the middle bits, since the map goes by the lowest and the highest.
fn is_taken(hash: u64, level: u32) -> bool {
    (hash >> 20).trailing_zeros() >= level
}

impl<T: AddAssign + Default> Distinct<T> {
    pub(crate) fn new(most_values: usize) -> Self {
        Self { most_values, level: 0, totals: HashMap::default(), rows: 0 }
    }

    #[inline]
    pub(crate) fn add(&mut self, hash: u64, row: T) {
        self.rows += 1;
        self.add_total(hash, row);
    }

    #[inline]
    fn add_total(&mut self, hash: u64, total: T) {
        if is_taken(hash, self.level) {
            *self.totals.entry(hash).or_default() += total;
            while self.totals.len() > self.most_values {
                self.thin(self.level + 1);
            }
        }
    }

    #[cold]
    fn thin(&mut self, level: u32) {
        self.level = level;
        self.totals.retain(|&hash, _| is_taken(hash, level));
    }

    pub(crate) fn merge(&mut self, later: Self) {
        self.rows += later.rows;
        if later.level > self.level {
            self.thin(later.level);
        }
        later.totals.into_iter().for_each(|(hash, total)| self.add_total(hash, total));
    }

    /// In no order.
    pub(crate) fn totals(&self) -> impl Iterator<Item = &T> {
        self.totals.values()
    }

    /// An estimate of how many of all the column's values are like `sampled` of those in the sample.
    pub(crate) fn scaled_up(&self, sampled: usize) -> f64 {
        sampled as f64 * 2f64.powi(self.level as i32)
    }

    /// The share of the rows whose value came only once.
    pub(crate) fn share_seen_once(&self, count: impl Fn(&T) -> u64) -> f64 {
        let once = self.totals().filter(|total| count(total) == 1).count();
        (self.scaled_up(once) / self.rows.max(1) as f64).min(1.0)
    }

    /// The hash of the column's value, if it has only one.
    pub(crate) fn only(&self) -> Option<u64> {
        self.totals.keys().next().copied().filter(|_| self.level == 0 && self.totals.len() == 1)
    }
}

#[cfg(test)]
mod tests {
    use gradhive_core::random::mix;

    use super::*;

    #[test]
    fn the_share_seen_once_is_close_and_the_same_in_any_order_or_parts() {
        // 50,000 values come once, and 1,000 come 150 times each.
        let value = |row: u64| if row.is_multiple_of(4) { 1000 + row } else { row / 4 % 1000 };
        let of = |rows: &mut dyn Iterator<Item = u64>| {
            let mut distinct = Distinct::<u64>::new(1024);
            rows.for_each(|row| distinct.add(mix(value(row)), 1));
            distinct
        };
        let (whole, mut merged) = (of(&mut (0..200_000)), of(&mut (199_000..200_000)));
        merged.merge(of(&mut (0..199_000).rev()));
        assert_eq!(whole.totals, merged.totals);
        assert!((whole.share_seen_once(|count| *count) - 0.25).abs() < 0.03);
    }
}
