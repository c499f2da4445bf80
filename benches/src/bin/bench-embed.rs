//! The peers' `embed` workload, which loads the servers alone: a worker with no framework pulls a
//! minibatch's distinct rows, and pushes each less 1 as its gradient.

use std::sync::Arc;

use gradhive_core::settings::Settings;
use gradhive_core::{Result, WorkerId};
use gradhive_model::Table;
use gradhive_model::engine::{
    Engine, Inputs, ModelRequest, PendingUpdate, RowGradients, Scored, Transform, Update, Wanted,
};
use gradhive_model::floats::Floats;
use gradhive_model::metrics::LossValue;
use gradhive_model::spec::ModelSpec;
use gradhive_worker::{Framework, Processor};

const WIDTH: usize = 16;
const TARGET: f32 = 1.0;

struct Embed;

impl Framework for Embed {
    fn prepare(&mut self, _: &Settings, _: WorkerId) -> Result<Processor> {
        Ok(Processor::cpu("no framework"))
    }

    fn build(&self, request: ModelRequest) -> Result<Box<dyn Engine>> {
        let table = Table::new("embedding", WIDTH, request.schema.sparse_names());
        let tables = vec![table.with_optimizer("adagrad".parse()?)];
        let spec = ModelSpec { tensors: vec![], tables, ..ModelSpec::default() };
        Ok(Box::new(Rows { spec, buffer: Arc::default(), len: 0 }))
    }
}

struct Rows {
    spec: ModelSpec,
    /// Used again once its gradients have been sent. The rows are its first `len` values.
    buffer: Arc<[f32]>,
    len: usize,
}

impl Rows {
    fn values(&mut self) -> &mut [f32] {
        &mut Arc::make_mut(&mut self.buffer)[..self.len]
    }

    /// Turns the rows into their gradients, and gives the mean square of those.
    fn descend(&mut self) -> LossValue {
        let mut squares = [0.0; WIDTH];
        for row in self.values().as_chunks_mut::<WIDTH>().0 {
            *row = row.map(|value| value - TARGET);
            squares = std::array::from_fn(|column| squares[column] + row[column] * row[column]);
        }
        let mean = f64::from(squares.iter().sum::<f32>()) / self.len as f64;
        LossValue { mean, denominator: 1.0 }
    }
}

impl Engine for Rows {
    fn spec(&self) -> &ModelSpec {
        &self.spec
    }

    fn transform(&self) -> Option<Transform> {
        None
    }

    fn dense_mut(&mut self) -> &mut [f32] {
        &mut []
    }

    fn rows_mut(&mut self, values: usize) -> Result<&mut [f32]> {
        if self.buffer.len() < values {
            self.buffer = vec![0.0; values].into();
        }
        self.len = values;
        Ok(self.values())
    }

    fn train(&mut self, inputs: Inputs) -> Result<PendingUpdate> {
        let (loss, present) = (self.descend(), vec![true; inputs.lookups[0].ids.len()]);
        let values = Floats::new(self.buffer.clone()).part(0..self.len);
        let rows = vec![RowGradients { values, present }];
        Ok(Box::new(move || Ok(Update { loss, dense: vec![], rows })))
    }

    fn evaluate(&mut self, _: Inputs, _: Wanted) -> Result<Scored> {
        Ok(Scored { loss: self.descend(), ..Scored::default() })
    }
}

fn main() -> std::process::ExitCode {
    gradhive_worker::main(Embed)
}
