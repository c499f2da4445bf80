//! Has servers make new copies of shards while the job trains: to replace those of a lost server, or to
//! divide the model among another number of servers.
//!
//! It runs beside the phases. They copy in rounds, each of the rows that changed during the last. Once the
//! rounds are short, [`Switching`](super::switching) pauses the job for the last one.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use gradhive_core::{Applied, Error, Holder, Role};
use gradhive_model::spec::FillRound;

use super::job::Job;
use super::loading::shard_config;
use super::pause::RETRY;
use super::run::{Run, place_on_servers};
use crate::journal::Instance;
use crate::layout::Layout;
use crate::outbox::{Attempt, Halt, Pending};
use crate::requests::Call;

/// A round this short is not worth another, and nor is one that took nearly as long as the last.
const SHORT_ROUND: Duration = Duration::from_millis(100);
const LEAST_SHRINKING: f64 = 0.8;
/// If the job can't switch for this long after a round, there is another, so that the last stays short.
const FRESH_FOR: Duration = Duration::from_millis(200);
/// After so many failures in a row, the job changes its number of servers through a checkpoint.
const MOST_FAILURES: u32 = 3;
/// The wait after a failure doubles up to so many times.
const MAX_DOUBLINGS: u32 = 8;

/// One attempt at getting to another layout.
#[derive(Debug)]
pub(super) struct Move {
    pub layout: Layout,
    /// By id.
    pub servers: Vec<Instance>,
    round: FillRound,
    /// When the present round began or, if none is under way, when the last one ended.
    since: Instant,
    last_took: Option<Duration>,
    has_converged: bool,
    asking: Option<Pending<bool>>,
}

impl Move {
    fn ask(&mut self, job: &mut Job) {
        self.asking = Some(send(job, &servers_of(&self.round), &self.round));
    }

    fn begin_round(&mut self, job: &mut Job) {
        (self.round.round, self.since) = (self.round.round + 1, job.clock.real);
        self.ask(job);
    }

    /// Begins the round that makes the copies exact. All the present ones are paused, with these steps.
    pub(super) fn begin_last_round(&mut self, job: &mut Job, applied: Applied) {
        (self.round.is_last, self.round.config.start) = (true, applied);
        self.begin_round(job);
    }

    /// Goes on once no round is under way. Fails if one has, or if a server that it needs is lost.
    pub(super) fn await_round(&mut self, job: &mut Job) -> Attempt<()> {
        let is_lost = |&(id, own): &(u32, &Instance)| job.members.servers.get(id) != Some(own);
        if let Some((id, _)) = (0..).zip(&self.servers).find(is_lost) {
            return Err(Error::failed(format!("ps {id} has left the job")).into());
        }
        while let Some(asking) = &self.asking {
            if job.outbox.answers(asking)?.contains(&false) {
                self.ask(job);
                continue;
            }
            let took = job.clock.real - std::mem::replace(&mut self.since, job.clock.real);
            tracing::info!(round = self.round.round, ?took, "servers have copied what had changed");
            let has_stalled =
                self.last_took.is_some_and(|last| took > last.mul_f64(LEAST_SHRINKING));
            self.has_converged |= took <= SHORT_ROUND || has_stalled;
            (self.last_took, self.asking) = (Some(took), None);
        }
        Ok(())
    }
}

/// Every server that has a copy, or is to have one.
fn servers_of(round: &FillRound) -> BTreeSet<Holder> {
    let placements = [&round.from].into_iter().chain(&round.to);
    placements.flat_map(|own| own.holders()).cloned().collect()
}

fn send(job: &mut Job, servers: &BTreeSet<Holder>, round: &FillRound) -> Pending<bool> {
    job.outbox.call_holders(round.from.generation, servers, Call::Fill(round.clone().into()))
}

#[derive(Debug, Default)]
pub(super) struct Mover {
    current: Option<Move>,
    attempts: u64,
    /// Attempts in a row that have failed.
    failures: u32,
    /// Tries in a row at which the copies could not be paused at one version.
    pub failed_pauses: u32,
    /// Neither an attempt nor a switch begins before this time.
    not_before: Option<Instant>,
    /// The calls that have servers drop what a failed attempt had made.
    clearing: Option<Pending<bool>>,
}

impl Mover {
    /// Forgets any move, since its generation is ending.
    pub(super) fn interrupt(&mut self) {
        *self = Self { attempts: self.attempts, ..Self::default() };
    }

    pub(super) fn is_copying(&self) -> bool {
        self.current.is_some()
    }

    /// Whether the job should switch as soon as it can, and so begin no checkpoint that can wait.
    pub(super) fn has_converged(&self, job: &Job) -> bool {
        self.may_go_on(job) && self.current.as_ref().is_some_and(|own| own.has_converged)
    }

    /// Whether the last round would be short if it began now.
    pub(super) fn is_ready(&self, job: &Job) -> bool {
        self.has_converged(job) && self.current.as_ref().is_some_and(|own| own.asking.is_none())
    }

    pub(super) fn has_given_up(&self) -> bool {
        self.failures >= MOST_FAILURES
    }

    fn may_go_on(&self, job: &Job) -> bool {
        self.not_before.is_none_or(|at| job.now() >= at)
    }

    /// Hands the move over for its last round.
    pub(super) fn take(&mut self) -> Option<Move> {
        self.current.take()
    }

    /// Takes it back, since the copies could not be paused at one version.
    pub(super) fn put_off(&mut self, job: &Job, unfinished: Move) {
        (self.current, self.not_before) = (Some(unfinished), Some(job.now() + RETRY));
        self.failed_pauses += 1;
    }

    /// Gives up an attempt. The job trains on, and there is another after a while.
    pub(super) fn fail(&mut self, job: &mut Job, failed: Move, error: &Error) {
        tracing::warn!("copying shards failed: {error}");
        self.not_before = Some(job.now() + RETRY * (1 << self.failures.min(MAX_DOUBLINGS)));
        self.failures += 1;
        if self.failures == MOST_FAILURES {
            let then = match failed.layout.0.len() == failed.round.from.shards.len() {
                true => "The job trains on, and tries again",
                false => "The job moves through a checkpoint instead",
            };
            job.outbox.tell(format!(
                "warning: the servers can't copy shards from each other: {error}. {then}"
            ));
        }
        self.attempts += 1;
        let servers = servers_of(&failed.round);
        let round = FillRound { to: None, attempt: self.attempts, is_last: false, ..failed.round };
        self.clearing = Some(send(job, &servers, &round));
    }
}

/// Takes the steps that it can. It never fails the job, which can do without a move.
pub(super) fn advance(job: &mut Job, run: &mut Run) {
    let Some(mut current) = run.mover.current.take().or_else(|| begin(job, run)) else { return };
    match current.await_round(job) {
        Err(Halt::Failed(error)) => return run.mover.fail(job, current, &error),
        Ok(()) if !current.has_converged || job.clock.real - current.since > FRESH_FOR => {
            current.begin_round(job)
        }
        _ => {}
    }
    run.mover.current = Some(current);
}

/// Begins a move, if the job has not the layout that it should have and the servers for that are there.
fn begin(job: &mut Job, run: &mut Run) -> Option<Move> {
    let (shards, copies) = (&run.layout.0, job.config.settings.ps_replicas as usize);
    let lacks =
        |&count: &usize| shards.len() != count || shards.iter().any(|own| own.len() != copies);
    // While the servers that were asked for are missing, a lost one is still replaced.
    let counts = [job.members.wanted.servers as usize, shards.len()];
    let mut counts = counts.into_iter().filter(|&count| count >= copies).filter(lacks);
    if shards.is_empty() || !run.mover.may_go_on(job) || job.stop.is_some() {
        return None;
    }
    let servers = counts.find_map(|count| job.members.servers.first(count as u32))?;
    let machines = Vec::from_iter((0..).zip(&servers).map(|(id, own)| machine(job, id, own)));
    let layout = Layout::spread(&machines, copies);
    let (from, loaded_in) = (run.placement().clone(), job.journal.loaded.as_ref()?.loaded_in);
    let to = place_on_servers(from.generation, &run.spec, &layout, |id| &servers[id as usize]);
    run.mover.attempts += 1;
    let round = FillRound {
        from,
        to: Some(to),
        attempt: run.mover.attempts,
        round: 0,
        is_last: false,
        config: shard_config(job, run, Applied::default(), job.journal.prior_steps),
        loaded_in,
    };
    let (since, asking) = (job.clock.real, Some(send(job, &servers_of(&round), &round)));
    Some(Move { layout, servers, round, since, last_took: None, has_converged: false, asking })
}

/// The node that the launcher has put a server on, or else the host in its address.
fn machine<'a>(job: &'a Job, id: u32, server: &'a Instance) -> &'a str {
    let node = job.reconciler.launched().get(&Role::Server(id)).and_then(|own| own.node.as_deref());
    node.or(server.addr.rsplit_once(':').map(|(host, _)| host)).unwrap_or_default()
}
