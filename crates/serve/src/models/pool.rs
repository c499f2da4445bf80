//! The workers of one model. A worker is a thread here, which gives batches to one scorer, and starts
//! another if that is lost.
//!
//! A batch is scored with the weights that are current when it leaves the queue. So no request mixes
//! two versions, and one that is sent after a reply never gets an earlier version than that had.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use gradhive_core::{Error, ErrorKind, MinibatchId, Result};
use gradhive_data::RankingFiles;
use gradhive_data::request::{BadRequest, Records, RequestReader};
use gradhive_model::Schema;
use gradhive_model::engine::Wanted;
use gradhive_process::say_without_waiting;
use gradhive_score::protocol::{self, Behaviour};
use gradhive_score::{Program, Scorer, ScorerError, Starting, Weights};
use gradhive_storage::Saved;
use http::StatusCode;
use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;

use super::Models;
use super::queue::{Predictions, Queue, Queued, Reply};
use super::recommender::Recommender;
use crate::metrics::Metrics;
use crate::refusal::Refusal;

/// How often an idle worker is checked, and how long one that won't start is left alone.
const PAUSE: Duration = Duration::from_secs(1);
/// How often a newer model asks whether the workers are ready for it.
const POLL: Duration = Duration::from_millis(10);

/// Dropping it ends its workers.
pub(crate) struct Pool {
    pub reader: RequestReader,
    /// The names of the columns of a prediction.
    pub predicted: Vec<String>,
    /// Present if the model has a catalogue.
    pub recommender: Option<Recommender>,
    shared: Arc<Shared>,
}

struct Shared {
    program: Program,
    behaviour: Behaviour,
    timeout: Duration,
    weights: Mutex<Arc<Weights>>,
    queue: Queue,
    /// Each is empty while its scorer starts.
    scorers: Vec<Mutex<Option<Scorer>>>,
    /// The workers whose last start has failed.
    broken: AtomicUsize,
    metrics: Arc<Metrics>,
}

impl Pool {
    /// Waits for the `first` scorer. The others start in the background.
    pub(super) fn start(
        models: &Models,
        (program, saved): (Program, &Saved),
        first: Starting,
        weights: Weights,
    ) -> Result<Self> {
        let (options, schema) = (&models.options, &program.model.inputs);
        let reader =
            RequestReader::new(schema.clone().into(), &program.settings, options.max_records)?;
        let predicted =
            gradhive_data::predictions(schema, &[]).into_iter().map(|(name, _)| name).collect();
        let (mut first, timeout) = (first.wait()?, options.model_timeout.0);
        first.set_timeout(timeout);
        first.warm(&weights)?;
        first.switch_to(&weights)?;
        let open = |files| Recommender::open(&program, &files, options.max_records);
        let recommender = RankingFiles::of(saved).map(open).transpose()?;
        recommender.iter().try_for_each(|own| own.prepare(&weights, &mut first))?;
        // If made-up records kill it, another takes its place.
        let behaviour = first.probe(&weights).unwrap_or_default();
        let others = (1..options.workers()).map(|_| None);
        let shared = Arc::new(Shared {
            scorers: [Some(first)].into_iter().chain(others).map(Mutex::new).collect(),
            weights: Mutex::new(weights.into()),
            queue: Queue::default(),
            broken: AtomicUsize::new(0),
            metrics: models.metrics.clone(),
            program,
            behaviour,
            timeout,
        });
        for number in 0..shared.scorers.len() {
            let shared = shared.clone();
            std::thread::spawn(move || shared.drive(number));
        }
        Ok(Self { reader, predicted, recommender, shared })
    }

    pub(super) fn program(&self) -> &Program {
        &self.shared.program
    }

    pub(crate) fn schema(&self) -> &Schema {
        &self.shared.program.model.inputs
    }

    pub(crate) fn behaviour(&self) -> &Behaviour {
        &self.shared.behaviour
    }

    pub(crate) fn weights(&self) -> Arc<Weights> {
        self.shared.weights.lock().clone()
    }

    pub(crate) fn model_version(&self) -> u64 {
        self.weights().model_version
    }

    /// Whether it can answer requests.
    pub(crate) fn is_sound(&self) -> bool {
        self.shared.broken.load(Relaxed) < self.shared.scorers.len()
            && self.weights().check_unchanged().is_ok()
    }

    /// Queues a request, which holds its `place` until it has had its `reply`.
    pub(crate) fn submit(
        &self,
        records: Records,
        outputs: Vec<String>,
        reply: Reply,
        place: OwnedSemaphorePermit,
    ) {
        // An output that the probe didn't find, such as a score for each pair of records, could show
        // one client another's data.
        let behaviour = self.behaviour();
        let is_apart = |name: &String| behaviour.outputs.iter().any(|output| output.name == *name);
        let runs_alone = !(behaviour.scores_records_apart && outputs.iter().all(is_apart));
        self.shared.queue.push(Queued {
            records,
            outputs,
            runs_alone,
            has_killed: false,
            reply,
            place,
        });
    }

    /// Waits until each worker has started and has the pages of `weights` in, while it goes on with its requests.
    /// One of them then makes the vectors of any catalogue.
    pub(super) fn warm(&self, weights: &Weights) -> Result<()> {
        let is_warm = |slot: &Mutex<Option<Scorer>>| match slot
            .lock()
            .as_mut()
            .map(|own| own.warm(weights))
        {
            Some(Ok(is_warm)) => Ok(is_warm),
            Some(Err(ScorerError::Refused(error))) => Err(error),
            // It is starting, or its thread is about to start another.
            _ => Ok(self.shared.broken.load(Relaxed) > 0),
        };
        for slot in &self.shared.scorers {
            while !is_warm(slot)? {
                std::thread::sleep(POLL);
            }
        }
        let Some(recommender) = &self.recommender else { return Ok(()) };
        // That worker's next batch takes it back to the weights in use.
        let prepare = |slot: &Mutex<Option<Scorer>>| {
            Some(recommender.prepare(weights, slot.lock().as_mut()?))
        };
        self.shared
            .scorers
            .iter()
            .rev()
            .find_map(prepare)
            .unwrap_or_else(|| Err(Error::failed("no worker is running")))
    }

    /// Uses `weights` for every later batch. Returns those that it used before.
    pub(super) fn switch_to(&self, weights: Weights) -> Arc<Weights> {
        let weights = Arc::new(weights);
        let earlier = std::mem::replace(&mut *self.shared.weights.lock(), weights.clone());
        for slot in &self.shared.scorers {
            // An idle worker would otherwise keep the earlier files. A failure shows at its next batch.
            let _ = slot.lock().as_mut().map(|scorer| scorer.switch_to(&weights));
        }
        earlier
    }

    /// Ends the scorers now. One that is stuck or starting ends as soon as this process has.
    pub(super) fn end(&self) {
        self.shared.queue.close();
        self.shared
            .scorers
            .iter()
            .for_each(|slot| drop(slot.try_lock_for(POLL).and_then(|mut own| own.take())));
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.queue.close();
    }
}

impl Shared {
    /// The life of one worker's thread.
    fn drive(&self, number: usize) {
        let (slot, mut batch) = (&self.scorers[number], Vec::new());
        loop {
            let mut scorer = slot.lock();
            let loss = match scorer.as_mut() {
                Some(own) if !batch.is_empty() => self.score(own, batch),
                Some(own) => {
                    (!own.is_alive()).then(|| Error::failed("the model's process has ended"))
                }
                None => None,
            };
            if let Some(error) = loss {
                self.metrics.lost_workers.inc();
                say_without_waiting(&format!(
                    "warning: worker {number}: {error}; starting another"
                ));
                *scorer = None;
            }
            let is_missing = scorer.is_none();
            drop(scorer);
            if is_missing && !self.queue.is_closed() {
                let started = self.start_scorer(number);
                *slot.lock() = started;
            }
            match self.queue.take(PAUSE) {
                Some(next) => batch = next,
                None => return,
            }
        }
    }

    /// Tries until it succeeds, or the pool has ended.
    fn start_scorer(&self, number: usize) -> Option<Scorer> {
        let attempt = || -> Result<Scorer> {
            let mut scorer = self.program.start(number as u32)?.wait()?;
            scorer.set_timeout(self.timeout);
            let weights = self.weights.lock().clone();
            scorer.warm(&weights)?;
            // A model's first pass is slow. One that was seen to take made-up records has it now.
            match self.behaviour.scores_records_apart {
                true => scorer.probe(&weights).map(drop)?,
                false => scorer.switch_to(&weights)?,
            }
            Ok(scorer)
        };
        let mut last_error = None;
        let started = loop {
            let error = match attempt() {
                Ok(scorer) => break Some(scorer),
                Err(_) if self.queue.is_closed() => break None,
                Err(error) => error,
            };
            if last_error.is_none() {
                self.broken.fetch_add(1, Relaxed);
            }
            if last_error.as_ref() != Some(&error) {
                say_without_waiting(&format!("warning: worker {number} can't start: {error}"));
            }
            if self.broken.load(Relaxed) == self.scorers.len() {
                let refusal = Refusal::unavailable(error.clone().within("no worker can start"));
                self.queue.refuse_all(&refusal.without_traceback());
            }
            last_error = Some(error);
            std::thread::sleep(PAUSE);
        };
        if last_error.is_some() {
            self.broken.fetch_sub(1, Relaxed);
        }
        started
    }

    /// Answers each request of `batch`, or puts it back to be tried alone. Says why if the scorer is lost.
    fn score(&self, scorer: &mut Scorer, mut batch: Vec<Queued>) -> Option<Error> {
        let mut records = Cow::Borrowed(&batch[0].records.columns);
        batch[1..].iter().for_each(|request| records.to_mut().append(&request.records.columns));
        let weights = self.weights.lock().clone();
        let outcome = scorer.score(
            &weights,
            (MinibatchId(0), &records),
            (Wanted::PREDICTIONS, &batch[0].outputs),
        );
        let failed = |error: &Error| {
            let status = match weights.check_unchanged() {
                Ok(()) => StatusCode::INTERNAL_SERVER_ERROR,
                Err(_) => StatusCode::SERVICE_UNAVAILABLE,
            };
            Refusal::new(status, error)
        };
        let (refusal, loss) = match &outcome {
            Ok(protocol::Scores { culprit: Some(culprit), .. }) => {
                (BadRequest::in_record(culprit.record, culprit.explain()).into(), None)
            }
            Ok(scores) => {
                self.answer(batch, scores, &weights);
                return None;
            }
            Err(ScorerError::Refused(error)) if error.kind == ErrorKind::Input => {
                (Refusal::invalid(error), None)
            }
            Err(ScorerError::Refused(error)) => (failed(error), None),
            Err(ScorerError::Died(error) | ScorerError::Killed(error)) => {
                (failed(error), Some(error.clone()))
            }
        };
        // A first death may have had nothing to do with the request.
        let has_died = matches!(outcome, Err(ScorerError::Died(_)));
        if batch.len() > 1 || (has_died && !std::mem::replace(&mut batch[0].has_killed, true)) {
            self.queue.retry(batch);
            return loss;
        }
        if refusal.status == StatusCode::INTERNAL_SERVER_ERROR && loss.is_none() {
            say_without_waiting(&format!("warning: a request failed: {}", refusal.message));
        }
        batch.remove(0).answer(Err(refusal.without_traceback()));
        loss
    }

    /// Gives each request its part of the `scores`.
    fn answer(&self, batch: Vec<Queued>, scores: &protocol::Scores, weights: &Arc<Weights>) {
        let schema = &self.program.model.inputs;
        let mut out_of_range = vec![0; schema.dense.len()];
        for request in &batch {
            out_of_range
                .iter_mut()
                .zip(&request.records.out_of_range)
                .for_each(|(all, own)| *all += own);
        }
        let (scored, width, mut end) = (&scores.scored, schema.outputs(), 0);
        self.metrics.count_batch(
            scored.predictions.len() / width,
            &scores.ids,
            (schema, &out_of_range),
        );
        for request in batch {
            let own = end..end + request.records.size.records;
            end = own.end;
            let raw = scored.predictions[own.start * width..own.end * width].to_vec();
            let outputs = scored.outputs.iter().map(|output| output.part(own.clone())).collect();
            request.answer(Ok(Predictions { weights: weights.clone(), raw, outputs }));
        }
    }
}
