//! Finds the record, and if it can the column, that makes a score NaN or infinite.

use std::ops::Range;

use gradhive_model::Batch;
use gradhive_model::engine::{Engine, Inputs, Scored, Wanted};
use gradhive_model::floats::all_finite;
use gradhive_score::protocol::Culprit;

/// Each takes a forward pass.
const MOST_COLUMNS_TRIED: usize = 256;
/// Over all those passes, so that a large batch takes seconds at most.
const MOST_RECORDS_TRIED: usize = 1 << 19;
/// No ordinary input is this large once it has been scaled.
const EXTREME: f32 = 1e6;

/// `None` if all that was `scored` is finite, or if it has no prediction to go by.
pub(crate) fn find(
    engine: &mut dyn Engine,
    (inputs, wanted): (Inputs, Wanted),
    scored: &Scored,
) -> Option<Culprit> {
    let (batch, has_finite_loss) = (inputs.batch, scored.loss.mean.is_finite());
    if scored.predictions.is_empty() || (has_finite_loss && all_finite(&scored.predictions)) {
        return None;
    }
    let (schema, width) = (batch.schema(), batch.schema().outputs());
    let size =
        |scored: &Scored, record: usize| largest(&scored.predictions[record * width..][..width]);
    let label = |record: usize| {
        let labels = schema.labels.iter().zip(&batch.columns().labels);
        labels
            .map(|(label, values)| (values[record].abs(), &label.name))
            .max_by(|a, b| a.0.total_cmp(&b.0))
    };
    let records = 0..batch.records();
    let mut bad = Vec::from_iter(records.clone().filter(|&at| size(scored, at).is_infinite()));
    let is_loss_alone = bad.is_empty();
    if is_loss_alone {
        // It has overflowed on a huge prediction or label, if any record is to blame at all.
        let is_huge =
            |at| size(scored, at).max(label(at).map_or(0.0, |(value, _)| value)) > EXTREME;
        bad.extend(records.clone().filter(|&at| is_huge(at)));
    }
    let (record, is_typical) = (*bad.first()?, bad.len() > (batch.records() / 2).max(1));
    let sound = records.clone().find(|at| bad.binary_search(at).is_err());
    let is_mended = |mended: &Batch| {
        let limit = if is_loss_alone { EXTREME } else { f32::MAX };
        let again = engine.evaluate(Inputs { batch: mended, staged: None, ..inputs }, wanted);
        again.is_ok_and(|again| size(&again, record) <= limit)
    };
    let column = match is_loss_alone && size(scored, record) <= EXTREME {
        true => label(record).map(|(_, name)| name.clone()),
        false => column(batch, (record, sound), is_mended),
    };
    Some(Culprit { record, column, is_typical })
}

/// The largest magnitude, where a NaN counts as infinite.
fn largest(values: &[f32]) -> f32 {
    let size = |value: &f32| if value.is_nan() { f32::INFINITY } else { value.abs() };
    values.iter().map(size).fold(0.0, f32::max)
}

/// The feature whose value mends `record` when it is replaced by a `sound` record's, or else one
/// with an extreme value.
fn column(
    batch: &Batch,
    (record, sound): (usize, Option<usize>),
    mut is_mended: impl FnMut(&Batch) -> bool,
) -> Option<String> {
    let (schema, width) = (batch.schema(), batch.schema().dense_width());
    let of = |record: usize, place: &Range<usize>| {
        record * width + place.start..record * width + place.end
    };
    let mut end = 0;
    let mut features = Vec::from_iter(schema.dense.iter().map(|feature| {
        let place = end..end + feature.width();
        end = place.end;
        let name = feature.column.as_ref().unwrap_or(&feature.name);
        (largest(&batch.dense()[of(record, &place)]), name, place)
    }));
    features.sort_by(|a, b| b.0.total_cmp(&a.0));
    let tries = MOST_COLUMNS_TRIED.min(MOST_RECORDS_TRIED / batch.records());
    let mending = features.iter().take(tries).find(|(_, _, place)| {
        let (mut mended, own) = (batch.clone(), of(record, place));
        match sound {
            Some(sound) => mended.dense_mut().copy_within(of(sound, place), own.start),
            None => mended.dense_mut()[own].fill(0.0),
        }
        is_mended(&mended)
    });
    let dense = mending.or(features.first().filter(|(size, ..)| *size > EXTREME));
    dense.map(|&(_, name, _)| name.clone()).or_else(|| {
        let mut lists = schema.sparse.iter().zip(&batch.columns().sparse);
        let (feature, _) = lists.find(|(_, ids)| {
            let start: usize = (0..record).map(|earlier| ids.of(earlier).len()).sum();
            (start..start + ids.of(record).len()).any(|at| largest(&[ids.weight(at)]) > EXTREME)
        })?;
        Some(feature.recipe.weights.as_ref().unwrap_or(&feature.name).clone())
    })
}
