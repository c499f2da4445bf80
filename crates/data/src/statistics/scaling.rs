//! Fits the transform of a column of numbers, so that no odd value can wreck a model.
//!
//! A column's *spread* is the median distance from its median, among the values that differ from
//! that. Unlike the deviation, it says how far apart ordinary values are, whatever else there is.

use gradhive_core::random::mix;
use gradhive_model::values::Scaler;

use super::moments::Moments;

const MOST_SAMPLED_ROWS: usize = 1 << 14;
const MOST_SAMPLED_VALUES: usize = 1 << 22;
/// With an offset of more spreads than this, float32 has under 11 bits left for the spread.
const MOST_OFFSET_FOR_FLOAT32: f64 = (1 << 13) as f64;
/// Values that differ by less than this share of their size differ only by rounding.
const ROUNDING: f64 = 8.0 * f64::EPSILON;
/// Values that are this many times further out than all the others are outliers, if they are few.
const OUTLIER_GAP: f64 = 10.0;
/// A deviation of this many spreads means that a long tail would squeeze ordinary values together.
const LONG_TAIL: f64 = 10.0;

/// What people write for "unknown". A positive one may be a price or a cap, and so is left as it is.
const MISSING_CODES: [f64; 5] = [-99.0, -999.0, -9999.0, -99_999.0, -999_999.0];

/// What is known exactly of a column.
#[derive(Clone, Copy, Debug)]
pub(super) struct Extent {
    /// Of the values as float32, which is the same for any format that they come in.
    pub moments: Moments,
    pub least: f64,
    pub most: f64,
}

impl Default for Extent {
    fn default() -> Self {
        Self { moments: Moments::default(), least: f64::INFINITY, most: f64::NEG_INFINITY }
    }
}

impl Extent {
    #[inline]
    pub(super) fn add(&mut self, value: f64) {
        self.moments.add(narrowed(value));
        (self.least, self.most) = (self.least.min(value), self.most.max(value));
    }

    pub(super) fn merge(&mut self, other: &Self) {
        self.moments.merge(&other.moments);
        (self.least, self.most) = (self.least.min(other.least), self.most.max(other.most));
    }
}

fn narrowed(value: f64) -> f64 {
    f64::from(value as f32)
}

/// Rows from all over the data. A hash of a row's place decides whether it is among them.
#[derive(Debug)]
pub(super) struct RowSample {
    most_rows: usize,
    /// One row in two to this power is taken.
    level: u32,
    /// Each with the highest level at which it is taken.
    rows: Vec<(u32, Box<[f64]>)>,
}

impl RowSample {
    pub(super) fn new(width: usize) -> Self {
        let most_rows = (MOST_SAMPLED_VALUES / width.max(1)).clamp(16, MOST_SAMPLED_ROWS);
        Self { most_rows, level: 0, rows: Vec::new() }
    }

    #[inline]
    pub(super) fn add(&mut self, (file, row): (usize, u64), values: &[f64]) {
        let level = mix(mix(file as u64 + 1) ^ row).leading_zeros();
        if level >= self.level {
            self.rows.push((level, values.into()));
            self.thin();
        }
    }

    pub(super) fn merge(&mut self, later: Self) {
        self.level = self.level.max(later.level);
        self.rows.extend(later.rows);
        self.rows.retain(|(level, _)| *level >= self.level);
        self.thin();
    }

    fn thin(&mut self) {
        while self.rows.len() > self.most_rows {
            self.level += 1;
            self.rows.retain(|(level, _)| *level >= self.level);
        }
    }

    /// The values that are there in one column.
    pub(super) fn column(&self, place: usize) -> Vec<f64> {
        self.rows.iter().map(|(_, row)| row[place]).filter(|value| !value.is_nan()).collect()
    }
}

/// Fits a column's transform from its `extent` and a `sample` of its values.
pub(super) fn fit(extent: &Extent, sample: Vec<f64>, may_squash: bool) -> Scaler {
    let code = extent.least;
    if MISSING_CODES.contains(&code) {
        let (mut rest, others) = (Extent::default(), sample.iter().filter(|&&value| value != code));
        others.clone().chain([&extent.most]).for_each(|&value| rest.add(value));
        // A real value of that size would have neighbours.
        if rest.least > code / OUTLIER_GAP && rest.least < rest.most {
            let scaler = fit_values(&rest, others.copied().collect(), may_squash);
            return Scaler { missing: Some(code), ..scaler };
        }
    }
    fit_values(extent, sample, may_squash)
}

fn fit_values(extent: &Extent, mut sample: Vec<f64>, may_squash: bool) -> Scaler {
    let Extent { least, most, moments } = *extent;
    let only = if moments.count == 0.0 { 0.0 } else { narrowed(least) };
    let constant = Scaler {
        low: only,
        high: only,
        outside: 0.0,
        squash: None,
        mean: only,
        std: 1.0,
        needs_float64: false,
        missing: None,
    };
    if moments.count == 0.0 || most - least <= ROUNDING * most.abs() {
        return constant;
    }
    // The sample may have missed a lone outlier, or all the ones in a column of zeros.
    let missed: Vec<f64> = [least, most].into_iter().filter(|end| !sample.contains(end)).collect();
    let mut all = [&sample[..], &missed[..]].concat();
    let (median, distances) = distances_from_median(&mut all);
    let needs_float64 = median.abs() > MOST_OFFSET_FOR_FLOAT32 * spread(&distances);
    if !needs_float64 {
        all.iter_mut().chain(&mut sample).for_each(|value| *value = narrowed(*value));
    }
    let (median, distances) = distances_from_median(&mut all);
    let (spread, reach) = (spread(&distances), reach_of_ordinary_values(&all, median, &distances));
    if !(spread as f32).is_normal() {
        return constant;
    }
    let ordinary: Vec<f64> = all.iter().copied().filter(|v| (v - median).abs() <= reach).collect();
    let is_usual = !needs_float64 && ordinary.len() == all.len();
    let usual_moments = if is_usual { moments } else { ordinary.iter().copied().collect() };
    let (mean, std) = usual_moments.mean_and_std();
    let mut scaler = Scaler {
        // New data may well go a little further than the training data did.
        low: ordinary[0] - std,
        high: ordinary[ordinary.len() - 1] + std,
        outside: 0.0,
        squash: (may_squash && std > LONG_TAIL * spread).then_some((median, spread)),
        mean,
        std,
        needs_float64,
        missing: None,
    };
    if !is_usual || scaler.squash.is_some() {
        let seen = all.iter().map(|value| scaler.squashed(value.clamp(scaler.low, scaler.high)));
        (scaler.mean, scaler.std) = Moments::from_iter(seen).mean_and_std();
    }
    let outside = sample.iter().filter(|&&value| scaler.apply(value).1).count();
    scaler.outside = outside as f64 / sample.len().max(1) as f64;
    scaler
}

/// Sorts `values`. Returns their median, and their distances from it in ascending order.
fn distances_from_median(values: &mut [f64]) -> (f64, Vec<f64>) {
    values.sort_unstable_by(f64::total_cmp);
    let median = values[values.len() / 2];
    let mut distances: Vec<f64> = values.iter().map(|value| (value - median).abs()).collect();
    distances.sort_unstable_by(f64::total_cmp);
    (median, distances)
}

fn spread(distances: &[f64]) -> f64 {
    let differing = &distances[distances.partition_point(|&distance| distance == 0.0)..];
    differing.get(differing.len().saturating_sub(1) / 2).copied().unwrap_or(0.0)
}

/// The distance beyond which there are only outliers: a rare few, or a code such as 9999,
/// however often that comes. There may be one such code on each side, since two on one side would
/// be clamped to the same number.
fn reach_of_ordinary_values(sorted: &[f64], median: f64, distances: &[f64]) -> f64 {
    const FEWEST_TO_TELL: usize = 50;
    let spread = spread(distances);
    let are_codes = |nearest: f64| {
        let below = &sorted[..sorted.partition_point(|value| median - value >= nearest)];
        let above = &sorted[sorted.partition_point(|value| value - median < nearest)..];
        below.first() == below.last() && above.first() == above.last()
    };
    let are_outliers = |far: &[f64]| {
        100 * far.len() <= distances.len()
            || (distances.len() >= FEWEST_TO_TELL && are_codes(far[0]))
    };
    let gap = (1..distances.len()).find(|&at| {
        let near = distances[at - 1];
        near >= spread && distances[at] > OUTLIER_GAP * near && are_outliers(&distances[at..])
    });
    gap.map_or(f64::INFINITY, |at| distances[at - 1])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fitted(values: impl Iterator<Item = f64>) -> Scaler {
        let (mut extent, mut sample) = (Extent::default(), RowSample::new(1));
        for (value, row) in values.zip(0..) {
            extent.add(value);
            sample.add((0, row), &[value]);
        }
        fit(&extent, sample.column(0), true)
    }

    /// Spread evenly from 0 to 1.
    fn even(count: u32) -> impl Iterator<Item = f64> {
        (0..count).map(move |n| f64::from(n) / f64::from(count))
    }

    /// How far apart the model sees two values, in deviations.
    fn apart(scaler: &Scaler, low: f64, high: f64) -> f32 {
        scaler.apply(high).0 - scaler.apply(low).0
    }

    #[test]
    fn ordinary_values_stay_apart_whatever_else_the_column_has() {
        let plain = apart(&fitted(even(100_000)), 0.25, 0.75);
        assert!((plain - 3f32.sqrt()).abs() < 1e-3, "{plain}");
        let offset = fitted(even(100_000).map(|value| value + 2026010100.0));
        assert!((apart(&offset, 2026010100.25, 2026010100.75) - plain).abs() < 0.05);
        for others in [
            vec![2147483647.0],
            vec![-999.0; 30_000],
            [-999.0, 999.0].repeat(10_000),
            [-999.0, -9999.0].repeat(10_000),
            Vec::from_iter(even(5000).map(|value| 1e6 * value)),
        ] {
            let scaler = fitted(even(100_000).chain(others));
            assert!(apart(&scaler, 0.25, 0.75) > 0.4, "{scaler:?}");
        }
    }

    #[test]
    fn common_values_stay_apart_however_far_out_they_are() {
        let prices = [(0.0, 400), (4.99, 300), (99.99, 150), (499.99, 150)];
        let scaler = fitted(prices.into_iter().flat_map(|(price, rows)| vec![price; rows]));
        for pair in prices.windows(2) {
            assert!(apart(&scaler, pair[0].0, pair[1].0) > 0.3, "{pair:?}: {scaler:?}");
        }
    }

    #[test]
    fn minus_999_is_a_missing_value_unless_real_values_come_near_it() {
        let clean = fitted(even(1000));
        for codes in [1, 100, 5000] {
            let scaler = fitted(even(1000).chain(vec![-999.0; codes]));
            assert_eq!(scaler.apply(-999.0), (0.0, false));
            assert!((scaler.apply(0.9).0 - clean.apply(0.9).0).abs() < 0.01, "{scaler:?}");
        }
        assert!(fitted((-999..0).map(f64::from)).apply(-999.0).0 < -1.5);
    }

    #[test]
    fn a_value_far_outside_is_clamped_and_a_constant_has_no_effect() {
        let (seen, is_outside) = fitted(even(1000)).apply(1e30);
        assert!(is_outside && (seen - 2.73).abs() < 0.01, "{seen}");
        assert_eq!(fitted([0.3, 0.1 + 0.2].into_iter()).apply(7.0), (0.0, true));
        assert_eq!(fitted(std::iter::empty()).apply(7.0), (0.0, true));
    }

    #[test]
    fn a_flag_too_rare_for_the_sample_is_no_outlier() {
        let scaler = fitted((0..200_000).map(|n| f64::from(n == 77)));
        assert!(scaler.apply(1.0).0 > 100.0 && !scaler.apply(1.0).1, "{scaler:?}");
    }
}
