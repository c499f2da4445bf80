//! From a row's cells to a batch's columns, through the schema's transforms.

use std::sync::Arc;

use gradhive_core::{Error, Result, quoted};
use gradhive_model::Schema;
use gradhive_model::internal::{Columns, Namespace};

use crate::format::{DataFile, Format, Row, libsvm};
use crate::label::LabelCoder;

const MISSING_NUMBERS: [&str; 8] = ["", "?", "na", "n/a", "#n/a", "null", "none", "\\n"];

pub(crate) fn is_missing_number(text: &[u8]) -> bool {
    MISSING_NUMBERS.iter().any(|missing| text.eq_ignore_ascii_case(missing.as_bytes()))
}

/// A dense cell's value, or `None` if it is missing.
#[inline]
pub(crate) fn dense_value(text: &[u8], column: &str) -> Result<Option<f32>, String> {
    if let Some(value) = short_decimal(text) {
        return Ok(Some(value));
    }
    match fast_float2::parse::<f32, _>(text) {
        Ok(value) if value.is_finite() => Ok(Some(value)),
        Ok(value) if value.is_nan() => Ok(None),
        _ if is_missing_number(text) => Ok(None),
        _ => Err(not_a_number(text, column)),
    }
}

/// Up to seven digits, perhaps with a point, as most cells are. The digits and the power of ten are
/// both exact in float32, so their quotient is rounded as a full parser would round it.
#[inline]
fn short_decimal(text: &[u8]) -> Option<f32> {
    const POWERS: [f32; 7] = [1.0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6];
    if !(1..=POWERS.len()).contains(&text.len()) || text == b"." {
        return None;
    }
    let (mut digits, mut decimals) = (0, None);
    for (at, &byte) in text.iter().enumerate() {
        match byte {
            b'0'..=b'9' => digits = 10 * digits + i32::from(byte - b'0'),
            b'.' if decimals.is_none() => decimals = Some(text.len() - 1 - at),
            _ => return None,
        }
    }
    Some(digits as f32 / POWERS[decimals.unwrap_or(0)])
}

#[cold]
fn not_a_number(text: &[u8], column: &str) -> String {
    if text.eq_ignore_ascii_case(column.as_bytes()) {
        return "this row repeats the header; remove it, or give the joined files one by one"
            .into();
    }
    let remedy = match text.iter().any(u8::is_ascii_digit) {
        true => "write numbers with a decimal point and no commas, spaces or units",
        false => "mend the row",
    };
    let (text, column) = (quoted(&String::from_utf8_lossy(text)), quoted(column));
    format!(
        "{text} in column {column} is not a finite number; {remedy}, or name the column in --sparse-features"
    )
}

pub(crate) fn weight_value(text: &[u8]) -> Result<f32, String> {
    let weight = fast_float2::parse(text).ok().filter(|w: &f32| w.is_finite() && *w >= 0.0);
    weight.ok_or_else(|| {
        let text = quoted(&String::from_utf8_lossy(text));
        format!("the weight {text} is not a number of 0 or more; mend the row")
    })
}

/// Which column of one file holds each part of a schema.
#[derive(Debug)]
pub(crate) struct Binding {
    pub dense: Vec<usize>,
    sparse: Vec<(usize, Namespace)>,
    pub label: usize,
    pub weight: Option<usize>,
}

impl Binding {
    pub(crate) fn new(schema: &Schema, file: &DataFile) -> Result<Self> {
        let shaped = |name: &str, shape: &[usize]| {
            let column = file.column(name)?;
            let found = match &file.format {
                Format::Idx(header) if column == 1 => header.shape.as_slice(),
                _ => &[],
            };
            if found == shape {
                return Ok(column);
            }
            let (path, name) = (file.path.display(), quoted(name));
            Err(Error::input(format!(
                "{path}: {name} has shape {found:?}, but the job needs {shape:?}"
            )))
        };
        let dense = schema.dense.iter().map(|f| shaped(&f.name, &f.shape));
        let sparse =
            schema.sparse.iter().map(|f| Ok((shaped(&f.name, &[])?, Namespace::new(&f.namespace))));
        Ok(Self {
            dense: dense.collect::<Result<_>>()?,
            sparse: sparse.collect::<Result<_>>()?,
            label: shaped(&schema.label().name, &[])?,
            weight: schema.weight.as_deref().map(|name| shaped(name, &[])).transpose()?,
        })
    }
}

/// Decodes the rows of one file.
#[derive(Debug)]
pub(crate) struct Decoder {
    schema: Arc<Schema>,
    binding: Binding,
    label: LabelCoder,
    list: Vec<(u64, f32)>,
}

impl Decoder {
    pub(crate) fn new(schema: &Arc<Schema>, file: &DataFile) -> Result<Self> {
        let (binding, label) = (Binding::new(schema, file)?, LabelCoder::new(schema.label()));
        Ok(Self { schema: schema.clone(), binding, label, list: Vec::new() })
    }

    /// Appends `row` to `out`.
    pub(crate) fn decode(&mut self, row: &Row, out: &mut Columns) -> Result<(), String> {
        for (feature, &column) in self.schema.dense.iter().zip(&self.binding.dense) {
            let scaled = |value: f32| (value - feature.mean) / feature.std;
            if feature.shape.is_empty() {
                out.dense.push(dense_value(row.text(column), &feature.name)?.map_or(0.0, scaled));
            } else {
                out.dense.extend(row.raw(column).iter().map(|&byte| scaled(byte.into())));
            }
        }
        let sparse = self.schema.sparse.iter().zip(&self.binding.sparse).zip(&mut out.sparse);
        for ((feature, &(column, namespace)), ids) in sparse {
            let text = row.text(column);
            if feature.multi_valued {
                self.list.clear();
                for pair in libsvm::pairs(text) {
                    let pair = pair?;
                    self.list.push((namespace.id(Some(pair.name)), pair.value));
                }
                ids.push_list(self.list.iter().copied());
            } else {
                ids.push(namespace.id(Some(text).filter(|text| !text.is_empty())));
            }
        }
        if let Some(column) = self.binding.weight {
            out.weights.push(weight_value(row.text(column))?);
        }
        out.labels[0].push(self.label.code(row.text(self.binding.label))?);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_decimals_have_the_bits_that_the_standard_parser_gives() {
        let odd =
            ["", ".", "1.2.", "-1", "1e3", "5.", ".5", "9999999", "16777217"].map(String::from);
        let points = (0..1_000_000).step_by(7).map(|number| {
            let mut text = number.to_string();
            text.insert(number % (text.len() + 1), '.');
            text
        });
        for text in points.chain(odd) {
            let found = dense_value(text.as_bytes(), "x").ok().flatten();
            assert_eq!(found, text.parse().ok(), "{text}");
        }
    }
}
