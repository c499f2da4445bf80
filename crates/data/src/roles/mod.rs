//! Which columns are features, and of which kind: from the job's settings, from the model that it
//! starts from, or else from the data.

mod excluded;
mod retrieval;

use std::collections::HashMap;

use excluded::{LeftOut, Reason};
pub(crate) use excluded::{holds_row_numbers, names_a_time};
use gradhive_core::settings::{FeatureSettings, NameList, Scaling, Settings};
use gradhive_core::{Error, Result, quoted, unknown_name};
use gradhive_model::values::IdHash;
use gradhive_model::{Label, LabelKind, Schema, SparseFeature};

use crate::Notes;
use crate::features::{self, Planned, Sections, Side};
use crate::format::{DataFile, Format, find_keys, libsvm, position_of};
use crate::needs::Needs;
use crate::survey::{Tally, survey};

const USUAL_LABELS: [&str; 3] = ["label", "target", "y"];
/// More columns of whole numbers than this are pixels or counts, and not codes.
const MOST_COLUMNS_OF_CODES: usize = 100;

/// A schema before anything is fitted: numbers are unscaled and labels have no classes.
#[derive(Clone)]
pub(crate) struct Draft {
    pub schema: Schema,
    /// For each dense feature.
    pub options: Vec<DenseOptions>,
}

/// How a dense feature is to be fitted.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DenseOptions {
    /// As the job gives it.
    pub transform: Option<Scaling>,
    /// Whether it may become a category as well, if all its numbers turn out to be whole.
    pub may_be_codes: bool,
    /// Whether as codes its values would have lost digits.
    pub is_inexact: bool,
}

/// The names of the labels, as the job gives them. A retrieval job may have none.
pub(crate) fn labels(files: &mut [DataFile], settings: &Settings) -> Result<Vec<String>> {
    let Some(given) = &settings.label else {
        return match usual_label(files) {
            Err(_) if settings.event_columns()?.is_some() => Ok(Vec::new()),
            found => found.map(|name| vec![name]),
        };
    };
    // A column's own name may have a comma.
    let names = if files[0].column(&given.0).is_ok() {
        vec![given.0.clone()]
    } else {
        given.0.parse::<NameList>()?.0
    };
    if names.is_empty() {
        return Err(Error::input("--label names no column"));
    }
    require(files, "--label", &names).map(|()| names)
}

fn require(files: &mut [DataFile], flag: &str, names: &[String]) -> Result<()> {
    find_keys(files, &Vec::from_iter(names.iter().map(String::as_str)))?;
    names.iter().try_for_each(|name| files[0].column(name).map(drop).map_err(|e| e.within(flag)))
}

fn usual_label(files: &[DataFile]) -> Result<String> {
    let file = &files[0];
    let partitions = file.partitions.iter().map(|(name, _)| name);
    let names: Vec<&String> = file
        .columns
        .iter()
        .chain(partitions.filter(|name| excluded::partition(files, name).is_none()))
        .collect();
    USUAL_LABELS
        .iter()
        .find_map(|name| Some(names[position_of(names.iter().copied(), name)?].clone()))
        .ok_or_else(|| {
            let columns: Vec<String> =
                file.columns.iter().take(50).map(|name| quoted(name)).collect();
            Error::input(format!(
                "{} has no column called label, target or y; pick one of {} with --label, \
             and give --column-names if the file has no header",
                file.path.display(),
                columns.join(", ")
            ))
        })
}

/// Checks the columns that the flags name, and returns the flag of each, by the data's spelling.
fn flagged(
    files: &mut [DataFile],
    labels: &[String],
    settings: &Settings,
    sections: &Sections,
) -> Result<HashMap<String, &'static str>> {
    let mut flags = HashMap::new();
    for (flag, names) in [
        ("--label", labels),
        ("--weight", settings.weight.as_slice()),
        ("--dense-features", &settings.dense_features.0),
        ("--sparse-features", &settings.sparse_features.0),
    ] {
        require(
            files,
            flag,
            &Vec::from_iter(names.iter().filter(|name| !sections.derives(name)).cloned()),
        )?;
        for name in names {
            let spelt = position_of(files[0].names(), name)
                .and_then(|at| files[0].names().nth(at))
                .unwrap_or(name);
            let earlier = flags.insert(spelt.clone(), flag);
            // A column may be both a number and a category, as one that is inferred may.
            let is_both = (earlier, flag) == (Some("--dense-features"), "--sparse-features");
            if let Some(earlier) = earlier.filter(|_| !is_both) {
                return Err(Error::input(format!(
                    "{} is in {earlier} and again in {flag}; keep one",
                    quoted(name)
                )));
            }
        }
    }
    require(files, "--group", settings.group.as_slice())?;
    require(files, "--split-by", settings.split_by.as_slice())?;
    let sources = sections.columns();
    require(files, "[features]", &sources)?;
    if let Some(leak) = sources.iter().find(|name| position_of(labels.iter(), name).is_some()) {
        return Err(Error::input(format!(
            "[features]: {} is a label, so no feature may be made from it",
            quoted(leak)
        )));
    }
    Ok(flags)
}

/// Whether the job leaves it to the data to say which columns are features.
pub(crate) fn are_inferred(settings: &Settings) -> bool {
    settings.dense_features.0.is_empty() && settings.sparse_features.0.is_empty()
}

/// Works out the features one by one.
struct Assigning<'a> {
    settings: &'a Settings,
    sections: Sections<'a>,
    /// The model that a warm start takes its weights from.
    saved: Option<&'a Schema>,
    draft: Draft,
    left_out: LeftOut,
    /// Whether the job ranks the catalogue. It does that for a user at any time, so the time is no feature.
    ranks: bool,
}

pub(crate) fn assign(
    files: &mut [DataFile],
    labels: &[String],
    (settings, saved): (&Settings, Option<&Schema>),
    notes: &mut Notes,
) -> Result<Draft> {
    let Some(columns) = settings.event_columns()? else {
        return assign_features(files, (labels, false), (settings, saved), notes);
    };
    let ranks = columns.is_for_retrieval || labels.is_empty();
    if labels.is_empty() {
        retrieval::take_as_positives(&files[0], settings, notes)?;
    }
    let with_ids = ranks.then(|| retrieval::with_ids(settings, &columns, &files[0])).transpose()?;
    let mut draft = assign_features(
        files,
        (labels, ranks),
        (with_ids.as_ref().unwrap_or(settings), saved),
        notes,
    )?;
    let schema = &mut draft.schema;
    if labels.is_empty() {
        schema.labels = vec![crate::label::implied()];
    }
    schema.retrieval =
        retrieval::roles((schema, !labels.is_empty()), (&columns, &files[0]), settings)?;
    Ok(draft)
}

fn assign_features(
    files: &mut [DataFile],
    (labels, ranks): (&[String], bool),
    (settings, saved): (&Settings, Option<&Schema>),
    notes: &mut Notes,
) -> Result<Draft> {
    let sections = Sections::new(settings)?;
    let flags = flagged(files, labels, settings, &sections)?;
    let label = |name: &str| Label::new(name, LabelKind::Regression, Vec::new());
    let mut schema = Schema::new(Vec::new(), Vec::new(), label(""));
    if !labels.is_empty() {
        schema.labels = labels.iter().map(|name| label(name)).collect();
    }
    (schema.weight, schema.group) = (settings.weight.clone(), settings.group.clone());
    if let Some(saved) = saved {
        (schema.id_hash, schema.date_order) = (saved.id_hash, saved.date_order);
    }
    libsvm::record_layout(&files[0], &mut schema);
    let draft = Draft { schema, options: Vec::new() };
    let mut roles =
        Assigning { settings, sections, saved, draft, left_out: LeftOut::default(), ranks };

    let named = roles.names(files, &flags)?;
    let columns: Vec<&str> = named.iter().map(|(name, _)| roles.sections.column(name)).collect();
    let tallies = survey(files, &columns, are_inferred(settings))?;
    let whole = tallies.iter().filter(|tally| !tally.has_fractions && tally.is_dense("")).count();
    let may_be_codes = whole <= MOST_COLUMNS_OF_CODES
        && !settings.is_allreduce()
        && !matches!(files[0].format, Format::Libsvm(_))
        && roles.draft.schema.id_hash != IdHash::V1;
    let with_strays = named.iter().zip(&tallies).filter(|(_, tally)| tally.has_strays());
    let stray_prefixes = Vec::from_iter(with_strays.map(|((name, _), _)| format!("{name}.")));
    for ((name, side), tally) in named.iter().zip(&tallies) {
        // A malformed record has an object where others have a value, and its fields are no columns.
        if side.is_none() && stray_prefixes.iter().any(|prefix| name.starts_with(prefix)) {
            continue;
        }
        roles.add((name, *side), (tally, &files[0]), may_be_codes, notes)?;
    }

    let Assigning { mut draft, left_out, .. } = roles;
    if draft.schema.dense.is_empty() && draft.schema.sparse.is_empty() {
        return Err(no_features(files)?);
    }
    let parts = features::finish_crosses(&mut draft.schema)?;
    require(files, "[features]", &parts)?;
    left_out.tell(files, &Needs::of(&draft.schema, false).all, notes);
    Ok(draft)
}

/// Whether a column has the time of each record, as a count from 1970. Records of one moment may well have
/// like labels, as those of a code do, but no such moment comes again.
fn is_epoch(name: &str, tally: &Tally) -> bool {
    const EARLIEST_SECONDS: f64 = 1e8;
    names_a_time(name) && tally.largest >= EARLIEST_SECONDS
}

/// Every column may seem empty only because there is no sound row.
fn no_features(files: &[DataFile]) -> Result<Error> {
    let mut has_rows = false;
    for file in files {
        file.parse(&mut file.parser()?, (&mut file.body()?, file.start), |at, row| {
            row.map_err(|why| file.malformed(at, why))?;
            has_rows = true;
            Ok(std::ops::ControlFlow::Break(()))
        })?;
    }
    let why = if has_rows { "no column to use as a feature" } else { "a header and no rows" };
    Ok(Error::input(format!("{} has {why}", files[0].path.display())))
}

impl Assigning<'_> {
    /// The features, each with the list that names it.
    fn names(
        &mut self,
        files: &[DataFile],
        flags: &HashMap<String, &str>,
    ) -> Result<Vec<(String, Option<Side>)>> {
        let sided = |names: &NameList, side| {
            Vec::from_iter(names.0.iter().map(|name| (name.clone(), Some(side))))
        };
        let mut named = sided(&self.settings.dense_features, Side::Dense);
        named.extend(sided(&self.settings.sparse_features, Side::Sparse));
        let file = &files[0];
        for (at, name) in file.names().enumerate() {
            let is_partition = at >= file.columns.len();
            let is_repeat = is_partition && position_of(file.names(), name) != Some(at);
            if is_repeat || flags.contains_key(name) || self.sections.weighs_with(name) {
                continue;
            }
            let reason = match is_partition {
                _ if !are_inferred(self.settings) => Some(Reason::NotNamed),
                _ if self.saved_role(name).is_some() || self.sections.get(name).is_some() => None,
                _ if position_of(self.settings.split_by.iter(), name).is_some() => {
                    Some(Reason::SplitBy)
                }
                _ if names_a_time(name) && (self.ranks || self.has_saved_arrivals()) => {
                    Some(Reason::Time)
                }
                true if self.saved.is_some() => Some(Reason::NotSaved),
                true => excluded::partition(files, name),
                false => excluded::column(file, name),
            };
            match reason {
                Some(reason) => self.left_out.add(name, reason),
                None => named.push((name.clone(), None)),
            }
        }
        for (name, _) in self.sections.iter() {
            if position_of(named.iter().map(|(known, _)| known), name).is_none() {
                if !self.sections.derives(name) {
                    let known = named.iter().map(|(known, _)| known);
                    return Err(unknown_name("feature", name, known).within("[features]"));
                }
                named.push((name.clone(), None));
            }
        }
        Ok(named)
    }

    fn has_saved_arrivals(&self) -> bool {
        self.saved.is_some_and(|saved| saved.sparse.iter().any(|feature| feature.has_arrivals))
    }

    fn saved_role(&self, name: &str) -> Option<Planned> {
        let dense = &self.saved?.dense;
        match position_of(dense.iter().map(|feature| &feature.name), name) {
            Some(at) => Some(Planned::Dense(dense[at].clone())),
            None => self.saved_sparse(name).cloned().map(Planned::Sparse),
        }
    }

    fn saved_sparse(&self, name: &str) -> Option<&SparseFeature> {
        let sparse = &self.saved?.sparse;
        position_of(sparse.iter().map(|feature| &feature.name), name).map(|at| &sparse[at])
    }

    /// Adds the feature `name`, unless its column is of no use and nothing asks for it.
    fn add(
        &mut self,
        (name, side): (&str, Option<Side>),
        (tally, file): (&Tally, &DataFile),
        may_be_codes: bool,
        notes: &mut Notes,
    ) -> Result<()> {
        let (column, saved) = (self.sections.column(name), self.saved_role(name));
        let is_unnamed = side.is_none() && self.sections.get(name).is_none();
        let is_guessed = is_unnamed && saved.is_none();
        match tally.unusable() {
            Some(kind) if is_guessed => {
                self.left_out.add(name, Reason::Unusable(kind.to_owned()));
                return Ok(());
            }
            Some(kind) => {
                let why = format!("column {} {}", quoted(column), crate::value::unusable(kind));
                return Err(Error::input(why).within(file.path.display()));
            }
            None if is_guessed && tally.is_empty() && !matches!(file.format, Format::Libsvm(_)) => {
                self.left_out.add(name, Reason::Empty);
                return Ok(());
            }
            None if is_guessed && tally.has_padded_fractions() => {
                let why = format!(
                    "column {} has fractions, as measurements do, and leading zeros, as codes do; \
                     list the features with --dense-features and --sparse-features",
                    quoted(column)
                );
                return Err(Error::input(why).within(file.path.display()));
            }
            None if is_guessed && tally.has_numbers_as_text() => notes.add(format!(
                "warning: the type of {} is text, so its numbers are categories; name it in --dense-features if they are measurements",
                quoted(name)
            )),
            None => {}
        }
        let none = FeatureSettings::default();
        let own = self.sections.get(name).unwrap_or(&none);
        let planned = features::plan((name, column), (side, own, saved.as_ref()), tally, file)
            .map_err(|why| Error::input(format!("[features]: {} {why}", quoted(name))))?;
        match planned {
            Planned::Dense(feature) => {
                let may_be_codes = may_be_codes
                    && is_guessed
                    && feature.shape.is_empty()
                    && !is_epoch(name, tally);
                self.draft.options.push(DenseOptions {
                    transform: own.transform,
                    may_be_codes,
                    is_inexact: may_be_codes && tally.is_inexact(),
                });
                self.draft.schema.dense.push(feature);
                // The saved model may have it as a category as well.
                let category = self.saved_sparse(name).filter(|_| is_unnamed).cloned();
                self.draft.schema.sparse.extend(category.map(|mut category| {
                    category.recipe.constant = None;
                    category
                }));
            }
            Planned::Sparse(mut feature) => {
                if self.draft.schema.id_hash == IdHash::V1 {
                    (feature.recipe.holds, feature.recipe.booleans) = (None, None);
                }
                self.draft.schema.sparse.push(feature);
            }
        }
        Ok(())
    }
}
