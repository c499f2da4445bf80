//! Takes checkpoints. The servers write them while training goes on, and the master completes them.

use std::time::{Duration, Instant};

use gradhive_core::{Result, Role, WorkerId};
use gradhive_rpc::Servers;
use gradhive_storage::{Checkpoint, CheckpointId, Contents};

use super::{Driver, RETRY};
use crate::cluster;
use crate::job::State;
use crate::journal::Pending;

/// How long paused asynchronous servers wait for pushes in flight. It doubles while that fails.
const ALIGN_PATIENCE: Duration = Duration::from_millis(150);
const MAX_DOUBLINGS: u32 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Urgency {
    /// Left out if the last is still being written.
    Routine,
    Needed,
    /// The servers stay paused, so that nothing after it is lost with them.
    Last,
}

impl Driver<'_> {
    /// Begins a checkpoint of the servers as they stand, unless there is one. False if it couldn't.
    pub(super) async fn checkpoint(&mut self, servers: &Servers, urgency: Urgency) -> Result<bool> {
        let (job, servers) = (self.job, &self.keepers(servers));
        if !self.complete_checkpoint(servers, urgency != Urgency::Routine).await? {
            return Ok(false);
        }
        self.serial += 1;
        let (serial, start, stays) = (self.serial, Instant::now(), urgency == Urgency::Last);
        let patience = ALIGN_PATIENCE * (1 << self.failed_cuts.min(MAX_DOUBLINGS));
        let Some(applied) = cluster::cut(servers, serial, patience).await? else {
            tracing::warn!("a push had reached only some servers, so the checkpoint is put off");
            (self.failed_cuts, self.save_at) = (self.failed_cuts + 1, Instant::now() + RETRY);
            return cluster::save(servers, serial, None, false).await.map(|()| false);
        };
        (self.failed_cuts, self.save_at) = (0, start + job.settings().checkpoint_interval.0);
        let standing = (applied.clone(), self.decisions());
        if self.saved.as_ref() == Some(&standing) {
            return cluster::save(servers, serial, None, stays).await.map(|()| true);
        }
        let id =
            CheckpointId { version: applied.version(), generation: servers.generation(), serial };
        job.check_tenure()?;
        cluster::save(servers, serial, Some(&job.folder.checkpoints().begin(id)?), stays).await?;
        tracing::info!(paused_ms = start.elapsed().as_secs_f64() * 1e3, "began checkpoint {id}");
        job.journal(|journal| {
            journal.pending = Some(Pending { id, applied, decisions: standing.1.clone() })
        });
        self.saved = Some(standing);
        job.persist().map(|()| true)
    }

    /// Takes a whole checkpoint, after which the servers apply nothing more.
    pub(super) async fn checkpoint_and_hold(&mut self, servers: &Servers) -> Result<bool> {
        self.job.set_activity("saving a checkpoint");
        let is_saved = self.checkpoint(servers, Urgency::Last).await?
            && self.complete_checkpoint(servers, true).await?;
        if let Some((applied, _)) = self.saved.clone().filter(|_| is_saved) {
            self.meter.observe(applied, Instant::now());
            self.publish();
        }
        Ok(is_saved)
    }

    /// Completes the checkpoint that the servers are writing. False if they still are.
    pub(super) async fn complete_checkpoint(
        &mut self,
        servers: &Servers,
        wait: bool,
    ) -> Result<bool> {
        let (job, shelf) = (self.job, self.job.folder.checkpoints());
        let (pending, prior_steps) =
            job.journal(|journal| (journal.pending.clone(), journal.prior_steps));
        let Some(Pending { id, applied, decisions }) = pending else { return Ok(true) };
        let servers = &self.keepers(servers);
        // An earlier master may have got that far.
        if !shelf.list()?.contains(&id) {
            let files = loop {
                match cluster::saved(servers, &shelf.path(id), wait).await? {
                    Some(files) => break files,
                    None if wait => {}
                    None => return Ok(false),
                }
            };
            job.check_tenure()?;
            let contents = Contents {
                model: self.manifest(id.version),
                applied,
                prior_steps,
                decisions: decisions.clone(),
            };
            Checkpoint::commit(&shelf.path(id), contents, files)?;
            tracing::info!("completed checkpoint {id}");
        }
        job.journal(|journal| journal.pending = None);
        job.check_tenure()?;
        shelf.prune(
            servers.generation(),
            job.settings().keep_checkpoint_max,
            self.best_version(&decisions),
        )?;
        shelf.sweep(servers.generation(), None)?;
        job.list_checkpoints()?;
        job.update(|State { progress, budget, scheduler, .. }| {
            if progress.checkpoint_version.replace(id.version) < Some(id.version) {
                // A worker that never gets as far as joining has no part in that progress.
                budget.refill(
                    |role| !matches!(role, Role::Worker(id) if !scheduler.has(WorkerId(id))),
                );
            }
        });
        Ok(true)
    }
}
