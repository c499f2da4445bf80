//! Commits the job's offsets to its consumer group, from a thread of its own, since the group's broker may
//! be away while the topic can be read.

use std::sync::Arc;
use std::time::Duration;

use gradhive_core::printable;
use gradhive_core::stream::Offsets;
use parking_lot::{Condvar, Mutex};
use rdkafka::Offset;
use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};

use super::client::{Client, TIMEOUT};
use crate::source::Committer;

const RETRY: Duration = Duration::from_secs(1);

#[derive(Default)]
struct State {
    uncommitted: Option<Offsets>,
    /// Why the broker first refused a commit, until the user has been told.
    warning: Option<String>,
    was_denied: bool,
}

#[derive(Default)]
pub(super) struct GroupCommitter {
    state: Mutex<State>,
    changed: Condvar,
}

impl GroupCommitter {
    /// Its thread ends once it has been dropped.
    pub(super) fn start(client: Arc<Client>) -> Arc<Self> {
        let committer = Arc::<Self>::default();
        let weak = Arc::downgrade(&committer);
        std::thread::spawn(move || {
            while let Some(own) = weak.upgrade() {
                own.try_once(&client);
            }
        });
        committer
    }

    pub(super) fn take_warning(&self) -> Option<String> {
        self.state.lock().warning.take()
    }

    fn try_once(&self, client: &Client) {
        let mut state = self.state.lock();
        if let Some(offsets) = state.uncommitted.clone() {
            match parking_lot::MutexGuard::unlocked(&mut state, || commit(client, &offsets)) {
                Ok(()) => {
                    state.uncommitted.take_if(|latest| *latest == offsets);
                    self.changed.notify_all();
                    return;
                }
                Err(error) if is_denied(&error) && !state.was_denied => {
                    (state.warning, state.was_denied) = (Some(printable(&error.to_string())), true);
                }
                Err(error) => tracing::debug!("{error}"),
            }
        }
        self.changed.wait_for(&mut state, RETRY);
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

fn commit(client: &Client, offsets: &Offsets) -> KafkaResult<()> {
    let places = offsets
        .iter()
        .filter_map(|(name, own)| Some((name.parse().ok()?, Offset::Offset(own.next as i64))));
    client.consumer.commit(&client.list(places)?, CommitMode::Sync)
}

impl Committer for GroupCommitter {
    fn commit(&self, offsets: Offsets) {
        self.state.lock().uncommitted = Some(offsets).filter(|own| !own.is_empty());
        self.changed.notify_all();
    }

    fn flush(&self) {
        let is_under_way = |state: &mut State| state.uncommitted.is_some() && !state.was_denied;
        self.changed.wait_while_for(&mut self.state.lock(), is_under_way, TIMEOUT);
    }
}
