//! Finds the features whose ids come and go with time, as the users of a log may.
//!
//! The future of such data is unlike its past, in two ways that a model must be ready for. Many of its ids
//! will be unseen, so training hides some of them too. And every time in it will be later than any that was
//! trained on, so the time is no feature.

use std::ops::AddAssign;
use std::sync::Arc;

use gradhive_core::settings::Settings;
use gradhive_core::{Result, quoted};
use gradhive_model::Schema;

use crate::decode::{Decoded, Decoder};
use crate::format::{DataFile, Position, Row};
use crate::histogram::Histogram;
use crate::needs::Needs;
use crate::pass::{self, BadRecords, Visitor};
use crate::scan::project;
use crate::statistics::Distinct;
use crate::subset::{Subset, Time, TimeColumn};
use crate::{Dataset, Notes, holdout, roles, sniff};

/// The share of the records, the latest, that stands for the future.
const LATEST: f64 = 0.2;
/// Ids arrive if at least this share of those records has a new one,
const LEAST_NEW_SHARE: f64 = 0.1;
/// beyond so many times the share that rare ids explain. Training meets those often enough by itself.
const RARE_FACTOR: f64 = 3.0;
const DROPOUT: f32 = 0.1;
const FEWEST_RECORDS: u64 = 1000;
const MOST_SAMPLED_IDS: usize = 1 << 14;

/// Marks the features of a fitted `schema` whose ids arrive with time, and then takes the time out of it.
/// The `files` are the training data with all its columns.
pub(crate) fn fit(
    schema: &mut Schema,
    (mut files, subset): (Vec<DataFile>, Option<Subset>),
    settings: &Settings,
    notes: &mut Notes,
) -> Result<()> {
    let guessed = files[0].names().find(|name| roles::names_a_time(name));
    let Some(time) = settings.split_by.as_ref().or(guessed).cloned() else { return Ok(()) };
    let mut ids = schema.with_only(|name| *name != time);
    ids.dense.clear();
    ids.sparse.retain(|feature| !feature.multi_valued && feature.recipe.cross.is_none());
    // A column that only has such a name need not hold times, or be in every file.
    let needed = Vec::from_iter(Needs::of(&ids, true).all.into_iter().chain([time.as_str()]));
    let is_readable = !ids.sparse.is_empty()
        && project(&mut files, &needed).is_ok()
        && sniff::settle(&mut files, (&ids, true), settings, &mut Notes::default()).is_ok()
        && sniff::settle_time_column(&mut files, &time, (settings, None)).is_ok();
    if !is_readable {
        return Ok(());
    }
    let (dataset, timing) = (
        Dataset::new(settings, true).of_subset(subset),
        Timing { schema: ids.into(), time: &time },
    );
    let (_, (times, firsts)) = pass::run(&files, dataset, &timing, &mut BadRecords::new(u32::MAX))?;
    let Some(start) = holdout::start_of_last(&times, LATEST) else { return Ok(()) };
    let latest: u64 =
        times.bins().filter(|(_, time)| time.number >= start.number).map(|(count, _)| count).sum();

    let mut names = Vec::new();
    for (timed, firsts) in
        timing.schema.sparse.iter().zip(firsts).filter(|(_, own)| own.rows >= FEWEST_RECORDS)
    {
        let new = firsts.totals().filter(|own| own.time >= start.number).map(|own| own.rows).sum();
        let rare = RARE_FACTOR * timed.expected_unseen.unwrap_or(0.0);
        if firsts.scaled_up(new) / latest as f64 >= LEAST_NEW_SHARE + rare {
            let place = schema.sparse_place(&timed.name).expect("it was taken from the schema");
            schema.sparse[place].has_arrivals = true;
            schema.sparse[place].dropout.get_or_insert(DROPOUT);
            names.push(quoted(&timed.name));
        }
    }
    if names.is_empty() {
        return Ok(());
    }
    let (names, column) = (names.join(", "), quoted(&time));
    notes.add_always(format!("new ids of {names} keep arriving by {column}, so training prepares the model for unseen ones"));
    let is_named = !roles::are_inferred(settings)
        || settings.features.keys().any(|name| name.eq_ignore_ascii_case(&time));
    if schema.has_feature(&time) && !is_named {
        schema.dense.retain(|feature| feature.name != time);
        schema.sparse.retain(|feature| feature.name != time);
        notes.add_always(format!("left out: {column} (the time of each record)"));
    }
    Ok(())
}

/// When an id first came, and its number of rows.
#[derive(Clone, Copy, Debug)]
struct First {
    time: f64,
    rows: usize,
}

impl Default for First {
    fn default() -> Self {
        Self { time: f64::INFINITY, rows: 0 }
    }
}

impl AddAssign for First {
    fn add_assign(&mut self, other: Self) {
        *self = Self { time: self.time.min(other.time), rows: self.rows + other.rows };
    }
}

struct Timing<'a> {
    schema: Arc<Schema>,
    time: &'a str,
}

impl Visitor for Timing<'_> {
    type Part = (Decoder, Decoded, TimeColumn, Vec<Time>);
    type Total = (Histogram<Time>, Vec<Distinct<First>>);

    fn row_values(&self) -> usize {
        1
    }

    fn part(&self, file: &DataFile) -> Result<Self::Part> {
        let (decoder, column) =
            (Decoder::new(&self.schema, file, true)?, TimeColumn::new(self.time, file)?);
        Ok((decoder, Decoded::new(&self.schema), column, Vec::new()))
    }

    /// A row that can't be read is passed over, since the pass that fitted the schema has judged it.
    fn visit(
        &self,
        (decoder, decoded, column, times): &mut Self::Part,
        row: &Row,
    ) -> Result<(), String> {
        match column.read(row).and_then(|time| decoder.decode(row, decoded).map(|()| time)) {
            Ok(time) => times.push(time),
            Err(_) => decoded.truncate(&self.schema, times.len()),
        }
        Ok(())
    }

    fn total(&self) -> Self::Total {
        (
            Histogram::default(),
            self.schema.sparse.iter().map(|_| Distinct::new(MOST_SAMPLED_IDS)).collect(),
        )
    }

    fn add(
        &self,
        (all_times, firsts): &mut Self::Total,
        (_, decoded, _, times): Self::Part,
        _: (usize, &[Position]),
    ) -> Result<(), (Position, String)> {
        times.iter().for_each(|&time| all_times.put((1, time)));
        for (firsts, ids) in firsts.iter_mut().zip(decoded.all(&self.schema).sparse) {
            for (&id, time) in ids.values().iter().zip(&times) {
                firsts.add(id, First { time: time.number, rows: 1 });
            }
        }
        Ok(())
    }

    fn merge(&self, total: &mut Self::Total, (times, firsts): Self::Total) {
        total.0.merge(times);
        total.1.iter_mut().zip(firsts).for_each(|(own, later)| own.merge(later));
    }
}
