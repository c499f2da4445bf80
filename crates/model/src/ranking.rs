//! Scores every item for a user, exactly.
//!
//! A score is one chain of fused multiply-adds in a fixed order, so it doesn't depend on the processor, or on
//! which other users are scored with it. Items with equal scores keep their order.

use std::cmp::Ordering;

use multiversion::multiversion;

/// Items that lie side by side, so that one instruction works on several.
const BLOCK: usize = 16;
/// Users whose sums for one block stay in registers.
const AT_ONCE: usize = 4;
/// Users that share one pass over the items' memory.
const TILE: usize = 4 * AT_ONCE;

/// A vector for each item.
#[derive(Debug)]
pub struct ItemVectors {
    items: usize,
    width: usize,
    /// `[blocks, width, BLOCK]`, with zeros after the last item.
    blocks: Vec<[f32; BLOCK]>,
}

impl ItemVectors {
    /// Has no item yet. Each will have `width` values, which is at least one.
    pub fn new(width: usize) -> Self {
        Self { items: 0, width, blocks: Vec::new() }
    }

    /// The values in one vector.
    pub fn width(&self) -> usize {
        self.width
    }

    /// Adds the next item.
    pub fn push(&mut self, vector: &[f32]) {
        let (start, lane) = (self.items / BLOCK * self.width, self.items % BLOCK);
        self.blocks.resize(start + self.width, [0.0; BLOCK]);
        self.blocks[start..].iter_mut().zip(vector).for_each(|(block, &own)| block[lane] = own);
        self.items += 1;
    }

    /// The vector of the item with this number.
    pub fn get(&self, item: usize) -> impl Iterator<Item = f32> {
        let blocks = &self.blocks[item / BLOCK * self.width..][..self.width];
        blocks.iter().map(move |block| block[item % BLOCK])
    }

    /// Gives `take` the number of each of the `users`, whose vectors lie end to end, and its score for each item.
    pub fn score(&self, users: &[f32], mut take: impl FnMut(usize, &mut [f32])) {
        let stride = self.items.next_multiple_of(BLOCK);
        let most = (users.len() / self.width).next_multiple_of(AT_ONCE).min(TILE);
        let (mut scores, mut padded) = (vec![0.0; most * stride], Vec::new());
        for (tile, vectors) in users.chunks(TILE * self.width).enumerate() {
            padded.clear();
            padded.extend(vectors);
            padded.resize(vectors.len().next_multiple_of(AT_ONCE * self.width), 0.0);
            multiply((&padded, &self.blocks, self.width), (&mut scores, stride));
            for user in 0..vectors.len() / self.width {
                take(tile * TILE + user, &mut scores[user * stride..][..self.items]);
            }
        }
    }
}

#[multiversion(targets("x86_64+avx2+fma"))]
fn multiply(given: (&[f32], &[[f32; BLOCK]], usize), out: (&mut [f32], usize)) {
    let ((users, blocks, width), (scores, stride)) = (given, out);
    for (number, block) in blocks.chunks_exact(width).enumerate() {
        for (group, vectors) in users.chunks_exact(AT_ONCE * width).enumerate() {
            let mut sums = [[0.0f32; BLOCK]; AT_ONCE];
            for (place, items) in block.iter().enumerate() {
                for (user, sums) in sums.iter_mut().enumerate() {
                    let value = vectors[user * width + place];
                    for (sum, item) in sums.iter_mut().zip(items) {
                        *sum = value.mul_add(*item, *sum);
                    }
                }
            }
            for (user, sums) in (group * AT_ONCE..).zip(&sums) {
                scores[user * stride + number * BLOCK..][..BLOCK].copy_from_slice(sums);
            }
        }
    }
}

/// The score of an item that is left out.
pub const LEFT_OUT: f32 = f32::NEG_INFINITY;

/// The place of `item` among the `scores`, from 1. `None` if it is left out.
pub fn rank_of(scores: &[f32], item: usize) -> Option<u64> {
    let own = scores[item];
    let earlier = scores[..item].iter().filter(|&&score| score >= own).count();
    let later = scores[item..].iter().filter(|&&score| score > own).count();
    (own > LEFT_OUT).then_some((earlier + later) as u64 + 1)
}

/// The items with the `count` highest scores, the best first, each with its score.
pub fn top(scores: &[f32], count: usize) -> Vec<(usize, f32)> {
    let order = |a: &(usize, f32), b: &(usize, f32)| {
        b.1.partial_cmp(&a.1).unwrap_or(Ordering::Equal).then(a.0.cmp(&b.0))
    };
    let (mut best, mut floor) = (Vec::new(), LEFT_OUT);
    for (item, &score) in scores.iter().enumerate() {
        if score > floor {
            best.push((item, score));
            if best.len() > 2 * count {
                floor = best.select_nth_unstable_by(count, order).1.1;
                best.truncate(count);
            }
        }
    }
    best.sort_unstable_by(order);
    best.truncate(count);
    best
}

#[cfg(test)]
mod tests {
    use gradhive_core::random::{Purpose, Rng};

    use super::*;

    #[test]
    fn scores_ranks_and_top_lists_agree_with_a_plain_sort_for_any_sizes_and_ties() {
        for seed in 0..300 {
            let mut rng = Rng::new(seed, Purpose::Minibatch, &[]);
            let (width, count) = (1 + rng.below(9), rng.below(12));
            let [items, users] = [70, 40].map(|most| {
                let values = (1 + rng.below(most)) * width;
                Vec::from_iter((0..values).map(|_| rng.below(5) as f32 - 2.0))
            });
            let (mut vectors, mut scored) = (ItemVectors::new(width), 0);
            items.chunks(width).for_each(|item| vectors.push(item));
            assert!(vectors.get(items.len() / width - 1).eq(items[items.len() - width..].to_vec()));
            vectors.score(&users, |user, scores| {
                let own = &users[user * width..][..width];
                let dot = |item: &[f32]| item.iter().zip(own).map(|(a, b)| a * b).sum::<f32>();
                assert_eq!(scores, Vec::from_iter(items.chunks(width).map(dot)), "seed {seed}");
                let seen = rng.below(scores.len());
                scores[seen] = LEFT_OUT;
                let mut sorted = Vec::from_iter(scores.iter().copied().enumerate());
                sorted.remove(seen);
                sorted.sort_by(|a, b| b.1.partial_cmp(&a.1).unwrap());
                assert_eq!(top(scores, count), sorted[..count.min(sorted.len())], "seed {seed}");
                for (rank, (item, _)) in (1..).zip(sorted) {
                    assert_eq!(rank_of(scores, item), Some(rank), "seed {seed}");
                }
                assert_eq!(rank_of(scores, seen), None);
                scored += 1;
            });
            assert_eq!(scored, users.len() / width);
        }
    }
}
