//! The worker's side of exchanges.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use http::header::{CONTENT_TYPE, TE};
use http::{Request, StatusCode};
use http_body::Frame;
use http_body_util::StreamBody;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tonic::body::Body;
use tonic::{Code, Status};
use tower::ServiceExt;

use super::{GRPC, Inbound, Outbound, PATH};
use crate::Values;
use crate::peer::Signed;
use crate::proto::{ExchangeResponse, exchange_response};

/// A server's answer to an exchange.
#[derive(Debug)]
pub struct Reply {
    /// The outcome and the server's version.
    pub header: exchange_response::Header,
    /// What was pulled.
    pub values: Values,
    /// From the arrival of its header to that of its last value.
    pub transfer: Duration,
}

/// An open `Exchanges` call.
struct ExchangeStream {
    requests: mpsc::UnboundedSender<Outbound>,
    answers: Inbound,
}

impl ExchangeStream {
    async fn next_reply(&mut self) -> Result<Reply, Status> {
        self.answers.resume().await?;
        read_reply(&mut self.answers).await
    }
}

/// The open calls to one server.
///
/// An exchange takes a stream for itself, and puts it back only once it has its whole answer. So one
/// that fails or is dropped takes its stream with it, and no other can read that answer.
#[derive(Default)]
pub(crate) struct StreamPool {
    idle: Mutex<Vec<ExchangeStream>>,
}

impl StreamPool {
    /// Makes one attempt. A `follower` goes out behind the request, and its answer is left for later.
    pub(crate) async fn exchange(
        self: &Arc<Self>,
        channel: Signed,
        request: Outbound,
        follower: Option<Outbound>,
    ) -> Result<(Reply, Option<UnreadReply>), Status> {
        let (has_follower, both) = (follower.is_some(), [Some(request), follower]);
        // If a send fails, the call has ended, and its answers say why.
        let send = |to: &mpsc::UnboundedSender<_>| {
            both.into_iter().flatten().for_each(|own| _ = to.send(own))
        };
        let idle = std::iter::from_fn(|| self.idle.lock().pop()).find(|l| !l.requests.is_closed());
        let mut stream = if let Some(stream) = idle {
            send(&stream.requests);
            stream
        } else {
            let (requests, mut inbox) = mpsc::unbounded_channel();
            send(&requests);
            let frames = stream::poll_fn(move |cx| inbox.poll_recv(cx)).flat_map(stream::iter);
            let body = Body::new(StreamBody::new(frames.map_ok(Frame::data)));
            ExchangeStream { requests, answers: open(channel, body).await? }
        };
        let reply = stream.next_reply().await?;
        if has_follower {
            return Ok((reply, Some(UnreadReply { stream, pool: self.clone() })));
        }
        self.idle.lock().push(stream);
        Ok((reply, None))
    }
}

/// An answer that is on its way. The kernel takes it in, so no thread has to wait for it.
pub struct UnreadReply {
    stream: ExchangeStream,
    pool: Arc<StreamPool>,
}

impl UnreadReply {
    /// `None` if the call fails. It is not retried, so ask in this way only for what can be done without.
    pub async fn read(mut self) -> Option<Reply> {
        const LONGEST: Duration = Duration::from_secs(60);
        let reply = tokio::time::timeout(LONGEST, self.stream.next_reply()).await.ok()?.ok()?;
        self.pool.idle.lock().push(self.stream);
        Some(reply)
    }
}

fn cut_short() -> Status {
    Status::unavailable("the reply was cut short")
}

async fn open(channel: Signed, body: Body) -> Result<Inbound, Status> {
    let request = Request::post(PATH).version(http::Version::HTTP_2);
    let request = request.header(CONTENT_TYPE, GRPC).header(TE, "trailers");
    let request = request.body(body).expect("the path and headers are valid");
    let response = channel.oneshot(request).await.map_err(|e| Status::from_error(e.into()))?;
    if let Some(refusal) = Status::from_header_map(response.headers()) {
        return Err(if refusal.code() == Code::Ok { cut_short() } else { refusal });
    }
    if response.status() != StatusCode::OK {
        let why = format!("it answered HTTP {}; check the address", response.status());
        let is_proxys = matches!(response.status().as_u16(), 429 | 502..=504);
        return Err(if is_proxys { Status::unavailable(why) } else { Status::unimplemented(why) });
    }
    Ok(Inbound::new(Body::new(response.into_body())))
}

pub(super) async fn read_reply(messages: &mut Inbound) -> Result<Reply, Status> {
    let (mut header, mut values, start) = (None, Values::default(), Instant::now());
    while let Some(answer) = messages.next::<ExchangeResponse>().await? {
        header = header.or(answer.header);
        values.add(answer.chunk.unwrap_or_default())?;
    }
    if !messages.has_seen_last() {
        let status = messages.status().ok_or_else(cut_short)?;
        if status.code() != Code::Ok {
            return Err(status);
        }
    }
    Ok(Reply { header: header.ok_or_else(cut_short)?, values, transfer: start.elapsed() })
}
