//! Where some rows are. A table is far larger than the cache, so each row is found and prefetched
//! well before it is touched, and a push uses what its pull found.

use std::collections::VecDeque;
use std::ops::Range;

use gradhive_model::internal::{partition_of, prefetch};
use parking_lot::RwLock;

use crate::slab::Slab;

/// Lines are asked for this many ids ahead of the one in hand, so that its work hides their misses.
const AHEAD: usize = 32;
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
    /// Starts loading the first `values` of its row.
    #[inline(always)]
    fn prefetch(self, values: usize) {
        if self.slot.is_some() && values > 0 {
            prefetch(self.address, values.min(PREFETCHED_VALUES) * size_of::<f32>());
        }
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
        let mut runs = Vec::with_capacity(ids.len().min(slabs.len()));
        // Until an id is looked up, its address is that of its line of the index.
        let mut places = Vec::with_capacity(ids.len());
        while let Some(&first) = ids.get(places.len()) {
            let (partition, start) = (partition_of(first), places.len());
            let slab = slabs[partition].read();
            let run = ids[start..].iter().take_while(|&&id| partition_of(id) == partition);
            places.extend(run.map(|&id| Place { slot: None, address: slab.index().address(id) }));
            slab.prefetch_chunks(places.len() - start);
            runs.push((partition, start..places.len()));
        }
        places.iter().take(AHEAD).for_each(|place| prefetch(place.address, 1));
        let mut unvisited = runs.iter().peekable();
        for (partition, run) in &runs {
            let slab = slabs[*partition].read();
            for at in run.clone() {
                places.get(at + AHEAD).inspect(|later| prefetch(later.address, 1));
                let slot = slab.index().find(ids[at]);
                if let Some(slot) = slot {
                    places[at] =
                        Place { slot: Some(slot), address: slab.row(slot).as_ptr().addr() };
                    places[at].prefetch(values);
                }
            }
            drop(slab);
            let is_due =
                |own: &Range<usize>| own.end + AHEAD / 2 <= run.end || run.end == ids.len();
            while let Some((partition, own)) = unvisited.next_if(|(_, own)| is_due(own)) {
                visit(&slabs[*partition].read(), &ids[own.clone()], &places[own.clone()]);
            }
        }
        Self { places, runs }
    }

    /// Starts loading what changing the `number`th run will touch, but for the rows that it has.
    pub(crate) fn prefetch_run(&self, number: usize, slabs: &[RwLock<Slab>]) {
        if let Some((partition, run)) = self.runs.get(number)
            && let Some(slab) = slabs[*partition].try_read()
        {
            slab.prefetch_chunks(run.len());
            let missing = self.places[run.clone()].iter().filter(|place| place.slot.is_none());
            slab.prefetch_free(missing.inspect(|place| prefetch(place.address, 1)).count());
        }
    }

    /// Starts loading the first `values` of the rows that no [`Self::prefetch_after`] reaches.
    pub(crate) fn prefetch_first(&self, values: usize) {
        self.places.iter().take(AHEAD).for_each(|place| place.prefetch(values));
    }

    /// The same for a row that comes some way after the one `at` hand.
    #[inline(always)]
    pub(crate) fn prefetch_after(&self, at: usize, values: usize) {
        if let Some(place) = self.places.get(at + AHEAD) {
            place.prefetch(values);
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
