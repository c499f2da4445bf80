//! From a model's raw outputs to the columns of a prediction. Files, tables and replies all get them here.

use gradhive_model::{LabelKind, Schema};

use super::sink::Kind;
use crate::value::Value;

/// The values of one column of predictions.
#[derive(Clone, Debug, PartialEq)]
pub enum Predicted<'a> {
    /// Probabilities, or the values of a regression.
    Numbers(Vec<f64>),
    /// The likeliest classes.
    Classes(Vec<&'a str>),
}

/// The named columns of some records' `raw` outputs.
pub fn predictions<'a>(schema: &'a Schema, raw: &[f32]) -> Vec<(String, Predicted<'a>)> {
    let empty = |(name, kind)| match kind {
        Kind::Text => (name, Predicted::Classes(Vec::new())),
        _ => (name, Predicted::Numbers(Vec::new())),
    };
    let (mut columns, mut row) =
        (Vec::from_iter(predicted_columns(schema).into_iter().map(empty)), Vec::new());
    for record in raw.chunks(schema.outputs()) {
        activate(schema, record, &mut row);
        for ((_, column), value) in columns.iter_mut().zip(row.drain(..)) {
            match (column, value) {
                (Predicted::Classes(all), Value::Text(class)) => {
                    all.push(str::from_utf8(class).expect("a class is a string"));
                }
                (Predicted::Numbers(all), Value::Double(number)) => all.push(number),
                // By its shortest digits, which are what a file gets.
                (Predicted::Numbers(all), Value::Single(number)) => {
                    all.push(number.to_string().parse().expect("a number's text is a number"));
                }
                _ => unreachable!("`activate` gives each column its own kind of value"),
            }
        }
    }
    columns
}

pub(super) fn predicted_columns(schema: &Schema) -> Vec<(String, Kind)> {
    let mut columns = Vec::new();
    for label in &schema.labels {
        let mut add = |name: &str, kind| columns.push((schema.headed(label, name), kind));
        match label.kind {
            LabelKind::Binary => add("probability", Kind::Double),
            LabelKind::Multiclass => {
                add("prediction", Kind::Text);
                label
                    .classes
                    .iter()
                    .for_each(|class| add(&format!("probability_{class}"), Kind::Double));
            }
            _ => add("prediction", Kind::Double),
        }
    }
    columns
}

/// Appends one record's predictions to `row`. In 64 bits, so that confident ones keep their order.
pub(super) fn activate<'a>(schema: &'a Schema, raw: &[f32], row: &mut Vec<Value<'a>>) {
    for (label, place) in schema.heads() {
        let outputs = &raw[place];
        match label.kind {
            LabelKind::Binary => {
                row.push(Value::Double(1.0 / (1.0 + f64::from(-outputs[0]).exp())))
            }
            LabelKind::Multiclass => {
                let best = (1..outputs.len()).fold(0, |best, class| {
                    if outputs[class] > outputs[best] { class } else { best }
                });
                let odds = outputs
                    .iter()
                    .map(|&logit| (f64::from(logit) - f64::from(outputs[best])).exp());
                let total: f64 = odds.clone().sum();
                row.push(Value::Text(label.classes[best].as_bytes()));
                row.extend(odds.map(|odds| Value::Double(odds / total)));
            }
            _ => row.push(Value::Single(outputs[0])),
        }
    }
}
