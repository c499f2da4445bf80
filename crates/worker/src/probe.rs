//! Finds out how a model behaves, by running it on records and weights that are made up.
//!
//! This needs no help from the model's code, so it works for a plugin in any framework.

use std::sync::Arc;

use gradhive_core::random::{Purpose, Rng};
use gradhive_core::{Error, Result};
use gradhive_model::engine::{Engine, Inputs, Scored, Update, Wanted, guarded};
use gradhive_model::lookup::{Deduplicator, row_ranges};
use gradhive_model::spec::{ModelSpec, TensorSpec};
use gradhive_model::values::Columns;
use gradhive_model::{DenseFeature, Ids, Label, LabelKind, Schema};

use crate::feed::Prepared;

/// The most sets of random weights that [`Probe::reach`] tries.
const DRAWS: u64 = 64;

/// The lowest and the highest value that one of a model's outputs has taken.
pub(crate) type Reach = (f32, f32);

/// A borrowed model, which gets its weights back when this is dropped.
pub(crate) struct Probe<'a> {
    engine: &'a mut dyn Engine,
    spec: ModelSpec,
    first: Vec<f32>,
    /// Whether each record's lists have one id more than the last one's. Otherwise all have one.
    pub has_growing_lists: bool,
}

impl<'a> Probe<'a> {
    pub(crate) fn new(engine: &'a mut dyn Engine) -> Self {
        Self {
            spec: engine.spec().clone(),
            first: engine.dense_mut().to_vec(),
            engine,
            has_growing_lists: false,
        }
    }

    pub(crate) fn spec(&self) -> &ModelSpec {
        &self.spec
    }

    /// A random minibatch, in which each dense feature is within ± its `size`. No two sparse
    /// features have an id in common: see [`sparse_feature_of`].
    pub(crate) fn make_up(
        &self,
        (schema, records): (&Schema, usize),
        size: impl Fn(&DenseFeature) -> f32,
        training: bool,
    ) -> Result<Prepared> {
        let (mut rng, mut columns) = (Rng::new(0, Purpose::Minibatch, &[]), Columns::default());
        for feature in (0..records).flat_map(|_| &schema.dense) {
            let size = size(feature);
            columns.dense.extend((0..feature.width()).map(|_| size * signed(&mut rng)));
        }
        for (feature, number) in schema.sparse.iter().zip(1u64..) {
            let mut ids = Ids::default();
            for record in 0..records as u64 {
                let (id, more) =
                    ((number << 32) + record, if self.has_growing_lists { record } else { 0 });
                let list = (0..=more).map(|item| (id + (item << 16), 1.0));
                if feature.multi_valued { ids.push_list(list) } else { ids.push(id) }
            }
            columns.sparse.push(ids);
        }
        let values = |label| Vec::from_iter((0..records).map(|record| value_of(label, record)));
        columns.labels = schema.labels.iter().map(values).collect();
        columns.weights = schema.weight.iter().flat_map(|_| vec![1.0; records]).collect();
        columns.groups = schema.group.iter().flat_map(|_| vec![1; records]).collect();

        let (mut batch, mut ids) =
            (columns.into_batch(Arc::new(schema.clone())), Deduplicator::default());
        let lookups = guarded(|| {
            if let Some(transform) = self.engine.transform() {
                transform(&mut batch, 0, training.then_some(0))?;
            }
            self.spec.tables.iter().map(|table| ids.lookup(&batch, table)).collect()
        });
        Ok(Prepared { lookups: lookups.map_err(Error::failed)?, batch, staged: None })
    }

    /// Sets the weights for the next pass. `edit` gets each parameter with its first values, and
    /// each row is random within ± the `size` of its id.
    pub(crate) fn load(
        &mut self,
        prepared: &Prepared,
        mut edit: impl FnMut(&TensorSpec, &mut [f32]),
        size: impl Fn(u64) -> f32,
    ) -> Result<()> {
        let (spec, dense) = (&self.spec, self.engine.dense_mut());
        dense.copy_from_slice(&self.first);
        for (tensor, range) in spec.tensors.iter().zip(spec.tensor_ranges()) {
            if tensor.optimizer.is_some() {
                edit(tensor, &mut dense[range]);
            }
        }
        let places = row_ranges(&prepared.lookups, &spec.tables);
        let rows = self.engine.rows_mut(places.last().map_or(0, |last| last.end))?;
        for ((table, lookup), place) in spec.tables.iter().zip(&prepared.lookups).zip(places) {
            for (row, &id) in rows[place].chunks_mut(table.width.max(1)).zip(&lookup.ids) {
                let mut rng = Rng::new(0, Purpose::Row, &[id]);
                row.fill_with(|| size(id) * signed(&mut rng));
            }
        }
        Ok(())
    }

    pub(crate) fn train(&mut self, prepared: &Prepared) -> Result<Update> {
        self.engine.train(inputs(prepared))?()
    }

    /// As [`Self::train`], but with the model in evaluation mode.
    pub(crate) fn train_without_dropout(&mut self, prepared: &Prepared) -> Result<Update> {
        self.engine.set_evaluation_mode(true);
        let update = self.train(prepared);
        self.engine.set_evaluation_mode(false);
        update
    }

    pub(crate) fn evaluate(&mut self, prepared: &Prepared, wanted: Wanted) -> Result<Scored> {
        self.engine.evaluate(inputs(prepared), wanted)
    }

    /// How far each output goes under random weights, small and large. An output that ends in an
    /// activation stays within that function's range. It stops as soon as the answer `is_enough`.
    pub(crate) fn reach(
        &mut self,
        prepared: &Prepared,
        is_enough: impl Fn(&[Reach]) -> bool,
    ) -> Result<Vec<Reach>> {
        let outputs = prepared.batch.schema().outputs();
        let mut reach = vec![(f32::INFINITY, f32::NEG_INFINITY); outputs];
        for draw in 0..DRAWS {
            let (mut rng, gain) = (Rng::new(draw, Purpose::Weights, &[]), 1 << (draw % 4));
            let edit = |tensor: &TensorSpec, values: &mut [f32]| {
                randomize(tensor, values, gain as f32, &mut rng);
            };
            self.load(prepared, edit, |_| 1.0)?;
            // A model may refuse weights that no training would give it.
            let Ok(scored) = self.evaluate(prepared, Wanted::PREDICTIONS) else { continue };
            for record in scored.predictions.chunks(outputs) {
                for ((low, high), &value) in reach.iter_mut().zip(record) {
                    (*low, *high) = (low.min(value), high.max(value));
                }
            }
            if is_enough(&reach) {
                break;
            }
        }
        Ok(reach)
    }
}

impl Drop for Probe<'_> {
    fn drop(&mut self) {
        self.engine.dense_mut().copy_from_slice(&self.first);
    }
}

/// The place among the schema's sparse features of the one that a made-up id belongs to. An id
/// that a transform added gives a place beyond them, or none.
pub(crate) fn sparse_feature_of(id: u64) -> Option<usize> {
    ((id >> 32) as usize).checked_sub(1)
}

/// Fills a layer's weights so that its outputs are about `gain` times as large as its inputs.
pub(crate) fn randomize(tensor: &TensorSpec, values: &mut [f32], gain: f32, rng: &mut Rng) {
    let inputs: usize = tensor.shape.iter().skip(1).product();
    let size = gain / (inputs.max(1) as f32).sqrt();
    values.fill_with(|| size * signed(rng));
}

fn signed(rng: &mut Rng) -> f32 {
    2.0 * rng.unit() - 1.0
}

fn value_of(label: &Label, record: usize) -> f32 {
    let (mean, std) = label.scale.unwrap_or((0.0, 1.0));
    match label.kind {
        LabelKind::Regression => mean + std * (record % 2) as f32,
        _ => (record % label.classes.len().max(2)) as f32,
    }
}

fn inputs(prepared: &Prepared) -> Inputs<'_> {
    Inputs { batch: &prepared.batch, lookups: &prepared.lookups, staged: None, seed: 0, epoch: 0 }
}
