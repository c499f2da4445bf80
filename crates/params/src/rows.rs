//! A run of one partition's rows, as they are changed under its lock.

use gradhive_model::floats::Unaligned;

use crate::USAGE_VALUES;
use crate::bounds::touch;
use crate::kernel::Cells;
use crate::located::{AHEAD, Place};
use crate::slab::Slab;

/// Rows, each with the values that were given for it.
pub(crate) struct Rows<'a, V> {
    pub slab: &'a mut Slab,
    /// Of this run, and then of the later ones. An id that was not admitted has no slot.
    pub places: &'a [Place],
    pub values: &'a [V],
}

impl<V> Rows<'_, V> {
    /// Calls `edit` on each row of `stride` values, with its `given` values.
    #[inline(always)]
    pub(crate) fn each(self, (stride, given): (usize, usize), edit: impl Fn(&mut [f32], &[V])) {
        let mut rows = self.slab.view_mut(stride);
        let from = |ahead: usize| self.places.get(ahead..).unwrap_or_default().iter();
        let (mut later, mut sooner) = (from(AHEAD), from(AHEAD / 2));
        for (place, values) in self.places.iter().zip(self.values.chunks_exact(given)) {
            if let Some(later) = later.next() {
                later.prefetch(stride);
            }
            if let Some(sooner) = sooner.next() {
                sooner.prefetch_to_write(stride);
            }
            if let Some(slot) = place.slot {
                edit(rows.row_mut(slot), values);
            }
        }
    }
}

/// Rows whose values are their gradients in `step`.
pub(crate) struct Updated<'a> {
    pub rows: Rows<'a, Unaligned>,
    pub width: usize,
    pub step: u64,
}

impl Updated<'_> {
    #[inline(always)]
    fn each_of(
        self,
        width: usize,
        (parts, more): (usize, usize),
        apply: impl Fn(&mut [f32], &[Unaligned]),
    ) {
        self.rows.each(
            (parts * width + more + USAGE_VALUES, width),
            #[inline(always)]
            |row, gradient| {
                let (cell, usage) = row.split_at_mut(parts * width + more);
                apply(cell, gradient);
                touch(usage, self.step);
            },
        );
    }
}

impl Cells for Updated<'_> {
    const ARE_ROWS: bool = true;

    #[inline(always)]
    fn each(self, parts: (usize, usize), apply: impl Fn(&mut [f32], &[Unaligned])) {
        // The fewer instructions a row takes, the more rows' cache misses overlap.
        match self.width {
            16 => self.each_of(16, parts, apply),
            17 => self.each_of(17, parts, apply),
            width => self.each_of(width, parts, apply),
        }
    }
}
