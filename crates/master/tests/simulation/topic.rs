//! A topic of two partitions, in which each of the model's records comes as often as a job has epochs.

use std::collections::BTreeMap;
use std::time::Duration;

use gradhive_core::stream::{Arrival, Lag, OffsetRange, Offsets, Segment, StreamOp};
use gradhive_core::{Generation, Plan};

use crate::model::{EPOCHS, RECORDS};

const PARTITIONS: u64 = 2;
pub const PARTITION_RECORDS: u64 = RECORDS as u64 * EPOCHS / PARTITIONS;
/// Between one record of a partition and the next.
const GAP: Duration = Duration::from_millis(300);

#[derive(Default)]
pub struct Topic {
    /// The segments that the master of each generation has read, which its workers can ask it for.
    held: BTreeMap<Generation, Vec<Segment>>,
    /// The time into the run until which it can't be read.
    pub down_until: Duration,
    /// The segments to replay.
    pub history: Option<Vec<Segment>>,
    pub committed: Offsets,
}

fn next_of(offsets: &Offsets, partition: u64) -> u64 {
    offsets.get(&partition.to_string()).map_or(0, |own| own.next)
}

impl Topic {
    /// Does `operation` for a master that has read up to `offsets`, so much `time` into the run.
    pub fn run(
        &mut self,
        operation: StreamOp,
        (generation, offsets, plan): (Generation, &mut Offsets, Plan),
        time: Duration,
    ) -> Arrival {
        let segment = match (operation, &self.history) {
            (StreamOp::Seek(sought), _) => {
                *offsets = sought;
                return Arrival::default();
            }
            _ if time < self.down_until => {
                return Arrival { outage: Some("the broker is down".into()), ..Arrival::default() };
            }
            (StreamOp::Retake(segment), _) => Some(segment),
            (StreamOp::Take { first_step, .. }, Some(all)) => {
                all.iter().find(|own| own.steps.start == first_step).cloned()
            }
            (StreamOp::Take { first_step, most_records }, None) => {
                let arrived = (time.div_duration_f64(GAP) as u64).min(PARTITION_RECORDS);
                let (mut ranges, mut records) = (Vec::new(), 0);
                for partition in 0..PARTITIONS {
                    let start = next_of(offsets, partition);
                    let end = arrived.min(start + most_records - records);
                    ranges.extend((start < end).then(|| OffsetRange {
                        partition: partition.to_string(),
                        start,
                        end,
                        file: None,
                    }));
                    records += end - start;
                }
                let steps = Segment::steps_for(first_step, records, &plan);
                let segment = Segment { steps, ranges, records, ..Segment::default() };
                segment.pass(offsets);
                (records > 0).then_some(segment)
            }
        };
        self.held.entry(generation).or_default().extend(segment.clone());
        let unread = (0..PARTITIONS).map(|own| PARTITION_RECORDS - next_of(offsets, own)).sum();
        Arrival {
            segment,
            lag: Some(Lag::Records(unread)),
            is_caught_up: unread == 0,
            ..Arrival::default()
        }
    }

    /// The record of a minibatch, unless its step is too short to have one. Its master must have read it.
    pub fn record(
        &self,
        generation: Generation,
        (step, lane): (u64, u32),
        plan: &Plan,
    ) -> Option<u64> {
        let segment = self.held[&generation].iter().find(|own| own.steps.contains(&step)).unwrap();
        let mut records = segment.ranges.iter().flat_map(|range| {
            (range.start..range.end)
                .map(|offset| PARTITIONS * offset + range.partition.parse::<u64>().unwrap())
        });
        records.nth(segment.minibatch(step, lane, plan).next()?)
    }
}
