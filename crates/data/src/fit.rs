//! The master's pass over training data: it checks every row, fits the schema and builds the index.

use std::collections::HashMap;
use std::sync::Arc;

use gradhive_core::settings::{LabelSettings, Scaling, Settings};
use gradhive_core::{Error, Result, quoted, unknown_name};
use gradhive_model::values::IdHash;
use gradhive_model::{Label, LabelKind, Schema};

use crate::conventions::Rules;
use crate::decode::{Decoder, Observed};
use crate::format::{
    ColumnNames, DataFile, Format, Opening, Position, Row, libsvm, open_all, position_of,
};
use crate::holdout;
use crate::label::{LabelCensus, LabelCoder, Unfit};
use crate::needs::Needs;
use crate::pass::{self, BadRecords, Visitor};
use crate::roles::Draft;
use crate::scan::{finished, needed, project};
use crate::sniff;
use crate::statistics::Statistics;
use crate::{Dataset, Notes, arrivals, label, roles};

/// Indexes the job's training data, and fits a schema to it.
pub fn fit(
    settings: &Settings,
    bad: &mut BadRecords,
    notes: &mut Notes,
) -> Result<(Schema, Dataset)> {
    fit_after(None, (settings, bad), notes)
}

/// [`fit`] for a job that may start from the weights of a `saved` model. Its columns then keep the
/// roles, the ids and the classes that they had.
pub fn fit_after(
    saved: Option<&Schema>,
    (settings, bad): (&Settings, &mut BadRecords),
    notes: &mut Notes,
) -> Result<(Schema, Dataset)> {
    let mut files = open_to_fit(settings, saved, notes)?;
    let labels = roles::labels(&mut files, settings)?;
    let draft = roles::assign(&mut files, &labels, (settings, saved), notes)?;
    fit_draft(files, (draft, saved), (settings, bad), notes)
}

pub(crate) fn open_to_fit(
    settings: &Settings,
    saved: Option<&Schema>,
    notes: &mut Notes,
) -> Result<Vec<DataFile>> {
    let is_stored = saved.is_some_and(|saved| saved.id_hash == IdHash::V1);
    let opening = Opening {
        names: ColumnNames { all: &settings.column_names.0, ..Default::default() },
        encoding: settings.encoding.as_deref(),
        rules: if is_stored { Rules::StoredModel } else { Rules::Current },
        finds_every_key: roles::are_inferred(settings),
    };
    let mut files =
        open_all((&settings.training_data.0, &settings.table_versions), opening, notes)?;
    libsvm::fit_layout(&mut files, saved).map(|()| files)
}

pub(crate) fn fit_draft(
    mut files: Vec<DataFile>,
    (mut draft, saved): (Draft, Option<&Schema>),
    (settings, bad): (&Settings, &mut BadRecords),
    notes: &mut Notes,
) -> Result<(Schema, Dataset)> {
    let asked = label_settings(&draft.schema, settings)?;
    // A warm start goes by what its source found, and a stream's first records are too few to tell.
    let may_have_arrivals =
        saved.is_none() && !settings.is_stream() && draft.schema.retrieval.is_none();
    let with_all_columns = may_have_arrivals.then(|| files.clone());
    project(&mut files, &needed(Needs::of(&draft.schema, false), settings))?;
    sniff::settle(&mut files, (&draft.schema, false), settings, notes)?;
    let subset = holdout::training_side(&mut files, (settings, bad), notes)?;
    draft.schema.date_order = files.iter().find_map(|file| file.conventions.date_order);
    let mut schema = draft.schema.clone();
    let mut fitting = Fitting {
        strays: vec![HashMap::new(); schema.labels.len()],
        schema: schema.clone().into(),
        draft,
    };
    // A stray label shows only at the end. If its rows may be skipped, the data is read again without them.
    loop {
        let (mut own_bad, mut is_clean) = (bad.clone(), true);
        let dataset = Dataset::new(settings, false).of_subset(subset.clone());
        let (dataset, statistics) = pass::run(&files, dataset, &fitting, &mut own_bad)?;
        let dataset = finished((dataset, statistics.has_weight), (&files, &schema), &own_bad)?;
        let mut room = own_bad.room();
        for (number, census) in
            statistics.labels.iter().enumerate().filter(|_| fitting.schema.has_label())
        {
            let (name, strays) = (&fitting.schema.labels[number].name, &mut fitting.strays[number]);
            let before = saved.and_then(|saved| saved_label(saved, name, asked.len()));
            let mut label = loop {
                let fitted = fit_label((name, census), (&asked[number], before), strays, &files);
                let checked = fitted.and_then(|label| {
                    if label.kind == LabelKind::Regression {
                        let values = census.classes(name, strays, &files);
                        values.refuse_offset()?;
                        if asked[number].label_type.is_none() {
                            values.refuse_outlier()?;
                        }
                    }
                    Ok(label)
                });
                match checked {
                    Ok(label) => break label,
                    Err(Unfit { stray: Some((value, rows, why)), .. }) if rows <= room => {
                        (room, is_clean) = (room - rows, false);
                        strays.insert(value, why);
                    }
                    Err(unfit) => return Err(unfit.error),
                }
            };
            let is_scaled = label.kind == LabelKind::Regression
                && asked[number].transform != Some(Scaling::None);
            label.scale = is_scaled.then(|| statistics.label_scale(number));
            schema.labels[number] = label;
        }
        if is_clean {
            statistics.fit_features(&mut schema, &fitting.draft.options);
            // A label that is always 1 stands in for none.
            let is_dummy = statistics.labels[0]
                .only_value()
                .is_some_and(|value| label::number(value.as_bytes()) > Some(0.0));
            // A warm start keeps its source's shape, which goes by whether that ranks.
            let may_rank =
                saved.is_none_or(|own| own.retrieval.as_ref().is_some_and(|roles| roles.ranks));
            schema.retrieval.iter_mut().for_each(|roles| roles.ranks |= is_dummy && may_rank);
            warn_of_dull_columns(&statistics, &schema, notes);
            refuse_inexact_codes(&schema, &fitting.draft)
                .map_err(|e| e.within(files[0].path.display()))?;
            if let Some(files) = with_all_columns {
                arrivals::fit(&mut schema, (files, subset), settings, notes)?;
            }
            if roles::are_inferred(settings) && saved.is_none() {
                warn_of_unique_values(&schema, dataset.records(), notes);
            }
            *bad = own_bad;
            return Ok((schema, dataset));
        }
    }
}

/// Refuses a column that has turned out to hold codes, if those have been through floats.
fn refuse_inexact_codes(schema: &Schema, draft: &Draft) -> Result<()> {
    let inexact = schema.dense.iter().zip(&draft.options).filter(|(_, own)| own.is_inexact);
    let mut names = inexact.map(|(feature, _)| &feature.name);
    let Some(name) = names.find(|name| schema.sparse.iter().any(|code| code.name == **name)) else {
        return Ok(());
    };
    Err(Error::input(format!(
        "column {} seems to hold ids, as floats too large to have kept all their digits; save them \
         again as integers or text, or if they are measurements, name it in --dense-features",
        quoted(name)
    )))
}

/// A lone label may have another name than it had.
fn saved_label<'a>(saved: &'a Schema, name: &str, labels: usize) -> Option<&'a Label> {
    let at = position_of(saved.labels.iter().map(|label| &label.name), name);
    at.or((labels == 1 && saved.labels.len() == 1).then_some(0)).map(|at| &saved.labels[at])
}

/// A label that the job says nothing of stays what it was `before`, if its values allow that.
fn fit_label(
    (name, census): (&str, &LabelCensus),
    (asked, before): (&LabelSettings, Option<&Label>),
    strays: &HashMap<String, String>,
    files: &[DataFile],
) -> Result<Label, Unfit> {
    let is_unsaid = asked.label_type.is_none() && asked.positive_label.is_none();
    // Any numbers suit a regression, so there the name must say that it is the same label.
    let is_same = |label: &&Label| {
        label.kind != LabelKind::Regression || label.name.eq_ignore_ascii_case(name)
    };
    if let Some(label) =
        before.filter(is_same).filter(|label| is_unsaid && census.suits(label, strays))
    {
        return Ok(Label::new(name, label.kind, label.classes.clone()));
    }
    let are_classes = matches!(files[0].format, Format::Idx(_) | Format::Images);
    let mut label = census.fit((name, are_classes), asked, strays, files)?;
    if let Some(before) = before.filter(|before| before.kind != LabelKind::Regression) {
        let mut coder = LabelCoder::new(before);
        let respelt = label.classes.iter().map(|class| {
            coder.code(class.as_bytes()).map(|number| before.classes[number as usize].clone())
        });
        label.classes = respelt.collect::<Result<_, _>>().unwrap_or(label.classes.clone());
    }
    Ok(label)
}

fn warn_of_dull_columns(statistics: &Statistics, schema: &Schema, notes: &mut Notes) {
    let ranks = schema.retrieval.as_ref().is_some_and(|roles| roles.ranks);
    for (label, census) in schema.labels.iter().zip(&statistics.labels).filter(|_| !ranks) {
        if let Some(value) = census.only_value() {
            let (value, name) = (quoted(&value), quoted(&label.name));
            notes.add(format!("warning: every training label is {value} in {name}; check --label"));
        }
    }
    for name in statistics.empty_features(schema).into_iter().map(|name| quoted(name)) {
        notes.add(format!("warning: {name} has no value in any training record; check its column"));
    }
}

/// A timestamp or a record's own id teaches nothing as a category, since each value comes once.
fn warn_of_unique_values(schema: &Schema, records: u64, notes: &mut Notes) {
    const FEWEST_RECORDS: u64 = 1000;
    let unique = schema.sparse.iter().filter(|feature| feature.expected_unseen > Some(0.9));
    for name in unique.filter(|_| records >= FEWEST_RECORDS).map(|feature| quoted(&feature.name)) {
        notes.add(format!(
            "warning: {name} is a category whose values hardly ever recur, so little can be learnt from it; \
             leave it out, or if it is a time or a measurement, write it as a plain number"
        ));
    }
}

/// For each label: its own table, over the flags.
fn label_settings(schema: &Schema, settings: &Settings) -> Result<Vec<LabelSettings>> {
    let names = schema.labels.iter().map(|label| &label.name);
    let shared = LabelSettings {
        label_type: settings.label_type,
        positive_label: settings.positive_label.clone(),
        transform: None,
    };
    let mut all = vec![shared; schema.labels.len()];
    for (name, own) in &settings.labels {
        let at = position_of(names.clone(), name)
            .ok_or_else(|| unknown_name("label", name, names.clone()).within("[labels]"))?;
        if own.transform == Some(Scaling::Log) {
            let why = format!("{} takes the `transform` standardize or none", quoted(name));
            return Err(Error::input(why).within("[labels]"));
        }
        all[at] = own.clone();
    }
    Ok(all)
}

struct Fitting {
    draft: Draft,
    /// The draft's schema, shared with the decoders.
    schema: Arc<Schema>,
    /// For each label: the values whose rows are bad, and why.
    strays: Vec<HashMap<String, String>>,
}

/// What a run of rows shows.
struct Seen {
    decoder: Decoder,
    own: Observed,
    /// The rows that are held out, and where they begin. Only their labels are used: a rare class may
    /// have all its records there, and the model must still know it.
    held_out: (Observed, Vec<Position>),
}

impl Fitting {
    fn observe(&self, decoder: &mut Decoder, row: &Row, out: &mut Observed) -> Result<(), String> {
        decoder.observe(row, out, |number, text| {
            label::check(text, &self.schema.labels[number].name, &self.strays[number])
        })
    }
}

impl Visitor for Fitting {
    type Part = Seen;
    type Total = Statistics;

    fn row_values(&self) -> usize {
        self.schema.dense_width()
    }

    fn part(&self, file: &DataFile) -> Result<Seen> {
        let (own, held_out) = Default::default();
        Ok(Seen { decoder: Decoder::new(&self.schema, file, false)?, own, held_out })
    }

    fn visit(&self, seen: &mut Seen, row: &Row) -> Result<(), String> {
        self.observe(&mut seen.decoder, row, &mut seen.own)
    }

    fn pass_over(&self, Seen { decoder, held_out: (rows, starts), .. }: &mut Seen, row: &Row) {
        let has_weight = decoder.has_weight;
        // The pass over the validation data reports a bad row.
        starts.extend(self.observe(decoder, row, rows).ok().map(|()| row.start));
        decoder.has_weight = has_weight;
    }

    fn total(&self) -> Statistics {
        Statistics::new(&self.draft)
    }

    fn add(
        &self,
        total: &mut Statistics,
        Seen { decoder, own, held_out }: Seen,
        (file, starts): (usize, &[Position]),
    ) -> Result<(), (Position, String)> {
        total.has_weight |= decoder.has_weight;
        total.add(&self.schema, &own, (file, starts))?;
        total.add_classes(&self.schema, &held_out.0, (file, &held_out.1))
    }

    fn merge(&self, total: &mut Statistics, later: Statistics) {
        total.merge(later);
    }
}
