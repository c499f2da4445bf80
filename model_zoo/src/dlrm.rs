//! DLRM (Naumov et al., 2019): a bottom MLP makes the dense values one more vector. That vector and
//! the dot products of all pairs of vectors go to a top MLP.

use gradhive_torch::tch::{Kind, Tensor};
use gradhive_torch::{Batch, Context, Loss, Model, Outputs, Result, Setup};

use crate::layers::{EMBEDDING, Fields, Hidden, Mlp, sizes};

pub struct Dlrm {
    bottom: Option<Hidden>,
    /// The places below the diagonal, in the flattened matrix of products.
    pairs: Tensor,
    top: Mlp,
}

impl Dlrm {
    pub fn new(setup: &mut Setup) -> Result<Self> {
        let has_dense = !setup.schema().dense.is_empty();
        let fields = Fields::new(setup, if has_dense { 1 } else { 2 }, 0)?;
        let widths = [sizes(setup, "bottom_hidden", &[64])?, vec![fields.dim]].concat();
        let path = setup.vars() / "bottom";
        let bottom =
            has_dense.then(|| Hidden::new(setup, &path, fields.dense, &widths)).transpose()?;
        let count = (fields.count + usize::from(has_dense)) as i64;
        let below = Tensor::tril_indices(count, count, -1, (Kind::Int64, path.device()));
        let pairs = below.get(0) * count + below.get(1);
        let inputs = pairs.numel() + if has_dense { fields.dim } else { 0 };
        setup.optimizer("adam(learning_rate=3e-3)".parse()?);
        Ok(Self { bottom, pairs, top: Mlp::new(setup, inputs, &[256, 128])? })
    }
}

impl Model for Dlrm {
    fn forward(&self, _: &Batch, cx: &mut Context) -> Result<Outputs> {
        let dense = self.bottom.as_ref().map(|bottom| cx.dense().apply_t(bottom, cx.training()));
        let mut vectors = cx.table(EMBEDDING)?;
        if let Some(dense) = &dense {
            vectors = Tensor::cat(&[dense.unsqueeze(1), vectors], 1);
        }
        let products =
            vectors.bmm(&vectors.transpose(1, 2)).flatten(1, 2).index_select(1, &self.pairs);
        let inputs: Vec<Tensor> = dense.into_iter().chain([products]).collect();
        Ok(Outputs::prediction(Tensor::cat(&inputs, 1).apply_t(&self.top, cx.training())))
    }

    fn loss(&self, outputs: &Outputs, batch: &Batch) -> Result<Loss> {
        Loss::for_label(outputs, batch)
    }
}
