//! Where some rows are. A table is far larger than the cache, so each row is found and prefetched
//! well before it is touched, and a push uses what its pull found.

use std::collections::VecDeque;
use std::ops::Range;

use gradhive_core::random::mix;
use gradhive_model::partition::{partition_of, partition_of_mixed};
use gradhive_model::prefetch::{prefetch, prefetch_to_write};
use parking_lot::RwLock;

use crate::locks::Locks;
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

    /// The same for a row that is about to change.
    #[inline(always)]
    pub(crate) fn prefetch_to_write(self, values: usize) {
        prefetch_to_write(self.address, values.min(PREFETCHED_VALUES) * size_of::<f32>());
    }
}

impl Located {
    /// Finds each of `ids` in turn, and gives `visit` the first `values` of its row, if it has one.
    ///
    /// One loop prefetches an id's line of the index, searches for an earlier id and visits a still
    /// earlier one. So each waits for memory while the others work.
    #[inline(always)]
    pub(crate) fn new(
        ids: &[u64],
        slabs: &[RwLock<Slab>],
        values: usize,
        mut visit: impl FnMut(usize, Option<&[f32]>),
    ) -> Self {
        let row = |Place { slot, address }| {
            let start = std::ptr::with_exposed_provenance(address);
            // SAFETY: with a slot, that is a row of at least `values`. Its slab has been locked since
            // it was found, and stays so until all of its run is visited.
            slot.map(|_| unsafe { std::slice::from_raw_parts(start, values) })
        };
        // The last ids prefetch something harmless, and so need no test of their own.
        let mut places =
            vec![Place { slot: None, address: ids.as_ptr().addr() }; ids.len() + AHEAD];
        let mut runs = Vec::with_capacity(ids.len().min(slabs.len()));
        let mut locks = Locks::new(slabs);
        for number in 0.. {
            while let start = runs.last().map_or(0, end_of)
                && start < ids.len()
                && runs.get(number).is_none_or(|run| start < end_of(run) + AHEAD)
            {
                let partition = partition_of(ids[start]);
                let len =
                    aim(&ids[start..], (partition, locks.take(partition)), &mut places[start..]);
                runs.push((partition, start..start + len));
            }
            let Some((_, run)) = runs.get(number) else { break };
            if number == 0 {
                places[..AHEAD].iter().for_each(|place| place.prefetch(1));
            }
            let slab = locks.of_run(number);
            assert!(values <= slab.stride());
            let (finder, rows) = (slab.index().finder(), slab.view());
            let (ids, places) = (&ids[..run.end], &mut places[..run.end + AHEAD]);
            for at in run.start..ids.len() {
                prefetch(places[at + AHEAD].address, 1);
                if let Some(slot) = finder.find_from(places[at].address, ids[at]) {
                    places[at] = Place { slot: Some(slot), address: rows.address(slot) };
                    places[at].prefetch(values);
                }
                if let Some(earlier) = at.checked_sub(AHEAD) {
                    visit(earlier, row(places[earlier]));
                }
            }
            locks.release_while(|earlier| end_of(&runs[earlier]) + AHEAD <= run.end);
        }
        for (at, &place) in
            places[..ids.len()].iter().enumerate().skip(ids.len().saturating_sub(AHEAD))
        {
            visit(at, row(place));
        }
        drop(locks);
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

fn end_of((_, run): &(usize, Range<usize>)) -> usize {
    run.end
}

/// Points `places` at the index, for as many of the first `ids` as are in `partition`. Gives that count.
#[inline(always)]
fn aim(ids: &[u64], (partition, slab): (usize, &Slab), places: &mut [Place]) -> usize {
    let finder = slab.index().finder();
    let hashes = ids.iter().map(|&id| mix(id));
    let own = hashes.take_while(|&hash| partition_of_mixed(hash) == partition);
    let len = own.zip(places).map(|(hash, place)| place.address = finder.address(hash)).count();
    slab.prefetch_chunks(len);
    len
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
