//! What is done to a minibatch's gradients before any of them is pushed.

use std::ops::Range;

use gradhive_core::{Error, Result, quoted};
use gradhive_model::internal::{LossValue, ModelSpec, Update};

const REMEDY: &str =
    "lower --learning-rate, set --clip-norm, or look for extreme values in the data";

fn all_finite(values: &[f32]) -> bool {
    // No early exit, so that it vectorises.
    values.iter().fold(true, |finite, value| finite & value.is_finite())
}

pub(crate) fn check_loss(loss: LossValue) -> Result<()> {
    if !(loss.denominator.is_finite() && loss.denominator >= 0.0) {
        return Err(Error::failed(format!("the loss's denominator is {}", loss.denominator)));
    }
    if !loss.mean.is_finite() {
        return Err(Error::failed(format!(
            "the loss is {}, not a finite number; {REMEDY}",
            loss.mean
        )));
    }
    Ok(())
}

pub(crate) fn check_predictions(predictions: &[f32]) -> Result<()> {
    if all_finite(predictions) {
        Ok(())
    } else {
        Err(Error::failed(format!("a prediction is NaN or infinite; {REMEDY}")))
    }
}

/// Names the first tensor or table with a value that is not finite.
pub(crate) fn check_update(
    update: &Update,
    spec: &ModelSpec,
    ranges: &[Range<usize>],
) -> Result<()> {
    let dense =
        spec.tensors.iter().zip(ranges).map(|(t, range)| (&t.name, &update.dense[range.clone()]));
    let rows =
        spec.tables.iter().zip(&update.rows).map(|(table, rows)| (&table.name, &rows.values[..]));
    match dense.chain(rows).find(|(_, values)| !all_finite(values)) {
        Some((name, _)) => Err(Error::failed(format!(
            "the update of {} is NaN or infinite; {REMEDY}",
            quoted(name)
        ))),
        None => Ok(()),
    }
}

/// Scales all gradients together down to an L2 norm of `limit`, as `clip_grad_norm_` does.
pub(crate) fn clip(update: &mut Update, spec: &ModelSpec, ranges: &[Range<usize>], limit: f64) {
    let mut each_gradient = |visit: &mut dyn FnMut(&mut [f32])| {
        for (_, range) in spec.tensors.iter().zip(ranges).filter(|(t, _)| t.optimizer.is_some()) {
            visit(&mut update.dense[range.clone()]);
        }
        update.rows.iter_mut().for_each(|rows| visit(&mut rows.values));
    };
    let mut squares = 0.0;
    each_gradient(&mut |values| squares += sum_of_squares(values));
    let scale = (limit / (squares.sqrt() + 1e-6)) as f32;
    if scale < 1.0 {
        each_gradient(&mut |values| values.iter_mut().for_each(|value| *value *= scale));
    }
}

fn sum_of_squares(values: &[f32]) -> f64 {
    // Several sums, since one would make each addition wait for the last.
    let mut sums = [0.0; 8];
    for chunk in values.chunks(sums.len()) {
        sums.iter_mut().zip(chunk).for_each(|(sum, &value)| *sum += f64::from(value).powi(2));
    }
    sums.iter().sum()
}
