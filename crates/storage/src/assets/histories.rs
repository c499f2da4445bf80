//! Each user's events, in order. The file is as large as the log, so it is mapped and searched.

use gradhive_core::Result;

use super::Asset;
use super::arrays::{self, Arrays, Spill, are_ends_of, run};
use crate::store::Location;

/// A user's choice of an item.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Event {
    /// Its id.
    pub item: u64,
    /// A date counts as its seconds since 1970. It is 0 in a job that has no times.
    pub time: f64,
    /// Whether it is to be evaluated on, and was not trained on.
    pub is_held_out: bool,
}

/// A file of histories that is being written.
#[derive(Debug)]
pub struct HistoriesWriter {
    users: Spill<u64>,
    ends: Spill<u64>,
    items: Spill<u64>,
    times: Spill<f64>,
    held_out: Spill<u64>,
}

impl HistoriesWriter {
    /// Has no user yet.
    pub fn new() -> Result<Self> {
        let (users, ends, items) = (Spill::new()?, Spill::new()?, Spill::new()?);
        Ok(Self { users, ends, items, times: Spill::new()?, held_out: Spill::new()? })
    }

    /// Adds a user, whose id must be above those so far.
    pub fn add(&mut self, user: u64, events: impl Iterator<Item = Event>) -> Result<()> {
        for Event { item, time, is_held_out } in events {
            if is_held_out {
                self.held_out.push(self.items.len as u64)?;
            }
            self.items.push(item)?;
            self.times.push(time)?;
        }
        self.users.push(user)?;
        self.ends.push(self.items.len as u64)
    }

    /// Stores it as `file`.
    pub fn finish(self, file: &Location) -> Result<Asset> {
        let all = [
            self.users.into_array("users")?,
            self.ends.into_array("ends")?,
            self.items.into_array("items")?,
            self.times.into_array("times")?,
            self.held_out.into_array("held_out")?,
        ];
        arrays::write(file, all.into())
    }
}

/// An open file of histories.
#[derive(Debug)]
pub struct Histories(Arrays);

/// One user's part of [`Histories`].
#[derive(Clone, Copy, Debug, Default)]
pub struct UserEvents<'a> {
    /// The oldest first.
    pub items: &'a [u64],
    times: &'a [f64],
    /// The place of its first event in the file, and the places of those that are held out.
    start: u64,
    held_out: &'a [u64],
}

impl<'a> UserEvents<'a> {
    /// The oldest first.
    pub fn iter(self) -> impl Iterator<Item = Event> + 'a {
        (self.start..).zip(self.items.iter().zip(self.times)).map(move |(place, (&item, &time))| {
            Event { item, time, is_held_out: self.held_out.binary_search(&place).is_ok() }
        })
    }
}

impl Histories {
    /// Copies it to `TMPDIR`, and maps that.
    pub fn open(asset: &Asset) -> Result<Self> {
        let arrays = Arrays::open(asset)?;
        let [users, ends, items, held_out] =
            ["users", "ends", "items", "held_out"].map(|name| arrays.get::<u64>(name));
        let (ends, events, held_out) = (ends?, items?.len(), held_out?);
        arrays.require(
            users?.len() == ends.len()
                && are_ends_of(ends, events)
                && arrays.get::<f64>("times")?.len() == events
                && held_out.is_sorted()
                && held_out.last().is_none_or(|&last| last < events as u64),
        )?;
        Ok(Self(arrays))
    }

    fn numbers(&self, name: &str) -> &[u64] {
        self.0.get(name).expect("`open` has found it")
    }

    /// The users' ids, ascending.
    pub fn users(&self) -> &[u64] {
        self.numbers("users")
    }

    /// The events of `user`. One that it doesn't know has none.
    pub fn of(&self, user: u64) -> UserEvents<'_> {
        let Ok(number) = self.users().binary_search(&user) else { return UserEvents::default() };
        let (own, held_out) = (run(self.numbers("ends"), number), self.numbers("held_out"));
        let [first, end] =
            [own.start, own.end].map(|place| held_out.partition_point(|&at| at < place as u64));
        UserEvents {
            items: &self.numbers("items")[own.clone()],
            times: &self.0.get("times").expect("`open` has found it")[own.clone()],
            start: own.start as u64,
            held_out: &held_out[first..end],
        }
    }

    /// The items that its user had before the held-out event with this `number`.
    pub fn before_held_out(&self, number: usize) -> &[u64] {
        let Some(&place) = self.numbers("held_out").get(number) else { return &[] };
        let ends = self.numbers("ends");
        let own = run(ends, ends.partition_point(|&end| end <= place));
        &self.numbers("items")[own.start..place as usize]
    }
}
