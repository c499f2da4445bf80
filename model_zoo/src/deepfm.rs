//! DeepFM (Guo et al., 2017): `Σ w[i] + Σ(i<j) v[i]·v[j] + MLP(v, dense)` over the fields.
//! A row holds the vector `v`, and then the first-order weight `w`.

use gradhive_torch::{Batch, Context, Loss, Model, Outputs, Result, Setup, Table};

use crate::layers::Mlp;

pub struct DeepFm {
    mlp: Mlp,
}

impl DeepFm {
    pub fn new(setup: &mut Setup) -> Result<Self> {
        let (schema, dim): (_, u16) = (setup.schema(), setup.param("dim", 16)?);
        if schema.sparse.len() < 2 || schema.label().outputs() > 1 || dim == 0 {
            return Err(
                "it needs two or more sparse features, a label that is not multiclass, and `dim` \
                        above 0; give --sparse-features, or use wide_deep"
                    .into(),
            );
        }
        let dim = usize::from(dim);
        setup.table(Table::new("embedding", dim + 1, schema.sparse_names()));
        Ok(Self {
            mlp: Mlp::new(setup, schema.sparse.len() * dim + schema.dense_width(), &[256, 128])?,
        })
    }
}

impl Model for DeepFm {
    fn forward(&self, _: &Batch, cx: &mut Context) -> Result<Outputs> {
        let (inputs, score) = cx.factorization("embedding")?;
        Ok(Outputs::prediction(score + inputs.apply_t(&self.mlp, cx.training())))
    }

    fn loss(&self, outputs: &Outputs, batch: &Batch) -> Result<Loss> {
        Loss::for_label(outputs, batch)
    }
}
