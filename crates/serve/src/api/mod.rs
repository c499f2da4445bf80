//! The three protocols: plain JSON (`v1`), and the Open Inference Protocol over HTTP (`v2`) and gRPC.
//! Each only parses a request and writes its reply.

#[cfg(any(test, feature = "fuzz"))]
pub mod fuzzing;
pub(crate) mod grpc;
pub(crate) mod recommend;
mod tensors;
pub(crate) mod v1;
pub(crate) mod v2;

#[allow(missing_docs, dead_code, reason = "an empty message is never made")]
mod proto {
    tonic::include_proto!("inference");
}

use gradhive_core::printable;
use gradhive_data::request::with_nan_as_null;
use http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, StatusCode};
use serde::{Deserialize, Serialize};

use crate::refusal::Refusal;

pub(crate) type Response = http::Response<Vec<u8>>;

pub(crate) fn response(content_type: &'static str, body: Vec<u8>) -> Response {
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("all its keys are strings")
}

pub(crate) fn json_response(status: StatusCode, value: &impl Serialize) -> Response {
    let mut response = response("application/json", to_json(value));
    // So that a shell's prompt doesn't follow on the same line.
    response.body_mut().push(b'\n');
    *response.status_mut() = status;
    response
}

pub(crate) fn refusal_response(refusal: &Refusal) -> Response {
    let mut response =
        json_response(refusal.status, &serde_json::json!({"error": refusal.message}));
    if refusal.is_retryable() {
        response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1"));
    } else if refusal.status == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response
}

/// Parses a body that should look like the `example`. `without_nan` holds it if it has Python's `NaN`.
fn parse_json<'a, T: Deserialize<'a>>(
    json: &'a [u8],
    without_nan: &'a mut Vec<u8>,
    example: &str,
) -> Result<T, Refusal> {
    let json = json.strip_prefix(b"\xef\xbb\xbf").unwrap_or(json);
    // serde would take a list as the fields in order, and then word its error backwards.
    if json.trim_ascii_start().starts_with(b"[") {
        return Err(Refusal::invalid(format!("the body is a list; send JSON like {example}")));
    }
    let parsed = serde_json::from_slice(json).or_else(move |error| {
        if !error.is_syntax() {
            return Err(error);
        }
        *without_nan = with_nan_as_null(json);
        serde_json::from_slice(without_nan)
    });
    parsed.map_err(|error| {
        Refusal::invalid(format!(
            "the body can't be read ({}); send JSON like {example}",
            printable(&error.to_string())
        ))
    })
}
