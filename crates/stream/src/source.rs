//! What a topic and a watched folder have in common.

use std::sync::Arc;
use std::time::Duration;

use gradhive_core::stream::{Lag, OffsetRange, Offsets};
use gradhive_core::{Error, Result};
use gradhive_data::stream::{Sample, StreamRecords};
use gradhive_model::Schema;

/// Tells the person running the job.
pub type Tell<'a> = &'a dyn Fn(String);

/// Where a stream's records come from. No call waits for records to arrive.
pub trait Source: Send {
    /// Where a new job begins, by `--start-from`. It gives up on a source that it can't reach in `timeout`.
    fn first_offsets(&mut self, timeout: Duration, tell: Tell) -> Result<Offsets>;

    /// About the first `most` records from `offsets`, or those that have come so far.
    fn sample(&mut self, offsets: &Offsets, most: u64) -> Result<Sampled>;

    /// Adds up to `most` of the records that have come since the offsets of `builder`.
    fn read_next(&mut self, builder: &mut SegmentBuilder, most: u64) -> Result<()>;

    /// Adds the records of `range`, which were read once before, to `out`.
    fn read_again(
        &mut self,
        range: &OffsetRange,
        out: &mut StreamRecords,
        schema: &Arc<Schema>,
    ) -> Result<Reread>;

    /// How much there is after `offsets`.
    fn status(&mut self, offsets: &Offsets) -> SourceStatus;

    /// What tells others how far the job is, if the source has such a thing.
    fn committer(&self) -> Option<Arc<dyn Committer>> {
        None
    }
}

/// Stores a job's offsets where lag monitors look for them. The job itself never resumes from those.
pub trait Committer: Send + Sync {
    /// Begins to store them, and tries again until it has, or is given later ones.
    fn commit(&self, offsets: Offsets);

    /// Waits a few seconds at most for that.
    fn flush(&self);
}

/// What came of reading a range again.
#[derive(Debug, PartialEq, Eq)]
pub enum Reread {
    Read,
    /// The source can't be reached, for this reason.
    Later(String),
    /// The records are no longer there, as this says.
    Gone(String),
}

pub struct Sampled {
    pub sample: Sample,
    pub records: u64,
    /// Whether the source is known to have no more just now.
    pub is_all: bool,
}

#[derive(Debug, Default)]
pub struct SourceStatus {
    pub lag: Option<Lag>,
    pub is_caught_up: bool,
    pub outage: Option<String>,
}

/// A segment as it is being read.
pub struct SegmentBuilder {
    pub schema: Arc<Schema>,
    /// After all that has been read so far.
    pub offsets: Offsets,
    pub parts: Vec<(OffsetRange, StreamRecords)>,
    pub forgotten: Vec<String>,
    pub notes: Vec<String>,
}

impl SegmentBuilder {
    pub fn new(schema: Arc<Schema>, offsets: Offsets) -> Self {
        Self { schema, offsets, parts: Vec::new(), forgotten: Vec::new(), notes: Vec::new() }
    }

    /// The offset of a partition's next record.
    pub fn next_of(&self, partition: &str) -> u64 {
        self.offsets.get(partition).map_or(0, |own| own.next)
    }

    /// Adds the `records` of `range`. A partition's stay together, so that the journal has few ranges.
    pub fn add(&mut self, range: OffsetRange, records: StreamRecords) {
        range.pass(&mut self.offsets);
        let last = self.parts.iter_mut().rfind(|(own, _)| own.partition == range.partition);
        match last.filter(|(own, _)| own.end == range.start) {
            Some((own, earlier)) => {
                *own = OffsetRange { start: own.start, ..range };
                earlier.append(records);
            }
            None => self.parts.push((range, records)),
        }
    }

    /// Moves the offsets to the end of `range`, with no records.
    pub fn jump(&mut self, range: OffsetRange) {
        self.add(OffsetRange { start: range.end, ..range }, StreamRecords::new(&self.schema));
    }

    pub fn forget(&mut self, partition: String) {
        // A segment forgets files before it passes its ranges, so one that it has read must wait for the next.
        if !self.parts.iter().any(|(own, _)| own.partition == partition) {
            self.offsets.remove(&partition);
            self.forgotten.push(partition);
        }
    }

    /// The records so far, sound or not, and about how much memory they take.
    pub fn size(&self) -> (u64, usize) {
        let add = |(records, bytes), (_, own): &(_, StreamRecords)| {
            (records + own.records() as u64 + own.skipped, bytes + own.bytes)
        };
        self.parts.iter().fold((0, 0), add)
    }
}

/// The error for records that are gone, as `why` says.
pub(crate) fn deleted(why: &str) -> Error {
    Error::input(format!(
        "{why}, and the job has yet to train on them; to go on without them, run it again with \
         --skip-deleted-records"
    ))
}
