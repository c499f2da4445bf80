//! What crosses to a GPU for a minibatch, laid out so that it takes two copies: one of the dense weights,
//! and one of the rows with all the inputs. Every framework uses the same layout.

use std::borrow::Cow;
use std::ops::Range;

use gradhive_core::DENSE_ALIGNMENT;

use super::Inputs;
use crate::lookup::Lookup;
use crate::{Batch, Ids, Table};

/// Copying so many values again takes no longer than starting another copy.
const BRIDGED_VALUES: usize = 1 << 16;

/// How a table's distinct rows make its `[records, features, width]`. Each range is of 32-bit words.
#[derive(Clone, Debug)]
pub struct TableLayout {
    /// Integers: record by record and feature by feature, the place of each id among the distinct rows.
    pub places: Range<usize>,
    /// Unless each feature has one id of weight 1: the integers at which each list starts in `places`,
    /// with the end of the last; and then a float for each id's weight.
    pub lists: Option<(Range<usize>, Range<usize>)>,
}

/// Where each input is among the words. Each starts at a multiple of [`DENSE_ALIGNMENT`].
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct InputLayout {
    pub dense: Range<usize>,
    pub labels: Vec<Range<usize>>,
    /// Empty if the job has no sample weights.
    pub weights: Range<usize>,
    pub tables: Vec<TableLayout>,
}

/// A minibatch's inputs in one buffer.
#[derive(Clone, Debug, Default)]
pub struct StagedInputs {
    /// Floats, and integers whose bits are kept in floats.
    pub words: Vec<f32>,
    /// What is where.
    pub layout: InputLayout,
}

impl StagedInputs {
    /// For `batch`, which has these `lookups` in `tables`.
    pub fn new(batch: &Batch, lookups: &[Lookup], tables: &[Table]) -> Self {
        let (mut staged, columns) = (Self::default(), batch.columns());
        let mut add = |values: &[f32]| staged.add(values.iter().copied());
        let (dense, weights) = (add(&columns.dense), add(&columns.weights));
        let labels = columns.labels.iter().map(|labels| add(labels)).collect();
        let each = tables.iter().zip(lookups);
        let tables = each.map(|(table, lookup)| staged.add_table(batch, table, lookup)).collect();
        Self { layout: InputLayout { dense, labels, weights, tables }, ..staged }
    }

    /// Those of `inputs`, which are made now unless they were made ahead of time.
    pub fn of<'a>(inputs: Inputs<'a>, tables: &[Table]) -> Cow<'a, Self> {
        let make = || Cow::Owned(Self::new(inputs.batch, inputs.lookups, tables));
        inputs.staged.map_or_else(make, Cow::Borrowed)
    }

    /// Where they lie in a buffer that begins with so many values of rows.
    pub fn place_after(&self, row_values: usize) -> Range<usize> {
        let start = row_values.next_multiple_of(DENSE_ALIGNMENT);
        start..start + self.words.len()
    }

    fn add(&mut self, values: impl Iterator<Item = f32>) -> Range<usize> {
        let start = self.words.len().next_multiple_of(DENSE_ALIGNMENT);
        self.words.resize(start, 0.0);
        self.words.extend(values);
        start..self.words.len()
    }

    fn add_table(&mut self, batch: &Batch, table: &Table, lookup: &Lookup) -> TableLayout {
        let ids =
            table.features.iter().map(|name| batch.ids(name).expect("its rows were looked up"));
        let features: Vec<(&Ids, _)> = ids.zip(&lookup.positions).collect();
        let cells =
            (0..batch.records()).flat_map(|record| features.iter().map(move |own| (record, own)));
        if features.iter().all(|(ids, _)| ids.is_single_valued()) {
            let places =
                self.add(cells.map(|(record, (_, places))| f32::from_bits(places[record])));
            return TableLayout { places, lists: None };
        }
        let (mut all, mut starts, mut weights) = (Vec::new(), vec![0], Vec::new());
        for (record, (ids, places)) in cells {
            all.extend(&places[ids.span(record)]);
            weights.extend(ids.span(record).map(|at| ids.weight(at)));
            starts.push(all.len() as u32);
        }
        let [places, starts] =
            [all, starts].map(|own| self.add(own.into_iter().map(f32::from_bits)));
        TableLayout { places, lists: Some((starts, self.add(weights.into_iter()))) }
    }
}

/// The parts of the flat vector that have been written since it was last copied to the device.
#[derive(Clone, Debug, Default)]
pub struct Written(Vec<Range<usize>>);

impl Written {
    /// Adds a part.
    pub fn add(&mut self, part: Range<usize>) {
        self.0.push(part);
    }

    /// The runs to copy, in order. They are then forgotten.
    pub fn take_runs(&mut self) -> Vec<Range<usize>> {
        self.0.sort_by_key(|part| part.start);
        let mut runs: Vec<Range<usize>> = Vec::new();
        for part in self.0.drain(..).filter(|part| !part.is_empty()) {
            match runs.last_mut() {
                Some(last) if part.start <= last.end + BRIDGED_VALUES => {
                    last.end = last.end.max(part.end)
                }
                _ => runs.push(part),
            }
        }
        runs
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_that_lie_close_are_copied_together_and_a_large_gap_is_not_copied() {
        let mut written = Written::default();
        [500_000..500_010, 100..200, 0..50, 150..160, 900_000..900_000]
            .into_iter()
            .for_each(|part| written.add(part));
        assert_eq!(written.take_runs(), [0..200, 500_000..500_010]);
        assert!(written.take_runs().is_empty());
    }
}
