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

/// Says why, if the loss since the last stretch is over `factor` times the highest lately. Ends a stretch
/// at `applied` if it is long enough.
pub(super) fn judge(losses: &mut Losses, applied: &Applied, factor: Option<f64>) -> Option<String> {
    let mean = mean_since(losses, applied)?;
    let earlier = &losses.means[..losses.means.len().saturating_sub(RECENT)];
    let highest = earlier.iter().copied().reduce(f64::max).filter(|_| losses.means.len() >= FEWEST);
    // A part of a stretch is judged as if the rest would be sound, so a large rise needn't wait for it.
    let share =
        (applied.records.saturating_sub(losses.records) as f64 / STRETCH_RECORDS as f64).min(1.0);
    let is_exceeded = |&(highest, factor): &(f64, f64)| {
        (mean - highest) * share > ((factor - 1.0) * highest.abs()).max(LEAST_RISE)
    };
    let exceeded = highest.zip(factor).filter(is_exceeded);
    match exceeded {
        Some(_) => end_stretch(losses, applied, vec![mean; FEWEST]),
        None if share == 1.0 => {
            let kept = &losses.means[losses.means.len().saturating_sub(REMEMBERED - 1)..];
            end_stretch(losses, applied, [kept, &[mean]].concat());
        }
        None => {}
    }
    exceeded.map(|(highest, _)| {
        format!(
            "the loss rose to {mean:.4} by step {}, where it had lately been {highest:.4} at most",
            applied.version()
        )
    })
}

/// For a job that may not publish. Only its latest stretch is remembered, since that is the loss which a
/// user accepts by letting it go on. An incident that is over would otherwise hide the next one.
pub(super) fn follow(losses: &mut Losses, applied: &Applied) {
    let is_whole = applied.records >= losses.records + STRETCH_RECORDS;
    if let Some(mean) = mean_since(losses, applied).filter(|_| is_whole) {
        end_stretch(losses, applied, vec![mean; FEWEST]);
    }
}

fn mean_since(losses: &Losses, applied: &Applied) -> Option<f64> {
    let (loss_sum, denominator_sum) = losses.sums;
    let denominator = applied.denominator_sum - denominator_sum;
    (denominator > 0.0).then(|| (applied.loss_sum - loss_sum) / denominator)
}

fn end_stretch(losses: &mut Losses, applied: &Applied, means: Vec<f64>) {
    let sums = (applied.loss_sum, applied.denominator_sum);
    *losses = Losses { means, records: applied.records, sums };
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
    fn a_large_rise_is_seen_in_part_of_a_stretch_and_again_after_an_earlier_one() {
        let (mut losses, mut applied) = (Losses::default(), Applied::default());
        let mut train = |records: u64, mean: f64, is_held: bool| {
            applied.records += records;
            applied.loss_sum += mean * records as f64;
            applied.denominator_sum += records as f64;
            if is_held {
                follow(&mut losses, &applied);
            }
            judge(&mut losses, &applied, Some(1.5)).is_some()
        };
        assert!(!(0..10).any(|_| train(1024, 0.3, false)));
        assert!(!train(10, 2.0, false) && train(300, 2.0, false));
        assert!(!train(5000, 2.0, true) && !train(5000, 0.3, true));
        assert!(train(300, 2.0, false));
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
