//! The master's pass over data whose schema is known: it checks every row and builds the index.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use gradhive_core::settings::Settings;
use gradhive_core::{Error, Result};
use gradhive_model::values::IdHash;
use gradhive_model::{DenseFeature, Schema};

use crate::conventions::Rules;
use crate::decode::{Decoded, Decoder};
use crate::format::{
    ColumnNames, DataFile, Format, Opening, Position, Row, find_keys, libsvm, open_all, position_of,
};
use crate::holdout;
use crate::needs::Needs;
use crate::pass::{self, BadRecords, Visitor};
use crate::sniff;
use crate::{Dataset, Notes};

/// Indexes data to evaluate on, or to predict if it `is_unlabelled`, and checks that every row decodes under `schema`.
pub fn index(
    paths: &[PathBuf],
    (schema, is_unlabelled): (&Schema, bool),
    (settings, bad): (&Settings, &mut BadRecords),
    notes: &mut Notes,
) -> Result<Dataset> {
    let files = open_to_read(paths, (schema, is_unlabelled), settings, notes)?;
    check(files, (schema, is_unlabelled), (settings, bad), notes)
}

/// Indexes the training or validation data of a job that is resumed, whose own `schema` this is.
pub fn index_again(
    paths: &[PathBuf],
    schema: &Schema,
    (settings, bad): (&Settings, &mut BadRecords),
    notes: &mut Notes,
) -> Result<Dataset> {
    let mut files = open_to_read(paths, (schema, false), settings, notes)?;
    for file in files.iter_mut().filter(|_| schema.id_hash == IdHash::V1) {
        file.conventions.rules = Rules::StoredJob;
    }
    check(files, (schema, false), (settings, bad), notes)
}

pub(crate) fn open_to_read(
    paths: &[PathBuf],
    (schema, is_unlabelled): (&Schema, bool),
    settings: &Settings,
    notes: &mut Notes,
) -> Result<Vec<DataFile>> {
    let (all, labels) = (&settings.column_names.0, schema.labels.iter().map(|label| &label.name));
    let fewer: Vec<String> = all
        .iter()
        .filter(|name| is_unlabelled && position_of(labels.clone(), name).is_none())
        .cloned()
        .collect();
    let needed = Needs::of(schema, is_unlabelled).all;
    let lone = needed.first().copied().filter(|first| needed.iter().all(|name| name == first));
    let opening = Opening {
        names: ColumnNames { all, fewer: &fewer, lone },
        encoding: settings.encoding.as_deref(),
        rules: Rules::of(schema),
        finds_every_key: false,
    };
    let mut files = open_all((paths, &settings.table_versions), opening, notes)?;
    for file in files.iter_mut().filter(|_| is_unlabelled) {
        let is_labelled =
            matches!(file.format, Format::Delimited { .. }) && has_labels(file, schema)?;
        if let Format::Delimited { keeps_empty_rows, .. } = &mut file.format {
            // Where records have labels, a row with nothing in it is no record.
            *keeps_empty_rows = !is_labelled;
        }
    }
    libsvm::match_layout(&mut files, schema);
    Ok(files)
}

/// Whether the first row of `file` that has anything has a label.
fn has_labels(file: &DataFile, schema: &Schema) -> Result<bool> {
    let Some(column) = position_of(file.columns.iter(), &schema.label().name) else {
        return Ok(false);
    };
    let mut found = false;
    file.sample(|row| {
        found = row.untyped(column).is_some_and(|text| !text.is_empty());
        false
    })?;
    Ok(found)
}

/// Checks that each file has the columns `names`, and leaves its others unread.
pub(crate) fn project(files: &mut [DataFile], names: &[&str]) -> Result<()> {
    find_keys(files, names)?;
    files.iter_mut().try_for_each(|file| file.keep(names))
}

/// The columns that a job reads: those of its schema, and any that it splits its data by.
pub(crate) fn needed<'a>(needs: Needs<'a>, settings: &'a Settings) -> Vec<&'a str> {
    needs.all.into_iter().chain(settings.split_by.as_deref()).collect()
}

/// Indexes the records that `--validation-split` has held out of the `training` data, if any.
pub fn index_held_out(
    training: &Dataset,
    schema: &Schema,
    (settings, bad): (&Settings, &mut BadRecords),
) -> Result<Option<Dataset>> {
    let Some(subset) = &training.subset else { return Ok(None) };
    let files = Vec::from_iter(training.files.iter().map(|indexed| indexed.file.clone()));
    let dataset = Dataset::new(settings, false).of_subset(Some(subset.held_out()));
    fill(dataset, &files, schema, bad).map(Some)
}

pub(crate) fn check(
    mut files: Vec<DataFile>,
    (schema, is_unlabelled): (&Schema, bool),
    (settings, bad): (&Settings, &mut BadRecords),
    notes: &mut Notes,
) -> Result<Dataset> {
    project(&mut files, &needed(Needs::of(schema, is_unlabelled), settings))?;
    sniff::settle(&mut files, (schema, is_unlabelled), settings, notes)?;
    let subset = holdout::training_side(&mut files, (settings, bad), notes)?;
    fill(Dataset::new(settings, is_unlabelled).of_subset(subset), &files, schema, bad)
}

/// Adds `files` to an empty dataset, and checks that each of its rows decodes under `schema`.
pub(crate) fn fill(
    dataset: Dataset,
    files: &[DataFile],
    schema: &Schema,
    bad: &mut BadRecords,
) -> Result<Dataset> {
    let checking = Checking { schema: schema.clone().into(), is_unlabelled: dataset.is_unlabelled };
    let (mut dataset, found) = pass::run(files, dataset, &checking, bad)?;
    dataset.out_of_range = shares_out_of_range(schema, &found.out_of_range, dataset.records());
    finished((dataset, found.has_weight), (files, schema), bad)
}

/// For each dense feature with a fitted range, the share that its count is of its values in so many `records`.
pub(crate) fn shares_out_of_range(
    schema: &Schema,
    counts: &[u64],
    records: u64,
) -> BTreeMap<String, f64> {
    let fitted = schema.dense.iter().zip(counts).filter(|(feature, _)| !feature.scalers.is_empty());
    let share = |(feature, &outside): (&DenseFeature, &u64)| {
        let values = records.max(1) as f64 * feature.width() as f64;
        (feature.name.clone(), (outside as f64 / values).min(1.0))
    };
    fitted.map(share).collect()
}

pub(crate) fn finished(
    (dataset, has_weight): (Dataset, bool),
    (files, schema): (&[DataFile], &Schema),
    bad: &BadRecords,
) -> Result<Dataset> {
    match (dataset.records(), bad.found.last()) {
        (0, Some(last)) if dataset.skipped() > 0 => Err(last.clone().within("every record is bad")),
        (0, _) => Err(match &dataset.subset {
            Some(subset) => subset.has_no_records(),
            None => Error::input(format!("{} has a header and no rows", files[0].path.display())),
        }),
        _ if !has_weight => Err(Error::input("every record has weight 0; check --weight")
            .within(files[0].path.display())),
        _ => Ok(dataset.finished(crate::order::most_streamed_block_records(schema))),
    }
}

pub(crate) struct Checking {
    pub schema: Arc<Schema>,
    pub is_unlabelled: bool,
}

pub(crate) struct Checked {
    has_weight: bool,
    /// For each dense feature, its values that lie outside the range of the training data.
    out_of_range: Vec<u64>,
}

impl Visitor for Checking {
    type Part = (Decoder, Decoded);
    type Total = Checked;

    fn row_values(&self) -> usize {
        self.schema.dense_width()
    }

    fn part(&self, file: &DataFile) -> Result<Self::Part> {
        Ok((Decoder::new(&self.schema, file, self.is_unlabelled)?, Decoded::new(&self.schema)))
    }

    fn visit(&self, (decoder, scratch): &mut Self::Part, row: &Row) -> Result<(), String> {
        scratch.clear();
        decoder.decode(row, scratch)
    }

    fn total(&self) -> Checked {
        Checked { has_weight: false, out_of_range: vec![0; self.schema.dense.len()] }
    }

    fn add(
        &self,
        total: &mut Checked,
        (mut decoder, _): Self::Part,
        _: (usize, &[Position]),
    ) -> Result<(), (Position, String)> {
        let out_of_range = decoder.take_out_of_range();
        self.merge(total, Checked { has_weight: decoder.has_weight, out_of_range });
        Ok(())
    }

    fn merge(&self, total: &mut Checked, later: Checked) {
        total.has_weight |= later.has_weight;
        total.out_of_range.iter_mut().zip(later.out_of_range).for_each(|(own, more)| *own += more);
    }
}
