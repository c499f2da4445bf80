//! Cuts what a source gives into segments.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use gradhive_core::settings::Settings;
use gradhive_core::stream::{Arrival, Offsets, Segment, StreamOp};
use gradhive_core::{Error, Plan, Result, count};
use gradhive_data::stream::StreamRecords;
use gradhive_model::Schema;

use crate::held::HeldSegments;
use crate::source::{Reread, SegmentBuilder, Source, SourceStatus, deleted};

const POLL: Duration = Duration::from_millis(10);
/// With nothing to give, it answers after this long, so that the job's status stays fresh.
const MOMENT: Duration = Duration::from_millis(250);
/// A segment ends once it has this much. It grows by a few records at a time, so that it passes that by little.
const MOST_BYTES: usize = 64 << 20;
const RECORDS_AT_A_TIME: u64 = 1024;

/// Carries out the coordinator's [`StreamOp`]s. It blocks, so it needs a thread of its own.
pub struct SegmentReader {
    source: Box<dyn Source>,
    schema: Arc<Schema>,
    plan: Plan,
    offsets: Offsets,
    held: Arc<HeldSegments>,
    /// A segment ends this long after its first record came, if it has enough for a step.
    usual_wait: Duration,
    /// It ends after this long with however few it has.
    longest_wait: Duration,
    skips_deleted: bool,
    /// The segments to replay, by their first steps.
    history: Option<BTreeMap<u64, Segment>>,
    /// A warning about the columns is given once, and not for each file.
    warned: HashSet<String>,
}

impl SegmentReader {
    /// With a `history`, it gives those segments, and cuts none of its own.
    pub fn new(
        source: Box<dyn Source>,
        (schema, plan, settings): (Arc<Schema>, Plan, &Settings),
        history: Option<Vec<Segment>>,
    ) -> Self {
        let (interval, second) = (settings.publish_interval(), Duration::from_secs(1));
        let by_step = |all: Vec<Segment>| {
            all.into_iter()
                .filter(|own| !own.steps.is_empty())
                .map(|own| (own.steps.start, own))
                .collect()
        };
        Self {
            source,
            schema,
            plan,
            offsets: Offsets::new(),
            held: HeldSegments::new(plan, settings).into(),
            usual_wait: (interval / 10).min(second),
            longest_wait: (interval / 2).min(5 * second),
            skips_deleted: settings.skip_deleted_records && history.is_none(),
            history: history.map(by_step),
            warned: HashSet::new(),
        }
    }

    /// The records of the segments that it gives.
    pub fn held(&self) -> Arc<HeldSegments> {
        self.held.clone()
    }

    /// Does `operation`.
    pub fn run(&mut self, operation: StreamOp) -> Result<Arrival> {
        match (operation, &self.history) {
            (StreamOp::Seek(offsets), _) => {
                self.offsets = offsets;
                Ok(Arrival::default())
            }
            (StreamOp::Retake(segment), _) => self.retake(segment),
            (StreamOp::Take { first_step, most_records }, None) => {
                self.take(first_step, most_records)
            }
            (StreamOp::Take { first_step, .. }, Some(history)) => {
                let lacks = || {
                    Error::input(format!("the job that is replayed has no step {}", first_step + 1))
                };
                self.retake(history.get(&first_step).ok_or_else(lacks)?.clone())
            }
        }
    }

    fn take(&mut self, first_step: u64, most_records: u64) -> Result<Arrival> {
        // After an error the job ends, or else seeks again.
        let mut builder =
            SegmentBuilder::new(self.schema.clone(), std::mem::take(&mut self.offsets));
        self.gather(&mut builder, most_records)?;
        let SegmentBuilder { offsets, parts, forgotten, mut notes, .. } = builder;
        self.offsets = offsets;
        let (mut records, mut ranges) = (StreamRecords::new(&self.schema), Vec::new());
        for (range, own) in parts {
            ranges.push(range);
            records.append(own);
        }
        let (sound, skipped) = (records.records() as u64, records.skipped);
        let steps = Segment::steps_for(first_step, sound, &self.plan);
        let segment = Segment { steps, ranges, records: sound, skipped, forgotten };
        notes.extend(records.notes.drain(..).filter(|note| self.warned.insert(note.clone())));
        let bad_records = std::mem::take(&mut records.bad_records);
        if sound > 0 {
            self.held.add(segment.clone(), records);
        }
        let SourceStatus { lag, is_caught_up, outage } = self.source.status(&self.offsets);
        let segment =
            Some(segment).filter(|own| !(own.ranges.is_empty() && own.forgotten.is_empty()));
        Ok(Arrival { segment, bad_records, lag, is_caught_up, outage, notes })
    }

    /// Reads until the segment is full, or has waited long enough for more.
    fn gather(&mut self, builder: &mut SegmentBuilder, most_records: u64) -> Result<()> {
        let (began, mut first_came, mut before) = (Instant::now(), None, 0);
        loop {
            self.source.read_next(builder, (most_records - before).min(RECORDS_AT_A_TIME))?;
            let (records, bytes) = builder.size();
            if records >= most_records || bytes >= MOST_BYTES {
                return Ok(());
            }
            let (since, limit) = match records {
                0 => (began, MOMENT),
                _ if records < self.plan.step_records() => {
                    (*first_came.get_or_insert_with(Instant::now), self.longest_wait)
                }
                _ => (*first_came.get_or_insert_with(Instant::now), self.usual_wait),
            };
            if since.elapsed() >= limit {
                return Ok(());
            }
            if std::mem::replace(&mut before, records) == records {
                std::thread::sleep(POLL);
            }
        }
    }

    fn retake(&mut self, segment: Segment) -> Result<Arrival> {
        let mut notes = Vec::new();
        if !self.held.renew(&segment) {
            let mut records = StreamRecords::new(&self.schema);
            match self.read_again(&segment, &mut records)? {
                Reread::Read => {}
                Reread::Later(why) => {
                    std::thread::sleep(MOMENT);
                    return Ok(Arrival { outage: Some(why), ..Arrival::default() });
                }
                // Without all of them, nothing says which of the others have been trained on already.
                Reread::Gone(why) if self.skips_deleted => {
                    let steps = &segment.steps;
                    notes.push(format!(
                        "warning: {why}; skipping what is left of the {} of steps {} to {}",
                        count(segment.records, "record"),
                        steps.start + 1,
                        steps.end
                    ));
                    records = StreamRecords::new(&self.schema);
                }
                Reread::Gone(why) if self.history.is_some() => {
                    return Err(Error::input(format!("{why}, so the job can't be replayed")));
                }
                Reread::Gone(why) => return Err(deleted(&why)),
            }
            self.held.add(segment.clone(), records);
        }
        Ok(Arrival { segment: Some(segment), notes, ..Arrival::default() })
    }

    fn read_again(&mut self, segment: &Segment, records: &mut StreamRecords) -> Result<Reread> {
        for range in segment.ranges.iter().filter(|range| range.start < range.end) {
            match self.source.read_again(range, records, &self.schema)? {
                Reread::Read => {}
                other => return Ok(other),
            }
        }
        if records.records() as u64 == segment.records {
            return Ok(Reread::Read);
        }
        Ok(Reread::Gone(format!(
            "{} had {}, and now has {}, as after compaction",
            segment.describe(),
            count(segment.records, "sound record"),
            records.records()
        )))
    }
}
