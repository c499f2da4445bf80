//! The distinct users or items of some data, each with its value and its features.

use std::collections::HashMap;
use std::sync::Arc;

use gradhive_model::Schema;
use gradhive_model::values::Columns;
use gradhive_storage::assets::Values;

/// Rows that have been replaced are dropped once they are half of all, and at least so many.
const LEAST_STALE_ROWS: usize = 1 << 16;

/// In the order in which they first came.
pub(super) struct Entities {
    /// Has only their features.
    pub schema: Arc<Schema>,
    pub values: Values,
    places: HashMap<u64, u32>,
    /// For each, which of the rows was its last.
    last_rows: Vec<u32>,
    rows: Columns,
}

impl Entities {
    pub(super) fn new(schema: Arc<Schema>) -> Self {
        let (values, places, last_rows) = Default::default();
        Self { rows: Columns::missing(&schema, 0), schema, values, places, last_rows }
    }

    pub(super) fn place_of(&self, id: u64) -> Option<usize> {
        self.places.get(&id).map(|&place| place as usize)
    }

    /// Adds later `rows`, which are those of `values`.
    pub(super) fn add(&mut self, values: &Values, rows: &Columns) {
        let first_row = self.rows.records() as u32;
        for (place, &id) in values.ids().iter().enumerate() {
            let own = *self.places.entry(id).or_insert_with(|| {
                self.values.push_from(values, place);
                self.last_rows.push(0);
                self.last_rows.len() as u32 - 1
            });
            self.last_rows[own as usize] = first_row + place as u32;
        }
        self.rows.append(rows);
        if self.rows.records() > 2 * self.last_rows.len() + LEAST_STALE_ROWS {
            self.rows = self.features();
            self.last_rows = (0..self.last_rows.len() as u32).collect();
        }
    }

    pub(super) fn merge(&mut self, later: &Self) {
        self.add(&later.values, &later.features());
    }

    /// A record for each, from its last row.
    pub(super) fn features(&self) -> Columns {
        self.rows.select(&self.schema, &self.last_rows)
    }
}
