//! What a server's process and its master know of each other.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use gradhive_process::Probe;
use gradhive_rpc::proto::ServerState;
use tokio::sync::{Notify, watch};

/// The last word from the master.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Contact {
    None,
    Alive,
    /// The job has ended, or goes on without this server.
    Dismissed,
}

pub(crate) struct Presence {
    incarnation: u64,
    holds_model: AtomicBool,
    leaving: AtomicBool,
    /// Signalled when the master should hear from this server at once.
    pub news: Notify,
    pub probe: Probe,
    pub contact: watch::Sender<Contact>,
}

impl Presence {
    pub(crate) fn new(incarnation: u64) -> Self {
        let (holds_model, leaving, news, probe) = Default::default();
        let contact = watch::Sender::new(Contact::None);
        Self { incarnation, holds_model, leaving, news, probe, contact }
    }

    pub(crate) fn state(&self) -> ServerState {
        ServerState {
            incarnation: self.incarnation,
            pid: std::process::id(),
            leaving: self.leaving.load(Relaxed),
            usage: Some(self.probe.usage()),
            rows: 0,
        }
    }

    pub(crate) fn hear(&self, dismissed: bool) {
        self.contact.send_modify(|last| {
            *last = if dismissed || *last == Contact::Dismissed {
                Contact::Dismissed
            } else {
                Contact::Alive
            };
        });
    }

    pub(crate) fn note_loaded(&self) {
        self.holds_model.store(true, Relaxed);
    }

    /// Asks the master for a checkpoint. False if there is nothing to save.
    pub(crate) fn give_notice(&self) -> bool {
        self.leaving.store(true, Relaxed);
        self.news.notify_one();
        self.holds_model.load(Relaxed)
    }
}
