//! Makes a retrieval job's catalogue and histories from its training data, and the records of a model of histories.

use std::collections::HashMap;

use gradhive_core::settings::Settings;
use gradhive_core::{Error, Result, count};
use gradhive_model::Schema;
use gradhive_model::item_counts::ItemCounts;
use gradhive_storage::Saved;
use gradhive_storage::assets::{self, Catalogue, Event, Histories, HistoriesWriter, Values};

use super::catalogue::{self, HeldOut};
use super::entities::Entities;
use super::reading::{Source, retrieval};
use super::records::RecordWriter;
use super::sort::{Origin, Sorter};
use super::{Preparing, RankingFiles, timeline};
use crate::format::DataFile;
use crate::subset::Subset;
use crate::{BadRecords, Dataset, holdout};

/// What a retrieval job has made of its training data.
pub(crate) struct Trained {
    pub files: RankingFiles,
    pub catalogue: Catalogue,
    /// Every item that has been trained on, with its value.
    pub items: Values,
    /// The positive records.
    pub positives: u64,
    /// With histories: the records to train on, and any that are held out.
    pub records: Option<(Dataset, Option<Dataset>)>,
}

/// The catalogue and the histories of a warm start's source, if they are of the same users and items.
fn inherited(source: Option<&Saved>, schema: &Schema) -> Result<Option<(Catalogue, Histories)>> {
    let Some(source) = source else { return Ok(None) };
    let (saved, roles) = (&source.model().inputs, retrieval(schema));
    let is_same = saved.retrieval.as_ref().is_some_and(|own| {
        (&own.user, &own.item, own.has_histories())
            == (&roles.user, &roles.item, roles.has_histories())
    });
    let Some(files) = RankingFiles::of(source).filter(|_| is_same) else { return Ok(None) };
    let mut catalogue = Catalogue::read(&files.catalogue, saved)?;
    catalogue.features = catalogue.features.recast(&saved.side(true), &schema.side(true));
    Ok(Some((catalogue, Histories::open(&files.histories)?)))
}

impl Preparing<'_> {
    /// Reads the log of a job with histories.
    pub(crate) fn train_on_log(
        &mut self,
        schema: &mut Schema,
        warm: Option<&Saved>,
    ) -> Result<Trained> {
        let roles = retrieval(schema);
        // A split at random would put a user's future in training.
        let split_by = self
            .settings
            .validation_split
            .and(self.settings.split_by.clone().or(roles.time.clone()));
        let settings = Settings { split_by, ..self.settings.clone() };
        let mut source = self.open_log(&settings.training_data.0, schema, &settings)?;
        let subset = holdout::training_side(&mut source.files, (&settings, self.bad), self.notes)?;
        let shown = source.files.iter().find_map(|file| file.conventions.date_order);
        schema.date_order = shown.or(schema.date_order);
        self.train_on((&source, subset), schema, warm)
    }

    /// Reads the `training` data of a job that trains on its rows as they are.
    pub(crate) fn train_on_rows(
        &mut self,
        training: &Dataset,
        schema: &Schema,
        warm: Option<&Saved>,
    ) -> Result<Trained> {
        let source = Source::of_dataset(training, schema);
        // Any bad records have been counted already.
        let (bad, notes) = (&mut BadRecords::new(u32::MAX), &mut *self.notes);
        Preparing { bad, notes, pinned: self.pinned, ..*self }.train_on(
            (&source, training.subset.clone()),
            schema,
            warm,
        )
    }

    fn train_on(
        &mut self,
        (source, subset): (&Source, Option<Subset>),
        schema: &Schema,
        warm: Option<&Saved>,
    ) -> Result<Trained> {
        let (roles, mut sorter) = (retrieval(schema), Sorter::default());
        let mut read =
            |side| source.read((&roles.item, schema.side(true)), side, &mut sorter, self.bad);
        let mut found = read((subset.clone(), false))?;
        let later = subset.map(|own| read((Some(own.held_out()), true))).transpose()?;
        let (earlier, stored) = inherited(warm, schema)?.unzip();
        let mut items = Entities::new(found.listed.schema.clone());
        earlier.iter().for_each(|own| items.add(&own.items, &own.features));
        later.iter().for_each(|own| items.merge(&own.listed));
        items.merge(&found.listed);

        let mut users = Users::new(self, schema)?;
        later
            .into_iter()
            .flat_map(|own| own.counts)
            .for_each(|(item, own)| users.held_out.add(item, own));
        users.add_all((sorter, &source.files), stored.as_ref(), &mut found.counts)?;

        let mut counts =
            HashMap::<_, _>::from_iter(found.counts.iter().map(|(&id, &(count, _))| (id, count)));
        let positives = counts.values().sum();
        // An item that only a warm start's source has trained on counts as rare.
        for &id in earlier.iter().flat_map(|own| own.counts.parts().0) {
            counts.entry(id).and_modify(|count| *count = 1.max(*count)).or_insert(1);
        }
        let counts = ItemCounts::new(counts.into_iter());
        // An item that has had only negative records has been trained on too.
        let is_trained =
            |id| counts.count(id) > 0 || (roles.has_label && found.listed.place_of(id).is_some());
        let trained = catalogue::of_items(&items, counts.clone(), is_trained);
        let Users { histories, records, held_out, count: user_count, .. } = users;
        let records = records.map(|own| self.finish_records(own)).transpose()?;
        if trained.items.ids().is_empty() {
            return Err(Error::input("no record has an item; check the column that `item` names"));
        }
        let (values, catalogue) =
            (trained.items.clone(), self.candidates(schema, &counts)?.unwrap_or(trained));
        if roles.ranks {
            held_out.check(&catalogue, (&items, &source.files), self.settings, self.notes)?;
            let sizes = [(user_count, "user"), (catalogue.items.ids().len() as u64, "item")];
            let [users, items] = sizes.map(|(number, noun)| count(number, noun));
            let users = if roles.user.is_some() { format!(" of {users}") } else { String::new() };
            self.notes.add_always(format!(
                "{}{users}, and a catalogue of {items}",
                count(positives, "event")
            ));
        }
        if roles.has_histories() {
            self.pinned.add(found.pinned);
        }
        let files = RankingFiles {
            catalogue: catalogue.write(&self.folder.join(assets::CATALOGUE))?,
            histories: histories.finish(&self.folder.join(assets::HISTORIES))?,
        };
        Ok(Trained { files, catalogue, items: values, positives, records })
    }

    fn finish_records(
        &self,
        [training, validation]: [RecordWriter; 2],
    ) -> Result<(Dataset, Option<Dataset>)> {
        let settings = self.settings;
        let holds_out = settings.hold_out_last.is_some() || settings.validation_split.is_some();
        if training.targets == 0 {
            let remedy = if holds_out {
                "give more data, or hold out less"
            } else {
                "check the column that `user` names"
            };
            return Err(Error::input(format!(
                "no user has two events to train on, so there is no next item to learn; {remedy}"
            )));
        }
        if settings.hold_out_last.is_some() && validation.targets == 0 {
            return Err(Error::input(
                "--hold-out-last finds no event that the warm start's source hasn't trained on; give newer events, or drop it",
            ));
        }
        let validation = (validation.targets > 0).then(|| validation.finish(settings));
        Ok((training.finish(settings)?, validation.transpose()?))
    }
}

/// Takes each user's events in turn.
struct Users<'a> {
    schema: &'a Schema,
    histories: HistoriesWriter,
    /// For training and for validation.
    records: Option<[RecordWriter<'a>; 2]>,
    hold_out_last: Option<u32>,
    held_out: HeldOut,
    count: u64,
}

impl<'a> Users<'a> {
    fn new(job: &Preparing, schema: &'a Schema) -> Result<Self> {
        let writer = |name| RecordWriter::new(job.folder.join(name), schema);
        let records = match retrieval(schema).has_histories() {
            true => Some([writer(super::TRAINING_RECORDS)?, writer(super::VALIDATION_RECORDS)?]),
            false => None,
        };
        let (histories, hold_out_last) = (HistoriesWriter::new()?, job.settings.hold_out_last);
        Ok(Self {
            schema,
            histories,
            records,
            hold_out_last,
            held_out: HeldOut::default(),
            count: 0,
        })
    }

    /// Adds the users in the `sorter` and those that a warm start's source has `stored`, in the order of their ids.
    fn add_all(
        &mut self,
        (sorter, files): (Sorter, &[DataFile]),
        stored: Option<&Histories>,
        counts: &mut HashMap<u64, (u64, Origin)>,
    ) -> Result<()> {
        let mut earlier = stored.into_iter().flat_map(Histories::users).copied().peekable();
        let stored_of =
            |user| Vec::from_iter(stored.into_iter().flat_map(|all| all.of(user).iter()));
        sorter.each_user(files, |user, given| {
            while let Some(other) = earlier.next_if(|&other| other < user) {
                self.add(other, (&stored_of(other), &[]), counts)?;
            }
            earlier.next_if_eq(&user);
            let stored = stored_of(user);
            timeline::check_unit(stored.iter().copied(), given, files)?;
            self.add(user, (&stored, given), counts)
        })?;
        earlier.try_for_each(|user| self.add(user, (&stored_of(user), &[]), counts))
    }

    /// Takes any events that `--hold-out-last` holds out off the items' `counts`.
    fn add(
        &mut self,
        user: u64,
        (stored, given): (&[Event], &[(Event, Origin)]),
        counts: &mut HashMap<u64, (u64, Origin)>,
    ) -> Result<()> {
        let mut entries = timeline::join(stored.iter().copied(), given);
        if let Some(last) = self.hold_out_last {
            timeline::hold_out_last(&mut entries, last);
            // What a warm start's source has trained on would flatter the model.
            let is_trained = timeline::is_trained(stored.iter().copied());
            let known = entries.iter().rposition(|(event, _)| is_trained(event));
            for (event, _) in &mut entries[..known.map_or(0, |place| place + 1)] {
                event.is_held_out = false;
            }
            for &(Event { item, .. }, origin) in
                entries.iter().filter(|(event, _)| event.is_held_out)
            {
                counts.entry(item).and_modify(|(count, _)| *count -= 1);
                origin.into_iter().for_each(|origin| self.held_out.add(item, (1, origin)));
            }
        }
        if let Some([training, validation]) = &mut self.records {
            let trained = entries.iter().take_while(|(event, _)| !event.is_held_out).count();
            training.add_for_training(user, &entries[..trained])?;
            validation.add_held_out(user, &entries)?;
        }
        self.held_out.add_repeats(&entries, self.schema);
        self.count += 1;
        self.histories.add(user, entries.into_iter().map(|(event, _)| event))
    }
}
