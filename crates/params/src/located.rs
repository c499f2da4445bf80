//! Where some rows are. A table is far larger than the cache, so each row is found and prefetched
//! well before it is touched, and a push uses what its pull found.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::Range;

use gradhive_core::random::mix;
use gradhive_model::internal::{partition_of_mixed, prefetch};
use parking_lot::RwLock;

use crate::slab::Slab;

/// Lines are asked for this many ids ahead of the one in hand, so that its work hides their misses.
pub(crate) const AHEAD: usize = 24;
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
    /// Of the row, or else of the line of the index that would lead to it.
    address: usize,
}

/// The places of a list of ids.
#[derive(Debug, Default)]
pub(crate) struct Located {
    pub places: Vec<Place>,
    /// Runs of ids in one partition.
    pub runs: Vec<(usize, Range<usize>)>,
}

impl Place {
    /// Starts loading the first `values` of its row, or else the index.
    #[inline(always)]
    pub(crate) fn prefetch(self, values: usize) {
        prefetch(self.address, values.min(PREFETCHED_VALUES) * size_of::<f32>());
    }
}

impl Located {
    /// Starts loading the first `values` of each row, and gives each run to `visit` once they have had
    /// time to arrive. Any later, and their pages would have left the TLB.
    #[inline(always)]
    pub(crate) fn new(
        ids: &[u64],
        slabs: &[RwLock<Slab>],
        values: usize,
        mut visit: impl FnMut(&Slab, &[u64], &[Place]),
    ) -> Self {
        let hashes: Vec<u64> = ids.iter().map(|&id| mix(id)).collect();
        let mut runs = Vec::with_capacity(ids.len().min(slabs.len()));
        // Until an id is looked up, its address is that of its line of the index.
        let mut places = Vec::with_capacity(ids.len() + AHEAD);
        for run in hashes.chunk_by(|&a, &b| partition_of_mixed(a) == partition_of_mixed(b)) {
            let (partition, start) = (partition_of_mixed(run[0]), places.len());
            let slab = slabs[partition].read();
            let finder = slab.index().finder();
            let unfound = |&hash| Place { slot: None, address: finder.address(hash) };
            places.extend(run.iter().map(unfound));
            runs.push((partition, start..places.len()));
        }
        // So that the last ids need no test of their own.
        places.extend([places.last().copied().unwrap_or_default(); AHEAD]);
        places[..AHEAD].iter().for_each(|place| place.prefetch(1));
        let mut unvisited = runs.iter().peekable();
        for (number, (partition, run)) in runs.iter().enumerate() {
            if let Some((next, run)) = runs.get(number + 1) {
                slabs[*next].try_read().inspect(|slab| slab.prefetch_chunks(run.len()));
            }
            let slab = slabs[*partition].read();
            let (finder, rows) = (slab.index().finder(), slab.view());
            let rest = Cell::from_mut(&mut places[run.start..]).as_slice_of_cells();
            let keys = ids[run.clone()].iter().zip(&hashes[run.clone()]);
            for (((&id, &hash), place), later) in keys.zip(rest).zip(&rest[AHEAD..]) {
                prefetch(later.get().address, 1);
                if let Some(slot) = finder.find(id, hash) {
                    place.set(Place { slot: Some(slot), address: rows.address(slot) });
                    place.get().prefetch(values);
                }
            }
            drop(slab);
            let is_due =
                |own: &Range<usize>| own.end + AHEAD / 2 <= run.end || run.end == ids.len();
            while let Some((partition, own)) = unvisited.next_if(|(_, own)| is_due(own)) {
                visit(&slabs[*partition].read(), &ids[own.clone()], &places[own.clone()]);
            }
        }
        places.truncate(ids.len());
        Self { places, runs }
    }

    /// Starts loading what changing the `number`th run will touch, but for its places.
    pub(crate) fn prefetch_run(&self, number: usize, slabs: &[RwLock<Slab>]) {
        if let Some((partition, run)) = self.runs.get(number)
            && let Some(slab) = slabs[*partition].try_read()
        {
            slab.prefetch_chunks(run.len());
            let missing = self.places[run.clone()].iter().filter(|place| place.slot.is_none());
            slab.prefetch_free(missing.count());
        }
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
