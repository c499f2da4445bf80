//! A job's curves and events, in the same room however long it runs.

use std::collections::{BTreeMap, VecDeque};

use gradhive_rpc::{proto, wire_struct};
use gradhive_storage::{Event, EventKind, JobFolder, MetricsLine};
use serde::{Deserialize, Serialize};

const MOST_POINTS: usize = 600;
const MOST_EVENTS: usize = 200;

/// Evenly spaced items from the first, and always the latest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Thinned<T> {
    points: Vec<T>,
    /// How many have been added.
    seen: u64,
    /// One in 2 to this power is kept.
    halvings: u32,
}

impl<T> Default for Thinned<T> {
    fn default() -> Self {
        Self { points: Vec::new(), seen: 0, halvings: 0 }
    }
}

impl<T> Thinned<T> {
    fn add(&mut self, item: T) {
        let was_only_latest =
            self.seen.checked_sub(1).is_some_and(|last| last % (1 << self.halvings) != 0);
        self.points.pop_if(|_| was_only_latest);
        if self.points.len() >= MOST_POINTS {
            self.points = std::mem::take(&mut self.points).into_iter().step_by(2).collect();
            self.halvings += 1;
        }
        self.points.push(item);
        self.seen += 1;
    }
}

/// Step, loss and samples a second.
type TrainingPoint = (u64, f64, Option<f64>);
/// Step and metrics.
type EvaluationPoint = (u64, BTreeMap<String, f64>);

/// What the page draws of `metrics.jsonl` and `events.jsonl`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
    training: Thinned<TrainingPoint>,
    evaluations: Thinned<EvaluationPoint>,
    events: VecDeque<Event>,
    /// Apart, so that other events don't push them off the charts.
    scalings: VecDeque<Event>,
}

wire_struct!(History as proto::History { training, evaluations, events, scalings });
wire_struct!(Thinned<TrainingPoint> as proto::history::Training { points, seen, halvings });
wire_struct!(Thinned<EvaluationPoint> as proto::history::Evaluations { points, seen, halvings });

impl History {
    /// As the job's files have it.
    pub fn read(folder: &JobFolder) -> gradhive_core::Result<Self> {
        let mut history = Self::default();
        history.redraw(&folder.metrics()?);
        folder.events_after(&mut 0)?.into_iter().for_each(|event| history.add_event(event));
        Ok(history)
    }

    /// Replaces the curves.
    pub fn redraw(&mut self, lines: &[MetricsLine]) {
        (self.training, self.evaluations) = Default::default();
        lines.iter().for_each(|line| self.add(line));
    }

    /// Extends a curve.
    pub fn add(&mut self, line: &MetricsLine) {
        match line {
            MetricsLine::Train(line) => {
                let speed = line.recent_samples_per_s.or(line.samples_per_s);
                self.training.add((line.model_version, line.loss, speed));
            }
            MetricsLine::Evaluation { model_version, metrics, .. } => {
                self.evaluations.add((*model_version, metrics.clone()));
            }
        }
    }

    /// Keeps an event, and drops the oldest if there are too many.
    pub fn add_event(&mut self, event: Event) {
        // The curves have the earlier ones, which would bury all else.
        if event.kind == EventKind::Evaluation {
            self.events.retain(|other| other.kind != EventKind::Evaluation);
        }
        let scalings = (event.kind == EventKind::Scaling).then_some(&mut self.scalings);
        for list in scalings.into_iter().chain([&mut self.events]) {
            list.push_back(event.clone());
            list.drain(..list.len().saturating_sub(MOST_EVENTS));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_curve_of_any_length_is_bounded_even_and_has_both_ends(count in 1..20_000u64) {
            let mut curve = Thinned::default();
            (0..count).for_each(|item| curve.add(item));
            let (last, earlier) = curve.points.split_last().unwrap();
            prop_assert_eq!(*last, count - 1);
            prop_assert_eq!(earlier, Vec::from_iter((0..*last).step_by(1 << curve.halvings)));
            prop_assert!((MOST_POINTS.min(2 * count as usize) / 2..=MOST_POINTS).contains(&curve.points.len()));
        }
    }

    #[test]
    fn events_are_bounded_and_none_pushes_out_a_scaling_nor_an_evaluation_any_other() {
        let mut history = History::default();
        let kinds =
            [(EventKind::Scaling, 1), (EventKind::Other, 999), (EventKind::Evaluation, 999)];
        for (number, kind) in
            kinds.into_iter().flat_map(|(kind, count)| vec![kind; count]).enumerate()
        {
            history.add_event(Event { message: number.to_string(), kind, ..Default::default() });
        }
        let kept = Vec::from_iter(
            history.events.iter().map(|event| event.message.parse::<u32>().unwrap()),
        );
        assert_eq!(kept, Vec::from_iter((801..1000).chain([1998])));
        assert_eq!(history.scalings[0].message, "0");
    }
}
