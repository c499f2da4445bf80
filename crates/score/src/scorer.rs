//! A scorer, as its parent sees it.

use std::borrow::Cow;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use gradhive_core::{Error, MinibatchId, Result};
use gradhive_model::engine::Wanted;
use gradhive_model::item_counts::ItemCounts;
use gradhive_model::metrics::Metric;
use gradhive_model::ranking::ItemVectors;
use gradhive_model::values::Columns;
use gradhive_storage::{Saved, WeightFiles};
use serde::de::DeserializeOwned;

use crate::child::{CheckInterrupt, ScorerChild, ScorerError};
use crate::protocol::{Behaviour, Built, Call, Scores, Start};

/// How long a scorer may take to build its model. A job gives its workers as long to join.
const START_TIMEOUT: Duration = Duration::from_secs(120);

fn next_serial() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, Relaxed)
}

/// Some weights that lie over any lower ones. The versions of a model that follows a stream share most of theirs.
#[derive(Debug)]
pub struct Layer {
    /// Differs from that of any other in this process.
    serial: u64,
    /// Where they are.
    pub files: WeightFiles,
}

impl Layer {
    /// One that scorers have yet to map.
    pub fn new(files: WeightFiles) -> Arc<Self> {
        Arc::new(Self { serial: next_serial(), files })
    }
}

/// One version of a model's weights, checked and open.
#[derive(Debug)]
pub struct Weights {
    /// Differs from that of any others in this process.
    serial: u64,
    /// The whole epochs that they were trained for.
    pub epochs: u64,
    /// The steps that they were trained for.
    pub model_version: u64,
    /// Tells them from others that were trained for as many steps.
    pub digest: String,
    /// The catalogue's under these weights, once a server has made them.
    pub item_vectors: OnceLock<ItemVectors>,
    /// The lowest first.
    layers: Vec<Arc<Layer>>,
}

impl Weights {
    /// Reads them through on every core, and fails if any is damaged.
    pub fn open(saved: &Saved) -> Result<Self> {
        Self::open_with_threads(saved, std::thread::available_parallelism().map_or(1, usize::from))
    }

    /// The same, on no more than `threads`.
    pub fn open_with_threads(saved: &Saved, threads: usize) -> Result<Self> {
        let (model, layer) = (saved.model(), Layer::new(WeightFiles::open(saved, threads)?));
        Ok(Self::of_layers(vec![layer], (model.epochs, model.model_version), saved.digest()))
    }

    /// Those that `layers` make, the lowest first.
    pub fn of_layers(
        layers: Vec<Arc<Layer>>,
        (epochs, model_version): (u64, u64),
        digest: String,
    ) -> Self {
        Self {
            serial: next_serial(),
            epochs,
            model_version,
            digest,
            item_vectors: OnceLock::new(),
            layers,
        }
    }

    /// Fails if one of their files has been written to since it was checked.
    pub fn check_unchanged(&self) -> Result<()> {
        self.layers.iter().try_for_each(|layer| layer.files.check_unchanged())
    }

    fn layer_serials(&self) -> Vec<u64> {
        self.layers.iter().map(|layer| layer.serial).collect()
    }
}

/// A scorer that is building its model.
#[derive(Debug)]
pub struct Starting(ScorerChild);

impl Starting {
    pub(crate) fn new(mut child: ScorerChild, start: &Start) -> Self {
        child.timeout = Some(START_TIMEOUT);
        // One that doesn't read it has ended, and `wait` says how.
        let _ = child.talk(|channel, on_wait| channel.send_start(start, on_wait));
        Self(child)
    }

    /// Makes every later wait for it end, and the scorer with it, when `check` fails.
    #[must_use]
    pub fn interrupted_by(mut self, check: CheckInterrupt) -> Self {
        self.0.check_interrupt = check;
        self
    }

    /// Waits until it has.
    pub fn wait(self) -> Result<Scorer> {
        let Self(mut child) = self;
        let answer = child.talk(|channel, on_wait| channel.receive_answer(on_wait));
        let Built { metrics } = answer.map_err(|error| {
            let error = Error::from(error).within("building the model");
            // That is the status for a flag which it doesn't know.
            match child.status.and_then(|status| status.code()) {
                Some(2) => Error::failed(format!(
                    "{error}; if it was built with another release of gradhive, rebuild it"
                )),
                _ => error,
            }
        })??;
        child.timeout = None;
        Ok(Scorer { child, metrics, staged: None, current: None, current_layers: Vec::new() })
    }
}

/// A process that has built a model. Dropping this ends it.
#[derive(Debug)]
pub struct Scorer {
    child: ScorerChild,
    metrics: Vec<Metric>,
    /// The serials of the weights that it has mapped for later, and of those that it uses.
    staged: Option<u64>,
    current: Option<u64>,
    /// The serials of the layers that it uses.
    current_layers: Vec<u64>,
}

impl Scorer {
    /// The model's metrics.
    pub fn metrics(&self) -> &[Metric] {
        &self.metrics
    }

    /// Whether it can take a call.
    pub fn is_alive(&mut self) -> bool {
        self.child.is_alive()
    }

    /// Gives up on any later call that takes longer than `timeout`.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.child.timeout = Some(timeout);
    }

    /// Has it get `weights` ready in the background, and says whether they are.
    pub fn warm(&mut self, weights: &Weights) -> Result<bool, ScorerError> {
        if self.current != Some(weights.serial) {
            self.stage(weights, true)?;
        }
        self.call(&Call::IsWarm)
    }

    /// Has it use `weights` from now on. They must have no fewer epochs than any that it has scored
    /// with, since nothing undoes a model's end-of-epoch hook.
    pub fn switch_to(&mut self, weights: &Weights) -> Result<(), ScorerError> {
        if self.current != Some(weights.serial) {
            self.stage(weights, false)?;
            (self.staged, self.current, self.current_layers) = (None, None, Vec::new());
            self.call::<()>(&Call::Switch)?;
            (self.current, self.current_layers) = (Some(weights.serial), weights.layer_serials());
        }
        Ok(())
    }

    fn stage(&mut self, weights: &Weights, warms: bool) -> Result<(), ScorerError> {
        if self.staged != Some(weights.serial) {
            let layers = weights.layers.iter().map(|layer| {
                let is_new = !self.current_layers.contains(&layer.serial);
                (layer.serial, is_new.then(|| Cow::Borrowed(layer.files.layout())))
            });
            let layers = layers.collect();
            self.call::<()>(&Call::Stage { layers, epochs: weights.epochs, warms })?;
            self.staged = Some(weights.serial);
        }
        Ok(())
    }

    /// Tries the model on made-up records.
    pub fn probe(&mut self, weights: &Weights) -> Result<Behaviour, ScorerError> {
        self.switch_to(weights)?;
        self.call(&Call::Probe)
    }

    /// Scores a minibatch with `weights`. It gives what is `wanted`, and the named `outputs` in that order.
    pub fn score(
        &mut self,
        weights: &Weights,
        (minibatch, records): (MinibatchId, &Columns),
        (wanted, outputs): (Wanted, &[String]),
    ) -> Result<Scores, ScorerError> {
        self.switch_to(weights)?;
        let wanted = Wanted { outputs: !outputs.is_empty(), ..wanted };
        let (records, outputs) = (Cow::Borrowed(records), Cow::Borrowed(outputs));
        self.call(&Call::Score { records, minibatch, wanted, outputs })
    }

    /// Gives it the counts that the model's loss may go by.
    pub fn count_items(&mut self, counts: &ItemCounts) -> Result<(), ScorerError> {
        self.call(&Call::CountItems(Cow::Borrowed(counts)))
    }

    /// The model's own metrics, from the totals of their `sums`.
    pub fn conclude(&mut self, sums: Vec<Vec<f64>>) -> Result<Vec<f64>, ScorerError> {
        self.call(&Call::Conclude(sums))
    }

    fn call<T: DeserializeOwned>(&mut self, call: &Call) -> Result<T, ScorerError> {
        let answer = self.child.talk(|channel, on_wait| {
            channel.send_call(call, on_wait)?;
            channel.receive_answer(on_wait)
        })?;
        answer.map_err(ScorerError::Refused)
    }
}
