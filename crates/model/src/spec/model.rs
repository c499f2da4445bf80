//! A model as data: all that the master and the servers know of it.

use std::collections::BTreeSet;
use std::ops::Range;

use gradhive_core::settings::Settings;
use gradhive_core::{DENSE_ALIGNMENT, Error, Optimizer, Result, Schedule, quoted, unknown_name};
use serde::{Deserialize, Serialize};

use crate::Table;
use crate::metrics::Metric;
use crate::partition::PARTITIONS;
use crate::table::Bounds;

const MAX_TABLE_WIDTH: usize = 1 << 16;
const MAX_DENSE_VALUES: usize = 1 << 40;
/// In a stream, a table that the job gives no bound has at most so many rows, and so many weights. With
/// Adam's state that is 4 GB at most. It can't go by the machine's memory, which a replay may not share.
const STREAM_TABLE_ROWS: u64 = 10_000_000;
const STREAM_TABLE_WEIGHTS: u64 = 320_000_000;

/// The `max_rows` that a stream gives a table of this `width`, if that has no bound.
#[doc(hidden)]
pub fn stream_table_rows(width: usize) -> u64 {
    STREAM_TABLE_ROWS.min(STREAM_TABLE_WEIGHTS / width.max(1) as u64)
}

/// A dense float32 tensor.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TensorSpec {
    /// Its name in the model and in exports.
    pub name: String,
    /// The other names of a tied tensor. An export holds a copy under each.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub aliases: Vec<String>,
    /// Its dimensions.
    pub shape: Vec<usize>,
    /// Absent for a buffer, which workers assign instead of pushing a gradient.
    pub optimizer: Option<Optimizer>,
}

impl TensorSpec {
    /// Its name and its aliases.
    pub fn names(&self) -> impl Iterator<Item = &String> {
        [&self.name].into_iter().chain(&self.aliases)
    }

    /// What to tell a model that writes to this parameter.
    pub fn changed_in_place(&self) -> String {
        format!(
            "it changed {} in place, which only the servers may do; compute with a changed copy",
            quoted(&self.name)
        )
    }

    /// The number of values.
    pub fn values(&self) -> usize {
        self.shape.iter().fold(1, |product, &size| product.saturating_mul(size))
    }
}

/// What a plugin declares.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ModelSpec {
    /// In the order in which they are laid end to end.
    pub tensors: Vec<TensorSpec>,
    /// Each with its optimizer filled in.
    pub tables: Vec<Table>,
    /// Scales every optimizer's rate.
    pub schedule: Schedule,
    /// What an evaluation reports, beside the loss.
    pub metrics: Vec<Metric>,
    /// Whether the model's output for a label with a scale is in deviations from that label's mean.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub standard_units: bool,
}

impl ModelSpec {
    /// Where each tensor lies in the flat vector. The gaps between them stay zero.
    pub fn tensor_ranges(&self) -> Vec<Range<usize>> {
        let mut end = 0usize;
        let place = |tensor: &TensorSpec| {
            let start = end.next_multiple_of(DENSE_ALIGNMENT);
            end = start + tensor.values();
            start..end
        };
        self.tensors.iter().map(place).collect()
    }

    /// The runs of the flat vector's `share` that remain when each of the ascending `tensors` is left
    /// out, with the gap after it.
    pub fn runs_without(&self, tensors: &[u32], share: &Range<usize>) -> Vec<Range<usize>> {
        let ranges = if tensors.is_empty() { Vec::new() } else { self.tensor_ranges() };
        let (mut runs, mut start) = (Vec::new(), share.start);
        for range in tensors.iter().filter_map(|&tensor| ranges.get(tensor as usize)) {
            runs.push(start..range.start.min(share.end));
            start = start.max(range.end.next_multiple_of(DENSE_ALIGNMENT));
        }
        runs.push(start..share.end);
        runs.retain(|run| !run.is_empty());
        runs
    }

    /// The length of the flat vector.
    pub fn dense_len(&self) -> usize {
        self.tensor_ranges().last().map_or(0, |range| range.end)
    }

    /// Lays the job's settings over the model's defaults.
    pub fn apply_settings(&mut self, settings: &Settings) -> Result<()> {
        let dense = self.tensors.iter_mut().map(|tensor| &mut tensor.optimizer);
        for optimizer in dense.chain(self.tables.iter_mut().map(|t| &mut t.optimizer)).flatten() {
            override_optimizer(optimizer, &settings.optimizer, settings.learning_rate, None);
        }
        for (name, own) in &settings.tables {
            let Some(table) = self.tables.iter_mut().find(|table| table.name == *name) else {
                let known = self.tables.iter().map(|table| &table.name);
                return Err(unknown_name("table", name, known).within("[tables]"));
            };
            table.bounds =
                Bounds { min_count: own.min_count, max_age: own.max_age, max_rows: own.max_rows };
            table.is_frozen = own.frozen.unwrap_or(table.is_frozen);
            table.initializer = own.initializer.unwrap_or(table.initializer);
            if let Some(optimizer) = &mut table.optimizer {
                override_optimizer(optimizer, &own.optimizer, own.learning_rate, own.weight_decay);
            }
        }
        for table in self.tables.iter_mut().filter(|table| table.is_frozen) {
            if table.bounds != Bounds::default() {
                return Err(Error::input(format!(
                    "table {} is frozen, so it would lose rows for good; drop its `min_count`, `max_age` and `max_rows`",
                    quoted(&table.name)
                )));
            }
            // An id that has no row must read in training as it does later. SGD keeps no state.
            (table.initializer, table.optimizer) = ("zeros".parse()?, Some("sgd".parse()?));
        }
        for table in self.tables.iter_mut().filter(|own| settings.is_stream() && !own.is_frozen) {
            if table.bounds.max_age.is_none() {
                table.bounds.max_rows.get_or_insert(stream_table_rows(table.width));
            }
        }
        if let Some(schedule) = &settings.learning_rate_scheduler {
            self.schedule = schedule.clone();
        }
        Ok(())
    }

    /// Keeps the optimizers' defaults of a job that an `earlier` release began.
    pub fn keep_defaults_of(&mut self, earlier: &Self) {
        let dense = self.tensors.iter_mut().zip(&earlier.tensors);
        let tables = self.tables.iter_mut().zip(&earlier.tables);
        let dense = dense.map(|(own, old)| (&mut own.optimizer, &old.optimizer));
        for pair in dense.chain(tables.map(|(own, old)| (&mut own.optimizer, &old.optimizer))) {
            if let (Some(own), Some(old)) = pair {
                own.keep_defaults_of(old);
            }
        }
    }

    /// Refuses a model that can't be stored or exported.
    pub fn check(&self) -> Result<()> {
        let values = self.tensors.iter().map(TensorSpec::values).fold(0, usize::saturating_add);
        if values > MAX_DENSE_VALUES {
            return Err(Error::input(format!("the model has {values} dense values: too many")));
        }
        let mut names: BTreeSet<String> =
            self.tensors.iter().flat_map(TensorSpec::names).cloned().collect();
        for table in &self.tables {
            let refuse =
                |why: &str| Err(Error::input(format!("table {} {why}", quoted(&table.name))));
            // The name becomes part of a file's.
            let plain = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
            if !(1..=100).contains(&table.name.len()) || !table.name.chars().all(plain) {
                return refuse("needs a name of 1 to 100 letters, digits, `_`, `-` and `.`");
            }
            if !(1..=MAX_TABLE_WIDTH).contains(&table.width) {
                return refuse(&format!("needs a width from 1 to {MAX_TABLE_WIDTH}"));
            }
            let Bounds { min_count, max_age, max_rows } = table.bounds;
            if max_rows.is_some_and(|rows| rows < PARTITIONS as u64) {
                return refuse(&format!(
                    "needs a `max_rows` of {PARTITIONS} or more, one for each partition"
                ));
            }
            // Steps are kept in 32 bits, and compared by their difference.
            if [min_count, max_age].iter().flatten().any(|steps| !(1..=1 << 30).contains(steps)) {
                return refuse("needs a `min_count` and a `max_age` from 1 to 2^30 steps");
            }
            if table.optimizer.is_none() {
                return refuse("has no optimizer");
            }
            if !["ids", "rows"].iter().all(|part| names.insert(format!("{}.{part}", table.name))) {
                return refuse("has the name of another table or tensor; rename one");
            }
        }
        Ok(())
    }
}

fn override_optimizer(
    optimizer: &mut Optimizer,
    replacement: &Option<Optimizer>,
    learning_rate: Option<f64>,
    weight_decay: Option<f64>,
) {
    if let Some(replacement) = replacement {
        *optimizer = replacement.clone();
    }
    optimizer.learning_rate = learning_rate.unwrap_or(optimizer.learning_rate);
    optimizer.weight_decay = weight_decay.unwrap_or(optimizer.weight_decay);
}
