//! The compute thread: pull, compute, push.

use std::net::SocketAddr;
use std::ops::Range;
use std::time::Duration;

use gradhive_core::random::{Purpose, Rng};
use gradhive_core::settings::Settings;
use gradhive_core::{Error, LeaseId, MinibatchId, Plan, Result};
use gradhive_data::JobData;
use gradhive_model::internal::{Engine, Inputs, MetricState, ModelSpec, Update};
use gradhive_rpc::proto::exchange_request::Confirmation;
use gradhive_rpc::{Servers, Token};
use tokio::runtime::Runtime;

use crate::control::Control;
use crate::exchange::{Link, Pull, Pulled, Push};
use crate::feed::{Feed, Prepared};
use crate::reuse::DenseReuse;
use crate::{Agenda, Work, gradient};

/// How a worker reaches the servers.
pub(crate) struct ServerAccess {
    /// `--ps-addrs`: used in place of the master's list.
    pub addrs: Vec<String>,
    pub master_addr: String,
    pub token: Token,
    pub patience: Duration,
}

impl ServerAccess {
    /// A server that listens on every address of the master's machine is reached as the master is.
    fn reachable(&self, addr: &str) -> String {
        let everywhere = addr.parse::<SocketAddr>().ok().filter(|addr| addr.ip().is_unspecified());
        match everywhere.zip(self.master_addr.rsplit_once(':')) {
            Some((server, (host, _))) => format!("{host}:{}", server.port()),
            None => addr.to_owned(),
        }
    }
}

/// A model with its data and buffers. It outlives any one generation.
pub(crate) struct Trainer<'a> {
    settings: &'a Settings,
    plan: Plan,
    spec: &'a ModelSpec,
    ranges: Vec<Range<usize>>,
    engine: Box<dyn Engine>,
    feed: Feed,
    /// Pulled, for each table.
    rows: Vec<Vec<f32>>,
    update: Update,
    predictions: Vec<f32>,
    /// Driven by this thread, so that a call needs no hand-over to another.
    runtime: &'a Runtime,
    control: &'a Control,
}

/// What a worker holds in one generation, and drops at the next.
struct Session {
    link: Link,
    agenda: Agenda,
    reuse: DenseReuse,
    /// An asynchronous push waits to ride with the next pull.
    unsent: Option<Push>,
    /// Of each evaluation in progress.
    scores: Vec<(LeaseId, MetricState)>,
}

impl<'a> Trainer<'a> {
    pub(crate) fn new(
        (settings, data, spec): (&'a Settings, &JobData, &'a ModelSpec),
        engine: Box<dyn Engine>,
        runtime: &'a Runtime,
        control: &'a Control,
    ) -> Self {
        Self {
            settings,
            plan: data.plan(),
            spec,
            ranges: spec.tensor_ranges(),
            feed: Feed::start(data, spec.tables.clone(), engine.transform(), settings.seed),
            engine,
            rows: vec![Vec::new(); spec.tables.len()],
            update: Update {
                dense: vec![0.0; spec.dense_len()],
                absent: Vec::new(),
                rows: vec![Default::default(); spec.tables.len()],
            },
            predictions: Vec::new(),
            runtime,
            control,
        }
    }

    /// Works until the master has nothing more, ever.
    pub(crate) fn run(&mut self, access: &ServerAccess) -> Result<()> {
        let mut session: Option<Session> = None;
        loop {
            if let Some(orders) = self.control.new_orders() {
                if orders.ended {
                    return Ok(());
                }
                if session.as_ref().map(|s| s.link.servers.generation()) != Some(orders.generation)
                {
                    session = self.open(access, orders.generation, &orders.server_addrs)?;
                }
                session.iter_mut().for_each(|session| session.agenda.assign(&orders.leases));
            }
            let worked = session.as_mut().map_or(Ok(false), |session| self.work(session))?;
            if !worked {
                self.wait_for(self.control.orders_change());
            }
        }
    }

    fn open(
        &self,
        access: &ServerAccess,
        generation: gradhive_core::Generation,
        addrs: &[String],
    ) -> Result<Option<Session>> {
        if addrs.is_empty() {
            return Ok(None);
        }
        let (given, count) = (access.addrs.len(), addrs.len());
        if given != 0 && given != count {
            return Err(Error::input(format!(
                "--ps-addrs has {given} servers, but the job has {count}"
            )));
        }
        let reachable: Vec<String> = addrs.iter().map(|addr| access.reachable(addr)).collect();
        let addrs = if given == 0 { &reachable } else { &access.addrs };
        self.control.enter(generation);
        Ok(Some(Session {
            link: Link::new(
                Servers::new(addrs, generation, &access.token, access.patience)?,
                self.spec,
            ),
            agenda: Agenda::new(self.plan),
            reuse: DenseReuse::new(self.settings, self.spec),
            unsent: None,
            scores: Vec::new(),
        }))
    }

    /// Does one piece of work. False if there was none.
    fn work(&mut self, session: &mut Session) -> Result<bool> {
        let Some(work) = session.agenda.upcoming().next() else {
            self.exchange(session, None)?;
            return Ok(false);
        };
        match work {
            Work::Initialize { lease } => {
                let dense = &*self.engine.dense_mut();
                let writing = session.link.servers.write_dense(dense.len(), 0, dense);
                match self.control.waiting(|| self.runtime.block_on(writing)) {
                    // Another worker did it while this one was thought dead.
                    Err(error) if error.code() == Some(tonic::Code::AlreadyExists) => {}
                    written => written?,
                }
                session.agenda.abandon(lease);
                self.control.report_done(lease, None);
            }
            Work::Train { lease, step, lane, minibatch } => {
                let dense = session.reuse.is_due(step, session.link.dense_version());
                if let Some(prepared) = self.fetch(session, work, (step, dense))? {
                    let place = || format!("step {} (minibatch {minibatch})", step + 1);
                    self.train(session, (step, lane), minibatch, &prepared)
                        .map_err(|e| e.within(place()))?;
                    session.agenda.advance(lease);
                }
            }
            Work::Evaluate { lease, version, epochs, minibatch, first } => {
                if let Some(prepared) = self.fetch(session, work, (version, first))? {
                    let place = || format!("evaluating version {version} (minibatch {minibatch})");
                    self.evaluate(session, lease, (epochs, minibatch), &prepared)
                        .map_err(|e| e.within(place()))?;
                }
            }
        }
        self.control.note_progress();
        Ok(true)
    }

    /// Gets the minibatch of `work` and pulls its weights. `None` if the agenda must be read again.
    fn fetch(
        &mut self,
        session: &mut Session,
        work: Work,
        (step, dense): (u64, bool),
    ) -> Result<Option<Prepared>> {
        let lanes = if self.settings.use_async { 1 } else { session.agenda.open_leases() };
        let prepared = self.feed.take(session.agenda.upcoming(), lanes)?;
        let evaluation = matches!(work, Work::Evaluate { .. });
        let pull = Pull { step, dense, evaluation, lookups: &prepared.lookups };
        match (self.exchange(session, Some(pull))?, work) {
            (Pulled::Values(replies), _) => {
                session.link.unpack(pull, &replies, self.engine.dense_mut(), &mut self.rows)?;
                if evaluation {
                    session.reuse.invalidate();
                } else if dense {
                    session.reuse.pulled(self.engine.dense_mut());
                }
                return Ok(Some(prepared));
            }
            (Pulled::Past(_), Work::Evaluate { lease, .. }) => session.agenda.abandon(lease),
            (Pulled::Past(version), _) => session.agenda.skip_to(version),
            (Pulled::Again, _) => self.feed.put_back(work, prepared),
        }
        Ok(None)
    }

    /// Sends all that the servers are owed, with `pull`, and then reports the leases that ended.
    fn exchange(&self, session: &mut Session, pull: Option<Pull>) -> Result<Pulled> {
        let lanes = session.agenda.confirmations().filter(|_| !self.settings.use_async);
        let confirmations: Vec<_> =
            lanes.map(|(lane, until)| Confirmation { lane, until }).collect();
        let push = session.unsent.take();
        let pulled = if push.is_some() || pull.is_some() || !confirmations.is_empty() {
            let has_push = push.is_some();
            let exchange = session.link.exchange(push, &confirmations, pull);
            // A waiting pull may be waiting for a lane that this worker has just been given.
            let answer = self.wait_for(async {
                tokio::select! {
                    biased;
                    answer = exchange => Some(answer),
                    () = self.control.orders_change(), if !has_push => None,
                }
            });
            let Some(answer) = answer else { return Ok(Pulled::Again) };
            answer?
        } else {
            Pulled::Again
        };
        session
            .agenda
            .take_finished()
            .into_iter()
            .for_each(|lease| self.control.report_done(lease, None));
        Ok(pulled)
    }

    fn train(
        &mut self,
        session: &mut Session,
        (step, lane): (u64, u32),
        minibatch: MinibatchId,
        prepared: &Prepared,
    ) -> Result<()> {
        let inputs =
            inputs(prepared, &self.rows, (self.settings.seed, minibatch), self.plan.epoch_of(step));
        let loss = self.engine.train(inputs, &mut self.update)?;
        gradient::check_loss(loss)?;
        gradient::check_update(&self.update, self.spec, &self.ranges)?;
        if let Some(limit) = self.settings.clip_norm {
            gradient::clip(&mut self.update, self.spec, &self.ranges, limit);
        }
        let rate_factor = session.link.rate_scale * self.spec.schedule.factor(step, &self.plan);
        session.reuse.used(self.engine.dense_mut(), &self.update, rate_factor);
        let push = session.link.pack((step, lane), prepared, loss, &self.update);
        if self.settings.use_async {
            session.unsent = Some(push);
        } else {
            // Alone, since the next pull confirms it, and that needs every acknowledgement first.
            self.wait_for(session.link.exchange(Some(push), &[], None))?;
        }
        Ok(())
    }

    fn evaluate(
        &mut self,
        session: &mut Session,
        lease: LeaseId,
        (epochs, minibatch): (u64, MinibatchId),
        prepared: &Prepared,
    ) -> Result<()> {
        let inputs = inputs(prepared, &self.rows, (0, minibatch), epochs);
        self.predictions.clear();
        let wanted = (!self.spec.metrics.is_empty()).then_some(&mut self.predictions);
        let loss = self.engine.evaluate(inputs, wanted)?;
        gradient::check_loss(loss)?;
        gradient::check_predictions(&self.predictions)?;

        let earlier = session.scores.iter().position(|&(id, _)| id == lease);
        let mut score =
            earlier.map_or_else(MetricState::default, |at| session.scores.swap_remove(at).1);
        let batch = &prepared.batch;
        score.add_loss(batch.records(), loss);
        score.add(batch.schema().label(), &self.predictions, batch.labels(), batch.weights());
        session.agenda.advance(lease);
        if session.agenda.take_finished().contains(&lease) {
            self.control.report_done(lease, Some(&score));
        } else {
            session.scores.push((lease, score));
        }
        Ok(())
    }

    fn wait_for<T>(&self, future: impl Future<Output = T>) -> T {
        self.control.waiting(|| self.runtime.block_on(future))
    }
}

fn inputs<'a>(
    prepared: &'a Prepared,
    rows: &'a [Vec<f32>],
    (seed, minibatch): (u64, MinibatchId),
    epoch: u64,
) -> Inputs<'a> {
    let seed = Rng::new(seed, Purpose::Minibatch, &[minibatch.0]).bits();
    Inputs { batch: &prepared.batch, lookups: &prepared.lookups, rows, seed, epoch }
}
