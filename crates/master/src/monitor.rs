//! What the master measures and remembers for the page, `status`, Prometheus and TensorBoard.

use std::sync::Arc;

use gradhive_core::{Generation, Result};
use gradhive_launch::JobSpec;
use gradhive_monitor::{EventFiles, History, Tracker};
use gradhive_process::Probe;
use gradhive_storage::store::Fence;
use gradhive_storage::{JobFolder, LeaderLease, MetricsLine, TrainLine};
use parking_lot::Mutex;

use crate::store::Curves;

pub(crate) struct Records {
    pub history: History,
    pub latest: Option<TrainLine>,
}

pub(crate) struct Monitor {
    pub tracker: Mutex<Tracker>,
    pub probe: Probe,
    pub records: Mutex<Records>,
    pub event_files: EventFiles,
}

impl Monitor {
    pub(crate) fn new(
        job_spec: &JobSpec,
        folder: &JobFolder,
        lease: Arc<LeaderLease>,
    ) -> Result<Self> {
        Ok(Self {
            tracker: Mutex::default(),
            probe: Probe::default(),
            records: Records { history: History::read(folder)?, latest: None }.into(),
            event_files: EventFiles::new(folder, &job_spec.settings, move || lease.check().is_ok()),
        })
    }
}

impl Curves for Monitor {
    fn add(&self, line: MetricsLine) {
        let mut records = self.records.lock();
        records.history.add(&line);
        if let MetricsLine::Train(latest) = &line {
            records.latest = Some(latest.clone());
        }
        self.event_files.add(line);
    }

    fn redraw(&self, generation: Generation, lines: Vec<MetricsLine>) {
        let mut records = self.records.lock();
        records.history.redraw(&lines);
        records.latest = None;
        self.event_files.begin(generation, lines);
    }
}
