//! DeepFM (Guo et al., 2017): `Σ w[i] + Σ(i<j) v[i]·v[j] + MLP(v, dense)` over the fields.
//! A row holds the vector `v`, and then the first-order weight `w`.

use gradhive_torch::{Batch, Context, Loss, Model, Outputs, Result, Setup};

use crate::layers::{EMBEDDING, Fields, Mlp, require_one_output};

pub struct DeepFm {
    mlp: Mlp,
}

impl DeepFm {
    pub fn new(setup: &mut Setup) -> Result<Self> {
        require_one_output(setup)?;
        let fields = Fields::new(setup, 2, 1)?;
        Ok(Self { mlp: Mlp::new(setup, fields.width(), &[256, 128])? })
    }
}

impl Model for DeepFm {
    fn forward(&self, _: &Batch, cx: &mut Context) -> Result<Outputs> {
        let (inputs, score) = cx.factorization(EMBEDDING)?;
        Ok(Outputs::prediction(score + inputs.apply_t(&self.mlp, cx.training())))
    }

    fn loss(&self, outputs: &Outputs, batch: &Batch) -> Result<Loss> {
        Loss::for_label(outputs, batch)
    }
}
