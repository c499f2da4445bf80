//! Shares one large update among the cores.

use std::ops::Range;

use rayon::prelude::*;

/// Less than this takes under a millisecond, and isn't worth waking another thread for.
const SHARE_VALUES: usize = 1 << 19;

/// Calls `work` on runs that cover `0..items`, which have `values` in all. No item's result may
/// depend on where the runs are cut.
pub(crate) fn spread(items: usize, values: usize, work: impl Fn(Range<usize>) + Sync) {
    match (values / SHARE_VALUES).min(items) {
        0 | 1 => work(0..items),
        runs => (0..runs)
            .into_par_iter()
            .for_each(|run| work(items * run / runs..items * (run + 1) / runs)),
    }
}
