//! The compute thread: pull, compute, push.

use std::ops::Range;
use std::time::Instant;

use gradhive_core::random::{Purpose, Rng};
use gradhive_core::settings::Settings;
use gradhive_core::{Generation, LeaseId, MinibatchId, Plan, Result};
use gradhive_data::JobData;
use gradhive_model::internal::{Engine, Inputs, MetricState, ModelSpec, Update};
use gradhive_rpc::CallError;
use gradhive_rpc::proto::exchange_request::Confirmation;
use tokio::runtime::Runtime;

use crate::access::{Halt, ServerAccess};
use crate::control::Control;
use crate::exchange::{Link, Pull, Pulled, Push};
use crate::feed::{Feed, Prepared};
use crate::reuse::DenseReuse;
use crate::{Agenda, Work, gradient};

/// Builds the model again.
pub(crate) type Rebuild<'a> = &'a dyn Fn() -> Result<Box<dyn Engine>>;

/// A model with its data and buffers. It outlives any one generation.
pub(crate) struct Trainer<'a> {
    settings: &'a Settings,
    plan: Plan,
    spec: &'a ModelSpec,
    ranges: Vec<Range<usize>>,
    engine: Box<dyn Engine>,
    rebuild: Rebuild<'a>,
    /// The latest epoch that the engine has pulled weights for, if any.
    reached_epoch: Option<u64>,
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
        (engine, rebuild): (Box<dyn Engine>, Rebuild<'a>),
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
            rebuild,
            reached_epoch: None,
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
    pub(crate) fn run(&mut self, access: &ServerAccess) -> Result<(), Halt> {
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
            match session.as_mut().map_or(Ok(false), |session| self.work(session)) {
                Ok(true) => {}
                Ok(false) => self.wait_for(self.control.orders_change()),
                Err(Halt::Superseded) => session = None,
                Err(Halt::Call(error)) => {
                    // A server may have been lost, and then the master will begin a generation.
                    tracing::warn!("{error}");
                    let next = gradhive_launch::timeout_awake(
                        access.grace(&error),
                        self.control.generation_ends(),
                    );
                    self.wait_for(next).ok_or(Halt::Call(error))?;
                    session = None;
                }
                Err(fault) => return Err(fault),
            }
        }
    }

    fn open(
        &self,
        access: &ServerAccess,
        generation: Generation,
        addrs: &[String],
    ) -> Result<Option<Session>> {
        if addrs.is_empty() {
            return Ok(None);
        }
        self.control.enter(generation);
        Ok(Some(Session {
            link: Link::new(access.connect(addrs, generation)?, self.spec),
            agenda: Agenda::new(self.plan),
            reuse: DenseReuse::new(self.settings, self.spec),
            unsent: None,
            scores: Vec::new(),
        }))
    }

    /// Does one piece of work. False if there was none.
    fn work(&mut self, session: &mut Session) -> Result<bool, Halt> {
        let Some(work) = session.agenda.upcoming().next() else {
            self.exchange(session, None)?;
            return Ok(false);
        };
        match work {
            Work::Initialize { lease } => {
                self.rewind_to(session, None)?;
                let dense = &self.engine.dense_mut().to_vec();
                let writing = session.link.servers.write_dense(dense.len(), 0, dense);
                match self.call(writing) {
                    // Another worker did it while this one was thought dead.
                    Err(Halt::Call(error)) if error.code() == Some(tonic::Code::AlreadyExists) => {}
                    written => written?,
                }
                session.agenda.abandon(lease);
                self.control.report_done(lease, None);
            }
            Work::Train { lease, step, lane, minibatch } => {
                self.rewind_to(session, Some(self.plan.epoch_of(step)))?;
                self.control.take_waited();
                let start = Instant::now();
                let dense = session.reuse.is_due(step, session.link.dense_version());
                if let Some(prepared) = self.fetch(session, work, (step, dense))? {
                    let place = || format!("step {} (minibatch {minibatch})", step + 1);
                    let push = self
                        .train(session, (step, lane), minibatch, &prepared)
                        .map_err(|e| e.within(place()))?;
                    self.control
                        .note_pace(start.elapsed().saturating_sub(self.control.take_waited()));
                    if self.settings.use_async {
                        session.unsent = Some(push);
                    } else {
                        // Alone, since the next pull confirms it, and that needs every acknowledgement first.
                        self.call(session.link.exchange(Some(push), &[], None))?;
                    }
                    session.agenda.advance(lease);
                }
            }
            Work::Evaluate { lease, version, epochs, minibatch, first } => {
                self.rewind_to(session, Some(epochs))?;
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

    /// Builds the model anew if the job has gone back to an earlier `epoch`, or to before the first:
    /// nothing else undoes its end-of-epoch hook, or brings back its first weights.
    fn rewind_to(&mut self, session: &mut Session, epoch: Option<u64>) -> Result<()> {
        if epoch < std::mem::replace(&mut self.reached_epoch, epoch) {
            self.engine = (self.rebuild)()?;
            session.reuse.invalidate();
        }
        Ok(())
    }

    /// Gets the minibatch of `work` and pulls its weights. `None` if the agenda must be read again.
    fn fetch(
        &mut self,
        session: &mut Session,
        work: Work,
        (step, dense): (u64, bool),
    ) -> Result<Option<Prepared>, Halt> {
        let lanes = if self.settings.use_async { 1 } else { session.agenda.open_leases() };
        let prepared = self.feed.take(session.agenda.upcoming(), lanes)?;
        let evaluation = matches!(work, Work::Evaluate { .. });
        let pull = Pull { step, dense, evaluation, lookups: &prepared.lookups };
        match (self.exchange(session, Some(pull))?, work) {
            (Pulled::Values(replies), _) => {
                session.link.unpack(pull, replies, self.engine.dense_mut(), &mut self.rows)?;
                if evaluation {
                    session.reuse.invalidate();
                } else if dense {
                    session.reuse.pulled(self.engine.dense_mut());
                }
                return Ok(Some(prepared));
            }
            (Pulled::Past(_), Work::Evaluate { lease, .. }) => session.agenda.abandon(lease),
            (Pulled::Past(version), _) => session.agenda.skip_to(version),
            (Pulled::Applied, Work::Train { lease, .. }) => session.agenda.advance(lease),
            (Pulled::Again | Pulled::Applied, _) => self.feed.put_back(work, prepared),
        }
        Ok(None)
    }

    /// Sends all that the servers are owed, with `pull`, and then reports the leases that ended.
    fn exchange(&self, session: &mut Session, pull: Option<Pull>) -> Result<Pulled, Halt> {
        let lanes = session.agenda.confirmations().filter(|_| !self.settings.use_async);
        let confirmations: Vec<_> =
            lanes.map(|(lane, until)| Confirmation { lane, until }).collect();
        let push = session.unsent.take();
        let pulled = if push.is_some() || pull.is_some() || !confirmations.is_empty() {
            let has_push = push.is_some();
            let exchange = session.link.exchange(push, &confirmations, pull);
            // A waiting pull may be waiting for a lane that this worker has just been given.
            let answer = self.call(async {
                tokio::select! {
                    biased;
                    answer = exchange => answer.map(Some),
                    () = self.control.orders_change(), if !has_push => Ok(None),
                }
            })?;
            let Some(answer) = answer else { return Ok(Pulled::Again) };
            answer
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
    ) -> Result<Push> {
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
        Ok(session.link.pack((step, lane), prepared, loss, &self.update))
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

    /// Waits for a call to the servers, unless their generation ends first.
    fn call<T>(&self, call: impl Future<Output = Result<T, CallError>>) -> Result<T, Halt> {
        self.wait_for(async {
            tokio::select! {
                biased;
                answer = call => answer.map_err(Halt::Call),
                () = self.control.generation_ends() => Err(Halt::Superseded),
            }
        })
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
