//! Throughput and loss, from the servers' own counters.

use std::time::{Duration, Instant};

use gradhive_core::Applied;

/// A running loss is a mean over about this long.
const LOSS_WINDOW: Duration = Duration::from_millis(150);

/// Mean loss since some earlier applied.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mark {
    pub at: Instant,
    loss_sum: f64,
    denominator_sum: f64,
}

impl Mark {
    pub(crate) fn new(applied: &Applied, at: Instant) -> Self {
        Self { at, loss_sum: applied.loss_sum, denominator_sum: applied.denominator_sum }
    }

    pub(crate) fn loss_until(&self, applied: &Applied) -> Option<f64> {
        let denominator = applied.denominator_sum - self.denominator_sum;
        (denominator > 0.0).then(|| (applied.loss_sum - self.loss_sum) / denominator)
    }
}

/// Counts time only while steps may run: start-up, evaluations and exports are left out.
#[derive(Debug)]
pub(crate) struct Meter {
    latest: Applied,
    last_tick: Instant,
    /// Whether a step has been seen since the last recovery.
    is_warm: bool,
    /// Leaves out the wait for that step.
    steady: Duration,
    steady_records: u64,
    /// The time at cuts, and the steady records up to the last of those.
    paused: (Duration, u64),
    window: Mark,
    loss: Option<f64>,
}

impl Meter {
    pub(crate) fn new(now: Instant) -> Self {
        let latest = Applied::default();
        let window = Mark::new(&latest, now);
        Self {
            latest,
            last_tick: now,
            is_warm: false,
            steady: Duration::ZERO,
            steady_records: 0,
            paused: (Duration::ZERO, 0),
            window,
            loss: None,
        }
    }

    /// The servers have been loaded or adopted, and stand at `applied`.
    pub(crate) fn restart(&mut self, applied: Applied, now: Instant) {
        (self.window, self.latest, self.is_warm) = (Mark::new(&applied, now), applied, false);
    }

    pub(crate) fn is_warm(&self) -> bool {
        self.is_warm
    }

    /// Training goes on from a cut.
    pub(crate) fn resume(&mut self, now: Instant) {
        if self.is_warm {
            self.paused = (self.paused.0 + (now - self.last_tick), self.steady_records);
        }
        self.last_tick = now;
    }

    pub(crate) fn observe(&mut self, applied: Applied, now: Instant) {
        if self.is_warm {
            self.steady += now - self.last_tick;
            self.steady_records += applied.records.saturating_sub(self.latest.records);
        }
        if (self.loss.is_none() || now - self.window.at >= LOSS_WINDOW)
            && let Some(loss) = self.window.loss_until(&applied)
        {
            (self.loss, self.window) = (Some(loss), Mark::new(&applied, now));
        }
        self.is_warm |= applied.version() > self.latest.version();
        (self.latest, self.last_tick) = (applied, now);
    }

    pub(crate) fn latest(&self) -> &Applied {
        &self.latest
    }

    pub(crate) fn loss(&self) -> Option<f64> {
        self.loss
    }

    /// What evaluations and the other work at cuts add to the time of each record.
    pub(crate) fn pause_s_per_record(&self) -> f64 {
        let (time, records) = self.paused;
        if records > 0 { time.as_secs_f64() / records as f64 } else { 0.0 }
    }

    /// Absent until steps have followed the first.
    pub(crate) fn samples_per_s(&self) -> Option<f64> {
        (self.steady_records > 0).then(|| self.steady_records as f64 / self.steady.as_secs_f64())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn throughput_leaves_out_start_up_and_cuts() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let applied = |version: u64| Applied {
            steps: gradhive_core::StepSet::below(version),
            records: 100 * version,
            ..Default::default()
        };
        let mut meter = Meter::new(start);
        meter.observe(applied(1), at(30));
        assert_eq!(meter.samples_per_s(), None);
        meter.observe(applied(3), at(31));
        meter.resume(at(50));
        meter.observe(applied(7), at(52));
        assert_eq!(meter.samples_per_s(), Some(200.0));
        assert_eq!(meter.pause_s_per_record(), 19.0 / 200.0);
    }
}
