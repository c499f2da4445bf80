//! MMoE (Ma et al., 2018): experts are shared, and each label mixes them with a softmax gate of its
//! own, for a tower of its own.

use gradhive_torch::tch::{Kind, Tensor, nn};
use gradhive_torch::{Batch, Context, Loss, Model, Outputs, Result, Setup};

use crate::layers::{Fields, Hidden, Mlp, linear, size, sizes, sum_fields};

pub struct Mmoe {
    fields: Fields,
    experts: Vec<Hidden>,
    /// A gate and a tower for each label.
    tasks: Vec<(nn::Linear, Mlp)>,
}

impl Mmoe {
    pub fn new(setup: &mut Setup) -> Result<Self> {
        let (vars, fields) = (setup.vars(), Fields::new(setup, 0, 0)?);
        let (count, widths) = (size(setup, "experts", 4)?, sizes(setup, "hidden", &[128, 64])?);
        let expert =
            |index| Hidden::new(setup, &(&vars / "expert" / index), fields.width(), &widths);
        let experts = (0..count).map(expert).collect::<Result<Vec<_>>>()?;
        let (tower_widths, mut tasks) = (sizes(setup, "tower_hidden", &[32])?, Vec::new());
        for (index, label) in setup.schema().labels.iter().enumerate() {
            let shape = (experts[0].outputs, &tower_widths[..], label.outputs());
            let tower = Mlp::at(setup, &(&vars / "tower" / index), shape)?;
            tasks.push((linear(&vars / "gate" / index, fields.width(), count), tower));
        }
        Ok(Self { fields, experts, tasks })
    }
}

impl Model for Mmoe {
    fn forward(&self, _: &Batch, cx: &mut Context) -> Result<Outputs> {
        let (inputs, training) = (self.fields.flat(cx)?, cx.training());
        let experts: Vec<_> =
            self.experts.iter().map(|expert| inputs.apply_t(expert, training)).collect();
        let experts = Tensor::stack(&experts, 1);
        let predict = |(gate, tower): &(nn::Linear, Mlp)| {
            let shares = inputs.apply(gate).softmax(1, Kind::Float).unsqueeze(2);
            sum_fields(&(shares * &experts)).apply_t(tower, training)
        };
        Ok(Outputs::prediction(Tensor::cat(&self.tasks.iter().map(predict).collect::<Vec<_>>(), 1)))
    }

    fn loss(&self, outputs: &Outputs, batch: &Batch) -> Result<Loss> {
        Loss::for_label(outputs, batch)
    }
}
