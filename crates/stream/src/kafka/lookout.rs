//! Keeps an eye on a topic from a thread of its own: its partitions, their ends, and whether its brokers
//! answer. It also commits the job's offsets. All of that may block, which reading must not.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use gradhive_core::printable;
use gradhive_core::stream::Offsets;
use parking_lot::{Condvar, Mutex};
use rdkafka::Offset;
use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};

use super::client::{Client, Complaint, TIMEOUT};
use crate::source::Committer;

const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Known {
    /// Each partition's offset after its last record.
    pub ends: BTreeMap<i32, u64>,
    pub seen_at: Option<Instant>,
    /// Why the last look failed, if it did.
    pub trouble: Option<Complaint>,
    /// Why a commit first failed, until the user has been told.
    pub commit_warning: Option<String>,
    has_warned: bool,
    uncommitted: Option<Offsets>,
}

#[derive(Default)]
pub(super) struct Lookout {
    pub known: Mutex<Known>,
    changed: Condvar,
}

impl Lookout {
    /// Its thread ends once it has been dropped.
    pub(super) fn start(client: Client) -> Arc<Self> {
        let lookout = Arc::<Self>::default();
        let weak: Weak<Self> = Arc::downgrade(&lookout);
        std::thread::spawn(move || {
            while let Some(own) = weak.upgrade() {
                own.look(&client);
            }
        });
        lookout
    }

    fn look(&self, client: &Client) {
        let ends = client.partitions().and_then(|all| client.offsets_at(&all, Offset::End));
        let (complaint, mut known) = (client.take_complaint(), self.known.lock());
        match ends {
            Ok(ends) => {
                (known.ends, known.seen_at, known.trouble) = (ends, Some(Instant::now()), None)
            }
            // The client complains of the same thing only now and then.
            Err(error) => known.trouble = Some(explain(&error, complaint.or(known.trouble.take()))),
        }
        if let Some(offsets) = known.uncommitted.clone().filter(|_| known.trouble.is_none()) {
            let committed =
                parking_lot::MutexGuard::unlocked(&mut known, || commit(client, &offsets));
            match committed {
                Ok(()) => {
                    known.uncommitted.take_if(|latest| *latest == offsets);
                    self.changed.notify_all();
                    if known.uncommitted.is_some() {
                        return;
                    }
                }
                Err(error)
                    if is_denied(&error) && !std::mem::replace(&mut known.has_warned, true) =>
                {
                    known.commit_warning = Some(printable(&error.to_string()));
                }
                Err(error) => tracing::debug!("{error}"),
            }
        }
        self.changed.wait_for(&mut known, INTERVAL);
    }
}

/// As opposed to the errors of a broker that is starting or going.
fn is_denied(error: &KafkaError) -> bool {
    use RDKafkaErrorCode::*;
    matches!(
        error.rdkafka_error_code(),
        Some(
            GroupAuthorizationFailed
                | TopicAuthorizationFailed
                | UnknownMemberId
                | IllegalGeneration
                | InvalidGroupId
        )
    )
}

fn explain(error: &KafkaError, complaint: Option<Complaint>) -> Complaint {
    use RDKafkaErrorCode::*;
    let refusal = |why: &str| Complaint { why: why.to_owned(), is_refusal: true };
    match error.rdkafka_error_code() {
        Some(UnknownTopicOrPartition | UnknownTopic) => refusal("the broker has no such topic"),
        Some(TopicAuthorizationFailed) => refusal("the broker doesn't let this user read it"),
        _ => {
            complaint.unwrap_or(Complaint { why: printable(&error.to_string()), is_refusal: false })
        }
    }
}

fn commit(client: &Client, offsets: &Offsets) -> KafkaResult<()> {
    let places = offsets
        .iter()
        .filter_map(|(name, own)| Some((name.parse().ok()?, Offset::Offset(own.next as i64))));
    client.consumer.commit(&client.list(places)?, CommitMode::Sync)
}

impl Committer for Lookout {
    fn commit(&self, offsets: Offsets) {
        self.known.lock().uncommitted = Some(offsets).filter(|own| !own.is_empty());
        self.changed.notify_all();
    }

    fn flush(&self) {
        let is_under_way = |known: &mut Known| known.uncommitted.is_some() && !known.has_warned;
        self.changed.wait_while_for(&mut self.known.lock(), is_under_way, TIMEOUT);
    }
}
