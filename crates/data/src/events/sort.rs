//! Sorts a log by user and time, in bounded memory: runs are sorted in memory, kept in a temporary
//! file, and merged.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use gradhive_core::{Error, Result};
use gradhive_storage::assets::Event;

use crate::format::{DataFile, Position};
use crate::histogram::Sortable;
use crate::subset::Time;

/// 32 MiB.
const RUN_EVENTS: usize = 1 << 20;
/// Read from a run at a time.
const PIECE_EVENTS: usize = 1 << 10;
/// A user's events are all in memory at once.
const MOST_EVENTS_OF_A_USER: usize = 1 << 22;
const LINE_BITS: u32 = 40;

/// Where an event is in the data. Events of one time keep this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Origin(u64);

impl Origin {
    pub(super) fn new(file: usize, at: Position) -> Self {
        Self((file as u64) << LINE_BITS | at.lines)
    }

    /// The error for this row of `files`.
    pub(super) fn blame(self, files: &[DataFile], why: String) -> Error {
        let at = Position { offset: 0, lines: self.0 % (1 << LINE_BITS) };
        files[(self.0 >> LINE_BITS) as usize].malformed(at, why)
    }
}

/// The user, the time, the origin with whether it is held out, and the item. They sort in that order.
type Packed = [u64; 4];

fn no_room(error: io::Error) -> Error {
    Error::failed(format!(
        "can't sort the events: {error}; point TMPDIR at a folder with room for 32 bytes each"
    ))
}

pub(super) struct Sorter {
    run_events: usize,
    current: Vec<Packed>,
    /// Once there is a run to keep.
    file: Option<File>,
    /// The events that each run in the file has.
    runs: Vec<Range<usize>>,
}

impl Default for Sorter {
    fn default() -> Self {
        Self { run_events: RUN_EVENTS, current: Vec::new(), file: None, runs: Vec::new() }
    }
}

impl Sorter {
    pub(super) fn push(&mut self, user: u64, event: Event, origin: Origin) -> Result<()> {
        let time = Time { number: event.time, is_date: false }.key();
        self.current.push([user, time, origin.0 << 1 | u64::from(event.is_held_out), event.item]);
        if self.current.len() == self.run_events {
            self.keep_run().map_err(no_room)
        } else {
            Ok(())
        }
    }

    fn keep_run(&mut self) -> io::Result<()> {
        let mut file = self.file.take().map_or_else(tempfile::tempfile, Ok)?;
        self.current.sort_unstable();
        file.write_all(bytemuck::cast_slice(&self.current))?;
        let start = self.runs.last().map_or(0, |run| run.end);
        self.runs.push(start..start + self.current.len());
        self.current.clear();
        self.file = Some(file);
        Ok(())
    }

    /// Gives `take` each user's events, the oldest first, in the order of the users' ids. They were read from `files`.
    pub(super) fn each_user(
        mut self,
        files: &[DataFile],
        mut take: impl FnMut(u64, &[(Event, Origin)]) -> Result<()>,
    ) -> Result<()> {
        self.current.sort_unstable_by(|a, b| b.cmp(a));
        // Each has what is left of it in the file, and its next events in reverse.
        let mut runs = Vec::from_iter(self.runs.into_iter().map(|rest| (rest, Vec::new())));
        runs.push((0..0, self.current));
        let count = runs.len();
        let mut next_of = |run: usize| {
            let (rest, piece) = &mut runs[run];
            if let Some(file) = self.file.as_ref().filter(|_| piece.is_empty()) {
                piece.resize(rest.len().min(PIECE_EVENTS), Packed::default());
                let offset = (rest.start * size_of::<Packed>()) as u64;
                file.read_exact_at(bytemuck::cast_slice_mut(piece), offset).map_err(no_room)?;
                rest.start += piece.len();
                piece.reverse();
            }
            Result::<_>::Ok(piece.pop().map(|packed| Reverse((packed, run))))
        };
        let (mut heads, mut own) = (BinaryHeap::new(), Vec::new());
        for run in 0..count {
            heads.extend(next_of(run)?);
        }
        while let Some(Reverse(([user, time, origin, item], run))) = heads.pop() {
            heads.extend(next_of(run)?);
            let event = Event { item, time: Time::number_of(time), is_held_out: origin & 1 == 1 };
            own.push((event, Origin(origin >> 1)));
            if own.len() > MOST_EVENTS_OF_A_USER {
                let why = format!(
                    "this row's user has over {MOST_EVENTS_OF_A_USER} events; leave that user out, or check that the column holds users"
                );
                return Err(Origin(origin >> 1).blame(files, why));
            }
            if heads.peek().is_none_or(|Reverse((next, _))| next[0] != user) {
                take(user, &own)?;
                own.clear();
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use gradhive_core::random::{Purpose, Rng};

    use super::*;

    #[test]
    fn any_size_of_run_gives_each_user_its_events_by_time_and_then_by_row() {
        for seed in 0..100 {
            let mut rng = Rng::new(seed, Purpose::Holdout, &[]);
            let mut sorter = Sorter { run_events: 1 + rng.below(3000), ..Sorter::default() };
            let mut expected = Vec::new();
            for lines in 0..rng.below(5000) as u64 {
                let (user, time) = (rng.below(40) as u64, rng.below(20) as f64 - 9.5);
                let event = Event { item: rng.bits(), time, is_held_out: rng.below(2) == 0 };
                let origin = Origin::new(1, Position { offset: 0, lines });
                sorter.push(user, event, origin).unwrap();
                expected.push((user, (event, origin)));
            }
            expected.sort_by(|a, b| a.0.cmp(&b.0).then(a.1.0.time.total_cmp(&b.1.0.time)));
            let mut found = Vec::new();
            let take = |user, own: &[_]| {
                assert!(found.last().is_none_or(|&(last, _)| last < user));
                found.extend(own.iter().map(|&event| (user, event)));
                Ok(())
            };
            sorter.each_user(&[], take).unwrap();
            assert_eq!(found, expected, "seed {seed}");
        }
    }
}
