//! Loads saved weights into the primaries.

use std::path::PathBuf;

use gradhive_core::{Applied, Error, Generation, Role, ServerId, ShardRange};
use gradhive_model::spec::ShardConfig;
use gradhive_model::warm_start::{Inheritance, Reshaping, list_mismatches};
use gradhive_storage::{CheckpointId, Contents, Unusable};

use super::job::Job;
use super::run::Run;
use crate::outbox::{Attempt, Pending};
use crate::requests::{Bulk, Call, Opened, RestoreStatus, Source, StoreOp};

/// Has each primary drop what it holds, and make an empty shard that stands at `start`.
pub(super) fn load_empty(
    job: &mut Job,
    run: &Run,
    start: &Applied,
    prior_steps: u64,
) -> Pending<()> {
    let whole = shard_config(job, run, start.clone(), prior_steps);
    job.outbox.call_each(&run.placement().primaries(), |_, shard| {
        let server = ServerId(if let Role::Server(id) = shard.copies[0].role { id } else { 0 });
        Call::Load(Box::new(ShardConfig { server, range: shard.range.clone(), ..whole.clone() }))
    })
}

/// That of a lone server, which has the whole model.
pub(super) fn shard_config(job: &Job, run: &Run, start: Applied, prior_steps: u64) -> ShardConfig {
    let settings = &job.config.settings;
    ShardConfig {
        server: ServerId(0),
        range: ShardRange::whole(run.spec.dense_len()),
        spec: (*run.spec).clone(),
        plan: run.data.plan,
        seed: settings.seed,
        sync_tolerance: (!settings.use_async).then_some(settings.sync_version_tolerance),
        staleness_modulation: settings.lr_staleness_modulation,
        start,
        prior_steps,
    }
}

/// Has the primaries read a checkpoint into their empty shards.
#[derive(Debug)]
pub(super) struct Restoring {
    call: Call,
    asking: Pending<RestoreStatus>,
}

impl Restoring {
    fn begin(job: &mut Job, run: &Run, folder: PathBuf, reshapings: Vec<Reshaping>) -> Self {
        let call = Call::Restore { folder, reshapings };
        Self { asking: job.outbox.call_all(&run.placement().primaries(), call.clone()), call }
    }

    /// Gives how the checkpoint is damaged, if it is.
    fn advance(&mut self, job: &mut Job, run: &Run) -> Attempt<Option<String>> {
        loop {
            let mut is_done = true;
            for status in job.outbox.answers(&self.asking)? {
                match status {
                    RestoreStatus::Damaged(why) => return Ok(Some(why)),
                    RestoreStatus::Reading => is_done = false,
                    RestoreStatus::Done => {}
                }
            }
            if is_done {
                return Ok(None);
            }
            self.asking = job.outbox.call_all(&run.placement().primaries(), self.call.clone());
        }
    }
}

/// Fills the primaries' empty shards from another job's export or checkpoint.
#[derive(Debug)]
pub(super) enum Importing {
    FromCheckpoint(Restoring),
    FromExport(Pending<()>),
}

impl Importing {
    pub(super) fn begin(
        job: &mut Job,
        run: &Run,
        source: &Source,
        reshapings: Vec<Reshaping>,
    ) -> Self {
        let folder = source.folder.clone();
        if source.checkpoint_steps.is_some() {
            return Self::FromCheckpoint(Restoring::begin(job, run, folder, reshapings));
        }
        let (to, spec) = (run.placement().primaries(), run.spec.clone());
        Self::FromExport(job.outbox.bulk(Bulk::Import { to, folder, spec, reshapings }))
    }

    pub(super) fn advance(&mut self, job: &mut Job, run: &Run) -> Attempt<()> {
        match self {
            Self::FromExport(importing) => job.outbox.answer(importing),
            Self::FromCheckpoint(restoring) => match restoring.advance(job, run)? {
                Some(why) => Err(Error::from(Unusable::Damaged(why)).into()),
                None => Ok(()),
            },
        }
    }
}

/// Loads one of this job's own checkpoints. One that is damaged is set aside.
#[derive(Debug)]
pub(super) struct LoadingCheckpoint {
    id: CheckpointId,
    /// The checkpoint before it, to tell the user of if this one is damaged.
    previous: Option<CheckpointId>,
    state: State,
}

#[derive(Debug)]
enum State {
    Opening(Pending<Opened>),
    Emptying(Box<Contents>, Pending<()>),
    Restoring(Box<Contents>, Restoring),
    /// A server can be loaded only once in a generation, so the next try needs a new one.
    SettingAside {
        why: String,
        claiming: Pending<Generation>,
        moving: Pending<PathBuf>,
    },
}

impl LoadingCheckpoint {
    /// Begins on the last of `checkpoints`, if there are any.
    pub(super) fn begin(job: &mut Job, checkpoints: &[CheckpointId]) -> Option<Self> {
        let (&id, earlier) = checkpoints.split_last()?;
        let state = State::Opening(job.outbox.store(StoreOp::OpenCheckpoint(id)));
        Some(Self { id, previous: earlier.last().copied(), state })
    }

    /// Gives the checkpoint's manifest, or `None` if it is damaged.
    pub(super) fn advance(&mut self, job: &mut Job, run: &mut Run) -> Attempt<Option<Contents>> {
        let id = self.id;
        let set_aside = |job: &mut Job, why| State::SettingAside {
            why,
            claiming: job.outbox.store(StoreOp::ClaimGeneration),
            moving: job.outbox.store(StoreOp::SetAside(id)),
        };
        loop {
            self.state = match &mut self.state {
                State::Opening(opening) => match job.outbox.answer(opening)? {
                    Opened::Damaged(why) => set_aside(job, why),
                    Opened::Sound(contents) => {
                        check_same_model(job, run, id, &contents)?;
                        let emptying =
                            load_empty(job, run, &contents.applied, contents.prior_steps);
                        State::Emptying(contents, emptying)
                    }
                },
                State::Emptying(contents, emptying) => {
                    job.outbox.answers(emptying)?;
                    let folder = job.config.checkpoint_path(id);
                    State::Restoring(
                        contents.clone(),
                        Restoring::begin(job, run, folder, Vec::new()),
                    )
                }
                State::Restoring(contents, restoring) => match restoring.advance(job, run)? {
                    Some(why) => set_aside(job, why),
                    None => return Ok(Some((**contents).clone())),
                },
                State::SettingAside { why, claiming, moving } => {
                    let (generation, aside) =
                        (job.outbox.answer(claiming)?, job.outbox.answer(moving)?);
                    run.place(generation);
                    let next = match self.previous {
                        Some(previous) => {
                            format!("the one before it is of step {}", previous.version)
                        }
                        None => "there is no checkpoint before it".to_owned(),
                    };
                    let aside = aside.display();
                    job.outbox.tell(format!(
                        "warning: {why}. That checkpoint is now {aside}, and {next}"
                    ));
                    return Ok(None);
                }
            };
        }
    }
}

fn check_same_model(
    job: &Job,
    run: &Run,
    id: CheckpointId,
    contents: &Contents,
) -> Result<(), Error> {
    let (saved, last_step) = (&contents.model.spec, run.data.plan.steps());
    let mut differences = Inheritance::new(saved, &run.spec).mismatches;
    if differences.is_empty() && *saved != *run.spec {
        let why = "its optimizers, initializers, schedule or metrics are not the model's";
        differences.push(why.to_owned());
    }
    if contents.applied.steps.end() > last_step {
        differences.push(format!("it is past this job's last step, {last_step}"));
    }
    if differences.is_empty() {
        return Ok(());
    }
    Err(Error::input(format!(
        "{} is a checkpoint of another model: {}; give the --model-zoo that trained it, \
         or choose another --job-dir",
        job.config.checkpoint_path(id).display(),
        list_mismatches(&differences)
    )))
}
