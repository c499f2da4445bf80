//! The master's pass over the data: it checks every row, fits the schema and builds the index.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use gradhive_core::settings::{LabelSettings, Settings};
use gradhive_core::{Error, Result, quoted, unknown_name};
use gradhive_model::Schema;

use crate::decode::{Decoded, Decoder, Needs, Observed};
use crate::format::{
    ColumnNames, DataFile, Format, Position, Row, find_keys, libsvm, open_all, position_of,
};
use crate::pass::{self, BadRecords, Visitor};
use crate::roles::Draft;
use crate::statistics::Statistics;
use crate::{Dataset, Notes, label, roles};

/// Indexes the job's training data, and fits a schema to it.
pub fn fit(
    settings: &Settings,
    bad: &mut BadRecords,
    notes: &mut Notes,
) -> Result<(Schema, Dataset)> {
    let mut files = open_to_fit(settings, notes)?;
    let labels = roles::labels(&mut files, settings)?;
    let draft = roles::assign(&mut files, &labels, settings, notes)?;
    fit_draft(files, draft, (settings, bad), notes)
}

pub(crate) fn open_to_fit(settings: &Settings, notes: &mut Notes) -> Result<Vec<DataFile>> {
    let mut files = open_all(
        &settings.training_data.0,
        ColumnNames { all: &settings.column_names.0, ..Default::default() },
        notes,
    )?;
    libsvm::fit_layout(&mut files, notes).map(|()| files)
}

pub(crate) fn fit_draft(
    mut files: Vec<DataFile>,
    Draft { mut schema, is_standardized }: Draft,
    (settings, bad): (&Settings, &mut BadRecords),
    notes: &mut Notes,
) -> Result<(Schema, Dataset)> {
    let wishes = label_settings(&schema, settings)?;
    project(&mut files, &Needs::of(&schema, false), notes)?;
    let are_classes = matches!(files[0].format, Format::Idx(_) | Format::Images);
    let mut fitting = Fitting {
        strays: vec![HashMap::new(); schema.labels.len()],
        schema: schema.clone().into(),
    };
    // A stray label shows only at the end. If its rows may be skipped, the data is read again without them.
    loop {
        let (mut own_bad, mut is_clean) = (bad.clone(), true);
        let (dataset, statistics) =
            pass::run(&files, Dataset::new(settings, false), &fitting, &mut own_bad)?;
        let (dataset, mut room) = (
            finished((dataset, statistics.has_weight), (&files, &schema), &own_bad)?,
            own_bad.room(),
        );
        for (number, census) in statistics.labels.iter().enumerate() {
            let (name, strays) = (&fitting.schema.labels[number].name, &mut fitting.strays[number]);
            schema.labels[number] = loop {
                match census.fit((name, are_classes), &wishes[number], strays, &files) {
                    Ok(label) => break label,
                    Err(label::Unfit { stray: Some((value, rows, why)), .. }) if rows <= room => {
                        (room, is_clean) = (room - rows, false);
                        strays.insert(value, why);
                    }
                    Err(unfit) => return Err(unfit.error),
                }
            };
        }
        if is_clean {
            for (label, value) in schema
                .labels
                .iter()
                .zip(&statistics.labels)
                .filter_map(|(label, census)| Some((label, census.only_value()?)))
            {
                notes.add(format!(
                    "warning: every training label is {} in {}; check --label",
                    quoted(&value),
                    quoted(&label.name)
                ));
            }
            for name in statistics.empty_features(&schema) {
                notes.add(format!(
                    "warning: {} has no value in any training record; check its column",
                    quoted(name)
                ));
            }
            statistics.fit_features(&mut schema, &is_standardized);
            *bad = own_bad;
            return Ok((schema, dataset));
        }
    }
}

/// For each label: its own table, over the flags.
fn label_settings(schema: &Schema, settings: &Settings) -> Result<Vec<LabelSettings>> {
    let names = schema.labels.iter().map(|label| &label.name);
    let shared = LabelSettings {
        label_type: settings.label_type,
        positive_label: settings.positive_label.clone(),
    };
    let mut all = vec![shared; schema.labels.len()];
    for (name, own) in &settings.labels {
        let at = position_of(names.clone(), name)
            .ok_or_else(|| unknown_name("label", name, names.clone()).within("[labels]"))?;
        all[at] = own.clone();
    }
    Ok(all)
}

/// Indexes data to evaluate on, or to predict if it `is_unlabelled`, and checks that every row decodes under `schema`.
pub fn index(
    paths: &[PathBuf],
    (schema, is_unlabelled): (&Schema, bool),
    (settings, bad): (&Settings, &mut BadRecords),
    notes: &mut Notes,
) -> Result<Dataset> {
    let mut files = open_to_read(paths, (schema, is_unlabelled), settings, notes)?;
    project(&mut files, &Needs::of(schema, is_unlabelled), notes)?;
    let checking = Checking { schema: schema.clone().into(), is_unlabelled };
    finished(
        pass::run(&files, Dataset::new(settings, is_unlabelled), &checking, bad)?,
        (&files, schema),
        bad,
    )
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
    let mut files = open_all(paths, ColumnNames { all, fewer: &fewer, lone }, notes)?;
    for file in files.iter_mut().filter(|_| is_unlabelled) {
        if let Format::Delimited { keeps_empty_rows, .. } = &mut file.format {
            *keeps_empty_rows =
                labels.clone().all(|name| position_of(file.columns.iter(), name).is_none());
        }
    }
    libsvm::match_layout(&mut files, schema);
    Ok(files)
}

pub(crate) fn project(files: &mut [DataFile], needs: &Needs, notes: &mut Notes) -> Result<()> {
    find_keys(files, &needs.all)?;
    files.iter_mut().try_for_each(|file| {
        file.keep(&needs.all).map(|()| file.read_as_numbers(&needs.numbers, notes))
    })
}

fn finished(
    (dataset, has_weight): (Dataset, bool),
    (files, schema): (&[DataFile], &Schema),
    bad: &BadRecords,
) -> Result<Dataset> {
    match (dataset.records(), bad.found.last()) {
        (0, Some(last)) if dataset.skipped() > 0 => Err(last.clone().within("every record is bad")),
        (0, _) => {
            Err(Error::input(format!("{} has a header and no rows", files[0].path.display())))
        }
        _ if !has_weight => Err(Error::input("every record has weight 0; check --weight")
            .within(files[0].path.display())),
        _ => Ok(dataset.finished(crate::order::most_streamed_block_records(schema))),
    }
}

struct Fitting {
    schema: Arc<Schema>,
    /// For each label: the values whose rows are bad, and why.
    strays: Vec<HashMap<String, String>>,
}

impl Visitor for Fitting {
    type Part = (Decoder, Observed);
    type Total = Statistics;

    fn row_values(&self) -> usize {
        self.schema.dense_width()
    }

    fn part(&self, file: &DataFile) -> Result<Self::Part> {
        Ok((Decoder::new(&self.schema, file, false)?, Observed::default()))
    }

    fn visit(&self, (decoder, observed): &mut Self::Part, row: &Row) -> Result<(), String> {
        decoder.observe(row, observed, |number, text| {
            label::check(text, &self.schema.labels[number].name, &self.strays[number])
        })
    }

    fn total(&self) -> Statistics {
        Statistics::new(&self.schema)
    }

    fn add(
        &self,
        total: &mut Statistics,
        (decoder, observed): Self::Part,
        place: (usize, &[Position]),
    ) -> Result<(), (Position, String)> {
        total.has_weight |= decoder.has_weight;
        total.add(&self.schema, &observed, place)
    }

    fn merge(&self, total: &mut Statistics, later: Statistics) {
        total.merge(later);
    }
}

pub(crate) struct Checking {
    pub schema: Arc<Schema>,
    pub is_unlabelled: bool,
}

impl Visitor for Checking {
    type Part = (Decoder, Decoded);
    /// Whether any record has weight.
    type Total = bool;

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

    fn total(&self) -> bool {
        false
    }

    fn add(
        &self,
        has_weight: &mut bool,
        (decoder, _): Self::Part,
        _: (usize, &[Position]),
    ) -> Result<(), (Position, String)> {
        *has_weight |= decoder.has_weight;
        Ok(())
    }

    fn merge(&self, has_weight: &mut bool, later: bool) {
        *has_weight |= later;
    }
}
