//! Logistic regression, from zeros: a weight for each dense value and for each id.
//! With other labels it is softmax or linear regression.

use gradhive_torch::tch::nn;
use gradhive_torch::{Batch, Context, Loss, Model, Outputs, Result, Setup, Table};

use crate::layers::{linear_from, sum_fields};

pub struct Linear {
    dense: nn::Linear,
}

impl Linear {
    pub fn new(setup: &mut Setup) -> Result<Self> {
        let (schema, outputs) = (setup.schema(), setup.schema().outputs());
        setup.table(
            Table::new("linear", outputs, schema.sparse_names()).with_initializer("zeros".parse()?),
        );
        setup.optimizer("adagrad(learning_rate=0.1)".parse()?);
        let zeros = nn::Init::Const(0.0);
        Ok(Self {
            dense: linear_from(setup.vars() / "dense", schema.dense_width(), outputs, zeros),
        })
    }
}

impl Model for Linear {
    fn forward(&self, _: &Batch, cx: &mut Context) -> Result<Outputs> {
        Ok(Outputs::prediction(cx.dense().apply(&self.dense) + sum_fields(&cx.table("linear")?)))
    }

    fn loss(&self, outputs: &Outputs, batch: &Batch) -> Result<Loss> {
        Loss::for_label(outputs, batch)
    }
}
