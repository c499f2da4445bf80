//! Which rows a model asks for, by the names of its tables and features.

use std::ops::Range;

use gradhive_core::{quoted, unknown_name};

use super::Gather;
use crate::engine::Inputs;
use crate::lookup::Lookup;
use crate::{Ids, Result, Table};

/// A [`Gather`] that borrows nothing.
#[derive(Clone, Debug)]
pub struct Take {
    /// Its place among the model's.
    pub table: usize,
    /// Among the table's.
    pub features: Range<usize>,
    /// Of each row.
    pub columns: Range<usize>,
    /// The length of a sequence.
    pub padded: Option<usize>,
}

impl Take {
    /// Some `columns`, or all, of each of a table's features.
    pub fn table(tables: &[Table], name: &str, columns: Option<Range<usize>>) -> Result<Self> {
        let names = tables.iter().map(|table| &table.name);
        let found = names.clone().position(|known| known == name);
        let table = found.ok_or_else(|| unknown_name("table", name, names))?;
        let Table { width, features, .. } = &tables[table];
        let columns = columns.unwrap_or(0..*width);
        if columns.start > columns.end || columns.end > *width {
            return Err(
                format!("table {} has {width} columns, not {columns:?}", quoted(name)).into()
            );
        }
        Ok(Self { table, features: 0..features.len(), columns, padded: None })
    }

    /// A table's vectors, and the weight that ends each of its rows.
    pub fn factors(tables: &[Table], name: &str) -> Result<[Self; 2]> {
        let all = Self::table(tables, name, None)?;
        let dim = all.columns.end - 1;
        if dim == 0 {
            return Err(
                format!("table {} has no room for vectors; make it wider", quoted(name)).into()
            );
        }
        Ok([0..dim, dim..dim + 1].map(|columns| Self { columns, ..all.clone() }))
    }

    /// One feature's rows, pooled. It must be in just one table.
    pub fn feature(tables: &[Table], feature: &str) -> Result<Self> {
        let place = |(index, table): (usize, &Table)| {
            Some((index, table.features.iter().position(|known| known == feature)?))
        };
        let mut places = tables.iter().enumerate().filter_map(place);
        match (places.next(), places.next()) {
            (Some((table, at)), None) => {
                let columns = 0..tables[table].width;
                Ok(Self { table, features: at..at + 1, columns, padded: None })
            }
            (Some(_), Some(_)) => Err(format!(
                "{} is in several tables; take it from one of them, with `table`",
                quoted(feature)
            )
            .into()),
            (None, _) => {
                let embedded = tables.iter().flat_map(|table| &table.features);
                Err(unknown_name("embedded feature", feature, embedded).into())
            }
        }
    }

    /// One feature's rows in order, and how many each record has.
    pub fn sequence(inputs: Inputs, tables: &[Table], feature: &str) -> Result<(Self, Vec<i64>)> {
        let (pooled, ids) = (Self::feature(tables, feature)?, inputs.batch.ids(feature)?);
        let lengths = Vec::from_iter((0..ids.records()).map(|record| ids.of(record).len() as i64));
        let longest = lengths.iter().copied().max().unwrap_or(0).max(1);
        Ok((Self { padded: Some(longest as usize), ..pooled }, lengths))
    }

    /// `[records, slots, columns]`.
    pub fn shape(&self, inputs: Inputs) -> [usize; 3] {
        [inputs.batch.records(), self.padded.unwrap_or(self.features.len()), self.columns.len()]
    }

    /// For each table, whether each of the minibatch's distinct rows is in any of `takes`.
    pub fn rows_in<'t>(
        takes: impl Iterator<Item = &'t Self>,
        lookups: &[Lookup],
    ) -> Vec<Vec<bool>> {
        let mut all = Vec::from_iter(lookups.iter().map(|lookup| vec![false; lookup.ids.len()]));
        for take in takes.filter(|take| !take.columns.is_empty()) {
            let (positions, present) = (&lookups[take.table].positions, &mut all[take.table]);
            if take.features.len() == positions.len() {
                present.fill(true);
            } else {
                positions[take.features.clone()]
                    .iter()
                    .flatten()
                    .for_each(|&row| present[row as usize] = true);
            }
        }
        all
    }

    /// The map from the minibatch's distinct rows.
    pub fn gather<'a>(&self, inputs: Inputs<'a>, tables: &[Table]) -> Gather<'a> {
        let Table { width, features, .. } = &tables[self.table];
        let feature = |at: usize| -> (&Ids, &[u32]) {
            let ids = inputs.batch.ids(&features[at]).expect("its rows were looked up");
            (ids, &inputs.lookups[self.table].positions[at])
        };
        match self.padded {
            Some(length) => Gather::padded(feature(self.features.start), length, *width),
            None => {
                let all = self.features.clone().map(feature).collect();
                Gather::pooled(all, *width, self.columns.clone())
            }
        }
    }
}
