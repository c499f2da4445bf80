//! Two towers for retrieval: the score is the cosine of a user's vector and an item's, over a
//! temperature.
//!
//! The loss is the label's, or with `in_batch` a softmax in which each positive record's item
//! competes with the other items of its minibatch.

use gradhive_torch::tch::{Kind, Reduction, Tensor, nn};
use gradhive_torch::{Batch, Context, Loss, Model, Outputs, Result, Setup, on_device};

use crate::layers::{Fields, Mlp, Selection, features, require_one_output, size, sizes};

struct Tower {
    inputs: Selection,
    mlp: Mlp,
}

impl Tower {
    fn new(setup: &mut Setup, side: &str, inputs: Selection) -> Result<Self> {
        if inputs.width == 0 {
            return Err("it needs features of both the user and the item; \
                        name the item's, as in --model-params 'item=[item_id,category]'"
                .into());
        }
        let (widths, outputs) = (sizes(setup, "hidden", &[128])?, size(setup, "output_dim", 32)?);
        let mlp = Mlp::at(setup, &(setup.vars() / side), (inputs.width, &widths, outputs))?;
        Ok(Self { inputs, mlp })
    }

    fn unit_vectors(&self, cx: &mut Context) -> Result<Tensor> {
        let vectors = self.inputs.take(cx)?.apply_t(&self.mlp, cx.training());
        // Ids that training never saw may give zeros.
        Ok(&vectors * (vectors.square().sum_dim_intlist(1, true, Kind::Float) + 1e-12).rsqrt())
    }
}

pub struct TwoTower {
    user: Tower,
    item: Tower,
    temperature: f64,
    /// Absent with `in_batch`, where it would change nothing.
    bias: Option<Tensor>,
}

impl TwoTower {
    pub fn new(setup: &mut Setup) -> Result<Self> {
        require_one_output(setup)?;
        let (schema, dim) = (setup.schema(), Fields::new(setup, 0, 0)?.dim);
        let (temperature, in_batch): (f64, bool) =
            (setup.param("temperature", 0.2)?, setup.param("in_batch", false)?);
        if temperature <= 0.0 {
            return Err("--model-params: `temperature` must be above 0".into());
        }
        let item = features(setup, "item")?;
        let user = Selection::matching(schema, |name| !item.contains(name), dim);
        Ok(Self {
            user: Tower::new(setup, "user", user)?,
            item: Tower::new(setup, "item", Selection::named(schema, &item, dim))?,
            temperature,
            bias: (!in_batch).then(|| setup.vars().var("bias", &[1], nn::Init::Const(0.0))),
        })
    }
}

impl Model for TwoTower {
    fn forward(&self, _: &Batch, cx: &mut Context) -> Result<Outputs> {
        let (user, item) = (self.user.unit_vectors(cx)?, self.item.unit_vectors(cx)?);
        let score = (&user * &item).sum_dim_intlist(1, true, Kind::Float) / self.temperature;
        let score = self.bias.iter().fold(score, |score, bias| score + bias);
        Ok(Outputs::prediction(score).with("user", user).with("item", item))
    }

    fn loss(&self, outputs: &Outputs, batch: &Batch) -> Result<Loss> {
        if self.bias.is_some() {
            return Loss::for_label(outputs, batch);
        }
        let logits = outputs.get("user")?.matmul(&outputs.get("item")?.tr()) / self.temperature;
        let own = Tensor::arange(batch.records() as i64, (Kind::Int64, logits.device()));
        let losses = logits.cross_entropy_loss(&own, None::<Tensor>, Reduction::None, -100, 0.0);
        let weight = |(record, &label): (usize, &f32)| {
            f32::from(label > 0.0) * batch.weights().map_or(1.0, |weights| weights[record])
        };
        let total: f64 = batch.labels().iter().enumerate().map(weight).map(f64::from).sum();
        let clicked = on_device(batch.labels(), logits.device()).gt(0.0).to_kind(Kind::Float);
        let weights = batch.weights().map(|weights| on_device(weights, logits.device()));
        let sum =
            losses.dot(&weights.into_iter().fold(clicked, |clicked, weights| clicked * weights));
        Ok(Loss::new(sum / if total > 0.0 { total } else { 1.0 }, total))
    }
}
