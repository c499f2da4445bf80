//! Floats that can be cut up and sent without being copied.

use std::ops::{Deref, Range};

use bytes::Bytes;

/// Shared, unchanging floats, in a vector or a framework's tensor.
#[derive(Clone, Debug, Default)]
pub struct Floats(Bytes);

struct AsBytes<T>(T);

impl<T: AsRef<[f32]>> AsRef<[u8]> for AsBytes<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(self.0.as_ref())
    }
}

impl Floats {
    /// Keeps `owner` until the last part is dropped.
    pub fn new(owner: impl AsRef<[f32]> + Send + 'static) -> Self {
        Self(Bytes::from_owner(AsBytes(owner)))
    }

    /// Some of them, in the same memory.
    #[must_use]
    pub fn part(&self, range: Range<usize>) -> Self {
        Self(self.0.slice(range.start * size_of::<f32>()..range.end * size_of::<f32>()))
    }

    /// As they lie in memory.
    pub fn into_bytes(self) -> Bytes {
        self.0
    }
}

impl Deref for Floats {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        // Empty bytes may have any alignment.
        if self.0.is_empty() { &[] } else { bytemuck::cast_slice(&self.0) }
    }
}

/// A float at any address, as it lies in a buffer from the network.
pub type Unaligned = [u8; size_of::<f32>()];

/// `values`, for code that takes floats at any address.
#[inline]
pub fn unaligned(values: &[f32]) -> &[Unaligned] {
    bytemuck::cast_slice(values)
}

/// Whether none of `values` is NaN or infinite.
pub fn all_finite(values: &[f32]) -> bool {
    all_finite_unaligned(unaligned(values))
}

/// The same for floats at any address.
#[multiversion::multiversion(targets("x86_64+avx2"))]
pub fn all_finite_unaligned(values: &[Unaligned]) -> bool {
    let size = |&value| f32::from_ne_bytes(value).abs().to_bits();
    // A maximum has no early exit, so it vectorises.
    values.iter().fold(0, |most, value| size(value).max(most)) < f32::INFINITY.to_bits()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_value_that_is_not_finite_is_found_anywhere() {
        for bad in [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            for place in 0..70 {
                let mut values = vec![f32::MIN; 70];
                assert!(all_finite(&values));
                values[place] = bad;
                assert!(!all_finite(&Floats::new(values).part(place..70)));
            }
        }
        assert!(all_finite(&Floats::default()));
    }
}
