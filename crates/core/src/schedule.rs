//! Learning-rate schedules: a factor on every optimizer's rate.

use serde::Serialize;

use crate::call::parsed_as_call;
use crate::{Error, Params, Plan, Result, unknown_name};

const NAMES: [&str; 5] = ["constant", "piecewise", "warmup", "cosine", "plateau"];

/// How learning rates change over a job. Parse one as `--learning-rate-scheduler` does:
/// `"cosine(warmup_steps=100)".parse()`. The default is constant.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Schedule {
    #[serde(flatten)]
    shape: Shape,
    warmup_steps: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(tag = "name", rename_all = "lowercase")]
enum Shape {
    #[default]
    Constant,
    Piecewise {
        steps: Vec<u64>,
        epochs: Vec<u64>,
        factors: Vec<f64>,
    },
    Cosine {
        #[serde(skip_serializing_if = "Option::is_none")]
        steps: Option<u64>,
        min_factor: f64,
    },
    Plateau(Plateau),
}

/// Lowers the rate when evaluations stop improving. The master applies it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Plateau {
    /// Multiplies the rate at each reduction.
    pub factor: f64,
    /// Evaluations without improvement that are let pass before a reduction.
    pub patience: u32,
    /// The floor of all reductions together.
    pub min_factor: f64,
}

impl Schedule {
    fn from_call(name: &str, params: &mut Params) -> Result<Self> {
        let shape = match name {
            "constant" => Shape::Constant,
            "warmup" => {
                let missing = || Error::input("warmup needs its length, as in warmup(steps=100)");
                let warmup_steps = params.optional("steps")?.ok_or_else(missing)?;
                return Ok(Self { shape: Shape::Constant, warmup_steps });
            }
            "piecewise" => piecewise(params)?,
            "cosine" => Shape::Cosine {
                steps: params.optional("steps")?,
                min_factor: params.fraction("min_factor", 0.0)?,
            },
            "plateau" => Shape::Plateau(Plateau {
                factor: params.fraction("factor", 0.1)?,
                patience: params.get("patience", 0)?,
                min_factor: params.fraction("min_factor", 0.0)?,
            }),
            _ => return Err(unknown_name("schedule", name, NAMES)),
        };
        Ok(Self { shape, warmup_steps: params.get("warmup_steps", 0)? })
    }

    /// The factor at `step`, counted from 0, before any reductions on a plateau.
    #[doc(hidden)]
    pub fn factor(&self, step: u64, plan: &Plan) -> f64 {
        let shaped = match &self.shape {
            Shape::Constant | Shape::Plateau(_) => 1.0,
            Shape::Piecewise { steps, epochs, factors } => {
                let passed = steps.partition_point(|&s| s <= step)
                    + epochs.partition_point(|&e| e <= plan.epoch_of(step));
                passed.checked_sub(1).map_or(1.0, |last| factors[last])
            }
            Shape::Cosine { steps, min_factor } => {
                let span = steps.unwrap_or(plan.steps()).saturating_sub(self.warmup_steps).max(1);
                let done = step.saturating_sub(self.warmup_steps).min(span) as f64 / span as f64;
                let wave = (1.0 + libm::cos(std::f64::consts::PI * done)) / 2.0;
                min_factor + (1.0 - min_factor) * wave
            }
        };
        shaped * ((step + 1) as f64 / self.warmup_steps.max(1) as f64).min(1.0)
    }

    /// Whether it goes by epochs, or by an end that the job doesn't have, if `plan` is a stream's.
    #[doc(hidden)]
    pub fn needs_an_end(&self, plan: &Plan) -> bool {
        match &self.shape {
            Shape::Constant => false,
            Shape::Plateau(_) => true,
            Shape::Piecewise { epochs, .. } => !epochs.is_empty(),
            Shape::Cosine { steps, .. } => steps.is_none() && plan.max_steps.is_none(),
        }
    }

    #[doc(hidden)]
    pub fn plateau(&self) -> Option<Plateau> {
        match self.shape {
            Shape::Plateau(plateau) => Some(plateau),
            _ => None,
        }
    }
}

fn piecewise(params: &mut Params) -> Result<Shape> {
    let steps: Vec<u64> = params.get("steps", Vec::new())?;
    let epochs: Vec<u64> = params.get("epochs", Vec::new())?;
    let factors: Vec<f64> = params.get("factors", Vec::new())?;
    let bounds = if steps.is_empty() { &epochs } else { &steps };
    let valid = steps.is_empty() != epochs.is_empty()
        && bounds.len() == factors.len()
        && bounds.is_sorted_by(|a, b| a < b)
        && factors.iter().all(|&factor| factor >= 0.0);
    if !valid {
        return Err(Error::input(
            "piecewise needs either rising `steps` or rising `epochs`, and a factor of 0 or more \
             for each, as in piecewise(epochs=[3,7],factors=[0.1,0.01])",
        ));
    }
    Ok(Shape::Piecewise { steps, epochs, factors })
}

parsed_as_call!(Schedule);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_schedule_gives_its_factors_and_survives_being_written() {
        // Three epochs of two steps.
        let plan = Plan::new(4, 2, 1, 3);
        for (text, expected) in [
            ("constant", [1.0; 6]),
            ("plateau(factor=0.5)", [1.0; 6]),
            ("warmup(steps=4)", [0.25, 0.5, 0.75, 1.0, 1.0, 1.0]),
            ("piecewise(steps=[1,4],factors=[0.5,0.1])", [1.0, 0.5, 0.5, 0.5, 0.1, 0.1]),
            ("piecewise(epochs=[2],factors=[0.1])", [1.0, 1.0, 1.0, 1.0, 0.1, 0.1]),
            ("cosine(steps=3,min_factor=0.2)", [1.0, 0.8, 0.4, 0.2, 0.2, 0.2]),
            ("cosine(warmup_steps=3)", [1.0 / 3.0, 2.0 / 3.0, 1.0, 1.0, 0.75, 0.25]),
        ] {
            let schedule: Schedule = text.parse().unwrap();
            for (step, expected) in (0..).zip(expected) {
                assert!((schedule.factor(step, &plan) - expected).abs() < 1e-12, "{text} {step}");
            }
            let written = toml::to_string(&schedule).unwrap();
            assert_eq!(toml::from_str::<Schedule>(&written).unwrap(), schedule);
        }
    }

    #[test]
    fn a_piecewise_schedule_with_uneven_lists_is_refused() {
        assert!("piecewise(steps=[1,2],factors=[0.5])".parse::<Schedule>().is_err());
        assert!("piecewise(steps=[1],epochs=[1],factors=[0.5])".parse::<Schedule>().is_err());
    }
}
