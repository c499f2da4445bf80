//! The worker's loop around the real [`Agenda`], one message at a time.

use gradhive_core::{Lease, LeaseId, ServerId};
use gradhive_master::scheduler::Identity;
use gradhive_model::internal::dense_share;
use gradhive_rpc::proto::exchange_request::{Confirmation, Header, Pull, Push};
use gradhive_worker::{Agenda, Work};

use crate::model;
use crate::world::Rules;

#[derive(Clone, Debug)]
pub struct Orders {
    pub revision: u64,
    pub generation: u64,
    pub servers: u32,
    pub leases: Vec<Lease>,
}

#[derive(Clone, Debug)]
pub enum Reply {
    Done { values: Vec<f32>, applied: bool },
    Past(u64),
    NotYet,
}

/// One exchange with every server.
struct Call {
    /// What it pulls for, if anything.
    work: Option<Work>,
    /// The lease whose synchronous push it is.
    pushes: Option<LeaseId>,
    requests: Vec<(Header, Vec<f32>)>,
    replies: Vec<Option<Reply>>,
}

pub struct Worker {
    pub identity: Identity,
    pub calls: u64,
    /// Leases to report, each with its generation.
    pub finished: Vec<(u64, LeaseId)>,
    rules: Rules,
    orders: Orders,
    has_news: bool,
    /// Of the work in hand.
    generation: u64,
    agenda: Agenda,
    unsent: Option<(Push, Vec<f32>)>,
    call: Option<Call>,
}

impl Worker {
    pub fn new(identity: Identity, rules: Rules) -> Self {
        let orders = Orders { revision: 0, generation: 0, servers: 0, leases: vec![] };
        let agenda = Agenda::new(model::plan(rules.is_async));
        Self {
            identity,
            calls: 0,
            finished: vec![],
            rules,
            orders,
            has_news: false,
            generation: 0,
            agenda,
            unsent: None,
            call: None,
        }
    }

    pub fn hear(&mut self, orders: Orders) {
        if (orders.generation, orders.revision) <= (self.orders.generation, self.orders.revision) {
            return;
        }
        // Only a new generation cancels a push.
        let has_push = self.call.as_ref().is_some_and(|call| call.requests[0].0.push.is_some());
        if !has_push || orders.generation != self.generation {
            self.call = None;
        }
        (self.orders, self.has_news) = (orders, true);
    }

    /// Begins a call if none is open. Returns each request of the open one that has no reply.
    pub fn requests(&mut self) -> Vec<(Header, Vec<f32>)> {
        if self.call.is_none() {
            self.begin();
        }
        let open = self.call.iter().flat_map(|call| call.requests.iter().zip(&call.replies));
        open.filter(|(_, reply)| reply.is_none()).map(|(request, _)| request.clone()).collect()
    }

    fn begin(&mut self) {
        if std::mem::take(&mut self.has_news) {
            if std::mem::replace(&mut self.generation, self.orders.generation) != self.generation {
                (self.agenda, self.unsent) = (Agenda::new(model::plan(self.rules.is_async)), None);
            }
            self.agenda.assign(&self.orders.leases);
        }
        let work = self.agenda.upcoming().next();
        let pull = work.map(|work| Pull { step: place(work).1, dense: true, ..Pull::default() });
        let lanes = self.agenda.confirmations().filter(|_| !self.rules.is_async);
        let confirmations: Vec<_> =
            lanes.map(|(lane, until)| Confirmation { lane, until }).collect();
        let push = self.unsent.take();
        if push.is_none() && pull.is_none() && confirmations.is_empty() {
            return self.report();
        }
        self.open(Header { confirmations, pull, ..Header::default() }, push, (work, None));
    }

    fn open(
        &mut self,
        header: Header,
        push: Option<(Push, Vec<f32>)>,
        (work, pushes): (Option<Work>, Option<LeaseId>),
    ) {
        let (servers, (push, gradient)) = (self.orders.servers, push.unzip());
        let request = |server| {
            let share = gradient
                .as_ref()
                .map(|all| all[dense_share(all.len(), ServerId(server), servers)].to_vec());
            (
                Header {
                    generation: self.generation,
                    server,
                    push: push.clone(),
                    ..header.clone()
                },
                share.unwrap_or_default(),
            )
        };
        self.calls += 1;
        self.call = Some(Call {
            work,
            pushes,
            requests: (0..servers).map(request).collect(),
            replies: vec![None; servers as usize],
        });
    }

    pub fn receive(&mut self, number: u64, server: u32, reply: Reply) {
        let Some(call) = self.call.as_mut().filter(|_| number == self.calls) else { return };
        call.replies[server as usize].get_or_insert(reply);
        let Some(Call { work, pushes, replies, .. }) =
            self.call.take_if(|call| call.replies.iter().all(Option::is_some))
        else {
            return;
        };
        if let Some(lease) = pushes {
            return self.agenda.advance(lease);
        }
        self.report();
        let Some(work) = work else { return };
        let (mut weights, mut past, mut is_ready, mut is_applied) = (Vec::new(), None, true, true);
        for reply in replies.into_iter().flatten() {
            match reply {
                Reply::Done { values, applied } => {
                    weights.extend(values);
                    is_applied &= applied;
                }
                Reply::Past(version) => past = past.max(Some(version)),
                Reply::NotYet => is_ready = false,
            }
        }
        match past {
            Some(version) => self.agenda.skip_to(version),
            None if !is_ready => {}
            None if is_applied => self.agenda.advance(place(work).0),
            None => self.compute(work, &weights),
        }
    }

    fn compute(&mut self, work: Work, weights: &[f32]) {
        let Work::Train { lease, step, lane, minibatch } = work else { unreachable!() };
        let push = Some((
            Push { step, lane, denominator: 1.0, records: 1, ..Push::default() },
            model::gradient(weights, minibatch),
        ));
        if self.rules.is_async {
            self.unsent = push;
            return self.agenda.advance(lease);
        }
        // Confirmed as it is sent, a push is applied on arrival, which is to have no confirmation.
        let confirmations =
            if self.rules.confirms { vec![] } else { vec![Confirmation { lane, until: step + 1 }] };
        self.open(Header { confirmations, ..Header::default() }, push, (None, Some(lease)));
    }

    fn report(&mut self) {
        self.finished
            .extend(self.agenda.take_finished().into_iter().map(|lease| (self.generation, lease)));
    }
}

fn place(work: Work) -> (LeaseId, u64) {
    let Work::Train { lease, step, .. } = work else { unreachable!() };
    (lease, step)
}
