//! The first value of an embedding row.

use serde::Serialize;

use crate::call::parsed_as_call;
use crate::random::Rng;
use crate::{Error, Params, Result, unknown_name};

/// How a table's new rows are drawn. Parse one from `zeros`, `uniform(low=-0.01,high=0.01)`
/// or `normal(mean=0,std=0.01)`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(transparent)]
pub struct Initializer(Distribution);

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(tag = "name", rename_all = "lowercase")]
enum Distribution {
    Zeros,
    Uniform { low: f64, high: f64 },
    Normal { mean: f64, std: f64 },
}

impl Default for Initializer {
    fn default() -> Self {
        Self(Distribution::Uniform { low: -0.01, high: 0.01 })
    }
}

impl Initializer {
    fn from_call(name: &str, params: &mut Params) -> Result<Self> {
        Ok(Self(match name {
            "zeros" | "zero" => Distribution::Zeros,
            "uniform" => {
                let (low, high) = (params.get("low", -0.01)?, params.get("high", 0.01)?);
                if low >= high {
                    return Err(Error::input(format!(
                        "`low` ({low}) must be below `high` ({high})"
                    )));
                }
                Distribution::Uniform { low, high }
            }
            "normal" => Distribution::Normal {
                mean: params.get("mean", 0.0)?,
                std: params.positive("std", 0.01)?,
            },
            _ => return Err(unknown_name("initializer", name, ["zeros", "uniform", "normal"])),
        }))
    }

    #[doc(hidden)]
    pub fn fill(&self, rng: &mut Rng, row: &mut [f32]) {
        match self.0 {
            Distribution::Zeros => row.fill(0.0),
            Distribution::Uniform { low, high } => {
                row.fill_with(|| low as f32 + (high - low) as f32 * rng.unit());
            }
            // Box-Muller on `libm`, whose results don't depend on the system's C library.
            Distribution::Normal { mean, std } => {
                for pair in row.chunks_mut(2) {
                    let radius = std as f32 * (-2.0 * libm::logf(1.0 - rng.unit())).sqrt();
                    let (sin, cos) = libm::sincosf(std::f32::consts::TAU * rng.unit());
                    for (value, direction) in pair.iter_mut().zip([cos, sin]) {
                        *value = mean as f32 + radius * direction;
                    }
                }
            }
        }
    }
}

parsed_as_call!(Initializer);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Purpose;

    #[test]
    fn draws_have_the_declared_mean_and_spread() {
        for (text, mean, std) in [
            ("zeros", 0.0, 0.0),
            ("uniform(low=1,high=3)", 2.0, 1.0 / 3f64.sqrt()),
            ("normal(mean=-1,std=0.5)", -1.0, 0.5),
        ] {
            let mut row = vec![9.0; 100_001];
            text.parse::<Initializer>()
                .unwrap()
                .fill(&mut Rng::new(1, Purpose::Row, &[]), &mut row);
            let average = |f: &dyn Fn(f64) -> f64| {
                row.iter().map(|&x| f(x.into())).sum::<f64>() / row.len() as f64
            };
            assert!((average(&|x| x) - mean).abs() < 0.01, "{text}");
            assert!((average(&|x| (x - mean).powi(2)).sqrt() - std).abs() < 0.01, "{text}");
        }
    }
}
