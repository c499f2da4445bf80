//! Which partition of a table holds a row.

use std::ops::Range;

pub use gradhive_core::PARTITIONS;
use gradhive_core::random::mix;

/// The partition of a row. Ids are mixed first, since a transform may make any ids it likes.
#[inline]
pub fn partition_of(id: u64) -> usize {
    partition_of_mixed(mix(id))
}

/// The same, given `mix(id)`.
#[inline]
pub fn partition_of_mixed(mixed: u64) -> usize {
    (mixed % PARTITIONS as u64) as usize
}

/// Whether `ids` are in partition order, and all within `partitions`.
#[multiversion::multiversion(targets("x86_64+avx2"))]
pub fn are_in_order(ids: &[u64], partitions: &Range<usize>) -> bool {
    // In blocks with no early exit, so that both loops vectorise.
    const BLOCK: usize = 256;
    let (mut found, mut is_sorted) = ([partitions.start as u32; BLOCK + 1], true);
    for block in ids.chunks(BLOCK) {
        for (partition, &id) in found[1..].iter_mut().zip(block) {
            *partition = partition_of(id) as u32;
        }
        for (before, after) in found.iter().zip(&found[1..=block.len()]) {
            is_sorted &= before <= after;
        }
        found[0] = found[block.len()];
    }
    is_sorted && (ids.is_empty() || (found[0] as usize) < partitions.end)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_that_are_multiples_of_the_server_count_spread_evenly() {
        for servers in [2u32, 3, 4, 8] {
            let shards = gradhive_core::ShardRange::whole(0).split(servers as usize);
            let mut rows = vec![0.0; servers as usize];
            for n in 0..80_000 {
                let partition = partition_of(n * u64::from(servers));
                rows[shards.iter().position(|own| own.partitions.contains(&partition)).unwrap()] +=
                    1.0;
            }
            let fair = 80_000.0 / f64::from(servers);
            assert!(rows.iter().all(|share| (share / fair - 1.0).abs() < 0.05), "{rows:?}");
        }
    }

    #[test]
    fn one_id_out_of_order_or_of_another_server_is_found_anywhere() {
        let mut ids =
            Vec::from_iter((0..).filter(|&id| (10..90).contains(&partition_of(id))).take(600));
        ids.sort_by_key(|&id| partition_of(id));
        assert!(are_in_order(&ids, &(10..90)) && are_in_order(&[], &(10..90)));
        for partition in [9, 90] {
            let stray = (0..).find(|&id| partition_of(id) == partition).unwrap();
            for place in 0..ids.len() {
                let own = std::mem::replace(&mut ids[place], stray);
                assert!(!are_in_order(&ids, &(10..90)), "{place}");
                ids[place] = own;
            }
        }
    }
}
