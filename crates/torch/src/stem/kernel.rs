//! The loops of a first layer: a 3×3 convolution, 2×2 max pooling, a bias and ReLU.
//!
//! Channels are last in memory. No fused multiply-add is used, so every CPU gives the same bits.
//! There is no AVX-512 version, since the compiler then uses gathers, which are many times slower.

use multiversion::multiversion;

/// The filters that are computed together.
pub(super) const LANES: usize = 16;
type Lanes = [f32; LANES];
/// In place of the winner of a pool whose output ReLU has zeroed.
const NO_WINNER: u8 = 4;
/// The pools whose gradients are added up in registers, from the first cache.
const RUN: usize = 32;

/// The shape of one image.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub height: usize,
    pub width: usize,
    pub channels: usize,
}

impl Shape {
    /// The output's height and width.
    pub(super) fn pooled(self) -> [usize; 2] {
        [self.height, self.width].map(|size| (size - 2) / 2)
    }

    /// Where each of a filter's weights meets the image, from the filter's corner.
    fn taps(self) -> Vec<usize> {
        let place = |tap: usize| (tap / 3 % 3 * self.width + tap % 3) * self.channels + tap / 9;
        (0..9 * self.channels).map(place).collect()
    }

    /// Where each pool of `values` begins.
    fn corners(self, values: usize) -> impl Iterator<Item = usize> {
        let ([rows, columns], row_len) = (self.pooled(), self.width * self.channels);
        let images = (0..values).step_by(self.height * row_len);
        let rows =
            images.flat_map(move |image| (0..rows).map(move |row| image + 2 * row * row_len));
        rows.flat_map(move |row| (0..columns).map(move |column| row + 2 * column * self.channels))
    }

    /// For each tap, the pixel that it meets at each of a pool's four places.
    #[inline(always)]
    fn read(self, pixels: &[f32], taps: &[usize], patch: &mut [[f32; 4]]) {
        let (right, down) = (self.channels, self.width * self.channels);
        for (four, &tap) in patch.iter_mut().zip(taps) {
            *four = [tap, tap + right, tap + down, tap + down + right].map(|place| pixels[place]);
        }
    }
}

/// Sets `outputs`, and returns which place of its pool gave each.
#[multiversion(targets("x86_64+avx2"))]
pub(super) fn forward(
    shape: Shape,
    pixels: &[f32],
    weights: &[f32],
    biases: &[f32],
    outputs: &mut [f32],
) -> Vec<[u8; LANES]> {
    let taps = shape.taps();
    let mut blocks = vec![[0.0; LANES]; weights.len() / LANES];
    for (filter, own) in weights.chunks_exact(taps.len()).enumerate() {
        for (tap, &weight) in own.iter().enumerate() {
            blocks[filter / LANES * taps.len() + tap][filter % LANES] = weight;
        }
    }
    let mut winners = vec![[0; LANES]; outputs.len() / LANES];
    let mut results = outputs.as_chunks_mut::<LANES>().0.iter_mut().zip(&mut winners);
    let mut patch = vec![[0.0; 4]; taps.len()];
    for corner in shape.corners(pixels.len()) {
        shape.read(&pixels[corner..], &taps, &mut patch);
        for (block, bias) in blocks.chunks_exact(taps.len()).zip(biases.as_chunks::<LANES>().0) {
            let (output, winner) = results.next().expect("there is room for every pool");
            let mut sums = [[0.0; LANES]; 4];
            for (weights, four) in block.iter().zip(&patch) {
                for place in 0..4 {
                    sums[place] = add_product(sums[place], *weights, four[place]);
                }
            }
            pool(&sums, bias, output, winner);
        }
    }
    winners
}

#[inline(always)]
fn add_product(mut sums: Lanes, factors: Lanes, pixel: f32) -> Lanes {
    for lane in 0..LANES {
        sums[lane] += factors[lane] * pixel;
    }
    sums
}

/// As in libtorch, the first of equals wins, and a NaN stays.
#[inline(always)]
fn pool(sums: &[Lanes; 4], bias: &Lanes, output: &mut Lanes, winner: &mut [u8; LANES]) {
    for lane in 0..LANES {
        let (mut best, mut at) = (sums[0][lane], 0_u32);
        for (place, sums) in (1..).zip(&sums[1..]) {
            let wins = (sums[lane] > best) | sums[lane].is_nan();
            (best, at) = if wins { (sums[lane], place) } else { (best, at) };
        }
        let value = best + bias[lane];
        (output[lane], winner[lane]) =
            if value <= 0.0 { (0.0, NO_WINNER) } else { (value, at as u8) };
    }
}

/// The gradients of the weights and of the biases of so many `filters`, from those of the outputs.
#[multiversion(targets("x86_64+avx2"))]
pub(super) fn backward(
    shape: Shape,
    pixels: &[f32],
    filters: usize,
    winners: &[[u8; LANES]],
    gradients: &[f32],
) -> [Vec<f32>; 2] {
    let (taps, blocks) = (shape.taps(), filters / LANES);
    // A bias is the weight of one more tap, at which every pixel is 1.
    let stride = taps.len() + 1;
    let mut totals = vec![[0.0; LANES]; blocks * stride];
    let mut patches = vec![[1.0; 4]; RUN * stride];
    let mut shares = [[[0.0; LANES]; 4]; RUN];
    let mut corners = shape.corners(pixels.len());
    let gradients = gradients.as_chunks::<LANES>().0.chunks(RUN * blocks);
    for (gradients, winners) in gradients.zip(winners.chunks(RUN * blocks)) {
        for (patch, corner) in patches.chunks_exact_mut(stride).zip(&mut corners) {
            shape.read(&pixels[corner..], &taps, patch);
        }
        let shares = &mut shares[..gradients.len() / blocks];
        for (block, totals) in totals.chunks_exact_mut(stride).enumerate() {
            for (pool, shares) in shares.iter_mut().enumerate() {
                share(&gradients[pool * blocks + block], &winners[pool * blocks + block], shares);
            }
            for (tap, total) in totals.iter_mut().enumerate() {
                let mut sums = [[0.0; LANES]; 4];
                for (pool, shares) in shares.iter().enumerate() {
                    let four = patches[pool * stride + tap];
                    for place in 0..4 {
                        sums[place] = add_product(sums[place], shares[place], four[place]);
                    }
                }
                add_places(&sums, total);
            }
        }
    }
    let total = |filter: usize, tap: usize| totals[filter / LANES * stride + tap][filter % LANES];
    let weights = (0..filters * taps.len()).map(|at| total(at / taps.len(), at % taps.len()));
    [weights.collect(), (0..filters).map(|filter| total(filter, taps.len())).collect()]
}

/// Gives each gradient to the place that won its pool.
#[inline(always)]
fn share(gradient: &Lanes, winner: &[u8; LANES], shares: &mut [Lanes; 4]) {
    for (place, share) in (0..4).zip(shares) {
        for lane in 0..LANES {
            let mask = u32::from(winner[lane] == place).wrapping_neg();
            share[lane] = f32::from_bits(gradient[lane].to_bits() & mask);
        }
    }
}

#[inline(always)]
fn add_places(sums: &[Lanes; 4], total: &mut Lanes) {
    for lane in 0..LANES {
        total[lane] += (sums[0][lane] + sums[1][lane]) + (sums[2][lane] + sums[3][lane]);
    }
}
