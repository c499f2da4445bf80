//! DeepFM (Guo et al., 2017): `Σ w[i] + Σ(i<j) v[i]·v[j] + MLP(v, dense)` over the fields.
//! A row holds the vector `v`, and then the first-order weight `w`.

use gradhive_torch::tch::Tensor;
use gradhive_torch::{Batch, Context, Loss, Model, Outputs, Result, Setup, Table};

use crate::layers::{Mlp, sum_fields};

pub struct DeepFm {
    dim: usize,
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
            dim,
            mlp: Mlp::new(setup, schema.sparse.len() * dim + schema.dense_width(), &[256, 128])?,
        })
    }
}

impl Model for DeepFm {
    fn forward(&self, _: &Batch, cx: &mut Context) -> Result<Outputs> {
        let (vectors, second) = cx.table_pairs("embedding", 0..self.dim)?;
        let first = sum_fields(&cx.table_columns("embedding", self.dim..self.dim + 1)?);
        let deep =
            Tensor::cat(&[vectors.flatten(1, 2), cx.dense()], 1).apply_t(&self.mlp, cx.training());
        Ok(Outputs::prediction(first + second + deep))
    }

    fn loss(&self, outputs: &Outputs, batch: &Batch) -> Result<Loss> {
        Loss::for_label(outputs, batch)
    }
}
