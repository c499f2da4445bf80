//! A run of one partition's rows, as they are changed under its lock.

use std::slice::ChunksExact;

use crate::USAGE_VALUES;
use crate::bounds::touch;
use crate::kernel::Cells;
use crate::located::Located;
use crate::slab::Slab;

/// Rows, each with the values that were given for it.
pub(crate) struct Rows<'a> {
    pub slab: &'a mut Slab,
    /// `None` for an id that was not admitted.
    pub slots: &'a [Option<u32>],
    pub values: ChunksExact<'a, f32>,
    /// Of all runs, in which this one begins at `first`.
    pub located: &'a Located,
    pub first: usize,
}

impl Rows<'_> {
    #[inline(always)]
    pub(crate) fn each(self, edit: impl Fn(&mut [f32], &[f32])) {
        for ((at, &slot), values) in (self.first..).zip(self.slots).zip(self.values) {
            self.located.prefetch_after(at, self.slab.stride());
            if let Some(slot) = slot {
                edit(self.slab.row_mut(slot), values);
            }
        }
    }
}

/// Rows whose values are their gradients in `step`.
pub(crate) struct Updated<'a> {
    pub rows: Rows<'a>,
    pub step: u64,
}

impl Cells for Updated<'_> {
    #[inline(always)]
    fn each(self, apply: impl Fn(&mut [f32], &[f32])) {
        self.rows.each(
            #[inline(always)]
            |row, gradient| {
                let (cell, usage) = row.split_at_mut(row.len() - USAGE_VALUES);
                apply(cell, gradient);
                touch(usage, self.step);
            },
        );
    }
}
