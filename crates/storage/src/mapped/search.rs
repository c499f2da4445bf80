//! Finds ids in a sorted file, with a directory of one bit for each.
//!
//! Ids are hashes, and so evenly spread: an id's value says nearly where it is. A binary search would
//! miss the cache some twenty times in a large table, where this does so once or twice.

use gradhive_model::prefetch::prefetch;
use serde::{Deserialize, Serialize};

/// The mean number of ids in a bucket. A guess within one is off by about four.
const BUCKET_IDS: usize = 64;
/// How many ids' places are fetched ahead of the one that is sought.
const IDS_AHEAD: usize = 12;

/// All possible ids are cut into equal buckets. This holds where each begins in a file, and where the last ends.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Directory(#[serde(with = "gradhive_model::raw")] Vec<u64>);

/// Makes a [`Directory`] from a file's ids.
pub(super) struct DirectoryBuilder(Directory);

impl DirectoryBuilder {
    /// For so many `ids`.
    pub(super) fn new(ids: usize) -> Self {
        Self(Directory(vec![0; ids / BUCKET_IDS + 2]))
    }

    pub(super) fn add(&mut self, id: i64) {
        let bucket = self.0.bucket_of(id).0;
        self.0.0[bucket + 1] += 1;
    }

    pub(super) fn finish(mut self) -> Directory {
        let mut total = 0;
        for count in &mut self.0.0 {
            total += *count;
            *count = total;
        }
        self.0
    }
}

impl Directory {
    /// The bucket of `id`, and how far into that it is, in units of 2⁻⁶⁴.
    fn bucket_of(&self, id: i64) -> (usize, u64) {
        let scaled = u128::from(id.abs_diff(i64::MIN)) * (self.0.len() - 1) as u128;
        ((scaled >> 64) as usize, scaled as u64)
    }

    fn guess(&self, id: i64) -> usize {
        let (bucket, fraction) = self.bucket_of(id);
        let (start, len) = (self.0[bucket], self.0[bucket + 1] - self.0[bucket]);
        (start + ((u128::from(fraction) * u128::from(len)) >> 64) as u64) as usize
    }

    /// Calls `found` with the number of each `wanted` id that is in `sorted`, and its place there.
    /// `sorted` holds little-endian signed numbers.
    pub(super) fn find_all(
        &self,
        sorted: &[[u8; 8]],
        wanted: &[u64],
        mut found: impl FnMut(usize, usize),
    ) {
        let Some(last) = sorted.len().checked_sub(1) else { return };
        let guesses =
            Vec::from_iter(wanted.iter().map(|id| self.guess(id.cast_signed()).min(last)));
        // Only a prefetch sees these addresses, so they may lie outside the file.
        let fetch =
            |&guess: &usize| prefetch((sorted.as_ptr().addr() + 8 * guess).wrapping_sub(32), 64);
        guesses.iter().take(IDS_AHEAD).for_each(fetch);
        for (number, (&guess, &id)) in guesses.iter().zip(wanted).enumerate() {
            guesses.get(number + IDS_AHEAD).inspect(|later| fetch(later));
            find_near(sorted, guess, id.cast_signed()).inspect(|&place| found(number, place));
        }
    }
}

/// A plugin's transform may make any ids, so a `guess` may be far off. The window around it doubles
/// until it must hold the `id`.
fn find_near(sorted: &[[u8; 8]], guess: usize, id: i64) -> Option<usize> {
    let (id_at, last) = (|place: usize| i64::from_le_bytes(sorted[place]), sorted.len() - 1);
    let mut step = 4;
    let (mut low, mut high) = (guess.saturating_sub(step), last.min(guess + step));
    while low > 0 && id_at(low) > id {
        (high, low, step) = (low, low.saturating_sub(step), 2 * step);
    }
    while high < last && id_at(high) < id {
        (low, high, step) = (high, last.min(high + step), 2 * step);
    }
    let place = sorted[low..=high].binary_search_by_key(&id, |&own| i64::from_le_bytes(own));
    place.ok().map(|place| low + place)
}

#[cfg(test)]
mod tests {
    use gradhive_core::random::{Purpose, Rng};

    use super::*;

    #[test]
    fn ids_are_found_as_by_binary_search_however_they_are_spread() {
        for seed in 0..500 {
            let mut rng = Rng::new(seed, Purpose::Row, &[]);
            let (count, kinds) = (rng.below(3000) >> rng.below(12), 1 + rng.below(4));
            let mut draw = || match (seed as usize + rng.below(kinds)) % 4 {
                0 => rng.bits(),
                1 => rng.below(500) as u64,
                2 => (1u64 << 63).wrapping_add(rng.below(9) as u64).wrapping_sub(4),
                _ => rng.bits() >> rng.below(64),
            };
            let mut ids = Vec::from_iter((0..count).map(|_| draw().cast_signed()));
            ids.sort_unstable();
            ids.dedup();
            let present = ids.iter().map(|id| id.cast_unsigned());
            let wanted = Vec::from_iter(present.chain((0..200).map(|_| draw())));

            let (mut builder, mut found) =
                (DirectoryBuilder::new(ids.len()), vec![None; wanted.len()]);
            ids.iter().for_each(|&id| builder.add(id));
            let sorted = Vec::from_iter(ids.iter().map(|id| id.to_le_bytes()));
            builder
                .finish()
                .find_all(&sorted, &wanted, |number, place| found[number] = Some(place));
            let expected = wanted.iter().map(|id| ids.binary_search(&id.cast_signed()).ok());
            assert_eq!(found, Vec::from_iter(expected), "seed {seed}");
        }
    }
}
