//! Leaves the present servers with nothing lost: to stop, because one has been told to end, or to change
//! their number when they can't copy from each other. They take a last checkpoint, and apply nothing after it.

use gradhive_core::{Error, Holder, Role};

use super::checkpoints::AfterSave;
use super::job::Job;
use super::pause::RETRY;
use super::run::Run;
use super::status::Activity;
use crate::cluster::{Departure, Loss};
use crate::messages::Action;
use crate::outbox::{Attempt, wait_until};

/// A stop gives up on its checkpoint after this many tries.
const STOP_TRIES: u32 = 5;

#[derive(Debug)]
pub(super) enum Draining {
    /// Waits for any checkpoint that is under way, and then begins the last.
    Beginning,
    Saving,
    /// Stores that these servers no longer hold the job.
    Journaling,
}

pub(super) enum Drained {
    /// The job goes on from the checkpoint, on whichever servers it has then.
    Released,
    /// It ends, for this reason.
    Stopped(Error),
    /// No checkpoint could be taken, since some servers lack a push that others have. Training goes on
    /// for a moment, so that it is made again.
    NotYet,
}

/// Whether a shard's last copy is on a server that has been told to end, or another number of servers is
/// ready and the model can't be moved to them.
pub(super) fn must_leave_servers(job: &Job, run: &Run) -> bool {
    let (servers, wanted) = (&job.members.servers, job.members.wanted.servers);
    let cannot_move = !run.is_live || run.mover.has_given_up();
    !can_spare_leaving_servers(job, run)
        || (cannot_move && wanted != run.layout.0.len() as u32 && servers.first(wanted).is_some())
}

fn can_spare_leaving_servers(job: &Job, run: &Run) -> bool {
    let leaving = Vec::from_iter(job.members.servers.leaving().map(Role::Server));
    // One that has stopped answering may be about to be lost.
    let is_silent = |role| matches!(role, Role::Server(id) if !job.members.servers.answers(id));
    leaving.is_empty()
        || run.placement().outlives(|role| leaving.contains(&role) || is_silent(role))
}

/// Lets the servers that have been told to end go at once, if the job has other copies of all they hold.
pub(super) fn dismiss_spare_servers(job: &mut Job, run: &Run) {
    if can_spare_leaving_servers(job, run) {
        dismiss_leaving_servers(job, "holds nothing that the others lack");
    }
}

impl Draining {
    pub(super) fn begin(job: &mut Job) -> Self {
        job.set_activity(Activity::SavingCheckpoint);
        Self::Beginning
    }

    pub(super) fn advance(&mut self, job: &mut Job, run: &mut Run) -> Attempt<Drained> {
        if let Self::Beginning = self {
            wait_until(run.checkpoints.is_idle())?;
            // Otherwise they hold a model that is only being scored or exported, and is stored already.
            if run.is_live {
                let placement = run.placement().clone();
                run.checkpoints.begin(job, &placement, AfterSave::StayPaused);
            }
            *self = Self::Saving;
        }
        if let Self::Saving = self {
            wait_until(run.checkpoints.is_idle())?;
            if let Some(outcome) = after_checkpoint(job, run) {
                return Ok(outcome);
            }
            run.suspend(job);
            job.journal.loaded = None;
            *self = Self::Journaling;
        }
        job.sync_journal()?;
        dismiss_leaving_servers(job, "has handed over its share");
        Ok(Drained::Released)
    }
}

/// How draining ends, unless it goes on to release the servers.
fn after_checkpoint(job: &mut Job, run: &mut Run) -> Option<Drained> {
    let failed_tries = if run.is_live { run.checkpoints.failed_tries() } else { 0 };
    let saved = run.checkpoints.latest().filter(|_| run.is_live && failed_tries == 0).cloned();
    if let Some(applied) = &saved {
        run.meter.observe(applied.clone(), job.clock.real);
        run.show_progress(job);
    }
    match (job.stop.clone(), failed_tries) {
        (None, 0) => None,
        (Some(why), 0) => {
            let saved =
                saved.map(|applied| format!("saved a checkpoint of step {}", applied.version()));
            saved.into_iter().for_each(|news| job.outbox.tell(news));
            Some(Drained::Stopped(why))
        }
        (Some(why), STOP_TRIES..) => {
            job.outbox.tell(
                "the servers were out of step, so the job will resume from its last checkpoint",
            );
            Some(Drained::Stopped(why))
        }
        _ => {
            run.drain_after = Some(job.now() + RETRY);
            Some(Drained::NotYet)
        }
    }
}

fn dismiss_leaving_servers(job: &mut Job, why: &str) {
    for id in Vec::from_iter(job.members.servers.leaving()) {
        let (role, Some(instance)) = (Role::Server(id), job.members.servers.get(id).cloned())
        else {
            continue;
        };
        let cause = format!("{role} was asked to end, and {why}");
        job.members.lose(Loss::new(role, Departure::Preempted, cause), job.clock.awake);
        let server = Holder { role, addr: instance.addr };
        job.outbox.push(Action::Dismiss(server, instance.incarnation));
    }
}
