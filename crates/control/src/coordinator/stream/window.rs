//! The scores of a stream's latest records, each from just before it was trained on.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use gradhive_model::metrics::MetricState;

const INTERVAL: Duration = Duration::from_secs(5);
/// The window moves by a part of its length at a time, or by a whole segment if that is more.
const PARTS: u64 = 20;

#[derive(Debug)]
pub(in crate::coordinator) struct Window {
    records: u64,
    /// The latest last.
    parts: VecDeque<MetricState>,
    has_news: bool,
    due_at: Instant,
}

impl Window {
    pub(super) fn new(records: u64, now: Instant) -> Self {
        Self { records, parts: VecDeque::new(), has_news: false, due_at: now }
    }

    /// After a rollback, its records are about to come again.
    pub(super) fn clear(&mut self) {
        (self.parts, self.has_news) = (VecDeque::new(), false);
    }

    pub(in crate::coordinator) fn add(&mut self, scores: MetricState) {
        if scores.records == 0 {
            return;
        }
        self.has_news = true;
        match self.parts.back_mut().filter(|last| last.records < self.records / PARTS) {
            Some(last) => last.merge(&scores),
            None => self.parts.push_back(scores),
        }
        while self.parts.iter().skip(1).map(|part| part.records).sum::<u64>() >= self.records {
            self.parts.pop_front();
        }
    }

    /// At a job's end, any news is due.
    pub(super) fn is_due(&self, now: Instant, is_last: bool) -> bool {
        self.has_news && (is_last || now >= self.due_at)
    }

    pub(in crate::coordinator) fn take_totals(&mut self, now: Instant) -> MetricState {
        (self.has_news, self.due_at) = (false, now + INTERVAL);
        let mut totals = MetricState::default();
        self.parts.iter().for_each(|part| totals.merge(part));
        totals
    }
}
