//! A meeting behind gRPC.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gradhive_rpc::proto::rendezvous_server::Rendezvous;
use gradhive_rpc::proto::{
    AllGatherRequest, AllGatherResponse, AttendRequest, AttendResponse, Cluster, PutRequest,
    PutResponse, Ticket, WaitRequest, WaitResponse,
};
use parking_lot::Mutex;
use tokio::sync::watch;
use tonic::{Request, Response, Status};

use crate::session::{Refusal, Session};

/// The longest that a call waits. It is a slot's heartbeat too.
pub(crate) const LONG_POLL: Duration = Duration::from_millis(500);

type Answer<T> = Result<Response<T>, Status>;

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::ComeAgain => Self::aborted("the last attempt is still ending"),
            Refusal::Ended(cause) => Self::failed_precondition(cause),
            Refusal::Invalid(why) => Self::invalid_argument(why),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Service {
    session: Arc<Mutex<Session>>,
    revision: watch::Sender<u64>,
}

impl Service {
    pub(crate) fn new(session: Session) -> Self {
        Self { session: Arc::new(Mutex::new(session)), revision: watch::Sender::new(0) }
    }

    /// Acts on the meeting, and wakes the calls that wait if it has changed for them.
    pub(crate) fn with<T>(&self, act: impl FnOnce(&mut Session, Instant) -> T) -> T {
        let mut session = self.session.lock();
        let outcome = act(&mut session, Instant::now());
        self.revision.send_if_modified(|known| {
            std::mem::replace(known, session.revision) != session.revision
        });
        outcome
    }

    async fn until<T>(
        &self,
        longest: Duration,
        mut look: impl FnMut(&mut Session, Instant) -> Result<Option<T>, Refusal>,
    ) -> Result<Option<T>, Refusal> {
        let (deadline, mut changes) =
            (tokio::time::Instant::now() + longest.min(LONG_POLL), self.revision.subscribe());
        loop {
            let found = self.with(&mut look)?;
            if found.is_some()
                || tokio::time::timeout_at(deadline, changes.changed()).await.is_err()
            {
                return Ok(found);
            }
        }
    }
}

/// tonic drops a call whose connection has closed, which tells of a death sooner than silence does.
struct OpenCall<'a> {
    service: &'a Service,
    slot: u64,
    call: Option<u64>,
}

impl Drop for OpenCall<'_> {
    fn drop(&mut self) {
        self.call.inspect(|&call| {
            self.service.with(|session, now| session.hang_up(self.slot, call, now))
        });
    }
}

#[tonic::async_trait]
impl Rendezvous for Service {
    async fn attend(&self, request: Request<AttendRequest>) -> Answer<AttendResponse> {
        let request = request.into_inner();
        let call = self.with(|session, now| session.attend(&request, now))?;
        let mut open_call = OpenCall { service: self, slot: request.slot, call: Some(call) };
        let is_news = |answer: &AttendResponse| {
            answer.stage != request.seen || answer.stage() == gradhive_rpc::proto::Stage::Over
        };
        let news = self
            .until(LONG_POLL, |session, _| Ok(Some(session.answer(&request)).filter(is_news)))
            .await?;
        open_call.call = None;
        Ok(news.unwrap_or_else(|| self.with(|session, _| session.answer(&request))).into())
    }

    async fn roll(&self, request: Request<Ticket>) -> Answer<Cluster> {
        Ok(self.with(|session, _| session.roll(request.get_ref()))?.into())
    }

    async fn all_gather(&self, request: Request<AllGatherRequest>) -> Answer<AllGatherResponse> {
        let values = self
            .until(LONG_POLL, |session, now| session.all_gather(request.get_ref(), now))
            .await?;
        Ok(AllGatherResponse { values: values.unwrap_or_default() }.into())
    }

    async fn put(&self, request: Request<PutRequest>) -> Answer<PutResponse> {
        let PutRequest { ticket, key, value } = request.into_inner();
        self.with(|session, _| session.put(&ticket.unwrap_or_default(), key, &value))?;
        Ok(PutResponse {}.into())
    }

    async fn wait(&self, request: Request<WaitRequest>) -> Answer<WaitResponse> {
        let WaitRequest { ticket, key, timeout_ms } = request.into_inner();
        let look = |session: &mut Session, _| session.get(&ticket.unwrap_or_default(), &key);
        Ok(WaitResponse { value: self.until(Duration::from_millis(timeout_ms), look).await? }
            .into())
    }
}
