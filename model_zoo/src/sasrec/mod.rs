//! SASRec (Kang and McAuley, 2018): a transformer reads a user's items in order, and after each one gives a
//! vector whose dot product with an item's row scores that item as the next.
//!
//! It differs from the paper in two ways. Its loss is a sampled softmax. And in place of an embedding for
//! each position, attention fades with distance (ALiBi, Press et al., 2022), which suits a history of any length.

mod packing;

use gradhive_torch::tch::nn::{self, Init};
use gradhive_torch::tch::{Kind, Tensor};
use gradhive_torch::{
    Batch, Context, Loss, Model, Outputs, Result, Retrieval, Setup, Table, indices_on,
};
use packing::Packing;

use crate::layers::{EMBEDDING, dropout, linear_from, rectified, size};

/// Attention, and then a feed-forward layer. Each adds to its input.
struct Block {
    norms: [nn::LayerNorm; 2],
    /// Gives the queries, the keys and the values.
    attend: nn::Linear,
    join: nn::Linear,
    widen: nn::Linear,
    narrow: nn::Linear,
}

impl Block {
    fn new(path: &nn::Path, dim: usize) -> Self {
        let linear = |name, inputs, outputs| {
            linear_from(path / name, inputs, outputs, Init::Randn { mean: 0.0, stdev: 0.02 })
        };
        Self {
            norms: ["attention_norm", "feed_norm"].map(|name| layer_norm(path / name, dim)),
            attend: linear("attend", dim, 3 * dim),
            join: linear("join", dim, dim),
            widen: linear("widen", dim, 2 * dim),
            narrow: linear("narrow", 2 * dim, dim),
        }
    }

    /// `x` is `[slots, dim]`, and `bias` is `[rows, heads, length, length]`.
    fn forward(
        &self,
        x: Tensor,
        bias: &Tensor,
        drop: &impl Fn(Tensor) -> Tensor,
    ) -> Result<Tensor> {
        let (rows, heads, length, _) = bias.size4()?;
        let parts = x.apply(&self.norms[0]).apply(&self.attend).view([rows, length, 3, heads, -1]);
        let parts = parts.permute([2, 0, 3, 1, 4]).unbind(0);
        let attended = Tensor::f_scaled_dot_product_attention(
            &parts[0],
            &parts[1],
            &parts[2],
            Some(bias),
            0.0,
            false,
            None,
            false,
        )?;
        let x = &x + drop(attended.transpose(1, 2).reshape_as(&x).apply(&self.join));
        Ok(&x + drop(rectified(&x.apply(&self.norms[1]), &self.widen).apply(&self.narrow)))
    }
}

fn layer_norm(path: nn::Path, dim: usize) -> nn::LayerNorm {
    nn::layer_norm(path, vec![dim as i64], Default::default())
}

pub struct SasRec {
    item: String,
    heads: usize,
    dropout: f64,
    norms: [nn::LayerNorm; 2],
    blocks: Vec<Block>,
}

impl SasRec {
    pub fn new(setup: &mut Setup) -> Result<Self> {
        let roles = setup.schema().retrieval.as_ref().filter(|roles| roles.has_histories());
        let item =
            roles.ok_or("it needs a log; name its `user`, `item` and `time` columns")?.item.clone();
        // The job has read its data by these.
        for key in ["user", "item", "time", "max_length"] {
            setup.param(key, serde::de::IgnoredAny)?;
        }
        let (dim, heads) = (size(setup, "dim", 64)?, size(setup, "heads", 2)?);
        if dim % heads != 0 {
            return Err("--model-params: `dim` must be a multiple of `heads`".into());
        }
        let (layers, negatives) = (size(setup, "layers", 2)?, size(setup, "negatives", 512)?);
        let features = [Retrieval::HISTORY, &item, Retrieval::NEGATIVES];
        setup.table(
            Table::new(EMBEDDING, dim, features)
                .with_initializer("uniform(low=-0.1,high=0.1)".parse()?)
                .with_optimizer("adamw(lr=0.005,weight_decay=0.5)".parse()?),
        );
        setup.optimizer("adam(lr=0.005)".parse()?);
        setup.schedule("cosine(warmup_steps=50)".parse()?);
        setup.transform(move |batch, cx| batch.sample_negatives(negatives, cx.seed));
        Ok(Self {
            item,
            heads,
            dropout: dropout(setup, 0.5)?,
            norms: ["input_norm", "output_norm"].map(|name| layer_norm(setup.vars() / name, dim)),
            blocks: (0..layers)
                .map(|layer| Block::new(&(setup.vars() / "blocks" / layer), dim))
                .collect(),
        })
    }

    /// `[rows, heads, length, length]`: what each slot's attention to each other slot of its row gains. It may
    /// look only at itself and at the items before it in its own history, of which `positions` gives the number.
    fn attention_bias(&self, positions: &Tensor, length: i64) -> Tensor {
        let (along, options) = (
            Tensor::arange(length, (Kind::Int64, positions.device())),
            (Kind::Float, positions.device()),
        );
        let distances = along.unsqueeze(1) - &along;
        let is_hidden =
            distances.gt_tensor(&positions.view([-1, 1, length, 1])).logical_or(&distances.lt(0));
        // The first head looks at the last few items, and each other one four times as far back.
        let slopes = (Tensor::arange(self.heads as i64, options) * -2.0 - 1.0).exp2();
        (-distances * slopes.view([-1, 1, 1]))
            .unsqueeze(0)
            .masked_fill(&is_hidden, f64::NEG_INFINITY)
    }

    /// `[slots, dim]`: the user's vector after each item, given those items' `rows`.
    fn encode(&self, rows: &Tensor, bias: &Tensor, training: bool) -> Result<Tensor> {
        let drop = |x: Tensor| x.dropout(self.dropout, training);
        let x = self
            .blocks
            .iter()
            .try_fold(drop(rows.apply(&self.norms[0])), |x, block| block.forward(x, bias, &drop))?;
        Ok(x.apply(&self.norms[1]))
    }
}

impl Model for SasRec {
    fn forward(&self, batch: &Batch, cx: &mut Context) -> Result<Outputs> {
        let (ids, records) = (batch.ids(Retrieval::HISTORY)?, batch.records());
        let lengths = Vec::from_iter((0..records).map(|record| ids.of(record).len()));
        let Packing { rows, length, starts } = Packing::new(&lengths);
        let (history, item) = (cx.sequence(Retrieval::HISTORY)?.rows, cx.embedding(&self.item)?);
        let (device, training) = (cx.device(), cx.training());
        let pick =
            |from: &Tensor, places: &[i64]| from.index_select(0, &indices_on(places, device));

        // The histories' rows, each padded to `length`, and then the records' own items.
        let all = Tensor::cat(&[&history.flatten(0, 1), &item], 0);
        // A slot that is left over has some row, and is a history of its own.
        let (mut sources, mut positions) =
            (vec![0; rows.max(1) * length], vec![0; rows.max(1) * length]);
        let (mut slots, mut next_items) = (Vec::new(), Vec::new());
        for (record, (&start, &len)) in starts.iter().zip(&lengths).enumerate() {
            for position in 0..len {
                let source = record * length + position;
                (sources[start + position], positions[start + position]) =
                    (source as i64, position as i64);
                slots.push((start + position) as i64);
                next_items.push(if position + 1 < len {
                    source + 1
                } else {
                    records * length + record
                } as i64);
            }
        }
        let bias = self.attention_bias(&indices_on(&positions, device), length as i64);
        let states = self.encode(&pick(&all, &sources), &bias, training)?;

        // Flat, so that it is not taken for an output with a row for each record.
        let outputs = Outputs::new().with("negatives", cx.negatives()?.flatten(0, 1));
        if training {
            return Ok(outputs
                .with("states", pick(&states, &slots))
                .with("next_items", pick(&all, &next_items)));
        }
        // A user with no history has a vector of zeros, which comes after all the slots.
        let last_slot = |(&start, &len): (&usize, &usize)| if len == 0 { sources.len() } else { start + len - 1 } as i64;
        let user = pick(
            &states.constant_pad_nd([0, 0, 0, 1]),
            &Vec::from_iter(starts.iter().zip(&lengths).map(last_slot)),
        );
        let score = (&user * &item).sum_dim_intlist(1, true, Kind::Float);
        Ok(outputs
            .with("prediction", score)
            .with(Retrieval::USER_VECTORS, user)
            .with(Retrieval::ITEM_VECTORS, item))
    }

    /// In training every item of a history is predicted, and in evaluation only the record's own.
    fn loss(&self, outputs: &Outputs, batch: &Batch) -> Result<Loss> {
        let users = outputs.get("states").or_else(|_| outputs.get(Retrieval::USER_VECTORS))?;
        let items = outputs.get("next_items").or_else(|_| outputs.get(Retrieval::ITEM_VECTORS))?;
        Loss::sampled_softmax(
            users,
            items,
            &outputs.get("negatives")?.view([-1, items.size2()?.1]),
            batch,
        )
    }
}
