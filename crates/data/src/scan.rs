//! The master's one pass over the data: it checks every row, fits the schema and builds the index.

use std::path::PathBuf;
use std::sync::Arc;

use gradhive_core::settings::{Scaling, Settings};
use gradhive_core::{Error, Result};
use gradhive_model::Schema;
use gradhive_model::internal::Columns;

use crate::decode::{Binding, Decoder, dense_value, weight_value};
use crate::format::{DataFile, Format, Row, libsvm};
use crate::label::LabelCensus;
use crate::stamp::Stamp;
use crate::{Dataset, files, roles};

/// What the user should be told about how files were read.
#[derive(Debug, Default)]
pub struct Notes {
    lines: Vec<String>,
    left_out: usize,
}

impl Notes {
    pub(crate) fn add(&mut self, line: String) {
        const MOST: usize = 10;
        if self.lines.len() < MOST { self.lines.push(line) } else { self.left_out += 1 }
    }

    /// The first few notes, and a count of the rest.
    pub fn into_lines(mut self) -> Vec<String> {
        self.lines.extend((self.left_out > 0).then(|| format!("… and {} more", self.left_out)));
        self.lines
    }
}

/// Indexes the job's training data, and fits a schema to it.
pub fn fit(settings: &Settings, notes: &mut Notes) -> Result<(Schema, Dataset)> {
    let mut files = open(&settings.training_data.0, &settings.column_names.0, notes)?;
    libsvm::fit_layout(&mut files)?;
    let mut schema = roles::assign(&files, settings)?;
    let own_settings = roles::feature_settings(&schema, settings)?;

    let mut dataset = Dataset::new();
    let mut moments = vec![Moments::default(); schema.dense.len()];
    let mut census = LabelCensus::default();
    for (number, file) in files.iter().enumerate() {
        let binding = Binding::new(&schema, file)?;
        add_file(&mut dataset, file, |row| {
            for ((feature, &column), moments) in
                schema.dense.iter().zip(&binding.dense).zip(&mut moments)
            {
                if !feature.shape.is_empty() {
                    moments.add_bytes(row.raw(column));
                } else if let Some(value) = dense_value(row.text(column), &feature.name)? {
                    moments.add(value);
                }
            }
            binding.weight.map(|column| weight_value(row.text(column))).transpose()?;
            census.add(row.text(binding.label), &schema.label().name, (number, row.start))
        })?;
    }
    check_not_empty(&dataset, &files)?;

    if let Some(value) = census.only_value() {
        notes.add(format!(
            "warning: every training label is {}; check --label",
            gradhive_core::quoted(&value)
        ));
    }
    let images = matches!(files[0].format, Format::Idx(_));
    schema.labels[0] = census.fit(&schema.label().name, images, settings, &files)?;
    for (feature, moments) in schema.dense.iter_mut().zip(moments) {
        if own_settings.get(&feature.name).and_then(|own| own.transform) != Some(Scaling::None) {
            (feature.mean, feature.std) = moments.mean_and_std();
        }
    }
    for feature in &mut schema.sparse {
        if let Some(namespace) =
            own_settings.get(&feature.name).and_then(|own| own.namespace.clone())
        {
            feature.namespace = namespace;
        }
    }
    Ok((schema, dataset))
}

/// Indexes data to evaluate on, and checks that every row decodes under `schema`.
pub fn index(
    paths: &[PathBuf],
    column_names: &[String],
    schema: &Schema,
    notes: &mut Notes,
) -> Result<Dataset> {
    let mut files = open(paths, column_names, notes)?;
    libsvm::match_layout(&mut files, schema);
    let (mut dataset, mut scratch) = (Dataset::new(), Columns::new(schema));
    let schema = Arc::new(schema.clone());
    for file in &files {
        let mut decoder = Decoder::new(&schema, file)?;
        add_file(&mut dataset, file, |row| {
            scratch.clear();
            decoder.decode(row, &mut scratch)
        })?;
    }
    check_not_empty(&dataset, &files)?;
    Ok(dataset)
}

fn open(paths: &[PathBuf], column_names: &[String], notes: &mut Notes) -> Result<Vec<DataFile>> {
    files::list(paths)?.iter().map(|path| DataFile::open(path, column_names, notes)).collect()
}

fn add_file(
    dataset: &mut Dataset,
    file: &DataFile,
    mut visit: impl FnMut(&Row) -> Result<(), String>,
) -> Result<()> {
    let mut stamps = vec![Stamp::take(&file.path)?];
    if let Format::Idx(header) = &file.format {
        stamps.push(Stamp::take(&header.labels)?);
    }
    dataset.begin_file(file, stamps);
    let end = file.scan(|row| {
        dataset.add_record(row.start);
        visit(row).map(|()| true)
    })?;
    dataset.end_file(end);
    Ok(())
}

fn check_not_empty(dataset: &Dataset, files: &[DataFile]) -> Result<()> {
    if dataset.records() > 0 {
        return Ok(());
    }
    Err(Error::input(format!("{} has a header and no rows", files[0].path.display())))
}

/// Sums about the first value, so that a large mean doesn't drown a small spread.
#[derive(Clone, Copy, Debug, Default)]
struct Moments {
    origin: Option<f64>,
    count: f64,
    sum: f64,
    squares: f64,
}

impl Moments {
    fn add(&mut self, value: f32) {
        let offset = f64::from(value) - *self.origin.get_or_insert(value.into());
        self.count += 1.0;
        self.sum += offset;
        self.squares += offset * offset;
    }

    /// Adds an image's pixels, about an origin of zero.
    fn add_bytes(&mut self, bytes: &[u8]) {
        self.count += bytes.len() as f64;
        self.sum += bytes.iter().map(|&byte| u64::from(byte)).sum::<u64>() as f64;
        self.squares += bytes.iter().map(|&byte| u64::from(byte).pow(2)).sum::<u64>() as f64;
    }

    /// A column that never varies is centred and left unscaled.
    fn mean_and_std(&self) -> (f32, f32) {
        let count = self.count.max(1.0);
        let mean = self.sum / count;
        let std = (self.squares / count - mean * mean).max(0.0).sqrt() as f32;
        ((self.origin.unwrap_or(0.0) + mean) as f32, if std.is_normal() { std } else { 1.0 })
    }
}
