//! Adds up the lanes' gradients for the rows of a few partitions.

use std::ops::Range;

use gradhive_core::random::mix;
use gradhive_model::floats::Unaligned;
use gradhive_model::gather::blockwise;
use multiversion::multiversion;

use crate::located::Located;

/// One minibatch's part in an update of a table.
#[derive(Clone, Copy, Debug)]
pub struct RowContribution<'a> {
    /// The rows.
    pub ids: &'a [u64],
    /// One for each id.
    pub gradients: &'a [Unaligned],
    /// The gradients' weight in the update.
    pub weight: f32,
}

const UNSEEN: u32 = u32::MAX;

/// Distinct rows, in partition order, with the weighted sum of their gradients.
#[derive(Debug, Default)]
pub(crate) struct Sums {
    pub ids: Vec<u64>,
    pub located: Located,
    pub values: Vec<f32>,
    /// For one partition, by open addressing: a place in `ids`.
    seen: Vec<u32>,
    /// The place in `ids` of each row of one lane's run.
    targets: Vec<u32>,
}

impl Sums {
    /// Replaces all with the rows of `partitions`. Each row's gradients are added in the order of `lanes`.
    pub(crate) fn add_up(
        &mut self,
        lanes: &[(&RowContribution, Located)],
        partitions: Range<usize>,
        width: usize,
    ) {
        self.ids.clear();
        self.values.clear();
        self.located.places.clear();
        self.located.runs.clear();
        let mut runs = Vec::with_capacity(lanes.len());
        for partition in partitions {
            runs.clear();
            runs.extend(lanes.iter().filter_map(|lane| {
                let found = lane.1.runs.binary_search_by_key(&partition, |&(own, _)| own).ok()?;
                Some((lane, lane.1.runs[found].1.clone()))
            }));
            let (start, rows) =
                (self.ids.len(), runs.iter().map(|(_, run)| run.len()).sum::<usize>());
            if rows == 0 {
                continue;
            }
            self.seen.clear();
            self.seen.resize((4 * rows).next_power_of_two(), UNSEEN);
            for ((lane, located), run) in &runs {
                self.targets.clear();
                for at in run.clone() {
                    let target = self.find(lane.ids[at]);
                    if target as usize == self.ids.len() {
                        self.ids.push(lane.ids[at]);
                        self.located.places.push(located.places[at]);
                    }
                    self.targets.push(target);
                }
                self.values.resize(self.ids.len() * width, 0.0);
                let gradients = &lane.gradients[run.start * width..run.end * width];
                add_rows(&mut self.values, &self.targets, gradients, width, lane.weight);
            }
            self.located.runs.push((partition, start..self.ids.len()));
        }
    }

    /// The place of `id`, which is the next one if it is new.
    fn find(&mut self, id: u64) -> u32 {
        // The low bits chose the partition.
        let (mask, mut place) = (self.seen.len() - 1, (mix(id) >> 32) as usize);
        loop {
            match self.seen[place & mask] {
                UNSEEN => self.seen[place & mask] = self.ids.len() as u32,
                known if self.ids[known as usize] != id => {
                    place += 1;
                    continue;
                }
                _ => {}
            }
            return self.seen[place & mask];
        }
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn add_rows(sums: &mut [f32], targets: &[u32], gradients: &[Unaligned], width: usize, weight: f32) {
    for (&target, gradient) in targets.iter().zip(gradients.chunks_exact(width)) {
        let add = |sum, value, _| sum + weight * f32::from_ne_bytes(value);
        blockwise(&mut sums[target as usize * width..][..width], gradient, gradient, add);
    }
}
