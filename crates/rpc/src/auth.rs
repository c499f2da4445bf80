//! The job's token and the protocol version, which every call carries.

use std::sync::Arc;

use aws_lc_rs::hmac;
use gradhive_core::{Error, Result};
use subtle::ConstantTimeEq;
use tonic::metadata::{AsciiMetadataValue, MetadataValue};
use tonic::service::Interceptor;
use tonic::{Request, Status};

use crate::Tls;

const PROTOCOL_KEY: &str = "gradhive-protocol";
/// Processes work together only if this is equal. Raise it whenever a process of the last release
/// would misread a call, the settings or the schema, even by passing over a new field.
pub const PROTOCOL_VERSION: &str = "6";
const TOKEN_KEY: &str = "authorization";

/// A job's secret, with its certificates if it has any. As an interceptor, it signs outgoing calls.
#[derive(Clone)]
pub struct Token {
    header: AsciiMetadataValue,
    pub(crate) tls: Option<Arc<Tls>>,
}

impl Token {
    /// Refuses text that can't travel in a header.
    pub fn new(secret: &str) -> Result<Self> {
        let printable = !secret.is_empty() && secret.bytes().all(|byte| byte.is_ascii_graphic());
        let value = format!("Bearer {secret}").parse().ok().filter(|_| printable);
        let mut value: AsciiMetadataValue = value.ok_or_else(|| {
            Error::input(
                "the job's token must be printable ASCII with no spaces; check GRADHIVE_TOKEN",
            )
        })?;
        value.set_sensitive(true);
        Ok(Self { header: value, tls: None })
    }

    /// With `tls`, every connection that is made or accepted with it is encrypted.
    #[must_use]
    pub fn with_tls(self, tls: Option<Tls>) -> Self {
        Self { tls: tls.map(Arc::new), ..self }
    }

    /// Whether the value of an `Authorization` header holds the secret.
    pub fn is_in_header(&self, value: &[u8]) -> bool {
        value.ct_eq(self.header.as_bytes()).into()
    }

    /// Follows from the secret, and opens only the job's page. So it may go in an address.
    pub fn for_viewing(&self) -> String {
        let key = hmac::Key::new(hmac::HMAC_SHA256, self.header.as_bytes());
        let tag = hmac::sign(&key, b"gradhive page");
        tag.as_ref()[..16].iter().map(|byte| format!("{byte:02x}")).collect()
    }

    /// Whether `given` is the secret, or what [`Self::for_viewing`] gives.
    pub fn lets_view(&self, given: &str) -> bool {
        let is_secret = format!("Bearer {given}").as_bytes().ct_eq(self.header.as_bytes());
        (is_secret | given.as_bytes().ct_eq(self.for_viewing().as_bytes())).into()
    }
}

impl Interceptor for Token {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert(TOKEN_KEY, self.header.clone());
        request.metadata_mut().insert(PROTOCOL_KEY, MetadataValue::from_static(PROTOCOL_VERSION));
        Ok(request)
    }
}

/// Refuses incoming calls that lack the token, or speak another version.
#[derive(Clone)]
pub struct Guard(pub Token);

impl Interceptor for Guard {
    fn call(&mut self, request: Request<()>) -> Result<Request<()>, Status> {
        let given = |key| request.metadata().get(key).map_or(&[][..], |value| value.as_bytes());
        if !self.0.is_in_header(given(TOKEN_KEY)) {
            return Err(Status::unauthenticated(
                "the token is not this job's; give every process the same GRADHIVE_TOKEN, or the same --job-dir and any S3 keys",
            ));
        }
        check_protocol(given(PROTOCOL_KEY))
            .map_err(|error| Status::unimplemented(error.message))?;
        Ok(request)
    }
}

/// Refuses a caller whose protocol version is not this process's.
pub fn check_protocol(callers: &[u8]) -> Result<()> {
    if callers == PROTOCOL_VERSION.as_bytes() {
        return Ok(());
    }
    Err(Error::input(format!(
        "the caller speaks protocol {}, but this process speaks {PROTOCOL_VERSION}; \
         rebuild your plugin, and run every role from one release of gradhive",
        callers.escape_ascii()
    )))
}
