//! The synchronous job's held pushes, and when a step may be applied.
//!
//! A server must not apply a step that another may never get in full: the lost gradient could not
//! be computed again from the same weights. So it waits until every lane has *confirmed* that all
//! servers have its push.

use std::collections::BTreeMap;

use gradhive_core::Plan;

use crate::refusal::Refusal;
use crate::request::Confirmation;

/// Pushes of type `P` that wait for their step. No clock, lock or socket.
#[derive(Debug)]
pub(crate) struct Lanes<P> {
    plan: Plan,
    tolerance: u64,
    /// The next step to apply.
    version: u64,
    held: BTreeMap<(u64, u32), P>,
    /// For each lane, the step below which all are confirmed.
    confirmed: Vec<u64>,
}

impl<P> Lanes<P> {
    pub(crate) fn new(plan: Plan, tolerance: u32, version: u64) -> Self {
        let confirmed = vec![version; plan.lanes as usize];
        Self { plan, tolerance: tolerance.into(), version, held: BTreeMap::new(), confirmed }
    }

    /// Holds a push, unless one for its step and lane came first, and then takes `confirmations`.
    /// If any of that is refused, nothing changes.
    pub(crate) fn accept(
        &mut self,
        push: Option<(u64, u32, P)>,
        confirmations: &[Confirmation],
    ) -> Result<(), Refusal> {
        let pushed = push.as_ref().map(|&(step, lane, _)| (step, lane));
        if let Some((step, _)) = pushed.filter(|&(step, _)| step > self.version + self.tolerance) {
            return Err(Refusal::TooEarly { step, version: self.version });
        }
        for &Confirmation { lane, until } in confirmations {
            let mut needed = (self.version..until).filter(|&step| lane < self.plan.lanes_in(step));
            let lacks = |&step: &u64| {
                !self.held.contains_key(&(step, lane)) && pushed != Some((step, lane))
            };
            if let Some(step) = needed.find(lacks) {
                return Err(Refusal::NeverPushed { step, lane });
            }
        }
        if let Some((step, lane, push)) = push.filter(|&(step, ..)| step >= self.version) {
            self.held.entry((step, lane)).or_insert(push);
        }
        for &Confirmation { lane, until } in confirmations {
            self.confirmed[lane as usize] = until.max(self.confirmed[lane as usize]);
        }
        Ok(())
    }

    /// Another server has applied every step below `version`, so those count as confirmed.
    pub(crate) fn confirm_all(&mut self, version: u64) -> Result<(), Refusal> {
        let all: Vec<_> =
            (0..self.plan.lanes).map(|lane| Confirmation { lane, until: version }).collect();
        self.accept(None, &all)
    }

    /// A new generation may have a copy that lacks the held pushes, so each must be confirmed again.
    pub(crate) fn forget_confirmations(&mut self) {
        self.confirmed.fill(self.version);
    }

    /// The next step to apply.
    pub(crate) fn version(&self) -> u64 {
        self.version
    }

    /// The lanes that have pushed the next step.
    pub(crate) fn pushed(&self) -> Vec<u32> {
        self.held
            .range((self.version, 0)..(self.version + 1, 0))
            .map(|(&(_, lane), _)| lane)
            .collect()
    }

    /// The next step's pushes in lane order, if all are confirmed. The caller applies them.
    pub(crate) fn take_step(&mut self) -> Option<Vec<P>> {
        let (step, lanes) = (self.version, self.plan.lanes_in(self.version));
        if self.confirmed[..lanes as usize].iter().any(|&until| until <= step) {
            return None;
        }
        self.version += 1;
        let take = |lane| self.held.remove(&(step, lane)).expect("a confirmed push is held");
        Some((0..lanes).map(take).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn confirm(lane: u32, until: u64) -> [Confirmation; 1] {
        [Confirmation { lane, until }]
    }

    /// Three minibatches in two lanes, so each epoch's second step is short.
    fn lanes(tolerance: u32) -> Lanes<&'static str> {
        Lanes::new(Plan::new(3, 1, 2, 2), tolerance, 0)
    }

    #[test]
    fn a_step_waits_for_every_confirmation_and_the_first_push_wins() {
        let mut lanes = lanes(0);
        lanes.accept(Some((0, 1, "b")), &confirm(1, 1)).unwrap();
        lanes.accept(Some((0, 0, "a")), &[]).unwrap();
        lanes.accept(Some((0, 0, "repeat")), &[]).unwrap();
        assert_eq!(lanes.take_step(), None);
        lanes.accept(None, &confirm(0, 1)).unwrap();
        assert_eq!(lanes.take_step(), Some(vec!["a", "b"]));

        lanes.accept(Some((0, 0, "late")), &[]).unwrap();
        lanes.accept(Some((1, 0, "short")), &confirm(0, 2)).unwrap();
        assert_eq!(lanes.take_step(), Some(vec!["short"]));
        assert!(lanes.held.is_empty());
    }

    #[test]
    fn the_tolerance_bounds_how_many_steps_are_held() {
        let mut lanes = lanes(1);
        lanes.accept(Some((1, 0, "ahead")), &[]).unwrap();
        assert_eq!(
            lanes.accept(Some((2, 0, "too far")), &[]),
            Err(Refusal::TooEarly { step: 2, version: 0 })
        );
    }

    #[test]
    fn confirming_what_was_never_pushed_changes_nothing() {
        let mut lanes = lanes(0);
        let refused = lanes.accept(Some((0, 0, "a")), &confirm(1, 1));
        assert_eq!(refused, Err(Refusal::NeverPushed { step: 0, lane: 1 }));
        assert!(lanes.held.is_empty() && lanes.confirmed == [0, 0]);
    }
}
