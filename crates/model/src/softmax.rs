//! What a softmax over a sample of the items needs to know of a minibatch, in any framework.
//!
//! Each *target* is an item that a user chose. Its loss is `-log(e^s / (e^s + Σ e^c / chance))`, where `s`
//! is its score, and the sum is over the scores `c` of the sampled items. Dividing by an item's chance of
//! being sampled makes that sum an estimate of the one over all items. Without it, popular items would be
//! pushed down for being sampled often.

use std::collections::HashMap;

use crate::{Batch, Result, Retrieval};

/// The targets of a minibatch, and the sampled items that they compete with.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Softmax {
    /// For each target: its record's sample weight, or 0 if that record isn't positive.
    pub weights: Vec<f32>,
    /// For each sampled item: what to add to its score.
    pub offsets: Vec<f32>,
    /// Each target and sampled item that must not compete, because the user has chosen that item too.
    pub hits: Vec<(usize, usize)>,
    /// In an in-batch softmax, for each sampled item: the first target that has it.
    pub sources: Vec<usize>,
}

/// A target's record and item.
type Target = (usize, u64);

impl Softmax {
    /// The sample is the distinct items of the minibatch's own `targets`.
    pub fn in_batch(batch: &Batch, targets: usize) -> Result<Self> {
        let targets = list_targets(batch, targets)?;
        let is_positive = |&(record, _): &Target| batch.labels()[record] > 0.0;
        let positives = targets.iter().filter(|target| is_positive(target)).count();
        let (mut columns, mut sources, mut chances) = (HashMap::new(), Vec::new(), Vec::new());
        for (source, target @ &(_, id)) in targets.iter().enumerate() {
            let chance = match batch.item_counts() {
                Some(counts) if is_positive(target) => counts.chance_among(id, positives),
                // The counts are of positives, and say nothing of how often an item is only shown.
                Some(counts) if counts.count(id) > 0 => continue,
                // An item that nobody chose must still be pushed down. And a stream has no counts.
                _ => 1.0,
            };
            columns.entry(id).or_insert_with(|| {
                chances.push(chance);
                sources.push(source);
                sources.len() - 1
            });
        }
        Ok(Self { sources, ..Self::new(batch, &targets, &columns, &chances)? })
    }

    /// The sample is that of [`Batch::sample_negatives`], for which the model has so many `vectors`.
    pub fn sampled(batch: &Batch, targets: usize, vectors: usize) -> Result<Self> {
        let (ids, chances) = batch.negatives()?;
        if vectors != ids.len() {
            let sampled = ids.len();
            return Err(format!(
                "it has {vectors} vectors for {sampled} negatives; make one from each row of `cx.negatives()`"
            )
            .into());
        }
        let columns = ids.iter().copied().zip(0..).collect();
        Self::new(batch, &list_targets(batch, targets)?, &columns, chances)
    }

    fn new(
        batch: &Batch,
        targets: &[Target],
        columns: &HashMap<u64, usize>,
        chances: &[f64],
    ) -> Result<Self> {
        let retrieval = batch.retrieval()?;
        // Where items may come again, the model must learn how likely that is, so they do compete.
        let masks_history = retrieval.has_histories() && !retrieval.includes_seen;
        let history = masks_history.then(|| batch.ids(Retrieval::HISTORY)).transpose()?;
        let (last, mut softmax) = (batch.ids(&retrieval.item)?, Self::default());
        for own in targets.chunk_by(|a, b| a.0 == b.0) {
            let (record, first) = (own[0].0, softmax.weights.len());
            let chosen =
                history.iter().flat_map(|ids| ids.of(record).iter().chain(last.of(record)));
            let chosen = Vec::from_iter(chosen.filter_map(|id| columns.get(id).copied()));
            for (target, (_, id)) in (first..).zip(own) {
                let hits = chosen.iter().chain(columns.get(id));
                softmax.hits.extend(hits.map(|&column| (target, column)));
                softmax.weights.push(batch.positive_weight(record));
            }
        }
        softmax.offsets = chances.iter().map(|&chance| -libm::log(chance) as f32).collect();
        Ok(softmax)
    }

    /// What the loss is a mean over.
    pub fn total_weight(&self) -> f64 {
        self.weights.iter().copied().map(f64::from).sum()
    }
}

/// A model has a target for each record, or else for each item of each history, whose target is the next item.
fn list_targets(batch: &Batch, count: usize) -> Result<Vec<Target>> {
    let (retrieval, records) = (batch.retrieval()?, 0..batch.records());
    let items = batch.ids(&retrieval.item)?;
    if count == batch.records() {
        return Ok(records.zip(items.values().iter().copied()).collect());
    }
    let history = retrieval.has_histories().then(|| batch.ids(Retrieval::HISTORY)).transpose()?;
    let Some(history) = history.filter(|history| history.values().len() == count) else {
        return Err(format!(
            "it has {count} users' vectors for {} records; give one for each record, or for each item of each history",
            batch.records()
        )
        .into());
    };
    let next = |record: usize| {
        let ids = history.of(record).iter().chain(items.of(record)).skip(1);
        ids.map(move |&id| (record, id))
    };
    Ok(records.flat_map(next).collect())
}
