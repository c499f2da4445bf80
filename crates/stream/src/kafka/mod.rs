//! A Kafka topic as a [`Source`].
//!
//! The job joins no consumer group. It reads every partition itself, from the offsets in its own journal.

mod client;
mod committer;
mod config;
mod monitor;
mod partitions;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use client::{Client, TIMEOUT};
use committer::GroupCommitter;
use gradhive_core::settings::{Settings, StartFrom, TopicUrl};
use gradhive_core::stream::{Lag, Offset, OffsetRange, Offsets};
use gradhive_core::{Error, Result, printable, quoted};
use gradhive_data::stream::{Sample, StreamRecords, ValueReader};
use gradhive_model::Schema;
use monitor::TopicMonitor;
use partitions::{Partitions, Pause};
use rdkafka::error::KafkaResult;

use crate::source::{
    Committer, Reread, Sampled, SegmentBuilder, Source, SourceStatus, Tell, deleted,
};

const POLL: Duration = Duration::from_millis(50);
/// Of a sample's values.
const MOST_SAMPLE_BYTES: usize = 64 << 20;
/// The topic's ends must have been seen this lately for it to count as read to its end.
const FRESH: Duration = Duration::from_millis(2500);

pub(crate) struct Topic {
    url: String,
    settings: Settings,
    group: String,
    partitions: Partitions,
    monitor: Arc<TopicMonitor>,
    values: Option<ValueReader>,
    /// The partition that was read last.
    turn: i32,
    /// The values that have been sampled by their partitions and offsets.
    sampled: BTreeMap<(i32, u64), Vec<u8>>,
    /// How far each partition has been sampled.
    sampled_until: BTreeMap<i32, u64>,
    committer: Arc<GroupCommitter>,
}

fn place(topic: &str, partition: i32, offset: u64) -> String {
    format!("topic {topic}, partition {partition}, offset {offset}")
}

fn next_of(offsets: &Offsets, partition: i32) -> u64 {
    offsets.get(&partition.to_string()).map_or(0, |own| own.next)
}

impl Topic {
    pub(crate) fn new(url: TopicUrl, settings: &Settings) -> Result<Self> {
        let config = config::client_config(url, settings)?;
        let client = Arc::new(Client::new(&config, url.topic)?);
        Ok(Self {
            url: url.to_string(),
            settings: settings.clone(),
            group: config.get("group.id").unwrap_or_default().to_owned(),
            monitor: TopicMonitor::start(client.clone()),
            committer: GroupCommitter::start(client),
            sampled_until: BTreeMap::new(),
            partitions: Partitions::new(config, url.topic)?,
            values: None,
            turn: -1,
            sampled: BTreeMap::new(),
        })
    }

    /// The partitions that can be read just now.
    fn readable(&self) -> Vec<i32> {
        let known = self.monitor.known.lock();
        known.ends.keys().copied().filter(|_| known.trouble.is_none()).collect()
    }

    fn look_up_start(&self, partitions: &[i32], tell: Tell) -> KafkaResult<BTreeMap<i32, u64>> {
        let client = self.partitions.client();
        let (first, last) = (rdkafka::Offset::Beginning, rdkafka::Offset::End);
        let (mut all, chosen) = match self.settings.start_from.unwrap_or_default() {
            StartFrom::Earliest => return client.offsets_at(partitions, first),
            StartFrom::Latest => return client.offsets_at(partitions, last),
            StartFrom::Committed => {
                (client.offsets_at(partitions, first)?, client.committed(partitions)?)
            }
            StartFrom::Time(time) => {
                let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
                let time = rdkafka::Offset::Offset(since.as_millis() as i64);
                // The ends come first, so that no record falls between the two answers.
                (client.offsets_at(partitions, last)?, client.offsets_at(partitions, time)?)
            }
        };
        if chosen.is_empty() && self.settings.start_from == Some(StartFrom::Committed) {
            tell(format!(
                "warning: the group {} has committed no offset, so the job starts from the earliest; \
                 name another as group.id in --kafka-config",
                quoted(&self.group)
            ));
        }
        all.extend(chosen);
        Ok(all)
    }

    /// Adds the records of `partition` from `start` on to `out`, for as long as `goes_on` holds of the last
    /// one's offset. Gives the offset that follows them.
    fn decode(
        &mut self,
        (partition, start, wait): (i32, u64, Duration),
        (schema, out): (&Arc<Schema>, &mut StreamRecords),
        mut goes_on: impl FnMut(u64) -> bool,
    ) -> Result<(u64, Pause)> {
        if self.values.is_none() {
            self.values = Some(ValueReader::new(schema, &self.settings)?);
        }
        let (values, mut end) = (self.values.as_mut().expect("it was just made"), start);
        let topic = self.partitions.client().topic.clone();
        let pause = self.partitions.read((partition, start), wait, |offset, value| {
            values.add(value, || place(&topic, partition, offset), out);
            end = offset + 1;
            goes_on(offset)
        })?;
        Ok((end, pause))
    }

    fn why_gone(&self, (partition, offset): (i32, u64), (low, high): (u64, u64)) -> String {
        let place = format!("{}, partition {partition}", self.url);
        if offset < low {
            format!(
                "{place}: the broker has deleted the records from offset {offset} to {}",
                low - 1
            )
        } else {
            format!(
                "{place}: the job had come to offset {offset}, but the partition now ends at {high}, so \
                 the broker has lost records or the topic was made anew"
            )
        }
    }

    fn outage(&self) -> Option<String> {
        let known = self.monitor.known.lock();
        let is_stuck = known.seen_at.is_some_and(|at| at.elapsed() > 3 * TIMEOUT);
        let why = known.trouble.as_ref().map(|own| own.why.as_str());
        Some(format!(
            "can't read {}: {}",
            self.url,
            why.or(is_stuck.then_some("its brokers don't answer"))?
        ))
    }
}

impl Source for Topic {
    fn first_offsets(&mut self, timeout: Duration, tell: Tell) -> Result<Offsets> {
        let (began, mut has_told) = (Instant::now(), false);
        loop {
            let (partitions, trouble) =
                (self.readable(), self.monitor.known.lock().trouble.clone());
            let found = (!partitions.is_empty()).then(|| self.look_up_start(&partitions, tell));
            let why = match (found, &trouble) {
                (Some(Ok(all)), _) => {
                    let entry =
                        |(own, next): (i32, u64)| (own.to_string(), Offset { next, file: None });
                    return Ok(all.into_iter().map(entry).collect());
                }
                (Some(Err(error)), _) => Some(printable(&error.to_string())),
                (None, trouble) => trouble.as_ref().map(|own| own.why.clone()),
            };
            if let Some(why) = why.map(|why| format!("can't read {}: {why}", self.url)) {
                if trouble.is_some_and(|own| own.is_refusal) || began.elapsed() >= timeout {
                    return Err(Error::input(format!(
                        "{why}; check --training-data, and --kafka-config for TLS or SASL"
                    )));
                }
                if !std::mem::replace(&mut has_told, true) {
                    tell(format!("warning: {why}; trying again"));
                }
            }
            std::thread::sleep(POLL);
        }
    }

    fn sample(&mut self, offsets: &Offsets, most: u64) -> Result<Sampled> {
        let (mut after, partitions) = (offsets.clone(), self.readable());
        let mut bytes: usize = self.sampled.values().map(Vec::len).sum();
        for &partition in &partitions {
            let start = *self.sampled_until.entry(partition).or_insert(next_of(offsets, partition));
            // A topic's partitions may differ, so each gets its turn.
            let mut room = most.div_ceil(partitions.len() as u64);
            let pause =
                self.partitions.read((partition, start), Duration::ZERO, |offset, value| {
                    self.sampled.insert((partition, offset), value.to_vec());
                    (room, bytes) = (room - 1, bytes + value.len());
                    room > 0 && bytes < MOST_SAMPLE_BYTES
                })?;
            let mut next = self.partitions.next(partition).unwrap_or(start);
            if let Pause::OutOfRange { low, high } = pause {
                if !self.settings.skip_deleted_records {
                    return Err(deleted(&self.why_gone((partition, next), (low, high))));
                }
                // Training meets the same gap, and warns of it.
                next = next.clamp(low, high);
            }
            self.sampled_until.insert(partition, next);
            after.insert(partition.to_string(), Offset { next, file: None });
        }
        let first = self.sampled.keys().next().copied().unwrap_or_default();
        let first = place(&self.partitions.client().topic, first.0, first.1);
        Ok(Sampled {
            sample: Sample::Values(self.sampled.values().cloned().collect(), first),
            records: self.sampled.len() as u64,
            is_all: self.status(&after).is_caught_up || bytes >= MOST_SAMPLE_BYTES,
        })
    }

    fn read_next(&mut self, builder: &mut SegmentBuilder, mut most: u64) -> Result<()> {
        self.sampled.clear();
        let mut partitions = self.readable();
        let (share, turn) = (most.div_ceil(partitions.len().max(1) as u64), self.turn);
        // Each gets an equal share, in turn, so that the steps of a backlog mix them all.
        partitions.sort_by_key(|&own| own <= turn);
        for partition in partitions {
            let (name, mut records) = (partition.to_string(), StreamRecords::new(&builder.schema));
            let (start, mut room) = (builder.next_of(&name), share.min(most));
            let (end, pause) = self.decode(
                (partition, start, Duration::ZERO),
                (&builder.schema, &mut records),
                |_| {
                    (room, most) = (room - 1, most - 1);
                    room > 0
                },
            )?;
            let range = OffsetRange { partition: name, start, end, file: None };
            if let Pause::OutOfRange { low, high } = pause {
                let why = self.why_gone((partition, start), (low, high));
                if !self.settings.skip_deleted_records {
                    return Err(deleted(&why));
                }
                builder.notes.push(format!(
                    "warning: {why}; going on from offset {}",
                    start.clamp(low, high)
                ));
                builder.jump(OffsetRange { end: start.clamp(low, high), ..range });
            } else {
                let next = self.partitions.next(partition).unwrap_or(end);
                if end > start {
                    builder.add(range.clone(), records);
                }
                // Retention may delete a marker, and an offset before it would then look like a loss.
                if next > end {
                    builder.jump(OffsetRange { end: next, ..range });
                }
            }
            self.turn = partition;
            if most == 0 {
                break;
            }
        }
        builder.notes.extend(self.committer.take_warning().map(|why| {
            format!(
                "warning: can't commit offsets to the group {} ({why}), so lag monitors won't see the \
                 job; training goes on. Name another as group.id in --kafka-config",
                quoted(&self.group)
            )
        }));
        Ok(())
    }

    fn read_again(
        &mut self,
        range: &OffsetRange,
        out: &mut StreamRecords,
        schema: &Arc<Schema>,
    ) -> Result<Reread> {
        let partition = range.partition.parse().map_err(Error::failed)?;
        let (mut next, mut moved_at) = (range.start, Instant::now());
        while next < range.end {
            if let Some(why) = self.outage().filter(|_| moved_at.elapsed() > TIMEOUT) {
                return Ok(Reread::Later(why));
            }
            let (end, pause) = self
                .decode((partition, next, POLL), (schema, out), |offset| offset + 1 < range.end)?;
            if std::mem::replace(&mut next, end) != end {
                moved_at = Instant::now();
                continue;
            }
            match pause {
                Pause::OutOfRange { low, high } => {
                    return Ok(Reread::Gone(self.why_gone((partition, next), (low, high))));
                }
                Pause::AtEnd => {
                    return Ok(Reread::Gone(self.why_gone((partition, range.end), (0, next))));
                }
                Pause::Trouble(why) if moved_at.elapsed() > TIMEOUT => {
                    return Ok(Reread::Later(
                        self.outage().unwrap_or(format!("can't read {}: {why}", self.url)),
                    ));
                }
                Pause::Trouble(_) => std::thread::sleep(POLL),
                Pause::ForNow => {}
            }
        }
        // Its last record has gone, and one from beyond its end has come in its place.
        let gone = || {
            Reread::Gone(format!(
                "{}, {}: the broker has removed some of the records",
                self.url,
                range.describe()
            ))
        };
        Ok(if next == range.end { Reread::Read } else { gone() })
    }

    fn status(&mut self, offsets: &Offsets) -> SourceStatus {
        // The connection's errors must be taken, or they would pile up.
        self.partitions.client().take_error();
        let (mut outage, known) = (self.outage(), self.monitor.known.lock());
        let (mut unread, mut is_caught_up) =
            (0, known.seen_at.is_some_and(|at| at.elapsed() < FRESH));
        for (&partition, &end) in &known.ends {
            let next = next_of(offsets, partition);
            match self.partitions.state(partition, next) {
                // What is left is an open transaction's.
                Some(Pause::AtEnd) => continue,
                Some(Pause::Trouble(why)) if next < end => {
                    outage.get_or_insert_with(|| {
                        format!("can't read {}, partition {partition}: {why}", self.url)
                    });
                }
                _ => {}
            }
            unread += end.saturating_sub(next);
            is_caught_up &= next >= end;
        }
        let lag = known.seen_at.map(|_| Lag::Records(unread));
        SourceStatus { lag, is_caught_up: is_caught_up && outage.is_none(), outage }
    }

    fn committer(&self) -> Option<Arc<dyn Committer>> {
        Some(self.committer.clone())
    }
}
