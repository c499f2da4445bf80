//! Where the compute thread's time goes. No clock: time comes in.

use std::time::{Duration, Instant};

use gradhive_rpc::proto::StepTimes;

/// The most that any server spent on each part of an exchange.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ServerTimes {
    pub push: Duration,
    pub wait: Duration,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Phase {
    Read,
    Pull,
    Compute,
    Push,
    Wait,
}

#[derive(Debug)]
pub(crate) struct Stopwatch {
    last: Instant,
    /// By phase, since the last minibatch.
    laps: [Duration; 5],
    /// Absent until the first minibatch, which is start-up, has ended.
    totals: Option<StepTimes>,
}

impl Stopwatch {
    pub(crate) fn new(now: Instant) -> Self {
        Self { last: now, laps: Default::default(), totals: None }
    }

    /// The time since the last lap went to `phase`.
    pub(crate) fn lap(&mut self, phase: Phase, now: Instant) {
        self.laps[phase as usize] += now - std::mem::replace(&mut self.last, now);
    }

    /// It went to one exchange. The servers say how much was waiting and pushing; the rest is `phase`.
    pub(crate) fn lap_exchange(&mut self, servers: ServerTimes, phase: Phase, now: Instant) {
        self.lap(Phase::Wait, now.min(self.last + servers.wait));
        self.lap(Phase::Push, now.min(self.last + servers.push));
        self.lap(phase, now);
    }

    /// The time since the last minibatch was not training's.
    pub(crate) fn discard(&mut self, now: Instant) {
        (self.last, self.laps) = (now, Default::default());
    }

    /// Gives the totals, and how long the worker itself took to read and compute this minibatch.
    pub(crate) fn end_minibatch(&mut self) -> (StepTimes, Duration) {
        let laps = std::mem::take(&mut self.laps);
        let own_time = laps[Phase::Read as usize] + laps[Phase::Compute as usize];
        let Some(totals) = &mut self.totals else {
            return (*self.totals.insert(Default::default()), own_time);
        };
        let StepTimes { minibatches, read_s, pull_s, compute_s, push_s, wait_s } = totals;
        *minibatches += 1;
        for (total, lap) in [read_s, pull_s, compute_s, push_s, wait_s].into_iter().zip(laps) {
            *total += lap.as_secs_f64();
        }
        (*totals, own_time)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_moment_of_training_goes_to_one_phase_and_nothing_else_counts() {
        let (start, seconds) = (Instant::now(), Duration::from_secs);
        let (mut watch, at) = (Stopwatch::new(start), |time| start + seconds(time));
        watch.lap(Phase::Compute, at(50));
        assert_eq!(watch.end_minibatch().0, StepTimes::default());
        watch.lap(Phase::Wait, at(70));
        watch.discard(at(100));
        watch.lap(Phase::Read, at(101));
        watch.lap_exchange(
            ServerTimes { push: seconds(2), wait: seconds(3) },
            Phase::Pull,
            at(110),
        );
        watch.lap(Phase::Compute, at(120));
        // Two servers' longest times may add up to more than the call took.
        watch.lap_exchange(
            ServerTimes { push: seconds(4), wait: seconds(4) },
            Phase::Push,
            at(125),
        );
        let StepTimes { minibatches, read_s, pull_s, compute_s, push_s, wait_s } =
            watch.end_minibatch().0;
        assert_eq!(
            (minibatches, [read_s, pull_s, compute_s, push_s, wait_s]),
            (1, [1.0, 4.0, 10.0, 3.0, 7.0])
        );
    }
}
