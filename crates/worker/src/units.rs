//! Decides whether a model predicts its regression labels in standard units.
//!
//! A network's output starts near 0 and moves slowly, so it can't learn a label near 300,000. In
//! standard units, the engine takes that output as a number of deviations from the label's mean.
//! That would be wrong for a model whose code already deals with the label's own units.

use gradhive_core::Result;
use gradhive_data::JobData;
use gradhive_model::Schema;
use gradhive_model::engine::{Engine, Wanted};
use gradhive_model::spec::TensorSpec;

use crate::probe::{Probe, Reach};

const RECORDS: usize = 16;
/// An output must start within this many deviations of the mean, and be able to go beyond them.
const DEVIATIONS: f32 = 2.0;

pub(crate) fn are_standard(engine: &mut dyn Engine, data: &JobData) -> bool {
    // A saved model may be scored with another loss, which doesn't change what it has learnt.
    if !data.trains() {
        return data.standard_units;
    }
    if data.schema.labels.iter().all(|label| label.scale.is_none()) {
        return false;
    }
    let objection = objection(engine, &data.schema)
        .unwrap_or_else(|error| Some(format!("it can't be tried on made-up records ({error})")));
    if let Some(why) = &objection {
        tracing::info!("the model predicts in the label's own units, since {why}");
    }
    objection.is_none()
}

fn objection(engine: &mut dyn Engine, schema: &Schema) -> Result<Option<String>> {
    let scaled = schema.heads().filter(|(label, _)| label.scale.is_some());
    let outputs = Vec::from_iter(scaled.map(|(_, place)| place.start));
    let mut probe = Probe::new(engine);
    let sample = probe.make_up((schema, RECORDS), |_| 1.0, false)?;

    // With no matrices and no rows, what is left is the constant that the model adds.
    let clear = |tensor: &TensorSpec, values: &mut [f32]| {
        if tensor.shape.len() > 1 {
            values.fill(0.0);
        }
    };
    probe.load(&sample, clear, |_| 0.0)?;
    let scored = probe.evaluate(&sample, Wanted { scores: true, ..Wanted::PREDICTIONS })?;
    if !scored.has_label_loss {
        return Ok(Some("it has a loss of its own".to_owned()));
    }
    if outputs.iter().any(|&output| scored.predictions[output].abs() > DEVIATIONS) {
        return Ok(Some("it shifts or scales its output itself".to_owned()));
    }
    let is_free = |reach: &[Reach]| {
        outputs.iter().all(|&at| reach[at].0 < -DEVIATIONS && DEVIATIONS < reach[at].1)
    };
    let is_bounded = !is_free(&probe.reach(&sample, is_free)?);
    Ok(is_bounded.then(|| "its output is bounded, as by a last activation".to_owned()))
}
