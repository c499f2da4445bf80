//! DCN-V2 (Wang et al., 2021): cross layers `x ← x₀ ⊙ (W x + b) + x`, beside an MLP or under it.
//! With a `rank`, each `W` is the product of two thin matrices.

use gradhive_torch::tch::{Tensor, nn};
use gradhive_torch::{Batch, Context, Loss, Model, Outputs, Result, Setup};

use crate::layers::{Fields, Hidden, linear, size, sizes};

pub struct DcnV2 {
    fields: Fields,
    crosses: Vec<nn::Sequential>,
    is_stacked: bool,
    deep: Hidden,
    output: nn::Linear,
}

impl DcnV2 {
    pub fn new(setup: &mut Setup) -> Result<Self> {
        let (vars, fields) = (setup.vars(), Fields::new(setup, 0, 0)?);
        let (width, rank) = (fields.width(), usize::from(setup.param("rank", 0u16)?));
        let cross = |path: nn::Path| match rank {
            0 => nn::seq().add(linear(path, width, width)),
            _ => nn::seq().add(linear(&path / "down", width, rank)).add(linear(
                path / "up",
                rank,
                width,
            )),
        };
        let layers = size(setup, "cross_layers", 3)?;
        let crosses = (0..layers).map(|index| cross(&vars / "cross" / index)).collect();
        let (is_stacked, widths) =
            (setup.param("stacked", false)?, sizes(setup, "hidden", &[256, 128])?);
        let deep = Hidden::new(setup, &(&vars / "mlp"), width, &widths)?;
        let joined = deep.outputs + if is_stacked { 0 } else { width };
        let output = linear(vars / "output", joined, setup.schema().outputs());
        Ok(Self { fields, crosses, is_stacked, deep, output })
    }
}

impl Model for DcnV2 {
    fn forward(&self, _: &Batch, cx: &mut Context) -> Result<Outputs> {
        let first = self.fields.flat(cx)?;
        let crossed = self
            .crosses
            .iter()
            .fold(first.shallow_clone(), |x, cross| &first * x.apply(cross) + &x);
        let joined = match self.is_stacked {
            true => crossed.apply_t(&self.deep, cx.training()),
            false => Tensor::cat(&[crossed, first.apply_t(&self.deep, cx.training())], 1),
        };
        Ok(Outputs::prediction(joined.apply(&self.output)))
    }

    fn loss(&self, outputs: &Outputs, batch: &Batch) -> Result<Loss> {
        Loss::for_label(outputs, batch)
    }
}
