//! Finds ids in a sorted file, with no index.
//!
//! Ids are hashes, and so evenly spread: an id's value says nearly where it is. A binary search would
//! miss the cache some twenty times in a large table, where this does so three or four times.

/// Each round of interpolation takes about the square root of the error.
const ROUNDS: usize = 3;

/// Calls `found` with the number of each `wanted` id that is in `sorted`, and its place there.
/// `sorted` holds little-endian signed numbers.
pub(super) fn find_all(sorted: &[[u8; 8]], wanted: &[u64], mut found: impl FnMut(usize, usize)) {
    let Some(last) = sorted.len().checked_sub(1) else { return };
    let id_at = |place: usize| i64::from_le_bytes(sorted[place]);
    let density = last as f64 / (id_at(last) as f64 - id_at(0) as f64).max(1.0);
    let mut places = vec![0; wanted.len()];
    // A round goes through all the ids, so that their cache misses overlap.
    for _ in 0..=ROUNDS {
        for (place, &id) in places.iter_mut().zip(wanted) {
            let distance = (id.cast_signed() as f64 - id_at(*place) as f64) * density;
            *place = (*place as i64).saturating_add(distance as i64).clamp(0, last as i64) as usize;
        }
    }
    for (number, (&guess, &id)) in places.iter().zip(wanted).enumerate() {
        // A plugin's transform may make any ids, so the guess may be far off. The window doubles
        // until it must hold the id.
        let (id, mut low, mut high, mut step) = (id.cast_signed(), guess, guess, 2);
        while low > 0 && id_at(low) > id {
            (high, low, step) = (low, low.saturating_sub(step), 2 * step);
        }
        while high < last && id_at(high) < id {
            (low, high, step) = (high, last.min(high + step), 2 * step);
        }
        if let Ok(place) =
            sorted[low..=high].binary_search_by_key(&id, |&own| i64::from_le_bytes(own))
        {
            found(number, low + place);
        }
    }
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

            let mut found = vec![None; wanted.len()];
            let sorted = Vec::from_iter(ids.iter().map(|id| id.to_le_bytes()));
            find_all(&sorted, &wanted, |number, place| found[number] = Some(place));
            let expected = wanted.iter().map(|id| ids.binary_search(&id.cast_signed()).ok());
            assert_eq!(found, Vec::from_iter(expected), "seed {seed}");
        }
    }
}
