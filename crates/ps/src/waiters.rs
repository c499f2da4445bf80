//! The calls that wait for a shard to reach a version.
//!
//! Each is woken only by the version that it waits for. The master waits for many steps at a time,
//! and waking its thread at each of them would take time from the workers' calls.

use parking_lot::Mutex;
use tokio::sync::oneshot;

pub(crate) struct Waiters(Mutex<State>);

struct State {
    version: u64,
    /// The version that each call waits for. Dropping the sender wakes it.
    waiting: Vec<(u64, oneshot::Sender<()>)>,
}

impl Waiters {
    pub(crate) fn new(version: u64) -> Self {
        Self(Mutex::new(State { version, waiting: Vec::new() }))
    }

    /// Wakes those that wait for `version` or an earlier one.
    pub(crate) fn reach(&self, version: u64) {
        let mut state = self.0.lock();
        if version > state.version {
            state.version = version;
            state.waiting.retain(|&(wanted, _)| wanted > version);
        }
    }

    pub(crate) async fn wait_for(&self, wanted: u64) {
        let (sender, woken) = oneshot::channel();
        {
            let mut state = self.0.lock();
            if state.version >= wanted {
                return;
            }
            // Calls that gave up are cleared away before the list grows, or a stalled job would hoard them.
            if state.waiting.len() == state.waiting.capacity() {
                state.waiting.retain(|(_, sender)| !sender.is_closed());
            }
            state.waiting.push((wanted, sender));
        }
        let _ = woken.await;
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_call_waits_for_its_own_version_and_those_that_gave_up_are_forgotten() {
        let waiters = Waiters::new(3);
        assert!(waiters.wait_for(3).now_or_never().is_some());
        let [mut near, mut far] = [4, 9].map(|wanted| Box::pin(waiters.wait_for(wanted)));
        let mut are_woken = || [&mut near, &mut far].map(|call| call.now_or_never().is_some());
        assert_eq!(are_woken(), [false, false]);

        for _ in 0..1000 {
            assert!(waiters.wait_for(4).now_or_never().is_none());
        }
        assert!(waiters.0.lock().waiting.len() < 10);
        waiters.reach(5);
        assert_eq!(are_woken(), [true, false]);
        waiters.reach(4);
        assert!(waiters.wait_for(5).now_or_never().is_some());
        waiters.reach(9);
        assert!(far.now_or_never().is_some());
    }
}
