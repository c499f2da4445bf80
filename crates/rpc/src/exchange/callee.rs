//! The server's side of exchanges.

use std::convert::Infallible;

use bytes::Bytes;
use futures_util::future::{BoxFuture, Either};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use http_body_util::StreamBody;
use tonic::Status;
use tonic::body::Body;
use tower::{Service, ServiceExt};

use super::{GRPC, Inbound, Outbound, PATH};
use crate::proto::ExchangeRequest;

/// Reads one request, and gives its answer.
pub type Answering<'a> = BoxFuture<'a, Result<Outbound, Status>>;

/// Gives each exchange to `answer`, and all other calls to the generated service.
pub fn route_exchanges<S>(
    answer: impl Fn(&mut Inbound) -> Answering + Clone + Send + Sync + 'static,
    generated: S,
) -> impl Service<Request<Body>, Response = Response<Body>, Error = Infallible, Future: Send>
+ Clone
+ Send
+ Sync
where
    S: Service<Request<Body>, Response = Response<Body>, Error = Infallible, Future: Send>,
    S: Clone + Send + Sync,
{
    tower::service_fn(move |request: Request<Body>| {
        if request.uri().path() != PATH {
            return Either::Left(generated.clone().oneshot(request));
        }
        let (answer, messages) = (answer.clone(), Inbound::new(request.into_body()));
        Either::Right(async move {
            let answers = stream::try_unfold((messages, answer), |(mut messages, answer)| async {
                if !messages.resume().await? {
                    return Ok::<_, Status>(None);
                }
                let frames = answer(&mut messages).await?;
                // Or what it left unread would be taken for the next request.
                while messages.next::<ExchangeRequest>().await?.is_some() {}
                Ok(Some((stream::iter(frames), (messages, answer))))
            });
            Ok(respond(answers.try_flatten()))
        })
    })
}

/// Ends at the first error, with that status.
pub(super) fn respond(
    frames: impl Stream<Item = Result<Bytes, Status>> + Send + 'static,
) -> Response<Body> {
    let frames = stream::unfold(Some(Box::pin(frames)), |frames| async {
        let mut frames = frames?;
        let status = match frames.next().await {
            Some(Ok(bytes)) => return Some((Ok(Frame::data(bytes)), Some(frames))),
            Some(Err(status)) => status,
            None => Status::ok(""),
        };
        let mut trailers = HeaderMap::new();
        Some((status.add_header(&mut trailers).map(|()| Frame::trailers(trailers)), None))
    });
    let mut response = Response::new(Body::new(StreamBody::new(frames)));
    response.headers_mut().insert(CONTENT_TYPE, GRPC);
    response
}
