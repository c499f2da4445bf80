//! Writes `events.jsonl` on a thread of its own, so that telling the user something never waits.

use std::sync::mpsc;

use gradhive_core::Error;
use gradhive_storage::{Event, JobFolder};

enum Message {
    Add(Event),
    Flush(mpsc::SyncSender<gradhive_core::Result<()>>),
}

pub(crate) struct EventLog(mpsc::Sender<Message>);

impl EventLog {
    /// If it `trims` the file, the older events go once there are too many. A write that fails is passed to `fail`.
    pub(crate) fn start(
        folder: JobFolder,
        trims: bool,
        fail: impl Fn(Error) + Send + 'static,
    ) -> Self {
        let (sender, inbox) = mpsc::channel();
        std::thread::spawn(move || {
            let mut outcome = Ok(());
            while let Ok(first) = inbox.recv() {
                // In S3 each write replaces the whole file, so all that are waiting go in one.
                let (mut events, mut waiters) = (Vec::new(), Vec::new());
                for message in [first].into_iter().chain(inbox.try_iter()) {
                    match message {
                        Message::Add(event) => events.push(event),
                        Message::Flush(waiter) => waiters.push(waiter),
                    }
                }
                if !events.is_empty() {
                    let trimmed = if trims { folder.trim_events() } else { Ok(()) };
                    let added = trimmed.and_then(|()| folder.add_events(&events));
                    outcome = outcome.and(added.inspect_err(|error| fail(error.clone())));
                }
                waiters.into_iter().for_each(|waiter| drop(waiter.send(outcome.clone())));
            }
        });
        Self(sender)
    }

    pub(crate) fn add(&self, event: Event) {
        let _ = self.0.send(Message::Add(event));
    }

    /// Blocks until all events so far have been written. Fails if any write has.
    pub(crate) fn flush(&self) -> gradhive_core::Result<()> {
        let (waiter, done) = mpsc::sync_channel(1);
        let _ = self.0.send(Message::Flush(waiter));
        done.recv().unwrap_or_else(|_| Err(Error::failed("writing the events panicked")))
    }
}
