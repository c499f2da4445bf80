//! Carries out the coordinator's operations on the job's folder, one at a time and in order.

use std::sync::Arc;

use gradhive_control::{Answer, Opened, Rewound, Source, StoreOp};
use gradhive_core::{Error, Generation, Result};
use gradhive_storage::{
    Checkpoint, Export, ExportWriter, JobFolder, LeaderLease, MetricsLine, Saved, Unusable,
};

/// Whatever follows `metrics.jsonl`: the live page and TensorBoard's files.
pub trait Curves: Send + Sync {
    /// A line has been added.
    fn add(&self, line: MetricsLine);

    /// The file now has these `lines`, which after a rollback are fewer than before.
    fn redraw(&self, generation: Generation, lines: Vec<MetricsLine>);
}

/// A job's folder as its master uses it.
pub struct JobStore {
    pub(crate) folder: JobFolder,
    lease: Arc<LeaderLease>,
    curves: Arc<dyn Curves>,
    /// Of a write that the coordinator didn't wait for. Later writes rely on it, so none may follow.
    failure: Option<Error>,
    /// The export that is being written.
    pub(crate) export: Option<ExportWriter>,
}

impl JobStore {
    /// Writes to `folder` for as long as `lease` lasts.
    pub fn new(folder: &JobFolder, lease: Arc<LeaderLease>, curves: Arc<dyn Curves>) -> Self {
        Self { folder: folder.fenced(lease.clone()), lease, curves, failure: None, export: None }
    }

    /// Fails if a write that nothing waited for has failed.
    pub(crate) fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Does `operation`, and blocks until it is done.
    pub fn run(&mut self, operation: StoreOp) -> Result<Answer> {
        self.check()?;
        let (folder, checkpoints) = (&self.folder, self.folder.checkpoints());
        let mut in_background = |written: Result<()>| {
            self.failure = written.clone().err();
            written.map(|()| Answer::Done)
        };
        match operation {
            StoreOp::WriteJournal(journal) => in_background(self.lease.write_journal(&journal)),
            StoreOp::WriteSettings(settings) => in_background(folder.write_settings(&settings)),
            StoreOp::WriteCode(record) => {
                // A pod has no home to write in. Without this record, scoring only asks for --model-zoo.
                if let Err(error) = gradhive_launch::remember_trained(&record.run) {
                    tracing::info!("can't record that this user trained with the plugin: {error}");
                }
                in_background(
                    folder.keep_notebook(&record.run).and_then(|()| folder.write_code(&record)),
                )
            }
            StoreOp::AddMetrics(lines) => {
                let added = folder.add_metrics(&lines);
                in_background(
                    added.map(|()| lines.into_iter().for_each(|line| self.curves.add(line))),
                )
            }
            StoreOp::ClaimGeneration => self.lease.renew().map(Answer::Generation),
            StoreOp::Rewind { version, judged_version, in_progress } => {
                let own = self.lease.generation();
                let (checkpoints, (reported_version, lines)) = folder.both(
                    || checkpoints.clean(own, None, in_progress),
                    || folder.rewind_metrics(version, judged_version),
                )?;
                self.curves.redraw(self.lease.generation(), lines);
                Ok(Answer::Rewound(Rewound { reported_version, checkpoints }))
            }
            StoreOp::ListCheckpoints => checkpoints.list().map(Answer::Checkpoints),
            StoreOp::OpenCheckpoint(id) => match Checkpoint::open(checkpoints.location(id)) {
                Ok(checkpoint) => {
                    Ok(Answer::Opened(Opened::Sound(checkpoint.contents().clone().into())))
                }
                Err(Unusable::Damaged(why)) => Ok(Answer::Opened(Opened::Damaged(why))),
                Err(Unusable::Refused(error)) => Err(error),
            },
            StoreOp::SetAside(id) => checkpoints.set_aside(id).map(Answer::Path),
            StoreOp::BeginCheckpoint(id) => checkpoints.begin(id).map(|_| Answer::Done),
            StoreOp::MeasureChain(id) => {
                let opened = Checkpoint::open(checkpoints.location(id))
                    .inspect_err(|flaw| tracing::warn!("{flaw}. The next checkpoint is whole"));
                Ok(Answer::Chain(opened.ok().map(|checkpoint| checkpoint.size())))
            }
            StoreOp::CommitCheckpoint { id, parent, contents, files } => {
                let parent = parent.map(|own| Checkpoint::open(checkpoints.location(own)));
                match parent.transpose() {
                    Ok(parent) => {
                        Checkpoint::commit(&checkpoints.location(id), (*contents, files), parent)
                            .map(|()| Answer::Found(true))
                    }
                    Err(Unusable::Damaged(why)) => {
                        tracing::warn!("{why}. The checkpoint is taken again, whole");
                        Ok(Answer::Found(false))
                    }
                    Err(Unusable::Refused(error)) => Err(error),
                }
            }
            StoreOp::Prune { mut retention, keeps_served } => {
                if keeps_served {
                    retention.pinned.extend(folder.published().checkpoints_in_use()?);
                }
                checkpoints
                    .clean(self.lease.generation(), Some(retention), None)
                    .map(Answer::Checkpoints)
            }
            StoreOp::OpenSource { path, to_train } => {
                let saved = if to_train { Saved::to_train(&path) } else { Saved::to_score(&path) }?;
                Ok(Answer::Source(source_of(&saved).into()))
            }
            StoreOp::PublishExport(manifest) => {
                let mut files = self.export.take().expect("the files are written first");
                files.add_assets(&manifest.inputs, folder.assets().path())?;
                files.finish(*manifest).map(|()| Answer::Done)
            }
            StoreOp::VerifyExport(version) => {
                let export = Export::find_whole(&folder.model())?;
                let export = export.filter(|export| export.manifest().model_version == version);
                Ok(Answer::Found(export.map(|export| export.verify()).transpose()?.is_some()))
            }
            StoreOp::WritePage(id, page) => {
                let log = folder.stream_log();
                in_background(log.write_page(id, &page).and_then(|()| log.prune(id)))
            }
            StoreOp::PreparePublished => {
                folder.published().prepare()?;
                Ok(Answer::Served(folder.published().to_serve()?.map(|own| own.version())))
            }
            StoreOp::Publish { publication, prunes } => {
                folder.published().publish(&publication, prunes).map(|()| Answer::Done)
            }
            StoreOp::ReadHold => folder.published().hold().map(Answer::Hold),
            StoreOp::WriteHold(hold) => {
                let published = folder.published();
                in_background(published.hold().and_then(|held| {
                    held.map_or_else(|| published.set_hold(Some(&hold)), |_| Ok(()))
                }))
            }
            StoreOp::ThinMetrics => {
                let redraw = |lines| self.curves.redraw(self.lease.generation(), lines);
                in_background(folder.thin_metrics().map(|lines| lines.into_iter().for_each(redraw)))
            }
        }
    }
}

fn source_of(saved: &Saved) -> Source {
    let checkpoint_steps = match saved {
        Saved::Export(_) => None,
        Saved::Checkpoint(own) => {
            Some(own.contents().prior_steps + own.contents().applied.steps.end())
        }
    };
    Source { folder: saved.folder().to_owned(), manifest: saved.model().clone(), checkpoint_steps }
}
