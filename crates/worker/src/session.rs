//! What a worker holds in one generation and drops at the next, and its calls to the servers.

use std::time::Instant;

use gradhive_core::LeaseId;
use gradhive_rpc::CallError;
use gradhive_rpc::proto::exchange_request::Confirmation;
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

use crate::access::Halt;
use crate::control::{Control, Score};
use crate::exchange::{Link, Pull, Pulled, Push, ServerTimes};
use crate::feed::Prepared;
use crate::reuse::DenseReuse;
use crate::stopwatch::{Phase, Stopwatch};
use crate::{Agenda, Work};

pub(crate) struct Session<'a> {
    pub link: Link<'a>,
    pub agenda: Agenda,
    pub reuse: DenseReuse,
    pub is_async: bool,
    /// An asynchronous push waits to ride with the next pull.
    pub unsent: Option<Push>,
    /// A minibatch whose weights the engine has already.
    pub prefetched: Option<(Work, Prepared)>,
    /// Of each evaluation in progress.
    pub scores: Vec<(LeaseId, Score)>,
    pub waiter: Waiter<'a>,
}

/// An exchange that runs while a minibatch is computed. Dropping it cancels the calls.
pub(crate) struct Background {
    call: JoinSet<Result<(Pulled, ServerTimes), CallError>>,
    /// The leases whose last push it carries.
    finished: Vec<LeaseId>,
}

impl Session<'_> {
    /// Sends all that the servers are owed, with `pull`, and then reports the leases that ended.
    pub(crate) fn exchange(
        &mut self,
        pull: Option<Pull>,
        watch: &mut Stopwatch,
    ) -> Result<Pulled, Halt> {
        let lanes = self.agenda.confirmations().filter(|_| !self.is_async);
        let confirmations: Vec<_> =
            lanes.map(|(lane, until)| Confirmation { lane, until }).collect();
        let (push, control) = (self.unsent.take(), self.waiter.control);
        let mut pulled = Pulled::Again;
        if push.is_some() || pull.is_some() || !confirmations.is_empty() {
            let has_push = push.is_some();
            let exchange = self.link.exchange(push, &confirmations, pull);
            // A waiting pull may be waiting for a lane that this worker has just been given.
            let answer = self.waiter.call(async {
                tokio::select! {
                    biased;
                    answer = exchange => answer.map(Some),
                    () = control.orders_change(), if !has_push => Ok(None),
                }
            })?;
            let Some((answer, times)) = answer else {
                watch.lap(Phase::Wait, Instant::now());
                return Ok(Pulled::Again);
            };
            let phase = if pull.is_some() { Phase::Pull } else { Phase::Push };
            watch.lap_exchange(times, phase, Instant::now());
            pulled = answer;
        }
        self.agenda.take_finished().into_iter().for_each(|lease| control.report_done(lease, None));
        Ok(pulled)
    }

    /// A synchronous push goes alone, since the next pull confirms it, and that needs every
    /// acknowledgement first.
    pub(crate) fn push(&mut self, push: Push, watch: &mut Stopwatch) -> Result<(), Halt> {
        if self.is_async {
            self.unsent = Some(push);
            watch.lap(Phase::Push, Instant::now());
        } else {
            let (_, times) = self.waiter.call(self.link.exchange(Some(push), &[], None))?;
            watch.lap_exchange(times, Phase::Push, Instant::now());
        }
        Ok(())
    }

    /// Starts an asynchronous job's [`Self::exchange`] on the runtime's own thread.
    pub(crate) fn begin_exchange(&mut self, pull: Option<Pull>) -> Background {
        let (mut call, exchange) =
            (JoinSet::new(), self.link.exchange(self.unsent.take(), &[], pull));
        call.spawn_on(exchange, self.waiter.runtime.handle());
        Background { call, finished: self.agenda.take_finished() }
    }

    pub(crate) fn end_exchange(
        &self,
        mut background: Background,
        watch: &mut Stopwatch,
    ) -> Result<Pulled, Halt> {
        let (pulled, times) = self.waiter.call(async {
            let joined = background.call.join_next().await.expect("one call was started");
            joined.unwrap_or_else(|failure| std::panic::resume_unwind(failure.into_panic()))
        })?;
        // The push was applied first, so during compute.
        watch.lap_exchange(
            ServerTimes { wait: times.wait, ..Default::default() },
            Phase::Pull,
            Instant::now(),
        );
        background
            .finished
            .into_iter()
            .for_each(|lease| self.waiter.control.report_done(lease, None));
        Ok(pulled)
    }
}

/// Lets the compute thread wait.
#[derive(Clone, Copy)]
pub(crate) struct Waiter<'a> {
    /// Driven by the compute thread, so that a call needs no hand-over, unless the job prefetches.
    pub runtime: &'a Runtime,
    pub control: &'a Control,
}

impl Waiter<'_> {
    /// Waits for a call to the servers, unless their generation ends first.
    pub(crate) fn call<T>(
        self,
        call: impl Future<Output = Result<T, CallError>>,
    ) -> Result<T, Halt> {
        self.wait_for(async {
            tokio::select! {
                biased;
                answer = call => answer.map_err(Halt::Call),
                () = self.control.generation_ends() => Err(Halt::Superseded),
            }
        })
    }

    pub(crate) fn wait_for<T>(self, future: impl Future<Output = T>) -> T {
        self.control.waiting(|| self.runtime.block_on(future))
    }
}
