use proptest::prelude::*;

use super::*;

const SILENCE: Duration = Duration::from_secs(10);
const STALL: Duration = Duration::from_secs(60);

fn worker(id: u32) -> Identity {
    Identity { id: WorkerId(id), incarnation: 1 }
}

fn beat(progress: u64, waiting: bool) -> Heartbeat {
    Heartbeat { progress, waiting, ..Heartbeat::default() }
}

fn lane(lane: u32) -> Task {
    Task::Train { lane, steps: 0..1 }
}

fn scheduler(workers: u32, tasks: u32, policy: Policy, now: Instant) -> Scheduler {
    let mut scheduler = Scheduler::new(SILENCE, STALL);
    (0..workers).for_each(|id| scheduler.join(worker(id), now));
    scheduler.begin((0..tasks).map(lane), policy, now);
    scheduler
}

fn held(scheduler: &Scheduler, id: u32) -> Vec<Lease> {
    scheduler.leases(worker(id)).map_or(vec![], |(_, leases)| leases.to_vec())
}

#[test]
fn a_late_report_does_not_complete_a_reassigned_task() {
    let start = Instant::now();
    let mut scheduler = scheduler(2, 1, Policy::Queue, start);
    let first = held(&scheduler, 0).remove(0);
    scheduler.hear(worker(1), &beat(0, true), start + SILENCE).unwrap();
    assert_eq!(scheduler.expire(start + SILENCE), [(WorkerId(0), Expiry::Silent, vec![lane(0)])]);
    let second = held(&scheduler, 1).remove(0);

    scheduler.join(worker(0), start + SILENCE);
    assert_eq!(scheduler.complete(worker(0), first.id, start + SILENCE), None);
    assert_eq!(scheduler.complete(worker(1), second.id, start + SILENCE), Some(first.task));
    assert!(scheduler.is_done());
}

#[test]
fn waiting_on_servers_keeps_a_lease_but_being_stuck_does_not() {
    let start = Instant::now();
    let mut scheduler = scheduler(2, 2, Policy::Lanes, start);
    scheduler.hear(worker(0), &beat(0, true), start + STALL).unwrap();
    scheduler.hear(worker(1), &beat(0, false), start + STALL).unwrap();
    assert_eq!(scheduler.expire(start + STALL), [(WorkerId(1), Expiry::Stalled, vec![lane(1)])]);
    assert_eq!((held(&scheduler, 0).len(), scheduler.workers()), (2, 1));

    let awake = scheduler.hear(worker(1), &beat(1, false), start + STALL);
    assert_eq!(awake, Err(Refusal::UnknownWorker));
    scheduler.join(worker(1), start + STALL);
    assert_eq!(held(&scheduler, 1).len(), 1);
}

#[test]
fn a_newcomer_takes_its_share_of_lanes_and_workers_beyond_them_are_spares() {
    let now = Instant::now();
    let mut scheduler = scheduler(1, 4, Policy::Lanes, now);
    scheduler.join(worker(1), now);
    assert_eq!([0, 1].map(|id| held(&scheduler, id).len()), [2, 2]);
    (2..5).for_each(|id| scheduler.join(worker(id), now));
    assert_eq!([0, 1, 2, 3, 4].map(|id| held(&scheduler, id).len()), [1, 1, 1, 1, 0]);
}

#[test]
fn a_restarted_worker_replaces_the_one_before_it() {
    let now = Instant::now();
    let mut scheduler = scheduler(1, 1, Policy::Queue, now);
    let restarted = Identity { incarnation: 2, ..worker(0) };
    scheduler.join(restarted, now);
    assert_eq!(scheduler.hear(worker(0), &beat(1, false), now), Err(Refusal::ReplacedWorker));
    assert_eq!(scheduler.leases(restarted).unwrap().1[0].task, lane(0));
}

#[test]
fn a_worker_that_is_cut_off_from_a_server_has_no_lane_until_it_is_back() {
    let now = Instant::now();
    let mut scheduler = scheduler(2, 2, Policy::Lanes, now);
    for (cut_off, lanes) in [(true, [2, 0]), (false, [1, 1])] {
        scheduler.set_cut_off(WorkerId(1), cut_off, now);
        assert_eq!([0, 1].map(|id| held(&scheduler, id).len()), lanes);
    }
}

#[test]
fn an_idle_worker_is_given_a_slow_ones_task_too_and_the_first_to_finish_ends_both_leases() {
    let start = Instant::now();
    let mut scheduler = scheduler(2, 1, Policy::Queue, start);
    scheduler.speculate(start);
    assert_eq!(held(&scheduler, 1), []);

    let later = start + Duration::from_secs(2);
    scheduler.hear(worker(1), &beat(0, true), later).unwrap();
    scheduler.speculate(later);
    let [slow, help] = [0, 1].map(|id| held(&scheduler, id).remove(0));
    assert_eq!(scheduler.complete(worker(1), help.id, later), Some(lane(0)));
    assert!(scheduler.is_done() && scheduler.complete(worker(0), slow.id, later).is_none());
}

#[test]
fn a_slow_workers_lane_is_shared_only_while_it_is_slow() {
    let now = Instant::now();
    let mut scheduler = scheduler(2, 2, Policy::Lanes, now);
    let mut lanes_of_the_second = |paces_ms: [u64; 2]| {
        for (id, pace) in (0..).zip(paces_ms.map(Duration::from_millis)) {
            scheduler.hear(worker(id), &Heartbeat { pace, ..beat(1, false) }, now).unwrap();
        }
        scheduler.speculate(now);
        assert_eq!(held(&scheduler, 0).len(), 1);
        held(&scheduler, 1).len()
    };
    assert_eq!(
        [[300, 100], [900, 100], [900, 100], [150, 100]].map(&mut lanes_of_the_second),
        [1, 2, 2, 1]
    );
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_task_is_waiting_leased_or_done_and_never_two_of_those(
        policy in prop::sample::select(vec![Policy::Lanes, Policy::Queue]),
        actions in prop::collection::vec((0..5u8, 0..4u32), 0..80),
    ) {
        let mut now = Instant::now();
        let mut scheduler = scheduler(1, 9, policy, now);
        let (mut done, mut ever_granted) = (Vec::new(), Vec::new());
        for (action, id) in actions {
            ever_granted.extend(held(&scheduler, id));
            match action {
                0 => scheduler.join(worker(id), now),
                1 => drop(scheduler.leave(WorkerId(id), now)),
                2 => drop(scheduler.hear(worker(id), &beat(0, false), now)),
                3 => {
                    now += SILENCE / 2;
                    scheduler.expire(now);
                    let _ = scheduler.hear(worker(id), &beat(0, true), now);
                    scheduler.speculate(now);
                }
                _ => {
                    let old_and_new = ever_granted.iter().rev().take(3);
                    done.extend(old_and_new.filter_map(|lease| scheduler.complete(worker(id), lease.id, now)));
                }
            }
            let leased: std::collections::HashSet<Task> = (0..4).flat_map(|id| held(&scheduler, id)).map(|lease| lease.task).collect();
            prop_assert!(leased.iter().all(|task| scheduler.lessees(task).len() <= 2));
            let all: Vec<Task> = leased.into_iter().chain(scheduler.waiting.clone()).chain(done.clone()).collect();
            prop_assert!(all.len() == 9 && (0..9).all(|n| all.contains(&lane(n))), "{all:?}");
            let idle = scheduler.loads().any(|(held, _)| held == 0 || policy == Policy::Lanes);
            prop_assert!(!idle || scheduler.waiting.is_empty(), "work waits while a worker could take it");
        }
    }
}
