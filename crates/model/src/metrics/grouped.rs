//! Metrics of the order within each group. A group may be anywhere in the data, so every record is kept.

use super::auc::Auc;
use crate::batch::Columns;
use crate::hash::Namespace;

/// A group, a score, whether the record is positive, and its weight.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ranked(pub u64, pub f32, pub bool, pub f32);

/// A record whose group is empty is in none: such records have nothing to do with each other.
pub(super) fn group_of(records: &Columns, record: usize) -> Option<u64> {
    records.groups.get(record).copied().filter(|&group| group != Namespace(0).id(Some(b"")))
}

/// The mean of `score` over the groups that have one, each by the weight that comes with it.
fn mean(records: &[Ranked], score: impl Fn(&[Ranked]) -> Option<(f64, f64)>) -> f64 {
    let mut sorted = records.to_vec();
    sorted.sort_by(|a, b| a.0.cmp(&b.0).then(b.1.total_cmp(&a.1)));
    let scores = sorted.chunk_by(|a, b| a.0 == b.0).filter_map(score);
    let (sum, total) = scores
        .fold((0.0, 0.0), |(sum, total), (score, weight)| (sum + score * weight, total + weight));
    sum / total
}

fn weight<'a>(records: impl IntoIterator<Item = &'a Ranked>) -> f64 {
    records.into_iter().map(|record| f64::from(record.3)).sum()
}

/// Over the groups with both classes, each by its total weight.
pub(super) fn auc(records: &[Ranked]) -> f64 {
    mean(records, |group| {
        let mut auc = Auc::default();
        group.iter().for_each(|&Ranked(_, score, positive, weight)| {
            auc.add(score, positive, weight.into())
        });
        Some((auc.value()?, weight(group)))
    })
}

/// The share of a group's positive weight that is in its top `k`, over the groups that have any.
pub(super) fn recall(records: &[Ranked], k: u32) -> f64 {
    let positive = |records: &[Ranked]| weight(records.iter().filter(|record| record.2));
    mean(records, |group| {
        let (mut above, mut found) = (0, 0.0);
        for tied in group.chunk_by(|a, b| a.1 == b.1) {
            found += positive(tied) * chance_in_top(k, above, tied.len());
            above += tied.len();
        }
        Some(positive(group)).filter(|&all| all > 0.0).map(|all| (found / all, 1.0))
    })
}

/// For one of `tied` equal scores, with `above` higher ones, if ties were broken at random.
pub(super) fn chance_in_top(k: u32, above: usize, tied: usize) -> f64 {
    (k as usize).saturating_sub(above).min(tied) as f64 / tied as f64
}
