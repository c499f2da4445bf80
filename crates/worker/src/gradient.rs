//! What is done to a minibatch's gradients before any of them is pushed.

use gradhive_core::{Error, Result, quoted};
use gradhive_model::engine::{PendingUpdate, RowGradients, Scored, Update};
use gradhive_model::floats::{Floats, all_finite};
use gradhive_model::metrics::LossValue;
use gradhive_model::spec::ModelSpec;

const REMEDY: &str =
    "lower --learning-rate, set --clip-norm, or look for extreme values in the data";
/// Of one metric. The totals travel in a lease.
const MOST_SUMS: usize = 1 << 16;

/// The update of a minibatch that has no records. Its step needs a push from every lane all the same.
pub fn no_update(spec: &ModelSpec) -> PendingUpdate {
    let no_rows = |_| RowGradients { values: Floats::new(Vec::new()), present: Vec::new() };
    let (dense, rows) =
        (spec.tensors.iter().map(|_| None).collect(), spec.tables.iter().map(no_rows).collect());
    Box::new(|| Ok(Update { loss: LossValue::default(), dense, rows }))
}

fn check_loss(loss: LossValue) -> Result<()> {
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

pub(crate) fn check_scored(scored: &Scored, spec: &ModelSpec) -> Result<()> {
    if !all_finite(&scored.predictions) {
        return Err(Error::failed(format!("a prediction is NaN or infinite; {REMEDY}")));
    }
    for (metric, sums) in spec.metrics.iter().filter(|metric| metric.is_own()).zip(&scored.sums) {
        if sums.len() > MOST_SUMS || !sums.iter().all(|sum| sum.is_finite()) {
            return Err(Error::failed(format!(
                "the metric `{metric}` must give at most {MOST_SUMS} sums, all finite; mend it"
            )));
        }
    }
    check_loss(scored.loss)
}

/// Checks the totals of the sums of the model's own metrics.
pub(crate) fn check_totals(sums: &[Vec<f64>]) -> Result<()> {
    if !sums.iter().flatten().all(|sum| sum.is_finite()) {
        return Err(Error::failed("the sums of the model's own metrics overflow; scale them"));
    }
    Ok(())
}

/// Drops the gradients of the tables that are frozen.
pub(crate) fn drop_frozen(update: &mut Update, spec: &ModelSpec) {
    for (_, rows) in spec.tables.iter().zip(&mut update.rows).filter(|(table, _)| table.is_frozen) {
        *rows = RowGradients {
            values: Floats::new(Vec::new()),
            present: vec![false; rows.present.len()],
        };
    }
}

/// Names the first tensor or table with a value that is not finite.
pub(crate) fn check_update(update: &Update, spec: &ModelSpec) -> Result<()> {
    check_loss(update.loss)?;
    let dense = spec.tensors.iter().zip(&update.dense);
    let dense = dense.filter_map(|(tensor, values)| Some((&tensor.name, values.as_ref()?)));
    let rows =
        spec.tables.iter().zip(&update.rows).map(|(table, rows)| (&table.name, &rows.values));
    match dense.chain(rows).find(|(_, values)| !all_finite(values)) {
        Some((name, _)) => Err(Error::failed(format!(
            "the update of {} is NaN or infinite; {REMEDY}",
            quoted(name)
        ))),
        None => Ok(()),
    }
}

/// Scales all gradients together down to an L2 norm of `limit`, as `clip_grad_norm_` does.
pub(crate) fn clip(update: &mut Update, spec: &ModelSpec, limit: f64) {
    let dense = spec.tensors.iter().zip(&mut update.dense);
    let dense = dense.filter_map(|(tensor, values)| tensor.optimizer.as_ref().and(values.as_mut()));
    let all: Vec<_> = dense.chain(update.rows.iter_mut().map(|rows| &mut rows.values)).collect();
    let squares: f64 = all.iter().map(|values| sum_of_squares(values)).sum();
    let scale = (limit / (squares.sqrt() + 1e-6)) as f32;
    if scale < 1.0 {
        // Copies, since two tensors may share one gradient.
        for values in all {
            *values = Floats::new(values.iter().map(|value| value * scale).collect::<Vec<_>>());
        }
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
