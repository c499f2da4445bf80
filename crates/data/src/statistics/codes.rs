//! Tells whether a column of whole numbers may be codes, and so should be a category as well.
//!
//! It is one if each value has enough rows to learn from, as with an hour or an age, or if the label
//! jumps from one value to the next, as with a product's number. A price in cents is neither, and
//! as a category it would only be noise.

use std::ops::AddAssign;

use gradhive_core::random::mix;

use super::distinct::Distinct;

const MOST_SAMPLED_VALUES: usize = 4096;
const ENOUGH_ROWS_FOR_A_VALUE: f64 = 100.0;
/// In standard errors: how much more than by chance the label must jump.
const CLEAR_JUMPS: f64 = 3.0;

/// The rows that have one value, and the sums of their labels.
#[derive(Clone, Copy, Debug, Default)]
struct Group {
    value: f64,
    rows: f64,
    sum: f64,
    squares: f64,
}

impl AddAssign for Group {
    fn add_assign(&mut self, other: Self) {
        self.value = other.value;
        self.rows += other.rows;
        self.sum += other.sum;
        self.squares += other.squares;
    }
}

/// A column in which every number so far was whole.
#[derive(Debug)]
pub(super) struct WholeNumbers(Distinct<Group>);

impl WholeNumbers {
    pub(super) fn new() -> Self {
        Self(Distinct::new(MOST_SAMPLED_VALUES))
    }

    /// Adds a row, whose label is like the number `target`. False if `value` is not whole.
    #[inline]
    pub(super) fn add(&mut self, value: f64, target: f64) -> bool {
        let is_whole = value as i64 as f64 == value || value.abs() >= i64::MAX as f64;
        if is_whole {
            let group = Group { value, rows: 1.0, sum: target, squares: target * target };
            self.0.add(mix(!(value + 0.0).to_bits()), group);
        }
        is_whole || value.is_nan()
    }

    pub(super) fn merge(&mut self, later: Self) {
        self.0.merge(later.0);
    }

    pub(super) fn share_seen_once(&self) -> f64 {
        self.0.share_seen_once(|group| group.rows as u64)
    }

    pub(super) fn may_be_codes(&self) -> bool {
        let mut groups: Vec<Group> = self.0.totals().copied().collect();
        groups.sort_unstable_by(|a, b| a.value.total_cmp(&b.value));
        let rows_for_a_value = self.0.rows as f64 / self.0.scaled_up(groups.len());
        // A number tells two values apart as well as a category does.
        groups.len() > 2 && (rows_for_a_value >= ENOUGH_ROWS_FOR_A_VALUE || label_jumps(&groups))
    }
}

/// Whether the mean label differs between neighbouring values by more than its noise explains.
/// A smooth trend doesn't show in that, since it hardly differs between neighbours.
fn label_jumps(groups: &[Group]) -> bool {
    let repeats: f64 = groups.iter().map(|group| group.rows - 1.0).sum();
    let within = groups.iter().map(|group| group.squares - group.sum * group.sum / group.rows);
    let noise = within.sum::<f64>().max(0.0) / repeats;
    let jumps = groups.windows(2).map(|pair| {
        let [a, b] = [pair[0], pair[1]];
        (a.sum / a.rows - b.sum / b.rows).powi(2) / (1.0 / a.rows + 1.0 / b.rows)
    });
    let pairs = (groups.len() - 1) as f64;
    let standard_error = (3.0 / pairs + 2.0 / repeats).sqrt();
    // With few repeats, a noise of zero is as likely to be luck.
    repeats >= 50.0 && jumps.sum::<f64>() / pairs > noise * (1.0 + CLEAR_JUMPS * standard_error)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of 20,000 rows, with a label that is 1 by the given chance.
    fn may_be_codes(values: u64, chance: impl Fn(u64) -> f64) -> bool {
        let mut column = WholeNumbers::new();
        for row in 1..=20_000 {
            let value = mix(row) % values;
            assert!(column.add(value as f64, f64::from(uniform(row << 32) < chance(value))));
        }
        column.may_be_codes()
    }

    fn uniform(seed: u64) -> f64 {
        mix(seed ^ 0x5eed) as f64 / u64::MAX as f64
    }

    #[test]
    fn codes_and_small_ranges_are_categories_and_fine_measurements_are_not() {
        for values in [500, 5000, 20_000] {
            assert!(may_be_codes(values, uniform), "{values}");
            assert!(!may_be_codes(values, |value| value as f64 / values as f64), "{values}");
        }
        assert!(may_be_codes(24, |_| 0.5) && !may_be_codes(2, uniform));
    }
}
