//! Reads, transforms and deduplicates minibatches on a thread of its own, ahead of compute.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, mpsc};

use gradhive_control::Work;
use gradhive_core::random::{Purpose, Rng};
use gradhive_core::{Error, Generation, MinibatchId, Result};
use gradhive_data::{BatchReader, JobData};
use gradhive_model::engine::{Engine, Inputs, StagedInputs, Transform, guarded};
use gradhive_model::item_counts::ItemCounts;
use gradhive_model::lookup::{Deduplicator, Lookup};
use gradhive_model::spec::ModelSpec;
use gradhive_model::{Batch, Table};
use gradhive_storage::assets::{Asset, Catalogue};

use crate::access::Halt;
use crate::stream::StreamReader;

/// Minibatches asked for ahead of time. More would leave the cache before they are used.
const DEPTH: usize = 4;

/// A minibatch that is ready for its pull.
#[derive(Debug)]
pub(crate) struct Prepared {
    pub batch: Batch,
    pub lookups: Vec<Lookup>,
    pub staged: Option<StagedInputs>,
}

impl Prepared {
    pub(crate) fn inputs(&self, (seed, minibatch): (u64, MinibatchId), epoch: u64) -> Inputs<'_> {
        let seed = Rng::new(seed, Purpose::Minibatch, &[minibatch.0]).bits();
        Inputs {
            batch: &self.batch,
            lookups: &self.lookups,
            staged: self.staged.as_ref(),
            seed,
            epoch,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    pub minibatch: MinibatchId,
    pub training: bool,
}

impl Key {
    fn of(work: Work) -> Option<Self> {
        match work {
            Work::Train { minibatch, .. } => Some(Self { minibatch, training: true }),
            Work::Evaluate { minibatch, .. } => Some(Self { minibatch, training: false }),
            Work::Initialize { .. } | Work::Conclude { .. } | Work::Compare { .. } => None,
        }
    }
}

/// The compute thread's end.
pub(crate) struct Feed {
    /// Each with the number of lanes that are being read in turn.
    requests: mpsc::SyncSender<(Generation, Key, usize)>,
    results: mpsc::Receiver<(Generation, Key, Result<Prepared, Halt>)>,
    /// What was asked for, and what of it has arrived.
    wanted: HashMap<Key, Option<Result<Prepared, Halt>>>,
    generation: Generation,
}

impl Feed {
    /// Training minibatches come from the `stream`, if the job has one.
    pub(crate) fn start(mut preparer: Preparer, stream: Option<StreamReader>) -> Self {
        let (requests, inbox) = mpsc::sync_channel::<(Generation, Key, usize)>(2 * DEPTH);
        // Holds no more than was requested.
        let (outbox, results) = mpsc::channel();
        std::thread::spawn(move || {
            for (generation, key, lanes) in inbox {
                let prepared = match &stream {
                    Some(stream) => stream
                        .read(generation, key.minibatch)
                        .and_then(|batch| Ok(preparer.prepare_streamed(batch, key.minibatch)?)),
                    None => preparer.prepare(key, lanes).map_err(Halt::from),
                };
                if outbox.send((generation, key, prepared)).is_err() {
                    return;
                }
            }
        });
        Self { requests, results, wanted: HashMap::new(), generation: Generation(0) }
    }

    /// Drops what was read ahead. After a rollback, a stream's minibatches may have other records.
    pub(crate) fn enter(&mut self, generation: Generation) {
        (self.wanted, self.generation) = (HashMap::new(), generation);
    }

    fn receive(&mut self, (generation, key, prepared): (Generation, Key, Result<Prepared, Halt>)) {
        if generation == self.generation {
            self.wanted.entry(key).and_modify(|slot| *slot = Some(prepared));
        }
    }

    /// Waits for the first of `upcoming`, and asks for those after it. Hand it back with
    /// [`Self::put_back`] if it could not be used yet.
    pub(crate) fn take(
        &mut self,
        upcoming: impl Iterator<Item = Work>,
        lanes: usize,
    ) -> Result<Prepared, Halt> {
        let ended = || Error::failed("the data thread ended; see the worker's log");
        let keys: Vec<Key> = upcoming.filter_map(Key::of).take(DEPTH).collect();
        self.wanted.retain(|key, _| keys.contains(key));
        for &key in &keys {
            if let Entry::Vacant(entry) = self.wanted.entry(key) {
                entry.insert(None);
                self.requests.send((self.generation, key, lanes)).map_err(|_| ended())?;
            }
        }
        loop {
            if let Some(prepared) = self.wanted.get_mut(&keys[0]).and_then(Option::take) {
                self.wanted.remove(&keys[0]);
                return prepared;
            }
            self.receive(self.results.recv().map_err(|_| ended())?);
        }
    }

    /// The minibatch of `work`, if it has been asked for and is ready. This never waits.
    pub(crate) fn peek(&mut self, work: Work) -> Option<&Prepared> {
        while let Ok(result) = self.results.try_recv() {
            self.receive(result);
        }
        self.wanted.get(&Key::of(work)?)?.as_ref()?.as_ref().ok()
    }

    pub(crate) fn put_back(&mut self, work: Work, prepared: Prepared) {
        self.wanted.extend(Key::of(work).map(|key| (key, Some(Ok(prepared)))));
    }
}

pub(crate) struct Preparer {
    training: Option<BatchReader>,
    validation: Option<BatchReader>,
    transformer: Transformer,
    seed: u64,
    epoch_minibatches: u64,
    /// The last training minibatches, which a job with no validation data scores instead.
    late_minibatches: Vec<MinibatchId>,
    /// That of a retrieval job, and the counts in it once they have been read.
    catalogue: Option<Asset>,
    item_counts: Option<Arc<ItemCounts>>,
}

impl Preparer {
    pub(crate) fn new(data: &JobData, model: (&ModelSpec, &dyn Engine), seed: u64) -> Self {
        Self {
            training: data.training.as_ref().map(|split| split.reader(&data.schema)),
            validation: data.validation.as_ref().map(|split| split.reader(&data.schema)),
            transformer: Transformer::new(model),
            seed,
            epoch_minibatches: data.plan().epoch_minibatches(),
            late_minibatches: data.plan().late_minibatches(),
            catalogue: data.ranking.as_ref().map(|files| files.catalogue.clone()),
            item_counts: None,
        }
    }

    pub(crate) fn prepare(
        &mut self,
        Key { minibatch, training }: Key,
        lanes: usize,
    ) -> Result<Prepared> {
        let late = self.late_minibatches.get(minibatch.0 as usize);
        let hides_ids = training;
        let (minibatch, training) = match late {
            Some(&late) if !training && self.validation.is_none() => (late, true),
            _ => (minibatch, training),
        };
        let reader = if training { &mut self.training } else { &mut self.validation };
        let reader = reader.as_mut().ok_or_else(|| Error::failed("the job has no such data"))?;
        let (mut batch, epoch) =
            (reader.read(minibatch, lanes)?, minibatch.0 / self.epoch_minibatches);
        if let (Some(catalogue), None) = (&self.catalogue, &self.item_counts) {
            self.item_counts = Some(Catalogue::read_counts(catalogue)?.into());
        }
        batch.set_item_counts(self.item_counts.clone());
        if hides_ids {
            self.hide_ids(&mut batch, minibatch);
        }
        match training {
            true => self.transformer.apply(batch, (self.seed, minibatch), Some(epoch)),
            false => self.transformer.for_evaluation(batch, minibatch),
        }
    }

    fn hide_ids(&self, batch: &mut Batch, minibatch: MinibatchId) {
        batch.drop_ids(&mut Rng::new(self.seed, Purpose::IdDropout, &[minibatch.0]));
    }

    fn prepare_streamed(&mut self, mut batch: Batch, minibatch: MinibatchId) -> Result<Prepared> {
        if batch.records() > 0 {
            self.hide_ids(&mut batch, minibatch);
            return self.transformer.apply(batch, (self.seed, minibatch), Some(0));
        }
        let lookups = self.transformer.tables.iter().map(Lookup::empty).collect();
        Ok(Prepared { batch, lookups, staged: None })
    }
}

/// Applies the model's own transform to a minibatch, and finds its distinct ids.
pub(crate) struct Transformer {
    tables: Vec<Table>,
    transform: Option<Transform>,
    is_for_gpu: bool,
    deduplicator: Deduplicator,
}

impl Transformer {
    pub(crate) fn new((spec, engine): (&ModelSpec, &dyn Engine)) -> Self {
        let (tables, transform) = (spec.tables.clone(), engine.transform());
        Self {
            tables,
            transform,
            is_for_gpu: engine.is_on_gpu(),
            deduplicator: Deduplicator::default(),
        }
    }

    /// Evaluation doesn't take the job's seed, so that an export scores the same anywhere.
    pub(crate) fn for_evaluation(
        &mut self,
        batch: Batch,
        minibatch: MinibatchId,
    ) -> Result<Prepared> {
        self.apply(batch, (0, minibatch), None)
    }

    /// There is an `epoch` only in training.
    fn apply(
        &mut self,
        mut batch: Batch,
        (seed, minibatch): (u64, MinibatchId),
        epoch: Option<u64>,
    ) -> Result<Prepared> {
        if let Some(transform) = &self.transform {
            let seed =
                Rng::new(seed, Purpose::Transform, &[minibatch.0, epoch.is_some().into()]).bits();
            let outcome = guarded(|| transform(&mut batch, seed, epoch));
            outcome.map_err(|error| Error::failed(error).within("the model's transform"))?;
        }
        let lookup = |table: &Table| {
            let found = self.deduplicator.lookup(&batch, table);
            found.map_err(|error| Error::input(error).within(format!("table `{}`", table.name)))
        };
        let lookups = self.tables.iter().map(lookup).collect::<Result<Vec<_>>>()?;
        let staged = self.is_for_gpu.then(|| StagedInputs::new(&batch, &lookups, &self.tables));
        Ok(Prepared { batch, lookups, staged })
    }
}
