//! The records that a model of histories is trained and evaluated on: a user, an item, and the items before it.
//!
//! They are written to a file of packed rows, which is then indexed, shuffled and read like any other data.

use std::io::{BufWriter, Write};

use gradhive_core::settings::{Pooling, Settings};
use gradhive_core::{Error, Result};
use gradhive_model::{Retrieval, Schema, SparseFeature};
use gradhive_storage::store::{Location, NewFile, unwritable};

use super::timeline::Entry;
use crate::conventions::Conventions;
use crate::format::{DataFile, Format};
use crate::value::{Value, framed};
use crate::{BadRecords, Dataset, label, scan};

/// That of a job with histories.
pub(crate) fn schema(settings: &Settings) -> Result<Schema> {
    let columns = settings.event_columns()?.expect("the job has histories");
    let (user, item) = (columns.user.expect("a log has users"), &columns.item[0]);
    let mut history = SparseFeature::new(Retrieval::HISTORY, item, true);
    (history.recipe.pooling, history.recipe.max_length) =
        (Some(Pooling::Sum), Some(columns.max_length));
    if [&user, item]
        .iter()
        .any(|name| [Retrieval::HISTORY, Retrieval::NEGATIVES].contains(&name.as_str()))
    {
        return Err(Error::input(
            "`history` and `negatives` are features of the model; rename that column of the log",
        ));
    }
    let mut sparse = vec![
        SparseFeature::new(&user, &user, false),
        SparseFeature::new(item, item, false),
        history,
    ];
    sparse.iter_mut().skip(1).for_each(|feature| feature.keeps_values = true);
    let mut retrieval = Retrieval::new(Some(user), item, vec![item.clone()]);
    (retrieval.time, retrieval.includes_seen) = (columns.time, settings.include_seen);
    let mut schema = Schema::new(Vec::new(), sparse, label::implied());
    schema.retrieval = Some(retrieval);
    Ok(schema)
}

/// Such a file, while it is written.
pub(super) struct RecordWriter<'a> {
    schema: &'a Schema,
    location: Location,
    file: BufWriter<Box<dyn NewFile>>,
    max_length: usize,
    row: Vec<u8>,
    /// The events that the records so far are to predict.
    pub targets: u64,
}

impl<'a> RecordWriter<'a> {
    pub(super) fn new(location: Location, schema: &'a Schema) -> Result<Self> {
        let file = location.store().create(location.path());
        let file = BufWriter::new(file.map_err(|error| unwritable(location.path(), error))?);
        let max_length = schema.max_history().expect("the job has histories");
        Ok(Self { schema, location, file, max_length, row: Vec::new(), targets: 0 })
    }

    /// Adds the records that train on a user's `entries`. A model predicts each next item of a record's
    /// history too, so the records don't overlap. They are cut from the end, where the latest events are.
    pub(super) fn add_for_training(&mut self, user: u64, entries: &[Entry]) -> Result<()> {
        // What a warm start's source has trained on is only there to lead up to the new events.
        let first_new = entries.iter().position(|(_, origin)| origin.is_some());
        let targets = first_new.unwrap_or(entries.len()).max(1)..entries.len();
        for last in targets.rev().step_by(self.max_length) {
            self.add(user, &entries[..=last])?;
            self.targets += last.min(self.max_length) as u64;
        }
        Ok(())
    }

    /// Adds a record for each of a user's `entries` that is held out.
    pub(super) fn add_held_out(&mut self, user: u64, entries: &[Entry]) -> Result<()> {
        for last in (0..entries.len()).filter(|&place| entries[place].0.is_held_out) {
            self.add(user, &entries[..=last])?;
            self.targets += 1;
        }
        Ok(())
    }

    /// Adds the record of the last of `entries`.
    fn add(&mut self, user: u64, entries: &[Entry]) -> Result<()> {
        let latest = &entries[entries.len().saturating_sub(self.max_length + 1)..];
        let ids = Vec::from_iter(latest.iter().flat_map(|(event, _)| event.item.to_le_bytes()));
        let (history, item) = ids.split_at(ids.len() - size_of::<u64>());
        self.row.clear();
        framed(&mut self.row, |row| {
            for cell in [&user.to_le_bytes(), item, history] {
                framed(row, |row| Value::Pixels(cell).pack(row));
            }
        });
        self.file.write_all(&self.row).map_err(|error| unwritable(self.location.path(), error))
    }

    /// Stores it, and indexes it. It must have a record.
    pub(super) fn finish(self, settings: &Settings) -> Result<Dataset> {
        let (path, schema) = (self.location.path(), self.schema);
        let file = self.file.into_inner().map_err(|error| error.into_error());
        file.and_then(|file| file.finish()).map_err(|error| unwritable(path, error))?;
        let roles = super::reading::retrieval(schema);
        let columns =
            roles.user.iter().chain([&roles.item]).cloned().chain([Retrieval::HISTORY.into()]);
        let file = DataFile::in_memory("", columns.collect(), Conventions::default());
        let file = DataFile { path: path.to_owned(), format: Format::Histories, ..file };
        let mut dataset =
            scan::fill(Dataset::new(settings, false), &[file], schema, &mut BadRecords::new(0))?;
        dataset.targets = Some(self.targets);
        Ok(dataset)
    }
}
