//! Which columns are features, and of which kind: from the job's settings, or else from the data.

use std::collections::HashMap;

use gradhive_core::settings::{FeatureSettings, NameList, Scaling, Settings};
use gradhive_core::{Error, Result, quoted, unknown_name};
use gradhive_model::{Label, LabelKind, Schema};

use crate::Notes;
use crate::features::{self, Planned, Sections, Side};
use crate::format::libsvm::{self, Layout};
use crate::format::{DataFile, Format, find_keys, position_of};
use crate::survey::{Tally, survey};

const USUAL_LABELS: [&str; 3] = ["label", "target", "y"];

/// A schema before anything is fitted: numbers are unscaled and labels have no classes.
pub(crate) struct Draft {
    pub schema: Schema,
    /// For each dense feature.
    pub is_standardized: Vec<bool>,
}

/// The names of the labels, as the job gives them.
pub(crate) fn labels(files: &mut [DataFile], settings: &Settings) -> Result<Vec<String>> {
    let Some(given) = &settings.label else { return Ok(vec![usual_label(&files[0])?]) };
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

fn usual_label(file: &DataFile) -> Result<String> {
    USUAL_LABELS
        .iter()
        .find_map(|name| Some(file.columns[position_of(file.columns.iter(), name)?].clone()))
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

pub(crate) fn assign(
    files: &mut [DataFile],
    labels: &[String],
    settings: &Settings,
    notes: &mut Notes,
) -> Result<Draft> {
    let sections = Sections::new(settings)?;
    let (dense, sparse) = (&settings.dense_features.0, &settings.sparse_features.0);
    let mut flags = HashMap::new();
    for (flag, names) in [
        ("--label", labels),
        ("--weight", settings.weight.as_slice()),
        ("--dense-features", dense),
        ("--sparse-features", sparse),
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
            if let Some(earlier) = flags.insert(spelt.clone(), flag) {
                return Err(Error::input(format!(
                    "{} is in {earlier} and again in {flag}; keep one",
                    quoted(name)
                )));
            }
        }
    }
    require(files, "--group", settings.group.as_slice())?;
    let sources = sections.columns();
    require(files, "[features]", &sources)?;
    if let Some(leak) = sources.iter().find(|name| position_of(labels.iter(), name).is_some()) {
        return Err(Error::input(format!(
            "[features]: {} is a label, so no feature may be made from it",
            quoted(leak)
        )));
    }

    let (file, is_inferred) = (&files[0], dense.is_empty() && sparse.is_empty());
    let mut named: Vec<(String, Option<Side>)> = match is_inferred {
        true => {
            let is_feature = |name: &&String| {
                !flags.contains_key(*name) && !sections.weighs_with(name) && !is_aside(file, name)
            };
            file.columns.iter().filter(is_feature).map(|name| (name.clone(), None)).collect()
        }
        false => {
            let sided = |names: &[String], side| {
                Vec::from_iter(names.iter().map(|name| (name.clone(), Some(side))))
            };
            [sided(dense, Side::Dense), sided(sparse, Side::Sparse)].concat()
        }
    };
    for (name, _) in sections.iter() {
        if position_of(named.iter().map(|(known, _)| known), name).is_none() {
            if !sections.derives(name) {
                return Err(unknown_name("feature", name, named.iter().map(|(known, _)| known))
                    .within("[features]"));
            }
            named.push((name.clone(), None));
        }
    }

    let none = FeatureSettings::default();
    let own = |name: &str| sections.get(name).unwrap_or(&none);
    let columns: Vec<&str> =
        named.iter().map(|(name, _)| own(name).column.as_deref().unwrap_or(name)).collect();
    let has_lists = sections.iter().any(|(_, own)| own.pooling.is_some());
    let tallies = match is_inferred || has_lists || !sources.is_empty() || !file.format.is_untyped()
    {
        true => survey(files, &columns)?,
        false => vec![Tally::default(); columns.len()],
    };
    let mut schema =
        Schema::new(Vec::new(), Vec::new(), Label::new("", LabelKind::Regression, Vec::new()));
    let mut is_standardized = Vec::new();
    for (((name, side), column), tally) in named.iter().zip(columns).zip(&tallies) {
        match &tally.unusable {
            Some(kind) if side.is_none() && sections.get(name).is_none() => {
                notes.add(format!(
                    "passed over the column {}, since no model can use its type, {kind}",
                    quoted(name)
                ));
                continue;
            }
            Some(kind) => {
                return Err(Error::input(format!(
                    "column {} {}",
                    quoted(column),
                    crate::value::unusable(kind)
                ))
                .within(file.path.display()));
            }
            None if side.is_none() && sections.get(name).is_none() && tally.has_numbers_as_text() => notes.add(format!(
                "warning: {} has numbers stored as text, which are taken for categories; name it in --dense-features if they aren't",
                quoted(name)
            )),
            None if side.is_none() && sections.get(name).is_none() && tally.is_empty() => notes.add(format!(
                "warning: {} has no value in the first rows, so any later ones are taken for categories; name it in --dense-features if they aren't",
                quoted(name)
            )),
            None if own(name).pooling.is_some() && own(name).separator.is_none() && tally.is_joined_by_commas() => notes.add(format!(
                "warning: the lists in {} aren't split at their commas; give it `separator = \",\"` if they should be",
                quoted(name)
            )),
            None => {}
        }
        match features::plan((name, column), (*side, own(name)), tally, file)
            .map_err(|why| Error::input(format!("[features]: {} {why}", quoted(name))))?
        {
            Planned::Dense(feature) => {
                schema.dense.push(feature);
                is_standardized.push(own(name).transform != Some(Scaling::None));
            }
            Planned::Sparse(feature) => schema.sparse.push(feature),
        }
    }
    if schema.dense.is_empty() && schema.sparse.is_empty() {
        return Err(Error::input(format!(
            "{} has no column to use as a feature",
            file.path.display()
        )));
    }
    if !labels.is_empty() {
        schema.labels =
            labels.iter().map(|name| Label::new(name, LabelKind::Regression, Vec::new())).collect();
    }
    (schema.weight, schema.group) = (settings.weight.clone(), settings.group.clone());
    if let Format::Libsvm(Layout::Fields(count)) = file.format {
        schema.libsvm_fields = Some(count);
    }
    let parts = features::finish_crosses(&mut schema)?;
    require(files, "[features]", &parts)?;
    Ok(Draft { schema, is_standardized })
}

/// Whether a column is a feature only if the job says so.
fn is_aside(file: &DataFile, name: &str) -> bool {
    // pandas writes its row numbers under these.
    name.is_empty()
        || name.starts_with("__index_level_")
        || matches!(
            (&file.format, name),
            (Format::Images, "path") | (Format::Libsvm(_), libsvm::QID)
        )
}
