//! From a row's cells to a batch's columns, through the schema's transforms.

mod category;
mod decoded;
pub(crate) mod number;

use std::sync::Arc;

use category::{Source, column_of};
pub(crate) use decoded::Decoded;
use gradhive_core::{Error, Result, quoted};
use gradhive_model::internal::Namespace;
use gradhive_model::{DenseFeature, Schema};
use number::in_column;

use crate::format::{DataFile, Row};
use crate::label::LabelCoder;

/// The columns that a schema reads.
#[derive(Debug, Default)]
pub(crate) struct Needs<'a> {
    pub all: Vec<&'a str>,
    /// Those that may hold one number.
    pub numbers: Vec<&'a str>,
}

impl<'a> Needs<'a> {
    pub(crate) fn of(schema: &'a Schema, is_unlabelled: bool) -> Self {
        let mut needs = Self::default();
        for feature in &schema.dense {
            let list = if feature.shape.is_empty() { &mut needs.numbers } else { &mut needs.all };
            list.push(dense_column(feature));
        }
        for feature in &schema.sparse {
            let recipe = &feature.recipe;
            match &recipe.cross {
                Some(parts) => needs.all.extend(
                    parts
                        .iter()
                        .filter(|name| category::part(schema, name).is_none())
                        .map(String::as_str),
                ),
                None if recipe.boundaries.is_some() => needs.numbers.push(column_of(feature)),
                None => needs
                    .all
                    .extend([column_of(feature)].into_iter().chain(recipe.weights.as_deref())),
            }
        }
        if !is_unlabelled {
            needs.numbers.extend(
                schema
                    .labels
                    .iter()
                    .map(|label| &label.name)
                    .chain(&schema.weight)
                    .map(String::as_str),
            );
            needs.all.extend(schema.group.as_deref());
        }
        needs.all.extend(&needs.numbers);
        needs
    }
}

pub(crate) fn dense_column(feature: &DenseFeature) -> &str {
    feature.column.as_ref().unwrap_or(&feature.name)
}

/// What fitting needs of some rows.
#[derive(Debug, Default)]
pub(crate) struct Observed {
    /// For each row: its dense values before they are standardised, and then the number of each
    /// feature with quantiles. NaN where one is missing.
    pub numbers: Vec<f32>,
    /// For each row, the text of each label.
    pub labels: Vec<u8>,
    pub label_ends: Vec<usize>,
}

/// Decodes the rows of one file.
#[derive(Debug)]
pub(crate) struct Decoder {
    schema: Arc<Schema>,
    dense: Vec<usize>,
    /// The sparse features with one id for each record, and the others.
    singles: Vec<Source>,
    lists: Vec<Source>,
    /// The columns of features with quantiles.
    quantiles: Vec<(usize, String)>,
    /// Empty for data to predict, which has no weight or group either.
    labels: Vec<(usize, LabelCoder)>,
    weight: Option<usize>,
    group: Option<usize>,
    /// Whether a row has had a weight above 0, as any has in a job with no `--weight`.
    pub has_weight: bool,
    is_untyped: bool,
    list: category::List,
    scratch: Vec<u8>,
}

impl Decoder {
    pub(crate) fn new(schema: &Arc<Schema>, file: &DataFile, is_unlabelled: bool) -> Result<Self> {
        let dense = |feature: &DenseFeature| {
            let column = file.column(dense_column(feature))?;
            let (found, needed) = (file.shape(column), &feature.shape);
            // A flat array may be given any shape.
            if found.is_empty()
                || found == needed
                || (found.len().min(needed.len()) < 3
                    && found.len() != needed.len()
                    && found.iter().product::<usize>() == feature.width())
            {
                return Ok(column);
            }
            let (path, name) = (file.path.display(), quoted(&feature.name));
            Err(Error::input(format!(
                "{path}: {name} has shape {found:?}, but the job needs {needed:?}"
            )))
        };
        let optional = |name: &Option<String>| {
            name.as_ref().filter(|_| !is_unlabelled).map(|name| file.column(name)).transpose()
        };
        let labels = schema.labels.iter().filter(|_| !is_unlabelled);
        let quantiles = schema
            .sparse
            .iter()
            .filter(|feature| feature.recipe.quantiles.is_some())
            .map(column_of);
        let sources = |multi_valued| {
            let features = schema.sparse.iter().filter(|f| f.multi_valued == multi_valued);
            features.map(|feature| Source::new(feature, schema, file)).collect::<Result<_>>()
        };
        Ok(Self {
            schema: schema.clone(),
            dense: schema.dense.iter().map(dense).collect::<Result<_>>()?,
            singles: sources(false)?,
            lists: sources(true)?,
            quantiles: quantiles
                .map(|name| Ok((file.column(name)?, name.to_owned())))
                .collect::<Result<_>>()?,
            labels: labels
                .map(|label| Ok((file.column(&label.name)?, LabelCoder::new(label))))
                .collect::<Result<_>>()?,
            weight: optional(&schema.weight)?,
            group: optional(&schema.group)?,
            has_weight: false,
            is_untyped: file.format.is_untyped(),
            list: Vec::new(),
            scratch: Vec::new(),
        })
    }

    /// Appends `row` to `out`. After an error, `out` is of no use.
    pub(crate) fn decode(&mut self, row: &Row, out: &mut Decoded) -> Result<(), String> {
        let Decoded { singles, rest: out } = out;
        for (feature, &column) in self.schema.dense.iter().zip(&self.dense) {
            let scaled = |value: f32, mean: f32, std: f32| {
                if value.is_nan() { 0.0 } else { (value - mean) / std }
            };
            if feature.shape.is_empty() {
                out.dense.push(scaled(scalar(row, feature, column)?, feature.mean, feature.std));
                continue;
            }
            let start = out.dense.len();
            array(row, feature, column, &mut out.dense)?;
            let values = out.dense[start..].iter_mut();
            match feature.scales.as_slice() {
                [] => values.for_each(|value| *value = scaled(*value, feature.mean, feature.std)),
                scales => values
                    .zip(scales)
                    .for_each(|(value, &(mean, std))| *value = scaled(*value, mean, std)),
            }
        }
        let start = singles.len();
        singles.resize(start + self.singles.len(), 0);
        category::fill_ids(&self.singles, row, &mut self.scratch, &mut singles[start..])?;
        for (source, ids) in self.lists.iter().zip(&mut out.sparse) {
            source.list(row, &mut self.scratch, &mut self.list)?;
            ids.push_list(self.list.iter().copied());
        }
        let (weight, group) = self.weight_and_group(row)?;
        out.weights.extend(self.schema.weight.as_ref().map(|_| weight));
        out.groups.extend(self.schema.group.as_ref().map(|_| group));
        for (number, values) in out.labels.iter_mut().enumerate() {
            values.push(match self.labels.get_mut(number) {
                Some((column, coder)) => coder.code(token(
                    row,
                    *column,
                    &self.schema.labels[number].name,
                    &mut self.scratch,
                )?)?,
                None => 0.0,
            });
        }
        Ok(())
    }

    /// Checks `row` against a schema that is not yet fitted, and appends it to `out` if it is sound.
    /// `check_label` is given each label's number and text.
    pub(crate) fn observe(
        &mut self,
        row: &Row,
        out: &mut Observed,
        check_label: impl Fn(usize, &[u8]) -> Result<(), String>,
    ) -> Result<(), String> {
        let before = (out.numbers.len(), out.labels.len(), out.label_ends.len());
        let mut attempt = || {
            for (feature, &column) in self.schema.dense.iter().zip(&self.dense) {
                if feature.shape.is_empty() {
                    out.numbers.push(scalar(row, feature, column)?);
                } else {
                    array(row, feature, column, &mut out.numbers)?;
                }
            }
            for (column, name) in &self.quantiles {
                out.numbers.push(number::number(row.value(*column), name)?.unwrap_or(f32::NAN));
            }
            let sources = self.singles.iter().chain(&self.lists);
            for source in sources.filter(|source| !(self.is_untyped && source.takes_any_text())) {
                source.list(row, &mut self.scratch, &mut self.list)?;
            }
            self.weight_and_group(row)?;
            for (number, ((column, _), label)) in
                self.labels.iter().zip(&self.schema.labels).enumerate()
            {
                let text = token(row, *column, &label.name, &mut self.scratch)?;
                check_label(number, text)?;
                out.labels.extend_from_slice(text);
                out.label_ends.push(out.labels.len());
            }
            Ok(())
        };
        attempt().inspect_err(|_| {
            out.numbers.truncate(before.0);
            out.labels.truncate(before.1);
            out.label_ends.truncate(before.2);
        })
    }

    #[inline]
    fn weight_and_group(&mut self, row: &Row) -> Result<(f32, u64), String> {
        let (mut weight, mut group) = (1.0, 0);
        if let Some((column, name)) = self.weight.zip(self.schema.weight.as_ref()) {
            let text = token(row, column, name, &mut self.scratch)?;
            weight = fast_float2::parse(text)
                .ok()
                .filter(|w: &f32| w.is_finite() && *w >= 0.0)
                .ok_or_else(|| {
                    format!(
                        "the weight {} is not a number of 0 or more; mend the row",
                        quoted(&String::from_utf8_lossy(text))
                    )
                })?;
        }
        if let Some((column, name)) = self.group.zip(self.schema.group.as_ref()) {
            group = Namespace(0).id(Some(token(row, column, name, &mut self.scratch)?));
        }
        self.has_weight |= weight > 0.0;
        Ok((weight, group))
    }
}

#[inline]
fn token<'a>(
    row: &'a Row,
    column: usize,
    name: &str,
    scratch: &'a mut Vec<u8>,
) -> Result<&'a [u8], String> {
    row.value(column).token(scratch).map_err(|why| in_column(name, &why))
}

fn signed_log(value: f32) -> f32 {
    libm::log1pf(value.abs()).copysign(value)
}

#[inline(always)]
fn scalar(row: &Row, feature: &DenseFeature, column: usize) -> Result<f32, String> {
    let value = match row.untyped(column).and_then(number::short_decimal) {
        Some(value) => value,
        None => number::number(row.value(column), dense_column(feature))?.unwrap_or(f32::NAN),
    };
    Ok(if feature.log { signed_log(value) } else { value })
}

fn array(
    row: &Row,
    feature: &DenseFeature,
    column: usize,
    out: &mut Vec<f32>,
) -> Result<(), String> {
    let start = out.len();
    number::array(row.value(column), (dense_column(feature), &feature.shape), out)?;
    if feature.log {
        out[start..].iter_mut().for_each(|value| *value = signed_log(*value));
    }
    Ok(())
}
