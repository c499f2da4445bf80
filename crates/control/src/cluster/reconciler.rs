//! Keeps as many processes running as the job wants: starts, relaunches and retires them.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::discriminant;
use std::time::{Duration, Instant};

use gradhive_core::settings::Span;
use gradhive_core::{BROKEN_TIMEOUT, Error, Exit, Member, Result, Role, Stage, WorkerId};
use gradhive_storage::EventKind;

use super::capacity::make_room;
use super::membership::{Departure, Loss, Membership};
use crate::config::JobConfig;
use crate::messages::{Action, ProcessCommand};
use crate::outbox::Outbox;

/// Between workers that are retired to make room for a server.
const RETIRING_PAUSE: Duration = Duration::from_secs(5);

/// What the reconciler needs to know of the job.
pub(crate) struct View<'a> {
    pub config: &'a JobConfig,
    pub members: &'a Membership,
    pub now: Instant,
    /// The data is indexed, so workers can build their models.
    pub accepts_workers: bool,
    /// The model has been loaded once.
    pub has_started: bool,
    pub is_stopping: bool,
}

/// What the end of a process means for the job.
#[derive(Debug)]
pub(crate) enum ExitEffect {
    GoOn,
    /// End it after a checkpoint.
    Stop(Error),
    /// End it at once.
    Fail(Error),
}

#[derive(Debug, Default)]
pub(crate) struct Reconciler {
    /// The launcher's processes, as it last listed them.
    launched: BTreeMap<Role, Member>,
    /// Asked to end, since the job was scaled down or a server needs their room.
    retiring: BTreeSet<Role>,
    /// Given up on, and perhaps still running.
    to_kill: BTreeSet<Role>,
    /// Losses that the user has been told of, of processes that the launcher has yet to see end.
    reported_lost: BTreeMap<Role, Loss>,
    /// Since when each process has been running without being part of the job.
    absent_since: BTreeMap<Role, Instant>,
    /// Since when each process that can't start has been stuck, and in which stage.
    stuck: BTreeMap<Role, (Instant, Stage)>,
    /// How often each process has died since the job last got further.
    deaths: BTreeMap<Role, u32>,
    /// How the last process to end unasked did so.
    last_crash: Option<String>,
    /// When a worker may next be retired for a server.
    retire_at: Option<Instant>,
}

fn is_surplus(members: &Membership, role: Role) -> bool {
    match role {
        Role::Worker(id) => id >= members.wanted.workers,
        Role::Server(id) => id >= members.server_places(),
        Role::Master => false,
    }
}

impl Reconciler {
    pub(crate) fn launched(&self) -> &BTreeMap<Role, Member> {
        &self.launched
    }

    /// Whether a process is late because its machine is fetching its image.
    pub(crate) fn is_pulling(&self) -> bool {
        self.launched.values().any(|member| member.stage == Stage::Pulling)
    }

    /// Why processes are missing, if the launcher knows. Servers come first, since workers wait for them.
    pub(crate) fn cause_of_absence(&self) -> Option<String> {
        let hindrance = self.launched.values().find_map(|member| member.hindrance.clone());
        hindrance.or_else(|| self.last_crash.clone())
    }

    pub(crate) fn note_joined(&mut self, role: Role) {
        self.reported_lost.remove(&role);
        self.last_crash = None;
    }

    pub(crate) fn note_loss(&mut self, loss: &Loss) {
        if self.launched.contains_key(&loss.role) {
            self.reported_lost.insert(loss.role, loss.clone());
        }
        if loss.may_linger {
            self.kill_later(loss.role);
        }
    }

    pub(crate) fn kill_later(&mut self, role: Role) {
        self.to_kill.insert(role);
    }

    /// Gives all their relaunches back to the processes for which `is_reset` holds.
    pub(crate) fn reset_relaunches(&mut self, is_reset: impl Fn(Role) -> bool) {
        self.deaths.retain(|&role, _| !is_reset(role));
    }

    fn has_relaunches(&self, role: Role, config: &JobConfig) -> bool {
        self.deaths.get(&role).is_none_or(|&deaths| deaths <= config.settings.max_relaunches)
    }

    /// Compares the launcher's processes with what the job wants, and commands the difference.
    pub(crate) fn reconcile(
        &mut self,
        launched: BTreeMap<Role, Member>,
        job: &View,
        outbox: &mut Outbox,
    ) -> Result<()> {
        self.launched = launched;
        self.give_up_on_absent(job, outbox);
        let mut commands = Vec::new();
        for &role in self.launched.keys() {
            if is_surplus(job.members, role) && self.retiring.insert(role) {
                // A worker is given time to hand back its leases. A surplus server holds nothing.
                let is_worker = matches!(role, Role::Worker(_));
                let command =
                    if is_worker { ProcessCommand::Terminate } else { ProcessCommand::Kill };
                commands.push((role, command));
            }
        }
        let to_kill = std::mem::take(&mut self.to_kill);
        commands.extend(to_kill.into_iter().map(|role| (role, ProcessCommand::Kill)));

        let wanted = job.members.wanted;
        let workers = if self.make_room_for_servers(job, outbox) { 0 } else { wanted.workers };
        for role in (0..wanted.servers).map(Role::Server).chain((0..workers).map(Role::Worker)) {
            let is_missing = !self.launched.contains_key(&role);
            if is_missing && !job.is_stopping && self.has_relaunches(role, job.config) {
                commands.push((role, ProcessCommand::Start));
            }
        }
        commands
            .into_iter()
            .for_each(|(role, command)| outbox.push(Action::Process(role, command)));
        self.report_stuck(job, outbox)
    }

    /// Kills processes that have been running for too long without joining, so that they are relaunched.
    fn give_up_on_absent(&mut self, job: &View, outbox: &mut Outbox) {
        let is_absent = |role: Role| match role {
            Role::Server(id) => job.members.servers.get(id).is_none(),
            Role::Worker(id) => job.accepts_workers && !job.members.scheduler.has(WorkerId(id)),
            Role::Master => false,
        };
        let running = self.launched.iter().filter(|(_, member)| member.stage == Stage::Running);
        let absent = running.map(|(&role, _)| role).filter(|&role| is_absent(role));
        let since = |role| (role, self.absent_since.get(&role).copied().unwrap_or(job.now));
        self.absent_since = absent.map(since).collect();

        for (&role, since) in &mut self.absent_since {
            let limit = match role {
                Role::Server(_) => job.config.silence_timeout,
                // A worker has a model to build. It gets half, so that its replacement has time too.
                _ => Span(job.config.connect_timeout.0 / 2),
            };
            if job.now - *since <= limit.0 {
                continue;
            }
            *since = job.now;
            let cause = format!(
                "{role} didn't join in {limit} (see {}; --connect-timeout gives a worker longer)",
                job.config.folder().logs().path(role).display()
            );
            let loss = Loss::new(role, Departure::Crashed, cause.clone());
            if self.reported_lost.insert(role, loss).is_none() {
                outbox.tell_as(EventKind::Lost, cause);
            }
            self.to_kill.insert(role);
        }
    }

    /// True while a server waits for a machine, during which no worker may be started.
    fn make_room_for_servers(&mut self, job: &View, outbox: &mut Outbox) -> bool {
        let needed = match job.members.servers_in_use {
            0 => job.members.wanted.servers,
            in_use => in_use.min(job.members.wanted.servers),
        };
        let room = make_room(&self.launched, needed);
        for role in room.withdrawn.into_iter().filter(|&role| self.retiring.insert(role)) {
            outbox.push(Action::Process(role, ProcessCommand::Kill));
        }
        match room.spare {
            Some(_) if self.retire_at.is_some_and(|at| job.now < at) => return true,
            Some(role) if self.retiring.insert(role) => {
                outbox.tell(format!("{role} makes room for a server"));
                outbox.push(Action::Process(role, ProcessCommand::Terminate));
            }
            _ => {}
        }
        self.retire_at = Some(job.now + RETIRING_PAUSE);
        room.holds_back
    }

    /// Says what keeps processes from starting, and fails a job that can't begin.
    fn report_stuck(&mut self, job: &View, outbox: &mut Outbox) -> Result<()> {
        let launched = &self.launched;
        self.stuck
            .retain(|role, _| launched.get(role).is_some_and(|own| own.stage != Stage::Running));
        for (role, Member { stage, hindrance, .. }) in launched {
            let Some(why) = hindrance else { continue };
            let is_alike = |other: &Role| discriminant(other) == discriminant(role);
            if self.stuck.get(role).is_none_or(|(_, known)| known != stage) {
                // A hundred workers are mostly stuck for one reason, so it is told once.
                if !self.stuck.iter().any(|(other, (_, known))| is_alike(other) && known == stage) {
                    outbox.tell(why);
                }
                self.stuck.insert(*role, (job.now, *stage));
            }
            let has_begun = job.has_started || job.config.predecessor.is_some();
            let runs =
                |(other, own): (&Role, &Member)| is_alike(other) && own.stage == Stage::Running;
            if *stage == Stage::Broken
                && !has_begun
                && !launched.iter().any(runs)
                && job.now - self.stuck[role].0 >= BROKEN_TIMEOUT
            {
                return Err(Error::input(why));
            }
        }
        Ok(())
    }

    /// The loss that `exit` is, if the process was still part of the job.
    pub(crate) fn loss_of(&self, exit: &Exit) -> Loss {
        let departure = match exit.code {
            _ if exit.preempted || self.retiring.contains(&exit.role) => Departure::Preempted,
            Some(_) => Departure::Crashed,
            None => Departure::Vanished,
        };
        Loss::new(exit.role, departure, exit.description.clone())
    }

    /// Counts the end of a process against its relaunches. The user has been told of it already if
    /// it `was_member` of the job.
    pub(crate) fn note_exit(
        &mut self,
        (exit, was_member): (&Exit, bool),
        job: &View,
        outbox: &mut Outbox,
    ) -> ExitEffect {
        let (role, config) = (exit.role, job.config);
        // A loss that was reported before the exit has the truer cause.
        let reported = self.reported_lost.remove(&role);
        let is_told = was_member || reported.is_some();
        let Loss { cause, departure, .. } = reported.unwrap_or_else(|| self.loss_of(exit));
        self.launched.remove(&role);
        self.retiring.remove(&role);
        self.to_kill.remove(&role);
        self.absent_since.remove(&role);
        if is_surplus(job.members, role) || job.is_stopping || departure == Departure::Preempted {
            return ExitEffect::GoOn;
        }
        self.last_crash = Some(cause.clone());
        if !is_told {
            // It chose to exit before the job had begun, and would do so again.
            if !job.has_started && exit.code.is_some() && config.predecessor.is_none() {
                return ExitEffect::Fail(Error::failed(cause));
            }
            outbox.tell_as(EventKind::Lost, &cause);
        }
        *self.deaths.entry(role).or_default() += 1;
        if self.has_relaunches(role, config) {
            return ExitEffect::GoOn;
        }
        let spent =
            format!("{role} has used up --max-relaunches {}", config.settings.max_relaunches);
        let failure = Error::failed(format!("{spent}; the last time, {cause}"));
        let mut workers = (0..job.members.wanted.workers).map(Role::Worker);
        let others_remain = job.members.scheduler.workers() > 0
            || workers.any(|other| self.has_relaunches(other, config));
        match role {
            Role::Worker(_) if others_remain => {
                outbox.tell(format!("{spent}; the job goes on without it"));
                ExitEffect::GoOn
            }
            Role::Worker(_) => ExitEffect::Stop(failure),
            // The other copies may still be saved.
            _ if config.settings.ps_replicas > 1 => ExitEffect::Stop(failure),
            _ => ExitEffect::Fail(failure),
        }
    }
}
