//! What the master allows a server to apply. No clock, lock or socket.

use gradhive_core::StepSet;

use crate::refusal::Refusal;

#[derive(Debug)]
pub(crate) struct Gate {
    /// Steps below this may be pushed.
    pub limit: u64,
    pub rate_scale: f64,
    /// The number of the latest pause for a checkpoint. Calls with older numbers are ignored.
    serial: u64,
    /// During that pause, the only steps that may be applied.
    allowed: Option<StepSet>,
}

impl Default for Gate {
    fn default() -> Self {
        Self { limit: 0, rate_scale: 1.0, serial: 0, allowed: None }
    }
}

impl Gate {
    /// A call that was overtaken by a later one changes nothing.
    pub(crate) fn advance(&mut self, limit: u64, rate_scale: f64) {
        if limit > self.limit {
            (self.limit, self.rate_scale) = (limit, rate_scale);
        }
    }

    pub(crate) fn admits(&self, step: u64) -> bool {
        self.allowed.as_ref().is_none_or(|allowed| allowed.contains(step))
    }

    pub(crate) fn pause(&mut self, serial: u64) {
        if serial > self.serial {
            (self.serial, self.allowed) = (serial, Some(StepSet::default()));
        }
    }

    pub(crate) fn check_pause(&self, serial: u64) -> Result<(), Refusal> {
        if serial == self.serial && self.allowed.is_some() {
            Ok(())
        } else {
            Err(Refusal::OtherPause)
        }
    }

    pub(crate) fn allow(&mut self, steps: StepSet) {
        self.allowed = Some(steps);
    }

    pub(crate) fn resume(&mut self, serial: u64) {
        if serial >= self.serial {
            (self.serial, self.allowed) = (serial, None);
        }
    }

    pub(crate) fn forget_pauses(&mut self) {
        (self.serial, self.allowed) = (0, None);
    }
}
