//! Why a request gets no prediction, in HTTP's terms and in gRPC's.

use std::fmt::Display;

use gradhive_data::request::BadRequest;
use http::StatusCode;
use tonic::{Code, Status};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Refusal {
    pub status: StatusCode,
    /// The cause and the remedy.
    pub message: String,
}

impl Refusal {
    pub(crate) fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: message.to_string() }
    }

    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    /// Another try may do better, later or on another server.
    pub(crate) fn unavailable(message: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    pub(crate) fn compressed() -> Self {
        Self::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "the body is compressed; send it as it is")
    }

    pub(crate) fn overloaded() -> Self {
        let message =
            "the server has too many requests; try again shortly, or run more workers or servers";
        Self::new(StatusCode::TOO_MANY_REQUESTS, message)
    }

    /// A plugin's paths and lines of code are for the server's log, and not for its clients.
    pub(crate) fn without_traceback(self) -> Self {
        let Some((head, rest)) = self.message.split_once("\nTraceback (most recent call last):\n")
        else {
            return self;
        };
        let exception = rest.lines().skip_while(|line| line.starts_with(' '));
        Self::new(self.status, format!("{head}: {}", Vec::from_iter(exception).join("\n")))
    }

    pub(crate) fn is_retryable(&self) -> bool {
        matches!(self.status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE)
    }
}

impl From<BadRequest> for Refusal {
    fn from(bad: BadRequest) -> Self {
        match bad {
            BadRequest::Invalid(why) => Self::invalid(why),
            BadRequest::TooLarge(why) => Self::new(StatusCode::PAYLOAD_TOO_LARGE, why),
        }
    }
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        let code = match refusal.status {
            StatusCode::UNAUTHORIZED => Code::Unauthenticated,
            StatusCode::FORBIDDEN => Code::PermissionDenied,
            StatusCode::NOT_FOUND => Code::NotFound,
            StatusCode::REQUEST_TIMEOUT => Code::DeadlineExceeded,
            StatusCode::TOO_MANY_REQUESTS => Code::ResourceExhausted,
            StatusCode::SERVICE_UNAVAILABLE => Code::Unavailable,
            StatusCode::NOT_IMPLEMENTED => Code::Unimplemented,
            status if status.is_client_error() => Code::InvalidArgument,
            _ => Code::Internal,
        };
        Self::new(code, refusal.message)
    }
}
