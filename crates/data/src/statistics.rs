//! What is fitted to the training data. It depends on the rows and on their files' order, never on
//! their format or on the threads that read them.

use std::collections::BTreeMap;

use gradhive_model::{DenseFeature, Schema};

use crate::decode::Observed;
use crate::format::Position;
use crate::label::LabelCensus;

/// Up to this many distinct values, quantiles are exact.
const MAX_BINS: usize = 1 << 16;

#[derive(Debug)]
pub(crate) struct Statistics {
    /// For each dense feature: one, or one for each place in a vector.
    moments: Vec<Vec<Moments>>,
    histograms: Vec<Histogram>,
    pub labels: Vec<LabelCensus>,
    pub has_weight: bool,
}

impl Statistics {
    pub(crate) fn new(schema: &Schema) -> Self {
        let with_quantiles =
            schema.sparse.iter().filter(|feature| feature.recipe.quantiles.is_some());
        Self {
            moments: schema
                .dense
                .iter()
                .map(|feature| vec![Moments::default(); feature.scales.len().max(1)])
                .collect(),
            histograms: with_quantiles.map(|_| Histogram::default()).collect(),
            labels: schema.labels.iter().map(|_| LabelCensus::default()).collect(),
            has_weight: false,
        }
    }

    /// Adds the next rows of file number `file`, which begin at `starts`.
    pub(crate) fn add(
        &mut self,
        schema: &Schema,
        rows: &Observed,
        (file, starts): (usize, &[Position]),
    ) -> Result<(), (Position, String)> {
        let widths: Vec<usize> = schema.dense.iter().map(DenseFeature::width).collect();
        let (mut numbers, mut label_ends, mut label_start) =
            (rows.numbers.as_slice(), rows.label_ends.iter(), 0);
        for &start in starts {
            for (moments, &width) in self.moments.iter_mut().zip(&widths) {
                let own;
                (own, numbers) = numbers.split_at(width);
                match &mut moments[..] {
                    [all] if width > 1 => all.add_array(own),
                    each => {
                        each.iter_mut().zip(own).for_each(|(moments, &value)| moments.add(value))
                    }
                }
            }
            self.histograms
                .iter_mut()
                .zip(numbers)
                .for_each(|(histogram, &value)| histogram.add(value));
            numbers = &numbers[self.histograms.len()..];
            for ((census, label), &end) in
                self.labels.iter_mut().zip(&schema.labels).zip(&mut label_ends)
            {
                let text = &rows.labels[std::mem::replace(&mut label_start, end)..end];
                census.add(text, &label.name, (file, start)).map_err(|why| (start, why))?;
            }
        }
        Ok(())
    }

    /// Adds those of the next file.
    pub(crate) fn merge(&mut self, other: Self) {
        self.has_weight |= other.has_weight;
        self.moments
            .iter_mut()
            .flatten()
            .zip(other.moments.iter().flatten())
            .for_each(|(own, other)| own.merge(other));
        self.histograms.iter_mut().zip(other.histograms).for_each(|(own, other)| own.merge(other));
        self.labels.iter_mut().zip(other.labels).for_each(|(own, other)| own.merge(other));
    }

    /// The features made from numbers that had none.
    pub(crate) fn empty_features<'a>(&self, schema: &'a Schema) -> Vec<&'a String> {
        let dense = schema
            .dense
            .iter()
            .zip(&self.moments)
            .filter(|(_, all)| all.iter().all(|moments| moments.count == 0.0));
        let with_quantiles =
            schema.sparse.iter().filter(|feature| feature.recipe.quantiles.is_some());
        let sparse =
            with_quantiles.zip(&self.histograms).filter(|(_, histogram)| histogram.bins.is_empty());
        dense
            .map(|(feature, _)| &feature.name)
            .chain(sparse.map(|(feature, _)| &feature.name))
            .collect()
    }

    pub(crate) fn fit_features(&self, schema: &mut Schema, is_standardized: &[bool]) {
        for ((feature, moments), _) in
            schema.dense.iter_mut().zip(&self.moments).zip(is_standardized).filter(|(_, is)| **is)
        {
            match feature.scales.is_empty() {
                true => (feature.mean, feature.std) = moments[0].mean_and_std(),
                false => feature.scales = moments.iter().map(Moments::mean_and_std).collect(),
            }
        }
        let recipes = schema.sparse.iter_mut().map(|feature| &mut feature.recipe);
        for (recipe, histogram) in
            recipes.filter(|recipe| recipe.quantiles.is_some()).zip(&self.histograms)
        {
            recipe.boundaries = recipe.quantiles.map(|count| histogram.boundaries(count.into()));
        }
    }
}

/// Sums about the first value, so that a large mean doesn't drown a small spread.
#[derive(Clone, Copy, Debug, Default)]
struct Moments {
    origin: Option<f64>,
    count: f64,
    sum: f64,
    squares: f64,
}

impl Moments {
    #[inline]
    fn add(&mut self, value: f32) {
        if !value.is_nan() {
            let offset = f64::from(value) - *self.origin.get_or_insert(value.into());
            self.count += 1.0;
            self.sum += offset;
            self.squares += offset * offset;
        }
    }

    /// Adds an image's pixels, about an origin of zero.
    fn add_array(&mut self, values: &[f32]) {
        self.origin = Some(0.0);
        // Several sums, since one would make each addition wait for the last.
        let mut sums = [[0.0; 3]; 8];
        for chunk in values.chunks(sums.len()) {
            for (sums, value) in sums
                .iter_mut()
                .zip(chunk.iter().map(|&value| f64::from(value)))
                .filter(|(_, value)| !value.is_nan())
            {
                *sums = [sums[0] + 1.0, sums[1] + value, sums[2] + value * value];
            }
        }
        sums.iter().for_each(|&[count, sum, squares]| {
            self.merge(&Self { origin: Some(0.0), count, sum, squares })
        });
    }

    fn merge(&mut self, other: &Self) {
        let Some(origin) = other.origin else { return };
        let shift = origin - *self.origin.get_or_insert(origin);
        self.count += other.count;
        self.sum += other.sum + other.count * shift;
        self.squares += other.squares + shift * (2.0 * other.sum + other.count * shift);
    }

    /// A column that never varies is centred and left unscaled.
    fn mean_and_std(&self) -> (f32, f32) {
        let count = self.count.max(1.0);
        let mean = self.sum / count;
        let std = (self.squares / count - mean * mean).max(0.0).sqrt() as f32;
        ((self.origin.unwrap_or(0.0) + mean) as f32, if std.is_normal() { std } else { 1.0 })
    }
}

/// Counts of values, of which neighbours are joined to keep them few. The order of the values changes nothing.
#[derive(Debug, Default)]
struct Histogram {
    /// By the leading bits of the value: its count, and the least value.
    bins: BTreeMap<u32, (u64, f32)>,
    dropped_bits: u32,
}

impl Histogram {
    fn add(&mut self, value: f32) {
        if !value.is_nan() {
            self.put((1, value + 0.0));
        }
    }

    fn put(&mut self, (count, value): (u64, f32)) {
        let bits = value.to_bits();
        let key = if bits >> 31 == 1 { !bits } else { bits | 1 << 31 };
        let bin = self.bins.entry(key >> self.dropped_bits).or_insert((0, value));
        *bin = (bin.0 + count, bin.1.min(value));
        if self.bins.len() > MAX_BINS {
            self.coarsen(self.dropped_bits + 1);
        }
    }

    fn coarsen(&mut self, dropped_bits: u32) {
        self.dropped_bits = dropped_bits;
        std::mem::take(&mut self.bins).into_values().for_each(|bin| self.put(bin));
    }

    fn merge(&mut self, other: Self) {
        if other.dropped_bits > self.dropped_bits {
            self.coarsen(other.dropped_bits);
        }
        other.bins.into_values().for_each(|bin| self.put(bin));
    }

    /// Where each of up to `buckets` equal parts but the first begins. A value goes by its middle
    /// row, so that a very common one isn't joined to the rare ones below it.
    fn boundaries(&self, buckets: u64) -> Vec<f32> {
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
            let mut histogram = Histogram::default();
            values.for_each(|value| histogram.add(value as f32));
            histogram
        };
        let whole = of(&mut (-200_000..800_000));
        let mut merged = of(&mut (790_000..800_000));
        merged.merge(of(&mut (-200_000..790_000).rev()));
        assert!(whole.bins.len() <= MAX_BINS && whole.bins == merged.bins);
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
