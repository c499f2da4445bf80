//! Carries out the coordinator's operations on the job's folder, one at a time and in order.

use std::sync::{Arc, mpsc};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use gradhive_control::{Answer, Opened, Rewound, Source, StoreOp};
use gradhive_core::{Error, Generation, Result};
use gradhive_storage::{
    Checkpoint, Export, ExportWriter, JobFolder, LeaderLease, MetricsLine, Saved, Unusable,
};
use parking_lot::Mutex;
use tokio::sync::oneshot;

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
            StoreOp::CommitCheckpoint { id, contents, files } => {
                Checkpoint::commit(&checkpoints.location(id), *contents, files)
                    .map(|()| Answer::Done)
            }
            StoreOp::Prune(retention) => checkpoints
                .clean(self.lease.generation(), Some(retention), None)
                .map(Answer::Checkpoints),
            StoreOp::OpenSource { path, to_train } => {
                let saved = if to_train { Saved::to_train(&path) } else { Saved::to_score(&path) }?;
                Ok(Answer::Source(source_of(&saved).into()))
            }
            StoreOp::PublishExport(manifest) => {
                let files = self.export.take().expect("the files are written first");
                files.finish(*manifest).map(|()| Answer::Done)
            }
            StoreOp::VerifyExport(version) => {
                let export = Export::find_whole(&folder.model())?;
                let export = export.filter(|export| export.manifest().model_version == version);
                Ok(Answer::Found(export.map(|export| export.verify()).transpose()?.is_some()))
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

type Work = Box<dyn FnOnce(&mut JobStore) + Send>;

/// A [`JobStore`] on a thread of its own, which is free to block.
pub(crate) struct StoreThread {
    queue: mpsc::Sender<Work>,
    /// Lines of `metrics.jsonl` that are waiting for their turn.
    lines: Arc<Mutex<Vec<MetricsLine>>>,
}

impl StoreThread {
    pub(crate) fn start(mut store: JobStore) -> Self {
        let (sender, inbox) = mpsc::channel::<Work>();
        std::thread::spawn(move || inbox.into_iter().for_each(|work| work(&mut store)));
        Self { queue: sender, lines: Arc::default() }
    }

    /// Puts `operation` in the queue. Lines of metrics that come faster than the store takes them are
    /// written together, so that they don't hold up the journal.
    pub(crate) fn carry_out(&self, operation: StoreOp) -> BoxFuture<'static, Result<Answer>> {
        let StoreOp::AddMetrics(lines) = operation else {
            return self.run(|store| store.run(operation)).boxed();
        };
        let waiting = self.lines.clone();
        waiting.lock().extend(lines);
        let write_waiting = move |store: &mut JobStore| {
            let lines = std::mem::take(&mut *waiting.lock());
            match lines.is_empty() {
                true => store.check().map(|()| Answer::Done),
                false => store.run(StoreOp::AddMetrics(lines)),
            }
        };
        self.run(write_waiting).boxed()
    }

    /// Puts `work` in the queue now. It runs whether or not the future is awaited.
    pub(crate) fn run<T, F>(&self, work: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&mut JobStore) -> Result<T> + Send + 'static,
    {
        let (sender, outcome) = oneshot::channel();
        let _ = self.queue.send(Box::new(|store| drop(sender.send(work(store)))));
        async { outcome.await.map_err(|_| Error::failed("work on the job's folder panicked"))? }
    }
}
