//! What a job knows of a stream: a Kafka topic, or the files that arrive in a folder.
//!
//! A stream has *partitions*, in each of which records are numbered by *offsets*. A watched file is a
//! partition whose offsets are its rows. The master cuts what arrives into *segments*. Each says which
//! offsets make a run of steps, and is in the journal before any of those steps is trained.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Generation, Plan};

/// The journal is written for each segment, so older ones move to a page once they have this many
/// ranges, or are this many.
const PAGE_RANGES: usize = 256;
const PAGE_SEGMENTS: usize = 64;

/// What tells a watched file from any other contents under its name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileMark {
    /// Its length.
    pub bytes: u64,
    /// Seconds and nanoseconds. Zeros for a remote file.
    pub modified: (i64, i64),
    /// Of its contents, or for a remote file, of what its store calls this version.
    pub xxh3: String,
    /// Whether it has been read to its end.
    pub is_finished: bool,
}

/// How far one partition has been read.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offset {
    /// That of the next record.
    pub next: u64,
    /// Only for a file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<FileMark>,
}

/// By a partition's number, or a file's path. One that is absent is read from offset 0.
pub type Offsets = BTreeMap<String, Offset>;

/// The records of one partition from `start` up to, but not including, `end`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct OffsetRange {
    pub partition: String,
    pub start: u64,
    pub end: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<FileMark>,
}

impl OffsetRange {
    /// In words.
    pub fn describe(&self) -> String {
        let Self { partition, start, end, file } = self;
        match file {
            Some(_) => format!("{partition}, rows {} to {end}", start + 1),
            None => format!("partition {partition}, offsets {start} to {}", end.saturating_sub(1)),
        }
    }

    /// Moves `offsets` past it.
    pub fn pass(&self, offsets: &mut Offsets) {
        offsets.insert(self.partition.clone(), Offset { next: self.end, file: self.file.clone() });
    }
}

/// A run of steps, and the records that they are made of.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    /// Empty if it has no sound record.
    pub steps: Range<u64>,
    /// Its records are those of these ranges, in this order until they are shuffled.
    pub ranges: Vec<OffsetRange>,
    /// The sound records among them.
    pub records: u64,
    /// The malformed ones.
    pub skipped: u64,
    /// Files that have long been gone, and so need no offset from here on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub forgotten: Vec<String>,
}

impl Segment {
    /// The steps from `first_step` on that so many `records` need.
    pub fn steps_for(first_step: u64, records: u64, plan: &Plan) -> Range<u64> {
        first_step..first_step + records.div_ceil(plan.step_records())
    }

    /// Which of its records make the minibatch of `lane` in `step`.
    ///
    /// The steps get equal shares, so that none is much smaller than the others. A short step uses as few
    /// lanes as it can, since batch norm needs several records in each. Its other lanes are empty.
    pub fn minibatch(&self, step: u64, lane: u32, plan: &Plan) -> Range<usize> {
        let share = |whole: Range<u64>, part: u64, parts: u64| {
            let edge =
                |part: u64| whole.start + (whole.end - whole.start) * part.min(parts) / parts;
            edge(part)..edge(part + 1)
        };
        let of_step =
            share(0..self.records, step - self.steps.start, self.steps.end - self.steps.start);
        let lanes = (of_step.end - of_step.start).div_ceil(plan.minibatch_size).max(1);
        let Range { start, end } = share(of_step, lane.into(), lanes);
        start as usize..end as usize
    }

    /// Where its records are from, in words.
    pub fn describe(&self) -> String {
        const MOST: usize = 8;
        let mut named = Vec::from_iter(self.ranges.iter().take(MOST).map(OffsetRange::describe));
        named.extend(
            (self.ranges.len() > MOST).then(|| format!("{} more", self.ranges.len() - MOST)),
        );
        named.join(" and ")
    }

    /// Moves `offsets` past it.
    pub fn pass(&self, offsets: &mut Offsets) {
        self.forgotten.iter().for_each(|file| _ = offsets.remove(file));
        self.ranges.iter().for_each(|range| range.pass(offsets));
    }
}

/// Names a [`Page`]. A rollback may write a page of the same number again, in another generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct PageId {
    pub number: u64,
    pub generation: Generation,
}

/// Segments that have been trained and have left the journal. They are kept for `--replay`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Page {
    /// The page before it, unless it begins at step 0.
    pub previous: Option<PageId>,
    /// In order.
    pub segments: Vec<Segment>,
}

/// Where a job stands in its stream. It is in the journal and in every checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StreamState {
    /// The step that `segments` begin with.
    pub first_step: u64,
    /// The offsets at that step.
    pub offsets: Arc<Offsets>,
    /// The latest segments. The last ones may have yet to be trained.
    pub segments: Vec<Segment>,
    /// Has the segments before these.
    pub last_page: Option<PageId>,
    /// The malformed records in all segments so far.
    pub skipped: u64,
    /// How many of those are beyond the share that `--max-bad-records` allows, if it is a share.
    pub excess_skipped: f64,
    /// What `--publish-guard` goes by.
    pub losses: Losses,
}

/// The mean loss of each of the latest stretches of a stream.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Losses {
    /// The oldest first.
    pub means: Vec<f64>,
    /// The records that had been trained on when the last stretch ended.
    pub records: u64,
    /// The sums of their losses and of their denominators.
    pub sums: (f64, f64),
}

impl StreamState {
    /// The step that the next segment begins with.
    pub fn end_step(&self) -> u64 {
        self.segments.last().map_or(self.first_step, |last| last.steps.end)
    }

    /// The segments that lie wholly before `step`, and the others.
    pub fn split_at(&self, step: u64) -> (&[Segment], &[Segment]) {
        self.segments.split_at(self.segments.partition_point(|own| own.steps.end <= step))
    }

    /// The offsets after the segments that lie wholly before `step`.
    pub fn offsets_at(&self, step: u64) -> Offsets {
        let mut offsets = (*self.offsets).clone();
        self.split_at(step).0.iter().for_each(|segment| segment.pass(&mut offsets));
        offsets
    }

    /// Takes out the segments before `step` as a page, if there are enough for one.
    pub fn turn_page(&mut self, step: u64, generation: Generation) -> Option<(PageId, Page)> {
        let trained = self.split_at(step).0;
        let ranges: usize = trained.iter().map(|segment| segment.ranges.len()).sum();
        if ranges < PAGE_RANGES && trained.len() < PAGE_SEGMENTS {
            return None;
        }
        let (count, first_step) = (trained.len(), trained.last()?.steps.end);
        (self.offsets, self.first_step) = (self.offsets_at(step).into(), first_step);
        let id = PageId { number: self.last_page.map_or(0, |last| last.number + 1), generation };
        let segments = self.segments.drain(..count).collect();
        Some((id, Page { previous: self.last_page.replace(id), segments }))
    }
}

/// How much has arrived that the master has yet to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lag {
    /// Of a topic.
    Records(u64),
    /// Of a folder, whose files' records aren't counted before they are read.
    Files(u64),
}

impl Lag {
    /// A topic's.
    pub fn records(self) -> Option<u64> {
        if let Self::Records(records) = self { Some(records) } else { None }
    }

    /// A folder's.
    pub fn files(self) -> Option<u64> {
        if let Self::Files(files) = self { Some(files) } else { None }
    }
}

/// What the master asks of its stream. Each gives an [`Arrival`].
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "each variant's comment covers its fields")]
pub enum StreamOp {
    /// Take the next segment from these offsets on.
    Seek(Offsets),
    /// Cut a segment of up to `most_records` from what has come.
    Take { first_step: u64, most_records: u64 },
    /// Get the records of a segment that is in the journal.
    Retake(Segment),
}

/// What came of asking the stream for a segment.
#[derive(Clone, Debug, Default)]
pub struct Arrival {
    /// Absent if nothing came within a moment. Its records are ready for the workers.
    pub segment: Option<Segment>,
    /// The places and the faults of its first few malformed records.
    pub bad_records: Vec<String>,
    /// Absent while it isn't known.
    pub lag: Option<Lag>,
    /// Whether the stream is known to have nothing more just now.
    pub is_caught_up: bool,
    /// Why it can't be read just now, if it can't.
    pub outage: Option<String>,
    /// Anything else that the user should be told.
    pub notes: Vec<String>,
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_segments_minibatches_have_each_record_once_and_none_is_too_large(
            records in 1..300u64, size in 1..20u64, lanes in 1..7u32, first_step in 0..1u64 << 40,
        ) {
            let plan = Plan::endless(size, lanes);
            let steps = Segment::steps_for(first_step, records, &plan);
            let segment = Segment { steps: steps.clone(), records, ..Segment::default() };
            let places = steps.flat_map(|step| (0..lanes).map(move |lane| (step, lane)));
            let all = Vec::from_iter(places.map(|(step, lane)| segment.minibatch(step, lane, &plan)));
            prop_assert!(all.iter().all(|own| own.len() as u64 <= size));
            prop_assert!(all.iter().step_by(lanes as usize).all(|first| !first.is_empty()));
            prop_assert!(all.into_iter().flatten().eq(0..records as usize));
        }

        #[test]
        fn pages_keep_the_journal_short_and_lose_no_segment(
            sizes in prop::collection::vec((0..3u64, 0..9usize), 0..400),
        ) {
            let (mut state, mut offsets) = (StreamState::default(), Offsets::new());
            let (mut all, mut paged) = (Vec::new(), Vec::new());
            for (steps, partitions) in sizes {
                let range = |number: usize| {
                    let start = offsets.get(&number.to_string()).map_or(0, |own| own.next);
                    OffsetRange { partition: number.to_string(), start, end: start + 1, file: None }
                };
                let (step, ranges) = (state.end_step(), (0..partitions).map(range).collect());
                let previous = state.last_page;
                if let Some((id, page)) = state.turn_page(step, Generation(1)) {
                    prop_assert_eq!((page.previous, Some(id)), (previous, state.last_page));
                    paged.extend(page.segments);
                }
                let segment = Segment { steps: step..step + steps, ranges, ..Segment::default() };
                segment.pass(&mut offsets);
                all.push(segment.clone());
                state.segments.push(segment);
                prop_assert_eq!(&state.offsets_at(step + steps), &offsets);
                prop_assert!(state.segments.len() <= PAGE_SEGMENTS);
            }
            prop_assert_eq!([paged, state.segments].concat(), all);
        }
    }
}
