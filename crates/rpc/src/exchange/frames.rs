//! gRPC messages of a header (field 1) or a [`Chunk`] (field 2), to and from HTTP/2 frames.

use std::iter::Peekable;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use bytes_utils::SegmentedBuf;
use futures_util::{TryStreamExt, stream};
use http::HeaderMap;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use prost::Message;
use prost::encoding::{self, WireType};
use tonic::Status;
use tonic::body::Body;

use crate::proto::{Chunk, ExchangeRequest, ExchangeResponse};
use crate::{CHUNK_BYTES, MAX_MESSAGE_BYTES};

/// Before each message: whether it is compressed, and its length.
const PREFIX_BYTES: usize = 5;
/// A frame costs a system call, which is more than copying this much.
const COPIED_BYTES: usize = 32 << 10;
const HEADER_FIELD: u32 = 1;
const CHUNK_FIELD: u32 = 2;
const LAST_FIELD: u32 = 3;
const INT8_BLOCKS_FIELD: u32 = 4;
const INT8_WIDTH_FIELD: u32 = 5;

/// A field of a [`Chunk`], and as much of its bytes as goes in one message.
struct Piece {
    field: u32,
    bytes: Bytes,
    /// Only with int8 blocks.
    int8_width: Option<u32>,
}

/// The frames of one request or answer. A chunk is asked for when there is room for the one before.
pub struct Outbound {
    pieces: Peekable<Box<dyn Iterator<Item = Result<Piece, Status>> + Send>>,
    /// The framing, and small chunks.
    copied: BytesMut,
    /// What follows `copied`.
    shared: Option<Bytes>,
}

impl Outbound {
    /// The caller must stop at the first error.
    pub fn new(
        header: &impl Message,
        chunks: impl Iterator<Item = Result<Chunk, Status>> + Send + 'static,
    ) -> Self {
        let pieces =
            (Box::new(chunks.flat_map(pieces)) as Box<dyn Iterator<Item = _> + Send>).peekable();
        let mut this = Self { pieces, copied: BytesMut::with_capacity(256), shared: None };
        this.begin_message(encoding::message::encoded_len(HEADER_FIELD, header));
        encoding::message::encode(HEADER_FIELD, header, &mut this.copied);
        this
    }

    /// As a request's whole body.
    pub fn into_body(self) -> Body {
        Body::new(StreamBody::new(stream::iter(self).map_ok(Frame::data)))
    }

    /// `last` is written first, since after a shared piece it would need a frame of its own.
    fn begin_message(&mut self, len: usize) {
        let is_last = self.pieces.peek().is_none();
        self.copied.put_u8(0);
        self.copied.put_u32((encoding::bool::encoded_len(LAST_FIELD, &is_last) + len) as u32);
        encoding::bool::encode(LAST_FIELD, &is_last, &mut self.copied);
    }

    fn begin_field(&mut self, field: u32, len: usize) {
        encoding::encode_key(field, WireType::LengthDelimited, &mut self.copied);
        encoding::encode_varint(len as u64, &mut self.copied);
    }

    fn add(&mut self, Piece { field, bytes, int8_width }: Piece) {
        let width_len = |width| encoding::uint32::encoded_len(INT8_WIDTH_FIELD, &width);
        let chunk_len = int8_width.map_or(0, width_len) + field_len(field, bytes.len());
        self.begin_message(field_len(CHUNK_FIELD, chunk_len));
        self.begin_field(CHUNK_FIELD, chunk_len);
        if let Some(width) = int8_width {
            encoding::uint32::encode(INT8_WIDTH_FIELD, &width, &mut self.copied);
        }
        self.begin_field(field, bytes.len());
        if bytes.len() <= COPIED_BYTES {
            self.copied.extend_from_slice(&bytes);
        } else {
            self.shared = Some(bytes);
        }
    }
}

impl Iterator for Outbound {
    type Item = Result<Bytes, Status>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.shared.is_none()
            && self.copied.len() < CHUNK_BYTES
            && let Some(Ok(piece)) = self.pieces.next_if(Result::is_ok)
        {
            self.add(piece);
        }
        if !self.copied.is_empty() {
            return Some(Ok(self.copied.split().freeze()));
        }
        self.shared.take().map(Ok).or_else(|| self.pieces.next()?.err().map(Err))
    }
}

fn pieces(chunk: Result<Chunk, Status>) -> impl Iterator<Item = Result<Piece, Status>> {
    let (Chunk { ids, values, bf16_values, int8_blocks, int8_width }, error) = match chunk {
        Ok(chunk) => (chunk, None),
        Err(status) => (Chunk::default(), Some(Err(status))),
    };
    let cut = move |(field, bytes): (u32, Bytes)| {
        let int8_width = (field == INT8_BLOCKS_FIELD).then_some(int8_width);
        // Each message must hold whole blocks.
        let unit = int8_width.map_or(1, |width| width as usize + 1);
        let len = (CHUNK_BYTES / unit).max(1) * unit;
        (0..bytes.len()).step_by(len).map(move |at| {
            Ok(Piece { field, bytes: bytes.slice(at..bytes.len().min(at + len)), int8_width })
        })
    };
    (1..).zip([ids, values, bf16_values, int8_blocks]).flat_map(cut).chain(error)
}

fn field_len(field: u32, len: usize) -> usize {
    encoding::key_len(field) + encoding::encoded_len_varint(len as u64) + len
}

/// A message of a request or of an answer.
pub trait Part: Message + Default {
    /// Whether it ends that.
    fn is_last(&self) -> bool;
}

impl Part for ExchangeRequest {
    fn is_last(&self) -> bool {
        self.last
    }
}

impl Part for ExchangeResponse {
    fn is_last(&self) -> bool {
        self.last
    }
}

/// The messages of a body. A field that arrived in one frame shares that frame's memory.
pub struct Inbound {
    body: Body,
    received: SegmentedBuf<Bytes>,
    trailers: HeaderMap,
    has_seen_last: bool,
}

impl Inbound {
    /// Reads nothing yet.
    pub fn new(body: Body) -> Self {
        Self {
            body,
            received: SegmentedBuf::new(),
            trailers: HeaderMap::new(),
            has_seen_last: false,
        }
    }

    /// `None` after the last of a request or answer, or at the body's end.
    pub async fn next<M: Part>(&mut self) -> Result<Option<M>, Status> {
        if self.has_seen_last || !self.fill(1).await? {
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
        let message = message.map_err(|error| Status::invalid_argument(error.to_string()))?;
        self.has_seen_last = message.is_last();
        Ok(Some(message))
    }

    /// Waits for another request or answer to begin. False if the body ends instead.
    pub(super) async fn resume(&mut self) -> Result<bool, Status> {
        self.has_seen_last = false;
        self.fill(1).await
    }

    pub(super) fn has_seen_last(&self) -> bool {
        self.has_seen_last
    }

    /// How the call ended.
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
