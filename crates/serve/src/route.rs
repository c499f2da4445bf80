//! What a request asks for, by its method and its path.

use gradhive_core::quoted;
use http::header::CONTENT_TYPE;
use http::request::Parts;
use http::{Method, StatusCode};

use crate::refusal::Refusal;

/// A model comes with its version, which may be empty.
#[derive(Clone, Copy)]
pub(crate) enum Route<'a> {
    Live,
    Ready,
    ServerMetadata,
    Metrics,
    Models,
    ModelReady(&'a str, &'a str),
    ModelMetadata(&'a str, &'a str),
    Predict(&'a str),
    Recommend(&'a str),
    Infer(&'a str, &'a str),
    /// With the name of the call.
    Grpc(&'a str),
}

impl<'a> Route<'a> {
    pub(crate) fn of(request: &'a Parts) -> Result<Self, Refusal> {
        let path = request.uri.path();
        let segments = Vec::from_iter(path.split('/').filter(|segment| !segment.is_empty()));
        let route = match segments[..] {
            [.., call] if is_grpc(request) => Self::Grpc(call),
            [] | ["v2", "health", "live"] => Self::Live,
            ["v2", "health", "ready"] => Self::Ready,
            ["v2"] => Self::ServerMetadata,
            ["metrics"] => Self::Metrics,
            ["v1", "models"] => Self::Models,
            ["v1", "models", last] => match last.rsplit_once(':') {
                Some((name, "predict")) => Self::Predict(name),
                Some((name, "recommend")) => Self::Recommend(name),
                _ => Self::ModelReady(last, ""),
            },
            ["v2", "models", name] => Self::ModelMetadata(name, ""),
            ["v2", "models", name, "ready"] => Self::ModelReady(name, ""),
            ["v2", "models", name, "infer"] => Self::Infer(name, ""),
            ["v2", "models", name, "versions", version] => Self::ModelMetadata(name, version),
            ["v2", "models", name, "versions", version, "ready"] => Self::ModelReady(name, version),
            ["v2", "models", name, "versions", version, "infer"] => Self::Infer(name, version),
            _ => {
                let remedy = "post to /v1/models/NAME:predict or /v2/models/NAME/infer";
                return Err(Refusal::new(
                    StatusCode::NOT_FOUND,
                    format!("there is no route {}; {remedy}", quoted(path)),
                ));
            }
        };
        let method = if route.has_body() { Method::POST } else { Method::GET };
        if request.method != method && (request.method != Method::HEAD || route.has_body()) {
            return Err(Refusal::new(
                StatusCode::METHOD_NOT_ALLOWED,
                format!("{} takes only {method}", quoted(path)),
            ));
        }
        Ok(route)
    }

    fn has_body(self) -> bool {
        matches!(self, Self::Predict(_) | Self::Recommend(_) | Self::Infer(..) | Self::Grpc(_))
    }

    /// Probes can't show a token.
    pub(crate) fn is_open_to_all(self) -> bool {
        matches!(self, Self::Live | Self::Ready | Self::Grpc("ServerLive" | "ServerReady"))
    }

    /// What the metrics call it, if it asks for predictions.
    pub(crate) fn protocol(self) -> Option<&'static str> {
        match self {
            Self::Predict(_) | Self::Recommend(_) => Some("v1"),
            Self::Infer(..) => Some("v2"),
            Self::Grpc("ModelInfer") => Some("grpc"),
            _ => None,
        }
    }
}

pub(crate) fn is_grpc(request: &Parts) -> bool {
    request
        .headers
        .get(CONTENT_TYPE)
        .is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
}
