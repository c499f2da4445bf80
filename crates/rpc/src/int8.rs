//! Floats as 8-bit whole numbers, in blocks that share a scale.
//!
//! A block is one byte for its *step*, and then a signed byte for each value, which counts steps. The
//! step is a power of two, given as a float32's exponent, so that scaling by it is exact on any CPU.

use multiversion::multiversion;

/// Adding it to a small float leaves the nearest whole number in the low bits. A cast would saturate,
/// which doesn't vectorise.
const ROUNDER: f32 = 12_582_912.0;
/// 2^32 over the golden ratio. Its multiples spread evenly, so one draw serves a whole block.
const GOLDEN: u32 = 0x9e37_79b9;
const MANTISSA_BITS: u32 = 23;

/// How a block's values are rounded: each is moved by up to half a step, and then to the nearest one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Dither {
    first: u32,
    stride: u32,
}

impl Dither {
    /// Plain rounding.
    pub(crate) const NONE: Self = Self { first: 0, stride: 0 };

    /// Stochastic rounding: over many `draw`s, a value's mean is the value itself.
    #[inline]
    pub(crate) fn of(draw: u64) -> Self {
        Self { first: (draw >> 32) as u32, stride: GOLDEN }
    }

    /// In steps, from -0.5 to just under 0.5.
    #[inline(always)]
    fn at(self, place: usize) -> f32 {
        let bits = self.first.wrapping_add(self.stride.wrapping_mul(place as u32));
        (bits.cast_signed() >> 16) as f32 / 65_536.0
    }
}

/// The bytes that `values` values take, in blocks of `width`. The last block may be short.
fn encoded_len(values: usize, width: usize) -> usize {
    values + values.div_ceil(width)
}

/// The values in so many `bytes`.
pub(crate) fn decoded_len(bytes: usize, width: usize) -> usize {
    bytes - bytes.div_ceil(width + 1)
}

/// Encodes `values` in blocks of `width`. `dither` is given each block's number.
#[multiversion(targets("x86_64+avx2"))]
pub(crate) fn encode<D: Fn(usize) -> Dither>(values: &[f32], width: usize, dither: D) -> Vec<u8> {
    let mut bytes = vec![0; encoded_len(values.len(), width)];
    // With the commonest widths as constants, a block has no loop.
    match width {
        16 => encode_blocks(values, 16, dither, &mut bytes),
        17 => encode_blocks(values, 17, dither, &mut bytes),
        _ => encode_blocks(values, width, dither, &mut bytes),
    }
    bytes
}

#[inline(always)]
fn encode_blocks(values: &[f32], width: usize, dither: impl Fn(usize) -> Dither, out: &mut [u8]) {
    let (mut blocks, mut targets) = (values.chunks_exact(width), out.chunks_exact_mut(width + 1));
    for (number, (block, target)) in blocks.by_ref().zip(&mut targets).enumerate() {
        encode_block(block, dither(number), target);
    }
    if let short @ [_, ..] = blocks.remainder() {
        encode_block(short, dither(values.len() / width), targets.into_remainder());
    }
}

#[inline(always)]
fn encode_block(values: &[f32], dither: Dither, out: &mut [u8]) {
    let exponent = step_exponent(values);
    let steps_in_one = f32::from_bits(254u32.saturating_sub(exponent) << MANTISSA_BITS);
    out[0] = exponent as u8;
    for (place, (byte, value)) in out[1..].iter_mut().zip(values).enumerate() {
        *byte = (value * steps_in_one + dither.at(place) + ROUNDER).to_bits() as u8;
    }
}

/// The exponent of the smallest step of which the largest of `values` is under 127.
#[inline(always)]
fn step_exponent(values: &[f32]) -> u32 {
    let largest = values.iter().fold(0, |most, value| value.abs().to_bits().max(most));
    // An infinite step makes the whole block infinite or NaN, so a diverged model is still noticed.
    if largest >= f32::INFINITY.to_bits() {
        return 255;
    }
    // The last 64th of an exponent's range is 127 steps or more, so it is carried into the next.
    let exponent = (largest + (1 << (MANTISSA_BITS - 6))) >> MANTISSA_BITS;
    exponent.saturating_sub(6).max(1)
}

/// The values of blocks of `width`.
#[multiversion(targets("x86_64+avx2"))]
pub(crate) fn decode(bytes: &[u8], width: usize) -> Vec<f32> {
    let mut values = vec![0.0; decoded_len(bytes.len(), width)];
    match width {
        16 => decode_blocks(bytes, 16, &mut values),
        17 => decode_blocks(bytes, 17, &mut values),
        _ => decode_blocks(bytes, width, &mut values),
    }
    values
}

#[inline(always)]
fn decode_blocks(bytes: &[u8], width: usize, out: &mut [f32]) {
    let (mut blocks, mut targets) = (bytes.chunks_exact(width + 1), out.chunks_exact_mut(width));
    for (block, target) in blocks.by_ref().zip(&mut targets) {
        decode_block(block, target);
    }
    if let short @ [_, ..] = blocks.remainder() {
        decode_block(short, targets.into_remainder());
    }
}

#[inline(always)]
fn decode_block(block: &[u8], out: &mut [f32]) {
    let step = f32::from_bits(u32::from(block[0]) << MANTISSA_BITS);
    for (value, &steps) in out.iter_mut().zip(&block[1..]) {
        *value = f32::from(steps.cast_signed()) * step;
    }
}

#[cfg(test)]
mod tests {
    use gradhive_core::random::{Purpose, Rng, mix};

    use super::*;

    fn largest(block: &[f32]) -> f32 {
        block.iter().fold(0.0, |most, value| value.abs().max(most))
    }

    #[test]
    fn a_value_moves_by_less_than_a_63rd_of_its_blocks_largest_and_zero_stays_zero() {
        for seed in 0..3000 {
            let mut rng = Rng::new(seed, Purpose::Rounding, &[]);
            let (width, scale) = (1 + rng.below(20), 2f32.powi(rng.below(220) as i32 - 110));
            let len = rng.below(70);
            let value = |_| [0.0, 1.0, 0.999_999, 2.0 * rng.unit() - 1.0][rng.below(9).min(3)];
            let values = Vec::from_iter((0..len).map(value).map(|value| value * scale));
            let random = encode(&values, width, |block| Dither::of(mix(seed + block as u64)));
            for (bytes, parts) in
                [(encode(&values, width, |_| Dither::NONE), 126.0), (random, 63.0)]
            {
                let found = decode(&bytes, width);
                assert_eq!(found.len(), len);
                for (sent, found) in values.chunks(width).zip(found.chunks(width)) {
                    for (value, found) in sent.iter().zip(found) {
                        assert!((value - found).abs() <= largest(sent) / parts, "seed {seed}");
                        assert!(*value != 0.0 || *found == 0.0, "seed {seed}");
                    }
                }
            }
        }
    }

    #[test]
    fn a_value_far_below_one_step_is_right_on_average() {
        const DRAWS: usize = 100_000;
        let block = [1.0, 0.001, -0.0004, 0.3333];
        let bytes =
            encode(&block.repeat(DRAWS), block.len(), |number| Dither::of(mix(number as u64)));
        let found = decode(&bytes, block.len());
        for (place, value) in block.into_iter().enumerate() {
            let draws = found.iter().skip(place).step_by(block.len());
            let mean = draws.map(|&value| f64::from(value)).sum::<f64>() / DRAWS as f64;
            assert!((mean - f64::from(value)).abs() < 6e-5, "{value} came to {mean}");
        }
    }

    #[test]
    fn what_is_not_finite_stays_so() {
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            let found = decode(&encode(&[1.0, bad, 2.0, 3.0], 2, |_| Dither::NONE), 2);
            assert!(!found[1].is_finite() && found[2..] == [2.0, 3.0]);
        }
    }
}
