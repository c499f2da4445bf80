//! Holds the job at each evaluation until the program that runs it has seen the result.
//!
//! That program is the *reviewer*: Python's `gradhive.train`, when it is given a callback. Since the job
//! waits, a callback stops it at exactly the evaluation that it saw, however short the epochs are.

use std::time::{Duration, Instant};

use gradhive_storage::Evaluation;

use crate::messages::Review;

#[derive(Debug)]
pub(super) struct Reviewer {
    latest: Review,
    /// When it was last in touch. `None` if the job has never had a reviewer.
    heard: Option<Instant>,
    /// A reviewer that is silent for this long has gone, and the job goes on without it.
    timeout: Duration,
    /// The evaluation that the job is held at.
    awaited: Option<Evaluation>,
}

impl Reviewer {
    /// One that `is_expected` counts as present from `now`, so that it misses no evaluation.
    pub(super) fn new(is_expected: bool, timeout: Duration, now: Instant) -> Self {
        Self {
            latest: Review::default(),
            heard: is_expected.then_some(now),
            timeout,
            awaited: None,
        }
    }

    pub(super) fn hear(&mut self, review: Review, now: Instant) {
        (self.latest, self.heard) = (review, Some(now));
    }

    /// Shows the reviewer this evaluation.
    pub(super) fn submit(&mut self, evaluation: Evaluation) {
        self.awaited = Some(evaluation);
    }

    /// Whether the job may go on from the cut at `version`.
    pub(super) fn lets_pass(&mut self, version: u64, now: Instant) -> bool {
        let is_present = self.heard.is_some_and(|heard| now - heard < self.timeout);
        let seen_until = self.latest.seen_until;
        self.awaited.take_if(|own| own.model_version == version && !is_present);
        self.awaited.take_if(|own| own.model_version <= seen_until);
        self.awaited.as_ref().is_none_or(|own| own.model_version != version)
    }

    pub(super) fn awaited(&self) -> Option<&Evaluation> {
        self.awaited.as_ref()
    }

    pub(super) fn stops_at(&self, version: u64) -> bool {
        self.latest.stop_at == Some(version)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(60);

    fn held_at(model_version: u64, is_expected: bool, now: Instant) -> Reviewer {
        let mut reviewer = Reviewer::new(is_expected, TIMEOUT, now);
        reviewer.submit(Evaluation { model_version, ..Evaluation::default() });
        reviewer
    }

    #[test]
    fn a_job_waits_for_as_long_as_its_reviewer_is_in_touch_and_has_not_answered() {
        let start = Instant::now();
        let mut reviewer = held_at(20, true, start);
        reviewer.hear(Review { seen_until: 10, stop_at: None }, start + 9 * TIMEOUT);
        assert!(!reviewer.lets_pass(20, start + 9 * TIMEOUT));
        // After a rollback, the job comes through earlier cuts again.
        assert!(reviewer.lets_pass(15, start + 9 * TIMEOUT));
        reviewer.hear(Review { seen_until: 20, stop_at: Some(20) }, start + 9 * TIMEOUT);
        assert!(reviewer.lets_pass(20, start + 9 * TIMEOUT) && reviewer.stops_at(20));
    }

    #[test]
    fn a_job_goes_on_if_its_reviewer_has_gone_or_it_has_none() {
        let start = Instant::now();
        let mut reviewer = held_at(20, true, start);
        assert!(!reviewer.lets_pass(20, start) && reviewer.lets_pass(20, start + TIMEOUT));
        assert!(held_at(20, false, start).lets_pass(20, start));
    }
}
