//! Waits for the processes that will hold the model: servers, or in an all-reduce job the workers.

use std::time::{Duration, Instant};

use gradhive_core::{Error, Role, WorkerId};

use super::job::Job;
use super::run::Run;
use super::status::Activity;
use super::watchdog::{ConnectTimer, no_worker};
use crate::journal::Instance;
use crate::layout::Layout;
use crate::outbox::{Attempt, Halt, wait_until};

/// For an earlier master's workers to find this one. They try several times a second.
const REJOIN_WAIT: Duration = Duration::from_secs(2);
/// Heartbeats are well under this far apart.
const LATE_HEARTBEAT: Duration = Duration::from_millis(1500);

type Holders = Vec<(Role, Instance)>;

#[derive(Debug)]
pub(super) struct Gathering {
    timer: ConnectTimer,
    /// Until this time, the workers of an earlier master are waited for.
    rejoin_until: Instant,
}

impl Gathering {
    pub(super) fn begin(job: &mut Job, run: &mut Run) -> Self {
        run.holders.clear();
        run.was_live = false;
        job.set_activity(match job.config.settings.is_allreduce() {
            true => Activity::WaitingForWorkers,
            false => Activity::WaitingForServers,
        });
        let wait = if run.rollbacks.has_recovered { Duration::ZERO } else { REJOIN_WAIT };
        Self { timer: ConnectTimer::start(job), rejoin_until: job.now() + wait }
    }

    /// Gives the holders, and which of them are to have which shard.
    pub(super) fn advance(&mut self, job: &mut Job) -> Attempt<(Holders, Layout)> {
        match job.config.settings.is_allreduce() {
            true => Ok((self.workers(job)?, Layout::default())),
            false => self.servers(job),
        }
    }

    /// The servers that hold the model, if every shard still has a copy, and else as many as are wanted.
    fn servers(&mut self, job: &mut Job) -> Attempt<(Holders, Layout)> {
        let layout = surviving_copies(job)
            .unwrap_or_else(|| Layout::plain(job.members.wanted.servers as usize));
        let (ids, servers) = (layout.servers(), &job.members.servers);
        let Some(id) = ids.iter().find(|&&id| !servers.answers(id)) else {
            let holders =
                ids.iter().filter_map(|&id| Some((Role::Server(id), servers.get(id)?.clone())));
            let holders = holders.collect();
            job.members.servers_in_use = layout.0.len() as u32;
            return Ok((holders, layout));
        };
        wait_until(self.timer.has_run_out(job))?;
        let usual = format!(
            "check that gradhive-ps --ps-id {id} was started, its log, and its --master-addr"
        );
        let why = job.reconciler.cause_of_absence().unwrap_or(usual);
        let timeout = job.config.connect_timeout;
        Err(Halt::Failed(Error::failed(format!("gave up on ps {id} after {timeout}; {why}"))))
    }

    /// All the workers that there are. A job that is stopping needs only one that has the model, and
    /// must not wait for the rest.
    fn workers(&mut self, job: &Job) -> Attempt<Holders> {
        let earlier = earlier_holders(job);
        wait_until(
            job.now() >= self.rejoin_until || earlier.iter().all(|own| job.members.has(own)),
        )?;
        let mut found =
            Vec::from_iter(job.members.replicas().map(|(role, own)| (role, own.clone())));
        if job.stop.is_some() {
            let is_late = |role: Role| {
                let silence = job.members.scheduler.silence_of(WorkerId(role.parts().1), job.now());
                silence.is_none_or(|silence| silence >= LATE_HEARTBEAT)
            };
            let with_model = found.into_iter().filter(|(_, own)| earlier.contains(own));
            found = Vec::from_iter(with_model.min_by_key(|(role, _)| is_late(*role)));
        }
        if !found.is_empty() {
            return Ok(found);
        }
        wait_until(self.timer.has_run_out(job))?;
        Err(Halt::Failed(no_worker(job)))
    }
}

/// The copies on servers that are still part of the job, unless some shard has none.
pub(super) fn surviving_copies(job: &Job) -> Option<Layout> {
    let loaded = job.journal.loaded.as_ref()?;
    loaded.layout.among(|id| job.members.servers.get(id) == loaded.instances.get(id as usize))
}

/// Those that the journal says hold the model.
fn earlier_holders(job: &Job) -> &[Instance] {
    job.journal.loaded.as_ref().map_or(&[], |loaded| &loaded.instances)
}
