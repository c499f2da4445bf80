//! xDeepFM (Lian et al., 2018): first-order weights, an MLP, and a compressed interaction network,
//! whose layer k is `X[k][h] = Σ(i, j) W[h][i][j] · X[k-1][i] ⊙ X[0][j]`, summed over its vector.

use gradhive_torch::tch::{Kind, Tensor, nn};
use gradhive_torch::{Batch, Context, Loss, Model, Outputs, Result, Setup};

use crate::layers::{EMBEDDING, Fields, Mlp, linear, sizes, sum_fields};

pub struct XDeepFm {
    fields: Fields,
    outputs: usize,
    interactions: Vec<nn::Linear>,
    pooled: nn::Linear,
    mlp: Mlp,
}

impl XDeepFm {
    pub fn new(setup: &mut Setup) -> Result<Self> {
        let (path, outputs) = (setup.vars() / "cin", setup.schema().outputs());
        let (fields, maps) = (Fields::new(setup, 2, outputs)?, sizes(setup, "cin", &[32, 32])?);
        if maps.is_empty() {
            return Err("--model-params: `cin` needs a layer".into());
        }
        let inputs = [fields.count].into_iter().chain(maps.iter().copied());
        let layer = |(index, (inputs, &maps))| linear(&path / index, inputs * fields.count, maps);
        Ok(Self {
            fields,
            outputs,
            interactions: inputs.zip(&maps).enumerate().map(layer).collect(),
            pooled: linear(&path / "output", maps.iter().sum(), outputs),
            mlp: Mlp::new(setup, fields.width(), &[256, 128])?,
        })
    }
}

impl Model for XDeepFm {
    fn forward(&self, _: &Batch, cx: &mut Context) -> Result<Outputs> {
        let dim = self.fields.dim;
        let vectors = cx.table_columns(EMBEDDING, 0..dim)?;
        // `[records, dim, maps]`, so that each layer is one matrix product.
        let first = vectors.transpose(1, 2).contiguous();
        let (mut maps, mut sums) = (first.shallow_clone(), Vec::new());
        for layer in &self.interactions {
            maps = (maps.unsqueeze(3) * first.unsqueeze(2)).flatten(2, 3).apply(layer);
            sums.push(maps.sum_dim_intlist(1, false, Kind::Float));
        }
        let deep =
            Tensor::cat(&[vectors.flatten(1, 2), cx.dense()], 1).apply_t(&self.mlp, cx.training());
        let weights = sum_fields(&cx.table_columns(EMBEDDING, dim..dim + self.outputs)?);
        Ok(Outputs::prediction(weights + Tensor::cat(&sums, 1).apply(&self.pooled) + deep))
    }

    fn loss(&self, outputs: &Outputs, batch: &Batch) -> Result<Loss> {
        Loss::for_label(outputs, batch)
    }
}
