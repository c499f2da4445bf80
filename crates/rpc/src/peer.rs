//! A channel to one process: calls have a deadline, retry with backoff, and give up by name.
//!
//! This is the only module that uses `backoff`, which is no longer maintained.

use std::error::Error as _;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use backoff::ExponentialBackoffBuilder;
use backoff::backoff::Backoff;
use gradhive_core::{Error, Holder, Result, Role, quoted};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tonic::metadata::MetadataValue;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};
use tower::ServiceExt;

use crate::listen::{CONNECTION_WINDOW_BYTES, FRAME_BYTES, STREAM_WINDOW_BYTES};
use crate::proto::{master_client, parameter_server_client, rendezvous_client};
use crate::{MAX_MESSAGE_BYTES, Socket, Token, root_cause};

/// A channel whose calls carry the job's token.
pub(crate) type Signed = InterceptedService<Channel, Token>;
/// A client of the master.
pub type MasterClient = master_client::MasterClient<Signed>;
/// A client of a master's rendezvous.
pub type RendezvousClient = rendezvous_client::RendezvousClient<Signed>;
/// A client of a server.
pub type ServerClient = parameter_server_client::ParameterServerClient<Signed>;

const BUSY_KEY: &str = "gradhive-busy";

/// Tells a caller to try again, for as long as it takes. Unlike other retries, these don't count towards
/// giving up, since the peer is there and will be free.
pub fn busy(why: impl Into<String>) -> Status {
    let mut status = Status::unavailable(why);
    status.metadata_mut().insert(BUSY_KEY, MetadataValue::from_static("1"));
    status
}

/// Why a call failed for good.
#[derive(Debug, thiserror::Error)]
pub enum CallError {
    /// The peer answered with an error.
    #[error("{peer} refused: {}", status.message())]
    Refused {
        /// Its role and address.
        peer: String,
        /// Its answer.
        status: Box<Status>,
    },
    /// Retries ran out.
    #[error(
        "gave up on {peer} after {waited:.0?}: {cause}; check that it runs, its address, and any --tls-dir"
    )]
    Unreachable {
        /// Its role and address.
        peer: String,
        /// Since the first attempt.
        waited: Duration,
        /// Of the last attempt.
        cause: String,
    },
}

impl CallError {
    /// The peer's own words, if it answered.
    pub fn message(&self) -> Option<&str> {
        match self {
            Self::Refused { status, .. } => Some(status.message()),
            Self::Unreachable { .. } => None,
        }
    }

    /// Whether a server said that it is out of memory. HTTP/2's own refusals have that code too.
    pub fn is_out_of_memory(&self) -> bool {
        matches!(self, Self::Refused { status, .. }
            if status.code() == Code::ResourceExhausted && std::error::Error::source(status).is_none())
    }

    /// The status code, if the peer answered.
    pub fn code(&self) -> Option<Code> {
        match self {
            Self::Refused { status, .. } => Some(status.code()),
            Self::Unreachable { .. } => None,
        }
    }
}

impl From<CallError> for Error {
    fn from(error: CallError) -> Self {
        match error.code() {
            Some(Code::Unauthenticated | Code::Unimplemented | Code::OutOfRange) => {
                Self::input(error)
            }
            _ => Self::failed(error),
        }
    }
}

/// Given the address in use, a better one and a client for it.
type Relocate<C> = Arc<dyn Fn(&str) -> Option<(String, C)> + Send + Sync>;

/// One process, reached through a client of type `C`. Must be made inside a tokio runtime.
#[derive(Clone)]
pub struct Peer<C> {
    role: Role,
    place: Arc<Mutex<(String, C)>>,
    link: Arc<Link>,
    relocate: Option<Relocate<C>>,
    /// How long a call is retried for.
    retry_for: Duration,
}

/// What all handles to one channel know of it.
#[derive(Default)]
struct Link {
    /// Since when every attempt has failed to reach the peer.
    failing_since: Mutex<Option<Instant>>,
    is_relocating: AtomicBool,
}

impl<C> Peer<C> {
    fn new(role: Role, addr: &str, client: C, retry_for: Duration) -> Self {
        let place = Mutex::new((addr.to_owned(), client)).into();
        Self { role, place, link: Arc::default(), relocate: None, retry_for }
    }
}

impl Peer<MasterClient> {
    /// The master at `addr`, whose calls are retried for `timeout`. A connection that is silent for a good
    /// part of that is replaced.
    pub fn master(addr: &str, token: &Token, timeout: Duration) -> Result<Self> {
        Ok(Self::new(Role::Master, addr, master_client(addr, token, timeout)?, timeout))
    }

    /// Asks `locate` where the master is whenever a call fails, since a new one may listen elsewhere.
    #[must_use]
    pub fn following(
        self,
        token: Token,
        locate: impl Fn() -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        let timeout = self.retry_for;
        let relocate = move |current: &str| {
            let addr = locate().filter(|addr| addr != current)?;
            master_client(&addr, &token, timeout).ok().map(|client| (addr, client))
        };
        Self { relocate: Some(Arc::new(relocate)), ..self }
    }
}

fn master_client(addr: &str, token: &Token, timeout: Duration) -> Result<MasterClient> {
    let client = master_client::MasterClient::with_interceptor(
        channel(addr, token, timeout)?,
        token.clone(),
    );
    Ok(client.max_decoding_message_size(MAX_MESSAGE_BYTES))
}

impl Peer<RendezvousClient> {
    /// The rendezvous at `addr`, with `timeout` as for [`Peer::master`].
    pub fn rendezvous(addr: &str, token: &Token, timeout: Duration) -> Result<Self> {
        let client =
            RendezvousClient::new(Signed::new(channel(addr, token, timeout)?, token.clone()));
        let client = client.max_decoding_message_size(MAX_MESSAGE_BYTES);
        Ok(Self::new(Role::Master, addr, client, timeout))
    }
}

impl Peer<ServerClient> {
    /// A server, or a worker's copy of the model, with `timeout` as for [`Peer::master`].
    pub fn holder(holder: &Holder, token: &Token, timeout: Duration) -> Result<Self> {
        Ok(Peer::signed(holder, token, timeout)?.generated())
    }
}

impl Peer<Signed> {
    pub(crate) fn signed(holder: &Holder, token: &Token, timeout: Duration) -> Result<Self> {
        let signed = Signed::new(channel(&holder.addr, token, timeout)?, token.clone());
        Ok(Self::new(holder.role, &holder.addr, signed, timeout))
    }

    /// The generated client, on the same channel.
    pub(crate) fn generated(&self) -> Peer<ServerClient> {
        let (addr, signed) = self.place.lock().clone();
        let peer = Peer::new(self.role, &addr, ServerClient::new(signed), self.retry_for);
        Peer { link: self.link.clone(), ..peer }
    }
}

impl<C: Clone + Send + 'static> Peer<C> {
    /// The same channel, with calls that are retried for another length of time.
    #[must_use]
    pub fn retried_for(&self, retry_for: Duration) -> Self {
        Self { retry_for, ..self.clone() }
    }

    /// For how long every attempt at a call has failed to reach it, if the last one did.
    pub fn failing_for(&self) -> Option<Duration> {
        self.link.failing_since.lock().map(|since| since.elapsed())
    }

    /// Where it was last looked for.
    pub fn addr(&self) -> String {
        self.place.lock().0.clone()
    }

    fn name(&self) -> String {
        format!("{} at {}", self.role, self.addr())
    }

    /// Looks for a better address. That reads the job's folder, which may be slow, so no call waits for it.
    fn begin_relocating(&self) {
        let Some(relocate) = self.relocate.clone() else { return };
        if self.link.is_relocating.swap(true, Relaxed) {
            return;
        }
        let (peer, runtime) = (self.clone(), tokio::runtime::Handle::current());
        std::thread::spawn(move || {
            let _context = runtime.enter();
            if let Some(moved) = relocate(&peer.addr()) {
                *peer.place.lock() = moved;
            }
            peer.link.is_relocating.store(false, Relaxed);
        });
    }

    fn note_attempt(&self, was_reached: bool) {
        let mut since = self.link.failing_since.lock();
        *since = (!was_reached).then(|| since.unwrap_or_else(Instant::now));
    }

    /// Makes a call that is safe to repeat. Each attempt may take up to `deadline`.
    pub async fn call<T, F>(
        &self,
        deadline: Duration,
        mut attempt: impl FnMut(C) -> F,
    ) -> Result<T, CallError>
    where
        F: Future<Output = Result<T, Status>>,
    {
        let start = Instant::now();
        let mut pauses = None;
        loop {
            let client = self.place.lock().1.clone();
            let outcome = tokio::time::timeout(deadline, attempt(client)).await;
            let refusal = outcome.as_ref().ok().and_then(|answer| answer.as_ref().err());
            let is_busy = refusal.is_some_and(|status| status.metadata().contains_key(BUSY_KEY));
            let was_reached =
                outcome.is_ok() && refusal.is_none_or(|status| status.source().is_none());
            self.note_attempt(was_reached);
            let cause = match outcome {
                Ok(Ok(answer)) => return Ok(answer),
                // It was made on this side, from a failure of the connection.
                Ok(Err(status)) if status.source().is_some() => root_cause(&status),
                Ok(Err(status)) if matches!(status.code(), Code::Unavailable | Code::Cancelled) => {
                    status.message().to_owned()
                }
                Ok(Err(status)) => {
                    return Err(CallError::Refused { peer: self.name(), status: status.into() });
                }
                Err(_) => format!("no answer in {deadline:.0?}"),
            };
            // It is retried all the same, since another job's pod may have taken the address.
            if pauses.is_none()
                && cause.to_lowercase().contains("certificate")
                && !self.retry_for.is_zero()
            {
                tracing::warn!("{} has other certificates ({cause}); check --tls-dir", self.name());
            }
            self.begin_relocating();
            // The time runs from the first failure, since this process may have been frozen during the attempt.
            let pauses = pauses.get_or_insert_with(|| {
                ExponentialBackoffBuilder::new()
                    .with_initial_interval(Duration::from_millis(10))
                    .with_max_interval(Duration::from_millis(250))
                    .with_max_elapsed_time(Some(self.retry_for))
                    .build()
            });
            if is_busy {
                pauses.start_time = Instant::now();
            }
            let Some(pause) = pauses.next_backoff() else {
                return Err(CallError::Unreachable {
                    peer: self.name(),
                    waited: start.elapsed(),
                    cause,
                });
            };
            tracing::debug!(peer = self.name(), cause, "retrying a call");
            tokio::time::sleep(pause).await;
        }
    }
}

fn channel(addr: &str, token: &Token, timeout: Duration) -> Result<Channel> {
    // Packets may be dropped with no word of it. Two of these leave time for a new connection.
    let keep_alive = (timeout / 4).clamp(Duration::from_secs(1), Duration::from_secs(5));
    let scheme = if token.tls.is_some() { "https" } else { "http" };
    let endpoint = Endpoint::from_shared(format!("{scheme}://{addr}")).ok();
    let endpoint = endpoint.filter(|e| e.uri().port().is_some() && e.uri().path() == "/");
    let endpoint =
        endpoint.ok_or_else(|| Error::input(format!("{} is not host:port", quoted(addr))))?;
    let endpoint = match &token.tls {
        Some(tls) => tls.secure_client(endpoint)?,
        None => endpoint,
    };
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(Duration::from_secs(5)));
    let token = token.clone();
    let connector =
        tcp.map_response(move |tcp| TokioIo::new(Socket::new(tcp.into_inner(), &token)));
    Ok(endpoint
        .http2_keep_alive_interval(keep_alive)
        .keep_alive_timeout(keep_alive)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .connect_with_connector_lazy(connector))
}
