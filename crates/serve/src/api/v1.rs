//! `POST /v1/models/NAME:predict`: JSON objects in, and an object for each of them out.

use bytes::Bytes;
use gradhive_data::Predicted;
use gradhive_data::request::RequestReader;
use http::StatusCode;
use serde::de::IgnoredAny;
use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::value::RawValue;

use super::{Response, json_response, parse_json};
use crate::refusal::Refusal;
use crate::service::{Answer, Question, Service};

const EXAMPLE: &str = r#"{"instances": [{"COLUMN": VALUE, …}]}"#;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
struct Body<'a> {
    #[serde(borrow)]
    instances: Vec<&'a RawValue>,
    /// The columns that all the instances share.
    #[serde(borrow)]
    context: Option<&'a RawValue>,
    /// The model's other outputs to give.
    #[serde(default)]
    outputs: Vec<String>,
    /// The clients of TensorFlow Serving and of KServe may send these.
    #[serde(default, rename = "signature_name")]
    _signature_name: IgnoredAny,
    #[serde(default, rename = "parameters")]
    _parameters: IgnoredAny,
}

pub(crate) async fn predict(
    service: &Service,
    name: &str,
    body: Bytes,
) -> Result<Response, Refusal> {
    service.predict((name, ""), (body.len(), move |reader: &_| parse(reader, &body)), write).await
}

pub(super) fn parse(reader: &RequestReader, json: &[u8]) -> Result<Question<()>, Refusal> {
    let mut without_nan = Vec::new();
    let Body { instances, context, outputs, .. } = parse_json(json, &mut without_nan, EXAMPLE)?;
    Ok(Question { request: reader.objects(context, &instances)?, outputs, format: () })
}

fn write(answer: Answer<()>) -> Response {
    #[derive(Serialize)]
    struct Reply<'a> {
        predictions: Vec<Prediction<'a>>,
        model_version: u64,
        model_digest: &'a str,
    }
    let (scores, columns) =
        (&answer.scores, &gradhive_data::predictions(answer.schema, &answer.scores.raw));
    let records = 0..scores.raw.len() / answer.schema.outputs();
    let predictions =
        records.map(|record| Prediction { answer: &answer, columns, record }).collect();
    let (model_version, model_digest) = (scores.weights.model_version, &scores.weights.digest);
    json_response(StatusCode::OK, &Reply { predictions, model_version, model_digest })
}

/// One record's part of a reply.
struct Prediction<'a> {
    answer: &'a Answer<'a, ()>,
    columns: &'a [(String, Predicted<'a>)],
    record: usize,
}

impl Serialize for Prediction<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serializer.serialize_map(None)?;
        for (name, values) in self.columns {
            match values {
                Predicted::Numbers(numbers) => {
                    object.serialize_entry(name, &numbers[self.record])?
                }
                Predicted::Classes(classes) => {
                    object.serialize_entry(name, classes[self.record])?
                }
            }
        }
        for output in &self.answer.scores.outputs {
            let values = &output.values[self.record * output.width()..][..output.width()];
            match output.shape.is_empty() {
                true => object.serialize_entry(&output.name, &values[0])?,
                false => object.serialize_entry(&output.name, values)?,
            }
        }
        object.end()
    }
}
