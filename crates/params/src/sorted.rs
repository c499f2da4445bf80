//! The rows of some partitions in the order of their ids, as an export has them.

use std::ops::Range;

use gradhive_model::partition::partition_of;
use gradhive_model::prefetch::prefetch;
use parking_lot::{RwLock, RwLockReadGuard};

use crate::located::AHEAD;
use crate::slab::Slab;

/// It copies no row until it is asked for, and its partitions can't change while it lasts.
#[derive(Debug)]
pub struct SortedRows<'a> {
    slabs: Vec<RwLockReadGuard<'a, Slab>>,
    first_partition: usize,
    width: usize,
    /// Each id with its slot. Ids are signed, since that is how other frameworks read and search them.
    order: Vec<(i64, u32)>,
}

impl<'a> SortedRows<'a> {
    /// The memory that it takes for a row.
    pub const ROW_BYTES: usize = size_of::<(i64, u32)>();

    pub(crate) fn new(all: &'a [RwLock<Slab>], partitions: Range<usize>, width: usize) -> Self {
        let slabs = Vec::from_iter(all[partitions.clone()].iter().map(RwLock::read));
        let mut order = Vec::with_capacity(slabs.iter().map(|slab| slab.index().len()).sum());
        for slab in &slabs {
            order.extend(slab.index().iter().map(|(id, slot)| (id.cast_signed(), slot)));
        }
        order.sort_unstable_by_key(|&(id, _)| id);
        Self { slabs, first_partition: partitions.start, width, order }
    }

    /// Ascending.
    pub fn ids(&self) -> impl ExactSizeIterator<Item = i64> {
        self.order.iter().map(|&(id, _)| id)
    }

    /// The weights of each of [`Self::ids`].
    pub fn rows(&self) -> impl Iterator<Item = &[f32]> {
        let slab = |id: i64| &self.slabs[partition_of(id.cast_unsigned()) - self.first_partition];
        self.order.iter().enumerate().map(move |(at, &(id, slot))| {
            if let Some(&(id, slot)) = self.order.get(at + AHEAD) {
                prefetch(slab(id).view().address(slot), self.width.min(64) * size_of::<f32>());
            }
            &slab(id).row(slot)[..self.width]
        })
    }
}
