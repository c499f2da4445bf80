//! The `Exchange` call, which carries all of a job's weights and gradients.
//!
//! It is plain gRPC, which any generated client can speak. But tonic's codec copies each message
//! into one buffer as it sends, and again as it receives. Here tensors go between their own memory
//! and HTTP/2's frames.

mod frames;
#[cfg(test)]
mod tests;

use std::convert::Infallible;

pub use frames::{Inbound, Outbound};
use futures_util::future::Either;
use http::header::{CONTENT_TYPE, HeaderValue, TE};
use http::{Request, Response, StatusCode};
use tonic::Status;
use tonic::body::Body;
use tower::{Service, ServiceExt};

use crate::Values;
use crate::peer::Signed;
use crate::proto::{ExchangeResponse, exchange_response};

const PATH: &str = "/gradhive.v1.ParameterServer/Exchange";
const GRPC: HeaderValue = HeaderValue::from_static("application/grpc");

/// A server's answer to an exchange.
#[derive(Debug)]
pub struct Reply {
    /// The outcome and the server's version.
    pub header: exchange_response::Header,
    /// What was pulled.
    pub values: Values,
}

/// Makes one attempt.
pub(crate) async fn call(channel: Signed, body: Outbound) -> Result<Reply, Status> {
    let request = Request::post(PATH).version(http::Version::HTTP_2);
    let request = request.header(CONTENT_TYPE, GRPC).header(TE, "trailers");
    let request = request.body(Body::new(body)).expect("the path and headers are valid");
    let response = channel.oneshot(request).await.map_err(|e| Status::from_error(e.into()))?;
    let cut_short = || Status::unavailable("the reply was cut short");
    if let Some(refusal) = Status::from_header_map(response.headers()) {
        return Err(if refusal.code() == tonic::Code::Ok { cut_short() } else { refusal });
    }
    if response.status() != StatusCode::OK {
        let why = format!("it answered HTTP {}; check the address", response.status());
        let is_proxys = matches!(response.status().as_u16(), 429 | 502..=504);
        return Err(if is_proxys { Status::unavailable(why) } else { Status::unimplemented(why) });
    }
    let mut messages = Inbound::new(Body::new(response.into_body()));
    let (mut header, mut values) = (None, Values::default());
    while let Some(answer) = messages.next::<ExchangeResponse>().await? {
        header = header.or(answer.header);
        values.add(answer.chunk.unwrap_or_default())?;
    }
    match messages.status().ok_or_else(cut_short)? {
        status if status.code() != tonic::Code::Ok => Err(status),
        _ => Ok(Reply { header: header.ok_or_else(cut_short)?, values }),
    }
}

/// Gives `Exchange` calls to `answer`, and all others to the generated service.
pub fn route_exchanges<F, S>(
    answer: impl Fn(Inbound) -> F + Clone + Send + Sync + 'static,
    generated: S,
) -> impl Service<Request<Body>, Response = Response<Body>, Error = Infallible, Future: Send>
+ Clone
+ Send
+ Sync
where
    F: Future<Output = Result<Outbound, Status>> + Send,
    S: Service<Request<Body>, Response = Response<Body>, Error = Infallible, Future: Send>,
    S: Clone + Send + Sync,
{
    tower::service_fn(move |request: Request<Body>| {
        if request.uri().path() != PATH {
            return Either::Left(generated.clone().oneshot(request));
        }
        let answering = answer(Inbound::new(request.into_body()));
        Either::Right(async {
            Ok(answering.await.map_or_else(Status::into_http, |body| {
                let mut response = Response::new(Body::new(body));
                response.headers_mut().insert(CONTENT_TYPE, GRPC);
                response
            }))
        })
    })
}
