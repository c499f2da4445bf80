//! gRPC messages of a header (field 1) or a [`Chunk`] (field 2), to and from HTTP/2 frames.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use bytes_utils::SegmentedBuf;
use http::HeaderMap;
use http_body::Frame;
use http_body_util::BodyExt;
use prost::Message;
use prost::encoding::{self, WireType};
use tonic::Status;
use tonic::body::Body;

use crate::proto::Chunk;
use crate::{CHUNK_BYTES, MAX_MESSAGE_BYTES};

/// Before each message: whether it is compressed, and its length.
const PREFIX_BYTES: usize = 5;
/// A frame costs a system call, which is more than copying this much.
const COPIED_BYTES: usize = 32 << 10;
const HEADER_FIELD: u32 = 1;
const CHUNK_FIELD: u32 = 2;

type Chunks = Box<dyn Iterator<Item = Result<Chunk, Status>> + Send>;

/// The body of a request or of a response. A chunk is asked for when there is room to send it.
pub struct Outbound {
    /// Absent once they have ended.
    chunks: Option<Chunks>,
    ready: VecDeque<Bytes>,
    /// What follows `ready`: the framing, and small chunks.
    copied: BytesMut,
    /// Ends a response.
    status: Option<Status>,
}

impl Outbound {
    /// A request's.
    pub fn request(header: &impl Message, chunks: Vec<Chunk>) -> Self {
        Self { status: None, ..Self::response(header, chunks.into_iter().map(Ok)) }
    }

    /// A response's. It ends at the first error, with that status.
    pub fn response(
        header: &impl Message,
        chunks: impl Iterator<Item = Result<Chunk, Status>> + Send + 'static,
    ) -> Self {
        let mut copied = BytesMut::with_capacity(256);
        put_prefix(encoding::message::encoded_len(HEADER_FIELD, header), &mut copied);
        encoding::message::encode(HEADER_FIELD, header, &mut copied);
        let (chunks, status) = (Some(Box::new(chunks) as Chunks), Some(Status::ok("")));
        Self { chunks, ready: VecDeque::new(), copied, status }
    }

    /// Each message has one field, so that it ends with that field's bytes.
    fn add(&mut self, Chunk { ids, values, bf16_values }: Chunk) {
        for (field, mut rest) in (1..).zip([ids, values, bf16_values]) {
            while !rest.is_empty() {
                let bytes = rest.split_to(rest.len().min(CHUNK_BYTES));
                let chunk_len = field_len(field, bytes.len());
                put_prefix(field_len(CHUNK_FIELD, chunk_len), &mut self.copied);
                for (field, len) in [(CHUNK_FIELD, chunk_len), (field, bytes.len())] {
                    encoding::encode_key(field, WireType::LengthDelimited, &mut self.copied);
                    encoding::encode_varint(len as u64, &mut self.copied);
                }
                if bytes.len() <= COPIED_BYTES {
                    self.copied.extend_from_slice(&bytes);
                } else {
                    self.ready.extend([self.copied.split().freeze(), bytes]);
                }
            }
        }
    }

    fn next_frame(&mut self) -> Option<Frame<Bytes>> {
        while self.ready.is_empty()
            && self.copied.len() < CHUNK_BYTES
            && let Some(chunks) = &mut self.chunks
        {
            match chunks.next() {
                Some(Ok(chunk)) => self.add(chunk),
                Some(Err(status)) => (self.chunks, self.status) = (None, Some(status)),
                None => self.chunks = None,
            }
        }
        let bytes = self.ready.pop_front().unwrap_or_else(|| self.copied.split().freeze());
        if !bytes.is_empty() {
            return Some(Frame::data(bytes));
        }
        let mut trailers = HeaderMap::new();
        self.status.take()?.add_header(&mut trailers).ok()?;
        Some(Frame::trailers(trailers))
    }
}

fn put_prefix(len: usize, out: &mut BytesMut) {
    out.put_u8(0);
    out.put_u32(len as u32);
}

fn field_len(field: u32, len: usize) -> usize {
    encoding::key_len(field) + encoding::encoded_len_varint(len as u64) + len
}

impl http_body::Body for Outbound {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Ready(self.next_frame().map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        let is_dry = self.chunks.as_ref().is_none_or(|chunks| chunks.size_hint().1 == Some(0));
        is_dry && self.ready.is_empty() && self.copied.is_empty() && self.status.is_none()
    }
}

/// The messages of a body. A field that arrived in one frame shares that frame's memory.
pub struct Inbound {
    body: Body,
    received: SegmentedBuf<Bytes>,
    trailers: HeaderMap,
}

impl Inbound {
    /// Reads nothing yet.
    pub fn new(body: Body) -> Self {
        Self { body, received: SegmentedBuf::new(), trailers: HeaderMap::new() }
    }

    /// `None` after the last.
    pub async fn next<M: Message + Default>(&mut self) -> Result<Option<M>, Status> {
        if !self.fill(1).await? {
            return Ok(None);
        }
        self.require(PREFIX_BYTES).await?;
        if self.received.get_u8() != 0 {
            return Err(Status::unimplemented("a message is compressed; send it as it is"));
        }
        let len = self.received.get_u32() as usize;
        if len > MAX_MESSAGE_BYTES {
            return Err(Status::out_of_range(format!("a message has {len} bytes; send chunks")));
        }
        self.require(len).await?;
        let message = M::decode((&mut self.received).take(len));
        message.map(Some).map_err(|error| Status::invalid_argument(error.to_string()))
    }

    /// How a response ended.
    pub(super) fn status(&self) -> Option<Status> {
        Status::from_header_map(&self.trailers)
    }

    async fn require(&mut self, len: usize) -> Result<(), Status> {
        let is_filled = self.fill(len).await?;
        is_filled.then_some(()).ok_or_else(|| Status::unavailable("a message was cut short"))
    }

    /// False if the body ends first.
    async fn fill(&mut self, len: usize) -> Result<bool, Status> {
        while self.received.remaining() < len {
            let Some(frame) = self.body.frame().await else { return Ok(false) };
            match frame?.into_data() {
                Ok(bytes) => self.received.push(bytes),
                Err(frame) => self.trailers = frame.into_trailers().unwrap_or_default(),
            }
        }
        Ok(true)
    }
}
