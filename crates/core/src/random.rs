//! SplitMix64. The plan, partitions and first row values are defined by its exact output,
//! so it lives here rather than in a library that may change its streams.

const GOLDEN_GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;

/// Spreads every bit of `x` over the whole result.
#[inline]
pub fn mix(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// What a stream of random numbers is for, so that no two uses share one.
#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    /// An epoch's order of blocks.
    BlockOrder = 1,
    /// The order of records in a shuffle window.
    WindowOrder = 2,
    /// A row's first value.
    Row = 3,
    /// Dropout and other draws of one minibatch.
    Minibatch = 4,
    /// The first dense weights.
    Weights = 5,
    /// Draws of a model's transform hook.
    Transform = 6,
    /// Which records `--validation-split` holds out.
    Holdout = 7,
    /// The rounding of a minibatch's gradients under `--wire-precision int8`.
    Rounding = 8,
    /// The order of the records in a stream's segment.
    SegmentOrder = 9,
    /// The negatives of a sampled softmax.
    Negatives = 10,
    /// Which ids a feature's `dropout` hides.
    IdDropout = 11,
}

/// A seeded stream of random numbers.
#[derive(Clone, Debug)]
pub struct Rng(u64);

impl Rng {
    /// The stream of the job's `seed` for one purpose and one place.
    #[inline]
    pub fn new(seed: u64, purpose: Purpose, place: &[u64]) -> Self {
        let absorb = |state: u64, word: &u64| mix(state.wrapping_add(GOLDEN_GAMMA) ^ word);
        Self([seed, purpose as u64].iter().chain(place).fold(0, absorb))
    }

    /// The next 64 bits.
    #[inline]
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(GOLDEN_GAMMA);
        mix(self.0)
    }

    /// A number in `0..bound`.
    pub fn below(&mut self, bound: usize) -> usize {
        ((u128::from(self.bits()) * bound as u128) >> 64) as usize
    }

    /// A number in `[0, 1)`.
    #[inline]
    pub fn unit(&mut self) -> f32 {
        (self.bits() >> 40) as f32 / (1 << 24) as f32
    }

    /// The numbers `0..len` in random order.
    pub fn permutation(&mut self, len: usize) -> Vec<u32> {
        let mut order: Vec<u32> = (0..len as u32).collect();
        for last in (1..len).rev() {
            order.swap(last, self.below(last + 1));
        }
        order
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stream_is_splitmix64() {
        let mut rng = Rng(0);
        assert_eq!([rng.bits(), rng.bits()], [0xe220_a839_7b1d_cdaf, 0x6e78_9e6a_a1b9_65f4]);
    }
}
