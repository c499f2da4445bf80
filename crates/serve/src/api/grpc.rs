//! The Open Inference Protocol over gRPC.
//!
//! Each call is one message and one reply, and `front` has read all of it. So it is decoded here and
//! not by tonic's server, which would do that before the request has a place in the queue.

use bytes::Bytes;
use gradhive_core::quoted;
use gradhive_data::request::{Element, RequestReader, Tensors};
use http::StatusCode;
use prost::Message;

use super::proto::{
    Contents, ModelInferRequest, ModelInferResponse, ModelName, Parameter, Tensor, Verdict,
};
use super::tensors::{self, Datatype, Input, Values};
use super::{Response, response, v2};
use crate::refusal::Refusal;
use crate::service::{Answer, Question, Service};

const MOST_TENSORS: usize = 100_000;

pub(crate) async fn answer(
    service: &Service,
    call: &str,
    body: Bytes,
) -> Result<Response, Refusal> {
    let message = unframe(body)?;
    // Every message that names a model begins with the same two fields.
    let ModelName { name, version } = decode(&message)?;
    Ok(match call {
        "ServerLive" => reply(&Verdict { yes: true }),
        "ServerReady" => reply(&Verdict { yes: service.is_ready() }),
        "ModelReady" => {
            reply(&Verdict { yes: service.is_model_ready(&name, &version) == Ok(true) })
        }
        "ServerMetadata" => reply(&v2::server_metadata()),
        "ModelMetadata" => reply(&v2::model_metadata(service, &name, &version)?),
        "ModelInfer" => {
            let reading = (message.len(), move |reader: &_| parse(reader, &message));
            service
                .predict((&name, &version), reading, |answer| reply(&write(&name, &answer)))
                .await?
        }
        _ => {
            return Err(Refusal::new(
                StatusCode::NOT_IMPLEMENTED,
                format!("there is no call {}", quoted(call)),
            ));
        }
    })
}

/// A message follows a byte that says whether it is compressed, and its length.
pub(super) fn unframe(body: Bytes) -> Result<Bytes, Refusal> {
    match body.split_first_chunk::<5>() {
        Some(([0, len @ ..], message)) if u32::from_be_bytes(*len) as usize == message.len() => {
            Ok(body.slice_ref(message))
        }
        Some(([1, ..], _)) => Err(Refusal::compressed()),
        _ => Err(Refusal::invalid("the body is not one whole gRPC message")),
    }
}

fn reply(message: &impl Message) -> Response {
    let mut body = [&[0][..], &(message.encoded_len() as u32).to_be_bytes()].concat();
    message.encode(&mut body).expect("a vector grows as it must");
    response("application/grpc", body)
}

fn decode<T: Message + Default>(message: &Bytes) -> Result<T, Refusal> {
    T::decode(message.clone())
        .map_err(|error| Refusal::invalid(format!("the message can't be read ({error})")))
}

/// An empty tensor takes two bytes in a message and hundreds in memory, so they are counted first.
fn decode_request(message: &Bytes) -> Result<ModelInferRequest, Refusal> {
    #[derive(Message)]
    struct Outline {
        #[prost(message, repeated, tag = "5")]
        inputs: Vec<()>,
        #[prost(message, repeated, tag = "6")]
        outputs: Vec<()>,
    }
    let outline: Outline = decode(message)?;
    if outline.inputs.len() + outline.outputs.len() > MOST_TENSORS {
        let why =
            format!("the request has more than {MOST_TENSORS} tensors; send one for each column");
        return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, why));
    }
    decode(message)
}

/// How a request wants its reply.
pub(super) struct ReplyFormat {
    id: String,
    /// It gets its values in the way that it sent its own.
    is_raw: bool,
}

pub(super) fn parse(
    reader: &RequestReader,
    message: &Bytes,
) -> Result<Question<ReplyFormat>, Refusal> {
    let request = decode_request(message)?;
    let (mut tensors, raws) = (reader.tensors(), &request.raw_input_contents);
    if !raws.is_empty() && raws.len() != request.inputs.len() {
        let (inputs, raws) = (request.inputs.len(), raws.len());
        return Err(Refusal::invalid(format!(
            "there are {inputs} inputs and {raws} raw_input_contents; give one for each, or none"
        )));
    }
    for (number, given) in request.inputs.iter().enumerate() {
        let input = Input::new(&given.name, &given.datatype, &given.shape)?;
        match raws.get(number) {
            Some(raw) => input.add_raw(&mut tensors, raw)?,
            None => add_contents(
                &input,
                &mut tensors,
                given.contents.as_ref().unwrap_or(&Contents::default()),
            )?,
        }
    }
    let format = ReplyFormat { id: request.id, is_raw: !raws.is_empty() };
    Ok(Question {
        request: tensors.finish()?,
        outputs: request.outputs.into_iter().map(|own| own.name).collect(),
        format,
    })
}

fn add_contents(input: &Input, to: &mut Tensors, contents: &Contents) -> Result<(), Refusal> {
    use Element::{Double, Signed, Single, Truth, Unsigned};
    match input.datatype {
        Datatype::Bool => input.add(to, contents.bool_contents.iter().copied().map(Truth)),
        Datatype::Signed(8) => input.add(to, contents.int64_contents.iter().copied().map(Signed)),
        Datatype::Signed(_) => {
            input.add(to, contents.int_contents.iter().map(|&own| Signed(own.into())))
        }
        Datatype::Unsigned(8) => {
            input.add(to, contents.uint64_contents.iter().copied().map(Unsigned))
        }
        Datatype::Unsigned(_) => {
            input.add(to, contents.uint_contents.iter().map(|&own| Unsigned(own.into())))
        }
        Datatype::Single => input.add(to, contents.fp32_contents.iter().copied().map(Single)),
        Datatype::Double => input.add(to, contents.fp64_contents.iter().copied().map(Double)),
        Datatype::Bytes => {
            input.add(to, contents.bytes_contents.iter().map(|own| Element::Bytes(own[..].into())))
        }
        Datatype::Half | Datatype::Bfloat => {
            Err(input.refuse("has a datatype that only raw_input_contents can hold"))
        }
    }
}

fn write(model_name: &str, answer: &Answer<ReplyFormat>) -> ModelInferResponse {
    let digest = Parameter { string_param: answer.scores.weights.digest.clone() };
    let mut reply = ModelInferResponse {
        parameters: [("model_digest".to_owned(), digest)].into(),
        model_name: model_name.to_owned(),
        model_version: answer.scores.weights.model_version.to_string(),
        id: answer.format.id.clone(),
        ..ModelInferResponse::default()
    };
    for tensors::Output { name, shape, values } in tensors::outputs(answer) {
        reply.raw_output_contents.extend(answer.format.is_raw.then(|| values.to_raw().into()));
        let datatype = values.datatype().to_owned();
        let contents = (!answer.format.is_raw).then(|| match values {
            Values::Doubles(fp64_contents) => Contents { fp64_contents, ..Contents::default() },
            Values::Singles(numbers) => {
                Contents { fp32_contents: numbers.to_vec(), ..Contents::default() }
            }
            Values::Strings(all) => Contents {
                bytes_contents: all.into_iter().map(|own| own.to_owned().into()).collect(),
                ..Contents::default()
            },
        });
        reply.outputs.push(Tensor { name: name.into(), datatype, shape, contents });
    }
    reply
}
