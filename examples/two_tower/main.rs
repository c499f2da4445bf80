//! The model of docs/two-tower.md.

use gradhive_torch::tch::{Kind, Reduction, Tensor, nn};
use gradhive_torch::{Batch, Context, Loss, Metric, Model, Outputs, Result, Setup, Table, Zoo};

const TEMPERATURE: f64 = 0.2;

struct TwoTower {
    user: nn::Linear,
    item: nn::Linear,
}

impl TwoTower {
    fn new(setup: &mut Setup) -> Result<Self> {
        let dim: usize = setup.param("dim", 16)?;
        setup.table(Table::new("items", dim, ["item_id", "history"]));
        setup.table(Table::new("users", dim, ["user_id"]));
        setup.optimizer("adam(lr=0.01)".parse()?);
        setup.loss("pointwise", Loss::for_label)?;
        setup.metric(Metric::new("rank", rank_sums, |all| all[0] / all[1]).lower_is_better())?;
        setup.metrics(&["rank", "auc"])?;
        setup.metric_set("ranking", &["rank"])?;
        let (vars, dim) = (setup.vars(), dim as i64);
        let tower = |name, inputs| nn::linear(&vars / name, inputs, dim, Default::default());
        Ok(Self { user: tower("user", 2 * dim), item: tower("item", dim) })
    }
}

impl Model for TwoTower {
    fn forward(&self, _: &Batch, cx: &mut Context) -> Result<Outputs> {
        let unit =
            |vectors: Tensor| &vectors / vectors.norm_scalaropt_dim(2, 1, true).clamp_min(1e-12);
        let known = Tensor::cat(&[cx.embedding("user_id")?, cx.embedding("history")?], 1);
        let user = unit(known.apply(&self.user));
        let item = unit(cx.embedding("item_id")?.apply(&self.item));
        let scores = user.matmul(&item.tr()) / TEMPERATURE;
        Ok(Outputs::prediction(scores.diagonal(0, 0, 1)).with("scores", scores))
    }

    fn loss(&self, outputs: &Outputs, batch: &Batch) -> Result<Loss> {
        let (scores, ids) = (outputs.get("scores")?, batch.ids("item_id")?);
        let items = Vec::from_iter((0..batch.records()).map(|at| ids.of(at)[0] as i64));
        let items = Tensor::from_slice(&items).to_device(scores.device());
        let own = Tensor::arange(batch.records() as i64, (Kind::Int64, scores.device()));
        let is_copy =
            items.unsqueeze(1).eq_tensor(&items).logical_and(&own.unsqueeze(1).ne_tensor(&own));
        let scores = scores.masked_fill(&is_copy, -1e9);
        let losses = scores.cross_entropy_loss(&own, None::<Tensor>, Reduction::None, -100, 0.0);
        let labels = Tensor::from_slice(batch.labels()).to_device(scores.device());
        let clicks = f64::from(batch.labels().iter().sum::<f32>());
        Ok(Loss::new(losses.dot(&labels) / clicks.max(1.0), clicks))
    }
}

fn rank_sums(outputs: &Outputs, batch: &Batch) -> Result<Tensor> {
    let own = outputs.get("prediction")?.unsqueeze(1);
    let above = outputs.get("scores")?.gt_tensor(&own).mean_dim(1, false, Kind::Float);
    let labels = Tensor::from_slice(batch.labels()).to_device(own.device());
    Ok(Tensor::stack(&[above.dot(&labels), labels.sum(Kind::Float)], 0))
}

fn main() -> std::process::ExitCode {
    Zoo::new().with("two_tower", TwoTower::new).main()
}
