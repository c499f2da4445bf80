//! A click model: an MLP over the embedding of each sparse feature and the dense features.

use gradhive_torch::tch::{Tensor, nn};
use gradhive_torch::{Batch, Context, Loss, Model, Outputs, Result, Setup, Table, Zoo};

struct Clicks {
    hidden: nn::Linear,
    output: nn::Linear,
}

impl Clicks {
    fn new(setup: &mut Setup) -> Result<Self> {
        // These are the job's `model_params`.
        let (dim, width): (usize, i64) = (setup.param("dim", 16)?, setup.param("hidden", 64)?);
        let (schema, vars) = (setup.schema(), setup.vars());
        // A table lives on the servers, and gets a row for each id that training meets.
        setup.table(Table::new("embedding", dim, schema.sparse_names()));
        setup.optimizer("adam(lr=0.01)".parse()?);
        let inputs = (schema.sparse.len() * dim + schema.dense_width()) as i64;
        Ok(Self {
            hidden: nn::linear(&vars / "hidden", inputs, width, Default::default()),
            output: nn::linear(&vars / "output", width, schema.outputs() as i64, Default::default()),
        })
    }
}

impl Model for Clicks {
    fn forward(&self, _: &Batch, cx: &mut Context) -> Result<Outputs> {
        let vectors = cx.table("embedding")?; // [records, features, dim]
        let inputs = Tensor::cat(&[vectors.flatten(1, 2), cx.dense()], 1);
        let hidden = inputs.apply(&self.hidden).relu().dropout(0.1, cx.training());
        Ok(Outputs::prediction(hidden.apply(&self.output)))
    }

    fn loss(&self, outputs: &Outputs, batch: &Batch) -> Result<Loss> {
        Loss::for_label(outputs, batch)
    }
}

fn main() -> std::process::ExitCode {
    Zoo::new().with("clicks", Clicks::new).main()
}
