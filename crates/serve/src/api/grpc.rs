//! The Open Inference Protocol over gRPC.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use gradhive_data::request::{Element, RequestReader, Tensors};
use http::StatusCode;
use http::request::Parts;
use http_body_util::Full;
use prost::Message;
use tonic::{Request, Status};
use tower::ServiceExt;

use super::proto::grpc_inference_service_server::{
    GrpcInferenceService, GrpcInferenceServiceServer,
};
use super::proto::{
    Contents, Empty, ModelInferRequest, ModelInferResponse, ModelMetadataResponse, ModelName,
    ServerMetadataResponse, Tensor, Verdict,
};
use super::tensors::{self, Datatype, Input, Values};
use super::{Response, v2};
use crate::refusal::Refusal;
use crate::service::{Answer, Question, Service};

/// A message follows a flag for compression, and its length.
const PREFIX_BYTES: usize = 5;
const MOST_TENSORS: usize = 100_000;

/// Answers the `call` of a `request`, whose whole `body` has come.
pub(crate) async fn answer(
    service: &Arc<Service>,
    call: &str,
    request: &Parts,
    body: Bytes,
) -> Result<Response, Refusal> {
    if call == "ModelInfer" {
        check_outline(body.get(PREFIX_BYTES..).unwrap_or_default())?;
    }
    let handler =
        Arc::new(Handler { service: service.clone(), bytes: body.len(), refusal: OnceLock::new() });
    // The body's size has been checked.
    let server =
        GrpcInferenceServiceServer::from_arc(handler.clone()).max_decoding_message_size(usize::MAX);
    let Ok(response) =
        server.oneshot(http::Request::from_parts(request.clone(), Full::new(body))).await;
    match (handler.refusal.get(), Status::from_header_map(response.headers())) {
        (Some(refusal), _) => Err(refusal.clone()),
        (None, Some(status)) if call == "ModelInfer" => Err(Refusal::invalid(status.message())),
        _ => Ok(response),
    }
}

/// An empty tensor takes two bytes in a message and hundreds in memory, so they are counted first.
pub(super) fn check_outline(message: &[u8]) -> Result<(), Refusal> {
    #[derive(Message)]
    struct Outline {
        #[prost(message, repeated, tag = "5")]
        inputs: Vec<()>,
        #[prost(message, repeated, tag = "6")]
        outputs: Vec<()>,
    }
    // A message that can't be decoded is refused when it is decoded in full.
    let mut outline = Outline::default();
    let _ = outline.merge(message);
    if outline.inputs.len() + outline.outputs.len() > MOST_TENSORS {
        let message =
            format!("the request has more than {MOST_TENSORS} tensors; send one for each column");
        return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, message));
    }
    Ok(())
}

/// Handles one call.
struct Handler {
    service: Arc<Service>,
    bytes: usize,
    /// Why it failed, which the metrics need in more detail than gRPC's codes have.
    refusal: OnceLock<Refusal>,
}

type Reply<T> = Result<tonic::Response<T>, Status>;

impl Handler {
    fn reply<T>(&self, outcome: Result<T, Refusal>) -> Reply<T> {
        outcome
            .map(tonic::Response::new)
            .map_err(|refusal| self.refusal.get_or_init(|| refusal).clone().into())
    }
}

#[tonic::async_trait]
impl GrpcInferenceService for Handler {
    async fn server_live(&self, _: Request<Empty>) -> Reply<Verdict> {
        self.reply(Ok(Verdict { yes: true }))
    }

    async fn server_ready(&self, _: Request<Empty>) -> Reply<Verdict> {
        self.reply(Ok(Verdict { yes: self.service.is_ready() }))
    }

    async fn model_ready(&self, request: Request<ModelName>) -> Reply<Verdict> {
        let ModelName { name, version } = request.get_ref();
        self.reply(Ok(Verdict { yes: self.service.is_model_ready(name, version) == Ok(true) }))
    }

    async fn server_metadata(&self, _: Request<Empty>) -> Reply<ServerMetadataResponse> {
        self.reply(Ok(v2::server_metadata()))
    }

    async fn model_metadata(&self, request: Request<ModelName>) -> Reply<ModelMetadataResponse> {
        let ModelName { name, version } = request.get_ref();
        self.reply(v2::model_metadata(&self.service, name, version))
    }

    async fn model_infer(&self, request: Request<ModelInferRequest>) -> Reply<ModelInferResponse> {
        let mut request = request.into_inner();
        let (name, version) =
            (std::mem::take(&mut request.model_name), std::mem::take(&mut request.model_version));
        let reading = (self.bytes, move |reader: &_| parse(reader, request));
        self.reply(
            self.service.predict((&name, &version), reading, |answer| write(&name, &answer)).await,
        )
    }
}

/// How a request wants its reply.
pub(super) struct Form {
    id: String,
    /// It gets its values in the way that it sent its own.
    is_raw: bool,
}

pub(super) fn parse(
    reader: &RequestReader,
    request: ModelInferRequest,
) -> Result<Question<Form>, Refusal> {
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
    let rest = Form { id: request.id, is_raw: !raws.is_empty() };
    Ok(Question {
        request: tensors.finish()?,
        outputs: request.outputs.into_iter().map(|own| own.name).collect(),
        rest,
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

fn write(model_name: &str, answer: &Answer<Form>) -> ModelInferResponse {
    let mut reply = ModelInferResponse {
        model_name: model_name.to_owned(),
        model_version: answer.scores.model_version.to_string(),
        id: answer.rest.id.clone(),
        ..ModelInferResponse::default()
    };
    for tensors::Output { name, shape, values } in tensors::outputs(answer) {
        reply.raw_output_contents.extend(answer.rest.is_raw.then(|| values.to_raw().into()));
        let datatype = values.datatype().to_owned();
        let contents = (!answer.rest.is_raw).then(|| match values {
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
