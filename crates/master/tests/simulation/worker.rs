//! Puts a real [`WorkerProtocol`] and [`Router`] on the simulated network.

use std::collections::BTreeMap;
use std::time::Duration;

use gradhive_control::{
    Applicant, Exchange, Heartbeat, Identity, Next, Pulled, Refusal, TaskResult, Work,
    WorkerProtocol,
};
use gradhive_core::{Generation, LeaseId, Placement, ShardId, ShardRef, WorkerId};
use gradhive_model::engine::{Engine, Wanted};
use gradhive_model::metrics::MetricState;
use gradhive_model::spec::ModelSpec;
use gradhive_rpc::proto::exchange_response::Outcome;
use gradhive_worker::{
    Destination, EarlyPull, Packer, Pull, Push, Router, ServerRequest, no_update, pull_replies,
};
use tonic::{Code, Status};

use crate::model::{self, Model};
use crate::network::{Assignment, Body, Input, MASTER, Network, Pid, Reply, Rpc, pid_of};
use crate::scenario::Scenario;

/// Calls that were made together, each with its reply once that has come.
struct Calls {
    /// Absent for the writing of first weights.
    exchange: Option<Exchange>,
    /// Each with its call's id.
    replies: Vec<(u64, Option<Reply>)>,
    /// What was sent, in case a server has forgotten its ticket.
    requests: Vec<ServerRequest>,
}

impl Calls {
    fn new(
        exchange: Option<Exchange>,
        ids: impl Iterator<Item = u64>,
        requests: Vec<ServerRequest>,
    ) -> Self {
        Self { exchange, replies: ids.map(|id| (id, None)).collect(), requests }
    }

    fn place_of(&self, id: u64) -> Option<usize> {
        self.replies.iter().position(|(own, _)| *own == id)
    }

    /// Gives up on those that have no reply yet.
    fn close(self, net: &mut Network) -> Vec<Option<gradhive_rpc::Reply>> {
        let close = |(id, reply)| {
            net.close(id);
            if let Some(Reply::Exchange(Ok(reply))) = reply { Some(reply) } else { None }
        };
        self.replies.into_iter().map(close).collect()
    }
}

/// Names the server and the shard of `request`, as the real connections do.
fn addressed(request: &ServerRequest, placement: &Placement) -> Body {
    let (mut header, chunks) = request.message();
    let (server, shard) = placement.addressees().nth(header.server as usize).unwrap();
    (header.server, header.shard) = (server.0, shard.0);
    Body::Exchange(header, chunks)
}

/// What a worker holds in one generation.
struct Session {
    placement: Placement,
    protocol: WorkerProtocol,
    router: Router<'static>,
    packer: Packer,
    calls: Option<Calls>,
    /// Nothing waits for these, so they reach the servers before, during or after any step.
    early: Option<(EarlyPull, Calls)>,
    /// The work in hand, with its gradient if it has one, and the time at which it is done.
    computing: Option<(Work, Option<Push>, std::time::Instant)>,
    unsent: Option<Push>,
    scores: BTreeMap<LeaseId, MetricState>,
    /// A server has refused a call, so nothing more can be done in this generation.
    is_refused: bool,
}

pub struct Worker {
    identity: Identity,
    scenario: Scenario,
    spec: &'static ModelSpec,
    model: Model,
    /// The latest from the master, until the worker gets round to it.
    news: Option<Assignment>,
    revision: u64,
    /// That of the assignment of that revision.
    generation: Option<Generation>,
    progress: u64,
    session: Option<Session>,
    is_leaving: bool,
}

impl Worker {
    pub fn new(pid: Pid, id: WorkerId, scenario: Scenario) -> Self {
        let (identity, spec) = (
            Identity { id, incarnation: pid },
            model::spec(scenario.has_tables, scenario.is_stream),
        );
        let (news, revision, progress, session, is_leaving) = Default::default();
        Self {
            identity,
            scenario,
            spec,
            model: Model::new(spec),
            news,
            revision,
            generation: None,
            progress,
            session,
            is_leaving,
        }
    }

    fn pid(&self) -> Pid {
        self.identity.incarnation
    }

    pub fn join(&mut self, net: &mut Network) {
        self.revision = 0;
        net.call(self.pid(), MASTER, self.application());
    }

    pub fn application(&self) -> Body {
        let applicant = Applicant {
            identity: self.identity,
            addr: self.pid().to_string(),
            pid: 0,
            replica_addr: (self.scenario.servers == 0).then(|| self.pid().to_string()),
            spec: self.spec.clone(),
            digest: 0,
            code: Default::default(),
            code_places: BTreeMap::new(),
            processor: Default::default(),
        };
        Body::Join(applicant.into())
    }

    pub fn leave(&mut self, net: &mut Network) {
        self.is_leaving = true;
        net.call(self.pid(), MASTER, Body::Leave(self.identity));
        let delay = net.up_to(300);
        net.after(delay, self.pid(), Input::Exit);
    }

    fn send_heartbeat(&self, net: &mut Network) {
        let holders = self.session.iter().flat_map(|session| session.placement.holders());
        let is_cut_off = |to| net.broken_for(self.pid(), to) >= Some(Duration::from_secs(1));
        let beat = Heartbeat {
            progress: self.progress,
            waiting: self.session.as_ref().is_none_or(|session| session.computing.is_none()),
            pace: Duration::from_millis(50),
            unreachable: holders
                .filter(|own| is_cut_off(pid_of(own)))
                .map(|own| own.role.parts().1)
                .collect(),
        };
        net.call(
            self.pid(),
            MASTER,
            Body::Watch { worker: self.identity, beat, revision: self.revision },
        );
    }

    /// Fails if the master has broken the protocol, or a server says that this worker has.
    pub fn take_reply(&mut self, rpc: &Rpc, reply: Reply, net: &mut Network) -> Result<(), String> {
        match (&rpc.body, reply) {
            (Body::Done { .. } | Body::Leave(_), _) => {}
            _ if self.is_leaving => {}
            (_, Reply::FromMaster(Ok(assignment))) => {
                if let Some(assignment) = assignment {
                    let generation = assignment.placement.as_ref().map(|own| own.generation);
                    if assignment.revision != self.revision {
                        (self.revision, self.generation) = (assignment.revision, generation);
                        self.news = Some(assignment);
                    } else if self.revision != 0 && generation != self.generation {
                        return Err("one revision stood for two generations".into());
                    }
                }
                self.send_heartbeat(net);
            }
            (_, Reply::FromMaster(Err(Refusal::UnknownWorker))) => self.join(net),
            (_, Reply::FromMaster(Err(_))) => net.after(Duration::ZERO, self.pid(), Input::Exit),
            (_, reply) => {
                let session = self.session.as_mut().expect("a session's calls end with it");
                if let Some((_, calls)) = &mut session.early
                    && let Some(place) = calls.place_of(rpc.id)
                {
                    calls.replies[place].1 = Some(reply);
                    return Ok(());
                }
                let refusal = match &reply {
                    Reply::Control(Err(status)) | Reply::Exchange(Err(status)) => Some(status),
                    _ => None,
                };
                match refusal.map(Status::code) {
                    Some(Code::InvalidArgument) => {
                        return Err(format!("a server refused: {refusal:?}"));
                    }
                    None | Some(Code::AlreadyExists) => {}
                    Some(_) => session.is_refused = true,
                }
                let calls = session.calls.as_mut().unwrap();
                let place = calls.place_of(rpc.id).unwrap();
                calls.replies[place] = match reply {
                    Reply::Exchange(Ok(own)) if own.header.outcome() == Outcome::UnknownTicket => {
                        let request = calls.requests[place].clone().with_ids();
                        (net.call(rpc.from, rpc.to, addressed(&request, &session.placement)), None)
                    }
                    reply => (rpc.id, Some(reply)),
                };
            }
        }
        Ok(())
    }

    /// Does whatever has become possible. It is called after everything that happens to the process.
    pub fn settle(&mut self, net: &mut Network) {
        while !self.is_leaving {
            self.take_news(net);
            let Some(mut session) = self.session.take_if(|session| !session.is_refused) else {
                return;
            };
            let goes_on = self.step(&mut session, net);
            for lease in session.protocol.take_finished() {
                let scores = session.scores.remove(&lease);
                let result =
                    scores.map_or(TaskResult::None, |scores| TaskResult::Scores(scores.into()));
                let generation = session.placement.generation;
                net.call(
                    self.pid(),
                    MASTER,
                    Body::Done { worker: self.identity, generation, lease, result },
                );
            }
            self.session = Some(session);
            if !goes_on {
                return;
            }
            self.progress += 1;
        }
    }

    fn take_news(&mut self, net: &mut Network) {
        let Some(news) = &self.news else { return };
        let generation = news.placement.as_ref().map(|placement| placement.generation);
        if let Some(session) = &mut self.session {
            let is_over = Some(session.placement.generation) != generation;
            let must_end =
                |calls: &Calls| !calls.exchange.as_ref().is_some_and(Exchange::may_be_dropped);
            if !is_over
                && (session.computing.is_some() || session.calls.as_ref().is_some_and(must_end))
            {
                return;
            }
            let early = session.early.take().map(|(_, calls)| calls);
            session.calls.take().into_iter().chain(early).for_each(|calls| _ = calls.close(net));
            self.session.take_if(|_| is_over);
        }
        let Assignment { placement, leases, .. } = self.news.take().unwrap();
        let Some(placement) = placement else { return };
        let session = self.session.get_or_insert_with(|| Session {
            protocol: WorkerProtocol::new(self.scenario.plan(), &self.scenario.settings()),
            router: Router::new(&placement, self.spec, &self.scenario.settings()),
            packer: Packer::new(&placement, self.spec, &self.scenario.settings()),
            placement,
            calls: None,
            early: None,
            computing: None,
            unsent: None,
            scores: BTreeMap::new(),
            is_refused: false,
        });
        session.protocol.assign(&leases);
    }

    /// False if it has to wait.
    fn step(&mut self, session: &mut Session, net: &mut Network) -> bool {
        if session.calls.is_some() {
            let is_answered =
                |calls: &mut Calls| calls.replies.iter().all(|(_, reply)| reply.is_some());
            let Some(calls) = session.calls.take_if(is_answered) else { return false };
            self.end_calls(session, calls, net);
        } else if session.computing.is_some() {
            let Some((work, push, _)) = session.computing.take_if(|(.., at)| net.now >= *at) else {
                return false;
            };
            session.unsent = push.or(session.unsent.take());
            session.protocol.computed(work);
        } else {
            match session.protocol.next() {
                Next::Wait => return false,
                Next::Exchange(exchange) => self.send(session, exchange, net),
                Next::Compute { work, overlap } => {
                    let (push, time) = (self.compute(session, work, net), net.up_to(100));
                    session.computing = Some((work, push, net.now + time));
                    net.after(time, self.pid(), Input::WorkDone);
                    overlap.into_iter().for_each(|exchange| self.send(session, exchange, net));
                }
            }
        }
        true
    }

    /// The id of the model's minibatch that `work` is on. A lane of a stream's short step has none.
    fn minibatch_of(&self, work: Work, (session, net): (&Session, &Network)) -> Option<u64> {
        match work {
            Work::Train { step, lane, .. } if self.scenario.is_stream => {
                net.topic.record(session.placement.generation, (step, lane), &self.scenario.plan())
            }
            Work::Train { minibatch, .. } | Work::Evaluate { minibatch, .. } => Some(minibatch.0),
            other => unreachable!("{other:?}"),
        }
    }

    fn pull_for(&self, work: Option<Work>, place: (&Session, &Network)) -> Option<Pull<'static>> {
        let (step, evaluation) = match work? {
            Work::Train { step, .. } => (step, false),
            Work::Evaluate { version, .. } => (version, true),
            other => unreachable!("{other:?}"),
        };
        Some(Pull {
            step,
            dense: true,
            evaluation,
            lookups: model::lookups(self.spec, self.minibatch_of(work?, place)),
        })
    }

    fn send(&self, session: &mut Session, exchange: Exchange, net: &mut Network) {
        let push = session.unsent.take_if(|_| exchange.pushes);
        if let Some((early, calls)) = session.early.take_if(|_| exchange.pull.is_some()) {
            session.router.early = Some(early.answered(calls.close(net)));
        }
        let [pull, early_pull] =
            [exchange.pull, exchange.early_pull].map(|work| self.pull_for(work, (session, net)));
        let mut requests = session.router.requests(&exchange.confirmations, pull);
        if let Some(push) = push {
            requests = push.carrying(requests);
        }
        let mut call = |exchange, requests: Vec<ServerRequest>| {
            let ids = requests.iter().map(|request| {
                let to = match request.to {
                    Destination::OwnCopy => self.pid(),
                    Destination::Holder(id) => {
                        pid_of(session.placement.holders().nth(id.0 as usize).unwrap())
                    }
                };
                net.call(self.pid(), to, addressed(request, &session.placement))
            });
            Calls::new(exchange, ids, requests.clone())
        };
        session.calls = Some(call(Some(exchange), requests));
        if let Some(Pull { step, lookups, .. }) = early_pull {
            let early = session.router.early_requests(step, lookups);
            session.early = early.map(|(early, requests)| (early, call(None, requests)));
        }
    }

    fn end_calls(&mut self, session: &mut Session, mut calls: Calls, net: &mut Network) {
        let Some(exchange) = calls.exchange.take() else { return };
        let replies = Vec::from_iter(calls.close(net).into_iter().map(Option::unwrap));
        if session.protocol.exchanged(&exchange, &pull_replies(&replies)) == Pulled::Weights {
            let pull = self.pull_for(exchange.pull, (session, net)).unwrap();
            session.router.unpack(pull, replies, &mut self.model).unwrap();
        }
    }

    fn compute(&mut self, session: &mut Session, work: Work, net: &mut Network) -> Option<Push> {
        match work {
            Work::Train { lease, step, lane, .. } => {
                let minibatch = self.minibatch_of(work, (session, net));
                let pending = match minibatch {
                    Some(id) => self.model.train(model::inputs(self.spec, id, 0)).unwrap(),
                    None => no_update(self.spec),
                };
                let (update, records) = (pending().unwrap(), minibatch.iter().count());
                if self.scenario.is_stream {
                    session.scores.entry(lease).or_default().add_loss(records, update.loss);
                }
                let contents = (records, model::lookups(self.spec, minibatch));
                return Some(session.packer.pack(
                    (step, lane),
                    &session.router.basis,
                    contents,
                    &update,
                ));
            }
            Work::Evaluate { lease, epochs, minibatch, .. } => {
                let inputs = model::inputs(self.spec, minibatch.0, epochs);
                let scored = self.model.evaluate(inputs, Wanted::for_metrics(&[])).unwrap();
                session.scores.entry(lease).or_default().add_loss(1, scored.loss);
            }
            Work::Initialize { .. } => {
                let (weights, placement) = (Model::first_weights(self.spec), &session.placement);
                let calls = (0..).map(ShardId).zip(&placement.shards).map(|(id, shard)| {
                    let write = Body::WriteDense(
                        ShardRef { generation: placement.generation, shard: id },
                        weights[shard.range.dense.clone()].to_vec(),
                    );
                    net.call(self.pid(), pid_of(&shard.copies[0]), write)
                });
                session.calls = Some(Calls::new(None, calls, Vec::new()));
            }
            other => unreachable!("{other:?}"),
        }
        None
    }
}
