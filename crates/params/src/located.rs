//! Where some rows are. A table is far larger than the cache, so a batch is found before any of it
//! is touched, and a push uses what its pull found.

use std::collections::VecDeque;
use std::ops::Range;

use gradhive_model::internal::{partition_of, prefetch};
use parking_lot::RwLock;

use crate::slab::Slab;

/// Rows are asked for this far ahead of the one in hand, so that its arithmetic hides their misses.
const AHEAD: usize = 48;
/// The same for the index, in runs of ids.
const RUNS_AHEAD: usize = 2;
/// Of a row. The processor follows a longer one by itself.
const PREFETCHED_VALUES: usize = 128;
/// Room for a pull from each of several hundred workers.
const RECENT_PULLS: usize = 512;
const RECENT_IDS: usize = 1 << 19;

/// A row's address may change, so that is only a hint. So is its slot, in a table that removes rows.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Place {
    /// `None` if there was no row then.
    pub slot: Option<u32>,
    address: usize,
}

/// The places of a list of ids.
#[derive(Debug, Default)]
pub(crate) struct Located {
    pub places: Vec<Place>,
    /// Runs of ids in one partition.
    pub runs: Vec<(usize, Range<usize>)>,
}

impl Located {
    pub(crate) fn new(ids: &[u64], slabs: &[RwLock<Slab>]) -> Self {
        let mut runs: Vec<(usize, Range<usize>)> = Vec::new();
        for (at, partition) in ids.iter().map(|&id| partition_of(id)).enumerate() {
            match runs.last_mut() {
                Some((last, run)) if *last == partition => run.end += 1,
                _ => runs.push((partition, at..at + 1)),
            }
        }
        let mut places = Vec::with_capacity(ids.len());
        for (number, (partition, run)) in runs.iter().enumerate() {
            if let Some((next, run)) = runs.get(number + RUNS_AHEAD)
                && let Some(slab) = slabs[*next].try_read()
            {
                slab.prefetch(&ids[run.clone()]);
            }
            let slab = slabs[*partition].read();
            places.extend(ids[run.clone()].iter().map(|&id| {
                let slot = slab.index().find(id);
                Place { slot, address: slot.map_or(0, |slot| slab.row(slot).as_ptr().addr()) }
            }));
        }
        Self { places, runs }
    }

    /// Starts loading what creating the missing rows of the `number`th run will touch.
    pub(crate) fn prefetch_missing(&self, number: usize, ids: &[u64], slabs: &[RwLock<Slab>]) {
        if let Some((partition, run)) = self.runs.get(number)
            && let Some(slab) = slabs[*partition].try_read()
        {
            slab.prefetch_chunks(run.len());
            let missing = run.clone().filter(|&at| self.places[at].slot.is_none());
            slab.prefetch_free(missing.inspect(|&at| slab.index().prefetch(ids[at])).count());
        }
    }

    /// The slot of the id at `at`. Starts loading the first `values` of a later row.
    #[inline]
    pub(crate) fn slot(&self, at: usize, values: usize) -> Option<u32> {
        // The first row asks for all that come before the usual distance.
        let later = if at == 0 { 1 } else { at + AHEAD };
        let later =
            self.places.get(later..self.places.len().min(at + AHEAD + 1)).unwrap_or_default();
        for place in later.iter().filter(|place| place.slot.is_some()) {
            prefetch(place.address, values.min(PREFETCHED_VALUES) * size_of::<f32>());
        }
        self.places[at].slot
    }
}

/// What pulls found, until their pushes come. The oldest are dropped first.
#[derive(Debug, Default)]
pub(crate) struct Recent {
    pulls: VecDeque<(Vec<u64>, Located)>,
    ids: usize,
}

impl Recent {
    pub(crate) fn add(&mut self, ids: Vec<u64>, located: Located) {
        self.ids += ids.len();
        self.pulls.push_back((ids, located));
        while self.pulls.len() > RECENT_PULLS || self.ids > RECENT_IDS {
            self.ids -= self.pulls.pop_front().map_or(0, |(ids, _)| ids.len());
        }
    }

    pub(crate) fn take(&mut self, ids: &[u64]) -> Option<Located> {
        let found = self.pulls.iter().rposition(|(pulled, _)| pulled == ids)?;
        self.ids -= ids.len();
        self.pulls.remove(found).map(|(_, located)| located)
    }
}
