//! The transform that is fitted to a column of numbers.

use serde::{Deserialize, Serialize};

/// Clamps a number, squashes it if the column has a long tail, and standardises it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scaler {
    /// A lower value is raised to this, and counts as out of range.
    pub low: f64,
    /// A higher value is lowered to this, and counts as out of range.
    pub high: f64,
    /// The share of the training values that were out of range.
    pub outside: f64,
    /// A centre and a width: the value becomes `asinh((value - centre) / width)`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub squash: Option<(f64, f64)>,
    /// Then subtracted.
    pub mean: f64,
    /// Then divides.
    pub std: f64,
    /// Whether float32 is too coarse for the column. If not, a value is first rounded to float32,
    /// so that it is the same from a file of floats as from one of doubles or of text.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub needs_float64: bool,
    /// A code such as -999 that stands for a missing value, and so reads as 0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub missing: Option<f64>,
}

impl Scaler {
    /// What the model sees of `value`, which is not NaN, and whether that was out of range.
    #[inline]
    pub fn apply(&self, value: f64) -> (f32, bool) {
        let value = if self.needs_float64 { value } else { f64::from(value as f32) };
        if self.missing == Some(value) {
            return (0.0, false);
        }
        let clamped = value.max(self.low).min(self.high);
        (((self.squashed(clamped) - self.mean) / self.std) as f32, clamped != value)
    }

    /// `value` after the squash, if there is one.
    #[inline]
    pub fn squashed(&self, value: f64) -> f64 {
        // libm's, unlike the system's, has the same bits on every machine.
        self.squash.map_or(value, |(centre, width)| libm::asinh((value - centre) / width))
    }

    /// Lets later values go some way beyond the range of those that it was fitted to. A stream's first
    /// records may all be of one hour or one month, and a column that is constant there may vary later.
    #[doc(hidden)]
    pub fn leave_room(&mut self) {
        const RANGES: f64 = 2.0;
        let mut range = self.high - self.low;
        if self.is_constant() {
            self.std = self.mean.abs().max(1.0);
            range = 2.0 * self.std;
        }
        (self.low, self.high) = (self.low - RANGES * range, self.high + RANGES * range);
    }

    /// Whether the column had one value or none. The model then sees the same for every value.
    pub fn is_constant(&self) -> bool {
        self.low == self.high
    }
}
