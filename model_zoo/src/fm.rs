//! A factorization machine (Rendle, 2010): `Σ w[i] + Σ(i<j) v[i]·v[j]` over the fields, plus a
//! linear term in the dense values.

use gradhive_torch::tch::nn;
use gradhive_torch::{Batch, Context, Loss, Model, Outputs, Result, Setup};

use crate::layers::{EMBEDDING, Fields, linear_from, require_one_output};

pub struct Fm {
    dense: nn::Linear,
}

impl Fm {
    pub fn new(setup: &mut Setup) -> Result<Self> {
        require_one_output(setup)?;
        let fields = Fields::new(setup, 2, 1)?;
        setup.optimizer("adam(learning_rate=5e-3)".parse()?);
        Ok(Self {
            dense: linear_from(setup.vars() / "dense", fields.dense, 1, nn::Init::Const(0.0)),
        })
    }
}

impl Model for Fm {
    fn forward(&self, _: &Batch, cx: &mut Context) -> Result<Outputs> {
        Ok(Outputs::prediction(cx.factorization(EMBEDDING)?.1 + cx.dense().apply(&self.dense)))
    }

    fn loss(&self, outputs: &Outputs, batch: &Batch) -> Result<Loss> {
        Loss::for_label(outputs, batch)
    }
}
