//! Decoded records, laid out so that a minibatch can be taken from them in any order.

use std::ops::Range;
use std::sync::Arc;

use gradhive_model::prefetch::prefetch;
use gradhive_model::values::Columns;
use gradhive_model::{Batch, Ids, Schema};

/// Records whose ids are turned into columns together, while the next ones are loaded.
const TILE_RECORDS: usize = 32;

#[derive(Debug)]
pub(crate) struct Decoded {
    /// Record by record, the ids of the features that have one each. In columns, each would be a
    /// cache miss of its own.
    pub(super) singles: Vec<u64>,
    /// Its `sparse` has only the features that are lists.
    pub(super) rest: Columns,
}

impl Decoded {
    pub(crate) fn new(schema: &Schema) -> Self {
        let lists = schema.sparse.iter().filter(|feature| feature.multi_valued);
        let sparse = lists.map(|_| Ids::default()).collect();
        let labels = vec![Vec::new(); schema.labels.len()];
        Self { singles: Vec::new(), rest: Columns { sparse, labels, ..Columns::default() } }
    }

    pub(crate) fn records(&self) -> usize {
        self.rest.records()
    }

    /// The number of ids in each list of the last record.
    pub(crate) fn last_lengths(&self) -> impl Iterator<Item = usize> {
        self.rest.sparse.iter().map(|ids| ids.of(ids.records() - 1).len())
    }

    /// The last record's id in the sparse feature at `place`, which has one in each record.
    pub(crate) fn last_id(&self, schema: &Schema, place: usize) -> u64 {
        let from_there = schema.sparse[place..].iter().filter(|feature| !feature.multi_valued);
        self.singles[self.singles.len() - from_there.count()]
    }

    /// All the records, in order.
    pub(crate) fn all(&self, schema: &Arc<Schema>) -> Columns {
        self.select(schema, &Vec::from_iter(0..self.records() as u32)).into_columns()
    }

    /// Adds the `records` of `other`.
    pub(crate) fn extend_from(&mut self, schema: &Schema, other: &Self, records: Range<usize>) {
        let width = schema.sparse.len() - other.rest.sparse.len();
        self.singles.extend_from_slice(&other.singles[records.start * width..records.end * width]);
        if records.len() == other.records() {
            return self.rest.append(&other.rest);
        }
        let records = Vec::from_iter(records.start as u32..records.end as u32);
        self.rest.append(&other.rest.select(schema, &records));
    }

    /// Makes room for so many more records, but for their lists. Growing by doubling would waste up to half.
    pub(crate) fn reserve(&mut self, schema: &Schema, records: usize) {
        self.singles.reserve_exact(records * (schema.sparse.len() - self.rest.sparse.len()));
        self.rest.dense.reserve_exact(records * schema.dense_width());
    }

    /// Keeps only the first `records`, and nothing of one that was added in part.
    pub(crate) fn truncate(&mut self, schema: &Schema, records: usize) {
        let Columns { dense, sparse, labels, weights, groups } = &mut self.rest;
        self.singles.truncate(records * (schema.sparse.len() - sparse.len()));
        dense.truncate(records * schema.dense_width());
        sparse.iter_mut().for_each(|ids| ids.truncate(records));
        labels.iter_mut().for_each(|values| values.truncate(records));
        weights.truncate(records);
        groups.truncate(records);
    }

    /// Drops the records and keeps their memory.
    pub(crate) fn clear(&mut self) {
        self.singles.clear();
        self.rest.clear();
    }

    /// A batch of the given records, in that order.
    pub(crate) fn select(&self, schema: &Arc<Schema>, records: &[u32]) -> Batch {
        let mut columns = self.rest.select(schema, records);
        let width = schema.sparse.len() - columns.sparse.len();
        let mut singles = self.single_columns(width, records).into_iter().map(Ids::from_iter);
        let mut lists = std::mem::take(&mut columns.sparse).into_iter();
        columns.sparse.extend(
            schema.sparse.iter().map_while(|feature| {
                if feature.multi_valued { lists.next() } else { singles.next() }
            }),
        );
        columns.into_batch(schema.clone())
    }

    fn single_columns(&self, width: usize, records: &[u32]) -> Vec<Vec<u64>> {
        let mut columns = Vec::from_iter((0..width).map(|_| Vec::with_capacity(records.len())));
        let ids_of = |&record: &u32| &self.singles[record as usize * width..][..width];
        let (mut tile, turns) = (Vec::new(), TILE_RECORDS.div_ceil(width.max(1)));
        for (number, own) in records.chunks(TILE_RECORDS).enumerate() {
            tile.clear();
            tile.extend(own.iter().map(ids_of));
            let mut later = records.iter().skip((number + 1) * TILE_RECORDS).take(TILE_RECORDS);
            for (feature, column) in columns.iter_mut().enumerate() {
                // A few at a time: the processor drops those that it has no room for.
                for ids in later.by_ref().take(turns).map(ids_of) {
                    prefetch(ids.as_ptr().addr(), size_of_val(ids));
                }
                column.extend(tile.iter().map(|ids| ids[feature]));
            }
        }
        columns
    }
}

#[cfg(test)]
mod tests {
    use gradhive_core::random::{Purpose, Rng};
    use gradhive_model::{Label, LabelKind, SparseFeature};

    use super::*;

    #[test]
    fn each_feature_of_a_batch_has_the_ids_of_the_chosen_records() {
        for seed in 0..200 {
            let mut rng = Rng::new(seed, Purpose::WindowOrder, &[]);
            let count = rng.below(6);
            let feature = |at: usize| SparseFeature::new(&at.to_string(), "", rng.below(2) == 0);
            let label = Label::new("y", LabelKind::Regression, vec![]);
            let schema = Arc::new(Schema::new(vec![], (0..count).map(feature).collect(), label));
            let ids_of = |at: usize, record: u32| {
                let len = if schema.sparse[at].multi_valued { record % 3 } else { 1 };
                vec![u64::from(record) * 10 + at as u64; len as usize]
            };
            let mut decoded = Decoded::new(&schema);
            for record in 0..150 {
                let mut lists = decoded.rest.sparse.iter_mut();
                for (at, feature) in schema.sparse.iter().enumerate() {
                    let ids = ids_of(at, record).into_iter();
                    match feature.multi_valued {
                        true => lists.next().unwrap().push_list(ids.map(|id| (id, 1.0))),
                        false => decoded.singles.extend(ids),
                    }
                }
                decoded.rest.labels[0].push(record as f32);
            }
            let chosen = &rng.permutation(150)[rng.below(150)..];
            let batch = decoded.select(&schema, chosen);
            for (place, &record) in chosen.iter().enumerate() {
                assert_eq!(batch.labels()[place], record as f32);
                for at in 0..count {
                    let found = batch.ids(&at.to_string()).unwrap().of(place);
                    assert_eq!(found, ids_of(at, record), "seed {seed}");
                }
            }
        }
    }
}
