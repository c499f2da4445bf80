//! The compute thread: pull, compute, push.

use std::time::Instant;

use gradhive_core::random::{Purpose, Rng};
use gradhive_core::settings::Settings;
use gradhive_core::{Error, Generation, LeaseId, MinibatchId, Plan, Result, Task};
use gradhive_data::JobData;
use gradhive_model::internal::{Engine, Inputs, MetricState, ModelSpec};
use gradhive_ps::Replica;
use gradhive_rpc::Reply;
use tokio::runtime::Runtime;

use crate::access::{Halt, ServerAccess};
use crate::control::{Control, Score};
use crate::exchange::{Link, Pull, Pulled};
use crate::feed::{Feed, Prepared};
use crate::reuse::DenseReuse;
use crate::scorer::Scorer;
use crate::session::{Session, Waiter};
use crate::stopwatch::{Phase, Stopwatch};
use crate::{Agenda, Framework, Work, compare, gradient, role};

/// A model with its data and buffers. It outlives any one generation.
pub(crate) struct Trainer<'a> {
    settings: &'a Settings,
    plan: Plan,
    spec: &'a ModelSpec,
    engine: Box<dyn Engine>,
    /// With these two the model can be built again.
    framework: &'a dyn Framework,
    data: &'a JobData,
    /// The latest epoch that the engine has pulled weights for, if any.
    reached_epoch: Option<u64>,
    feed: Feed,
    scorer: Scorer<'a>,
    watch: Stopwatch,
    waiter: Waiter<'a>,
    control: &'a Control,
}

impl<'a> Trainer<'a> {
    pub(crate) fn new(
        (settings, data, spec): (&'a Settings, &'a JobData, &'a ModelSpec),
        (engine, framework): (Box<dyn Engine>, &'a dyn Framework),
        runtime: &'a Runtime,
        control: &'a Control,
    ) -> Self {
        Self {
            settings,
            plan: data.plan(),
            spec,
            feed: Feed::start(data, spec.tables.clone(), engine.transform(), settings.seed),
            engine,
            framework,
            data,
            reached_epoch: None,
            scorer: Scorer::new(spec, data),
            watch: Stopwatch::new(Instant::now()),
            waiter: Waiter { runtime, control },
            control,
        }
    }

    /// Works until the master has nothing more, ever.
    pub(crate) fn run(
        &mut self,
        access: &ServerAccess,
        replica: Option<&Replica>,
    ) -> Result<(), Halt> {
        let mut session: Option<Session> = None;
        loop {
            if let Some(orders) = self.control.new_orders() {
                if orders.ended {
                    return Ok(());
                }
                if session.as_ref().map(|s| s.link.servers.generation()) != Some(orders.generation)
                {
                    session =
                        self.open((access, replica), orders.generation, &orders.server_addrs)?;
                    self.watch.discard(Instant::now());
                }
                session.iter_mut().for_each(|session| session.agenda.assign(&orders.leases));
            }
            match session.as_mut().map_or(Ok(false), |session| self.work(session)) {
                Ok(true) => {}
                Ok(false) => {
                    self.waiter.wait_for(self.control.orders_change());
                    self.lap(Phase::Wait);
                }
                Err(Halt::Superseded) => session = None,
                Err(Halt::Call(error)) => {
                    // A server may have been lost, and then the master will begin a generation.
                    tracing::warn!("{error}");
                    let next = gradhive_launch::timeout_awake(
                        access.grace(&error),
                        self.control.generation_ends(),
                    );
                    self.waiter.wait_for(next).ok_or(Halt::Call(error))?;
                    session = None;
                }
                Err(fault) => return Err(fault),
            }
        }
    }

    fn open(
        &self,
        (access, replica): (&ServerAccess, Option<&Replica>),
        generation: Generation,
        addrs: &[String],
    ) -> Result<Option<Session<'a>>> {
        if addrs.is_empty() {
            return Ok(None);
        }
        self.control.enter(generation);
        Ok(Some(Session {
            link: Link::new(
                (access.connect_to_push(addrs, generation)?, replica.cloned()),
                self.spec,
                self.settings.wire_precision,
                self.control.call_times(),
            ),
            agenda: Agenda::new(self.plan),
            reuse: DenseReuse::new(self.settings, self.spec),
            is_async: self.settings.use_async,
            unsent: None,
            prefetched: None,
            scores: Vec::new(),
            waiter: self.waiter,
        }))
    }

    /// Does one piece of work. False if there was none.
    fn work(&mut self, session: &mut Session) -> Result<bool, Halt> {
        let Some(work) = session.agenda.upcoming().next() else {
            session.prefetched = None;
            session.exchange(None, &mut self.watch)?;
            return Ok(false);
        };
        gradhive_launch::advise_huge_pages();
        match work {
            Work::Initialize { lease } => {
                self.rewind_to(session, None)?;
                let dense = self.engine.dense_mut();
                match self.waiter.call(session.link.servers.write_dense(dense.len(), 0, dense)) {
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
                // Weights that were prefetched for other work may be of any age.
                let dense = self.settings.prefetch
                    || session.reuse.is_due(step, session.link.dense_version());
                if let Some(prepared) = self.fetch(session, work, (step, dense))? {
                    self.train(session, (step, lane), minibatch, &prepared)?;
                    self.control
                        .note_pace(start.elapsed().saturating_sub(self.control.take_waited()));
                    self.control.note_times(self.watch.end_minibatch());
                    session.agenda.advance(lease);
                }
            }
            Work::Evaluate { lease, version, epochs, minibatch, first } => {
                self.rewind_to(session, Some(epochs))?;
                if let Some(prepared) = self.fetch(session, work, (version, first))? {
                    self.evaluate(session, lease, (version, epochs, minibatch), &prepared)?;
                }
                self.watch.discard(Instant::now());
            }
            Work::Conclude { lease } => self.conclude(&mut session.agenda, lease)?,
            Work::Compare { lease } => self.compare(&mut session.agenda, lease)?,
        }
        self.control.note_progress();
        Ok(true)
    }

    /// Builds the model anew if the job has gone back to an earlier `epoch`, or to before the first:
    /// nothing else undoes its end-of-epoch hook, or brings back its first weights.
    fn rewind_to(&mut self, session: &mut Session, epoch: Option<u64>) -> Result<()> {
        if epoch < std::mem::replace(&mut self.reached_epoch, epoch) {
            self.engine = role::build(self.framework, self.settings, self.data)?.0;
            session.reuse.invalidate();
            session.prefetched = None;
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
        if let Some((_, prepared)) = session.prefetched.take().filter(|&(of, _)| of == work) {
            return Ok(Some(prepared));
        }
        let lanes = if self.settings.use_async { 1 } else { session.agenda.open_leases() };
        let prepared = self.feed.take(session.agenda.upcoming(), lanes)?;
        self.lap(Phase::Read);
        let evaluation = matches!(work, Work::Evaluate { .. });
        let pull = Pull { step, dense, evaluation, lookups: &prepared.lookups };
        match (session.exchange(Some(pull), &mut self.watch)?, work) {
            (Pulled::Values(replies), _) => {
                self.take_weights(session, pull, replies)?;
                return Ok(Some(prepared));
            }
            (Pulled::Past(_), Work::Evaluate { lease, .. }) => session.agenda.abandon(lease),
            (Pulled::Past(version), _) => session.agenda.skip_to(version),
            (Pulled::Applied, Work::Train { lease, .. }) => session.agenda.advance(lease),
            (Pulled::Again | Pulled::Applied, _) => self.feed.put_back(work, prepared),
        }
        Ok(None)
    }

    fn take_weights(
        &mut self,
        session: &mut Session,
        pull: Pull,
        replies: Vec<Reply>,
    ) -> Result<()> {
        session.link.unpack(pull, replies, &mut *self.engine)?;
        if pull.evaluation {
            session.reuse.invalidate();
        } else if pull.dense {
            session.reuse.pulled(&mut *self.engine);
        }
        self.engine.upload()?;
        self.lap(Phase::Pull);
        Ok(())
    }

    /// Computes a minibatch on the weights at hand, and pushes.
    fn train(
        &mut self,
        session: &mut Session,
        (step, lane): (u64, u32),
        minibatch: MinibatchId,
        prepared: &Prepared,
    ) -> Result<(), Halt> {
        let placed = |e: Error| e.within(format!("step {} (minibatch {minibatch})", step + 1));
        let inputs = inputs(prepared, (self.settings.seed, minibatch), self.plan.epoch_of(step));
        let versions = session.link.versions.clone();
        let rate_factor = session.link.rate_scale * self.spec.schedule.factor(step, &self.plan);
        session.reuse.used();
        let launch = |this: &mut Self| {
            let pending = this.engine.train(inputs).map_err(placed)?;
            this.lap(Phase::Compute);
            Ok(pending)
        };
        let pending = match self.settings.prefetch {
            true => self.prefetch_during(session, launch)?,
            false => launch(self)?,
        };
        let mut update = pending().map_err(placed)?;
        self.lap(Phase::Compute);
        gradient::check_update(&update, self.spec).map_err(placed)?;
        if let Some(limit) = self.settings.clip_norm {
            gradient::clip(&mut update, self.spec, limit);
        }
        session.reuse.follow(&mut *self.engine, &update, rate_factor);
        let push = session.link.pack((step, lane), &versions, prepared, &update);
        drop(update);
        session.push(push, &mut self.watch)
    }

    /// Sends the last push and pulls for the next minibatch, while `compute` does the present one.
    fn prefetch_during<T>(
        &mut self,
        session: &mut Session,
        compute: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T, Halt> {
        let next = match session.agenda.upcoming().nth(1) {
            Some(work @ Work::Train { step, .. }) => {
                Some((work, step, self.feed.take(session.agenda.upcoming().skip(1), 1)?))
            }
            _ => None,
        };
        self.lap(Phase::Read);
        let pull = next.as_ref().map(|&(_, step, Prepared { ref lookups, .. })| Pull {
            step,
            dense: true,
            evaluation: false,
            lookups,
        });
        let background = session.begin_exchange(pull);
        let computed = compute(self)?;
        let pulled = session.end_exchange(background, &mut self.watch)?;
        if let (Some(pull), Pulled::Values(replies)) = (pull, pulled) {
            self.take_weights(session, pull, replies)?;
            session.prefetched = next.map(|(work, _, prepared)| (work, prepared));
        } else if let Some((work, _, prepared)) = next {
            self.feed.put_back(work, prepared);
        }
        Ok(computed)
    }

    fn evaluate(
        &mut self,
        session: &mut Session,
        lease: LeaseId,
        (version, epochs, minibatch): (u64, u64, MinibatchId),
        prepared: &Prepared,
    ) -> Result<()> {
        let inputs = inputs(prepared, (0, minibatch), epochs);
        let earlier = session.scores.iter().position(|&(id, _)| id == lease);
        let mut score = earlier.map_or_else(Score::default, |at| session.scores.swap_remove(at).1);
        self.scorer.add(&mut *self.engine, (version, minibatch, inputs), &mut score)?;
        score.metrics.ids.add(&self.spec.tables, &prepared.lookups, &session.link.stored);
        session.agenda.advance(lease);
        if session.agenda.take_finished().contains(&lease) {
            self.control.report_done(lease, Some(&score));
        } else {
            session.scores.push((lease, score));
        }
        Ok(())
    }

    fn conclude(&mut self, agenda: &mut Agenda, lease: LeaseId) -> Result<()> {
        let Some(Task::Conclude { sums_json }) = agenda.task(lease) else { return Ok(()) };
        let sums: Vec<Vec<f64>> = serde_json::from_slice(sums_json).map_err(|_| {
            Error::failed("the sums of the model's own metrics overflow; scale them")
        })?;
        let metrics = MetricState::concluded(self.engine.conclude(&sums)?);
        agenda.abandon(lease);
        self.control.report_done(lease, Some(&Score { metrics, outputs: Vec::new() }));
        Ok(())
    }

    fn compare(&mut self, agenda: &mut Agenda, lease: LeaseId) -> Result<()> {
        let Some(Task::Compare { saved_json }) = agenda.task(lease) else { return Ok(()) };
        let saved = serde_json::from_slice(saved_json).map_err(Error::failed)?;
        let reshapings = compare::compare(self.framework, (self.settings, self.data), &saved)?;
        agenda.abandon(lease);
        self.control.report_comparison(lease, &reshapings);
        Ok(())
    }

    fn lap(&mut self, phase: Phase) {
        self.watch.lap(phase, Instant::now());
    }
}

fn inputs(prepared: &Prepared, (seed, minibatch): (u64, MinibatchId), epoch: u64) -> Inputs<'_> {
    let seed = Rng::new(seed, Purpose::Minibatch, &[minibatch.0]).bits();
    Inputs { batch: &prepared.batch, lookups: &prepared.lookups, seed, epoch }
}
