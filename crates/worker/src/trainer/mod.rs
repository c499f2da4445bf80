//! The compute thread. It carries out what the [`WorkerProtocol`] decides: pull, compute, push.

mod evaluating;

use std::sync::Arc;
use std::time::{Duration, Instant};

use gradhive_control::{Exchange, Next, Pulled, Work};
use gradhive_core::settings::Settings;
use gradhive_core::{Error, MinibatchId, Placement, Plan, Result, Task};
use gradhive_data::JobData;
use gradhive_model::engine::Engine;
use gradhive_model::lookup::row_ranges;
use gradhive_model::spec::ModelSpec;
use gradhive_ps::Replica;
use gradhive_rpc::Reply;
use gradhive_score::Ranker;
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

use crate::access::{Halt, ServerAccess};
use crate::control::{Control, TaskResult};
use crate::evaluator::Evaluator;
use crate::feed::{Feed, Prepared, Preparer};
use crate::framework::{self, Framework};
use crate::link::Link;
use crate::router::{Pull, pull_replies};
use crate::session::Session;
use crate::stopwatch::{Phase, ServerTimes, Stopwatch};
use crate::stream::StreamReader;
use crate::{compare, gradient};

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
    /// Whether the weights that the engine has last been given are on its device already.
    is_uploaded: bool,
    feed: Feed,
    evaluator: Evaluator<'a>,
    /// Once an evaluation has ranked the catalogue.
    ranker: Option<Arc<Ranker>>,
    watch: Stopwatch,
    /// Driven by this thread, so that a call needs no hand-over, unless the job prefetches.
    runtime: &'a Runtime,
    control: &'a Control,
}

impl<'a> Trainer<'a> {
    pub(crate) fn new(
        (settings, data, spec): (&'a Settings, &'a JobData, &'a ModelSpec),
        (engine, framework): (Box<dyn Engine>, &'a dyn Framework),
        (runtime, control): (&'a Runtime, &'a Control),
        stream: Option<StreamReader>,
    ) -> Self {
        Self {
            settings,
            plan: data.plan(),
            spec,
            feed: Feed::start(Preparer::new(data, (spec, &*engine), settings.seed), stream),
            engine,
            framework,
            data,
            reached_epoch: None,
            is_uploaded: false,
            evaluator: Evaluator::new(spec, data),
            ranker: None,
            watch: Stopwatch::new(Instant::now()),
            runtime,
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
            if let Some(assignment) = self.control.new_assignment() {
                if assignment.ended {
                    return Ok(());
                }
                session.take_if(|own| own.link.servers.generation() != assignment.generation);
                if let (None, Some(placement)) = (&session, &assignment.placement) {
                    session = Some(self.open((access, replica), placement)?);
                }
                session.iter_mut().for_each(|own| own.assign(&assignment.leases));
            }
            match session.as_mut().map_or(Ok(false), |session| self.step(session)) {
                Ok(true) => {}
                Ok(false) => {
                    self.wait_for(self.control.assignment_changes());
                    self.lap(Phase::Wait);
                }
                Err(Halt::Superseded) => session = None,
                // No other worker would fare better, so the job fails.
                Err(Halt::Call(error)) if error.is_out_of_memory() => {
                    return Err(Halt::Fault(error.into()));
                }
                Err(Halt::Call(error)) => {
                    // A server may have been lost, and then the master will begin a generation.
                    tracing::warn!("{error}");
                    let (grace, next) = (access.grace(&error), self.control.generation_ends());
                    self.wait_for(gradhive_process::timeout_awake(grace, next))
                        .ok_or(Halt::Call(error))?;
                    session = None;
                }
                Err(Halt::Fault(error)) if !self.engine.has_sound_device() => {
                    return Err(Halt::Device(error.within("its GPU has failed")));
                }
                Err(fault) => return Err(fault),
            }
        }
    }

    fn open(
        &mut self,
        (access, replica): (&ServerAccess, Option<&Replica>),
        placement: &Placement,
    ) -> Result<Session<'a>> {
        self.control.enter(placement.generation);
        self.feed.enter(placement.generation);
        self.watch.discard(Instant::now());
        let servers = access.connect_to_push(placement)?;
        let link =
            Link::new((servers, replica.cloned()), self.settings, self.control.link_status());
        Ok(Session::new((self.settings, self.plan, self.spec), placement, link))
    }

    /// Does what the protocol asks for next. False if that is to wait.
    fn step(&mut self, session: &mut Session) -> Result<bool, Halt> {
        let next_work = session.protocol.upcoming().next();
        if let Some(work) = next_work {
            self.rewind_for(session, work)?;
        }
        match session.protocol.next() {
            Next::Wait => return Ok(false),
            Next::Exchange(exchange) => self.exchange(session, &exchange)?,
            Next::Compute { work, overlap } => {
                gradhive_process::advise_huge_pages();
                self.compute(session, work, overlap)?;
                session.protocol.computed(work);
            }
        }
        for lease in session.protocol.take_finished() {
            self.control.report_done(lease, session.take_result(lease));
        }
        self.control.note_progress();
        Ok(true)
    }

    /// Builds the model anew if `work` is of an earlier epoch than it has seen. Nothing else undoes its
    /// end-of-epoch hook, or brings back its first weights.
    fn rewind_for(&mut self, session: &mut Session, work: Work) -> Result<()> {
        let epoch = match work {
            Work::Initialize { .. } => None,
            Work::Train { step, .. } => Some(self.plan.epoch_of(step)),
            Work::Evaluate { epochs, .. } => Some(epochs),
            Work::Conclude { .. } | Work::Compare { .. } => return Ok(()),
        };
        if epoch < std::mem::replace(&mut self.reached_epoch, epoch) {
            self.engine = framework::build(self.framework, self.settings, self.data)?.0;
            session.reuse.invalidate();
            session.protocol.discard_weights();
            session.router.discard_weights();
        }
        Ok(())
    }

    fn exchange(&mut self, session: &mut Session, exchange: &Exchange) -> Result<(), Halt> {
        let prepared = self.read_for(session, exchange, 0)?;
        let pull = self.pull_for(session, exchange, prepared.as_ref());
        // There is none if its minibatch has yet to be read, since waiting for that would hold up this one.
        let next = exchange.early_pull.and_then(|work| Some((work, self.feed.peek(work)?)));
        let sending = session.send(exchange, pull, next);
        let ended = self.call(async {
            tokio::select! {
                biased;
                sent = sending => sent.map(Some),
                () = self.control.assignment_changes(), if exchange.may_be_dropped() => Ok(None),
            }
        })?;
        let Some(sent) = ended else {
            self.lap(Phase::Wait);
            exchange
                .pull
                .zip(prepared)
                .into_iter()
                .for_each(|(work, own)| self.feed.put_back(work, own));
            return Ok(());
        };
        let replies = session.replies_of(sent);
        let phase = if pull.is_some() { Phase::Pull } else { Phase::Push };
        self.watch.lap_exchange(server_times(&replies), phase, Instant::now());
        let pulled = self.receive(session, exchange, pull, replies)?;
        self.keep(session, exchange, prepared, pulled);
        Ok(())
    }

    /// Waits for the minibatch that `exchange` pulls for, which comes after `skipped` upcoming ones.
    fn read_for(
        &mut self,
        session: &Session,
        exchange: &Exchange,
        skipped: usize,
    ) -> Result<Option<Prepared>, Halt> {
        let (upcoming, runs) =
            (session.protocol.upcoming().skip(skipped), session.protocol.interleaved_runs());
        let prepared = exchange.pull.map(|_| self.feed.take(upcoming, runs)).transpose()?;
        if prepared.is_some() {
            self.lap(Phase::Read);
        }
        Ok(prepared)
    }

    fn pull_for<'p>(
        &self,
        session: &Session,
        exchange: &Exchange,
        prepared: Option<&'p Prepared>,
    ) -> Option<Pull<'p>> {
        let lookups = &prepared?.lookups;
        match exchange.pull? {
            Work::Train { step, .. } => {
                // Weights that were prefetched for other work may be of any age.
                let dense = self.settings.prefetch
                    || session.reuse.is_due(step, session.router.dense_version());
                Some(Pull { step, dense, evaluation: false, lookups })
            }
            Work::Evaluate { version, first, .. } => {
                Some(Pull { step: version, dense: first, evaluation: true, lookups })
            }
            Work::Initialize { .. } | Work::Conclude { .. } | Work::Compare { .. } => None,
        }
    }

    /// Tells the protocol that `exchange` has ended, and gives the engine any weights that it brought.
    fn receive(
        &mut self,
        session: &mut Session,
        exchange: &Exchange,
        pull: Option<Pull>,
        replies: Vec<Reply>,
    ) -> Result<Pulled> {
        let pulled = session.protocol.exchanged(exchange, &pull_replies(&replies));
        let Some(pull) = pull.filter(|_| pulled == Pulled::Weights) else { return Ok(pulled) };
        let rows = row_ranges(pull.lookups, &self.spec.tables).last().map_or(0, |last| last.end);
        session.payoff.note(&replies, rows);
        self.is_uploaded = false;
        session.router.unpack(pull, replies, &mut *self.engine)?;
        if pull.evaluation {
            session.reuse.invalidate();
        } else if pull.dense {
            session.reuse.pulled(&mut *self.engine);
        }
        self.lap(Phase::Pull);
        Ok(pulled)
    }

    /// Keeps the minibatch that `exchange` pulled for, if it is still needed.
    fn keep(
        &mut self,
        session: &mut Session,
        exchange: &Exchange,
        prepared: Option<Prepared>,
        pulled: Pulled,
    ) {
        match (pulled, exchange.pull.zip(prepared)) {
            (Pulled::Weights, Some((_, prepared))) => session.pulled = Some(prepared),
            (Pulled::Later, Some((work, prepared))) => self.feed.put_back(work, prepared),
            _ => {}
        }
    }

    fn compute(
        &mut self,
        session: &mut Session,
        work: Work,
        overlap: Option<Exchange>,
    ) -> Result<(), Halt> {
        let mut pulled = || session.pulled.take().expect("the protocol pulls before it computes");
        let result = match work {
            Work::Train { lease, step, lane, minibatch } => {
                let prepared = pulled();
                if self.data.stream.is_some() && prepared.batch.records() > 0 {
                    let (inputs, mut score) =
                        (prepared.inputs((0, minibatch), 0), session.take_score(lease));
                    self.evaluator.add(&mut *self.engine, (step, minibatch, inputs), &mut score)?;
                    session.results.push((lease, TaskResult::Score(score)));
                }
                return self.train(session, (step, lane, minibatch), prepared, overlap);
            }
            Work::Evaluate { lease, version, epochs, minibatch, .. } => {
                let prepared = pulled();
                let Some(score) =
                    self.evaluate(session, (lease, version, epochs), (minibatch, prepared))?
                else {
                    session.protocol.abandon(lease);
                    return Ok(());
                };
                TaskResult::Score(score)
            }
            Work::Initialize { .. } => return self.initialize(session),
            Work::Conclude { lease } | Work::Compare { lease } => {
                match session.protocol.task(lease) {
                    Some(Task::Conclude { sums }) => self.conclude(sums)?,
                    Some(Task::Compare { saved_json }) => {
                        let saved = serde_json::from_slice(saved_json).map_err(Error::failed)?;
                        let job = (self.settings, self.data);
                        TaskResult::Reshapings(compare::compare(self.framework, job, &saved)?)
                    }
                    _ => TaskResult::None,
                }
            }
        };
        session.results.push((work.lease(), result));
        Ok(())
    }

    /// Writes the model's first weights to the servers.
    fn initialize(&mut self, session: &Session) -> Result<(), Halt> {
        let (runtime, control) = (self.runtime, self.control);
        let write = session.link.servers.write_dense(0, self.engine.dense_mut());
        match call(runtime, control, write) {
            // Another worker did it while this one was thought dead.
            Err(Halt::Call(error)) if error.code() == Some(tonic::Code::AlreadyExists) => Ok(()),
            written => written,
        }
    }

    /// Computes a minibatch on the weights at hand, and packs its gradient.
    fn train(
        &mut self,
        session: &mut Session,
        (step, lane, minibatch): (u64, u32, MinibatchId),
        prepared: Prepared,
        overlap: Option<Exchange>,
    ) -> Result<(), Halt> {
        let placed = move |e: Error| e.within(format!("step {} (minibatch {minibatch})", step + 1));
        let inputs = prepared.inputs((self.settings.seed, minibatch), self.plan.epoch_of(step));
        let basis = session.router.basis.clone();
        let rate_factor = session.router.rate_scale * self.spec.schedule.factor(step, &self.plan);
        session.reuse.used();
        let launch = |this: &mut Self| {
            let pending = match inputs.batch.records() {
                0 => gradient::no_update(this.spec),
                _ => this.engine.train(inputs).map_err(placed)?,
            };
            this.lap(Phase::Compute);
            Ok(pending)
        };
        let pending = match overlap {
            Some(exchange) => self.exchange_during(session, &exchange, launch)?,
            None => launch(self)?,
        };
        let mut update = pending().map_err(placed)?;
        self.lap(Phase::Compute);
        gradient::drop_frozen(&mut update, self.spec);
        session.router.note_update(&update);
        let (packer, clip_norm) = (session.packer.clone(), self.settings.clip_norm);
        let finish = move || {
            gradient::check_update(&update, &packer.spec).map_err(placed)?;
            clip_norm
                .into_iter()
                .for_each(|limit| gradient::clip(&mut update, &packer.spec, limit));
            let contents = (prepared.batch.records(), &prepared.lookups[..]);
            Result::<_>::Ok((packer.pack((step, lane), &basis, contents, &update), update))
        };
        session.unsent = Some(if self.settings.prefetch {
            // The thread that sends it does this too, while the next minibatch is computed.
            Box::new(move || Ok(finish()?.0))
        } else {
            let (push, update) = finish()?;
            session.reuse.follow(&mut *self.engine, &update, rate_factor);
            Box::new(move || Ok(push))
        });
        self.lap(Phase::Push);
        let (totals, own_time) = self.watch.end_minibatch();
        self.control.note_minibatch(totals, own_time);
        Ok(())
    }

    /// Runs `exchange` on the runtime's own thread, while `compute` does the present minibatch.
    fn exchange_during<T>(
        &mut self,
        session: &mut Session,
        exchange: &Exchange,
        compute: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T, Halt> {
        let prepared = self.read_for(session, exchange, 1)?;
        let pull = self.pull_for(session, exchange, prepared.as_ref());
        // Dropping it cancels the calls.
        let mut background = JoinSet::new();
        background.spawn_on(session.send(exchange, pull, None), self.runtime.handle());
        let computed = compute(self)?;
        if !self.is_uploaded {
            // A GPU may still be copying from the memory that the pull will land in.
            self.engine.wait_for_device()?;
        }
        let sent = self.call(async {
            let joined = background.join_next().await.expect("one task was started");
            joined.unwrap_or_else(|failure| std::panic::resume_unwind(failure.into_panic()))
        })?;
        let replies = session.replies_of(sent);
        // The push was applied first, so during compute.
        let times = ServerTimes { push: Duration::ZERO, ..server_times(&replies) };
        self.watch.lap_exchange(times, Phase::Pull, Instant::now());
        let pulled = self.receive(session, exchange, pull, replies)?;
        if let Some(next) =
            prepared.as_ref().filter(|own| pulled == Pulled::Weights && own.batch.records() > 0)
        {
            self.engine.upload_ahead(next.inputs((0, MinibatchId(0)), 0))?;
            self.is_uploaded = true;
        }
        self.keep(session, exchange, prepared, pulled);
        Ok(computed)
    }

    fn call<T>(&self, calls: impl Future<Output = Result<T, Halt>>) -> Result<T, Halt> {
        call(self.runtime, self.control, calls)
    }

    fn wait_for<T>(&self, future: impl Future<Output = T>) -> T {
        self.control.waiting(|| self.runtime.block_on(future))
    }

    fn lap(&mut self, phase: Phase) {
        self.watch.lap(phase, Instant::now());
    }
}

/// Waits for calls to the servers, unless their generation ends first.
fn call<T>(
    runtime: &Runtime,
    control: &Control,
    calls: impl Future<Output = Result<T, impl Into<Halt>>>,
) -> Result<T, Halt> {
    let either = async {
        tokio::select! {
            biased;
            answer = calls => answer.map_err(Into::into),
            () = control.generation_ends() => Err(Halt::Superseded),
        }
    };
    control.waiting(|| runtime.block_on(either))
}

fn server_times(replies: &[Reply]) -> ServerTimes {
    let longest = |time: fn(&Reply) -> u64| {
        Duration::from_micros(replies.iter().map(time).max().unwrap_or(0))
    };
    ServerTimes { push: longest(|own| own.header.push_us), wait: longest(|own| own.header.wait_us) }
}
