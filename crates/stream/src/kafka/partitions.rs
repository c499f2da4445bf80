//! Reads each partition from a queue of its own, so that the job says how much it takes from which.

use std::collections::BTreeMap;
use std::time::Duration;

use gradhive_core::{Error, Result, printable};
use rdkafka::consumer::Consumer;
use rdkafka::consumer::base_consumer::PartitionQueue;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::{ClientConfig, Message, Offset};

use super::client::{Client, LastError, TIMEOUT};

/// Why a partition gave no more records.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Pause {
    /// It has given as many as were asked for, or more are on their way.
    ForNow,
    /// It has no more.
    AtEnd,
    /// It lacks the offset. It has those from `low` up to `high`.
    OutOfRange { low: u64, high: u64 },
    /// The broker won't give any just now, for this reason.
    Trouble(String),
}

struct Cursor {
    queue: PartitionQueue<LastError>,
    next: u64,
    state: Pause,
    /// Whether the partition is known to have had `next`, or to end there.
    is_in_range: bool,
    /// The client has stopped fetching, since the broker said that it hadn't.
    is_stopped: bool,
}

pub(super) struct Partitions {
    /// They go before their client.
    cursors: BTreeMap<i32, Cursor>,
    client: Client,
    config: ClientConfig,
}

impl Partitions {
    pub(super) fn new(config: ClientConfig, topic: &str) -> Result<Self> {
        Ok(Self { cursors: BTreeMap::new(), client: Client::new(&config, topic)?, config })
    }

    pub(super) fn client(&self) -> &Client {
        &self.client
    }

    /// Why `partition` last paused, if that was at `offset`.
    pub(super) fn state(&self, partition: i32, offset: u64) -> Option<&Pause> {
        self.cursors.get(&partition).filter(|own| own.next == offset).map(|own| &own.state)
    }

    /// The offset that `partition` is read from next. It may be more than one past its last record, since
    /// the marker that ends a transaction takes an offset too.
    pub(super) fn next(&self, partition: i32) -> Option<u64> {
        self.cursors.get(&partition).map(|own| own.next)
    }

    /// Gives `take` the offset and the value of each record from `offset` on, for as long as it returns
    /// true. It waits up to `wait` for the first.
    pub(super) fn read(
        &mut self,
        (partition, offset): (i32, u64),
        mut wait: Duration,
        mut take: impl FnMut(u64, &[u8]) -> bool,
    ) -> Result<Pause> {
        self.seek(partition, offset)?;
        let (client, cursor) =
            (&self.client, self.cursors.get_mut(&partition).expect("it was sought"));
        // Not every broker refuses an offset that it has deleted, so this asks. Some report too low an end, so an
        // offset beyond that is out of range only once the broker has refused it.
        if !cursor.is_in_range {
            let ask = || client.consumer.fetch_watermarks(&client.topic, partition, TIMEOUT);
            // This client may have yet to hear of a partition that is new.
            cursor.state = match ask().or_else(|_| client.partitions().and_then(|_| ask())) {
                Ok((low, high))
                    if offset as i64 >= low && (offset as i64 <= high || !cursor.is_stopped) =>
                {
                    Pause::ForNow
                }
                Ok((low, high)) => {
                    Pause::OutOfRange { low: low.max(0) as u64, high: high.max(0) as u64 }
                }
                Err(error) => Pause::Trouble(printable(&error.to_string())),
            };
            cursor.is_in_range = cursor.state == Pause::ForNow;
            if !cursor.is_in_range || cursor.is_stopped {
                return Ok(cursor.state.clone());
            }
        }
        while let Some(polled) = cursor.queue.poll(std::mem::take(&mut wait)) {
            use RDKafkaErrorCode::*;
            match polled.as_ref().map_err(|error| (error, error.rdkafka_error_code())) {
                Ok(message) => {
                    let offset = message.offset() as u64;
                    (cursor.next, cursor.state) = (offset + 1, Pause::ForNow);
                    if !take(offset, message.payload().unwrap_or_default()) {
                        break;
                    }
                }
                Err((KafkaError::PartitionEOF(_), _)) => {
                    cursor.state = Pause::AtEnd;
                    cursor.next = cursor.next.max(client.position(partition).unwrap_or(0));
                }
                Err((_, Some(AutoOffsetReset | OffsetOutOfRange | LogTruncation))) => {
                    (cursor.state, cursor.is_in_range, cursor.is_stopped) =
                        (Pause::ForNow, false, true);
                    break;
                }
                // The client would go on after these records, as if they had never been there.
                Err((
                    error,
                    Some(BadMessage | BadCompression | NotImplemented | InvalidMessage),
                )) => {
                    return Err(Error::input(format!(
                        "topic {}, partition {partition}: the records from offset {} are damaged or of an \
                         unknown kind ({}); check the broker's disk, and the producer",
                        client.topic,
                        cursor.next,
                        printable(&error.to_string())
                    )));
                }
                Err((error, _)) => cursor.state = Pause::Trouble(printable(&error.to_string())),
            }
        }
        Ok(cursor.state.clone())
    }

    fn seek(&mut self, partition: i32, offset: u64) -> Result<()> {
        match self.cursors.get(&partition) {
            Some(own) if own.next == offset && !(own.is_stopped && own.is_in_range) => {
                return Ok(());
            }
            // A new client has no records of the old place in its queues. Closing the old one may take a while.
            Some(_) => {
                let old =
                    std::mem::replace(self, Self::new(self.config.clone(), &self.client.topic)?);
                std::thread::spawn(move || drop(old));
            }
            None => {}
        }
        let Client { consumer, topic } = &self.client;
        let failed = |why: String| {
            Error::failed(format!("can't read partition {partition} of {topic}: {why}"))
        };
        // Before it is assigned, so that none of its records goes to the client's common queue.
        let queue = consumer
            .split_partition_queue(topic, partition)
            .ok_or_else(|| failed("it has no queue".into()))?;
        let place = self.client.list([(partition, Offset::Offset(offset as i64))]);
        place
            .and_then(|place| consumer.incremental_assign(&place))
            .map_err(|error| failed(error.to_string()))?;
        let cursor = Cursor {
            queue,
            next: offset,
            state: Pause::ForNow,
            is_in_range: false,
            is_stopped: false,
        };
        self.cursors.insert(partition, cursor);
        Ok(())
    }
}
