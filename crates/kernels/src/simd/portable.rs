//! Vectors as wide as AVX-512's, in plain Rust, so that the loops for it are tested on any CPU.

use super::Simd;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Portable {
    pub shares_loads: bool,
}

impl Simd for Portable {
    type Vector = [f32; 16];
    const LANES: usize = 16;

    fn shares_loads(self) -> bool {
        self.shares_loads
    }

    fn splat(self, value: f32) -> [f32; 16] {
        [value; 16]
    }

    fn mul_add(self, a: [f32; 16], b: [f32; 16], c: [f32; 16]) -> [f32; 16] {
        std::array::from_fn(|lane| a[lane].mul_add(b[lane], c[lane]))
    }

    fn relu(self, vector: [f32; 16]) -> [f32; 16] {
        vector.map(|value| if value < 0.0 { 0.0 } else { value })
    }

    fn nonzero(self, vector: [f32; 16]) -> u64 {
        vector.iter().rfold(0, |bits, &value| bits << 1 | u64::from(value != 0.0))
    }

    fn load(self, values: &[f32]) -> [f32; 16] {
        std::array::from_fn(|lane| values.get(lane).copied().unwrap_or(0.0))
    }

    fn store(self, vector: [f32; 16], values: &mut [f32]) {
        values.iter_mut().zip(vector).for_each(|(value, lane)| *value = lane);
    }
}
