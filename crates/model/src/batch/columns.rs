//! Records by column, with no schema of their own.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Batch;
use super::ids::{Ids, pick};
use crate::hash::Namespace;
use crate::{Schema, SparseFeature};

/// The columns of a [`Batch`](crate::Batch), in the schema's order, for readers to fill.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Columns {
    /// `[records, dense_width]`.
    #[serde(with = "crate::raw")]
    pub dense: Vec<f32>,
    /// One for each sparse feature.
    pub sparse: Vec<Ids>,
    /// One for each label.
    pub labels: Vec<Vec<f32>>,
    /// Empty if the schema has no weight.
    pub weights: Vec<f32>,
    /// Empty if the schema has no group.
    pub groups: Vec<u64>,
}

impl Columns {
    /// So many `records` of `schema`, in which every value is missing.
    pub fn missing(schema: &Schema, records: usize) -> Self {
        let ids = |feature: &SparseFeature| {
            let (mut ids, missing) = (Ids::default(), Namespace::new(&feature.namespace).id(None));
            for _ in 0..records {
                if feature.multi_valued { ids.push_list([]) } else { ids.push(missing) }
            }
            ids
        };
        Self {
            dense: vec![0.0; records * schema.dense_width()],
            sparse: schema.sparse.iter().map(ids).collect(),
            labels: vec![vec![0.0; records]; schema.labels.len()],
            weights: schema.weight.iter().flat_map(|_| vec![1.0; records]).collect(),
            groups: schema.group.iter().flat_map(|_| vec![0; records]).collect(),
        }
    }

    /// These records, which have the features of `own`, with those of `other`. Any that they lack is missing.
    #[must_use]
    pub fn recast(&self, own: &Schema, other: &Schema) -> Self {
        let mut recast = Self::missing(other, self.records());
        for (feature, ids) in other.sparse.iter().zip(&mut recast.sparse) {
            if let Some(place) = own.sparse_place(&feature.name) {
                ids.clone_from(&self.sparse[place]);
            }
        }
        let (own_width, other_width) = (own.dense_width(), other.dense_width());
        for (name, target) in dense_places(other) {
            let Some((_, source)) = dense_places(own).find(|(known, _)| *known == name) else {
                continue;
            };
            for (to, from) in recast.dense.chunks_mut(other_width).zip(self.dense.chunks(own_width))
            {
                to[target.clone()].copy_from_slice(&from[source.clone()]);
            }
        }
        recast
    }

    /// The number of records.
    pub fn records(&self) -> usize {
        self.labels[0].len()
    }

    /// Drops the records and keeps most of the memory.
    pub fn clear(&mut self) {
        self.dense.clear();
        self.weights.clear();
        self.groups.clear();
        self.labels.iter_mut().for_each(Vec::clear);
        self.sparse.iter_mut().for_each(Ids::clear);
    }

    /// Adds the records of `other`, which has the same schema.
    pub fn append(&mut self, other: &Self) {
        self.dense.extend(&other.dense);
        self.weights.extend(&other.weights);
        self.groups.extend(&other.groups);
        self.labels.iter_mut().zip(&other.labels).for_each(|(own, more)| own.extend(more));
        self.sparse.iter_mut().zip(&other.sparse).for_each(|(own, more)| own.append(more));
    }

    /// `sparse` must have every feature of `schema`.
    pub fn into_batch(self, schema: Arc<Schema>) -> Batch {
        Batch { schema, columns: self, derived: Vec::new(), item_counts: None, chances: Vec::new() }
    }

    /// The given records, in that order.
    pub fn select(&self, schema: &Schema, records: &[u32]) -> Self {
        let width = schema.dense_width();
        let mut dense = Vec::with_capacity(records.len() * width);
        for &record in records {
            dense.extend_from_slice(&self.dense[record as usize * width..][..width]);
        }
        Self {
            dense,
            sparse: self.sparse.iter().map(|ids| ids.select(records)).collect(),
            labels: self.labels.iter().map(|labels| pick(labels, records)).collect(),
            weights: if self.weights.is_empty() { vec![] } else { pick(&self.weights, records) },
            groups: if self.groups.is_empty() { vec![] } else { pick(&self.groups, records) },
        }
    }
}

/// Where each dense feature is among a record's numbers.
fn dense_places(schema: &Schema) -> impl Iterator<Item = (&String, Range<usize>)> {
    schema.dense.iter().scan(0, |end, feature| {
        let start = std::mem::replace(end, *end + feature.width());
        Some((&feature.name, start..*end))
    })
}
