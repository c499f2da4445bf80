//! What a worker holds in one generation, and drops at the next.

use std::sync::Arc;

use futures_util::future::{join, join_all};
use gradhive_control::{Exchange, Work, WorkerProtocol};
use gradhive_core::settings::Settings;
use gradhive_core::{Lease, LeaseId, Placement, Plan, Result};
use gradhive_model::ranking::ItemVectors;
use gradhive_model::spec::ModelSpec;
use gradhive_rpc::{Reply, UnreadReply};

use crate::access::Halt;
use crate::control::{Score, TaskResult};
use crate::early::{EarlyPull, Payoff};
use crate::feed::Prepared;
use crate::link::{Answer, Link};
use crate::pack::{Packer, Push};
use crate::reuse::DenseReuse;
use crate::router::{Pull, Router};

pub(crate) struct Session<'a> {
    pub protocol: WorkerProtocol,
    pub router: Router<'a>,
    pub packer: Arc<Packer>,
    pub link: Arc<Link>,
    pub reuse: DenseReuse,
    pub payoff: Payoff,
    /// The minibatch whose weights the engine has.
    pub pulled: Option<Prepared>,
    /// Gives the push of the gradient that was computed last, until that is sent.
    pub unsent: Option<Box<dyn FnOnce() -> Result<Push> + Send>>,
    /// An early pull whose replies are on their way, by server.
    unread: Option<(EarlyPull, Vec<Option<UnreadReply>>)>,
    /// What each lease has given so far, beside its gradients.
    pub results: Vec<(LeaseId, TaskResult)>,
    /// The catalogue's vectors, with the version of the model that made them.
    pub item_vectors: Option<(u64, ItemVectors)>,
}

/// An exchange that has been answered.
pub(crate) struct Sent {
    answers: Vec<Answer>,
    /// The early pull that followed it.
    begun: Option<EarlyPull>,
    /// An earlier one, whose replies were read meanwhile.
    arrived: Option<EarlyPull>,
}

impl<'a> Session<'a> {
    pub(crate) fn new(
        (settings, plan, spec): (&Settings, Plan, &'a ModelSpec),
        placement: &Placement,
        link: Link,
    ) -> Self {
        Self {
            protocol: WorkerProtocol::new(plan, settings),
            router: Router::new(placement, spec, settings),
            packer: Packer::new(placement, spec, settings).into(),
            link: link.into(),
            reuse: DenseReuse::new(settings, spec),
            payoff: Payoff::default(),
            pulled: None,
            unsent: None,
            unread: None,
            results: Vec::new(),
            item_vectors: None,
        }
    }

    /// Makes `exchange`, with an early pull for the `next` work if that pays.
    pub(crate) fn send(
        &mut self,
        exchange: &Exchange,
        pull: Option<Pull>,
        next: Option<(Work, &Prepared)>,
    ) -> impl Future<Output = Result<Sent, Halt>> + use<> {
        let (push, link) = (self.unsent.take_if(|_| exchange.pushes), self.link.clone());
        let requests = self.router.requests(&exchange.confirmations, pull);
        let (begun, early) = match next {
            Some((Work::Train { step, .. }, next)) if self.payoff.is_worth_it() => {
                self.router.early_requests(step, &next.lookups).unzip()
            }
            _ => (None, None),
        };
        // The last early pull's replies are read while the push after it is on its way.
        let (earlier, unread) = self.unread.take().filter(|_| pull.is_none()).unzip();
        async move {
            let requests = match push {
                Some(push) => push()?.carrying(requests),
                None => requests,
            };
            let reads = Vec::from_iter(unread.into_iter().flatten().map(read));
            let (answers, replies) =
                join(link.send(requests, early.unwrap_or_default()), join_all(reads)).await;
            Ok(Sent { answers: answers?, begun, arrived: earlier.map(|own| own.answered(replies)) })
        }
    }

    /// The exchange's own replies. What belongs to early pulls is kept.
    pub(crate) fn replies_of(&mut self, Sent { answers, begun, arrived }: Sent) -> Vec<Reply> {
        let (replies, unread) = answers.into_iter().unzip();
        self.unread = begun.map(|early| (early, unread));
        self.router.early = arrived.or(self.router.early.take());
        replies
    }

    /// Takes the master's list of what this worker holds.
    pub(crate) fn assign(&mut self, leases: &[Lease]) {
        self.protocol.assign(leases);
        self.results.retain(|(own, _)| leases.iter().any(|lease| lease.id == *own));
    }

    /// The sums of `lease` so far.
    pub(crate) fn take_score(&mut self, lease: LeaseId) -> Box<Score> {
        if let TaskResult::Score(score) = self.take_result(lease) { score } else { Box::default() }
    }

    pub(crate) fn take_result(&mut self, lease: LeaseId) -> TaskResult {
        let place = self.results.iter().position(|(own, _)| *own == lease);
        place.map_or(TaskResult::None, |place| self.results.swap_remove(place).1)
    }
}

async fn read(unread: Option<UnreadReply>) -> Option<Reply> {
    unread?.read().await
}
