//! Finds features of the item that a retrieval job has taken for the user's.
//!
//! Such a feature, say the item's category, tells the user's vector which item was chosen. The metrics are
//! then far too good, and the recommendations poor.

use std::collections::HashMap;

use gradhive_core::settings::Settings;
use gradhive_core::{Error, MinibatchId, Result, quoted};
use gradhive_model::{Batch, Schema};

use crate::{Notes, Split, roles};

const SAMPLE_RECORDS: usize = 20_000;
const FEWEST_PAIRS: usize = 30;
/// A feature goes with an id if records with the same id differ in it only so often as any two do.
const MOST_RELATIVE_CHANGES: f64 = 0.2;

/// For each sampled record, the bits of one feature.
type Column = Vec<Vec<u64>>;

/// Refuses such features if the job chose them itself. If its user named them, it warns.
pub(crate) fn check(
    training: &Split,
    schema: &Schema,
    settings: &Settings,
    notes: &mut Notes,
) -> Result<()> {
    let Some(roles) = schema.retrieval.as_ref().filter(|own| own.ranks && !own.has_histories())
    else {
        return Ok(());
    };
    let dense = schema.dense.iter().map(|feature| feature.name.clone());
    let names = Vec::from_iter(dense.chain(schema.sparse_names()));
    let is_open =
        |name: &String| !roles.item_features.contains(name) && Some(name) != roles.user.as_ref();
    if !names.iter().any(is_open) {
        return Ok(());
    }
    let (mut reader, mut columns) =
        (training.reader(&schema.clone().into()), vec![Column::new(); names.len()]);
    for minibatch in (0..training.plan.epoch_minibatches()).map(MinibatchId) {
        if columns[0].len() < SAMPLE_RECORDS {
            add(&reader.read(minibatch, 1)?, &mut columns);
        }
    }
    let column_of =
        |id: &String| names.iter().rposition(|name| name == id).map(|place| &columns[place]);
    let (items, users) = (column_of(&roles.item), roles.user.as_ref().and_then(column_of));
    let is_items = |column| goes_with(column, items) && !goes_with(column, users);
    let found =
        names.iter().zip(&columns).filter(|&(name, column)| is_open(name) && is_items(column));
    let mut found = Vec::from_iter(found.map(|(name, _)| quoted(name)));
    found.sort();
    found.dedup();
    if found.is_empty() {
        return Ok(());
    }
    let message = format!(
        "as features of the user, {} would give away which item was chosen; list them in `item`, after {}, \
         or name the features without them in --sparse-features",
        found.join(", "),
        quoted(&roles.item)
    );
    if roles::are_inferred(settings) {
        return Err(Error::input(message));
    }
    notes.add_always(format!("warning: {message}"));
    Ok(())
}

/// Adds the records of `batch` to the `columns` of its dense features and then of its sparse ones.
fn add(batch: &Batch, columns: &mut [Column]) {
    let (schema, width) = (batch.schema(), batch.dense().len() / batch.records());
    let (dense, sparse) = columns.split_at_mut(schema.dense.len());
    for record in 0..batch.records() {
        let mut numbers =
            batch.dense()[record * width..].iter().map(|own| u64::from(own.to_bits()));
        for (column, feature) in dense.iter_mut().zip(&schema.dense) {
            column.push(numbers.by_ref().take(feature.width()).collect());
        }
        for (column, ids) in sparse.iter_mut().zip(&batch.columns().sparse) {
            column.push(ids.of(record).to_vec());
        }
    }
}

/// Whether knowing a record's id all but tells its value in `column`.
fn goes_with(column: &Column, ids: Option<&Column>) -> bool {
    let (mut last, mut pairs, mut changes) = (HashMap::new(), 0, 0);
    for (id, value) in ids.into_iter().flatten().zip(column) {
        if let Some(earlier) = last.insert(id, value) {
            (pairs, changes) = (pairs + 1, changes + usize::from(earlier != value));
        }
    }
    let half = column.len() / 2;
    let usual = column.iter().zip(&column[half..]).take(half).filter(|(a, b)| a != b).count();
    pairs >= FEWEST_PAIRS
        && usual >= FEWEST_PAIRS
        && (changes as f64 / pairs as f64) < MOST_RELATIVE_CHANGES * usual as f64 / half as f64
}
