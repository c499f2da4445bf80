//! Applies each event to what the coordinator knows. Nothing here depends on the phase.

use gradhive_core::settings::Settings;
use gradhive_core::{Error, ErrorKind, Exit, Generation, LeaseId, Role, Task, printable};
use gradhive_storage::EventKind;

use super::Coordinator;
use super::blame::Death;
use super::job::Job;
use crate::cluster::{Counts, Departure, ExitEffect, Loss, View, WorkerInfo};
use crate::journal::Instance;
use crate::messages::{Action, Applicant, Event, Identity, Refusal, TaskResult};
use crate::requests::StoreOp;

/// Borrows from a [`Job`] what the reconciler needs, which leaves its other fields free.
macro_rules! view {
    ($job:expr) => {
        &View {
            config: &$job.config,
            members: &$job.members,
            now: $job.clock.awake,
            accepts_workers: $job.admission.is_open(),
            has_started: $job.progress.started,
            is_stopping: $job.stop.is_some(),
        }
    };
}

impl Coordinator {
    pub(super) fn apply(&mut self, event: Event) -> Result<(), Refusal> {
        let (has_ended, job) = (self.outcome().is_some(), &mut self.job);
        let now = job.now();
        let mut outcome = Ok(());
        match event {
            Event::Tick | Event::Launched(_) | Event::Exited(_) if has_ended => {}
            Event::Tick => {
                job.members
                    .expire(now)
                    .into_iter()
                    .for_each(|role| job.reconciler.kill_later(role));
                self.pinger.tick((&job.config, &job.members), &mut job.outbox, now);
                outcome = self.watchdog.tick(job);
            }
            Event::Answered(id, answer) => outcome = job.outbox.receive(id, answer),
            Event::Pinged(ping, answer) => {
                let is_launched = job.reconciler.launched().contains_key(&ping.to.role);
                let cluster = (&job.config, &mut job.members);
                outcome = self.pinger.receive((ping, answer), cluster, is_launched, now);
            }
            Event::ServerRegistered { id, instance, leaving } => {
                register_server(job, id, instance, leaving)?;
            }
            Event::WorkerJoined(applicant) => self.join(*applicant)?,
            Event::Heartbeat(worker, beat) => {
                if let Some(server) = job.members.hear(worker, &beat, now)? {
                    job.outbox.tell(format!(
                        "warning: worker {} can't reach {} at {}, though the master can; its work \
                         goes to the other workers until it can. Check the network between the two",
                        worker.id, server.role, server.addr
                    ));
                }
            }
            Event::TaskDone { worker, generation, lease, result } => {
                complete_task(job, worker, (generation, lease), result)?;
            }
            Event::WorkerFailed { worker, generation, error } => {
                outcome = note_failure(job, worker, generation, &error);
            }
            Event::WorkerLeft { worker, cause, preempted } => {
                if job.members.withdraw(worker, now) {
                    let (role, cause) = (Role::Worker(worker.id.0), printable(&cause));
                    self.record_loss(match preempted {
                        true => {
                            Loss::new(role, Departure::Preempted, format!("{role} was {cause}"))
                        }
                        false => {
                            Loss::new(role, Departure::Crashed, format!("{role} left: {cause}"))
                        }
                    });
                }
            }
            Event::Launched(launched) => {
                outcome = job.reconciler.reconcile(launched, view!(job), &mut job.outbox);
            }
            Event::Exited(exit) => self.note_exit(&exit),
            Event::Scale { workers, servers } => {
                scale(job, workers, servers).map_err(Refusal::Invalid)?;
            }
            Event::Reviewed(review) => job.reviewer.hear(review, now),
            Event::Stop(why) => job.request_stop(why),
            Event::Fail(error) => outcome = Err(error),
        }
        outcome.unwrap_or_else(|error| self.end(Err(error)));
        Ok(())
    }

    fn join(&mut self, applicant: Applicant) -> Result<(), Refusal> {
        self.job.admission.check_data(&applicant)?;
        if let Err(error) = self.job.admission.check_code(&applicant, &self.job.config) {
            // Any other worker that this master started would have the same code.
            if self.job.config.launches() {
                self.end(Err(error.clone()));
            }
            return Err(Refusal::Invalid(error));
        }
        self.job.admission.admit(&applicant)?;
        let Applicant { identity, addr, pid, replica_addr, processor, .. } = applicant;
        let replica =
            replica_addr.map(|addr| Instance { addr, incarnation: identity.incarnation, pid });
        let now = self.job.now();
        // With a launcher, real deaths are reported separately. So a new process under an old id doesn't
        // count against the old one's tasks.
        let departure =
            if self.job.config.launches() { Departure::Preempted } else { Departure::Crashed };
        self.job.members.join(identity, WorkerInfo { addr, pid, replica }, departure, now)?;
        // The loss of any process that it replaces is recorded first, so that `note_joined` clears it.
        self.record_losses();
        self.job.reconciler.note_joined(Role::Worker(identity.id.0));
        tracing::info!("worker {} joined", identity.id);
        super::processors::note(&mut self.job, identity.id, processor);
        Ok(())
    }

    fn note_exit(&mut self, exit: &Exit) {
        let (loss, now) = (self.job.reconciler.loss_of(exit), self.job.now());
        let was_member = self.job.members.lose_for_good(loss, now);
        self.record_losses();
        let job = &mut self.job;
        match job.reconciler.note_exit((exit, was_member), view!(job), &mut job.outbox) {
            ExitEffect::GoOn => {}
            ExitEffect::Stop(why) => job.request_stop(why),
            ExitEffect::Fail(error) => self.end(Err(error)),
        }
    }

    pub(super) fn record_losses(&mut self) {
        self.job.members.take_losses().into_iter().for_each(|loss| self.record_loss(loss));
    }

    /// Tells the user of a loss, and keeps it until its cost is known.
    fn record_loss(&mut self, loss: Loss) {
        let (has_ended, job) = (self.outcome().is_some(), &mut self.job);
        job.reconciler.note_loss(&loss);
        job.outbox.push(Action::Forget(loss.role));
        match loss.role {
            _ if has_ended => {}
            Role::Server(id) if id < job.members.servers_in_use => {
                job.outbox.tell_as(EventKind::Lost, &loss.cause);
                job.open_losses.servers.push(loss);
            }
            Role::Worker(id) => {
                let is_retired = id >= job.members.wanted.workers
                    && job.reconciler.launched().contains_key(&loss.role);
                if !is_retired {
                    // If it held a copy of the model, recovery tells what its loss costs.
                    let cost = match job.config.settings.is_allreduce() {
                        true => "",
                        false => ". Only its minibatches in flight are redone",
                    };
                    job.outbox.tell_as(EventKind::Lost, format!("{}{cost}", loss.cause));
                    job.record_recovery(loss.role, loss.cause.clone(), 0);
                }
                if !loss.tasks.is_empty() && loss.departure != Departure::Preempted {
                    job.open_losses.workers.push(Death {
                        worker: gradhive_core::WorkerId(id),
                        cause: loss.cause,
                        is_external: loss.departure == Departure::Vanished,
                        noticed: job.clock.real,
                        tasks: loss.tasks,
                    });
                }
            }
            Role::Server(_) | Role::Master => {}
        }
    }
}

fn register_server(
    job: &mut Job,
    id: u32,
    instance: Instance,
    leaving: bool,
) -> Result<(), Refusal> {
    let (count, now) = (job.members.server_places(), job.now());
    if id >= count {
        return Err(Refusal::Invalid(Error::input(format!(
            "--ps-id is {id}, but the job has {count} servers, numbered from 0"
        ))));
    }
    // Servers in `--ps-addrs` are known by their answers to pings at those addresses.
    if !job.config.server_addrs.is_empty() {
        return Ok(());
    }
    let cause = "stopped answering, and another took its place";
    job.members.register_server((id, instance, leaving), cause, now)
}

fn is_serving(job: &Job, generation: Generation) -> bool {
    job.members.serving().is_some_and(|placement| placement.generation == generation)
}

/// Ends a lease and keeps its result, unless the report comes too late to matter.
fn complete_task(
    job: &mut Job,
    worker: Identity,
    (generation, lease): (Generation, LeaseId),
    result: TaskResult,
) -> Result<(), Refusal> {
    let held = job.members.scheduler.leases(worker).map_or(&[][..], |(_, held)| held);
    let Some(held) = held.iter().find(|held| held.id == lease && is_serving(job, generation))
    else {
        return Ok(());
    };
    match (&held.task, result) {
        (Task::Evaluate { minibatches, .. }, TaskResult::Scores(scores)) => {
            job.results.scores.add(minibatches.clone(), *scores);
        }
        (Task::Conclude { .. }, TaskResult::Scores(scores)) => {
            job.results.scores.add(0..1, *scores)
        }
        (Task::Compare { .. }, TaskResult::Reshapings(found)) => job.results.reshapings = found,
        (Task::Train { .. }, TaskResult::Scores(scores)) => job.results.first_sight.merge(&scores),
        (Task::Initialize | Task::Train { .. }, _) => {}
        _ => return Err(Refusal::Invalid(Error::input("the report lacks its task's result"))),
    }
    job.members.scheduler.complete(worker, lease, job.clock.awake);
    Ok(())
}

/// Returns the job's error, if a worker's failure is the job's too.
fn note_failure(
    job: &mut Job,
    worker: Identity,
    generation: Generation,
    error: &Error,
) -> Result<(), Error> {
    let while_starting = generation == Generation(0);
    // A worker that was given up on may fail for that very reason.
    let is_current = is_serving(job, generation) && job.members.scheduler.leases(worker).is_ok();
    if !while_starting && !is_current {
        return Ok(());
    }
    job.members.withdraw(worker, job.clock.awake);
    let message = printable(&error.message);
    let has_taken_over = job.config.predecessor.is_some() && job.journal.loaded.is_some();
    match error.kind {
        // Others have built the model, so the fault is this worker's alone.
        _ if while_starting && (job.progress.started || has_taken_over) => {
            job.outbox.tell(format!("worker {} could not start: {message}", worker.id));
            Ok(())
        }
        ErrorKind::Input => Err(Error::input(message)),
        _ => Err(Error::failed(message).within(format!("worker {}", worker.id))),
    }
}

fn scale(job: &mut Job, workers: Option<u32>, servers: Option<u32>) -> Result<(), Error> {
    if workers.is_some() && !job.config.launches() {
        return Err(Error::input(
            "this job's workers are started by hand; start another with its own --worker-id, or end one with SIGTERM",
        ));
    }
    if servers.is_some() && !job.config.server_addrs.is_empty() {
        return Err(Error::input(
            "this job's servers are named by --ps-addrs; stop it, and resume it with another list",
        ));
    }
    let before = job.members.wanted;
    let wanted = Counts {
        workers: workers.unwrap_or(before.workers),
        servers: servers.unwrap_or(before.servers),
    };
    let settings = Settings {
        num_workers: wanted.workers,
        num_ps_pods: wanted.servers,
        min_workers: job.config.settings.min_workers.min(wanted.workers).max(1),
        ..job.config.settings.clone()
    };
    settings.check_ranges()?;
    if workers.is_some() {
        job.config.settings.min_workers = settings.min_workers;
    }
    // A master that takes over reads the counts from there. A call that is repeated, because the store
    // is slow, must not make the store's queue longer.
    if wanted != before {
        job.outbox.store_in_background(StoreOp::WriteSettings(settings.into()));
    }
    job.members.wanted = wanted;
    job.reconciler.reset_relaunches(|role| workers.is_some() && matches!(role, Role::Worker(_)));

    let team = crate::wording::team(wanted.workers, wanted.servers);
    job.outbox.tell_as(EventKind::Scaling, format!("scaling to {team}"));
    let spares = crate::wording::spares(&job.config.settings, wanted.workers);
    spares.filter(|_| workers.is_some()).into_iter().for_each(|note| job.outbox.tell(note));
    if wanted.servers > before.servers && !job.config.launches() {
        let last = wanted.servers - 1;
        job.outbox
            .tell(format!("start servers up to --ps-id {last}; the job moves once they are there"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use gradhive_core::WorkerId;
    use gradhive_core::settings::Span;

    use super::*;
    use crate::journal::{Journal, LoadedModel};
    use crate::{JobConfig, Progress, Purpose};

    #[test]
    fn a_worker_that_cannot_start_fails_a_new_job_but_not_one_that_a_new_master_takes_over() {
        for predecessor in [None, Some("the master was killed".to_owned())] {
            let (now, is_new) = (Instant::now(), predecessor.is_none());
            let config = JobConfig {
                settings: Settings::default(),
                purpose: Purpose::Train,
                inherits_metrics: false,
                is_reviewed: false,
                server_addrs: Vec::new(),
                connect_timeout: Span(Duration::from_secs(120)),
                silence_timeout: Span(Duration::from_secs(25)),
                predecessor,
                began_s: 0.0,
                elapsed_at_start: Duration::ZERO,
            };
            let loaded = LoadedModel {
                instances: Vec::new(),
                layout: Default::default(),
                moved_in: Generation(0),
                loaded_in: Generation(2),
                digest: 0,
                are_replicas: false,
            };
            let journal = Journal { loaded: Some(loaded), ..Journal::default() };
            let mut coordinator = Coordinator::new(config, Some(journal), Progress::default(), now);
            let failure = Event::WorkerFailed {
                worker: Identity { id: WorkerId(0), incarnation: 1 },
                generation: Generation(0),
                error: Error::failed("its GPU is gone"),
            };
            coordinator.handle(now, failure).unwrap();
            assert_eq!(coordinator.outcome().is_some(), is_new);
        }
    }
}
