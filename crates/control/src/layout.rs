//! Which servers have a copy of each shard.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

/// For each shard, the ids of the servers that have a copy of it. The primary comes first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Layout(pub Vec<Vec<u32>>);

impl Layout {
    /// Each of so many `servers` has the only copy of its own shard.
    pub(crate) fn plain(servers: usize) -> Self {
        Self((0..servers as u32).map(|id| vec![id]).collect())
    }

    /// Each server is the primary of its own shard, whose other `copies` go to other machines where that can
    /// be done. A server takes at most one copy more than its share for that. `machines` is by server.
    pub(crate) fn spread(machines: &[&str], copies: usize) -> Self {
        let (count, mut layout) = (machines.len(), Self::plain(machines.len()));
        let mut loads = vec![1; count];
        for shard in (1..copies.min(count)).flat_map(|_| 0..count) {
            let taken = &mut layout.0[shard];
            let is_beside =
                |id: usize| taken.iter().any(|&own| machines[own as usize] == machines[id]);
            let following = (1..count).map(|distance| (shard + distance) % count);
            let best = following
                .filter(|&id| !taken.contains(&(id as u32)))
                .min_by_key(|&id| (loads[id] > copies, is_beside(id), loads[id]))
                .expect("there are more servers than the shard has copies");
            loads[best] += 1;
            taken.push(best as u32);
        }
        layout
    }

    /// What is left of it on the servers that live, unless some shard is lost.
    pub(crate) fn among(&self, lives: impl Fn(u32) -> bool) -> Option<Self> {
        let left =
            |copies: &Vec<u32>| Vec::from_iter(copies.iter().copied().filter(|&id| lives(id)));
        let shards = Vec::from_iter(self.0.iter().map(left));
        (!shards.is_empty() && !shards.iter().any(Vec::is_empty)).then_some(Self(shards))
    }

    /// Those with a copy of any shard.
    pub(crate) fn servers(&self) -> BTreeSet<u32> {
        self.0.iter().flatten().copied().collect()
    }

    pub(crate) fn primaries(&self) -> impl Iterator<Item = u32> {
        self.0.iter().map(|copies| copies[0])
    }
}

#[cfg(test)]
mod tests {
    use gradhive_core::random::{Purpose, Rng};

    use super::*;

    #[test]
    fn copies_go_to_the_next_servers_but_to_another_machine_if_there_is_one() {
        assert_eq!(Layout::spread(&["a"; 3], 2).0, [[0, 1], [1, 2], [2, 0]]);
        assert_eq!(Layout::spread(&["a", "a", "b", "b"], 2).0, [[0, 2], [1, 3], [2, 0], [3, 1]]);
        assert_eq!(Layout::spread(&["a", "a", "b"], 2).0, [[0, 2], [1, 2], [2, 0]]);
    }

    #[test]
    fn any_servers_but_as_many_as_there_are_copies_may_be_lost_and_none_is_overloaded() {
        for seed in 0..2000 {
            let rng = &mut Rng::new(seed, Purpose::Weights, &[]);
            let (count, names) = (1 + rng.below(9), 1 + rng.below(4));
            let machines =
                Vec::from_iter((0..count).map(|_| ["a", "b", "c", "d"][rng.below(names)]));
            let copies = 1 + rng.below(count.min(3));
            let layout = Layout::spread(&machines, copies);
            let lost = Vec::from_iter((1..copies).map(|_| rng.below(count) as u32));
            assert!(layout.among(|id| !lost.contains(&id)).is_some(), "seed {seed}");
            assert_eq!(layout.among(|id| !layout.0[0].contains(&id)), None);
            let load = |id| layout.0.iter().flatten().filter(|&&own| own == id).count();
            assert!((0..count as u32).all(|id| load(id) <= copies + 1), "seed {seed}: {layout:?}");
        }
    }
}
