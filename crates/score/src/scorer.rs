//! A scorer, as its parent sees it.

use std::borrow::Cow;
use std::io::{self, ErrorKind};
use std::process::Child;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use gradhive_core::settings::Span;
use gradhive_core::{Error, MinibatchId, Result, printable};
use gradhive_launch::describe_exit;
use gradhive_model::engine::Wanted;
use gradhive_model::metrics::Metric;
use gradhive_model::values::Columns;
use gradhive_storage::{Saved, WeightFiles};
use serde::de::DeserializeOwned;

use crate::protocol::{Answer, Behaviour, Built, Call, Channel, Scores, Start};

/// How long a scorer that has closed its socket gets to end by itself, and so to show why.
const EXIT_GRACE: Duration = Duration::from_secs(2);

/// One version of a model's weights, checked and open.
#[derive(Debug)]
pub struct Weights {
    /// Differs from that of any others in this process.
    serial: u64,
    epochs: u64,
    /// The steps that they were trained for.
    pub model_version: u64,
    /// Where they are.
    pub files: WeightFiles,
}

impl Weights {
    /// Reads them through on every core, and fails if any is damaged.
    pub fn open(saved: &Saved) -> Result<Self> {
        Self::open_on(saved, std::thread::available_parallelism().map_or(1, usize::from))
    }

    /// The same, on so many `threads`.
    pub fn open_on(saved: &Saved, threads: usize) -> Result<Self> {
        static OPENED: AtomicU64 = AtomicU64::new(0);
        Ok(Self {
            serial: OPENED.fetch_add(1, Relaxed),
            epochs: saved.model().epochs,
            model_version: saved.model().model_version,
            files: WeightFiles::open(saved, threads)?,
        })
    }
}

/// Why a call to a scorer failed.
#[derive(Clone, Debug)]
pub enum Failure {
    /// The model or its weights are to blame, and the scorer can take another call.
    Refused(Error),
    /// The process has ended.
    Died(Error),
    /// It took too long, and has been killed.
    TimedOut(Error),
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let (Failure::Refused(error) | Failure::Died(error) | Failure::TimedOut(error)) = failure;
        error
    }
}

/// A scorer that is building its model.
#[derive(Debug)]
pub struct Starting(Scorer);

impl Starting {
    pub(crate) fn new(child: Child, mut channel: Channel, start: &Start) -> Self {
        // One that doesn't read it has died, and `wait` says how.
        let _ = channel.send_start(start);
        let (parent, metrics, staged, current) = (std::process::id(), Vec::new(), None, None);
        Self(Scorer { child, channel, parent, metrics, staged, current })
    }

    /// Waits until it has.
    pub fn wait(mut self) -> Result<Scorer> {
        match self.0.receive::<Built>() {
            Ok(built) => self.0.metrics = built.metrics,
            // That is the status for a flag which it doesn't know.
            Err(Failure::Died(error))
                if self.0.child.wait().is_ok_and(|end| end.code() == Some(2)) =>
            {
                let remedy = "if it was built with another release of gradhive, rebuild it";
                return Err(Error::failed(format!("{error}; {remedy}")));
            }
            Err(failure) => return Err(failure.into()),
        }
        Ok(self.0)
    }
}

/// A process that has built a model. Dropping this ends it.
#[derive(Debug)]
pub struct Scorer {
    child: Child,
    channel: Channel,
    /// The process that started it.
    parent: u32,
    metrics: Vec<Metric>,
    /// The serials of the weights that it has mapped for later, and of those that it uses.
    staged: Option<u64>,
    current: Option<u64>,
}

impl Scorer {
    /// The model's metrics.
    pub fn metrics(&self) -> &[Metric] {
        &self.metrics
    }

    /// Whether it lives, and is this process's own. A fork of its parent must neither call it nor end it.
    pub fn is_usable(&mut self) -> bool {
        self.parent == std::process::id() && self.child.try_wait().is_ok_and(|end| end.is_none())
    }

    /// Gives up on any later call that takes longer than `timeout`.
    pub fn set_timeout(&mut self, timeout: Duration) -> Result<()> {
        let socket = self.channel.socket();
        let set =
            socket.set_read_timeout(Some(timeout)).and(socket.set_write_timeout(Some(timeout)));
        set.map_err(Error::failed)
    }

    /// Has it get `weights` ready in the background, and says whether they are.
    pub fn warm(&mut self, weights: &Weights) -> Result<bool, Failure> {
        if self.current != Some(weights.serial) {
            self.stage(weights, true)?;
        }
        self.call(&Call::IsWarm)
    }

    /// Has it use `weights` from now on.
    pub fn switch_to(&mut self, weights: &Weights) -> Result<(), Failure> {
        if self.current != Some(weights.serial) {
            self.stage(weights, false)?;
            (self.staged, self.current) = (None, None);
            self.call::<()>(&Call::Switch)?;
            self.current = Some(weights.serial);
        }
        Ok(())
    }

    fn stage(&mut self, weights: &Weights, warms: bool) -> Result<(), Failure> {
        if self.staged != Some(weights.serial) {
            let layout = Cow::Borrowed(weights.files.layout());
            self.call::<()>(&Call::Stage { layout, epochs: weights.epochs, warms })?;
            self.staged = Some(weights.serial);
        }
        Ok(())
    }

    /// Tries the model on made-up records.
    pub fn probe(&mut self, weights: &Weights) -> Result<Behaviour, Failure> {
        self.switch_to(weights)?;
        self.call(&Call::Probe)
    }

    /// Scores a minibatch with `weights`. It gives what is `wanted`, and the named `outputs` in that order.
    pub fn score(
        &mut self,
        weights: &Weights,
        (minibatch, records): (MinibatchId, &Columns),
        (wanted, outputs): (Wanted, &[String]),
    ) -> Result<Scores, Failure> {
        self.switch_to(weights)?;
        let wanted = Wanted { outputs: !outputs.is_empty(), ..wanted };
        let (records, outputs) = (Cow::Borrowed(records), Cow::Borrowed(outputs));
        self.call(&Call::Score { records, minibatch, wanted, outputs })
    }

    /// The model's own metrics, from the totals of their `sums`.
    pub fn conclude(&mut self, sums: Vec<Vec<f64>>) -> Result<Vec<f64>, Failure> {
        self.call(&Call::Conclude(sums))
    }

    fn call<T: DeserializeOwned>(&mut self, call: &Call) -> Result<T, Failure> {
        self.channel.send(call).map_err(|error| self.lost(&error))?;
        self.receive()
    }

    fn receive<T: DeserializeOwned>(&mut self) -> Result<T, Failure> {
        let answer: Answer<T> = self.channel.receive().map_err(|error| self.lost(&error))?;
        answer.map_err(|(message, is_input)| {
            let message = printable(&message);
            Failure::Refused(if is_input { Error::input(message) } else { Error::failed(message) })
        })
    }

    /// Makes sure that it has ended, after an `error` on its socket.
    fn lost(&mut self, error: &io::Error) -> Failure {
        let is_late = matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut);
        let start = Instant::now();
        while !is_late && start.elapsed() < EXIT_GRACE && self.is_usable() {
            std::thread::sleep(Duration::from_millis(1));
        }
        let _ = self.child.kill();
        let end =
            self.child.wait().map_or_else(|error| format!("is lost ({error})"), describe_exit);
        match self.channel.socket().read_timeout().ok().flatten().filter(|_| is_late) {
            Some(timeout) => Failure::TimedOut(Error::failed(format!(
                "the model gave no answer in {}",
                Span(timeout)
            ))),
            None => Failure::Died(Error::failed(format!("the model's process {end}"))),
        }
    }
}

impl Drop for Scorer {
    fn drop(&mut self) {
        if self.is_usable() {
            let _ = self.child.kill().and_then(|()| self.child.wait());
        }
    }
}
