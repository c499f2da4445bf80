use gradhive_rpc::proto;

use super::*;
use crate::AdviceKind::{self, *};

/// Milliseconds to read, pull, compute, push and wait, and then of each server's calls.
type Pace = [f64; 7];
const SOUND: Pace = [0.1, 1.0, 8.0, 1.0, 0.0, 1.5, 1.5];

struct Job {
    tracker: Tracker,
    situation: Situation,
    now: Instant,
    beats: Vec<WatchRequest>,
}

impl Job {
    fn new(workers: u32) -> Self {
        let beat = |id| WatchRequest {
            worker: Some(proto::Worker { id, incarnation: 1 }),
            server_s: vec![0.0; 2],
            ..Default::default()
        };
        let situation = Situation {
            states: (0..workers).map(|id| (Role::Worker(id), "training")).collect(),
            hosts: [(0, "a".into()), (1, "b".into())].into(),
            spares: None,
            lanes: Some(workers),
            minibatch_size: 100,
            wire_precision: Default::default(),
            growing_for_s: 3600.0,
        };
        Self {
            tracker: Tracker::default(),
            situation,
            now: Instant::now(),
            beats: (0..workers).map(beat).collect(),
        }
    }

    /// The first workers train at `paces`, and the rest are silent.
    fn train(&mut self, seconds: u32, paces: &[Pace]) -> Checkup {
        for _ in 0..seconds {
            self.now += Duration::from_secs(1);
            for (beat, pace) in self.beats.iter_mut().zip(paces) {
                let minibatches = (1e3 / pace[..5].iter().sum::<f64>()).round();
                let StepTimes { minibatches: done, read_s, pull_s, compute_s, push_s, wait_s } =
                    beat.times.get_or_insert_default();
                let totals = [read_s, pull_s, compute_s, push_s, wait_s]
                    .into_iter()
                    .chain(&mut beat.server_s);
                totals.zip(pace).for_each(|(total, ms)| *total += minibatches * ms / 1e3);
                *done += minibatches as u64;
                beat.progress = *done;
                self.tracker.hear_worker(beat, true, self.now);
            }
        }
        self.tracker.checkup(&self.situation, self.now)
    }

    /// Both servers grow from 1 GB of 2, by these bytes and rows a second.
    fn grow(&mut self, seconds: u64, (bytes, rows): (u64, u64), is_loading: bool) -> Checkup {
        for second in 0..seconds {
            self.now += Duration::from_secs(1);
            let (memory_bytes, free_bytes) =
                (1_000_000_000 + second * bytes, 1_000_000_000 - second * bytes);
            let usage = Some(Usage { memory_bytes, free_bytes, ..Default::default() });
            let state = ServerState { usage, rows: second * rows, ..Default::default() };
            (0..2).for_each(|id| self.tracker.hear_server(id, &state, is_loading, self.now));
        }
        self.tracker.checkup(&self.situation, self.now)
    }
}

#[track_caller]
fn assert_advice(checkup: &Checkup, expected: &[(AdviceKind, &str)]) {
    let fits = |(advice, (kind, text)): (&Advice, &(_, &str))| {
        advice.kind == *kind && advice.message.contains(text)
    };
    let advice = &checkup.advice;
    assert!(advice.len() == expected.len() && advice.iter().zip(expected).all(fits), "{advice:?}");
}

#[test]
fn each_cause_of_slowness_gets_its_own_advice_and_a_sound_job_none() {
    let (slow, starved) =
        ([0.1, 1.0, 40.0, 1.0, 0.0, 1.5, 1.5], [30.0, 1.0, 8.0, 1.0, 0.0, 1.5, 1.5]);
    let held_up = [0.1, 1.0, 8.0, 1.0, 32.0, 1.5, 1.5];
    for (paces, expected) in [
        ([SOUND; 3], &[][..]),
        ([[0.1, 0.1, 100.0, 0.1, 0.0, 2.0, 40.0]; 3], &[]),
        ([held_up, slow, held_up], &[(Straggler, "Worker 1 is a straggler: it takes 40 ms")]),
        ([held_up, held_up, starved], &[(Straggler, "slow to read")]),
        ([starved; 3], &[(Data, "reading takes 75%")]),
        (
            [[0.1, 20.0, 8.0, 20.0, 0.0, 39.0, 38.0]; 3],
            &[(Servers, "network holds the job back: send fewer bytes with --wire-precision int8")],
        ),
        ([[0.1, 3.0, 8.0, 3.0, 0.0, 1.5, 6.0]; 3], &[(Servers, "waits on ps 1")]),
    ] {
        assert_advice(&Job::new(3).train(10, &paces), expected);
    }
}

#[test]
fn advice_needs_evidence_and_fades_with_its_cause() {
    let (mut job, starved) = (Job::new(1), [[30.0, 1.0, 8.0, 1.0, 0.0, 1.5, 1.5]]);
    assert_advice(&job.train(2, &starved), &[]);
    assert_advice(&job.train(1000, &starved), &[(Data, "")]);
    let checkup = job.train(60, &[SOUND]);
    assert_advice(&checkup, &[]);
    assert_eq!(checkup.processes[0].samples_per_s, Some(9900.0));
    assert_eq!(checkup.step_ms.map(|step| step.compute), Some(8.0));
}

#[test]
fn a_silent_worker_has_no_speed_and_is_the_only_advice() {
    let mut job = Job::new(1);
    assert_advice(&job.train(10, &[[30.0, 1.0, 8.0, 1.0, 0.0, 1.5, 1.5]]), &[(Data, "")]);
    let checkup = job.train(5, &[]);
    assert_advice(&checkup, &[(Straggler, "Worker 0 has not answered for 5 s")]);
    assert_eq!(checkup.processes[0].samples_per_s, None);
}

#[test]
fn a_worker_that_hangs_on_a_minibatch_is_a_straggler_but_its_successor_may_warm_up() {
    let (mut job, hung) = (Job::new(2), [SOUND, [0.0, 0.0, 1e9, 0.0, 0.0, 0.0, 0.0]]);
    job.train(10, &[SOUND; 2]);
    assert_advice(&job.train(5, &hung), &[(Straggler, "Worker 1 is a straggler: it takes 5 s")]);
    (job.beats[1].worker, job.beats[1].times) =
        (Some(proto::Worker { id: 1, incarnation: 2 }), None);
    assert_advice(&job.train(60, &hung), &[]);
    assert_advice(&job.train(300, &hung), &[(Straggler, "Worker 1")]);
}

#[test]
fn memory_is_warned_of_only_if_growing_tables_will_fill_it_in_time() {
    let grown = |rates, is_loading| Job::new(0).grow(21, rates, is_loading);
    assert_advice(&grown((10_000_000, 1), false), &[(Memory, "ps 0 runs out of memory in 1:20")]);
    assert_advice(&grown((10_000_000, 0), false), &[]);
    assert_advice(&grown((10_000_000, 1), true), &[]);
    assert_advice(&grown((200_000, 1), false), &[]);

    let mut together = Job::new(0);
    together.situation.hosts.insert(1, "a".into());
    assert_advice(&together.grow(21, (200_000, 1), false), &[(Memory, "in 41:30")]);
}
