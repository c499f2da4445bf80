//! How a job stands, for `gradhive status`, the live page and the summary.

use std::collections::{BTreeMap, BTreeSet};

use gradhive_core::stream::Lag;
use gradhive_core::{Generation, Holder, Role, Stage, WorkerId};
use gradhive_storage::{Evaluation, Summary};

use super::Coordinator;
use super::run::best_version;
use crate::layout::Layout;
use crate::wording;

/// What a job is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Activity {
    #[default]
    ReadingData,
    WaitingForWorkers,
    WaitingForServers,
    LoadingServers,
    SharingModel,
    Training,
    Evaluating,
    SavingCheckpoint,
    Exporting,
    WaitingForRecords,
}

/// How far a job is.
#[derive(Clone, Debug, Default)]
pub struct Progress {
    /// What it is doing.
    pub activity: Activity,
    /// The data and the model have been accepted, and the model has been loaded once.
    pub started: bool,
    /// Steps applied. A rollback lowers it.
    pub model_version: u64,
    /// The records in those steps.
    pub records_trained: u64,
    /// The records in all epochs.
    pub records_total: u64,
    /// The epoch under way, from 1.
    pub epoch: u64,
    /// How many there will be.
    pub epochs: u64,
    /// The training loss just now.
    pub loss: Option<f64>,
    /// The mean speed while training.
    pub samples_per_s: Option<f64>,
    /// What evaluations and other pauses have added to the time of each record.
    pub pause_s_per_record: f64,
    /// The step of the latest complete checkpoint.
    pub checkpoint_version: Option<u64>,
    /// The steps of the latest few.
    pub checkpoints: Vec<u64>,
    /// How many `master`, `ps` and `worker` processes this master has seen the job outlive.
    pub recoveries_by_role: BTreeMap<&'static str, u64>,
    /// Only for a stream.
    pub stream: Option<StreamProgress>,
}

/// How a stream's job stands.
#[derive(Clone, Debug, Default)]
pub struct StreamProgress {
    /// What has come, and has yet to be trained on.
    pub lag: Option<Lag>,
    /// The step that can be served.
    pub published_version: Option<u64>,
    /// Why the job publishes nothing, if it may not.
    pub hold: Option<String>,
    /// Why the stream can't be read just now.
    pub outage: Option<String>,
}

impl Coordinator {
    /// How far the job is.
    pub fn progress(&self) -> &Progress {
        &self.job.progress
    }

    /// The evaluation that the job is held at until its reviewer has seen it.
    pub fn awaited_evaluation(&self) -> Option<&Evaluation> {
        self.job.reviewer.awaited()
    }

    /// The metric that picks the best model, once the model is known.
    pub fn monitored_metric(&self) -> Option<&str> {
        self.run.as_ref().map(|run| run.judge.monitored())
    }

    /// The records in a minibatch, once the job has a plan.
    pub fn minibatch_size(&self) -> Option<u64> {
        self.run.as_ref().map(|run| run.data.plan.minibatch_size)
    }

    /// The step whose weights would be exported in place of the last.
    pub fn best_version(&self) -> Option<u64> {
        best_version(&self.job, &self.job.journal.decisions)
    }

    /// Why a job that has begun can take no step just now. `is_silent` is as for [`Self::process_states`].
    pub fn stall(&self, is_silent: impl Fn(Role) -> bool) -> Option<String> {
        let (job, members) = (&self.job, &self.job.members);
        if !job.progress.started || self.outcome().is_some() {
            return None;
        }
        let is_away = |&id: &u32| !members.servers.answers(id) || is_silent(Role::Server(id));
        if let Some(id) = self.awaited_servers().find(is_away) {
            return Some(format!("ps {id} isn't answering"));
        }
        let (silent, heard): (Vec<_>, Vec<_>) =
            self.workers().partition(|id| is_silent(Role::Worker(id.0)));
        // A synchronous step needs every lane, and so waits for the silent worker that has one.
        let is_awaited = |id: &&WorkerId| {
            heard.is_empty() || (!job.config.settings.use_async && members.scheduler.is_busy(**id))
        };
        match silent.iter().find(is_awaited) {
            Some(id) => Some(format!("worker {id} isn't answering")),
            None => heard.is_empty().then(|| "it has no worker".to_owned()),
        }
    }

    /// Whether the job is on its way to its end, or there.
    pub fn is_ending(&self) -> bool {
        self.job.stop.is_some() || self.outcome().is_some()
    }

    /// Whether the servers are being given the model, so that workers can't use them.
    pub fn is_loading(&self) -> bool {
        self.job.members.serving().is_none()
    }

    /// That in which the workers have their leases, unless the servers are being given the model.
    pub fn generation(&self) -> Option<Generation> {
        self.job.members.serving().map(|placement| placement.generation)
    }

    /// How many workers can be given work.
    pub fn working_workers(&self) -> u32 {
        self.job.members.scheduler.workers() as u32
    }

    /// The workers that have joined.
    pub fn workers(&self) -> impl Iterator<Item = WorkerId> {
        self.job.members.workers().map(|(id, _)| id)
    }

    /// Each server with its incarnation, and whether it has been told to end and waits for a checkpoint.
    pub fn servers(&self) -> impl Iterator<Item = (Holder, u64, bool)> {
        let servers = &self.job.members.servers;
        servers.all().map(|(id, instance)| {
            let holder = Holder { role: Role::Server(id), addr: instance.addr.clone() };
            (holder, instance.incarnation, servers.leaving().any(|other| other == id))
        })
    }

    /// The address and the process id of each server and worker. One that hasn't been in touch has no address.
    pub fn processes(&self) -> BTreeMap<Role, (String, u32)> {
        let members = &self.job.members;
        let launched = self.job.reconciler.launched().iter();
        let launched = launched.map(|(&role, member)| (role, (String::new(), member.pid)));
        let servers = members.servers.all().filter(|&(id, _)| members.servers.answers(id));
        let servers = servers.map(|(id, own)| (Role::Server(id), (own.addr.clone(), own.pid)));
        let workers =
            members.workers().map(|(id, own)| (Role::Worker(id.0), (own.addr.clone(), own.pid)));
        launched.chain(servers).chain(workers).collect()
    }

    /// A word for the state of each process that the job has or wants. `is_silent` says whether a worker's
    /// heartbeat is overdue.
    pub fn process_states(&self, is_silent: impl Fn(Role) -> bool) -> Vec<(Role, &'static str)> {
        let (job, members) = (&self.job, &self.job.members);
        let (settings, activity) = (&job.config.settings, job.progress.activity);
        let wanted = (0..members.wanted.workers).filter(|_| job.config.launches());
        let workers = wanted.chain(self.workers().map(|id| id.0)).map(Role::Worker);
        let servers = (0..members.server_places()).map(Role::Server);
        // Nothing replaces a worker that was started by hand, so its loss stays on show.
        let lost = job.journal.recoveries.iter().filter(|_| !job.config.launches());
        let lost = lost.filter_map(|own| Role::from_parts(&own.role, own.id));
        let lost = BTreeSet::from_iter(lost.filter(|role| matches!(role, Role::Worker(_))));
        let roles = servers.chain(workers).chain(lost.clone()).chain([Role::Master]);
        let roles = BTreeSet::from_iter(roles);
        let has_spares = activity == Activity::Training
            && wording::spares(settings, self.working_workers()).is_some();
        let holding = BTreeSet::from_iter(self.awaited_servers());
        let word = |role: Role| match role {
            Role::Worker(id) if lost.contains(&role) && !members.scheduler.has(WorkerId(id)) => {
                "lost"
            }
            _ if self.outcome().is_some() => "ended",
            Role::Master => "leading",
            Role::Server(id) if members.servers.get(id).is_some() => match () {
                () if !members.servers.answers(id) => "silent",
                () if members.servers.leaving().any(|other| other == id) => "leaving",
                () if self.is_loading() || !holding.contains(&id) => "loading",
                () => "serving",
            },
            Role::Worker(id) if members.scheduler.has(WorkerId(id)) => {
                match members.scheduler.is_busy(WorkerId(id)) {
                    _ if is_silent(role) => "silent",
                    true if activity == Activity::Evaluating => "evaluating",
                    true => "training",
                    false if has_spares => "spare",
                    false => "idle",
                }
            }
            _ => match job.reconciler.launched().get(&role) {
                Some(member) if member.stage == Stage::Running => "starting",
                Some(_) => "pending",
                None => "missing",
            },
        };
        roles.into_iter().map(|role| (role, word(role))).collect()
    }

    /// How many servers hold the model.
    pub fn servers_in_use(&self) -> u32 {
        self.job.members.servers_in_use
    }

    /// The servers that no step can be taken without.
    fn awaited_servers(&self) -> impl Iterator<Item = u32> {
        let members = &self.job.members;
        let layout =
            self.run.as_ref().filter(|_| members.serving().is_some()).map(|run| &run.layout);
        layout.map_or_else(|| (0..members.servers_in_use).collect(), Layout::servers).into_iter()
    }

    /// How many copies each shard on servers has, or none while they are being loaded, and how many it should have.
    pub fn shard_copies(&self) -> (Vec<u32>, u32) {
        let shards = self.run.iter().filter(|run| run.is_live).flat_map(|run| &run.layout.0);
        (shards.map(|own| own.len() as u32).collect(), self.job.config.settings.ps_replicas)
    }

    /// Which shards are short of a copy, in words.
    fn shortage(&self) -> Option<String> {
        let (copies, wanted) = self.shard_copies();
        let short = (0..).zip(copies).filter(|&(_, own)| own < wanted);
        let short = Vec::from_iter(short.map(|(shard, _): (u32, _)| shard.to_string()));
        let shards = match short.len() {
            0 => return None,
            1 => format!("shard {} is", short[0]),
            _ => format!("shards {} are", short.join(", ")),
        };
        let servers = &self.job.members.servers;
        Some(match (0..self.servers_in_use()).find(|&id| !servers.answers(id)) {
            Some(id) => format!("{shards} short of a copy until ps {id} is back"),
            None => format!("{shards} short of a copy, which is being made"),
        })
    }

    /// What the job is waiting for, or doing out of the ordinary, in words.
    pub fn notes(&self) -> Vec<String> {
        const MOST_HINDRANCES: usize = 10;
        let members = &self.job.members;
        let (wanted, in_use) = (members.wanted.servers, members.servers_in_use);
        let spares = wording::spares(&self.job.config.settings, self.working_workers());
        let scaling = (in_use != 0 && wanted != in_use)
            .then(|| format!("moving from {} to {wanted}", gradhive_core::count(in_use, "server")));
        let silent = self.awaited_servers().filter(|&id| !members.servers.answers(id));
        let silent = silent.map(|id| format!("ps {id} isn't answering, and the job waits for it"));
        let launched = self.job.reconciler.launched().values();
        let hindrances = launched.filter_map(|own| own.hindrance.clone()).take(MOST_HINDRANCES);
        let stream = self.job.progress.stream.clone().unwrap_or_default();
        spares
            .into_iter()
            .chain(scaling)
            .chain(self.shortage())
            .chain(silent)
            .chain(hindrances)
            .chain(stream.outage.map(|why| format!("{why}; the job waits for it")))
            .chain(stream.hold.map(|why| format!("nothing is published, since {why}")))
            .collect()
    }

    /// The job's summary as it stands, but for how it ended and how long it took.
    pub fn summary(&self) -> Summary {
        let (job, progress) = (&self.job, &self.job.progress);
        Summary {
            // A job that only scores a model gives that model's version.
            model_version: job.summary.model_version.max(progress.model_version),
            records_trained: progress.records_trained,
            records_skipped: job
                .journal
                .decisions
                .stream
                .as_ref()
                .map_or(job.summary.records_skipped, |own| own.skipped),
            samples_per_s: progress.samples_per_s,
            recoveries: job.journal.recoveries.clone(),
            startup_s: job.journal.startup_s,
            processors: job.journal.processors.iter().cloned().collect(),
            ..job.summary.clone()
        }
    }
}
