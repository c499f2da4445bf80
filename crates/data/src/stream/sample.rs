//! Fits a schema to a stream's first records.

use std::io::Write;
use std::path::PathBuf;

use gradhive_core::settings::{PathList, Settings};
use gradhive_core::{Error, Result};
use gradhive_model::Schema;

use crate::format::jsonl::{fields, with_nan_as_null};
use crate::{BadRecords, Notes, fit_after};

/// A stream's first records.
#[derive(Debug)]
pub enum Sample {
    /// The values of a topic's messages, with the place of the first.
    Values(Vec<Vec<u8>>, String),
    /// Whole files.
    Files(Vec<PathBuf>),
}

/// Fits a schema to `sample`, as to the training data of a job that may start from a `saved` model.
/// Malformed records are passed over here, and are reported when they come to be trained on.
pub fn fit_sample(
    sample: &Sample,
    saved: Option<&Schema>,
    settings: &Settings,
    notes: &mut Notes,
) -> Result<Schema> {
    let mut fit = |paths| {
        let settings = Settings { training_data: PathList(paths), ..settings.clone() };
        fit_after(saved, (&settings, &mut BadRecords::new(u32::MAX)), notes)
            .map(|(schema, _)| schema)
    };
    let mut schema = match sample {
        Sample::Files(paths) => fit(paths.clone())?,
        Sample::Values(values, first_place) => {
            let file = as_json_lines(values, first_place)?;
            let topic =
                settings.topic().map_or(String::new(), |url| format!("the first records of {url}"));
            fit(vec![file.path().to_owned()]).map_err(|error| Error {
                message: error.message.replace(&*file.path().to_string_lossy(), &topic),
                ..error
            })?
        }
    };
    // What the first records happen not to vary in, later ones may.
    schema
        .dense
        .iter_mut()
        .flat_map(|feature| &mut feature.scalers)
        .for_each(|own| own.leave_room());
    schema.sparse.iter_mut().for_each(|feature| feature.recipe.constant = None);
    Ok(schema)
}

fn as_json_lines(values: &[Vec<u8>], first_place: &str) -> Result<tempfile::NamedTempFile> {
    let mut text = Vec::new();
    for value in values {
        let value = with_nan_as_null(value.strip_prefix("\u{feff}".as_bytes()).unwrap_or(value));
        if str::from_utf8(&value).is_ok() && fields(&value).is_ok() {
            // In JSON a line end can only stand where a space could.
            text.extend(
                value.iter().map(|&byte| if b"\r\n".contains(&byte) { b' ' } else { byte }),
            );
            text.push(b'\n');
        }
    }
    if text.is_empty() {
        return Err(Error::input(format!(
            "{first_place}: this is not a JSON object, nor is any that follows; write one in each record's value"
        )));
    }
    let written =
        tempfile::NamedTempFile::new().and_then(|mut file| file.write_all(&text).map(|()| file));
    written.map_err(|e| Error::failed(format!("can't write a temporary file: {e}; check TMPDIR")))
}

/// Whether `settings` ask for no other columns than a `saved` model has, so that its schema can be taken as it is.
pub fn is_named_by(saved: &Schema, settings: &Settings) -> bool {
    let agree = |given: &[String], own: Vec<&String>| {
        let has = |name: &String| own.iter().any(|own| own.eq_ignore_ascii_case(name));
        given.is_empty() || (given.len() == own.len() && given.iter().all(has))
    };
    let is_same = |given: &Option<String>, own: &Option<String>| given.is_none() || given == own;
    let labels = settings
        .label
        .iter()
        .flat_map(|names| names.0.split(','))
        .map(|name| name.trim().to_owned());
    agree(&Vec::from_iter(labels), saved.labels.iter().map(|own| &own.name).collect())
        && agree(&settings.dense_features.0, saved.dense.iter().map(|own| &own.name).collect())
        && agree(&settings.sparse_features.0, saved.sparse.iter().map(|own| &own.name).collect())
        && is_same(&settings.weight, &saved.weight)
        && is_same(&settings.group, &saved.group)
        && settings.features.is_empty()
        && settings.labels.is_empty()
        && (settings.label_type, &settings.positive_label) == (None, &None)
}
