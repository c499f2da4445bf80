//! A convolution with no padding, 2×2 max pooling and ReLU, with channels last in memory.
//!
//! It is a linear layer over patches of the images, which are copied out a few pools at a time.
//! Only one place of a pool has a gradient, so the backward pass skips at least three products in four.

use multiversion::multiversion;

use crate::linear::{Gradients, Linear, RECORDS, Sums};
use crate::matrix::{Matrix, pieces};
use crate::operands::{Base, Product};
use crate::room::Room;

const PLACES: usize = 4;
const POOLS: usize = RECORDS / PLACES;
/// In place of the winner of a pool whose output ReLU has zeroed.
const NO_WINNER: u8 = PLACES as u8;

/// Each size is a height and a width. An image is larger than a filter in both.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct ConvShape {
    pub image: [usize; 2],
    pub filter: [usize; 2],
    pub channels: usize,
}

impl ConvShape {
    /// The output's height and width.
    pub fn pooled(self) -> [usize; 2] {
        [0, 1].map(|axis| (self.image[axis] - self.filter[axis]).div_ceil(2))
    }

    /// The values in one row of a filter.
    fn run_len(self) -> usize {
        self.filter[1] * self.channels
    }

    /// Where each pool begins, in images of so many `values`.
    fn corners(self, values: usize) -> Vec<usize> {
        let ([rows, columns], row_len) = (self.pooled(), self.image[1] * self.channels);
        let mut corners = Vec::with_capacity(values / (PLACES * self.channels));
        for image in (0..values).step_by(self.image[0] * row_len) {
            for row in (0..rows).map(|row| image + 2 * row * row_len) {
                corners.extend((0..columns).map(|column| row + 2 * column * self.channels));
            }
        }
        corners
    }

    /// Where each run of a pool's patches begins, from its corner.
    fn runs(self) -> Vec<usize> {
        let ([height, _], width) = (self.filter, self.image[1]);
        let start = |place: usize, row| ((place / 2 + row) * width + place % 2) * self.channels;
        (0..PLACES * height).map(|run| start(run / height, run % height)).collect()
    }
}

/// The layer. Its weight is `[filters, height × width × channels]`.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct PooledConv<'a> {
    pub shape: ConvShape,
    pub linear: Linear<'a>,
}

impl PooledConv<'_> {
    /// Sets `outputs`, and returns which place of its pool gave each.
    pub fn forward(self, pixels: &[f32], bias: &[f32], outputs: &mut [f32]) -> Vec<u8> {
        let (Linear { cpu, weight }, filters) = (self.linear, bias.len());
        let (corners, mut patches) = (self.shape.corners(pixels.len()), Patches::new(self.shape));
        assert_eq!(outputs.len(), corners.len() * filters);
        let (mut room, mut sums, mut winners) = (Room::new(), Room::new(), vec![0; outputs.len()]);
        let right = cpu.transpose(weight, &mut room);
        for pools in pieces(corners.len(), POOLS) {
            let own = pools.start * filters..pools.end * filters;
            let sums = sums.take(own.len() * PLACES);
            let (left, base) = (patches.read(pixels, &corners[pools]), Base::Row(bias));
            Product { left, right, base, relu: false, target: sums }.compute(cpu);
            pool(filters, sums, &mut outputs[own.clone()], &mut winners[own]);
        }
        winners
    }

    /// From the forward pass's `pixels` and `winners`, and the `slopes` of the loss at its outputs.
    pub fn backward(self, pixels: &[f32], winners: &[u8], slopes: &[f32], into: Gradients) {
        let (filters, mut of_pixels) = (into.bias.len(), into.inputs);
        let (corners, mut patches) = (self.shape.corners(pixels.len()), Patches::new(self.shape));
        assert_eq!([winners.len(), slopes.len()], [corners.len() * filters; 2]);
        let mut sums = Sums::new(self.linear, into.weight, into.bias);
        let (mut shares, mut of_patches) = (Room::new(), Room::new());
        of_pixels.iter_mut().for_each(|all| all.fill(0.0));
        for pools in pieces(corners.len(), POOLS) {
            let (own, corners) = (pools.start * filters..pools.end * filters, &corners[pools]);
            let shares = shares.take(own.len() * PLACES);
            share(filters, &slopes[own.clone()], &winners[own], shares);
            let inputs = patches.read(pixels, corners);
            let Some(of_pixels) = &mut of_pixels else {
                sums.add(inputs, shares, None);
                continue;
            };
            let of_patches = of_patches.take(inputs.values.len());
            sums.add(inputs, shares, Some(of_patches));
            add_back(&patches, of_patches, corners, of_pixels);
        }
    }
}

/// What the filters meet at each place of some pools.
struct Patches {
    shape: ConvShape,
    runs: Vec<usize>,
    room: Room,
}

impl Patches {
    fn new(shape: ConvShape) -> Self {
        Self { shape, runs: shape.runs(), room: Room::new() }
    }

    fn read(&mut self, pixels: &[f32], corners: &[usize]) -> Matrix<'_> {
        let len = self.shape.run_len();
        let values = self.room.take(corners.len() * self.runs.len() * len);
        // A first layer's runs are too short to be worth a call to `memcpy`.
        match len {
            3 => copy_runs((&self.runs, 3), pixels, corners, values),
            9 => copy_runs((&self.runs, 9), pixels, corners, values),
            _ => copy_runs((&self.runs, len), pixels, corners, values),
        }
        Matrix::new(values, self.shape.filter[0] * len)
    }
}

#[inline(always)]
fn copy_runs((runs, len): (&[usize], usize), pixels: &[f32], corners: &[usize], out: &mut [f32]) {
    for (pool, corner) in out.chunks_exact_mut(runs.len() * len).zip(corners) {
        for (run, start) in pool.chunks_exact_mut(len).zip(runs) {
            run.copy_from_slice(&pixels[corner + start..][..len]);
        }
    }
}

/// Adds the gradients of patches to those of their pixels.
#[multiversion(targets("x86_64+avx2"))]
fn add_back(patches: &Patches, of_patches: &[f32], corners: &[usize], of_pixels: &mut [f32]) {
    let len = patches.shape.run_len();
    for (pool, corner) in of_patches.chunks_exact(patches.runs.len() * len).zip(corners) {
        for (run, start) in pool.chunks_exact(len).zip(&patches.runs) {
            let sums = &mut of_pixels[corner + start..][..len];
            sums.iter_mut().zip(run).for_each(|(sum, value)| *sum += value);
        }
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn pool(filters: usize, sums: &[f32], outputs: &mut [f32], winners: &mut [u8]) {
    /// The filters that are pooled together.
    const LANES: usize = 16;
    let results = outputs.chunks_exact_mut(filters).zip(winners.chunks_exact_mut(filters));
    for (sums, (outputs, winners)) in sums.chunks_exact(PLACES * filters).zip(results) {
        let whole = filters - filters % LANES;
        for first in (0..whole).step_by(LANES) {
            let (output, winner) = largest::<LANES>(&sums[first..], filters);
            outputs[first..][..LANES].copy_from_slice(&output);
            winners[first..][..LANES].copy_from_slice(&winner);
        }
        for filter in whole..filters {
            ([outputs[filter]], [winners[filter]]) = largest(&sums[filter..], filters);
        }
    }
}

/// Over places that are `stride` apart. As in libtorch, the first of equals wins, and a NaN stays.
#[inline(always)]
fn largest<const N: usize>(sums: &[f32], stride: usize) -> ([f32; N], [u8; N]) {
    let (mut best, mut at) = ([0.0; N], [u32::from(NO_WINNER); N]);
    for place in 0..PLACES {
        let sums = &sums[place * stride..][..N];
        for lane in 0..N {
            let wins = (sums[lane] > best[lane]) | sums[lane].is_nan();
            best[lane] = if wins { sums[lane] } else { best[lane] };
            at[lane] = if wins { place as u32 } else { at[lane] };
        }
    }
    (best, std::array::from_fn(|lane| at[lane] as u8))
}

/// Gives each slope to the place that won its pool, and zeros to the others.
#[multiversion(targets("x86_64+avx2"))]
fn share(filters: usize, slopes: &[f32], winners: &[u8], shares: &mut [f32]) {
    let pools = slopes.chunks_exact(filters).zip(winners.chunks_exact(filters));
    for (shares, (slopes, winners)) in shares.chunks_exact_mut(PLACES * filters).zip(pools) {
        for (place, shares) in (0..).zip(shares.chunks_exact_mut(filters)) {
            for ((share, slope), &winner) in shares.iter_mut().zip(slopes).zip(winners) {
                let mask = u32::from(winner == place).wrapping_neg();
                *share = f32::from_bits(slope.to_bits() & mask);
            }
        }
    }
}
