//! The disk under a chaos run's job folder. It can be slow or fail, and it holds up the export.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use gradhive_tests::{FileCall, Verdict};

/// What each call takes while the disk is slow. A checkpoint then takes longer than the silence timeout.
const SLOW_CALL: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Health {
    #[default]
    Good,
    Slow,
    Failing,
}

#[derive(Default)]
pub struct Disk {
    pub health: Mutex<Health>,
    /// The calls that were slowed or failed.
    pub harmed_calls: AtomicU64,
    /// Whether a master has begun to export.
    pub is_exporting: AtomicBool,
    /// Until this is set, the export waits, so that the job can't end before its last fault.
    pub may_export: AtomicBool,
}

impl Disk {
    pub fn judge(&self, call: &FileCall, waited: Duration) -> Verdict {
        // The harness, in this test's own program, reads the folder too.
        if call.program.starts_with("system-") {
            return Verdict::Pass;
        }
        let is_export = call.verb == "sync" && call.path.contains("partial-model");
        self.is_exporting.fetch_or(is_export, SeqCst);
        let verdict = match *self.health.lock().unwrap() {
            Health::Failing => Verdict::Fail,
            Health::Slow if waited < SLOW_CALL || is_export => Verdict::Wait,
            _ if is_export && !self.may_export.load(SeqCst) => return Verdict::Wait,
            _ => return Verdict::Pass,
        };
        self.harmed_calls.fetch_add(1, SeqCst);
        verdict
    }
}
