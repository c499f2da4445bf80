//! The Open Inference Protocol over HTTP, with Triton's extension for values in binary after the JSON.

use std::borrow::Cow;

use bytes::Bytes;
use gradhive_core::quoted;
use gradhive_data::request::{ColumnKind, Element, RequestReader, Tensors, Text};
use http::{HeaderMap, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::proto::{ModelMetadataResponse, ServerMetadataResponse, TensorMetadata};
use super::tensors::{self, Datatype, Input, Values};
use super::{Response, json_response, parse_json, response, to_json};
use crate::refusal::Refusal;
use crate::service::{Answer, Question, Service};

/// Says how much of a body is JSON.
const JSON_LENGTH: &str = "inference-header-content-length";
const EXAMPLE: &str =
    r#"{"inputs": [{"name": "COLUMN", "datatype": "FP32", "shape": [1], "data": [0.5]}, …]}"#;

pub(crate) fn server_metadata() -> ServerMetadataResponse {
    let (name, version) = ("gradhive".to_owned(), env!("CARGO_PKG_VERSION").to_owned());
    ServerMetadataResponse { name, version, extensions: vec!["binary_tensor_data".to_owned()] }
}

/// Each input's datatype is one that can hold any of its values. Others are taken too.
pub(crate) fn model_metadata(
    service: &Service,
    name: &str,
    version: &str,
) -> Result<ModelMetadataResponse, Refusal> {
    const ANY: i64 = -1;
    let pool = service.pool(name, version)?;
    let tensor = |name: &str, datatype: &str, shape: &[i64]| TensorMetadata {
        name: name.to_owned(),
        datatype: datatype.to_owned(),
        shape: [&[ANY], shape].concat(),
    };
    let signed = |shape: &[usize]| Vec::from_iter(shape.iter().map(|&size| size as i64));
    let inputs = pool.reader.columns().map(|(name, contents)| match contents {
        ColumnKind::Numbers(shape) => tensor(name, "FP64", &signed(shape)),
        ColumnKind::Category => tensor(name, "BYTES", &[]),
        ColumnKind::List => tensor(name, "BYTES", &[ANY]),
        ColumnKind::Weights => tensor(name, "FP64", &[ANY]),
    });
    let predicted = gradhive_data::predictions(pool.schema(), &[]).into_iter();
    let predicted =
        predicted.map(|(name, column)| tensor(&name, Values::from(column).datatype(), &[]));
    let named =
        pool.behaviour().outputs.iter().map(|own| tensor(&own.name, "FP32", &signed(&own.shape)));
    Ok(ModelMetadataResponse {
        name: name.to_owned(),
        versions: vec![pool.model_version().to_string()],
        platform: "gradhive".to_owned(),
        inputs: inputs.collect(),
        outputs: predicted.chain(named).collect(),
    })
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Body<'a> {
    id: Option<String>,
    parameters: Option<Parameters>,
    #[serde(borrow)]
    inputs: Vec<JsonInput<'a>>,
    outputs: Option<Vec<JsonOutput>>,
}

#[derive(Deserialize)]
struct JsonInput<'a> {
    #[serde(borrow)]
    name: Cow<'a, str>,
    #[serde(borrow)]
    datatype: Cow<'a, str>,
    shape: Vec<i64>,
    parameters: Option<Parameters>,
    #[serde(borrow)]
    data: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct JsonOutput {
    name: String,
    parameters: Option<Parameters>,
}

/// Those of the binary extension: for a tensor's values, for an output, and for all outputs.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
struct Parameters {
    binary_data_size: Option<usize>,
    #[serde(skip_serializing)]
    binary_data: Option<bool>,
    #[serde(skip_serializing)]
    binary_data_output: Option<bool>,
}

/// How a request wants its reply.
pub(super) struct ReplyFormat {
    id: Option<String>,
    /// Whether each output that it named is to be binary, and whether any other is.
    are_binary: Vec<bool>,
    is_binary: bool,
}

pub(crate) async fn infer(
    service: &Service,
    model: (&str, &str),
    headers: &HeaderMap,
    body: Bytes,
) -> Result<Response, Refusal> {
    let json_len = match headers.get(JSON_LENGTH) {
        Some(len) => {
            len.to_str().ok().and_then(|len| len.parse().ok()).filter(|&len| len <= body.len())
        }
        None => Some(body.len()),
    };
    let json_len = json_len.ok_or_else(|| {
        Refusal::invalid(format!("{JSON_LENGTH} must be the length of the body's JSON"))
    })?;
    let reading = (body.len(), move |reader: &_| parse(reader, body.split_at(json_len)));
    service.predict(model, reading, |answer| write(model.0, &answer)).await
}

pub(super) fn parse(
    reader: &RequestReader,
    (json, mut binary): (&[u8], &[u8]),
) -> Result<Question<ReplyFormat>, Refusal> {
    let (mut without_nan, mut tensors) = (Vec::new(), reader.tensors());
    let body: Body = parse_json(json, &mut without_nan, EXAMPLE)?;
    for given in &body.inputs {
        let input = Input::new(&given.name, &given.datatype, &given.shape)?;
        match (given.parameters.and_then(|own| own.binary_data_size), given.data) {
            (Some(size), None) => {
                let raw = binary.split_off(..size).ok_or_else(|| {
                    input.refuse("has a binary_data_size that goes past the end of the body")
                })?;
                input.add_raw(&mut tensors, raw)?;
            }
            (None, Some(data)) => add_json(&input, &mut tensors, data)?,
            _ => return Err(input.refuse("needs either `data` or a binary_data_size")),
        }
    }
    if !binary.is_empty() {
        return Err(Refusal::invalid(format!(
            "the body's last {} bytes belong to no input; check each binary_data_size",
            binary.len()
        )));
    }
    let is_binary = body.parameters.and_then(|own| own.binary_data_output).unwrap_or(false);
    let name_and_form = |output: JsonOutput| {
        (output.name, output.parameters.and_then(|own| own.binary_data).unwrap_or(is_binary))
    };
    let (outputs, are_binary) = body.outputs.into_iter().flatten().map(name_and_form).unzip();
    Ok(Question {
        request: tensors.finish()?,
        outputs,
        format: ReplyFormat { id: body.id, are_binary, is_binary },
    })
}

fn add_json(input: &Input, to: &mut Tensors, data: &RawValue) -> Result<(), Refusal> {
    let mut values = Vec::new();
    if !flatten(data, &input.shape, true, &mut values) {
        return Err(input.refuse(&format!(
            "needs `data` that is a flat list, or is nested as its shape {:?} is",
            input.shape
        )));
    }
    let element = |json| {
        element(json, input.datatype).ok_or_else(|| {
            format!("has {}, which doesn't fit its datatype; mend one of the two", quoted(json))
        })
    };
    Ok(to.add((input.name, &input.shape), values.into_iter().map(element))?)
}

/// Appends the values of a list. False unless it has that `shape`, or `may_be_flat` and is.
fn flatten<'a>(
    list: &'a RawValue,
    shape: &[usize],
    may_be_flat: bool,
    values: &mut Vec<&'a str>,
) -> bool {
    let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(list.get()) else { return false };
    let is_flat = items.iter().all(|item| !item.get().starts_with('['));
    if is_flat && (may_be_flat || shape == [items.len()]) {
        values.extend(items.iter().map(|item| item.get()));
        return true;
    }
    matches!(shape, [len, inner @ ..] if *len == items.len() && items.iter().all(|item| flatten(item, inner, false, values)))
}

fn element(json: &str, datatype: Datatype) -> Option<Element<'_>> {
    Some(match (json, datatype) {
        ("null", _) => Element::Missing,
        ("true" | "1", Datatype::Bool) => Element::Truth(true),
        ("false" | "0", Datatype::Bool) => Element::Truth(false),
        (_, Datatype::Bool) => return None,
        (_, Datatype::Signed(_)) => Element::Signed(json.parse().ok()?),
        (_, Datatype::Unsigned(_)) => Element::Unsigned(json.parse().ok()?),
        (_, Datatype::Half | Datatype::Bfloat | Datatype::Single) => {
            Element::Single(json.parse().ok()?)
        }
        (_, Datatype::Double) => Element::Double(json.parse().ok()?),
        (_, Datatype::Bytes) => Element::Bytes(match serde_json::from_str::<Text>(json).ok()?.0 {
            Cow::Borrowed(text) => text.as_bytes().into(),
            Cow::Owned(text) => text.into_bytes().into(),
        }),
    })
}

fn write(model_name: &str, answer: &Answer<ReplyFormat>) -> Response {
    #[derive(Serialize)]
    struct Reply<'a> {
        model_name: &'a str,
        model_version: String,
        parameters: ReplyParameters<'a>,
        #[serde(skip_serializing_if = "Option::is_none")]
        id: Option<&'a str>,
        outputs: Vec<ReplyTensor<'a>>,
    }
    #[derive(Serialize)]
    struct ReplyParameters<'a> {
        model_digest: &'a str,
    }
    #[derive(Serialize)]
    struct ReplyTensor<'a> {
        name: Cow<'a, str>,
        datatype: &'static str,
        shape: Vec<i64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        parameters: Option<Parameters>,
        #[serde(skip_serializing_if = "Option::is_none")]
        data: Option<Values<'a>>,
    }
    let (form, mut raws) = (&answer.format, Vec::new());
    let tensor = |(number, tensors::Output { name, shape, values }): (usize, _)| {
        let raw = form.are_binary.get(number).unwrap_or(&form.is_binary).then(|| values.to_raw());
        let parameters = raw
            .as_ref()
            .map(|raw| Parameters { binary_data_size: Some(raw.len()), ..Parameters::default() });
        raws.extend(raw);
        ReplyTensor {
            name,
            datatype: values.datatype(),
            shape,
            data: parameters.is_none().then_some(values),
            parameters,
        }
    };
    let outputs = tensors::outputs(answer).into_iter().enumerate().map(tensor).collect();
    let reply = Reply {
        model_name,
        model_version: answer.scores.weights.model_version.to_string(),
        parameters: ReplyParameters { model_digest: &answer.scores.weights.digest },
        id: form.id.as_deref(),
        outputs,
    };
    if raws.is_empty() {
        return json_response(StatusCode::OK, &reply);
    }
    raws.insert(0, to_json(&reply));
    let mut response = response("application/octet-stream", raws.concat());
    response.headers_mut().insert(JSON_LENGTH, raws[0].len().into());
    response
}
