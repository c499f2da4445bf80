//! The quantiles of a column of any length, in bounded memory.

use std::collections::BTreeMap;

/// What a [`Histogram`] can count.
pub(crate) trait Sortable: Copy {
    /// Up to this many distinct values, the histogram is exact.
    const MAX_BINS: usize;

    /// An integer that sorts as the value does.
    fn key(self) -> u64;
}

impl Sortable for f32 {
    const MAX_BINS: usize = 1 << 16;

    fn key(self) -> u64 {
        let bits = self.to_bits();
        u64::from(if bits >> 31 == 1 { !bits } else { bits | 1 << 31 })
    }
}

/// Counts of values, of which neighbours are joined to keep them few. The order of the values changes nothing.
#[derive(Debug)]
pub(crate) struct Histogram<T = f32> {
    /// By the leading bits of the key: how many values there are, and the least of them.
    bins: BTreeMap<u64, (u64, T)>,
    dropped_bits: u32,
}

impl<T> Default for Histogram<T> {
    fn default() -> Self {
        Self { bins: BTreeMap::new(), dropped_bits: 0 }
    }
}

impl<T: Sortable> Histogram<T> {
    pub(crate) fn is_empty(&self) -> bool {
        self.bins.is_empty()
    }

    /// Each bin's count and least value, in ascending order.
    pub(crate) fn bins(&self) -> impl Iterator<Item = (u64, T)> {
        self.bins.values().copied()
    }

    /// Counts `value` so many times.
    pub(crate) fn put(&mut self, (count, value): (u64, T)) {
        let bin = self.bins.entry(value.key() >> self.dropped_bits).or_insert((0, value));
        *bin = (bin.0 + count, std::cmp::min_by_key(bin.1, value, |own| own.key()));
        if self.bins.len() > T::MAX_BINS {
            self.coarsen(self.dropped_bits + 1);
        }
    }

    fn coarsen(&mut self, dropped_bits: u32) {
        self.dropped_bits = dropped_bits;
        std::mem::take(&mut self.bins).into_values().for_each(|bin| self.put(bin));
    }

    pub(crate) fn merge(&mut self, other: Self) {
        if other.dropped_bits > self.dropped_bits {
            self.coarsen(other.dropped_bits);
        }
        other.bins.into_values().for_each(|bin| self.put(bin));
    }
}

impl Histogram {
    pub(crate) fn add(&mut self, value: f32) {
        if !value.is_nan() {
            self.put((1, value + 0.0));
        }
    }

    /// Where each of up to `buckets` equal parts but the first begins. A value goes by its middle
    /// row, so that a very common one isn't joined to the rare ones below it.
    pub(crate) fn boundaries(&self, buckets: u64) -> Vec<f32> {
        let total: u64 = self.bins.values().map(|bin| bin.0).sum();
        let (mut below, mut bucket, mut all) = (0, u128::MAX, Vec::new());
        for &(count, least) in self.bins.values() {
            let own = u128::from(2 * below + count) * u128::from(buckets) / u128::from(2 * total);
            all.extend((std::mem::replace(&mut bucket, own) < own).then_some(least));
            below += count;
        }
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_of_a_million_values_are_close_and_the_same_in_any_order_or_parts() {
        let of = |values: &mut dyn Iterator<Item = i32>| {
            let mut histogram = Histogram::<f32>::default();
            values.for_each(|value| histogram.add(value as f32));
            histogram
        };
        let whole = of(&mut (-200_000..800_000));
        let mut merged = of(&mut (790_000..800_000));
        merged.merge(of(&mut (-200_000..790_000).rev()));
        assert!(whole.bins.len() <= f32::MAX_BINS && whole.bins == merged.bins);
        let found = whole.boundaries(4);
        assert!(
            found.len() == 3
                && found
                    .iter()
                    .zip([5e4, 3e5, 5.5e5])
                    .all(|(found, exact)| (found - exact).abs() < 300.0),
            "{found:?}"
        );
        assert_eq!(of(&mut [0, 0, 0, 0, 0, 0, 1, 2].into_iter()).boundaries(4), [1.0]);
        assert_eq!(of(&mut [0, 1, 1, 1, 1, 1, 1, 1].into_iter()).boundaries(2), [1.0]);
    }
}
