//! A model whose gradient depends on every bit of its weights, and which counts each record's visits.

use std::sync::{Arc, LazyLock};

use gradhive_core::Result;
use gradhive_core::random::mix;
use gradhive_model::engine::{
    Engine, Inputs, PendingUpdate, RowGradients, Scored, Transform, Update, Wanted,
};
use gradhive_model::floats::Floats;
use gradhive_model::lookup::{Deduplicator, Lookup};
use gradhive_model::metrics::LossValue;
use gradhive_model::spec::{ModelSpec, TensorSpec};
use gradhive_model::values::Columns;
use gradhive_model::{Batch, Ids, Label, LabelKind, Schema, Table};

pub const EPOCHS: u64 = 4;
/// One to a minibatch.
pub const RECORDS: usize = 8;
const TENSOR_LEN: usize = 16;
/// Moves a weight by the learning rate for any gradient but 0, so that the weight counts its gradients.
const COUNTER: &str = "rmsprop(learning_rate=1,alpha=0,eps=1e-20)";
/// Counting tensors lie between learnt ones, so that each of three servers has some of both.
const OPTIMIZERS: [&str; 6] =
    [COUNTER, "adam(lr=0.1)", COUNTER, "sgd(lr=0.1,momentum=0.9)", COUNTER, "adagrad"];

pub static SCHEMA: LazyLock<Arc<Schema>> = LazyLock::new(|| {
    Schema::new(vec![], vec![], Label::new("y", LabelKind::Regression, vec![])).into()
});
/// Without tables and with them, each for epochs and for a stream.
static SPECS: LazyLock<[[ModelSpec; 2]; 2]> = LazyLock::new(|| {
    [false, true].map(|has_tables| [false, true].map(|is_stream| make_spec(has_tables, is_stream)))
});
static MINIBATCHES: LazyLock<Vec<(Batch, Vec<Lookup>)>> =
    LazyLock::new(|| (0..RECORDS as u64).map(make_minibatch).collect());

static NO_LOOKUPS: LazyLock<Vec<Lookup>> =
    LazyLock::new(|| spec(true, false).tables.iter().map(Lookup::empty).collect());

pub fn spec(has_tables: bool, is_stream: bool) -> &'static ModelSpec {
    &SPECS[usize::from(has_tables)][usize::from(is_stream)]
}

fn make_spec(has_tables: bool, is_stream: bool) -> ModelSpec {
    let tensor = |(number, optimizer): (usize, &str)| TensorSpec {
        name: format!("t{number}"),
        aliases: vec![],
        shape: vec![TENSOR_LEN],
        optimizer: Some(optimizer.parse().unwrap()),
    };
    let visits = Table::new("visits", 1, ["record"]).with_initializer("zeros".parse().unwrap());
    let mut aging = Table::new("aging", 1, ["record"]).with_optimizer("adagrad".parse().unwrap());
    aging.bounds.max_age = Some(1);
    let tables = [
        visits.with_optimizer(COUNTER.parse().unwrap()),
        Table::new("learnt", 2, ["shared"]).with_optimizer("adam(lr=0.1)".parse().unwrap()),
        // Most of the model's bytes, of which a step changes few enough for an increment.
        Table::new("wide", 256, ["record"]).with_optimizer("adam(lr=0.1)".parse().unwrap()),
        aging,
    ];
    ModelSpec {
        tensors: OPTIMIZERS.into_iter().enumerate().map(tensor).collect(),
        tables: tables.into_iter().filter(|_| has_tables).collect(),
        // The factor is so near 1 that it changes a model's bits and leaves its counts readable.
        schedule: if is_stream { "constant" } else { "plateau(factor=0.999,patience=0)" }
            .parse()
            .unwrap(),
        ..ModelSpec::default()
    }
}

fn make_minibatch(record: u64) -> (Batch, Vec<Lookup>) {
    let mut batch =
        Columns { labels: vec![vec![0.0]], ..Columns::default() }.into_batch(SCHEMA.clone());
    for (feature, values) in
        [("record", vec![record]), ("shared", vec![record % 2, 2 + record % 3])]
    {
        let mut ids = Ids::default();
        ids.push_list(values.into_iter().map(|id| (id, 1.0)));
        batch.set_ids(feature, ids).unwrap();
    }
    let lookup = |table| Deduplicator::default().lookup(&batch, table).unwrap();
    let lookups = spec(true, false).tables.iter().map(lookup).collect();
    (batch, lookups)
}

/// The minibatch of this id, which is also its seed.
pub fn inputs(spec: &ModelSpec, minibatch: u64, epoch: u64) -> Inputs<'static> {
    let (batch, lookups) = &MINIBATCHES[minibatch as usize % RECORDS];
    Inputs { batch, lookups: &lookups[..spec.tables.len()], staged: None, seed: minibatch, epoch }
}

/// Those of the minibatch of this id, or of one that has no record.
pub fn lookups(spec: &ModelSpec, minibatch: Option<u64>) -> &'static [Lookup] {
    minibatch.map_or(&NO_LOOKUPS[..spec.tables.len()], |id| inputs(spec, id, 0).lookups)
}

pub struct Model {
    spec: &'static ModelSpec,
    dense: Vec<f32>,
    rows: Vec<f32>,
}

impl Model {
    pub fn new(spec: &'static ModelSpec) -> Self {
        Self { spec, dense: vec![0.0; spec.dense_len()], rows: Vec::new() }
    }

    pub fn first_weights(spec: &ModelSpec) -> Vec<f32> {
        (0..spec.dense_len())
            .map(|at| if counts(at / TENSOR_LEN) { 0.0 } else { noise(0, at) })
            .collect()
    }

    fn digest(&self, seed: u64) -> u64 {
        let weights = self.dense.iter().chain(&self.rows);
        weights.fold(seed, |digest, weight| mix(digest ^ u64::from(weight.to_bits())))
    }
}

fn counts(tensor: usize) -> bool {
    OPTIMIZERS[tensor] == COUNTER
}

fn noise(digest: u64, at: usize) -> f32 {
    (mix(digest ^ at as u64) % 1000) as f32 / 500.0 - 1.0
}

impl Engine for Model {
    fn spec(&self) -> &ModelSpec {
        self.spec
    }

    fn transform(&self) -> Option<Transform> {
        None
    }

    fn dense_mut(&mut self) -> &mut [f32] {
        &mut self.dense
    }

    fn rows_mut(&mut self, values: usize) -> Result<&mut [f32]> {
        self.rows.resize(values, 0.0);
        Ok(&mut self.rows)
    }

    fn train(&mut self, inputs: Inputs) -> Result<PendingUpdate> {
        let (digest, record) = (self.digest(inputs.seed), inputs.seed as usize % RECORDS);
        let tensor = |number| {
            let value = |at| match counts(number) {
                true => -f32::from(at == record),
                false => noise(digest, number * TENSOR_LEN + at),
            };
            Some(Floats::new(Vec::from_iter((0..TENSOR_LEN).map(value))))
        };
        let table = |(lookup, table): (&Lookup, &Table)| {
            let value = |at| if table.name == "visits" { -1.0 } else { noise(!digest, at) };
            let values =
                Floats::new(Vec::from_iter((0..lookup.ids.len() * table.width).map(value)));
            RowGradients { values, present: vec![true; lookup.ids.len()] }
        };
        let update = Update {
            loss: LossValue { mean: 1.0, denominator: 1.0 },
            dense: (0..OPTIMIZERS.len()).map(tensor).collect(),
            rows: inputs.lookups.iter().zip(&self.spec.tables).map(table).collect(),
        };
        Ok(Box::new(|| Ok(update)))
    }

    /// The loss rises after the first epoch, which lowers the rate, and is at its best after the third.
    fn evaluate(&mut self, inputs: Inputs, _: Wanted) -> Result<Scored> {
        let level = [2.0, 3.0, 1.0, 4.0][inputs.epoch as usize - 1];
        let mean = level + f64::from(noise(self.digest(inputs.seed), 0)) / 4.0;
        Ok(Scored { loss: LossValue { mean, denominator: 1.0 }, ..Scored::default() })
    }
}

/// The weights that a job exported.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Export {
    pub version: u64,
    pub dense: Vec<f32>,
    /// Each with its table and its id, in order.
    pub rows: Vec<(usize, u64, Vec<f32>)>,
}

impl Export {
    /// How often each record was trained on, by each tensor and table that counts it.
    pub fn visits(&self) -> Vec<f32> {
        let tensors =
            self.dense.chunks(TENSOR_LEN).enumerate().filter(|&(number, _)| counts(number));
        let in_tensors = tensors.flat_map(|(_, values)| &values[..RECORDS]);
        let in_table = self.rows.iter().filter(|(table, ..)| *table == 0).map(|(.., row)| &row[0]);
        in_tensors.chain(in_table).map(|count| count.round()).collect()
    }

    /// Whether every tensor and table that counts visits has the same counts, as those of one version do.
    pub fn is_of_one_version(&self, has_tables: bool) -> bool {
        let visits = self.visits();
        let (in_tensors, in_table) = visits.split_at(3 * RECORDS);
        let visited = in_tensors[..RECORDS].iter().filter(|&&count| count > 0.0);
        in_tensors.chunks(RECORDS).all(|own| *own == in_tensors[..RECORDS])
            && (!has_tables || visited.eq(in_table))
    }
}
