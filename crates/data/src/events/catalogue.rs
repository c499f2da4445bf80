//! Makes the catalogue: from `--candidates`, or else from the training data.

use std::cmp::Reverse;

use gradhive_core::settings::Settings;
use gradhive_core::{Result, count, quoted};
use gradhive_model::Schema;
use gradhive_model::item_counts::ItemCounts;
use gradhive_storage::assets::Catalogue;

use super::entities::Entities;
use super::reading::{Source, retrieval, unlabelled};
use super::sort::{Origin, Sorter};
use super::timeline;
use crate::format::DataFile;
use crate::{BadRecords, Notes, Pinned};

/// The catalogue of those `items` that are `wanted`. Their order goes by their counts, so that it is
/// also the ranking for a user who has no history.
pub(super) fn of_items(
    items: &Entities,
    counts: ItemCounts,
    wanted: impl Fn(u64) -> bool,
) -> Catalogue {
    let ids = items.values.ids();
    let mut order =
        Vec::from_iter((0..ids.len() as u32).filter(|&place| wanted(ids[place as usize])));
    order.sort_by_cached_key(|&place| {
        (Reverse(counts.count(ids[place as usize])), ids[place as usize])
    });
    let features = items.features().select(&items.schema, &order);
    Catalogue { items: items.values.select(&order), features, counts }
}

/// That of `--candidates`, for a model that was trained on items with these `counts`.
pub(super) fn of_candidates(
    (schema, counts): (&Schema, ItemCounts),
    settings: &Settings,
    notes: &mut Notes,
) -> Result<(Catalogue, Pinned)> {
    // The log's column names are not this file's.
    let settings =
        Settings { column_names: Default::default(), split_by: None, ..settings.clone() };
    let (side, item) = (unlabelled(schema.side(true)), &retrieval(schema).item);
    let mut read = || {
        let source = Source::open(&settings.candidates.0, (side.clone(), None), &settings, notes)?;
        source.read(
            (item, side.clone()),
            (None, false),
            &mut Sorter::default(),
            &mut BadRecords::strict(),
        )
    };
    let found = read().map_err(|error| error.within("--candidates"))?;
    let new = found.listed.values.ids().iter().filter(|&&id| counts.count(id) == 0).count();
    if new > 0 {
        let (new, all) = (count(new as u64, "candidate"), found.listed.values.ids().len());
        notes.add_always(format!("note: {new} of {all} had no event in training"));
    }
    Ok((of_items(&found.listed, counts, |_| true), found.pinned))
}

/// The held-out events, by their items.
#[derive(Default)]
pub(super) struct HeldOut {
    items: std::collections::HashMap<u64, (u64, Origin)>,
    /// The events that can't be hits, since their users have seen their items.
    repeats: u64,
}

impl HeldOut {
    pub(super) fn add(&mut self, item: u64, (events, origin): (u64, Origin)) {
        let own = self.items.entry(item).or_insert((0, origin));
        *own = (own.0 + events, own.1.min(origin));
    }

    /// Counts those among one user's `entries`.
    pub(super) fn add_repeats(&mut self, entries: &[timeline::Entry], schema: &Schema) {
        let roles = retrieval(schema);
        if roles.has_histories() && !roles.includes_seen {
            self.repeats += timeline::count_repeats(entries);
        }
    }

    /// Refuses a `catalogue` of `--candidates` that lacks one of these items, which are among the `items` of `files`.
    /// That of the training data can't have new ones, so there it only tells of them.
    pub(super) fn check(
        mut self,
        catalogue: &Catalogue,
        (items, files): (&Entities, &[DataFile]),
        settings: &Settings,
        notes: &mut Notes,
    ) -> Result<()> {
        let all: u64 = self.items.values().map(|(events, _)| events).sum();
        if self.repeats > 0 {
            notes.add_always(format!(
                "note: {} of the {all} events to evaluate on count as misses, since their users have had \
                 those items before; to recommend such items, train with --include-seen",
                self.repeats
            ));
        }
        catalogue.items.ids().iter().for_each(|id| _ = self.items.remove(id));
        let Some((&item, &(_, origin))) = self.items.iter().min_by_key(|(_, (_, origin))| *origin)
        else {
            return Ok(());
        };
        let text = items.place_of(item).map(|place| items.values.text(place)).unwrap_or_default();
        let name = quoted(&String::from_utf8_lossy(text));
        let lacking: u64 = self.items.values().map(|(events, _)| events).sum();
        if settings.candidates.0.is_empty() {
            let first = origin.blame(files, name).message;
            notes.add_always(format!(
                "note: {lacking} of the {all} events to evaluate on count as misses, since the catalogue lacks their items, as at {first}"
            ));
            return Ok(());
        }
        let why = format!(
            "the item {name} is not in --candidates, which lacks the items of {lacking} of the {all} events to evaluate on; \
             add them to it, or leave those events out"
        );
        Err(origin.blame(files, why))
    }
}
