//! One attempt's barriers. No clock, lock or socket.

use std::collections::BTreeMap;
use std::time::Instant;

use bytes::Bytes;

use crate::kv_store::MAX_BYTES;

/// One copy's call of `all_gather`.
#[derive(Debug)]
pub(crate) struct Arrival<'a> {
    pub copy: u32,
    pub call: u64,
    pub name: &'a str,
    pub value: &'a Bytes,
    pub deadline: Instant,
}

#[derive(Debug)]
struct Round {
    name: String,
    deadline: Instant,
    calls: BTreeMap<u32, (u64, Bytes)>,
}

impl Round {
    fn has(&self, arrival: &Arrival) -> bool {
        self.calls.get(&arrival.copy).is_some_and(|(call, _)| *call == arrival.call)
    }
}

/// Why a gathering can never be completed.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Clash {
    /// This copy waits at a barrier of that name.
    Elsewhere(u32, String),
    Twice,
    TooLarge,
}

/// The gatherings of the copies numbered below `size`. No copy can be two ahead of another, so two are kept.
#[derive(Debug, Default)]
pub(crate) struct Rounds {
    size: u32,
    open: Option<Round>,
    last: Option<Round>,
}

impl Rounds {
    pub(crate) fn new(size: u32) -> Self {
        Self { size, ..Self::default() }
    }

    /// All the values, if `arrival` is of a gathering that is complete.
    pub(crate) fn result(&self, arrival: &Arrival) -> Option<Vec<Bytes>> {
        let round = self.last.as_ref().filter(|round| round.has(arrival))?;
        Some(round.calls.values().map(|(_, value)| value.clone()).collect())
    }

    /// Adds it to the open gathering, unless it is there.
    pub(crate) fn arrive(&mut self, arrival: &Arrival) -> Result<(), Clash> {
        let round = self.open.get_or_insert_with(|| Round {
            name: arrival.name.to_owned(),
            deadline: arrival.deadline,
            calls: BTreeMap::new(),
        });
        if round.has(arrival) {
            return Ok(());
        }
        if let Some(&first) = round.calls.keys().next().filter(|_| round.name != arrival.name) {
            return Err(Clash::Elsewhere(first, round.name.clone()));
        }
        if round.calls.insert(arrival.copy, (arrival.call, arrival.value.clone())).is_some() {
            return Err(Clash::Twice);
        }
        if round.calls.values().map(|(_, value)| value.len()).sum::<usize>() > MAX_BYTES {
            return Err(Clash::TooLarge);
        }
        round.deadline = round.deadline.min(arrival.deadline);
        if round.calls.len() as u32 == self.size {
            self.last = self.open.take();
        }
        Ok(())
    }

    /// The open gathering's name and deadline, and those whom it waits for.
    pub(crate) fn awaited(&self) -> Option<(&str, Instant, impl Iterator<Item = u32>)> {
        let round = self.open.as_ref()?;
        Some((
            &round.name,
            round.deadline,
            (0..self.size).filter(|copy| !round.calls.contains_key(copy)),
        ))
    }
}
