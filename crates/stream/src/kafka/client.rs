//! A connection to the brokers, and the questions that are asked on one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use gradhive_core::{Error, Result, printable};
use parking_lot::Mutex;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::{ClientConfig, ClientContext, Offset, TopicPartitionList};

/// For a broker's answer.
pub(super) const TIMEOUT: Duration = Duration::from_secs(3);

/// Keeps the last thing that went wrong with a connection, since a call itself only says that it timed out.
#[derive(Default)]
pub(super) struct LastError(Mutex<Option<ConnectionError>>);

#[derive(Clone, Debug)]
pub(super) struct ConnectionError {
    pub why: String,
    /// A broker was reached and said no, so waiting won't help.
    pub is_refusal: bool,
}

impl ClientContext for LastError {
    // Whatever matters comes as an error too.
    fn log(&self, _: RDKafkaLogLevel, _: &str, message: &str) {
        tracing::debug!("librdkafka: {message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        use RDKafkaErrorCode::{AllBrokersDown, Authentication, PartitionEOF, SSL};
        let code = error.rdkafka_error_code();
        if !matches!(code, Some(AllBrokersDown | PartitionEOF)) {
            let is_refusal = matches!(code, Some(Authentication | SSL));
            *self.0.lock() = Some(ConnectionError { why: printable(reason), is_refusal });
        }
    }
}

impl ConsumerContext for LastError {}

pub(super) struct Client {
    pub consumer: Arc<BaseConsumer<LastError>>,
    pub topic: String,
}

impl Client {
    pub(super) fn new(config: &ClientConfig, topic: &str) -> Result<Self> {
        let consumer = config.create_with_context(LastError::default()).map_err(|error| {
            Error::input(format!("{}; check --kafka-config", printable(&error.to_string())))
        })?;
        Ok(Self { consumer: Arc::new(consumer), topic: topic.to_owned() })
    }

    /// Takes the errors that have come on the connection, and gives the last.
    pub(super) fn take_error(&self) -> Option<ConnectionError> {
        // A line of the log ends a poll with nothing, as an empty queue does. So this can't tell when it has
        // had them all, and polls for more than come between two calls.
        for _ in 0..64 {
            let polled = self.consumer.poll(Duration::ZERO);
            assert!(
                !matches!(polled, Some(Ok(_))),
                "each partition's records have their own queue"
            );
        }
        self.consumer.context().0.lock().take()
    }

    pub(super) fn list(
        &self,
        places: impl IntoIterator<Item = (i32, Offset)>,
    ) -> KafkaResult<TopicPartitionList> {
        let mut list = TopicPartitionList::new();
        for (partition, offset) in places {
            list.add_partition_offset(&self.topic, partition, offset)?;
        }
        Ok(list)
    }

    pub(super) fn partitions(&self) -> KafkaResult<Vec<i32>> {
        let metadata = self.consumer.fetch_metadata(Some(&self.topic), TIMEOUT)?;
        let topic = metadata.topics().first();
        match (topic.and_then(|own| own.error()), topic.map_or(&[][..], |own| own.partitions())) {
            (Some(error), _) => Err(KafkaError::MetadataFetch(error.into())),
            (None, []) => Err(KafkaError::MetadataFetch(RDKafkaErrorCode::UnknownTopicOrPartition)),
            (None, all) => Ok(all.iter().map(|own| own.id()).collect()),
        }
    }

    /// The offset at `place` in each of `partitions` that has one. A place is an end, or a time in milliseconds.
    pub(super) fn offsets_at(
        &self,
        partitions: &[i32],
        place: Offset,
    ) -> KafkaResult<BTreeMap<i32, u64>> {
        let asked = self.list(partitions.iter().map(|&own| (own, place)))?;
        numbers(&self.consumer.offsets_for_times(asked, TIMEOUT)?)
    }

    /// The offset after all that this client has been given of `partition`, records and markers alike.
    pub(super) fn position(&self, partition: i32) -> Option<u64> {
        numbers(&self.consumer.position().ok()?).ok()?.remove(&partition)
    }

    /// The group's offset in each of `partitions` that it has one for.
    pub(super) fn committed(&self, partitions: &[i32]) -> KafkaResult<BTreeMap<i32, u64>> {
        let asked = self.list(partitions.iter().map(|&own| (own, Offset::Invalid)))?;
        numbers(&self.consumer.committed_offsets(asked, TIMEOUT)?)
    }
}

fn numbers(list: &TopicPartitionList) -> KafkaResult<BTreeMap<i32, u64>> {
    let mut all = BTreeMap::new();
    for own in list.elements() {
        own.error()?;
        if let Offset::Offset(offset @ 0..) = own.offset() {
            all.insert(own.partition(), offset as u64);
        }
    }
    Ok(all)
}
