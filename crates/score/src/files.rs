//! Scores data files, for `gradhive evaluate` and `gradhive predict`.
//!
//! The data is cut into the tasks that a job's own evaluation has, and their results are joined in
//! order. So the metrics are that job's to the last bit, on any number of scorers.

use std::collections::BTreeMap;
use std::io::Write;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};

use gradhive_core::{EVALUATION_TASK_RECORDS, Error, MinibatchId, Result, quoted};
use gradhive_data::{BadRecords, Dataset, JobData, Notes, Pinned, Preparing, Split};
use gradhive_model::engine::{NamedOutput, Scored, Wanted};
use gradhive_model::metrics::{Metric, MetricState, Skew, SkewWarnings, baseline_warnings};
use gradhive_model::ranking::ItemVectors;
use gradhive_model::{Batch, Retrieval, Schema};
use gradhive_storage::{Evaluation, Saved};
use parking_lot::Mutex;

use crate::{Program, Ranker, Scorer, ScorerError, Weights};

/// A minibatch that ends so many scorers is to blame.
const MOST_DEATHS: u32 = 3;
/// How many of its rows the error then names.
const ROWS_NAMED: usize = 12;

/// What the scores are for.
pub enum Purpose<'a> {
    /// Metrics.
    Evaluate {
        /// Whether the settings' metrics are the model's own, and not ones that the user named.
        inherits_metrics: bool,
    },
    /// A prediction for each record, which needs no label.
    Predict {
        /// The model's other outputs that are wanted too.
        outputs: &'a [String],
        /// Gets each record's raw prediction, and then its values of those.
        raw: &'a mut (dyn Write + Send),
    },
}

/// Takes what the user should see meanwhile.
pub trait Watcher: Sync {
    /// A remark or a warning.
    fn tell(&self, line: &str);
    /// So many records of the `total` have been scored. Fails if the user wants it to end.
    fn progress(&self, records: u64, total: u64) -> Result<()>;
}

/// What scoring found.
pub struct Outcome {
    /// It has no metrics or baselines if the purpose was to predict.
    pub evaluation: Evaluation,
    /// What was scored.
    pub dataset: Arc<Dataset>,
    /// The shapes of the named outputs.
    pub outputs: Vec<NamedOutput>,
}

/// Scores the validation data of the `program`'s settings, on as many scorers as they have workers.
/// What it makes of the data goes in the folder `scratch`.
pub fn score_files(
    program: &Program,
    saved: &Saved,
    (purpose, scratch): (Purpose, &Path),
    watcher: &dyn Watcher,
) -> Result<Outcome> {
    // They build their models while the weights and the data are checked.
    let starting = (0..program.settings.num_workers).map(|number| program.start(number));
    let starting = starting.collect::<Result<Vec<_>>>()?;
    let weights = Weights::open(saved)?;
    let data =
        index((program, saved), (matches!(purpose, Purpose::Predict { .. }), scratch), watcher)?;
    let split = data.validation.as_ref().expect("`index` has made it");
    let mut scorers = starting.into_iter().map(|own| own.wait()).collect::<Result<Vec<_>>>()?;

    let (metrics, mut left_out) = (scorers[0].metrics().to_vec(), Vec::new());
    let ranker =
        data.ranking.as_ref().map(|files| Ranker::open(data.schema.clone(), files)).transpose()?;
    let ranks = metrics.iter().any(Metric::ranks_catalogue);
    let items = ranker
        .as_ref()
        .filter(|_| ranks)
        .map(|own| scorers[0].item_vectors(&weights, own))
        .transpose()?;
    let user_vectors = Vec::from_iter(items.iter().map(|_| Retrieval::USER_VECTORS.to_owned()));
    let (wanted, outputs, raw) = match purpose {
        Purpose::Predict { outputs, raw } => (Wanted::PREDICTIONS, outputs, Some(raw)),
        Purpose::Evaluate { inherits_metrics } => {
            let named = if inherits_metrics { &[] } else { &program.settings.metrics.0[..] };
            for fixed in data.fixed_metrics(&metrics)? {
                watcher.tell(&fixed.leave_out(named)?);
                left_out.push(fixed.name);
            }
            (Wanted::for_metrics(&metrics), &user_vectors[..], None)
        }
    };
    let pass = Pass {
        program,
        weights: &weights,
        schema: &data.schema,
        split,
        metrics: &metrics,
        asked: (wanted, outputs),
        ranker: ranker.as_ref(),
        items: items.as_ref(),
        watcher,
        next_task: AtomicU64::new(0),
        has_failed: AtomicBool::new(false),
        totals: Mutex::new(Totals { raw, ..Totals::default() }),
    };
    let Totals { mut state, outputs, .. } = pass.run(&mut scorers)?;

    if !state.own_sums.is_empty() {
        state.merge(&MetricState::concluded(scorers[0].conclude(state.own_sums.clone())?));
    }
    let (model, records) = (&program.model, split.dataset.records());
    let trained = (&*data.schema, &model.spec.tables[..], model.epochs);
    let skew = Skew::new(trained, &state.ids, (split.dataset.out_of_range(), records));
    let (mut baselines, mut values) = Default::default();
    if wanted.scores {
        (baselines, values) =
            (state.baselines(&data.schema, None), state.values(&data.schema, &metrics));
        values.retain(|name, _| !left_out.contains(name));
    }
    let warnings = [
        SkewWarnings::default().new_in(&skew),
        baseline_warnings(
            &baselines,
            "the validation data",
            "check that the data is like the training data",
        ),
    ];
    warnings.iter().flatten().for_each(|line| watcher.tell(line));
    Ok(Outcome {
        evaluation: Evaluation {
            model_version: model.model_version,
            records,
            metrics: values,
            skew,
            baselines,
        },
        dataset: split.dataset.clone(),
        outputs: outputs.unwrap_or_default(),
    })
}

/// Reads the data once, to check every row.
fn index(
    (program, saved): (&Program, &Saved),
    (predicts, scratch): (bool, &Path),
    watcher: &dyn Watcher,
) -> Result<JobData> {
    let mut settings = program.settings.clone();
    gradhive_data::pin_tables(&mut settings)?;
    let (mut notes, mut bad) =
        (Notes::default(), BadRecords::new(settings.max_bad_records.count()));
    let (folder, pinned) = (&scratch.into(), &mut Pinned::default());
    let data = Preparing { settings: &settings, folder, bad: &mut bad, notes: &mut notes, pinned }
        .for_scoring(saved, predicts)?;
    let lines = notes.into_lines().into_iter().chain(bad.describe("only the first are named"));
    let lines = lines.chain(data.repetition()).chain(data.sizes());
    lines
        .chain(gradhive_data::describe_versions(&settings.table_versions))
        .for_each(|line| watcher.tell(&line));
    Ok(data)
}

/// One pass over the data, which all the scorers share.
struct Pass<'a, 'w> {
    program: &'a Program,
    weights: &'a Weights,
    schema: &'a Arc<Schema>,
    split: &'a Split,
    metrics: &'a [Metric],
    asked: (Wanted, &'a [String]),
    ranker: Option<&'a Ranker>,
    /// Present if a metric ranks the catalogue.
    items: Option<&'a ItemVectors>,
    watcher: &'a dyn Watcher,
    /// The first minibatch of the next task.
    next_task: AtomicU64,
    has_failed: AtomicBool,
    totals: Mutex<Totals<'w>>,
}

/// What one task has found.
#[derive(Default)]
struct Found {
    state: MetricState,
    raw: Vec<u8>,
}

/// The results of the first tasks, joined.
#[derive(Default)]
struct Totals<'w> {
    state: MetricState,
    raw: Option<&'w mut (dyn Write + Send)>,
    /// The shapes of the named outputs, once a minibatch has shown them.
    outputs: Option<Vec<NamedOutput>>,
    joined_until: u64,
    /// Tasks that have ended before an earlier one: by first minibatch, each with its end.
    early: BTreeMap<u64, (u64, Found)>,
}

impl<'w> Pass<'_, 'w> {
    fn run(self, scorers: &mut [Scorer]) -> Result<Totals<'w>> {
        let pass = &self;
        std::thread::scope(|scope| {
            let work = |(number, scorer)| {
                let (sender, minibatches) = mpsc::sync_channel(2);
                scope.spawn(move || pass.read(sender));
                scope.spawn(move || {
                    let scored = pass.score_all((number, scorer), minibatches);
                    scored.inspect_err(|_| pass.has_failed.store(true, Relaxed))
                })
            };
            let threads = Vec::from_iter((0..).zip(scorers).map(work));
            threads.into_iter().try_for_each(|thread| thread.join().expect("scoring doesn't panic"))
        })?;
        Ok(self.totals.into_inner())
    }

    /// Takes tasks, and reads their minibatches ahead of one scorer.
    fn read(&self, sender: mpsc::SyncSender<(Range<u64>, MinibatchId, Result<Batch>)>) {
        let (mut reader, plan) = (self.split.reader(self.schema), self.split.plan);
        let len =
            EVALUATION_TASK_RECORDS.max(self.split.block_records()).div_ceil(plan.minibatch_size);
        while !self.has_failed.load(Relaxed) {
            let start = self.next_task.fetch_add(len, Relaxed);
            let task = start..plan.epoch_minibatches().min(start + len);
            let mut send = |id| sender.send((task.clone(), id, reader.read(id, 1))).is_ok();
            if task.is_empty() || !task.clone().map(MinibatchId).all(&mut send) {
                return;
            }
        }
    }

    fn score_all(
        &self,
        (number, scorer): (u32, &mut Scorer),
        minibatches: mpsc::Receiver<(Range<u64>, MinibatchId, Result<Batch>)>,
    ) -> Result<()> {
        let mut found = Found::default();
        self.ranker.into_iter().try_for_each(|ranker| scorer.count_items(ranker.counts()))?;
        for (task, id, batch) in minibatches {
            let batch = batch?;
            let scored = self.score((number, scorer), (id, &batch), &mut found.state)?;
            if self.asked.0.scores {
                found.state.add_loss(batch.records(), scored.loss);
                found.state.add_sums(&scored.sums);
                found.state.add((self.schema, self.metrics), &scored.predictions, batch.columns());
                if let Some((ranker, items)) = self.ranker.zip(self.items) {
                    let records = (&batch, id.0 * self.split.plan.minibatch_size);
                    ranker.add_ranks(
                        (items, &scored.outputs),
                        records,
                        self.metrics,
                        &mut found.state,
                    )?;
                }
            } else {
                self.add_raw(batch.records(), &scored, &mut found.raw)?;
            }
            if id.0 + 1 == task.end {
                self.join(task, std::mem::take(&mut found))?;
            }
        }
        Ok(())
    }

    /// Scores a minibatch and counts its ids. A scorer that dies is replaced.
    fn score(
        &self,
        (number, scorer): (u32, &mut Scorer),
        (id, batch): (MinibatchId, &Batch),
        state: &mut MetricState,
    ) -> Result<Scored> {
        let mut deaths = 0;
        let scores = loop {
            match scorer.score(self.weights, (id, batch.columns()), self.asked) {
                Ok(scores) => break scores,
                Err(ScorerError::Died(error)) if deaths + 1 < MOST_DEATHS => {
                    deaths += 1;
                    self.watcher.tell(&format!("warning: {error}; starting another"));
                    *scorer = self.program.start(number)?.wait()?;
                    self.ranker
                        .into_iter()
                        .try_for_each(|ranker| scorer.count_items(ranker.counts()))?;
                }
                Err(ScorerError::Died(error)) => {
                    let rows = self.split.reader(self.schema).describe(id, ROWS_NAMED);
                    return Err(Error::failed(format!(
                        "{error}, {MOST_DEATHS} times over, on {rows}; check those rows and the model"
                    )));
                }
                Err(failure) => {
                    let version = self.weights.model_version;
                    return Err(Error::from(failure)
                        .within(format!("scoring minibatch {id} with version {version}")));
                }
            }
        };
        state.ids.merge(&scores.ids);
        scores.culprit.map_or(Ok(scores.scored), |culprit| Err(culprit.blame(self.split, id)))
    }

    fn add_raw(&self, records: usize, scored: &Scored, raw: &mut Vec<u8>) -> Result<()> {
        check_shapes(&mut self.totals.lock().outputs, &scored.outputs)?;
        let all =
            [&scored.predictions].into_iter().chain(scored.outputs.iter().map(|own| &own.values));
        for record in 0..records {
            for values in all.clone() {
                let width = values.len() / records;
                raw.extend(
                    values[record * width..][..width].iter().flat_map(|own| own.to_ne_bytes()),
                );
            }
        }
        Ok(())
    }

    fn join(&self, task: Range<u64>, found: Found) -> Result<()> {
        let totals = &mut *self.totals.lock();
        totals.early.insert(task.start, (task.end, found));
        while let Some((end, found)) = totals.early.remove(&totals.joined_until) {
            totals.state.merge(&found.state);
            totals.raw.iter_mut().try_for_each(|out| out.write_all(&found.raw)).map_err(
                |error| {
                    Error::failed(format!(
                        "can't keep the predictions: {error}; point TMPDIR at a folder with room"
                    ))
                },
            )?;
            totals.joined_until = end;
        }
        let plan = self.split.plan;
        self.watcher
            .progress(plan.records.min(totals.joined_until * plan.minibatch_size), plan.records)
    }
}

/// Fails unless the `outputs` of a minibatch have the shapes of the `first` one's.
pub(crate) fn check_shapes(
    first: &mut Option<Vec<NamedOutput>>,
    outputs: &[NamedOutput],
) -> Result<()> {
    let first = first.get_or_insert_with(|| outputs.iter().map(|own| own.part(0..0)).collect());
    match first.iter().zip(outputs).find(|(first, own)| first.shape != own.shape) {
        None => Ok(()),
        Some((first, own)) => Err(Error::input(format!(
            "the output {} has shape {:?} for some records and {:?} for others; give it one shape",
            quoted(&own.name),
            first.shape,
            own.shape
        ))),
    }
}
