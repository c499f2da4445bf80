//! The bodies of requests and replies. Clients set the pace of both, so the large ones share one allowance of memory.

use std::sync::Arc;

use bytes::Bytes;
use gradhive_core::settings::Span;
use http::StatusCode;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::options::Options;
use crate::refusal::Refusal;

/// The allowance is this many times `--max-body-bytes`, and no less than the next.
const LARGEST_BODIES: usize = 8;
const LEAST_ALLOWANCE_BYTES: usize = 128 << 20;
/// A body up to this size needs none of it, so that large ones can't crowd it out.
const SMALL_BYTES: usize = 128 << 10;

pub(crate) struct Bodies {
    allowance: Arc<Semaphore>,
    allowance_bytes: usize,
    timeout: Span,
}

/// Bytes that give their part of the allowance back when they are dropped.
#[derive(Default)]
struct Counted {
    bytes: Vec<u8>,
    permits: Option<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Bodies {
    pub(crate) fn new(options: &Options) -> Self {
        let allowance_bytes = LEAST_ALLOWANCE_BYTES.max(LARGEST_BODIES * options.max_body_bytes);
        Self {
            allowance: Semaphore::new(allowance_bytes).into(),
            allowance_bytes,
            timeout: options.client_timeout,
        }
    }

    /// Counts the last `added` bytes of `body`.
    fn count(&self, body: &mut Counted, added: usize) -> Result<(), Refusal> {
        if body.bytes.len() > SMALL_BYTES {
            let more = self
                .allowance
                .clone()
                .try_acquire_many_owned(added as u32)
                .map_err(|_| Refusal::overloaded())?;
            match &mut body.permits {
                Some(permits) => permits.merge(more),
                None => body.permits = Some(more),
            }
        }
        Ok(())
    }

    /// Reads a request's whole body, of up to `most` bytes.
    pub(crate) async fn read(&self, body: &mut Incoming, most: usize) -> Result<Bytes, Refusal> {
        let too_large = || {
            let why = format!(
                "the body has more than {most} bytes; send fewer records, or raise --max-body-bytes"
            );
            Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, why)
        };
        if body.size_hint().lower() > most as u64 {
            return Err(too_large());
        }
        let reading = async {
            // Memory is taken as the bytes come, and not as they are promised.
            let mut whole = Counted::default();
            while let Some(frame) = body.frame().await {
                let frame = frame
                    .map_err(|error| Refusal::invalid(format!("the body broke off: {error}")))?;
                let Ok(piece) = frame.into_data() else { continue };
                if whole.bytes.len() + piece.len() > most {
                    return Err(too_large());
                }
                whole.bytes.extend_from_slice(&piece);
                self.count(&mut whole, piece.len())?;
            }
            Ok(Bytes::from_owner(whole))
        };
        timeout(self.timeout.0, reading).await.unwrap_or_else(|_| {
            let why = format!(
                "the body took more than {}; send it faster, or raise --client-timeout",
                self.timeout
            );
            Err(Refusal::new(StatusCode::REQUEST_TIMEOUT, why))
        })
    }

    /// Throws away the rest of a body, in the background. Most clients read no reply until they have sent it all.
    pub(crate) fn discard(&self, mut body: Incoming) {
        if !body.is_end_stream() {
            tokio::spawn(timeout(self.timeout.0, async move {
                while let Some(Ok(_)) = body.frame().await {}
            }));
        }
    }

    /// A reply's body, which counts until its client has taken it.
    pub(crate) fn hold(&self, bytes: Vec<u8>) -> Result<Bytes, Refusal> {
        let (len, mut body) = (bytes.len(), Counted { bytes, permits: None });
        if len > self.allowance_bytes {
            let why = format!(
                "the reply would have more than {} bytes; send fewer records",
                self.allowance_bytes
            );
            return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, why));
        }
        self.count(&mut body, len).map(|()| Bytes::from_owner(body))
    }
}
