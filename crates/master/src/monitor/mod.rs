//! What the master measures and remembers for the page, `status`, Prometheus and TensorBoard.

mod details;
mod metrics;

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

pub(crate) use details::details;
use gradhive_core::{Generation, Result, Role};
use gradhive_launch::{HttpPort, Order, Probe};
use gradhive_monitor::{Checkup, EventFiles, History, Report, Tracker, page};
use gradhive_storage::{Event, MetricsLine, TrainLine};
use parking_lot::Mutex;

use crate::job::Job;
use crate::operations;

/// The longest that the page's request is held, and so the time between its updates.
const PAGE_HOLD: Duration = Duration::from_secs(1);
const CHECKPOINTS_LISTED: usize = 50;

#[derive(Default)]
struct Records {
    history: History,
    latest: Option<TrainLine>,
    checkpoints: Vec<u64>,
    /// By role, since this master started.
    recoveries: BTreeMap<&'static str, u64>,
}

pub(crate) struct Monitor {
    pub tracker: Mutex<Tracker>,
    probe: Probe,
    records: Mutex<Records>,
    event_files: EventFiles,
}

impl Monitor {
    pub(crate) fn new(order: &Order, history: History, job: Weak<Job>) -> Self {
        let folder = order.folder();
        let is_leading = move || {
            let check = |job: Arc<Job>| job.check_tenure().map_err(|error| job.fail(error)).is_ok();
            job.upgrade().is_some_and(check)
        };
        Self {
            tracker: Mutex::default(),
            probe: Probe::default(),
            records: Records { history, ..Default::default() }.into(),
            event_files: EventFiles::new(
                &folder,
                order.settings.tensorboard_dir.as_deref(),
                is_leading,
            ),
        }
    }

    pub(crate) fn note_event(&self, event: Event) {
        self.records.lock().history.add_event(event);
    }

    pub(crate) fn note_recovery(&self, role: Role) {
        *self.records.lock().recoveries.entry(role.parts().0).or_default() += 1;
    }
}

impl Job {
    /// Adds a line to `metrics.jsonl`, and to all that follows it.
    pub(crate) fn record(&self, line: MetricsLine) -> Result<()> {
        self.check_tenure()?;
        self.folder.add_metrics(&line)?;
        let mut records = self.monitor.records.lock();
        records.history.add(&line);
        if let MetricsLine::Train(latest) = &line {
            records.latest = Some(latest.clone());
        }
        self.monitor.event_files.add(line);
        Ok(())
    }

    /// Makes the curves those of `metrics.jsonl`, which may have gone back.
    pub(crate) fn redraw(&self, generation: Generation, lines: Vec<MetricsLine>) {
        let mut records = self.monitor.records.lock();
        records.history.redraw(&lines);
        records.latest = None;
        self.monitor.event_files.begin(generation, lines);
    }

    /// Lists the checkpoints, and returns the step of the latest.
    pub(crate) fn list_checkpoints(&self) -> Result<Option<u64>> {
        let mut versions =
            Vec::from_iter(self.folder.checkpoints().list()?.iter().map(|id| id.version));
        versions.drain(..versions.len().saturating_sub(CHECKPOINTS_LISTED));
        self.monitor.records.lock().checkpoints.clone_from(&versions);
        Ok(versions.pop())
    }

    /// Tells of any trouble with TensorBoard's files.
    pub(crate) fn check_event_files(&self) {
        self.monitor.event_files.take_warning().into_iter().for_each(|warning| self.tell(warning));
    }

    pub(crate) fn flush_event_files(&self) {
        self.monitor.event_files.flush();
        self.check_event_files();
    }

    /// Leaves how the processes fared beside the summary of `elapsed_s`. No job fails for want of it.
    pub(crate) fn leave_checkup(&self, elapsed_s: f64) {
        let mut checkup = Checkup { elapsed_s: Some(elapsed_s), ..details(self, false).checkup };
        checkup.processes.iter_mut().for_each(|vitals| vitals.metrics_port = None);
        self.folder.write_checkup(&checkup).unwrap_or_else(|error| tracing::warn!("{error}"));
    }
}

/// Serves the page on `port`, and `/metrics` if the job asks for it. Must be called inside a runtime.
pub(crate) fn serve(job: &Arc<Job>, port: Option<HttpPort>) {
    let shown = job.clone();
    let look = move |waits| report(shown.clone(), waits);
    port.into_iter().for_each(|port| port.serve(page::routes(job.token.clone(), look.clone())));
    metrics::serve(job);
}

async fn report(job: Arc<Job>, waits: bool) -> Report {
    if waits {
        let _ = tokio::time::timeout(PAGE_HOLD, job.until(|state| state.ended.then_some(()))).await;
    }
    let summary = job.read(|state| state.ended.then(|| state.summary.clone()));
    Report {
        is_running: summary.is_none(),
        summary,
        progress: operations::progress(&job),
        details: details(&job, true),
        pods: BTreeMap::new(),
    }
}
