//! Keeps an eye on a topic: its partitions, their ends, and whether its brokers answer. That may block,
//! which reading must not, so it has a thread of its own.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gradhive_core::printable;
use parking_lot::Mutex;
use rdkafka::Offset;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};

use super::client::{Client, ConnectionError};

const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Known {
    /// Each partition's offset after its last record.
    pub ends: BTreeMap<i32, u64>,
    pub seen_at: Option<Instant>,
    /// Why the last look failed, if it did.
    pub trouble: Option<ConnectionError>,
}

#[derive(Default)]
pub(super) struct TopicMonitor {
    pub known: Mutex<Known>,
}

impl TopicMonitor {
    /// Its thread ends once it has been dropped.
    pub(super) fn start(client: Arc<Client>) -> Arc<Self> {
        let monitor = Arc::<Self>::default();
        let weak = Arc::downgrade(&monitor);
        std::thread::spawn(move || {
            while let Some(own) = weak.upgrade() {
                own.look(&client);
                std::thread::sleep(INTERVAL);
            }
        });
        monitor
    }

    fn look(&self, client: &Client) {
        let ends = client.partitions().and_then(|all| client.offsets_at(&all, Offset::End));
        let (reported, mut known) = (client.take_error(), self.known.lock());
        match ends {
            Ok(ends) => {
                (known.ends, known.seen_at, known.trouble) = (ends, Some(Instant::now()), None)
            }
            // The client complains of the same thing only now and then.
            Err(error) => known.trouble = Some(explain(&error, reported.or(known.trouble.take()))),
        }
    }
}

fn explain(error: &KafkaError, reported: Option<ConnectionError>) -> ConnectionError {
    use RDKafkaErrorCode::*;
    let refusal = |why: &str| ConnectionError { why: why.to_owned(), is_refusal: true };
    match error.rdkafka_error_code() {
        Some(UnknownTopicOrPartition | UnknownTopic) => refusal("the broker has no such topic"),
        Some(TopicAuthorizationFailed) => refusal("the broker doesn't let this user read it"),
        _ => reported
            .unwrap_or(ConnectionError { why: printable(&error.to_string()), is_refusal: false }),
    }
}
