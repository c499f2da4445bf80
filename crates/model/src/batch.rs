//! A minibatch, by column.

use std::ops::Range;
use std::sync::Arc;

use gradhive_core::unknown_name;
use serde::{Deserialize, Serialize};

use crate::{Result, Schema};

/// The ids of one sparse feature: a weighted list for each record.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ids {
    #[serde(with = "crate::raw")]
    values: Vec<u64>,
    /// Where each record's ids end. Empty while every record has one id of weight 1.
    #[serde(with = "crate::raw")]
    ends: Vec<u32>,
    /// One for each value, unless `ends` is empty.
    #[serde(with = "crate::raw")]
    weights: Vec<f32>,
}

impl Ids {
    /// Adds a record with one id.
    #[inline]
    pub fn push(&mut self, id: u64) {
        if self.ends.is_empty() { self.values.push(id) } else { self.push_list([(id, 1.0)]) }
    }

    /// Adds a record with any number of ids, each with a weight.
    pub fn push_list(&mut self, list: impl IntoIterator<Item = (u64, f32)>) {
        if self.ends.is_empty() {
            self.ends.extend(1..=self.values.len() as u32);
            self.weights.resize(self.values.len(), 1.0);
        }
        for (id, weight) in list {
            self.values.push(id);
            self.weights.push(weight);
        }
        self.ends.push(self.values.len() as u32);
    }

    /// Adds a record like the last, which [`Self::push_list`] has added.
    #[doc(hidden)]
    pub fn repeat_last_list(&mut self) {
        let last = self.span(self.ends.len() - 1);
        self.values.extend_from_within(last.clone());
        self.weights.extend_from_within(last);
        self.ends.push(self.values.len() as u32);
    }

    /// Keeps only the first `records`.
    #[doc(hidden)]
    pub fn truncate(&mut self, records: usize) {
        if records < self.records() {
            let values = self.span(records).start;
            self.values.truncate(values);
            self.weights.truncate(values);
            self.ends.truncate(records);
        }
    }

    /// Its values, where each record's end, and their weights. The last two may be empty.
    #[doc(hidden)]
    pub fn parts(&self) -> (&[u64], &[u32], &[f32]) {
        (&self.values, &self.ends, &self.weights)
    }

    /// The reverse of [`Self::parts`], if they fit together.
    #[doc(hidden)]
    pub fn from_parts(values: Vec<u64>, ends: Vec<u32>, weights: Vec<f32>) -> Option<Self> {
        let fits = match ends.last() {
            None => weights.is_empty(),
            Some(&end) => {
                ends.is_sorted() && end as usize == values.len() && weights.len() == values.len()
            }
        };
        fits.then_some(Self { values, ends, weights })
    }

    /// The number of records.
    pub fn records(&self) -> usize {
        if self.ends.is_empty() { self.values.len() } else { self.ends.len() }
    }

    /// The ids of one record.
    pub fn of(&self, record: usize) -> &[u64] {
        &self.values[self.span(record)]
    }

    #[doc(hidden)]
    pub fn is_single_valued(&self) -> bool {
        self.ends.is_empty()
    }

    #[doc(hidden)]
    pub fn values(&self) -> &[u64] {
        &self.values
    }

    #[inline]
    pub(crate) fn span(&self, record: usize) -> Range<usize> {
        match record {
            _ if self.ends.is_empty() => record..record + 1,
            0 => 0..self.ends[0] as usize,
            _ => self.ends[record - 1] as usize..self.ends[record] as usize,
        }
    }

    #[doc(hidden)]
    #[inline]
    pub fn weight(&self, position: usize) -> f32 {
        self.weights.get(position).copied().unwrap_or(1.0)
    }

    fn append(&mut self, other: &Self) {
        if self.ends.is_empty() && other.ends.is_empty() {
            return self.values.extend(&other.values);
        }
        for record in 0..other.records() {
            self.push_list(other.span(record).map(|at| (other.values[at], other.weight(at))));
        }
    }

    fn select(&self, records: &[u32]) -> Self {
        let mut selected = Self::default();
        if self.ends.is_empty() {
            selected.values = pick(&self.values, records);
        } else {
            for &record in records {
                let span = self.span(record as usize);
                selected.push_list(span.map(|at| (self.values[at], self.weights[at])));
            }
        }
        selected
    }
}

impl FromIterator<u64> for Ids {
    /// One id for each record.
    fn from_iter<I: IntoIterator<Item = u64>>(ids: I) -> Self {
        Self { values: ids.into_iter().collect(), ..Self::default() }
    }
}

fn pick<T: Copy>(values: &[T], records: &[u32]) -> Vec<T> {
    records.iter().map(|&record| values[record as usize]).collect()
}

/// The columns of a [`Batch`], in the schema's order, for readers to fill.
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
        for ids in &mut self.sparse {
            ids.values.clear();
            ids.ends.clear();
            ids.weights.clear();
        }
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
        Batch { schema, columns: self, derived: Vec::new() }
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

/// The records of one minibatch, after the job's feature transforms.
#[derive(Clone, Debug, PartialEq)]
pub struct Batch {
    schema: Arc<Schema>,
    columns: Columns,
    derived: Vec<(String, Ids)>,
}

impl Batch {
    /// The number of records: at least one.
    pub fn records(&self) -> usize {
        self.columns.records()
    }

    /// What the batch holds.
    pub fn schema(&self) -> &Schema {
        &self.schema
    }

    /// All dense features side by side: `[records, dense_width]`.
    pub fn dense(&self) -> &[f32] {
        &self.columns.dense
    }

    #[doc(hidden)]
    pub fn dense_mut(&mut self) -> &mut [f32] {
        &mut self.columns.dense
    }

    /// The ids of a sparse feature, or of one that a transform added.
    pub fn ids(&self, feature: &str) -> Result<&Ids> {
        let derived = self.derived.iter().map(|(name, ids)| (name, ids));
        let read = self.schema.sparse.iter().map(|f| &f.name).zip(&self.columns.sparse);
        let all = derived.chain(read);
        match all.clone().find(|(name, _)| *name == feature) {
            Some((_, ids)) => Ok(ids),
            None => Err(unknown_name("sparse feature", feature, all.map(|(name, _)| name)).into()),
        }
    }

    /// Adds a sparse feature, or replaces one. For transforms.
    pub fn set_ids(&mut self, feature: &str, ids: Ids) -> Result<()> {
        let (given, records) = (ids.records(), self.records());
        if given != records {
            return Err(
                format!("`{feature}` has {given} records, but the batch has {records}").into()
            );
        }
        self.derived.retain(|(name, _)| name != feature);
        self.derived.push((feature.to_owned(), ids));
        Ok(())
    }

    /// The values of a label: 0 or 1, a class's number, or the number to regress on.
    pub fn label(&self, name: &str) -> Result<&[f32]> {
        let names = self.schema.labels.iter().map(|label| &label.name);
        match names.clone().position(|known| known == name) {
            Some(index) => Ok(&self.columns.labels[index]),
            None => Err(unknown_name("label", name, names).into()),
        }
    }

    /// The values of the first label.
    pub fn labels(&self) -> &[f32] {
        &self.columns.labels[0]
    }

    #[doc(hidden)]
    pub fn columns(&self) -> &Columns {
        &self.columns
    }

    #[doc(hidden)]
    pub fn into_columns(self) -> Columns {
        self.columns
    }

    /// The sample weights, if the job has any.
    pub fn weights(&self) -> Option<&[f32]> {
        self.schema.weight.as_ref().map(|_| self.columns.weights.as_slice())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn single_ids_and_lists_mix_in_one_feature() {
        let mut ids: Ids = [1, 2].into_iter().collect();
        ids.push_list([]);
        ids.push_list([(3, 0.5), (4, 2.0)]);
        ids.push(5);
        let picked = ids.select(&[3, 2, 4, 0]);
        let lists: Vec<&[u64]> = (0..picked.records()).map(|record| picked.of(record)).collect();
        assert_eq!(lists, [&[3, 4][..], &[], &[5], &[1]]);
        assert_eq!(picked.weights, [0.5, 2.0, 1.0, 1.0]);

        let mut joined = Ids::from_iter([1]);
        joined.append(&Ids::from_iter([2]));
        joined.append(&ids.select(&[2, 3]));
        joined.append(&Ids::from_iter([5]));
        assert_eq!(joined, ids);
    }
}
