//! DIN (Zhou et al., 2018): each history is pooled with weights that a small network gives its
//! items, from the item `h` and the candidate `c`: `MLP(h, c, h - c, h ⊙ c)`.
//!
//! A history is a list feature. Its candidate is the single feature with the same namespace.

use gradhive_torch::tch::{Tensor, nn};
use gradhive_torch::{Batch, Context, Loss, Model, Outputs, Result, Setup};

use crate::layers::{Fields, Mlp, linear, size, sum_fields};

struct Attention {
    history: String,
    candidate: String,
    hidden: nn::Linear,
    output: nn::Linear,
}

impl Attention {
    /// `[records, 2 × dim]`: the pooled history, and its product with the candidate.
    fn forward(&self, cx: &mut Context) -> Result<Tensor> {
        let (history, candidate) = (cx.sequence(&self.history)?, cx.embedding(&self.candidate)?);
        let (items, each) = (&history.rows, candidate.unsqueeze(1).expand_as(&history.rows));
        let pairs = Tensor::cat(&[items, &each, &(items - &each), &(items * &each)], 2);
        let weights = pairs.apply(&self.hidden).silu().apply(&self.output) + 1.0;
        let interest = sum_fields(&(items * weights * history.mask.unsqueeze(2)));
        Ok(Tensor::cat(&[&interest * candidate, interest], 1))
    }
}

pub struct Din {
    fields: Fields,
    attentions: Vec<Attention>,
    mlp: Mlp,
}

impl Din {
    pub fn new(setup: &mut Setup) -> Result<Self> {
        let (sparse, fields) = (&setup.schema().sparse, Fields::new(setup, 2, 0)?);
        let (width, mut attentions) = (size(setup, "attention_width", 32)?, Vec::new());
        for history in sparse.iter().filter(|feature| feature.multi_valued) {
            for candidate in
                sparse.iter().filter(|f| !f.multi_valued && f.namespace == history.namespace)
            {
                let path = setup.vars() / "attention" / attentions.len();
                attentions.push(Attention {
                    history: history.name.clone(),
                    candidate: candidate.name.clone(),
                    hidden: linear(&path / "hidden", 4 * fields.dim, width),
                    output: linear(path / "output", width, 1),
                });
            }
        }
        if attentions.is_empty() {
            return Err("it needs a list feature and a single one with the same `namespace`, \
                        such as a history of items and the item shown; set that in [features.NAME]"
                .into());
        }
        let inputs = fields.width() + 2 * fields.dim * attentions.len();
        Ok(Self { fields, attentions, mlp: Mlp::new(setup, inputs, &[200, 80])? })
    }
}

impl Model for Din {
    fn forward(&self, _: &Batch, cx: &mut Context) -> Result<Outputs> {
        let mut inputs = vec![self.fields.flat(cx)?];
        for attention in &self.attentions {
            inputs.push(attention.forward(cx)?);
        }
        Ok(Outputs::prediction(Tensor::cat(&inputs, 1).apply_t(&self.mlp, cx.training())))
    }

    fn loss(&self, outputs: &Outputs, batch: &Batch) -> Result<Loss> {
        Loss::for_label(outputs, batch)
    }
}
