//! Joins a user's events in some data with those that a model has stored.

use std::collections::{HashMap, HashSet};

use gradhive_core::Result;
use gradhive_storage::assets::Event;

use super::sort::Origin;
use crate::format::DataFile;

/// Times above the first number tell the date, and differ by the second factor only if their units do.
const LEAST_CLOCK_TIME: f64 = 1e6;
const UNIT_FACTOR: f64 = 30.0;

/// An event, and its row if it is in the data at hand.
pub(super) type Entry = (Event, Option<Origin>);

/// All of a user's events, the oldest first. A `given` event with the item and the time of a `stored`
/// one is that same event, so a whole log and only its new part give the same result.
pub(super) fn join(stored: impl Iterator<Item = Event>, given: &[(Event, Origin)]) -> Vec<Entry> {
    let mut all = Vec::from_iter(stored.map(|event| (Event { is_held_out: false, ..event }, None)));
    let key = |event: &Event| (event.item, event.time.to_bits());
    let mut unmatched = HashMap::<_, Vec<usize>>::new();
    for (place, (event, _)) in all.iter().enumerate().rev() {
        unmatched.entry(key(event)).or_default().push(place);
    }
    for &(event, origin) in given {
        match unmatched.get_mut(&key(&event)).and_then(Vec::pop) {
            Some(place) => all[place] = (event, Some(origin)),
            None => all.push((event, Some(origin))),
        }
    }
    all.sort_by(|a, b| a.0.time.total_cmp(&b.0.time));
    all
}

/// Refuses `given` times that can't be put in order with the `stored` ones, as milliseconds with seconds.
pub(super) fn check_unit(
    mut stored: impl Iterator<Item = Event>,
    given: &[(Event, Origin)],
    files: &[DataFile],
) -> Result<()> {
    let Some((Event { time: known, .. }, &(Event { time, .. }, origin))) =
        stored.next().zip(given.first())
    else {
        return Ok(());
    };
    if time.min(known) > LEAST_CLOCK_TIME && time.max(known) > UNIT_FACTOR * time.min(known) {
        let why = format!(
            "this time reads as {time}, but the model has this user's events at times like {known}; \
             write times as its training data did, where a date counts as its seconds since 1970"
        );
        return Err(origin.blame(files, why));
    }
    Ok(())
}

/// Whether an event is among those of the `stored` ones that have been trained on.
pub(super) fn is_trained(stored: impl Iterator<Item = Event>) -> impl Fn(&Event) -> bool {
    let key = |event: &Event| (event.item, event.time.to_bits());
    let trained =
        HashSet::<_>::from_iter(stored.filter(|own| !own.is_held_out).map(|own| key(&own)));
    move |event| trained.contains(&key(event))
}

/// The held-out events whose item their user has had before.
pub(super) fn count_repeats(entries: &[Entry]) -> u64 {
    let mut seen = HashSet::new();
    entries.iter().filter(|(event, _)| !seen.insert(event.item) && event.is_held_out).count() as u64
}

/// Holds out the `last` events of the data at hand, and no others. A user's first event stays, since
/// nothing comes before it to predict it from.
pub(super) fn hold_out_last(entries: &mut [Entry], last: u32) {
    let given = entries.iter_mut().rev().filter(|(_, origin)| origin.is_some());
    for (from_end, (event, _)) in (0..).zip(given) {
        event.is_held_out = from_end < last;
    }
    if let Some((first, _)) = entries.first_mut() {
        first.is_held_out = false;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::Position;

    #[test]
    fn a_given_event_takes_the_place_of_its_stored_twin_and_a_new_one_follows_its_time() {
        let event = |(item, time): (u64, u8)| Event { item, time: time.into(), is_held_out: false };
        let stored = [(1, 1), (2, 2), (3, 2), (2, 2), (4, 5)].map(event);
        let origin = Origin::new(0, Position::default());
        let given = [(2, 2), (9, 2), (4, 4)].map(|own| (event(own), origin));
        let mut all = join(stored.into_iter(), &given);
        hold_out_last(&mut all, 2);
        let shown = |(event, origin): &Entry| (event.item, origin.is_some(), event.is_held_out);
        assert_eq!(
            Vec::from_iter(all.iter().map(shown)),
            [
                (1, false, false),
                (2, true, false),
                (3, false, false),
                (2, false, false),
                (9, true, true),
                (4, true, true),
                (4, false, false)
            ]
        );
    }
}
