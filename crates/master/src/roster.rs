//! Which process is each server. No clock, lock or socket.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

/// One process with a server's id, or with a worker's replica.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Seat {
    pub addr: String,
    pub incarnation: u64,
    pub pid: u32,
}

#[derive(Debug)]
struct Occupant {
    seat: Seat,
    heard: Instant,
    /// Whether the last ping was answered. `None` if only an earlier master has been in touch.
    answering: Option<bool>,
    leaving: bool,
}

/// What came of a server's offer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Seating {
    /// It has the seat, or had it already.
    Seated,
    /// It has the seat of one that this master knew, and that no longer answers.
    Replaced,
    /// Another has the seat, and answers.
    Taken,
    /// It is leaving, and holds nothing that the job needs.
    Dismissed,
}

#[derive(Debug)]
pub(crate) struct Roster {
    seats: BTreeMap<u32, Occupant>,
}

impl Roster {
    /// Begins with the servers of an earlier master, which may or may not live.
    pub(crate) fn new(inherited: &[Seat], now: Instant) -> Self {
        let occupant = |seat: &Seat| Occupant {
            seat: seat.clone(),
            heard: now,
            answering: None,
            leaving: false,
        };
        Self { seats: (0..).zip(inherited.iter().map(occupant)).collect() }
    }

    pub(crate) fn seat(&self, id: u32) -> Option<&Seat> {
        self.seats.get(&id).map(|occupant| &occupant.seat)
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = (u32, &Seat)> {
        self.seats.iter().map(|(&id, occupant)| (id, &occupant.seat))
    }

    pub(crate) fn answers(&self, id: u32) -> bool {
        self.seats.get(&id).is_some_and(|occupant| occupant.answering == Some(true))
    }

    /// The first `count` servers, if all of them answer.
    pub(crate) fn full(&self, count: u32) -> Option<Vec<Seat>> {
        (0..count).map(|id| self.seat(id).filter(|_| self.answers(id)).cloned()).collect()
    }

    /// Whether each of `seats` is still held by the same process.
    pub(crate) fn still_has(&self, seats: &[Seat]) -> bool {
        (0..).zip(seats).all(|(id, seat)| self.seat(id) == Some(seat))
    }

    /// The servers that were told to end, and wait for a checkpoint.
    pub(crate) fn leaving(&self) -> impl Iterator<Item = u32> {
        self.seats.iter().filter(|(_, occupant)| occupant.leaving).map(|(&id, _)| id)
    }

    /// A server says where it is. That doesn't show that it can be reached there: a ping does.
    pub(crate) fn offer(&mut self, id: u32, seat: Seat, leaving: bool, now: Instant) -> Seating {
        let answering = match self.seats.get_mut(&id) {
            Some(occupant) if occupant.seat.incarnation == seat.incarnation => {
                occupant.leaving |= leaving;
                return Seating::Seated;
            }
            _ if leaving => return Seating::Dismissed,
            occupant => occupant.and_then(|occupant| occupant.answering),
        };
        if answering == Some(true) {
            return Seating::Taken;
        }
        self.seats.insert(id, Occupant { seat, heard: now, answering: Some(true), leaving });
        if answering.is_some() { Seating::Replaced } else { Seating::Seated }
    }

    /// The outcome of a ping meant for `incarnation`.
    pub(crate) fn note_ping(&mut self, id: u32, incarnation: u64, answered: bool, now: Instant) {
        match self.seats.get_mut(&id).filter(|occupant| occupant.seat.incarnation == incarnation) {
            Some(occupant) if answered => (occupant.heard, occupant.answering) = (now, Some(true)),
            Some(occupant) => occupant.answering = occupant.answering.map(|_| false),
            None => {}
        }
    }

    /// Empties a seat. True if this master had been in touch with its server.
    pub(crate) fn vacate(&mut self, id: u32) -> bool {
        self.seats.remove(&id).is_some_and(|occupant| occupant.answering.is_some())
    }

    /// The servers that have answered no ping for `silence`.
    pub(crate) fn silent(&self, silence: Duration, now: Instant) -> Vec<u32> {
        let is_silent =
            |occupant: &Occupant| now.saturating_duration_since(occupant.heard) >= silence;
        self.seats.iter().filter(|(_, occupant)| is_silent(occupant)).map(|(&id, _)| id).collect()
    }

    /// For a master that was itself paused, and so heard nobody.
    pub(crate) fn restart_timers(&mut self, now: Instant) {
        self.seats.values_mut().for_each(|occupant| occupant.heard = now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seat(incarnation: u64) -> Seat {
        Seat { addr: format!("host:{incarnation}"), incarnation, pid: 1 }
    }

    #[test]
    fn a_seat_changes_hands_only_once_its_server_misses_a_ping() {
        let now = Instant::now();
        let mut roster = Roster::new(&[], now);
        assert_eq!(
            [1, 2].map(|n| roster.offer(0, seat(n), false, now)),
            [Seating::Seated, Seating::Taken]
        );
        roster.note_ping(0, 1, false, now);
        assert_eq!(
            (roster.full(1), roster.offer(0, seat(2), false, now)),
            (None, Seating::Replaced)
        );
        // The first wakes up, and a late ping of it fails.
        roster.note_ping(0, 1, false, now);
        assert_eq!(roster.offer(0, seat(1), false, now), Seating::Taken);
        assert!(roster.still_has(&[seat(2)]) && !roster.still_has(&[seat(1)]));
    }

    #[test]
    fn an_earlier_masters_servers_count_once_they_answer() {
        let (start, silence) = (Instant::now(), Duration::from_secs(9));
        let mut roster = Roster::new(&[seat(1), seat(2)], start);
        roster.note_ping(0, 1, true, start + silence);
        assert_eq!((roster.full(1), roster.full(2)), (Some(vec![seat(1)]), None));
        assert_eq!(roster.silent(silence, start + silence), [1]);
        assert_eq!(roster.offer(1, seat(3), true, start), Seating::Dismissed);
    }
}
