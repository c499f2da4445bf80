//! The mean and the deviation of a column.

/// Sums about the first value, so that a large mean doesn't drown a small spread.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Moments {
    origin: Option<f64>,
    pub count: f64,
    sum: f64,
    squares: f64,
}

impl Moments {
    #[inline]
    pub(super) fn add(&mut self, value: f64) {
        if !value.is_nan() {
            let offset = value - *self.origin.get_or_insert(value);
            self.count += 1.0;
            self.sum += offset;
            self.squares += offset * offset;
        }
    }

    /// Adds an image's pixels, about an origin of zero.
    pub(super) fn add_array(&mut self, values: &[f32]) {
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

    pub(super) fn merge(&mut self, other: &Self) {
        let Some(origin) = other.origin else { return };
        let shift = origin - *self.origin.get_or_insert(origin);
        self.count += other.count;
        self.sum += other.sum + other.count * shift;
        self.squares += other.squares + shift * (2.0 * other.sum + other.count * shift);
    }

    /// A column that never varies is centred and left unscaled.
    pub(super) fn mean_and_std(&self) -> (f64, f64) {
        let count = self.count.max(1.0);
        let mean = self.sum / count;
        let std = (self.squares / count - mean * mean).max(0.0).sqrt();
        (self.origin.unwrap_or(0.0) + mean, if (std as f32).is_normal() { std } else { 1.0 })
    }
}

impl FromIterator<f64> for Moments {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        let mut moments = Self::default();
        values.into_iter().for_each(|value| moments.add(value));
        moments
    }
}
