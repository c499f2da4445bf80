//! Which of a pull's rows a reply carries.

use std::ops::Range;

use bytes::Bytes;

/// A bit for each id of a pull, the lowest bit of a byte first.
#[derive(Clone, Debug, Default)]
pub struct Selection(pub Bytes);

impl Selection {
    /// Selects each place that is true.
    pub fn of(chosen: &[bool]) -> Self {
        let byte = |bits: &[bool]| bits.iter().rfold(0, |byte, &bit| byte << 1 | u8::from(bit));
        Self(chosen.chunks(8).map(byte).collect())
    }

    /// Whether it has a bit for each of so many ids.
    pub fn fits(&self, ids: usize) -> bool {
        self.0.len() == ids.div_ceil(8)
    }

    /// The selected places in `range`, counted from its start.
    pub fn within(&self, range: Range<usize>) -> Vec<usize> {
        let (bits, mut places, mut count) = (&self.0[..], vec![0; range.len()], 0);
        // With no branch, since nothing predicts the bits.
        for (place, at) in range.enumerate() {
            places[count] = place;
            count += usize::from(bits[at / 8] >> (at % 8) & 1);
        }
        places.truncate(count);
        places
    }

    /// The places that are in either.
    #[must_use]
    pub fn union(&self, other: &Self) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(own, other)| own | other).collect())
    }

    /// How many are selected.
    pub fn count(&self) -> usize {
        self.0.iter().map(|byte| byte.count_ones() as usize).sum()
    }
}

#[cfg(test)]
mod tests {
    use gradhive_core::random::{Purpose, Rng};

    use super::*;

    #[test]
    fn any_range_gives_the_places_that_were_chosen() {
        for seed in 0..500 {
            let mut rng = Rng::new(seed, Purpose::Row, &[]);
            let len = rng.below(40);
            let chosen = Vec::from_iter((0..len).map(|_| rng.below(3) == 0));
            let (selection, end) = (Selection::of(&chosen), rng.below(len + 1));
            let start = rng.below(end + 1);
            let expected = (0..end - start).filter(|place| chosen[start + place]);
            assert!(selection.fits(len) && selection.within(start..end).into_iter().eq(expected));
            assert_eq!(selection.count(), chosen.iter().filter(|&&bit| bit).count());
        }
    }
}
