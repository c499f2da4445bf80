//! From a parsed request to its predictions, in any protocol.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use gradhive_core::{quoted, unknown_name};
use gradhive_data::request::{QUICK_BYTES, Records, Request, RequestReader};
use gradhive_model::Schema;
use http::StatusCode;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use crate::metrics::Metrics;
use crate::models::{Models, Pool, Predictions};
use crate::options::Options;
use crate::refusal::Refusal;

/// A request takes one place in the queue, and one more for each so many numbers and ids.
const PLACE_VALUES: usize = 1 << 16;
/// Roughly, of a number in JSON.
const NUMBER_BYTES: usize = 16;
/// Of the outputs beyond the prediction, in one request.
const MOST_NAMED_OUTPUTS: usize = 100;
/// A request may wait for a batch that hangs, be in one, and then be tried alone.
const MODEL_TIMEOUTS: u32 = 3;

pub(crate) struct Service {
    pub options: Options,
    pub models: Arc<Models>,
    pub metrics: Arc<Metrics>,
    places: Arc<Semaphore>,
    /// Bounds the threads that do long work, and so its memory.
    long_work: Semaphore,
    is_stopping: AtomicBool,
}

/// What a request asks for.
pub(crate) struct Question<T> {
    pub request: Request,
    /// The outputs that it names, which may include the columns of the prediction.
    pub outputs: Vec<String>,
    /// What its protocol needs to write the reply.
    pub format: T,
}

/// A request's predictions.
pub(crate) struct Answer<'a, T> {
    pub schema: &'a Schema,
    pub scores: Predictions,
    pub outputs: Vec<String>,
    pub format: T,
}

impl Service {
    pub(crate) fn new(options: Options) -> Self {
        let metrics = Arc::new(Metrics::new());
        Self {
            models: Arc::new(Models::new(options.clone(), metrics.clone())),
            places: Arc::new(Semaphore::new(options.max_queue)),
            long_work: Semaphore::new(options.workers()),
            is_stopping: AtomicBool::new(false),
            metrics,
            options,
        }
    }

    /// Makes it say that it isn't ready. It still answers any request that comes.
    pub(crate) fn stop(&self) {
        self.is_stopping.store(true, Relaxed);
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.is_stopping.load(Relaxed)
    }

    pub(crate) fn is_ready(&self) -> bool {
        !self.is_stopping() && self.models.current().is_some_and(|pool| pool.is_sound())
    }

    pub(crate) fn is_model_ready(&self, name: &str, version: &str) -> Result<bool, Refusal> {
        match self.pool(name, version) {
            Err(refusal) if !refusal.is_retryable() => Err(refusal),
            _ => Ok(self.is_ready()),
        }
    }

    pub(crate) fn metrics_text(&self) -> String {
        let weights = self.models.current().map(|pool| pool.weights());
        self.metrics
            .text(weights.as_deref(), self.options.max_queue - self.places.available_permits())
    }

    /// The model called `name`, if it has that `version` or none is given.
    pub(crate) fn pool(&self, name: &str, version: &str) -> Result<Arc<Pool>, Refusal> {
        if name != self.options.name {
            return Err(Refusal::new(
                StatusCode::NOT_FOUND,
                unknown_name("model", name, [&self.options.name]),
            ));
        }
        let pool = self
            .models
            .current()
            .ok_or_else(|| Refusal::unavailable("no model is loaded yet; try again shortly"))?;
        check_version(version, pool.model_version()).map(|()| pool)
    }

    /// Has `parse` read a request of so many `bytes`, scores it, and has `write` make the reply.
    pub(crate) async fn predict<T, R>(
        &self,
        (name, version): (&str, &str),
        (bytes, parse): (usize, impl FnOnce(&RequestReader) -> Result<Question<T>, Refusal>),
        write: impl FnOnce(Answer<T>) -> R,
    ) -> Result<R, Refusal> {
        let pool = self.pool(name, version)?;
        let place = self.take_places(1)?;
        let Question { request, outputs, format } =
            self.work_on(bytes > QUICK_BYTES, || parse(&pool.reader)).await?;
        let named = named_outputs(&outputs, &pool.predicted)?;
        let records =
            self.work_on(pool.reader.may_be_slow(&request), || pool.reader.decode(request)).await?;
        let scores = self.score(&pool, (records, named), place).await?;
        check_version(version, scores.weights.model_version)?;

        let numbers =
            scores.raw.len() + scores.outputs.iter().map(|own| own.values.len()).sum::<usize>();
        let answer = Answer { schema: pool.schema(), scores, outputs, format };
        Ok(self.work_on(NUMBER_BYTES * numbers > QUICK_BYTES, || write(answer)).await)
    }

    /// Takes so many places in the queue. A request takes one before any work, so that a refusal costs next to nothing.
    pub(crate) fn take_places(&self, places: usize) -> Result<OwnedSemaphorePermit, Refusal> {
        self.places.clone().try_acquire_many_owned(places as u32).map_err(|_| Refusal::overloaded())
    }

    /// Has the `pool` score the `records` of a request that has a `place`, and give the `named` outputs too.
    pub(crate) async fn score(
        &self,
        pool: &Pool,
        (records, named): (Records, Vec<String>),
        mut place: OwnedSemaphorePermit,
    ) -> Result<Predictions, Refusal> {
        place.merge(
            self.take_places(
                (records.size.values() / PLACE_VALUES).min(self.options.max_queue / 2),
            )?,
        );
        let (reply, scores) = oneshot::channel();
        pool.submit(records, named, reply, place);
        let timeout = MODEL_TIMEOUTS * self.options.model_timeout.0;
        let scores = tokio::time::timeout(timeout, scores).await.ok().and_then(Result::ok);
        scores.ok_or_else(|| {
            Refusal::unavailable("no worker got to the request in time; try again")
        })?
    }

    /// Does `work`. If it `may_be_slow`, this thread first hands its other requests to another.
    pub(crate) async fn work_on<T>(&self, may_be_slow: bool, work: impl FnOnce() -> T) -> T {
        if !may_be_slow {
            return work();
        }
        let _turn = self.long_work.acquire().await;
        tokio::task::block_in_place(work)
    }
}

fn check_version(asked: &str, served: u64) -> Result<(), Refusal> {
    if asked.is_empty() || asked.parse() == Ok(served) {
        return Ok(());
    }
    let message =
        format!("version {} is not served; ask for {served}, or name no version", quoted(asked));
    Err(Refusal::new(StatusCode::NOT_FOUND, message))
}

/// Those of the `outputs` that are not among the `predicted` columns, and so must be the model's own.
fn named_outputs(outputs: &[String], predicted: &[String]) -> Result<Vec<String>, Refusal> {
    if outputs.len() > predicted.len() + MOST_NAMED_OUTPUTS {
        return Err(Refusal::invalid("the request names too many outputs; name each once"));
    }
    let mut seen = std::collections::HashSet::new();
    if let Some(name) = outputs.iter().find(|name| !seen.insert(*name)) {
        return Err(Refusal::invalid(format!(
            "the output {} is named twice; name it once",
            quoted(name)
        )));
    }
    Ok(outputs.iter().filter(|name| !predicted.contains(name)).cloned().collect())
}
