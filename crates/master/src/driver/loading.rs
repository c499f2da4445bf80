//! Takes up a set of servers: as they stand if they hold the job, and else from a checkpoint.
//!
//! This one path serves the start, a lost server, a lost master, scaling and resuming.

use std::time::{Duration, Instant};

use gradhive_core::{Applied, Error, Generation, Result, Role, Task};
use gradhive_model::internal::{Inheritance, Reshaping, list_mismatches};
use gradhive_rpc::{Servers, ShardConfig};
use gradhive_storage::{Checkpoint, CheckpointId, Decisions, Saved, Unusable};

use super::Driver;
use super::checkpoints::Urgency;
use crate::attempts::STRIKES;
use crate::describe::count;
use crate::journal::{Holders, digest};
use crate::roster::Seat;
use crate::{cluster, export, indexing};

/// The master retries a call to a server until its watcher gives that server up.
const UNTIL_GIVEN_UP: Duration = Duration::from_secs(10 * 365 * 86_400);

/// What the processes held as they were taken up.
pub(super) struct Found {
    /// They hold the job as it stood, so no checkpoint was loaded.
    pub is_adopted: bool,
    /// Some were holding it when the journal was last written.
    pub was_running: bool,
    pub furthest: Option<u64>,
    /// The lanes that had pushed the next step to a replica.
    pub held_lanes: Vec<u32>,
}

impl Driver<'_> {
    pub(super) fn connect(&self, seats: &[Seat], generation: Generation) -> Result<Servers> {
        let (job, addrs) = (self.job, Vec::from_iter(seats.iter().map(|seat| seat.addr.clone())));
        let connect = if job.settings().is_allreduce() { Servers::replicas } else { Servers::new };
        let servers =
            connect(&addrs, generation, &job.token, job.order.patience.silence_timeout.0)?;
        Ok(servers.renewed(generation, self.patience()))
    }

    /// A worker is given up on by its heartbeats, which may go on while its port is out of reach.
    fn patience(&self) -> Duration {
        if self.job.settings().is_allreduce() {
            3 * self.job.order.patience.silence_timeout.0
        } else {
            UNTIL_GIVEN_UP
        }
    }

    pub(super) async fn take_up(&mut self, seats: &[Seat]) -> Result<Servers> {
        let job = self.job;
        job.set_activity(if job.settings().is_allreduce() {
            "sharing the model"
        } else {
            "loading the servers"
        });
        let mut servers = self.connect(seats, job.next_generation()?)?;
        if let Some(path) = &job.order.evaluate_model {
            self.load_to_score(&servers, &Saved::to_score(path)?).await?;
        } else {
            self.take_up_training(&mut servers, seats).await?;
        }
        self.open_to_workers(&servers);
        job.update(|state| state.progress.started = true);
        Ok(servers)
    }

    async fn take_up_servers(
        &mut self,
        servers: &mut Servers,
        seats: &[Seat],
        digest: u64,
    ) -> Result<Found> {
        let job = self.job;
        let held = cluster::adopt(servers).await?;
        let holders = job.journal(|journal| journal.holders.clone());
        let holds_job = |answer: &gradhive_rpc::proto::AdoptResponse| {
            holders.as_ref().is_some_and(|holders| holders.loaded_in.0 == answer.loaded_in)
        };
        let is_adopted = held.iter().all(holds_job)
            && holders.as_ref().is_some_and(|h| h.seats == seats && h.digest == digest);
        let furthest =
            held.iter().filter(|answer| holds_job(answer)).map(|answer| answer.version).max();
        if !is_adopted {
            job.journal(|journal| (journal.holders, journal.pending) = (None, None));
            let loaded_in = self.reload(servers).await?;
            job.journal(|journal| {
                journal.holders =
                    Some(Holders { seats: seats.to_vec(), loaded_in, digest, are_replicas: false })
            });
        }
        Ok(Found { is_adopted, was_running: holders.is_some(), furthest, held_lanes: Vec::new() })
    }

    async fn take_up_training(&mut self, servers: &mut Servers, seats: &[Seat]) -> Result<()> {
        let (job, is_allreduce) = (self.job, self.job.settings().is_allreduce());
        let digest = digest(&(&*self.spec, self.plan, job.settings().checkpoint_steps));
        let found = match is_allreduce {
            true => self.take_up_replicas(servers, seats, digest).await?,
            false => self.take_up_servers(servers, seats, digest).await?,
        };
        let Found { is_adopted, was_running, furthest, .. } = found;
        let reached = furthest.unwrap_or(0).max(self.meter.latest().version());
        job.persist()?;

        let (reading, judged) =
            (cluster::observe(servers, 0).await?, self.decisions().judged_version());
        if is_allreduce {
            self.account_for_deaths(&found, &reading)?;
        }
        let applied = reading.least;
        let shelf = job.folder.checkpoints();
        job.check_tenure()?;
        shelf.sweep(
            servers.generation(),
            job.journal(|journal| journal.pending.as_ref().map(|pending| pending.id)),
        )?;
        let (reported, lines) = job.folder.rewind_metrics(applied.version(), judged)?;
        let reached = reached.max(reported);
        job.redraw(servers.generation(), lines);
        let checkpoint_version = job.list_checkpoints()?;
        job.update(|state| state.progress.checkpoint_version = checkpoint_version);
        self.meter.restart(applied, Instant::now());
        self.publish();
        self.is_live = true;
        // Workers that keep coming and going must not put the checkpoints off for ever.
        if !(is_adopted && self.has_loaded) {
            self.save_at = Instant::now() + job.settings().checkpoint_interval.0;
        }
        self.report(is_adopted, was_running, reached, seats.len())?;
        if self.saved.is_none() && shelf.list()?.is_empty() {
            self.checkpoint(servers, Urgency::Needed).await?;
        }
        Ok(())
    }

    /// Says what was lost and what it cost, and gives up on a job that goes nowhere.
    fn report(
        &mut self,
        is_adopted: bool,
        was_running: bool,
        reached: u64,
        servers: usize,
    ) -> Result<()> {
        let (job, version) = (self.job, self.meter.latest().version());
        let redone = if is_adopted { 0 } else { reached.saturating_sub(version) };
        let (lost, is_first) = (
            job.update(|state| std::mem::take(&mut state.lost_servers)),
            !std::mem::replace(&mut self.has_loaded, true),
        );
        let cost = match redone {
            0 => "no step is redone".to_owned(),
            _ => format!("{} will be redone", count(redone, "step")),
        };
        let is_allreduce = job.settings().is_allreduce();
        let on = count(servers as u64, if is_allreduce { "worker" } else { "server" });
        // The last worker's loss was recorded before its cost was known.
        if is_allreduce && !is_adopted && !is_first {
            job.journal(|journal| {
                if let Some(last) = journal.recoveries.last_mut() {
                    (last.model_version, last.steps_redone) = (version, last.steps_redone + redone);
                }
            });
        }
        match (is_adopted, is_first) {
            (true, _) if is_allreduce => job.tell(format!("going on from step {version} with {on}: at most that step is redone")),
            (true, _) => job.tell(format!("going on from step {version} with the same servers: only minibatches in flight are redone")),
            (false, true) if version > 0 => job.tell(format!("resuming from the checkpoint of step {version}: {cost}")),
            (false, true) if redone > 0 => job.tell(format!("there is no later checkpoint, so the job starts from step 0: {cost}")),
(false, true) => {}
            (false, false) => job.tell(format!("loaded the checkpoint of step {version} on {on}: {cost}")),
        }
        let interrupted =
            was_running.then(|| "the master ended without finishing the job".to_owned());
        if let Some(cause) = job.order.predecessor.clone().or(interrupted).filter(|_| is_first) {
            job.record_recovery(Role::Master, cause, if lost.is_empty() { redone } else { 0 });
        }
        // One rollback pays for all the servers that were lost together.
        for (number, (id, departure)) in lost.iter().enumerate() {
            job.record_recovery(
                Role::Server(*id),
                departure.cause.clone(),
                if number == 0 { redone } else { 0 },
            );
        }
        let Some((_, death)) =
            lost.iter().rfind(|(_, departure)| !departure.preempted && !is_adopted)
        else {
            return Ok(());
        };
        let is_stuck = redone == 0 && self.rollbacks.1 == version;
        self.rollbacks = (if is_stuck { self.rollbacks.0 + 1 } else { 1 }, version);
        if self.rollbacks.0 >= STRIKES {
            return Err(Error::failed(format!(
                "the job went back to step {version} {STRIKES} times with no progress between them; the last time, {}",
                death.cause
            )));
        }
        Ok(())
    }

    /// Loads the latest sound checkpoint, or else the first weights. Returns the load's generation.
    pub(super) async fn reload(&mut self, servers: &mut Servers) -> Result<Generation> {
        let job = self.job;
        for id in job.folder.checkpoints().list()?.into_iter().rev() {
            if let Some(checkpoint) = self.load_own(servers, id).await? {
                let contents = checkpoint.contents();
                self.saved = Some((contents.applied.clone(), contents.decisions.clone()));
                job.journal(|journal| {
                    (journal.decisions, journal.prior_steps) =
                        (contents.decisions.clone(), contents.prior_steps)
                });
                return Ok(servers.generation());
            }
        }
        let source = job
            .settings()
            .checkpoint_dir_for_init
            .as_deref()
            .map(indexing::open_for_init)
            .transpose()?;
        let prior_steps = match &source {
            Some(Saved::Checkpoint(checkpoint)) => {
                checkpoint.contents().prior_steps + checkpoint.contents().applied.steps.end()
            }
            _ => 0,
        };
        self.saved = None;
        job.journal(|journal| {
            (journal.decisions, journal.prior_steps) = (Decisions::default(), prior_steps)
        });

        let loaded_in = servers.generation();
        self.load_empty(servers, Applied::default(), prior_steps).await?;
        self.open_to_workers(&self.keepers(servers));
        self.run_tasks(servers, [Task::Initialize]).await?;
        if let Some(source) = &source {
            let (reshapings, remarks) = self.plan_warm_start(servers, source).await?;
            // A worker that was thought dead must not write its first weights over these.
            self.renew(servers)?;
            cluster::adopt(servers).await?;
            self.fill(servers, source, &reshapings)
                .await
                .map_err(|error| error.within("--checkpoint-dir-for-init"))?;
            remarks.into_iter().for_each(|remark| job.tell(remark));
        }
        Ok(loaded_in)
    }

    /// Loads one of this job's checkpoints. One that is damaged is set aside, and gives `None`.
    pub(super) async fn load_own(
        &mut self,
        servers: &mut Servers,
        id: CheckpointId,
    ) -> Result<Option<Checkpoint>> {
        let (job, shelf) = (self.job, self.job.folder.checkpoints());
        let attempt = async {
            let checkpoint = Checkpoint::open(&shelf.path(id))?;
            self.check_same_model(&checkpoint).map_err(Unusable::Refused)?;
            let contents = checkpoint.contents();
            self.load_empty(servers, contents.applied.clone(), contents.prior_steps)
                .await
                .map_err(Unusable::Refused)?;
            cluster::restore(&self.keepers(servers), checkpoint.folder(), &[])
                .await
                .map(|()| checkpoint)
        };
        match attempt.await {
            Ok(checkpoint) => Ok(Some(checkpoint)),
            Err(Unusable::Refused(error)) => Err(error),
            Err(Unusable::Damaged(why)) => {
                self.renew(servers)?;
                let aside = shelf.set_aside(id)?;
                let next = shelf.list()?.into_iter().rfind(|other| *other < id);
                let next = next.map_or("there is no checkpoint before it".to_owned(), |id| {
                    format!("the one before it is of step {}", id.version)
                });
                job.tell(format!(
                    "warning: {why}. That checkpoint is now {}, and {next}",
                    aside.display()
                ));
                Ok(None)
            }
        }
    }

    fn check_same_model(&self, checkpoint: &Checkpoint) -> Result<()> {
        let saved = &checkpoint.contents().model.spec;
        let mut differences = Inheritance::new(saved, &self.spec).mismatches;
        if differences.is_empty() && *saved != *self.spec {
            differences.push(
                "its optimizers, initializers, schedule or metrics are not the model's".to_owned(),
            );
        }
        if checkpoint.contents().applied.steps.end() > self.plan.steps() {
            differences.push(format!("it is past this job's last step, {}", self.plan.steps()));
        }
        if differences.is_empty() {
            return Ok(());
        }
        Err(Error::input(format!(
            "{} is a checkpoint of another model: {}; give the --model-zoo that trained it, \
             or choose another --job-dir",
            checkpoint.folder().display(),
            list_mismatches(&differences)
        )))
    }

    async fn load_to_score(&mut self, servers: &Servers, saved: &Saved) -> Result<()> {
        let mismatches = Inheritance::new(&saved.model().spec, &self.spec).mismatches;
        if !mismatches.is_empty() {
            return Err(Error::input(format!(
                "{} holds another model: {}; give the --model-zoo that trained it",
                saved.folder().display(),
                list_mismatches(&mismatches)
            )));
        }
        self.load_empty(servers, Applied::default(), 0).await?;
        self.fill(servers, saved, &[]).await?;
        self.job.update(|state| {
            (state.summary.model_version, state.progress.epoch) =
                (saved.model().model_version, saved.model().epochs)
        });
        Ok(())
    }

    async fn fill(&self, servers: &Servers, saved: &Saved, reshapings: &[Reshaping]) -> Result<()> {
        let servers = &self.keepers(servers);
        match saved {
            Saved::Export(export) => {
                export::restore(servers, export, (&self.spec, reshapings)).await
            }
            Saved::Checkpoint(checkpoint) => {
                Ok(cluster::restore(servers, checkpoint.folder(), reshapings).await?)
            }
        }
    }

    async fn load_empty(&self, servers: &Servers, start: Applied, prior_steps: u64) -> Result<()> {
        let (settings, servers) = (self.job.settings(), &self.keepers(servers));
        let config = ShardConfig {
            server: gradhive_core::ServerId(0),
            servers: servers.count(),
            spec: (*self.spec).clone(),
            plan: self.plan,
            seed: settings.seed,
            sync_tolerance: (!settings.use_async).then_some(settings.sync_version_tolerance),
            staleness_modulation: settings.lr_staleness_modulation,
            start,
            prior_steps,
        };
        cluster::load(servers, &config).await
    }

    /// Leaves the servers' generation, and with it all work begun in it.
    pub(super) fn renew(&mut self, servers: &mut Servers) -> Result<()> {
        self.suspend();
        *servers = servers.renewed(self.job.next_generation()?, self.patience());
        Ok(())
    }

    fn open_to_workers(&self, servers: &Servers) {
        let addrs = servers.iter().map(|(_, peer)| peer.addr()).collect();
        self.job.update(|state| state.serving = Some((servers.generation(), addrs)));
    }
}
