//! What is done for every request, whatever its protocol: the token, the body, the route and the metrics.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use gradhive_rpc::Token;
use http::header::{AUTHORIZATION, CONNECTION, CONTENT_ENCODING, EXPECT, ORIGIN};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Request, StatusCode, Version};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use serde_json::json;
use tonic::Status;
use tonic::body::Body;

use crate::api::{Response, grpc, json_response, recommend, refusal_response, response, v1, v2};
use crate::bodies::Bodies;
use crate::refusal::Refusal;
use crate::route::{Route, is_grpc};
use crate::service::Service;

/// Of a request that needs no token.
const MOST_OPEN_BODY_BYTES: usize = 1024;

pub(crate) struct Front {
    service: Arc<Service>,
    token: Option<Token>,
    bodies: Bodies,
}

impl Front {
    pub(crate) fn new(service: Arc<Service>, token: Option<Token>) -> Self {
        Self { bodies: Bodies::new(&service.options), service, token }
    }

    pub(crate) fn client_timeout(&self) -> Duration {
        self.service.options.client_timeout.0
    }

    pub(crate) async fn answer(&self, request: Request<Incoming>) -> http::Response<Body> {
        let (start, (request, mut body)) = (Instant::now(), request.into_parts());
        let route = Route::of(&request);
        let protocol = route.as_ref().ok().and_then(|route| route.protocol());
        let outcome = async {
            let (head, reply) = self.dispatch(route?, &request, &mut body).await?.into_parts();
            Ok::<_, Refusal>(http::Response::from_parts(head, self.bodies.hold(reply)?))
        };
        let outcome = outcome.await;
        let status =
            outcome.as_ref().map_or_else(|refusal| refusal.status, |response| response.status());
        if let Some(protocol) = protocol {
            self.service.metrics.count_request(protocol, status, start.elapsed());
        }
        // A client that has asked whether to send its body sends none after a refusal.
        if outcome.is_err()
            && status != StatusCode::REQUEST_TIMEOUT
            && !request.headers.contains_key(EXPECT)
        {
            self.bodies.discard(body);
        }

        let mut response = match (outcome, is_grpc(&request)) {
            (Ok(response), false) => response.map(|bytes| Body::new(Full::new(bytes))),
            (Err(refusal), false) => {
                refusal_response(&refusal).map(|json| Body::new(Full::<Bytes>::from(json)))
            }
            (Ok(response), true) => {
                let trailers = HeaderMap::from_iter([(Status::GRPC_STATUS, HeaderValue::from(0))]);
                response.map(|bytes| {
                    Body::new(Full::new(bytes).with_trailers(async { Some(Ok(trailers)) }))
                })
            }
            (Err(refusal), true) => Status::from(refusal).into_http(),
        };
        if self.service.is_stopping() && request.version < Version::HTTP_2 {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        response
    }

    async fn dispatch(
        &self,
        route: Route<'_>,
        request: &Parts,
        body: &mut Incoming,
    ) -> Result<Response, Refusal> {
        let most_bytes = match route.is_open_to_all() {
            true => MOST_OPEN_BODY_BYTES,
            false => self.check_caller(request).map(|()| self.service.options.max_body_bytes)?,
        };
        if request.headers.get(CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
            return Err(Refusal::compressed());
        }
        let body = self.bodies.read(body, most_bytes).await?;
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
            Route::Recommend(name) => recommend::recommend(service, name, body).await?,
            Route::Infer(name, version) => {
                v2::infer(service, (name, version), &request.headers, body).await?
            }
            Route::Grpc(call) => grpc::answer(service, call, body).await?,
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
}
