//! Tells when a stream's loss has turned so much worse that the model should not be served.
//!
//! It goes by the holders' own sums, and what it remembers is in the journal. So a master that takes over
//! judges whatever the last one had not.

use gradhive_core::Applied;
use gradhive_core::stream::Losses;

/// Fewer records would have too noisy a loss.
const STRETCH_RECORDS: u64 = 1024;
/// A stretch is compared with so many before it, and with no fewer than so many.
const REMEMBERED: usize = 64;
const FEWEST: usize = 8;
/// The latest few are left out of that, since a rise may have begun in them.
const RECENT: usize = 4;
/// A loss near 0 doubles by chance, so a rise must be at least this.
const LEAST_RISE: f64 = 0.05;

/// Ends a stretch at `applied` if it is long enough. Says why if its loss is over `factor` times the highest lately.
pub(super) fn judge(losses: &mut Losses, applied: &Applied, factor: Option<f64>) -> Option<String> {
    let (records, sums) = (applied.records, (applied.loss_sum, applied.denominator_sum));
    if records < losses.records + STRETCH_RECORDS || sums.1 <= losses.sums.1 {
        return None;
    }
    let mean = (sums.0 - losses.sums.0) / (sums.1 - losses.sums.1);
    let earlier = &losses.means[..losses.means.len().saturating_sub(RECENT)];
    let highest = earlier.iter().copied().reduce(f64::max).filter(|_| losses.means.len() >= FEWEST);
    let is_exceeded = |&(highest, factor): &(f64, f64)| {
        mean - highest > ((factor - 1.0) * highest.abs()).max(LEAST_RISE)
    };
    let exceeded = highest.zip(factor).filter(is_exceeded);
    // A loss that has stopped the publishing counts at once, so that it can't do so again if the user accepts it.
    let times = if exceeded.is_some() { RECENT + 1 } else { 1 };
    losses.means.extend(std::iter::repeat_n(mean, times));
    losses.means.drain(..losses.means.len().saturating_sub(REMEMBERED));
    (losses.records, losses.sums) = (records, sums);
    exceeded.map(|(highest, _)| {
        format!(
            "the loss rose to {mean:.4} by step {}, where it had lately been {highest:.4} at most",
            applied.version()
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Those of stretches with these mean losses that stop the publishing.
    fn alarms(means: &[f64], factor: Option<f64>) -> Vec<usize> {
        let (mut losses, mut applied) = (Losses::default(), Applied::default());
        let is_alarm = |&at: &usize| {
            applied.records += STRETCH_RECORDS;
            applied.loss_sum += means[at] * STRETCH_RECORDS as f64;
            applied.denominator_sum += STRETCH_RECORDS as f64;
            judge(&mut losses, &applied, factor).is_some()
        };
        (0..means.len()).filter(is_alarm).collect()
    }

    fn first_alarm(means: &[f64], factor: Option<f64>) -> Option<usize> {
        alarms(means, factor).first().copied()
    }

    #[test]
    fn a_rise_that_takes_a_few_stretches_stops_the_publishing_once() {
        let means = [vec![0.4; 20], vec![0.5, 0.59], vec![0.85; 10]].concat();
        assert_eq!(alarms(&means, Some(1.5)), [22]);
    }

    #[test]
    fn only_a_jump_well_above_the_recent_highest_stops_the_publishing() {
        let after = |calm: f64, count: usize, last: f64| {
            [vec![0.9], vec![calm; count], vec![last]].concat()
        };
        assert_eq!(first_alarm(&after(0.4, 70, 0.61), Some(1.5)), Some(71));
        assert_eq!(first_alarm(&after(0.4, 70, 0.59), Some(1.5)), None);
        assert_eq!(first_alarm(&after(0.4, 20, 1.3), Some(1.5)), None);
        assert_eq!(first_alarm(&after(0.4, 3, 9.0), Some(1.5)), None);
        assert_eq!(first_alarm(&after(0.001, 70, 0.01), Some(1.5)), None);
        assert_eq!(first_alarm(&after(-2.0, 70, -1.5), Some(1.5)), None);
        assert_eq!(first_alarm(&after(0.4, 70, 9.0), None), None);
    }
}
