//! What a [`Product`] has in hand: a panel of `right` in the cache, and a tile of sums in registers.

use std::ops::Range;

use crate::matrix::Matrix;
use crate::operands::{Base, Product};
use crate::simd::Simd;

/// Some rows of `right`, `N` vectors wide.
pub(crate) struct Panel<S: Simd, const N: usize> {
    simd: S,
    depths: Range<usize>,
    columns: Range<usize>,
    rows: Vec<[S::Vector; N]>,
}

impl<S: Simd, const N: usize> Panel<S, N> {
    #[inline(always)]
    pub(crate) fn new(simd: S, columns: Range<usize>, depth: usize) -> Self {
        Self { simd, depths: 0..0, columns, rows: Vec::with_capacity(depth) }
    }

    #[inline(always)]
    pub(crate) fn fill(&mut self, right: Matrix, depths: Range<usize>) {
        self.rows.clear();
        for depth in depths.clone() {
            let vectors = self.load(right.row(depth));
            self.rows.push(vectors);
        }
        self.depths = depths;
    }

    #[inline(always)]
    pub(crate) fn depth(&self) -> usize {
        self.rows.len()
    }

    /// Its columns of a whole `row`.
    #[inline(always)]
    fn load(&self, row: &[f32]) -> [S::Vector; N] {
        let (values, mut vectors) = (&row[self.columns.clone()], [self.simd.splat(0.0); N]);
        let (whole, last) = values.split_at((N - 1) * S::LANES);
        for (number, vector) in vectors[..N - 1].iter_mut().enumerate() {
            *vector = self.simd.load(&whole[number * S::LANES..]);
        }
        vectors[N - 1] = self.simd.load(last);
        vectors
    }

    /// The sums of a row of the target, before this panel.
    #[inline(always)]
    fn begin(&self, product: &Product, row: usize) -> [S::Vector; N] {
        let width = product.right.columns;
        match product.base {
            Base::Zeros if self.depths.start == 0 => [self.simd.splat(0.0); N],
            Base::Row(values) if self.depths.start == 0 => self.load(values),
            _ => self.load(&product.target[row * width..]),
        }
    }

    #[inline(always)]
    fn end(&self, product: &mut Product, row: usize, mut sums: [S::Vector; N]) {
        if product.relu && self.depths.end == product.left.columns {
            for sum in &mut sums {
                *sum = self.simd.relu(*sum);
            }
        }
        let values = &mut product.target[row * product.right.columns..][self.columns.clone()];
        let (whole, last) = values.split_at_mut((N - 1) * S::LANES);
        for (number, &sum) in sums[..N - 1].iter().enumerate() {
            self.simd.store(sum, &mut whole[number * S::LANES..]);
        }
        self.simd.store(sums[N - 1], last);
    }
}

/// The sums of a few rows of the target, while they are in registers.
pub(crate) struct Tile<'a, S: Simd, const N: usize, const ROWS: usize> {
    sums: [[S::Vector; N]; ROWS],
    /// Each as long as the panel.
    factors: [&'a [f32]; ROWS],
}

impl<'a, S: Simd, const N: usize, const ROWS: usize> Tile<'a, S, N, ROWS> {
    #[inline(always)]
    pub(crate) fn begin(panel: &Panel<S, N>, product: &Product<'a>, top: usize) -> Self {
        let (mut sums, mut factors) = ([[panel.simd.splat(0.0); N]; ROWS], [&[][..]; ROWS]);
        for row in 0..ROWS {
            sums[row] = panel.begin(product, top + row);
            factors[row] = &product.left.row(top + row)[panel.depths.start..][..panel.rows.len()];
        }
        Self { sums, factors }
    }

    /// Gives each row the sums of the `other` tile's one row.
    #[inline(always)]
    pub(crate) fn copy_sums(&mut self, other: &Tile<S, N, 1>) {
        self.sums = [other.sums[0]; ROWS];
    }

    /// # Safety
    /// `panel` is the one that it began with, and has a row at `place`.
    #[inline(always)]
    pub(crate) unsafe fn add(&mut self, panel: &Panel<S, N>, place: usize) {
        let simd = panel.simd;
        // SAFETY: the caller's promise.
        let vectors = unsafe { panel.rows.get_unchecked(place) };
        // SAFETY: they are as many as the panel's rows.
        let factor = |row: usize| unsafe { *self.factors[row].get_unchecked(place) };
        // The sums leave few registers, so the shorter side is held while the longer passes by.
        if N < ROWS {
            let vectors = *vectors;
            for (row, sums) in self.sums.iter_mut().enumerate() {
                let factor = simd.splat(factor(row));
                for (sum, values) in sums.iter_mut().zip(vectors) {
                    *sum = simd.mul_add(factor, values, *sum);
                }
            }
            return;
        }
        let mut factors = [simd.splat(0.0); ROWS];
        for (row, held) in factors.iter_mut().enumerate() {
            *held = simd.splat(factor(row));
        }
        for (number, &values) in vectors.iter().enumerate() {
            for (sums, factor) in self.sums.iter_mut().zip(factors) {
                sums[number] = simd.mul_add(factor, values, sums[number]);
            }
        }
    }

    #[inline(always)]
    pub(crate) fn end(self, panel: &Panel<S, N>, product: &mut Product, top: usize) {
        for row in 0..ROWS {
            panel.end(product, top + row, self.sums[row]);
        }
    }
}
