//! Two towers for retrieval: the score is the cosine of a user's vector and an item's, over a
//! temperature.
//!
//! The loss is the label's, or a softmax in which each positive record's item competes with the other items
//! of its minibatch, or with sampled ones.

use gradhive_torch::tch::{Kind, Reduction, Tensor, nn};
use gradhive_torch::{
    Batch, Context, Loss, Model, Outputs, Result, Retrieval, Setup, Table, on_device,
};

use crate::layers::{EMBEDDING, Mlp, Selection, features, require_one_output, size, sizes};

/// The parameters' defaults, which depend on what the towers are for.
struct Defaults {
    dim: u16,
    hidden: &'static [usize],
    output_dim: u16,
    temperature: f64,
}

const TO_PREDICT: Defaults = Defaults { dim: 16, hidden: &[128], output_dim: 32, temperature: 0.2 };
const TO_RANK: Defaults = Defaults { dim: 64, hidden: &[], output_dim: 64, temperature: 0.15 };

struct Tower {
    inputs: Selection,
    mlp: Mlp,
}

impl Tower {
    fn new(setup: &mut Setup, side: &str, inputs: Selection, defaults: &Defaults) -> Result<Self> {
        if inputs.width == 0 {
            return Err("it needs features of both the user and the item; \
                        name the item's, as in --model-params 'item=[item_id,category]'"
                .into());
        }
        let widths = sizes(setup, "hidden", defaults.hidden)?;
        let outputs = size(setup, "output_dim", defaults.output_dim)?;
        let mlp = Mlp::at(setup, &(setup.vars() / side), (inputs.width, &widths, outputs))?;
        Ok(Self { inputs, mlp })
    }

    fn unit_vectors(&self, inputs: &Tensor, training: bool) -> Tensor {
        let vectors = inputs.apply_t(&self.mlp, training);
        // Ids that training never saw may give zeros.
        &vectors * (vectors.square().sum_dim_intlist(1, true, Kind::Float) + 1e-12).rsqrt()
    }
}

/// What the towers are trained by.
enum Objective {
    /// With a bias, which would change nothing in a softmax.
    Label(Tensor),
    InBatch,
    Sampled,
}

pub struct TwoTower {
    user: Tower,
    item: Tower,
    temperature: f64,
    objective: Objective,
}

impl TwoTower {
    pub fn new(setup: &mut Setup) -> Result<Self> {
        require_one_output(setup)?;
        let (schema, item) = (setup.schema(), features(setup, "item")?);
        // The job has read its data by it.
        setup.param("user", serde::de::IgnoredAny)?;
        let ranks = schema.retrieval.as_ref().is_some_and(|roles| roles.ranks);
        let defaults = if ranks { &TO_RANK } else { &TO_PREDICT };
        let (dim, temperature) =
            (size(setup, "dim", defaults.dim)?, setup.param("temperature", defaults.temperature)?);
        if temperature <= 0.0 {
            return Err("--model-params: `temperature` must be above 0".into());
        }
        let mut embedded = schema.sparse_names();
        let negatives: usize = setup.param::<u16>("negatives", 0)?.into();
        let objective = match (setup.param("in_batch", ranks && negatives == 0)?, negatives) {
            (true, 0) => Objective::InBatch,
            (true, _) => {
                return Err("--model-params: give `in_batch` or `negatives`, and not both".into());
            }
            (false, 0) if !schema.has_label() => {
                return Err(
                    "with no label it needs a softmax; drop `in_batch=false`, or give --label"
                        .into(),
                );
            }
            (false, 0) => Objective::Label(setup.vars().var("bias", &[1], nn::Init::Const(0.0))),
            (false, _) if Selection::named(schema, &item, dim).width != dim || item.len() > 1 => {
                return Err("a sampled item has only its id, so `negatives` needs one `item` feature; drop it".into());
            }
            (false, _) => {
                embedded.push(Retrieval::NEGATIVES.to_owned());
                setup.transform(move |batch, cx| batch.sample_negatives(negatives, cx.seed));
                Objective::Sampled
            }
        };
        setup.table(Table::new(EMBEDDING, dim, embedded));
        if ranks {
            setup.optimizer("adam(lr=0.005)".parse()?);
        }
        let user = Selection::matching(schema, |name| !item.contains(name), dim);
        Ok(Self {
            user: Tower::new(setup, "user", user, defaults)?,
            item: Tower::new(setup, "item", Selection::named(schema, &item, dim), defaults)?,
            temperature,
            objective,
        })
    }
}

impl Model for TwoTower {
    fn forward(&self, _: &Batch, cx: &mut Context) -> Result<Outputs> {
        let mut vectors = |tower: &Tower| {
            Result::<_>::Ok(tower.unit_vectors(&tower.inputs.take(cx)?, cx.training()))
        };
        let (user, item) = (vectors(&self.user)?, vectors(&self.item)?);
        let score = (&user * &item).sum_dim_intlist(1, true, Kind::Float) / self.temperature;
        let outputs = match &self.objective {
            Objective::Label(bias) => Outputs::prediction(score + bias),
            Objective::InBatch => Outputs::prediction(score),
            // Flat, so that it is not taken for an output with a row for each record.
            Objective::Sampled => Outputs::prediction(score).with(
                "negatives",
                self.item.unit_vectors(&cx.negatives()?, cx.training()).flatten(0, 1),
            ),
        };
        Ok(outputs.with(Retrieval::USER_VECTORS, user).with(Retrieval::ITEM_VECTORS, item))
    }

    fn loss(&self, outputs: &Outputs, batch: &Batch) -> Result<Loss> {
        let (users, items) = (
            outputs.get(Retrieval::USER_VECTORS)? / self.temperature,
            outputs.get(Retrieval::ITEM_VECTORS)?,
        );
        match self.objective {
            Objective::Label(_) => Loss::for_label(outputs, batch),
            Objective::InBatch if batch.schema().retrieval.is_none() => softmax_without_ids(
                &(outputs.get(Retrieval::USER_VECTORS)?.matmul(&items.tr()) / self.temperature),
                batch,
            ),
            Objective::InBatch => Loss::in_batch_softmax(&users, items, batch),
            Objective::Sampled => Loss::sampled_softmax(
                &users,
                items,
                &outputs.get("negatives")?.view([-1, items.size2()?.1]),
                batch,
            ),
        }
    }
}

/// Where the job knows of no id for an item, there are no counts to correct by and no copies to mask.
fn softmax_without_ids(scores: &Tensor, batch: &Batch) -> Result<Loss> {
    let own = Tensor::arange(batch.records() as i64, (Kind::Int64, scores.device()));
    let losses = scores.f_cross_entropy_loss(&own, None::<Tensor>, Reduction::None, -100, 0.0)?;
    let weights = Vec::from_iter((0..batch.records()).map(|record| batch.positive_weight(record)));
    let total: f64 = weights.iter().copied().map(f64::from).sum();
    let sum = losses.dot(&on_device(&weights, scores.device()));
    Ok(Loss::new(sum / if total > 0.0 { total } else { 1.0 }, total))
}
