//! The locks of the few partitions that a pull is passing through.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::{RwLock, RwLockReadGuard};

use crate::slab::Slab;

/// Read locks, one for each run of ids, given back in the order in which they were taken.
///
/// A writer must hold no other partition's lock as it waits for one.
pub(crate) struct Locks<'a> {
    slabs: &'a [RwLock<Slab>],
    held: VecDeque<RwLockReadGuard<'a, Slab>>,
    released: usize,
    highest: Option<usize>,
}

impl<'a> Locks<'a> {
    pub(crate) fn new(slabs: &'a [RwLock<Slab>]) -> Self {
        Self { slabs, held: VecDeque::new(), released: 0, highest: None }
    }

    /// Locks `partition` for the next run.
    #[inline]
    pub(crate) fn take(&mut self, partition: usize) -> &Slab {
        let slab = &self.slabs[partition];
        let is_in_order = self.highest < Some(partition);
        self.held.push_back(if is_in_order { slab.read() } else { read_out_of_order(slab) });
        self.highest = self.highest.max(Some(partition));
        &self.held[self.held.len() - 1]
    }

    /// The slab of the `number`th run.
    #[inline]
    pub(crate) fn of_run(&self, number: usize) -> &Slab {
        &self.held[number - self.released]
    }

    /// Unlocks the oldest runs, as long as `is_done` holds for their numbers.
    #[inline]
    pub(crate) fn release_while(&mut self, is_done: impl Fn(usize) -> bool) {
        while !self.held.is_empty() && is_done(self.released) {
            self.held.pop_front();
            self.released += 1;
        }
    }
}

/// Never joins the lock's queue, where it could be behind a writer that in the end waits for it.
/// Training's ids are in order.
#[cold]
fn read_out_of_order(slab: &RwLock<Slab>) -> RwLockReadGuard<'_, Slab> {
    loop {
        match slab.try_read_recursive() {
            Some(guard) => return guard,
            None => std::thread::sleep(Duration::from_micros(50)),
        }
    }
}
