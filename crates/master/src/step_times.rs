//! Where the workers' time goes, from their own totals.

use std::collections::BTreeMap;

use gradhive_control::Identity;
use gradhive_core::WorkerId;
use gradhive_rpc::proto::StepTimes;
use gradhive_storage::Breakdown;

#[derive(Debug, Default)]
pub(crate) struct StepTimeTotals {
    /// The incarnation that has each id, with its latest totals.
    present: BTreeMap<WorkerId, (u64, StepTimes)>,
    /// Of those that were replaced.
    former: StepTimes,
}

fn sum(a: StepTimes, b: StepTimes) -> StepTimes {
    StepTimes {
        minibatches: a.minibatches.saturating_add(b.minibatches),
        read_s: a.read_s + b.read_s,
        pull_s: a.pull_s + b.pull_s,
        compute_s: a.compute_s + b.compute_s,
        push_s: a.push_s + b.push_s,
        wait_s: a.wait_s + b.wait_s,
    }
}

impl StepTimeTotals {
    /// Takes a member's totals. Heartbeats and reports may overtake each other.
    pub(crate) fn note(&mut self, worker: Identity, totals: Option<StepTimes>) {
        let (incarnation, known) = self.present.entry(worker.id).or_default();
        if std::mem::replace(incarnation, worker.incarnation) != worker.incarnation {
            self.former = sum(self.former, std::mem::take(known));
        }
        *known = totals.filter(|totals| totals.minibatches > known.minibatches).unwrap_or(*known);
    }

    /// The mean over all minibatches, if there were any.
    pub(crate) fn breakdown(&self) -> Option<Breakdown> {
        let all = self.present.values().map(|&(_, totals)| totals).fold(self.former, sum);
        let mean = |seconds: f64| (1e6 * seconds / all.minibatches as f64).round() / 1e3;
        let means = [all.read_s, all.pull_s, all.compute_s, all.push_s, all.wait_s].map(mean);
        let [read, pull, compute, push, wait] = means;
        means.iter().all(|mean| mean.is_finite()).then_some(Breakdown {
            read,
            pull,
            compute,
            push,
            wait,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn late_totals_are_dropped_and_a_replaced_workers_still_count() {
        let mut all = StepTimeTotals::default();
        assert_eq!(all.breakdown(), None);
        for (id, incarnation, minibatches, compute_s) in
            [(0, 1, 2, 1.0), (0, 1, 1, 9.0), (0, 2, 1, 2.0), (1, 1, 5, 1.0)]
        {
            let totals = StepTimes { minibatches, compute_s, ..Default::default() };
            all.note(Identity { id: WorkerId(id), incarnation }, Some(totals));
        }
        assert_eq!(all.breakdown().unwrap().compute, 500.0);
    }
}
