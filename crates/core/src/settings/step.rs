//! The size of a step: how many minibatches it has, and how many records each of those has.
//!
//! A larger step means fewer updates in an epoch, and at the same learning rate a worse model. So
//! by default more workers share a step of the same size. In an asynchronous job the harm comes
//! from stale weights instead, and sharing the same number of records bounds that too.

use super::Settings;

/// Records that all workers together are computing at any time, unless `--minibatch-size` is given.
const STEP_RECORDS: u32 = 256;
/// A default minibatch is never smaller, since batch norm needs several records.
const LEAST_RECORDS: u32 = 8;

// A retrieval job learns an item's vector only from that item's own events, so it needs many epochs of a
// small log. Its records may be histories of any length, so its steps go by their targets.
/// It trains on about so many targets in all, in no more than so many epochs.
const RETRIEVAL_TARGETS: u64 = 30_000_000;
const MOST_EPOCHS_OF_HISTORIES: u64 = 30;
const MOST_EPOCHS_OF_PAIRS: u64 = 10;
/// An epoch has about so many steps, if their size allows that.
const RETRIEVAL_EPOCH_STEPS: u64 = 100;
const MOST_STEP_TARGETS: u64 = 1024;
/// A minibatch's targets may be each other's negatives, so more workers don't make it smaller than this.
const LEAST_TARGETS: u64 = 128;

impl Settings {
    /// Minibatches in a step.
    pub fn lanes(&self) -> u32 {
        self.grads_to_wait.unwrap_or(match (self.use_async, self.minibatch_size) {
            (true, _) => 1,
            (false, Some(_)) => self.num_workers,
            (false, None) => self.num_workers.min(STEP_RECORDS / LEAST_RECORDS),
        })
    }

    /// Records in a minibatch.
    pub fn minibatch_size(&self) -> u32 {
        self.minibatch_size.unwrap_or_else(|| self.default_minibatch_size())
    }

    /// A synchronous job's goes by the lanes and not by the workers, so that `--grads-to-wait`
    /// fixes the model.
    pub fn default_minibatch_size(&self) -> u32 {
        let at_once = if self.use_async { self.num_workers } else { self.lanes() };
        (STEP_RECORDS / at_once.max(1)).max(LEAST_RECORDS)
    }

    /// Fills in the epochs and the minibatch size of a retrieval job, whose `records` hold so many `targets`.
    pub fn size_for_retrieval(&mut self, records: u64, targets: u64) {
        let most =
            if self.has_histories() { MOST_EPOCHS_OF_HISTORIES } else { MOST_EPOCHS_OF_PAIRS };
        self.num_epochs.get_or_insert(RETRIEVAL_TARGETS.div_ceil(targets).min(most) as u32);
        let in_step = (targets / RETRIEVAL_EPOCH_STEPS).min(MOST_STEP_TARGETS);
        let in_minibatch = (in_step / u64::from(self.lanes())).max(LEAST_TARGETS);
        self.minibatch_size.get_or_insert((in_minibatch * records).div_ceil(targets) as u32);
    }

    /// Fixes `grads_to_wait` and `minibatch_size`, so that they no longer follow the number of
    /// workers. A job that was begun `earlier` keeps its lanes, and the default size of its time.
    /// What a retrieval job takes from its data is left open.
    pub fn pin_step(&mut self, earlier: Option<&Self>) {
        if !self.use_async {
            let lanes = earlier.and_then(|earlier| earlier.grads_to_wait).unwrap_or(self.lanes());
            self.grads_to_wait.get_or_insert(lanes);
        }
        let may_retrieve = self.may_retrieve();
        if !may_retrieve || earlier.is_some_and(|earlier| earlier.num_epochs.is_some()) {
            self.num_epochs.get_or_insert(1);
        }
        // With a label, an asynchronous job's size would go by its workers, which may change.
        let goes_by_data = may_retrieve && (!self.use_async || self.has_histories());
        if goes_by_data && earlier.is_none_or(|earlier| earlier.minibatch_size.is_none()) {
            return;
        }
        // Stored jobs may have had a whole step's records in each minibatch by default, and an
        // asynchronous job may have begun with any number of workers.
        let stored = earlier.and_then(|earlier| earlier.minibatch_size);
        let kept = stored.filter(|&size| size == STEP_RECORDS || self.use_async);
        let size = kept.unwrap_or(self.minibatch_size());
        self.minibatch_size.get_or_insert(size);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pinned(mut settings: Settings, earlier: Option<&Settings>) -> (u32, u32) {
        settings.pin_step(earlier);
        (settings.lanes(), settings.minibatch_size.unwrap())
    }

    fn on(num_workers: u32) -> Settings {
        Settings { num_workers, ..Settings::default() }
    }

    #[test]
    fn more_workers_never_make_the_default_step_larger() {
        let steps = [1, 3, 8, 32, 500].map(|workers| pinned(on(workers), None));
        assert_eq!(steps, [(1, 256), (3, 85), (8, 32), (32, 8), (32, 8)]);
        assert_eq!(pinned(Settings { grads_to_wait: Some(8), ..on(1) }, None), (8, 32));
        assert_eq!(pinned(Settings { minibatch_size: Some(100), ..on(500) }, None), (500, 100));
        assert_eq!(pinned(Settings { use_async: true, ..on(8) }, None), (1, 32));
    }

    #[test]
    fn a_resumed_job_keeps_its_step_unless_a_given_size_was_dropped() {
        let resumed = |size| {
            let earlier = Settings { grads_to_wait: Some(8), minibatch_size: Some(size), ..on(8) };
            pinned(on(2), Some(&earlier))
        };
        assert_eq!([32, 256, 50].map(resumed), [(8, 32), (8, 256), (8, 32)]);
        let earlier = Settings { use_async: true, minibatch_size: Some(32), ..on(8) };
        assert_eq!(pinned(Settings { use_async: true, ..on(2) }, Some(&earlier)), (1, 32));
    }
}
