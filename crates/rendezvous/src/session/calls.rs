//! What a copy may ask of its meeting.

use std::time::{Duration, Instant};

use bytes::Bytes;
use gradhive_core::quoted;
use gradhive_rpc::proto::{AllGatherRequest, Cluster, Copy, Stage, Ticket};

use super::{Refusal, Session};
use crate::barrier::{Arrival, Clash};
use crate::terms::name_of;

/// Stands in for a timeout that would overflow the clock.
const FOR_EVER: Duration = Duration::from_secs(10 * 365 * 86_400);

pub(super) fn barrier_called(name: &str) -> String {
    if name.is_empty() { "the barrier".to_owned() } else { format!("the barrier {}", quoted(name)) }
}

impl Session {
    fn holder(&self, ticket: &Ticket) -> Result<&Copy, Refusal> {
        let is_current = (ticket.meeting, ticket.attempt) == (self.id, self.attempt.number);
        let copy = self.attempt.copies.get(ticket.copy as usize).filter(|_| is_current);
        copy.ok_or_else(|| {
            Refusal::Ended("this process belongs to an attempt that has ended".into())
        })
    }

    /// Helpers may go on for a while after the workers have succeeded.
    fn check_alive(&self) -> Result<(), Refusal> {
        match &self.attempt.verdict {
            Some(verdict) if verdict.exit_code != 0 || self.stage == Stage::Over => {
                Err(self.ended())
            }
            _ => Ok(()),
        }
    }

    fn ended(&self) -> Refusal {
        let cause = self.attempt.verdict.as_ref().map_or("", |verdict| &verdict.cause);
        Refusal::Ended(format!("the job has ended: {cause}"))
    }

    pub(crate) fn roll(&self, ticket: &Ticket) -> Result<Cluster, Refusal> {
        self.holder(ticket).map(|_| self.cluster())
    }

    pub(crate) fn put(
        &mut self,
        ticket: &Ticket,
        key: String,
        value: &[u8],
    ) -> Result<(), Refusal> {
        self.holder(ticket).and(self.check_alive())?;
        self.revision += 1;
        self.attempt.store.put(key, value).map_err(Refusal::Invalid)
    }

    pub(crate) fn get(&self, ticket: &Ticket, key: &str) -> Result<Option<Bytes>, Refusal> {
        self.holder(ticket)?;
        self.attempt
            .store
            .get(key)
            .map_or_else(|| self.check_alive().map(|()| None), |value| Ok(Some(value)))
    }

    /// `None` until all have come.
    pub(crate) fn all_gather(
        &mut self,
        request: &AllGatherRequest,
        now: Instant,
    ) -> Result<Option<Vec<Bytes>>, Refusal> {
        let AllGatherRequest { ticket, call, name, everyone, value, timeout_ms } = request;
        let ticket = ticket.unwrap_or_default();
        let copy = self.holder(&ticket)?;
        let who = name_of(copy);
        if copy.rank.is_none() && !everyone {
            return Err(Refusal::Invalid(format!(
                "{who} is a helper, and this barrier is the workers'; have all call it for everyone"
            )));
        }
        let deadline = now + Duration::from_millis(*timeout_ms).min(FOR_EVER);
        let arrival = Arrival { copy: ticket.copy, call: *call, name, value, deadline };
        let rounds = &mut self.attempt.rounds[usize::from(*everyone)];
        if let Some(values) = rounds.result(&arrival) {
            return Ok(Some(values));
        }
        if self.stage != Stage::Running {
            return Err(self.ended());
        }
        let Err(clash) = rounds.arrive(&arrival) else {
            let values = rounds.result(&arrival);
            self.revision += u64::from(values.is_some());
            return Ok(values);
        };
        let barrier = barrier_called(name);
        let why = match clash {
            Clash::Elsewhere(other, theirs) => format!(
                "{who} came to {barrier}, while {} waits at {}; all must call them in one order",
                name_of(&self.attempt.copies[other as usize]),
                barrier_called(&theirs)
            ),
            Clash::Twice => {
                format!("{who} came to {barrier} twice; call it from one thread of one process")
            }
            Clash::TooLarge => {
                format!("the values at {barrier} are too large; pass large ones in files")
            }
        };
        self.end(1, why, true, now);
        Err(self.ended())
    }
}
