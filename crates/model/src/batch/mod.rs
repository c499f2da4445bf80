//! A minibatch, by column.

mod columns;
mod ids;

use std::collections::BTreeSet;
use std::sync::Arc;

pub use columns::Columns;
use gradhive_core::random::{Purpose, Rng};
use gradhive_core::unknown_name;
pub use ids::Ids;

use crate::item_counts::ItemCounts;
use crate::{Result, Retrieval, Schema};

/// The records of one minibatch, after the job's feature transforms.
#[derive(Clone, Debug, PartialEq)]
pub struct Batch {
    schema: Arc<Schema>,
    columns: Columns,
    derived: Vec<(String, Ids)>,
    /// Of the training data, where a loss may need them.
    item_counts: Option<Arc<ItemCounts>>,
    /// The chance that each sampled negative had.
    chances: Vec<f64>,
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

    /// Draws up to `count` distinct items of the training data, which all the records share as the negatives
    /// of a sampled softmax. For transforms: give it the context's `seed`, and name the feature
    /// [`Retrieval::NEGATIVES`] in the items' table.
    pub fn sample_negatives(&mut self, count: usize, seed: u64) -> Result<()> {
        let own = self.ids(&self.retrieval()?.item)?.values();
        let sample = match &self.item_counts {
            Some(counts) => counts.sample(count, &mut Rng::new(seed, Purpose::Negatives, &[])),
            // A stream has no counts, so its negatives are the minibatch's own items.
            None => BTreeSet::from_iter(own).into_iter().map(|&id| (id, 1.0)).collect(),
        };
        // Each record takes an equal run of them, so that only the last ones are padded.
        let mut runs = sample.chunks(sample.len().div_ceil(self.records()).max(1));
        let mut ids = Ids::default();
        for _ in 0..self.records() {
            ids.push_list(runs.next().into_iter().flatten().map(|&(id, _)| (id, 1.0)));
        }
        self.chances = sample.iter().map(|&(_, chance)| chance).collect();
        self.set_ids(Retrieval::NEGATIVES, ids)
    }

    /// The ids of the sampled negatives, and the chance that each had.
    #[doc(hidden)]
    pub fn negatives(&self) -> Result<(&[u64], &[f64])> {
        let ids = self.ids(Retrieval::NEGATIVES).map_or(&[][..], Ids::values);
        if self.chances.is_empty() || ids.len() != self.chances.len() {
            return Err(
                "no negatives were sampled; call `sample_negatives` in the transform".into()
            );
        }
        Ok((ids, &self.chances))
    }

    pub(crate) fn retrieval(&self) -> Result<&Retrieval> {
        let lack = "the job doesn't say which feature is the item; give --events 'user=COLUMN,item=COLUMN'";
        Ok(self.schema.retrieval.as_ref().ok_or(lack)?)
    }

    pub(crate) fn item_counts(&self) -> Option<&ItemCounts> {
        self.item_counts.as_deref()
    }

    #[doc(hidden)]
    pub fn set_item_counts(&mut self, counts: Option<Arc<ItemCounts>>) {
        self.item_counts = counts;
    }

    /// The sample weight of a record whose label is above 0, and else 0.
    #[doc(hidden)]
    pub fn positive_weight(&self, record: usize) -> f32 {
        f32::from(self.labels()[record] > 0.0) * self.weights().map_or(1.0, |all| all[record])
    }

    /// Applies each sparse feature's `dropout`.
    #[doc(hidden)]
    pub fn drop_ids(&mut self, rng: &mut Rng) {
        for (feature, ids) in self.schema.sparse.iter().zip(&mut self.columns.sparse) {
            if let Some(share) = feature.dropout.filter(|&share| share > 0.0) {
                ids.hide(|| rng.unit() < share);
            }
        }
    }
}
