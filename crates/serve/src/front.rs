//! What is done for every request, whatever its protocol: the token, the body, the route and the metrics.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use gradhive_core::quoted;
use gradhive_rpc::Token;
use http::header::{AUTHORIZATION, CONNECTION, CONTENT_ENCODING, CONTENT_TYPE, EXPECT, ORIGIN};
use http::request::Parts;
use http::{HeaderValue, Method, Request, StatusCode, Version};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use serde_json::json;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use crate::api::{Response, grpc, json_response, refusal_response, response, v1, v2};
use crate::refusal::Refusal;
use crate::service::Service;

/// Room for so many of the largest bodies, among all requests.
const LARGEST_BODIES: usize = 8;
/// A body up to this size needs none of that room, so that large ones can't crowd it out.
const SMALL_BODY_BYTES: usize = 128 << 10;

pub(crate) struct Front {
    service: Arc<Service>,
    token: Option<Token>,
    body_bytes: Semaphore,
}

/// What a request asks for. A model comes with its version, which may be empty.
#[derive(Clone, Copy)]
enum Route<'a> {
    Live,
    Ready,
    ServerMetadata,
    Metrics,
    Models,
    ModelReady(&'a str, &'a str),
    ModelMetadata(&'a str, &'a str),
    Predict(&'a str),
    Infer(&'a str, &'a str),
    /// With the name of the call.
    Grpc(&'a str),
}

impl<'a> Route<'a> {
    fn of(request: &'a Parts) -> Result<Self, Refusal> {
        let path = request.uri.path();
        let segments = Vec::from_iter(path.split('/').filter(|segment| !segment.is_empty()));
        let route = match segments[..] {
            [.., call] if is_grpc(request) => Self::Grpc(call),
            [] | ["v2", "health", "live"] => Self::Live,
            ["v2", "health", "ready"] => Self::Ready,
            ["v2"] => Self::ServerMetadata,
            ["metrics"] => Self::Metrics,
            ["v1", "models"] => Self::Models,
            ["v1", "models", last] => {
                last.strip_suffix(":predict").map_or(Self::ModelReady(last, ""), Self::Predict)
            }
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
        matches!(self, Self::Predict(_) | Self::Infer(..) | Self::Grpc(_))
    }

    /// Probes can't show a token.
    fn is_open_to_all(self) -> bool {
        matches!(self, Self::Live | Self::Ready | Self::Grpc("ServerLive" | "ServerReady"))
    }

    /// What the metrics call it, if it asks for predictions.
    fn protocol(self) -> Option<&'static str> {
        match self {
            Self::Predict(_) => Some("v1"),
            Self::Infer(..) => Some("v2"),
            Self::Grpc("ModelInfer") => Some("grpc"),
            _ => None,
        }
    }
}

fn is_grpc(request: &Parts) -> bool {
    request
        .headers
        .get(CONTENT_TYPE)
        .is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
}

impl Front {
    pub(crate) fn new(service: Arc<Service>, token: Option<Token>) -> Self {
        Self {
            body_bytes: Semaphore::new(LARGEST_BODIES * service.options.max_body_bytes),
            service,
            token,
        }
    }

    pub(crate) fn client_timeout(&self) -> Duration {
        self.service.options.client_timeout.0
    }

    pub(crate) async fn answer(&self, request: Request<Incoming>) -> Response {
        let (start, (request, mut body)) = (Instant::now(), request.into_parts());
        let route = Route::of(&request);
        let protocol = route.as_ref().ok().and_then(|route| route.protocol());
        let outcome = async { self.follow(route?, &request, &mut body).await }.await;
        let status = outcome.as_ref().map_or_else(|refusal| refusal.status, Response::status);
        protocol.inspect(|protocol| {
            self.service.metrics.count_request(protocol, status, start.elapsed())
        });

        // Most clients read no reply until they have sent all of their request.
        if !body.is_end_stream()
            && status != StatusCode::REQUEST_TIMEOUT
            && outcome.is_err()
            && !request.headers.contains_key(EXPECT)
        {
            tokio::spawn(timeout(self.client_timeout(), async move {
                while let Some(Ok(_)) = body.frame().await {}
            }));
        }
        let mut response = outcome.unwrap_or_else(|refusal| match is_grpc(&request) {
            true => tonic::Status::from(refusal).into_http(),
            false => refusal_response(&refusal),
        });
        if self.service.is_stopping() && request.version < Version::HTTP_2 {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        response
    }

    async fn follow(
        &self,
        route: Route<'_>,
        request: &Parts,
        body: &mut Incoming,
    ) -> Result<Response, Refusal> {
        if !route.is_open_to_all() {
            self.check_caller(request)?;
        }
        let (body, _room) = match route.has_body() {
            true => self.read(request, body).await?,
            false => Default::default(),
        };
        let service = &self.service;
        let readiness = |is_ready, json| {
            json_response(
                if is_ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE },
                &json,
            )
        };
        Ok(match route {
            // KServe's clients read `status` in the first version of the protocol, and `live` in the second.
            Route::Live => json_response(StatusCode::OK, &json!({"live": true, "status": "alive"})),
            Route::Ready => readiness(service.is_ready(), json!({"ready": service.is_ready()})),
            Route::ModelReady(name, version) => {
                let is_ready = service.is_model_ready(name, version)?;
                readiness(is_ready, json!({"name": name, "ready": is_ready}))
            }
            Route::ServerMetadata => json_response(StatusCode::OK, &v2::server_metadata()),
            Route::Models => {
                json_response(StatusCode::OK, &json!({"models": [service.options.name]}))
            }
            Route::ModelMetadata(name, version) => {
                json_response(StatusCode::OK, &v2::model_metadata(service, name, version)?)
            }
            Route::Metrics => {
                response("text/plain; version=0.0.4; charset=utf-8", service.metrics_text().into())
            }
            Route::Predict(name) => v1::predict(service, name, body).await?,
            Route::Infer(name, version) => {
                v2::infer(service, (name, version), &request.headers, body).await?
            }
            Route::Grpc(call) => grpc::answer(service, call, request, body).await?,
        })
    }

    fn check_caller(&self, request: &Parts) -> Result<(), Refusal> {
        let shown = request.headers.get(AUTHORIZATION).map_or(&[][..], HeaderValue::as_bytes);
        match &self.token {
            Some(token) if !token.is_in_header(shown) => Err(Refusal::new(
                StatusCode::UNAUTHORIZED,
                "the request lacks this server's token; add the header `Authorization: Bearer TOKEN`, with its GRADHIVE_TOKEN",
            )),
            // Any site that the user visits could otherwise reach a port on their own machine.
            None if request.headers.contains_key(ORIGIN) => Err(Refusal::new(
                StatusCode::FORBIDDEN,
                "a web page may not call a server that has no token; start it with GRADHIVE_TOKEN set",
            )),
            _ => Ok(()),
        }
    }

    /// The whole body, and the room that it takes.
    async fn read(
        &self,
        request: &Parts,
        body: &mut Incoming,
    ) -> Result<(Bytes, Option<SemaphorePermit<'_>>), Refusal> {
        let options = &self.service.options;
        if request.headers.get(CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
            return Err(Refusal::new(
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                "the body is compressed; send it as it is",
            ));
        }
        let too_large = || {
            let most = options.max_body_bytes;
            let message = format!(
                "the body has more than {most} bytes; send fewer records, or raise --max-body-bytes"
            );
            Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, message)
        };
        let promised = body.size_hint().lower();
        if promised > options.max_body_bytes as u64 {
            return Err(too_large());
        }
        let reading = async {
            // Memory is taken as the bytes come, and not as they are promised.
            let (mut bytes, mut room) = (Vec::new(), None::<SemaphorePermit>);
            while let Some(frame) = body.frame().await {
                let frame = frame
                    .map_err(|error| Refusal::invalid(format!("the body broke off: {error}")))?;
                let Ok(piece) = frame.into_data() else { continue };
                if bytes.len() + piece.len() > options.max_body_bytes {
                    return Err(too_large());
                }
                if bytes.len() + piece.len() > SMALL_BODY_BYTES {
                    let more = self
                        .body_bytes
                        .try_acquire_many(piece.len() as u32)
                        .map_err(|_| Refusal::overloaded())?;
                    match &mut room {
                        Some(room) => room.merge(more),
                        None => room = Some(more),
                    }
                }
                bytes.extend_from_slice(&piece);
            }
            Ok((bytes.into(), room))
        };
        timeout(self.client_timeout(), reading).await.unwrap_or_else(|_| {
            let message = format!(
                "the body took more than {}; send it faster, or raise --client-timeout",
                options.client_timeout
            );
            Err(Refusal::new(StatusCode::REQUEST_TIMEOUT, message))
        })
    }
}
