//! Reads events that come after training: to evaluate on, or to recommend from.

use std::ops::Range;

use gradhive_core::{Error, Result, count};
use gradhive_model::Schema;
use gradhive_model::values::Columns;
use gradhive_storage::assets::{Asset, Catalogue, Histories, HistoriesWriter, Values};

use super::catalogue::HeldOut;
use super::reading::{Source, retrieval, unlabelled};
use super::records::RecordWriter;
use super::sort::Sorter;
use super::{Preparing, RankingFiles, timeline};
use crate::needs::sparse_column;
use crate::scan::open_to_read;
use crate::{BadRecords, Dataset, Notes};

/// The histories of the users in such data, with what the model has stored of them.
const JOINED_HISTORIES: &str = "joined-histories.safetensors";

impl Preparing<'_> {
    /// Makes a record of each event in the validation data, whose history is all that its user did before it.
    /// Also gives those users' whole histories.
    pub(crate) fn validate_on_log(
        &mut self,
        schema: &Schema,
        (catalogue, stored): (&Catalogue, &Asset),
    ) -> Result<(Dataset, Asset)> {
        let (settings, stored, mut sorter) =
            (self.settings, Histories::open(stored)?, Sorter::default());
        let source = self.open_log(&settings.validation_data.0, schema, settings)?;
        let listed = (retrieval(schema).item.as_str(), schema.side(true));
        let found = source.read(listed, (None, true), &mut sorter, self.bad)?;
        let mut records = RecordWriter::new(self.folder.join(super::VALIDATION_RECORDS), schema)?;
        let (mut histories, mut held_out, mut trained) =
            (HistoriesWriter::new()?, HeldOut::default(), 0);
        sorter.each_user(&source.files, |user, given| {
            timeline::check_unit(stored.of(user).iter(), given, &source.files)?;
            let mut entries = timeline::join(stored.of(user).iter(), given);
            if let Some(last) = settings.hold_out_last {
                timeline::hold_out_last(&mut entries, last);
            }
            held_out.add_repeats(&entries, schema);
            let is_trained = timeline::is_trained(stored.of(user).iter());
            for (event, origin) in entries.iter().filter(|(event, _)| event.is_held_out) {
                origin.iter().for_each(|&origin| held_out.add(event.item, (1, origin)));
                trained += u64::from(is_trained(event));
            }
            records.add_held_out(user, &entries)?;
            histories.add(user, entries.into_iter().map(|(event, _)| event))
        })?;
        if trained > 0 {
            self.notes.add_always(format!(
                "warning: the model has trained on {trained} of the {} to evaluate on, which flatters it; \
                 give only later events, or hold these out of its training",
                count(records.targets, "event")
            ));
        }
        held_out.check(catalogue, (&found.listed, &source.files), settings, self.notes)?;
        self.pinned.add(found.pinned);
        Ok((records.finish(settings)?, histories.finish(&self.folder.join(JOINED_HISTORIES))?))
    }

    /// Checks that the `catalogue` has the items of `validation` data whose rows are scored as they are.
    pub(crate) fn check_items(
        &mut self,
        validation: &Dataset,
        schema: &Schema,
        catalogue: &Catalogue,
    ) -> Result<()> {
        let (mut schema, mut held_out) = (schema.clone(), HeldOut::default());
        // With no user, nothing is sorted.
        schema.retrieval.iter_mut().for_each(|roles| roles.user = None);
        let (source, item) = (Source::of_dataset(validation, &schema), &retrieval(&schema).item);
        let (listed, bad) = (schema.with_only(|name| name == item), &mut BadRecords::new(u32::MAX));
        let found = source.read((item, listed), (None, true), &mut Sorter::default(), bad)?;
        found.counts.into_iter().for_each(|(item, own)| held_out.add(item, own));
        held_out.check(catalogue, (&found.listed, &source.files), self.settings, self.notes)
    }

    /// Reads the users in the validation data, which may be a log of their events too.
    pub fn users(&mut self, schema: &Schema, files: &RankingFiles) -> Result<Users> {
        let (roles, settings, paths) =
            (retrieval(schema), self.settings, &self.settings.validation_data.0);
        let Some(user) = &roles.user else {
            return Err(Error::input(
                "the model doesn't know which feature is the user; train it again with `user=COLUMN` beside its `item`",
            ));
        };
        let side = match roles.has_histories() {
            true => schema.with_only(|name| name == user),
            false => unlabelled(schema.side(false)),
        };
        let first =
            open_to_read(paths, (&side, false), settings, &mut Notes::default())?.swap_remove(0);
        let item = &schema.sparse[schema.sparse_place(&roles.item).expect("the item is a feature")];
        let has_events = first.column(sparse_column(item)).is_ok();
        let is_read = |name: &String| side.has_feature(name) || (has_events && *name == roles.item);
        let mut read = schema.with_only(is_read);
        // Of a log with a label, only the positive records are events.
        if !has_events || schema.labels.iter().any(|label| first.column(&label.name).is_err()) {
            read = unlabelled(read);
        }
        let time = roles.time.as_deref().filter(|_| has_events);
        let (source, mut sorter) =
            (Source::open(paths, (read, time), settings, self.notes)?, Sorter::default());
        let found = source.read((user, side), (None, false), &mut sorter, self.bad)?;

        let (stored, mut joined) = (Histories::open(&files.histories)?, HistoriesWriter::new()?);
        sorter.each_user(&source.files, |user, given| {
            timeline::check_unit(stored.of(user).iter(), given, &source.files)?;
            let mut entries = timeline::join(stored.of(user).iter(), given);
            // The recommendations are those of the moment after the user's last event in the data.
            let last = entries.iter().rposition(|(_, origin)| origin.is_some());
            if let Some(last) = last.filter(|_| roles.has_histories()) {
                entries.truncate(last + 1);
            }
            joined.add(user, entries.into_iter().map(|(event, _)| event))
        })?;
        let joined = Histories::open(&joined.finish(&self.folder.join(JOINED_HISTORIES))?)?;
        let (features, side) = (found.listed.features(), (*found.listed.schema).clone());
        self.pinned.add(found.pinned);
        Ok(Users { values: found.listed.values, features, side, joined })
    }
}

/// The users to recommend to, in the order in which they first come in the data.
pub struct Users {
    /// Their ids and values.
    pub values: Values,
    /// All the events of those who have any in the data.
    pub joined: Histories,
    features: Columns,
    side: Schema,
}

impl Users {
    /// Some of them, as records of the model's `schema` that have no item and no history.
    pub fn records(&self, some: Range<usize>, schema: &Schema) -> Columns {
        let places = Vec::from_iter(some.start as u32..some.end as u32);
        self.features.select(&self.side, &places).recast(&self.side, schema)
    }
}
