//! An MLP over the dense values and any embeddings, for classes or regression.

use gradhive_torch::{Batch, Context, Loss, Model, Outputs, Result, Setup};

use crate::layers::{Fields, Mlp};

pub struct Dnn {
    fields: Fields,
    mlp: Mlp,
}

impl Dnn {
    pub fn new(setup: &mut Setup) -> Result<Self> {
        let fields = Fields::new(setup, 0, 0)?;
        Ok(Self { fields, mlp: Mlp::new(setup, fields.width(), &[256, 128])? })
    }
}

impl Model for Dnn {
    fn forward(&self, _: &Batch, cx: &mut Context) -> Result<Outputs> {
        Ok(Outputs::prediction(self.fields.flat(cx)?.apply_t(&self.mlp, cx.training())))
    }

    fn loss(&self, outputs: &Outputs, batch: &Batch) -> Result<Loss> {
        Loss::for_label(outputs, batch)
    }
}
