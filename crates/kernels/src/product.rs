//! Matrix products, `left × right`.
//!
//! A panel of `right`, a few vectors wide, is copied to aligned memory that stays in the cache while
//! the rows of `left` pass by. Their sums stay in registers.

use std::ops::Range;

use crate::matrix::{Matrix, pieces};
use crate::operands::{Base, Product};
use crate::runs::{Run, runs};
use crate::simd::{Cpu, Routine, Simd};
use crate::tile::{Panel, Tile};

/// Skipping loads a vector for each multiplication, so it pays only below this share of nonzeros.
const SPARSE_BELOW: f32 = 0.6;
/// The rows of a panel for skipping: one for each bit of a mask, and all in the first cache.
const SPARSE_DEPTH: usize = 64;
/// The rows of `left` that may share each load from such a panel. Most of a trained layer's units are
/// nearly always on or off, so these have their zeros in nearly the same places.
const SHARING_ROWS: usize = 2;
/// The rows of a panel otherwise, which lies in the second cache.
const DENSE_DEPTH: usize = 512;
/// The rows of `left` that share each load from such a panel.
const DENSE_ROWS: usize = 6;

impl Product<'_> {
    pub(crate) fn compute(self, cpu: Cpu) {
        let skips_zeros = is_sparse(self.left);
        self.compute_by(cpu, skips_zeros);
    }

    fn compute_by(self, cpu: Cpu, skips_zeros: bool) {
        assert_eq!(self.left.columns, self.right.rows());
        assert_eq!(self.target.len(), self.left.rows() * self.right.columns);
        if skips_zeros { cpu.run(Sparse(self)) } else { cpu.run(Dense(self)) }
    }
}

/// By a sample of its rows.
fn is_sparse(matrix: Matrix) -> bool {
    let (mut nonzero, mut seen) = (0, 0);
    for row in matrix.values.chunks_exact(matrix.columns).step_by((matrix.rows() / 16) | 1) {
        nonzero += row.iter().map(|&value| u32::from(value != 0.0)).sum::<u32>() as usize;
        seen += row.len();
    }
    (nonzero as f32) < SPARSE_BELOW * seen as f32
}

/// Calls `$work::<_, N>` on panels of nearly equal widths `N`, up to `$most` vectors.
macro_rules! by_panels {
    ($work:ident($given:expr, $product:expr), $S:ty, $most:expr, [$($width:literal)*]) => {{
        let (columns, lanes) = ($product.right.columns, <$S>::LANES);
        let vectors = columns.div_ceil(lanes);
        let panels = vectors.div_ceil($most);
        for panel in 0..panels {
            let (start, end) = (panel * vectors / panels, (panel + 1) * vectors / panels);
            let own = start * lanes..columns.min(end * lanes);
            match end - start {
                $($width if $width <= $most => $work::<$S, $width>($given, &mut $product, own),)*
                _ => unreachable!("every width is listed"),
            }
        }
    }};
}

struct Sparse<'a>(Product<'a>);

impl Routine for Sparse<'_> {
    #[inline(always)]
    fn run<S: Simd>(mut self, simd: S) {
        // Once for all panels, and beforehand, since the end of a row's loop is never predicted.
        let masks = nonzeros(simd, self.0.left);
        by_panels!(sparse((simd, &masks), self.0), S, 9, [1 2 3 4 5 6 7 8 9]);
    }
}

#[inline(always)]
fn sparse<S: Simd, const N: usize>(
    (simd, masks): (S, &[u64]),
    product: &mut Product,
    columns: Range<usize>,
) {
    let (left, mut panel) = (product.left, Panel::<S, N>::new(simd, columns, SPARSE_DEPTH));
    let rows = left.rows();
    let shared = if simd.shares_loads() { rows - rows % SHARING_ROWS } else { 0 };
    for (piece, depths) in pieces(left.columns, SPARSE_DEPTH).enumerate() {
        panel.fill(product.right, depths);
        let masks = &masks[piece * rows..][..rows];
        for top in (0..shared / SHARING_ROWS).map(|tile| tile * SHARING_ROWS) {
            let any = masks[top..][..SHARING_ROWS].iter().fold(0, |any, mask| any | mask);
            sparse_tile::<S, N, SHARING_ROWS>(&panel, product, top, any);
        }
        for (top, &mask) in masks.iter().enumerate().skip(shared) {
            sparse_tile::<S, N, 1>(&panel, product, top, mask);
        }
    }
}

/// `ROWS` rows of the target, from `top`. `places` has a bit for some of the panel's rows.
#[inline(always)]
fn sparse_tile<S: Simd, const N: usize, const ROWS: usize>(
    panel: &Panel<S, N>,
    product: &mut Product,
    top: usize,
    mut places: u64,
) {
    let mut tile = Tile::<S, N, ROWS>::begin(panel, product, top);
    assert!(64 - places.leading_zeros() as usize <= panel.depth());
    while places != 0 {
        // SAFETY: the highest place was checked.
        unsafe { tile.add(panel, places.trailing_zeros() as usize) };
        places &= places - 1;
    }
    tile.end(panel, product, top);
}

/// For each piece of [`SPARSE_DEPTH`] columns, and within that each row: a bit for each nonzero.
#[inline(always)]
fn nonzeros<S: Simd>(simd: S, matrix: Matrix) -> Vec<u64> {
    let rows = matrix.rows();
    let mut masks = vec![0; rows * matrix.columns.div_ceil(SPARSE_DEPTH)];
    for row in 0..rows {
        let (whole, rest) = matrix.row(row).as_chunks::<SPARSE_DEPTH>();
        for (piece, values) in whole.iter().enumerate() {
            masks[piece * rows + row] = mask(simd, values);
        }
        if !rest.is_empty() {
            masks[whole.len() * rows + row] = mask(simd, rest);
        }
    }
    masks
}

#[inline(always)]
fn mask<S: Simd>(simd: S, values: &[f32]) -> u64 {
    let mut bits = 0;
    for (number, values) in values.chunks(S::LANES).enumerate() {
        bits |= simd.nonzero(simd.load(values)) << (number * S::LANES);
    }
    bits
}

struct Dense<'a>(Product<'a>);

impl Routine for Dense<'_> {
    #[inline(always)]
    fn run<S: Simd>(mut self, simd: S) {
        let runs = match self.0.base {
            // Each row has sums of its own from the start.
            Base::Target => vec![Run { rows: 0..self.0.left.rows(), shared: 0 }],
            _ => runs(self.0.left),
        };
        // The sums take 24 of AVX-512's 32 registers, or 12 of AVX2's 16.
        by_panels!(dense((simd, &runs), self.0), S, S::LANES / 4, [1 2 3 4]);
    }
}

#[inline(always)]
fn dense<S: Simd, const N: usize>(
    (simd, runs): (S, &[Run]),
    product: &mut Product,
    columns: Range<usize>,
) {
    let depth = product.left.columns;
    let mut panel = Panel::<S, N>::new(simd, columns, depth.min(DENSE_DEPTH));
    for depths in pieces(depth, DENSE_DEPTH) {
        panel.fill(product.right, depths.clone());
        for Run { rows, shared } in runs.iter().filter(|run| !run.rows.is_empty()) {
            let shared = shared.saturating_sub(depths.start).min(panel.depth());
            let mut first = Tile::<S, N, 1>::begin(&panel, product, rows.start);
            for place in 0..shared {
                // SAFETY: it is one of the panel's.
                unsafe { first.add(&panel, place) };
            }
            let (head_start, mut top) = ((&first, shared), rows.start);
            while top < rows.end {
                top += match rows.end - top {
                    DENSE_ROWS.. => {
                        dense_tile::<S, N, DENSE_ROWS>(&panel, product, top, head_start)
                    }
                    4.. => dense_tile::<S, N, 4>(&panel, product, top, head_start),
                    _ => dense_tile::<S, N, 1>(&panel, product, top, head_start),
                };
            }
        }
    }
}

/// Does `ROWS` rows of the target, from `top`, and returns their number. `first` has their sums over
/// the `shared` places.
#[inline(always)]
fn dense_tile<S: Simd, const N: usize, const ROWS: usize>(
    panel: &Panel<S, N>,
    product: &mut Product,
    top: usize,
    (first, shared): (&Tile<S, N, 1>, usize),
) -> usize {
    let mut tile = Tile::<S, N, ROWS>::begin(panel, product, top);
    if shared > 0 {
        tile.copy_sums(first);
    }
    for place in shared..panel.depth() {
        // SAFETY: it is one of the panel's.
        unsafe { tile.add(panel, place) };
    }
    tile.end(panel, product, top);
    ROWS
}

#[cfg(test)]
mod tests {
    use gradhive_core::random::{Purpose, Rng};

    use super::*;
    use crate::simd::portable::Portable;

    /// Of which about `zeros` in ten are zero.
    fn random(rng: &mut Rng, len: usize, zeros: usize) -> Vec<f32> {
        let mut value =
            || if rng.below(10) < zeros { 0.0 } else { rng.below(2001) as f32 / 7e2 - 1.4 };
        Vec::from_iter((0..len).map(|_| value()))
    }

    #[test]
    fn every_loop_and_instruction_set_gives_one_chain_of_fused_sums() {
        for seed in 0..400 {
            let mut rng = Rng::new(seed, Purpose::Minibatch, &[]);
            let deepest = if seed % 10 == 0 { 1100 } else { 140 };
            let [rows, depth, columns] =
                [if seed % 4 < 2 { 50 } else { 15 }, deepest, 320].map(|most| 1 + rng.below(most));
            let (zeros, relu) = (rng.below(11), rng.below(2) == 0);
            let mut left = random(&mut rng, rows * depth, zeros);
            let least_shared = rng.below(depth + 1);
            for row in (1..rows).filter(|_| seed % 4 < 2) {
                let shared =
                    if rng.below(15) == 0 { 0 } else { depth.min(least_shared + rng.below(20)) };
                left.copy_within((row - 1) * depth..(row - 1) * depth + shared, row * depth);
            }
            let [right, bias, held] =
                [depth * columns, columns, rows * columns].map(|len| random(&mut rng, len, 0));
            let base = [Base::Zeros, Base::Row(&bias), Base::Target][rng.below(3)];
            let expected = Vec::from_iter((0..rows * columns).map(|at| {
                let (row, column) = (at / columns, at % columns);
                let start = match base {
                    Base::Zeros => 0.0,
                    Base::Row(bias) => bias[column],
                    Base::Target => held[at],
                };
                let add = |sum: f32, k: usize| {
                    left[row * depth + k].mul_add(right[k * columns + column], sum)
                };
                let sum: f32 = (0..depth).fold(start, add);
                if relu { sum.max(0.0) } else { sum }
            }));
            let (left, right) = (Matrix::new(&left, depth), Matrix::new(&right, columns));
            let bits = |values: &[f32]| Vec::from_iter(values.iter().map(|value| value.to_bits()));
            let check = |way: String, compute: &dyn Fn(Product)| {
                let mut target = held.clone();
                compute(Product { left, right, base, relu, target: &mut target });
                assert!(bits(&target) == bits(&expected), "seed {seed}, {way}");
            };
            for (cpu, skips) in Cpu::variants().flat_map(|cpu| [(cpu, false), (cpu, true)]) {
                check(format!("{cpu:?}, skipping: {skips}"), &|product| {
                    product.compute_by(cpu, skips)
                });
            }
            let wide = Portable { shares_loads: seed % 3 == 0 };
            check(format!("{wide:?}"), &|product| Dense(product).run(wide));
            check(format!("{wide:?}, skipping"), &|product| Sparse(product).run(wide));
        }
    }

    #[test]
    fn a_transpose_of_any_shape_swaps_rows_and_columns() {
        let (Some(cpu), mut room) = (Cpu::detect(), crate::room::Room::new()) else { return };
        for (rows, columns) in (1..70).flat_map(|rows| (1..20).map(move |width| (rows, width))) {
            let values = Vec::from_iter((0..rows * columns).map(|at| at as f32));
            let found = cpu.transpose(Matrix::new(&values, columns), &mut room);
            let expected = (0..values.len()).map(|at| values[at % rows * columns + at / rows]);
            assert_eq!(found.values, Vec::from_iter(expected));
        }
    }
}
