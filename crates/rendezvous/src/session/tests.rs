use std::collections::BTreeSet;

use bytes::Bytes;
use gradhive_rpc::proto::{AllGatherRequest, Ticket};
use proptest::prelude::*;

use super::*;
use crate::terms::parse_roles;

const TIMEOUTS: Timeouts =
    Timeouts { arrival: Duration::from_secs(60), silence: Duration::from_secs(25) };
const ID: u64 = 7;

fn terms(num_workers: u32, roles: &str) -> Terms {
    Terms { num_workers, roles: parse_roles(roles).unwrap(), procs_per_host: 1, ..Terms::default() }
}

/// A meeting, and what each of its slots last said.
struct Room {
    session: Session,
    slots: Vec<AttendRequest>,
    now: Instant,
}

impl Room {
    fn new(terms: Terms) -> Self {
        let now = Instant::now();
        Self { session: Session::new(ID, terms, TIMEOUTS, (1, 0), now), slots: Vec::new(), now }
    }

    fn full(terms: Terms) -> Self {
        let mut room = Self::new(terms.clone());
        (0..total_slots(&terms)).for_each(|rank| room.arrive(None, Some(rank), "a").unwrap());
        room
    }

    fn arrive(
        &mut self,
        role: Option<&str>,
        rank: Option<u32>,
        machine: &str,
    ) -> Result<(), Refusal> {
        let (pid, terms) = (self.slots.len() as u32 + 1, self.session.terms.clone());
        let application = Application {
            ports: (0..terms.procs_per_host).map(|local| 100 * pid + local).collect(),
            terms: Some(terms),
            role: role.map(str::to_owned),
            rank,
            machine: machine.to_owned(),
            pid,
            host: machine.to_owned(),
            gpus: (0..4).map(|id| id.to_string()).collect(),
        };
        self.slots.push(AttendRequest {
            slot: pid.into(),
            application: Some(application),
            ..Default::default()
        });
        self.session.attend(self.slots.last().unwrap(), self.now).map(drop)
    }

    fn say(&mut self, slot: usize) -> AttendResponse {
        self.session.attend(&self.slots[slot], self.now).unwrap();
        self.session.answer(&self.slots[slot])
    }

    fn exit(&mut self, copy: u32, code: i32) {
        let slot = self.session.attempt.copies[copy as usize].slot as usize - 1;
        self.slots[slot].endings.push(Ending {
            copy,
            exit_code: Some(code),
            outcome: format!("gave {code}"),
        });
        self.say(slot);
    }

    /// All slots but the `silent` keep calling.
    fn pass(&mut self, seconds: u64, silent: Option<usize>) {
        for _ in 0..seconds {
            self.now += Duration::from_secs(1);
            (0..self.slots.len())
                .filter(|&slot| Some(slot) != silent)
                .for_each(|slot| drop(self.say(slot)));
            self.session.tick(self.now);
        }
    }

    fn gather(&mut self, copy: u32, call: u64, name: &str) -> Result<Option<Vec<Bytes>>, Refusal> {
        let (ticket, value) =
            (Some(Ticket { meeting: ID, attempt: 0, copy }), format!("{copy}:{call}").into());
        let request = AllGatherRequest {
            ticket,
            call,
            name: name.into(),
            everyone: false,
            value,
            timeout_ms: 5000,
        };
        self.session.all_gather(&request, self.now)
    }

    fn cause(&self) -> &str {
        self.session.attempt.verdict.as_ref().map_or("", |verdict| &verdict.cause)
    }
}

#[test]
fn those_who_never_arrive_are_named() {
    let mut room = Room::new(terms(3, "ps=1"));
    room.arrive(None, Some(1), "a").unwrap();
    room.pass(59, None);
    assert_eq!(room.cause(), "");
    room.pass(1, None);
    assert!(
        room.cause().starts_with("rank 0, rank 2 and ps 0 never arrived, in 1m"),
        "{}",
        room.cause()
    );
}

#[test]
fn a_second_copy_of_a_running_rank_fails_the_job_unless_the_first_has_hung_up() {
    let mut room = Room::full(terms(2, ""));
    room.session.hang_up(2, 1, room.now);
    assert_eq!(room.arrive(None, Some(1), "b"), Err(Refusal::ComeAgain));
    room.say(1);
    room.arrive(None, Some(1), "b").unwrap();
    assert!(
        room.cause().starts_with("rank 1 (pid 4 on b) arrived twice, first as pid 2 on a"),
        "{}",
        room.cause()
    );
}

#[test]
fn the_retry_of_a_silent_rank_waits_for_the_next_meeting() {
    let mut room = Room::full(terms(2, ""));
    room.pass(3, Some(1));
    assert_eq!(room.arrive(None, Some(1), "b"), Err(Refusal::ComeAgain));
    room.slots.pop();
    room.pass(25, Some(1));
    assert!(room.cause().starts_with("worker 1 was lost"), "{}", room.cause());
}

#[test]
fn silence_loses_a_slot_but_the_hosts_own_pause_does_not() {
    let mut room = Room::full(terms(2, ""));
    room.now += 10 * TIMEOUTS.silence;
    room.session.tick(room.now);
    room.pass(24, Some(1));
    assert_eq!(room.cause(), "");
    room.pass(1, Some(1));
    assert_eq!(room.cause(), "worker 1 was lost: it has been silent for 25s");
    assert_eq!(room.say(1).stage(), Stage::Over);
}

#[test]
fn a_barrier_that_cannot_open_names_the_copy_at_fault() {
    let cause = |act: fn(&mut Room)| {
        let mut room = Room::full(terms(3, "ps=1"));
        assert_eq!((room.gather(0, 1, "a"), room.gather(1, 2, "a")), (Ok(None), Ok(None)));
        act(&mut room);
        assert!(matches!(room.gather(0, 1, "a"), Err(Refusal::Ended(_))));
        room.cause().to_owned()
    };
    assert_eq!(
        cause(|room| room.pass(5, None)),
        "worker 2 didn't come to the barrier `a` within its timeout"
    );
    assert_eq!(cause(|room| room.exit(2, 0)), "worker 2 ended without coming to the barrier `a`");
    assert_eq!(cause(|room| room.exit(1, 9)), "worker 1 gave 9");
    assert!(
        cause(|room| drop(room.gather(2, 3, "b")))
            .starts_with("worker 2 came to the barrier `b`, while worker 0")
    );
    assert!(
        cause(|room| drop(room.gather(1, 3, "a")))
            .starts_with("worker 1 came to the barrier `a` twice")
    );
}

#[test]
fn a_restart_waits_for_every_copy_and_forgets_the_last_attempt() {
    let mut room = Room::full(Terms { max_restarts: 1, ..terms(2, "") });
    let old = Ticket { meeting: ID, attempt: 0, copy: 0 };
    room.session.put(&old, "key".into(), b"old").unwrap();
    room.exit(1, 3);
    assert_eq!(room.say(1).stage(), Stage::Ending);
    room.exit(0, 143);
    for slot in 0..2 {
        assert_eq!(room.say(slot).stage(), Stage::Restarting);
        (room.slots[slot].attempt, room.slots[slot].endings) = (1, Vec::new());
        room.say(slot);
    }
    assert_eq!(room.say(0).stage(), Stage::Running);
    assert_eq!(room.session.get(&Ticket { attempt: 1, ..old }, "key"), Ok(None));
    assert!(room.session.put(&old, "key".into(), b"late").is_err());
    room.exit(0, 4);
    room.exit(1, 0);
    assert!(room.session.has_wound_down(room.now));
    assert_eq!(
        (room.cause(), &room.session.restarts),
        ("worker 0 gave 4", &vec!["worker 1 gave 3".to_owned()])
    );
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_order_of_arrival_keeps_every_wish_and_shares_no_rank_port_or_gpu(
        order in Just(Vec::from_iter(0..7u32)).prop_shuffle(),
        wishes in prop::collection::vec(0..4u8, 7),
    ) {
        let terms = Terms { procs_per_host: 2, gpus_per_worker: Some(1), ..terms(8, "chief=1,ps=2") };
        let (mut room, all) = (Room::new(terms.clone()), Vec::from_iter(crate::terms::places(&terms)));
        for &place in &order {
            let (role, rank) = all[place as usize];
            let (role, rank) = [(None, None), (None, Some(place)), (Some(role), None), (Some(role), Some(rank))][wishes[place as usize] as usize];
            room.arrive(role, rank, &format!("m{}", place / 2)).unwrap();
        }
        let copies = &room.session.attempt.copies;
        let roles = [("chief", 1), ("worker", 8), ("ps", 2)].into_iter();
        let expected = roles.flat_map(|(role, count)| (0..count).map(move |index| format!("{role} {index}")));
        prop_assert!(copies.iter().map(name_of).eq(expected), "{}", room.cause());
        prop_assert!(copies.iter().map(|copy| copy.rank).eq((0..9).map(Some).chain([None; 2])));
        prop_assert_eq!(BTreeSet::from_iter(copies.iter().map(|copy| copy.port)).len(), 11);
        prop_assert_eq!(BTreeSet::from_iter(copies.iter().flat_map(|copy| copy.gpus.iter().map(|gpu| (&copy.machine, gpu)))).len(), 9);
        for (slot, &place) in (1..).zip(&order) {
            let (first, (role, rank)) = (copies.iter().find(|copy| copy.slot == slot).unwrap(), all[place as usize]);
            let wish = wishes[place as usize];
            prop_assert!(wish == 0 || first.role == role);
            let index = rank * if role == "worker" { 2 } else { 1 };
            prop_assert!(wish % 2 == 0 || first.index == index);
        }
    }

    #[test]
    fn repeated_calls_in_any_order_give_each_copy_each_rounds_values(turns in prop::collection::vec((0..3u32, any::<bool>()), 0..200)) {
        let (mut room, mut rounds) = (Room::full(terms(3, "")), [0u64; 3]);
        for (copy, is_answer_lost) in turns {
            let round = rounds[copy as usize];
            if let Some(values) = room.gather(copy, round, "").unwrap().filter(|_| !is_answer_lost) {
                prop_assert_eq!(values, Vec::from_iter((0..3).map(|other| Bytes::from(format!("{other}:{round}")))));
                rounds[copy as usize] += 1;
            }
        }
    }

    #[test]
    fn a_job_succeeds_only_if_no_copy_failed_or_was_lost_before_the_workers_ended(
        order in Just(Vec::from_iter(0..4u32)).prop_shuffle(),
        fates in prop::collection::vec(0..8u8, 4),
    ) {
        let (mut room, mut workers_left, mut first_failure) = (Room::full(terms(3, "ps=1")), 3, None);
        for &copy in &order {
            prop_assert!(!room.session.has_wound_down(room.now));
            match fates[copy as usize] {
                0 => room.pass(25, Some(copy as usize)),
                fate => room.exit(copy, (fate == 1).into()),
            }
            first_failure = first_failure.or((fates[copy as usize] < 2 && workers_left > 0).then_some(copy));
            workers_left -= u32::from(copy < 3);
        }
        prop_assert!(room.session.has_wound_down(room.now));
        let start = first_failure.map_or("every worker succeeded".to_owned(), |copy| name_of(&room.session.attempt.copies[copy as usize]));
        prop_assert!(room.cause().starts_with(&start), "{}", room.cause());
    }
}
