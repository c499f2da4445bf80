//! How fast a server's tables take memory. No clock: time comes in.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

const SPACING: Duration = Duration::from_secs(1);
/// Two minutes of them.
const MOST_SAMPLES: usize = 120;
const LEAST_SAMPLES: usize = 10;

#[derive(Clone, Copy, Debug)]
struct Sample {
    at: Instant,
    bytes: u64,
    rows: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Growth(VecDeque<Sample>);

impl Growth {
    pub(crate) fn note(&mut self, bytes: u64, rows: u64, now: Instant) {
        if self.0.back().is_none_or(|last| now - last.at >= SPACING) {
            self.0.push_back(Sample { at: now, bytes, rows });
        }
        if self.0.len() > MOST_SAMPLES {
            self.0.pop_front();
        }
    }

    /// The lower of the rates in the two halves of its samples, since one jump is no trend. Memory
    /// that grows while the tables don't is a buffer's or a checkpoint's, and doesn't count.
    pub(crate) fn bytes_per_s(&self) -> f64 {
        let count = self.0.len();
        if count < LEAST_SAMPLES {
            return 0.0;
        }
        let rate = |from: Sample, to: Sample| {
            let grown = if to.rows > from.rows { to.bytes.saturating_sub(from.bytes) } else { 0 };
            grown as f64 / (to.at - from.at).as_secs_f64()
        };
        let [first, middle, last] = [0, count / 2, count - 1].map(|place| self.0[place]);
        rate(first, middle).min(rate(middle, last))
    }
}
