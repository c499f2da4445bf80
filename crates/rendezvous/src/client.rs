//! What a copy can do at its meeting.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use gradhive_core::quoted;
use gradhive_core::settings::Span;
use gradhive_rpc::proto::{AllGatherRequest, PutRequest, Ticket, WaitRequest};
use gradhive_rpc::{Peer, RendezvousClient, Tls, Token};
use tokio::runtime::Runtime;
use tonic::{Response, Status};

use crate::attendance::Attendance;
use crate::kv_store::MAX_BYTES;
use crate::variables::{PASS_VARIABLE, Pass, TOKEN_VARIABLE};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// Of one call, which may carry 128 MiB.
const DEADLINE: Duration = Duration::from_secs(60);

/// What went wrong, naming the copy at fault if there is one.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub(crate) String);

impl Error {
    pub(crate) fn of(cause: impl std::fmt::Display) -> Self {
        Self(cause.to_string())
    }
}

/// Who takes part in a barrier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Group {
    /// The chiefs and workers.
    Workers,
    /// The helpers too.
    Everyone,
}

/// One copy of the program.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Member {
    /// Such as `chief`, `worker`, `ps` or `evaluator`.
    pub role: String,
    /// Its number within that role.
    pub index: u32,
    /// Its number among the chiefs and workers, chiefs first. A helper has none.
    pub rank: Option<u32>,
    /// Where the others reach it.
    pub host: String,
    /// Reserved for it to listen on.
    pub port: u16,
}

/// Asked between calls. True makes a wait give up.
pub(crate) type Interrupt = Arc<dyn Fn() -> bool + Send + Sync>;

/// A copy's link to the others. A timeout of `None` is 30 minutes.
pub struct Rendezvous {
    peer: Peer<RendezvousClient>,
    ticket: Ticket,
    members: Vec<Member>,
    pub(crate) interrupt: Interrupt,
    pub(crate) attendance: Option<Attendance>,
    pub(crate) runtime: Arc<Runtime>,
    /// The process that has the runtime's threads.
    pid: u32,
}

pub(crate) fn runtime() -> Result<Runtime, Error> {
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()
        .map_err(Error::of)
}

impl Rendezvous {
    /// The meeting of the `gradhive run` or `gradhive join` that started this process.
    pub fn current() -> Result<Self, Error> {
        let [pass, secret] = [PASS_VARIABLE, TOKEN_VARIABLE].map(|name| std::env::var(name).ok());
        let (pass, secret) = pass.and_then(|pass| serde_json::from_str(&pass).ok()).zip(secret).ok_or_else(|| {
            Error::of("this process is at no meeting; start it with `gradhive run` or `gradhive join`, or have it join one itself")
        })?;
        Self::connect(&pass, &secret, runtime()?)
    }

    pub(crate) fn connect(pass: &Pass, secret: &str, runtime: Runtime) -> Result<Self, Error> {
        let connect = || {
            let token =
                Token::new(secret)?.with_tls(pass.tls_dir.as_deref().map(Tls::read).transpose()?);
            let _context = runtime.enter();
            Peer::rendezvous(
                &pass.addr,
                &token,
                Duration::try_from_secs_f64(pass.silence_s).unwrap_or_default(),
            )
        };
        let (peer, ticket) = (
            connect().map_err(Error::of)?,
            Ticket { meeting: pass.meeting, attempt: pass.attempt, copy: pass.copy },
        );
        let mut link = Self {
            peer,
            ticket,
            members: Vec::new(),
            interrupt: Arc::new(|| false),
            attendance: None,
            runtime: runtime.into(),
            pid: std::process::id(),
        };
        let copies = link.call(|mut client| async move { client.roll(ticket).await })?.copies;
        link.members.extend(copies.into_iter().map(|copy| Member {
            role: copy.role,
            index: copy.index,
            rank: copy.rank,
            host: copy.host,
            port: copy.port as u16,
        }));
        Ok(link)
    }

    /// Makes every wait give up once `is_interrupted` says so.
    #[doc(hidden)]
    #[must_use]
    pub fn interrupted_by(
        mut self,
        is_interrupted: impl Fn() -> bool + Send + Sync + 'static,
    ) -> Self {
        self.interrupt = Arc::new(is_interrupted);
        self
    }

    /// This copy.
    pub fn me(&self) -> &Member {
        &self.members[self.ticket.copy as usize]
    }

    /// All copies: those with a rank in its order, and then the helpers by role and index.
    pub fn members(&self) -> &[Member] {
        &self.members
    }

    /// How often `--max-restarts` has started the copies again.
    pub fn attempt(&self) -> u32 {
        self.ticket.attempt
    }

    /// Waits until all of `group` have called it with this `name`. If one doesn't, the job fails.
    pub fn barrier(
        &self,
        group: Group,
        name: &str,
        timeout: Option<Duration>,
    ) -> Result<(), Error> {
        self.all_gather(group, name, &[], timeout).map(drop)
    }

    /// A barrier that gives each copy's `value`, in the order of [`Self::members`].
    pub fn all_gather(
        &self,
        group: Group,
        name: &str,
        value: &[u8],
        timeout: Option<Duration>,
    ) -> Result<Vec<Vec<u8>>, Error> {
        let mut request = AllGatherRequest {
            ticket: Some(self.ticket),
            call: crate::random_id(),
            name: name.to_owned(),
            everyone: group == Group::Everyone,
            value: sendable(value)?,
            timeout_ms: millis(timeout.unwrap_or(DEFAULT_TIMEOUT)),
        };
        loop {
            let attempt = |mut client: RendezvousClient| {
                let request = request.clone();
                async move { client.all_gather(request).await }
            };
            let values = self.call(attempt)?.values;
            if !values.is_empty() {
                return Ok(values.into_iter().map(Vec::from).collect());
            }
            // The meeting has it now.
            request.value = Bytes::new();
        }
    }

    /// Stores `value` for all copies of this attempt, in place of any earlier one.
    pub fn put(&self, key: &str, value: &[u8]) -> Result<(), Error> {
        let request =
            PutRequest { ticket: Some(self.ticket), key: key.to_owned(), value: sendable(value)? };
        let attempt = |mut client: RendezvousClient| {
            let request = request.clone();
            async move { client.put(request).await }
        };
        self.call(attempt).map(drop)
    }

    /// The value of `key`, once a copy has put it. A timeout fails this call alone.
    pub fn wait(&self, key: &str, timeout: Option<Duration>) -> Result<Vec<u8>, Error> {
        let (start, timeout) = (Instant::now(), timeout.unwrap_or(DEFAULT_TIMEOUT));
        loop {
            let timeout_ms = millis(timeout.saturating_sub(start.elapsed()));
            let attempt = |mut client: RendezvousClient| {
                let request =
                    WaitRequest { ticket: Some(self.ticket), key: key.to_owned(), timeout_ms };
                async move { client.wait(request).await }
            };
            match self.call(attempt)?.value {
                Some(value) => return Ok(value.into()),
                None if timeout_ms == 0 => {
                    return Err(Error(format!("no copy put {} in {}", quoted(key), Span(timeout))));
                }
                None => {}
            }
        }
    }

    pub(crate) fn check_process(&self) -> Result<(), Error> {
        (self.pid == std::process::id()).then_some(()).ok_or_else(|| {
            Error::of("a forked process can't use its parent's link; under `gradhive run` or `join`, call `current()` again there")
        })
    }

    fn call<T, F: Future<Output = Result<Response<T>, Status>>>(
        &self,
        attempt: impl FnMut(RendezvousClient) -> F,
    ) -> Result<T, Error> {
        self.check_process()?;
        if (self.interrupt)() {
            return Err(Error::of("interrupted"));
        }
        let ended = async {
            match &self.attendance {
                Some(attendance) => attendance
                    .outcome()
                    .await
                    .map_or_else(|error| error.message, |()| "every worker succeeded".to_owned()),
                None => std::future::pending().await,
            }
        };
        self.runtime.block_on(async {
            tokio::select! {
                biased;
                answer = self.peer.call(DEADLINE, attempt) => {
                    answer.map(Response::into_inner).map_err(|error| error.message().map_or_else(|| Error::of(&error), Error::of))
                }
                cause = ended => Err(Error(format!("the job has ended: {cause}"))),
            }
        })
    }
}

fn sendable(value: &[u8]) -> Result<Bytes, Error> {
    (value.len() <= MAX_BYTES).then(|| Bytes::copy_from_slice(value)).ok_or_else(|| {
        Error(format!("this value is past {} MiB; pass large values in files", MAX_BYTES >> 20))
    })
}

fn millis(span: Duration) -> u64 {
    span.as_millis().try_into().unwrap_or(u64::MAX)
}
