//! How a job would read some data.

use gradhive_core::settings::Settings;
use gradhive_core::{Error, Result};
use gradhive_model::{Label, LabelKind, Schema};
use serde::Serialize;

use crate::fit::{fit_draft, open_to_fit};
use crate::format::{DataFile, position_of};
use crate::needs::{Needs, dense_column};
use crate::pass::{self, BadRecords};
use crate::scan::{Checking, project};
use crate::survey::survey;
use crate::{Dataset, Notes, roles, sniff};

/// What `gradhive inspect` shows. docs/data.md describes each field.
#[derive(Debug, Serialize)]
#[allow(missing_docs)]
pub struct Inspection {
    pub format: String,
    pub files: usize,
    pub rows: u64,
    pub columns: Vec<Column>,
    pub head: Vec<Vec<serde_json::Value>>,
    pub notes: Vec<String>,
    pub error: Option<String>,
}

/// A column of the first file.
#[derive(Debug, Serialize)]
#[allow(missing_docs)]
pub struct Column {
    pub name: String,
    pub r#type: String,
    pub role: &'static str,
    pub detail: String,
}

/// Reads the training data of `settings` through, and keeps its first `head` rows.
pub fn inspect(settings: &Settings, head: usize) -> Result<Inspection> {
    let (mut notes, allowed) =
        (Notes::default(), BadRecords::new(settings.max_bad_records.count()));
    let mut files = open_to_fit(settings, None, &mut notes)?;
    let labels = match roles::labels(&mut files, settings) {
        Err(_) if settings.label.is_none() => {
            notes.add("no column is called label, target or y; training needs --label".to_owned());
            Vec::new()
        }
        labels => labels?,
    };
    let (mut bad, mut error, mut rows) = (allowed.clone(), None, None);
    let mut keep = |refusal: Error| error = error.take().or(Some(refusal.message));
    let draft =
        roles::assign(&mut files, &labels, (settings, None), &mut notes).map_err(&mut keep).ok();
    let mut schema = draft.as_ref().map(|draft| draft.schema.clone());
    if let Some(draft) = draft {
        let read = match labels.is_empty() && draft.schema.retrieval.is_none() {
            true => count(&files, draft.schema, (settings, &mut bad), &mut notes),
            false => fit_draft(files.clone(), (draft, None), (settings, &mut bad), &mut notes).map(
                |(fitted, dataset)| {
                    schema = Some(fitted);
                    dataset.records()
                },
            ),
        };
        rows = read.map_err(&mut keep).ok();
    }
    let nothing =
        || Schema::new(Vec::new(), Vec::new(), Label::new("", LabelKind::Regression, Vec::new()));
    let rows = rows.map_or_else(
        || count(&files, nothing(), (settings, &mut allowed.clone()), &mut Notes::default()),
        Ok,
    )?;
    bad.found.iter().for_each(|record| notes.add(format!("skipped {record}")));

    let schema = schema.unwrap_or_else(nothing);
    let names: Vec<&str> = files[0].names().map(String::as_str).collect();
    let column = |(&name, tally): (&&str, crate::survey::Tally)| {
        let (role, detail) = role(name, &schema, error.is_none());
        Column { name: name.to_owned(), r#type: tally.type_name(), role, detail }
    };
    let mut formats: Vec<_> = files.iter().map(|file| file.format.name()).collect();
    formats.sort_unstable();
    formats.dedup();
    Ok(Inspection {
        format: formats.join(", "),
        files: files.len(),
        rows,
        columns: names.iter().zip(survey(&files, &names, true)?).map(column).collect(),
        head: first_rows(&files, &names, head)?,
        notes: notes.into_lines(),
        error,
    })
}

fn count(
    files: &[DataFile],
    schema: Schema,
    (settings, bad): (&Settings, &mut BadRecords),
    notes: &mut Notes,
) -> Result<u64> {
    let mut files = files.to_vec();
    project(&mut files, &Needs::of(&schema, true).all)?;
    sniff::settle(&mut files, (&schema, true), settings, notes)?;
    let checking = Checking { schema: schema.into(), is_unlabelled: true };
    Ok(pass::run(&files, Dataset::new(&Settings::default(), true), &checking, bad)?.0.records())
}

fn role(column: &str, schema: &Schema, is_fitted: bool) -> (&'static str, String) {
    let is = |name: &str| !name.is_empty() && name.eq_ignore_ascii_case(column);
    if let Some(label) = schema.labels.iter().find(|label| is(&label.name) && schema.has_label()) {
        return ("label", if is_fitted { describe_label(label) } else { String::new() });
    }
    if let Some(feature) = schema.dense.iter().find(|feature| is(dense_column(feature))) {
        let is_known =
            is_fitted && feature.scales.is_empty() && (feature.mean, feature.std) != (0.0, 1.0);
        let scaler = feature.scalers.first().filter(|_| feature.shape.is_empty());
        let is_squashed = scaler.is_some_and(|scaler| scaler.squash.is_some());
        let then = if is_squashed { "then " } else { "" };
        let missing = scaler.and_then(|scaler| scaler.missing);
        let remarks = [
            (feature.log, "log".to_owned()),
            (is_squashed, "long tail squashed".to_owned()),
            (is_known, format!("{then}mean {}, std {}", feature.mean, feature.std)),
            (missing.is_some(), format!("{} is missing", missing.unwrap_or_default())),
            (scaler.is_some_and(|scaler| scaler.is_constant()), "constant".to_owned()),
            (
                schema.sparse.iter().any(|other| other.name == feature.name),
                "also sparse".to_owned(),
            ),
        ];
        let remarks = remarks.into_iter().filter_map(|(applies, remark)| applies.then_some(remark));
        return ("dense", Vec::from_iter(remarks).join(", "));
    }
    if let Some(feature) = schema
        .sparse
        .iter()
        .find(|feature| is(feature.recipe.column.as_ref().unwrap_or(&feature.name)))
    {
        let detail = match &feature.recipe.boundaries {
            Some(all) => format!("{} buckets", all.len() + 1),
            None if feature.multi_valued => "list".to_owned(),
            None => String::new(),
        };
        return ("sparse", detail);
    }
    let role = match () {
        () if schema.weight.as_deref().is_some_and(is) => "weight",
        () if schema.group.as_deref().is_some_and(is) => "group",
        () if Needs::of(schema, true).all.into_iter().any(is) => "sparse",
        () => "ignored",
    };
    (role, String::new())
}

/// A label's kind, in words.
pub fn describe_label(label: &Label) -> String {
    match label.kind {
        LabelKind::Binary => {
            format!("binary, with {} as positive", gradhive_core::quoted(&label.classes[1]))
        }
        LabelKind::Multiclass => format!("{} classes", label.classes.len()),
        _ => "regression".to_owned(),
    }
}

fn first_rows(
    files: &[DataFile],
    names: &[&str],
    count: usize,
) -> Result<Vec<Vec<serde_json::Value>>> {
    let mut rows = Vec::new();
    for file in files {
        if rows.len() == count {
            break;
        }
        let places: Vec<_> = names.iter().map(|name| position_of(file.names(), name)).collect();
        file.sample(|row| {
            rows.push(
                places
                    .iter()
                    .map(|place| place.map(|at| row.value(at).to_json()).unwrap_or_default())
                    .collect(),
            );
            rows.len() < count
        })?;
    }
    Ok(rows)
}
