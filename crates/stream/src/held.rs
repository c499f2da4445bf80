//! The records of the latest segments, from which workers get their minibatches.

use std::collections::VecDeque;
use std::sync::Arc;

use gradhive_core::random::{Purpose, Rng};
use gradhive_core::settings::Settings;
use gradhive_core::stream::Segment;
use gradhive_core::{MinibatchId, Plan};
use gradhive_data::stream::StreamRecords;
use gradhive_model::values::Columns;
use parking_lot::Mutex;

/// One is being trained on, one is next, and a slow worker may still ask for the one before.
const MOST_HELD: usize = 3;

struct Held {
    segment: Segment,
    records: StreamRecords,
    /// Empty if the records are gone, and the job has been told to skip them.
    order: Vec<u32>,
}

/// The segments that the master has in its memory.
pub struct HeldSegments {
    plan: Plan,
    shuffle_seed: Option<u64>,
    /// The latest last.
    all: Mutex<VecDeque<Arc<Held>>>,
}

impl HeldSegments {
    pub(crate) fn new(plan: Plan, settings: &Settings) -> Self {
        Self {
            plan,
            shuffle_seed: settings.shuffle.then_some(settings.seed),
            all: Mutex::default(),
        }
    }

    /// `None` if no segment that it holds has that minibatch.
    pub fn minibatch(&self, MinibatchId(id): MinibatchId) -> Option<Columns> {
        let lanes = u64::from(self.plan.lanes);
        let (step, lane) = (id / lanes, (id % lanes) as u32);
        let held = self.all.lock().iter().find(|own| own.segment.steps.contains(&step))?.clone();
        let places = held.order.get(held.segment.minibatch(step, lane, &self.plan));
        Some(held.records.select(places.unwrap_or_default()))
    }

    /// Whether it has `segment`, which then counts as the latest.
    pub(crate) fn renew(&self, segment: &Segment) -> bool {
        let mut all = self.all.lock();
        let found =
            all.iter().position(|own| own.segment == *segment).and_then(|at| all.remove(at));
        found.map(|held| all.push_back(held)).is_some()
    }

    pub(crate) fn add(&self, segment: Segment, records: StreamRecords) {
        let order = match self.shuffle_seed {
            Some(seed) => Rng::new(seed, Purpose::SegmentOrder, &[segment.steps.start])
                .permutation(records.records()),
            None => Vec::from_iter(0..records.records() as u32),
        };
        let mut all = self.all.lock();
        // After a rollback the same steps may get other records.
        all.retain(|own| own.segment.steps.end <= segment.steps.start);
        all.push_back(Held { segment, records, order }.into());
        if all.len() > MOST_HELD {
            all.pop_front();
        }
    }
}
