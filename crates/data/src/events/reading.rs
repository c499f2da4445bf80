//! A pass over a log, a list of users or a list of items.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use gradhive_core::settings::Settings;
use gradhive_core::{Error, Result, quoted};
use gradhive_model::values::Namespace;
use gradhive_model::{Retrieval, Schema};
use gradhive_storage::assets::{Event, Values};
use parking_lot::Mutex;

use super::entities::Entities;
use super::sort::{Origin, Sorter};
use crate::decode::{Decoded, Decoder};
use crate::format::{DataFile, Position, Row};
use crate::kept_values::push_value;
use crate::needs::{Needs, sparse_column};
use crate::pass::{self, BadRecords, Visitor};
use crate::scan::{open_to_read, project};
use crate::subset::{Subset, Time, TimeColumn};
use crate::{Dataset, Notes, Pinned, sniff};

pub(super) fn retrieval(schema: &Schema) -> &Retrieval {
    schema.retrieval.as_ref().expect("only a retrieval job has events")
}

/// The same, for data that has no label.
pub(super) fn unlabelled(mut schema: Schema) -> Schema {
    schema.retrieval.iter_mut().for_each(|retrieval| retrieval.has_label = false);
    schema
}

/// Files that are ready to be read with a schema.
pub(super) struct Source {
    pub files: Vec<DataFile>,
    schema: Arc<Schema>,
    time: Option<String>,
    /// Whether a row with no user or no item is a bad record. In a model with a label, they are categories.
    needs_ids: bool,
}

impl Source {
    /// Opens `paths` for the features of `schema`, and for any column of `time`.
    pub(super) fn open(
        paths: &[PathBuf],
        (schema, time): (Schema, Option<&str>),
        settings: &Settings,
        notes: &mut Notes,
    ) -> Result<Self> {
        let mut files = open_to_read(paths, (&schema, false), settings, notes)?;
        let needed = Needs::of(&schema, false).all.into_iter().chain(time);
        project(&mut files, &Vec::from_iter(needed.chain(settings.split_by.as_deref())))?;
        sniff::settle(&mut files, (&schema, false), settings, notes)?;
        if let Some(time) = time {
            sniff::settle_time_column(&mut files, time, (settings, schema.date_order))?;
        }
        Ok(Self { files, schema: schema.into(), time: time.map(str::to_owned), needs_ids: true })
    }

    /// The files of a dataset that has been checked against `schema`.
    pub(super) fn of_dataset(dataset: &Dataset, schema: &Schema) -> Self {
        let files = dataset.files.iter().map(|indexed| indexed.file.clone()).collect();
        Self { files, schema: schema.clone().into(), time: None, needs_ids: false }
    }

    /// Reads all its rows, or those of a `subset`. It lists the distinct values of the feature `listed`, with
    /// the features of `side`, and gives each positive record that has a user and an item to the `sorter`.
    pub(super) fn read(
        &self,
        (listed, side): (&str, Schema),
        (subset, is_held_out): (Option<Subset>, bool),
        sorter: &mut Sorter,
        bad: &mut BadRecords,
    ) -> Result<Found> {
        let (roles, schema) = (retrieval(&self.schema), &self.schema);
        let place = |name: &str| {
            let place = schema.sparse_place(name)?;
            Some((place, Namespace::new(&schema.sparse[place].namespace).id(None)))
        };
        let reading = Reading {
            source: self,
            side: side.into(),
            listed: place(listed).expect("the schema has what is listed"),
            user: roles.user.as_deref().and_then(place),
            item: place(&roles.item),
            is_held_out,
            sorter: Mutex::new(Ok(sorter)),
        };
        let dataset = Dataset::new(&Settings::default(), false).of_subset(subset);
        let (dataset, mut found) = pass::run(&self.files, dataset, &reading, bad)?;
        reading.sorter.into_inner()?;
        if let ([Some(number), Some(date)], Some(name)) = (found.first_times, &self.time) {
            let (origin, name) = (number.1.max(date.1), quoted(name));
            let [number, date] = [number.0, date.0].map(Time::in_words);
            let why = format!(
                "column {name} holds both dates, such as {date}, and numbers, such as {number}; write them all one way"
            );
            return Err(origin.blame(&self.files, why));
        }
        if found.listed.values.ids().is_empty() && dataset.subset.is_none() {
            let (path, name) = (self.files[0].path.display(), quoted(listed));
            return Err(Error::input(format!("{path} has no row with a value in {name}")));
        }
        found.pinned = dataset.pinned();
        Ok(found)
    }
}

/// What a pass has found.
pub(super) struct Found {
    pub listed: Entities,
    /// For each item of a positive record: how many of those it has, and where the first is.
    pub counts: HashMap<u64, (u64, Origin)>,
    pub pinned: Pinned,
    /// The first time that is a number, and the first that is a date.
    first_times: [Option<(Time, Origin)>; 2],
}

/// A feature's place in the schema, and the id that its missing value has.
type Role = (usize, u64);

struct Reading<'a> {
    source: &'a Source,
    side: Arc<Schema>,
    listed: Role,
    user: Option<Role>,
    item: Option<Role>,
    is_held_out: bool,
    /// It becomes the error if the sorter fails, which is no fault of a row.
    sorter: Mutex<Result<&'a mut Sorter>>,
}

struct Rows {
    decoder: Decoder,
    decoded: Decoded,
    time: Option<TimeColumn>,
    times: Vec<Time>,
    listed_column: usize,
    values: Values,
}

impl Reading<'_> {
    fn add_row(&self, rows: &mut Rows, row: &Row) -> Result<(), String> {
        let schema = &self.source.schema;
        rows.decoder.decode(row, &mut rows.decoded)?;
        for (place, missing) in self.user.into_iter().chain(self.item) {
            if self.source.needs_ids && rows.decoded.last_id(schema, place) == missing {
                let name = quoted(sparse_column(&schema.sparse[place]));
                return Err(format!("column {name} is empty; fill it in or remove the row"));
            }
        }
        let time = rows.time.as_mut().map(|column| column.read(row)).transpose()?;
        let id = rows.decoded.last_id(schema, self.listed.0);
        push_value(&mut rows.values, id, row.value(rows.listed_column))?;
        rows.times.extend(time);
        Ok(())
    }
}

impl Visitor for Reading<'_> {
    type Part = Rows;
    type Total = Found;

    fn row_values(&self) -> usize {
        self.source.schema.dense_width()
    }

    fn part(&self, file: &DataFile) -> Result<Rows> {
        let Source { schema, time, .. } = self.source;
        let mut time = time.as_ref().map(|name| TimeColumn::new(name, file)).transpose()?;
        time.iter_mut().for_each(|column| column.called = "the time");
        Ok(Rows {
            decoder: Decoder::new(schema, file, false)?,
            decoded: Decoded::new(schema),
            time,
            times: Vec::new(),
            listed_column: file.column(sparse_column(&schema.sparse[self.listed.0]))?,
            values: Values::default(),
        })
    }

    fn visit(&self, rows: &mut Rows, row: &Row) -> Result<(), String> {
        let before = rows.decoded.records();
        self.add_row(rows, row).inspect_err(|_| rows.decoded.truncate(&self.source.schema, before))
    }

    fn total(&self) -> Found {
        let (counts, pinned, first_times) = Default::default();
        Found { listed: Entities::new(self.side.clone()), counts, pinned, first_times }
    }

    fn add(
        &self,
        found: &mut Found,
        Rows { decoded, times, values, .. }: Rows,
        (file, starts): (usize, &[Position]),
    ) -> Result<(), (Position, String)> {
        let (schema, mut sorter) = (&self.source.schema, self.sorter.lock());
        let columns = decoded.all(schema);
        let id = |role: Option<Role>, record: usize| {
            let (place, missing) = role?;
            Some(columns.sparse[place].of(record)[0]).filter(|&id| id != missing)
        };
        for (record, &start) in starts.iter().enumerate() {
            let Some(item) = id(self.item, record).filter(|_| columns.labels[0][record] > 0.0)
            else {
                continue;
            };
            let (origin, time) = (Origin::new(file, start), times.get(record));
            found.counts.entry(item).or_insert((0, origin)).0 += 1;
            if let Some(&time) = time {
                found.first_times[usize::from(time.is_date)].get_or_insert((time, origin));
            }
            let time = time.map_or(0.0, |time| time.number);
            let event = Event { item, time, is_held_out: self.is_held_out };
            if let (Some(user), Ok(own)) = (id(self.user, record), &mut *sorter)
                && let Err(error) = own.push(user, event, origin)
            {
                *sorter = Err(error);
            }
        }
        drop(sorter);
        let is_named = |&record: &u32| id(Some(self.listed), record as usize).is_some();
        let named = Vec::from_iter((0..starts.len() as u32).filter(is_named));
        let features = columns.select(schema, &named).recast(schema, &self.side);
        found.listed.add(&values.select(&named), &features);
        Ok(())
    }

    fn merge(&self, found: &mut Found, later: Found) {
        found.listed.merge(&later.listed);
        for (item, (count, origin)) in later.counts {
            found.counts.entry(item).or_insert((0, origin)).0 += count;
        }
        for (own, other) in found.first_times.iter_mut().zip(later.first_times) {
            *own = own.or(other);
        }
    }
}
