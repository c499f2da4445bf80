//! Cuts ranges of minibatches into tasks.

use std::ops::Range;

pub(super) fn runs(range: Range<u64>, len: u64) -> impl Iterator<Item = Range<u64>> {
    range
        .clone()
        .step_by(len as usize)
        .map(move |start| start..range.end.min(start.saturating_add(len)))
}

/// Runs of `len`, with the last one for each of `workers` in quarters, so that they reach the cut
/// together.
pub(super) fn tapered(
    ranges: impl Iterator<Item = Range<u64>>,
    len: u64,
    workers: usize,
) -> Vec<Range<u64>> {
    let mut all: Vec<_> = ranges.flat_map(|range| runs(range, len)).collect();
    let last = all.split_off(all.len().saturating_sub(workers));
    all.extend(last.into_iter().flat_map(|run| runs(run, len.div_ceil(4))));
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tasks_cover_their_ranges_and_the_last_are_short() {
        let tasks = tapered([0..3, 10..31].into_iter(), 8, 2);
        assert_eq!(tasks, [0..3, 10..18, 18..20, 20..22, 22..24, 24..26, 26..28, 28..30, 30..31]);
    }
}
